"""Filters for classification: one-atom sparse coding of whitened patches.

Plain sparse coding spends its atoms on the few directions that hold most of the energy. Whitening
first spreads them over all the directions that tell patches apart.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._ops.convolution import unit_norm
from ..._ops.geometry import Shape
from ..._ops.patches import draw_corners, patch_view
from ..._problem.penalties import L1
from .banks import Bank

_PATCHES_PER_ATOM, _MIN_PATCHES = 60, 1000  # each atom is the mean of its patches, and needs many
_LOTS = 8  # of patches, each from one batch: samples of many sizes come in many batches


class Clusters(NamedTuple):
    """All that one bank of filters needs to go on learning."""

    whitener: np.ndarray  # (taps, taps)
    sums: np.ndarray  # (K, taps): Σ code·patch; each row points along its atom

    def filters(self) -> np.ndarray:
        """Unit-norm rows that act on raw patches as the atoms do on whitened ones."""
        return unit_norm(unit_norm(self.sums) @ self.whitener)

    def update(self, patches: np.ndarray, penalty: float, share: float) -> Clusters:
        """Mix in patches that are ``share`` of all the data so far."""
        new = _code_sums(patches @ self.whitener, unit_norm(self.sums), penalty) / len(patches)
        return self._replace(sums=((1 - share) * self.sums + share * new).astype(self.sums.dtype))


class Whitening(NamedTuple):
    floor: float  # times the mean eigenvalue, so that faint directions of noise stay faint
    is_signed: bool = True  # atoms ignore a constant; else, of rectified maps, their mean patch


def draw_patches(
    batches: list[np.ndarray], shape: Shape, bank: Bank, rng: np.random.Generator
) -> np.ndarray:
    """Rows of random patches, as the bank's atoms see them. Patches may overhang."""
    sizes = np.array([batch[:, 0].size for batch in batches])
    count = min(max(_MIN_PATCHES, _PATCHES_PER_ATOM * bank.n_atoms), 2 * sizes.sum())
    lots, rows = rng.multinomial(_LOTS, sizes / sizes.sum()), []
    span = bank._replace(is_differenced=False).span(shape)
    taps: Any = (..., *[slice(None, None, bank.dilation)] * len(shape))
    for number in np.flatnonzero(lots):
        widths = [(0, 0)] * 2 + [(n // 2, (n - 1) // 2) for n in span]
        padded, share = np.pad(bank.view(batches[number]), widths), lots[number] * count / _LOTS
        rows.append(
            patch_view(padded, span)[taps][draw_corners(padded, span, math.ceil(share), rng)]
        )
    patches = np.concatenate(rows)
    return patches.reshape(len(patches), -1)


def _whitener(patches: np.ndarray, whitening: Whitening) -> np.ndarray:
    n_taps = patches.shape[1]
    ignored = np.ones(n_taps) if whitening.is_signed else patches.mean(axis=0, dtype=float)
    [ignored] = unit_norm(ignored[None])
    centring = np.eye(n_taps) - (n_taps > 2) * np.outer(ignored, ignored)
    values, vectors = np.linalg.eigh(centring @ (patches.T @ patches) @ centring / len(patches))
    gains = 1 / np.sqrt(np.maximum(values, 0) + whitening.floor * values.mean() + 1e-12)
    return (centring @ (vectors * gains) @ vectors.T).astype(patches.dtype)


def _code_sums(white: np.ndarray, atoms: np.ndarray, penalty: float) -> np.ndarray:
    """Code each patch by its one best atom, soft-thresholded; return ``Σ code·patch``."""
    responses, rows = white @ atoms.T, np.arange(len(white))
    best = np.abs(responses).argmax(axis=1)
    codes = L1(penalty).prox(responses[rows, best])
    return sparse.csc_array((codes, best, np.arange(len(white) + 1)), responses.shape[::-1]) @ white


def learn_clusters(
    patches: np.ndarray,
    n_atoms: int,
    penalty: float,
    whitening: Whitening,
    n_rounds: int,
    rng: np.random.Generator,
) -> Clusters:
    """Alternate between codes and atoms, from random atoms. An unused atom stays as it is."""
    whitener = _whitener(patches, whitening)
    white = patches @ whitener
    sums = 1e-6 * unit_norm(rng.standard_normal((n_atoms, len(whitener))).astype(white.dtype))
    for _ in range(n_rounds):
        atoms = unit_norm(sums)
        sums = 1e-6 * atoms + _code_sums(white, atoms, penalty) / len(white)
    return Clusters(whitener, sums)
