"""What `PatchDenoiser` does to centred ``(n, C, *shape)`` patches in units of their noise."""

import math
from typing import Any

import numpy as np
from sklearn import config_context

from .._inputs.signals import channels_back, channels_first
from .._ops.convolution import unit_norm
from .._ops.cosines import cosine_atoms
from .spams import code_patches, learn_patch_dictionary

NEEDS_SPAMS = "PatchDenoiser with estimator=None"
_ERROR_MARGIN = 1.3  # standard deviations of the energy of a patch of noise
_PENALTY = 3.0  # noise levels
_LOUDEST = 4.0  # times the error; louder patches would have dense codes and rule the atoms
_MAX_BATCHES = 600


def _freedom(patches: np.ndarray) -> int:
    return patches.shape[1] * (math.prod(patches.shape[2:]) - 1)


def _against_noise(patches: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """The patches as rows, their energies, and the most energy that is taken for noise."""
    rows, freedom = patches.reshape(len(patches), -1), _freedom(patches)
    return rows, np.vecdot(rows, rows), freedom + _ERROR_MARGIN * math.sqrt(2 * freedom)


def _limit_energy(rows: np.ndarray, limit: float) -> np.ndarray:
    return rows * np.sqrt(limit / np.maximum(np.vecdot(rows, rows), limit))[:, None]


def learn_atoms(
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
    rows = _limit_energy(rows, _LOUDEST**2 * error)
    atoms = learn_patch_dictionary(
        rows, start.reshape(n_atoms, -1), _PENALTY, n_batches, NEEDS_SPAMS
    )
    atoms = np.where(atoms.any(axis=1, keepdims=True), atoms, start.reshape(n_atoms, -1))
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


def _takes_signals(estimator: Any) -> bool:
    return hasattr(estimator, "channel_axis")


def _as_input(estimator: Any, patches: np.ndarray, channel_axis: int | None) -> np.ndarray:
    if _takes_signals(estimator):
        return channels_back(patches, estimator.channel_axis)
    return channels_back(patches, channel_axis).reshape(len(patches), -1)


def fit_estimator(
    estimator: Any, patches: np.ndarray, channel_axis: int | None, rng: np.random.Generator
) -> Any:
    """Tell the estimator the patches' layout and noise, and fit it to them."""
    settings: dict[str, Any] = {
        name: int(rng.integers(2**31))
        for name, value in estimator.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    }
    if _takes_signals(estimator) and estimator.channel_axis is None and channel_axis is not None:
        settings["channel_axis"] = channel_axis
    if hasattr(estimator, "noise_std"):
        settings["noise_std"] = 1.0
    with config_context(transform_output="default"):
        estimator.set_params(**settings).fit(_as_input(estimator, patches, channel_axis))
    estimator_residuals(estimator, channel_axis, patches[:64])  # a misfit shows now, not later
    return estimator


def _approximate(estimator: Any, inputs: np.ndarray) -> Any:
    if hasattr(estimator, "reconstruct"):
        return estimator.reconstruct(inputs)
    codes = estimator.transform(inputs)
    if hasattr(estimator, "inverse_transform"):
        return estimator.inverse_transform(codes)
    # Before scikit-learn 1.7, its dictionary learners could not invert.
    atoms = getattr(estimator, "dictionary", getattr(estimator, "components_", None))
    if atoms is None or _takes_signals(estimator):
        return codes
    if getattr(estimator, "split_sign", False):
        codes = np.subtract(*np.hsplit(np.asarray(codes), 2))
    return codes @ atoms


def estimator_residuals(
    estimator: Any, channel_axis: int | None, patches: np.ndarray
) -> np.ndarray:
    """What a fitted estimator's approximation leaves of each patch."""
    inputs = _as_input(estimator, patches, channel_axis)
    with config_context(transform_output="default"):
        outputs = np.asarray(_approximate(estimator, inputs.copy()))  # some work in place
    if outputs.shape != inputs.shape:
        raise ValueError(
            f"estimator turns patches of shape {inputs.shape[1:]} into {outputs.shape[1:]}. It "
            "must give them back, through reconstruct, inverse_transform or transform alone."
        )
    layout = getattr(estimator, "channel_axis", channel_axis)
    return patches - channels_first(outputs.reshape(channels_back(patches, layout).shape), layout)
