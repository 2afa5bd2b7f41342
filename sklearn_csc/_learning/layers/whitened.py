"""Filters for classification: one-atom sparse coding of whitened patches.

Plain sparse coding spends its atoms on the few directions that hold most of the energy. Whitening
first spreads them over all the directions that tell patches apart.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._ops.convolution import unit_norm
from ..._ops.geometry import Shape
from ..._ops.patches import draw_corners, patch_view
from ..._problem.penalties import L1

_PATCHES_PER_ATOM, _MIN_PATCHES = 120, 5000  # each atom is the mean of its patches, and needs many
_REGULARISER = 1.0  # times the mean eigenvalue, so that faint directions of noise stay faint


class Clusters(NamedTuple):
    """All that one bank of filters needs to go on learning."""

    whitener: np.ndarray  # (taps, taps)
    sums: np.ndarray  # (K, taps): Σ code·patch; each row points along its atom

    def filters(self) -> np.ndarray:
        """Unit-norm rows that act on raw patches as the atoms do on whitened ones."""
        return unit_norm(unit_norm(self.sums) @ self.whitener)

    def update(self, patches: np.ndarray, penalty: float, share: float) -> "Clusters":
        """Mix in patches that are ``share`` of all the data so far."""
        new = _code_sums(patches @ self.whitener, unit_norm(self.sums), penalty) / len(patches)
        return self._replace(sums=((1 - share) * self.sums + share * new).astype(self.sums.dtype))


def draw_patches(
    batches: list[np.ndarray], shape: Shape, dilation: int, n_atoms: int, rng: np.random.Generator
) -> np.ndarray:
    """Rows of random patches, whose entries lie ``dilation`` apart. Patches may overhang."""
    sizes = np.array([batch[:, 0].size for batch in batches])
    count = min(max(_MIN_PATCHES, _PATCHES_PER_ATOM * n_atoms), 2 * sizes.sum())
    span = tuple((size - 1) * dilation + 1 for size in shape)
    rows = []
    for batch, share in zip(batches, rng.multinomial(count, sizes / sizes.sum()), strict=True):
        padded = np.pad(batch, [(0, 0)] * 2 + [(n // 2, (n - 1) // 2) for n in span])
        taps: Any = (..., *[slice(None, None, dilation)] * len(shape))
        view = patch_view(padded, span)[taps]
        rows.append(view[draw_corners(padded, span, share, rng)])
    patches = np.concatenate(rows)
    return patches.reshape(len(patches), -1)


def _whitener(patches: np.ndarray) -> np.ndarray:
    n_taps = patches.shape[1]
    centring = np.eye(n_taps) - (n_taps > 2) / n_taps
    values, vectors = np.linalg.eigh(centring @ (patches.T @ patches) @ centring / len(patches))
    gains = 1 / np.sqrt(np.maximum(values, 0) + _REGULARISER * values.mean() + 1e-12)
    return (centring @ (vectors * gains) @ vectors.T).astype(patches.dtype)


def _code_sums(white: np.ndarray, atoms: np.ndarray, penalty: float) -> np.ndarray:
    """Code each patch by its one best atom, soft-thresholded; return ``Σ code·patch``."""
    responses, rows = white @ atoms.T, np.arange(len(white))
    best = np.abs(responses).argmax(axis=1)
    codes = L1(penalty).prox(responses[rows, best])
    return sparse.csr_array((codes, (best, rows)), responses.shape[::-1]) @ white


def learn_clusters(
    patches: np.ndarray, n_atoms: int, penalty: float, n_rounds: int, rng: np.random.Generator
) -> Clusters:
    """Alternate between codes and atoms, from random atoms. An unused atom stays as it is."""
    whitener = _whitener(patches)
    white = patches @ whitener
    sums = 1e-6 * unit_norm(rng.standard_normal((n_atoms, len(whitener))).astype(white.dtype))
    for _ in range(n_rounds):
        atoms = unit_norm(sums)
        sums = 1e-6 * atoms + _code_sums(white, atoms, penalty) / len(white)
    return Clusters(whitener, sums)
