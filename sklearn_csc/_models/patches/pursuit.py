"""The default model of centred ``(n, C, *shape)`` patches in units of their noise."""

import math

import numpy as np

from ..._ops.convolution import unit_norm
from ..._ops.cosines import cosine_atoms
from .spams import code_patches, learn_patch_dictionary

NEEDS_SPAMS = "PatchDenoiser with estimator=None"
_ERROR_MARGIN = 1.3  # standard deviations of the energy of a patch of noise
_PENALTY = 3.0  # noise levels
_LOUDEST = 4.0  # times the error; louder patches would have dense codes and rule the atoms
_MAX_BATCHES = 600  # bounds the time of learning, whatever the data


def _freedom(patches: np.ndarray) -> int:
    return patches.shape[1] * (math.prod(patches.shape[2:]) - 1)


def _against_noise(patches: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The patches as rows, their energies, and the most energy that is taken for noise."""
    rows, freedom = patches.reshape(len(patches), -1), _freedom(patches)
    return rows, np.vecdot(rows, rows), freedom + _ERROR_MARGIN * math.sqrt(2 * freedom)


def _limit_energy(rows: np.ndarray, limit: float) -> np.ndarray:
    return rows * np.sqrt(limit / np.maximum(np.vecdot(rows, rows), limit))[:, None]


def learn_patch_atoms(
    patches: np.ndarray, n_atoms: int | str, n_batches: int | str, rng: np.random.Generator
) -> tuple[np.ndarray, int]:
    """Atoms for the patches that stand out from noise, and the minibatches that they took."""
    rows, energies, error = _against_noise(patches)
    rows, freedom = rows[energies > error], max(_freedom(patches), 1)
    if isinstance(n_atoms, str):
        least = min(4 * freedom, max(256, 5 * freedom // 4))
        n_atoms = max(least, min(len(rows) // 96, 8 * freedom, 512))
    if isinstance(n_batches, str):
        n_batches = min(len(rows) // 128 + 1, _MAX_BATCHES)
    start = cosine_atoms(n_atoms, patches.shape[1:], True, rng)
    if len(rows) < n_atoms:  # atoms would only copy the patches, noise and all
        return start, 1
    rows = _limit_energy(rows, _LOUDEST**2 * error)[rng.permutation(len(rows))]
    first = start.reshape(n_atoms, -1)
    atoms = learn_patch_dictionary(rows, first, _PENALTY, n_batches, NEEDS_SPAMS)
    atoms = np.where(atoms.any(axis=1, keepdims=True), atoms, first)
    return unit_norm(atoms.reshape(start.shape)), n_batches


def pursuit_residuals(atoms: np.ndarray, patches: np.ndarray) -> np.ndarray:
    """What error-constrained OMP leaves of each patch. Overwrites the patches."""
    rows, energies, error = _against_noise(patches)
    if len(loud := np.flatnonzero(energies > error)):
        atoms, left = atoms.reshape(len(atoms), -1).astype(rows.dtype), rows[loud]
        left -= code_patches(left, atoms, error, _freedom(patches) // 2 + 1, NEEDS_SPAMS) @ atoms
        # Where the pursuit falls short of the error, the excess is signal, and stays.
        rows[loud] = _limit_energy(left, error)
    return patches
