"""Atoms placed on signals at any position, even between two, and the residual that they leave."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._kernels import events as kernels
from ..._kernels.events import Fits, Templates
from ..._ops.convolution import as_matrix
from ..._ops.geometry import box_offsets, spatial_axes

Baseline = Callable[[np.ndarray], np.ndarray] | None
_SEARCH = (3, 1, 1)  # positions that a match may move at a time, by rank


def _templates(atoms: np.ndarray, residual: np.ndarray) -> Templates:
    rank, pitches = atoms.ndim - 2, np.array(residual.strides[1:]) // residual.itemsize
    origins = [0, *(size // 2 for size in atoms.shape[2:])]
    spans = zip(atoms.shape[1:], origins, pitches, strict=True)
    moves = np.arange(-_SEARCH[rank - 1], _SEARCH[rank - 1] + 1)
    corners = np.array(list(itertools.product((-1, 0, 1), repeat=rank)))
    padded = np.pad(atoms, [(0, 0)] * 2 + [(1, 1)] * rank)
    rolled = [np.roll(padded, corner, spatial_axes(atoms)) for corner in corners]
    placed = np.stack([as_matrix(each, atoms.dtype) for each in rolled], axis=1)
    return Templates(
        filters=as_matrix(atoms, atoms.dtype),
        taps=box_offsets([(np.arange(n) - origin) * pitch for n, origin, pitch in spans]),
        search=box_offsets([moves * pitch for pitch in pitches[1:]]),
        near=corners @ pitches[1:],
        corners=corners,
        grams=placed @ placed.swapaxes(1, 2),
    )


class Matching:
    """In float32, and in units of each sample's greatest value. A cell is a flat, padded index."""

    def __init__(
        self, signals: np.ndarray, atoms: np.ndarray, positive: bool, baseline_of: Baseline
    ) -> None:
        self.atoms, self.positive = atoms.astype(np.float32), positive
        self._baseline_of, known = baseline_of, np.nan_to_num(signals)
        self.has_baseline = baseline_of is not None
        self._margin = np.array(atoms.shape[2:]) // 2 + _SEARCH[atoms.ndim - 3] + 1
        self.box: Any = (
            ...,
            *map(slice, self._margin, self._margin + signals.shape[2:], strict=True),
        )
        pads = [(0, 0), (0, 0), *zip(self._margin, self._margin, strict=True)]
        peaks = np.abs(known).reshape(len(known), -1).max(axis=1)
        self.units = np.where(peaks > 0, peaks, 1)
        self._signals = np.pad((known.T / self.units).T.astype(np.float32, order="C"), pads)
        self.observed = np.pad(np.ascontiguousarray(~np.isnan(signals)), pads)
        self._is_inside = np.pad(np.ones(signals.shape, bool), pads).ravel()
        self.residual, self.model = self._signals.copy(), np.zeros_like(self._signals)
        self.templates = _templates(self.atoms, self.residual)
        self.fits = self._unfitted(np.empty(0, np.intp), np.empty(0, np.intp))

    def _unfitted(self, cells: np.ndarray, atoms: np.ndarray) -> Fits:
        offsets = np.zeros((len(cells), len(self._margin)), np.float32)
        return Fits(cells, atoms, offsets, np.zeros(len(cells), np.float32))

    def cells(self, samples: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return np.ravel_multi_index((samples, 0, *(positions + self._margin).T), self.model.shape)

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """Each match's sample and position."""
        samples, _, *positions = np.unravel_index(self.fits.cells, self.model.shape)
        return samples, np.stack(positions, axis=-1) - self._margin

    def patches(self, values: np.ndarray, cells: np.ndarray) -> np.ndarray:
        """A row of padded values for each cell, laid out as an atom is."""
        return values.reshape(-1)[cells[:, None] + self.templates.taps]

    def place(self, fits: Fits) -> None:
        """Add matches as they are."""
        self.fits = Fits._make(map(np.concatenate, zip(self.fits, fits, strict=True)))
        which = np.flatnonzero(fits.amplitudes)
        kernels.add_events(self.residual.reshape(-1), self.templates, fits, which, -1.0)

    def add(self, cells: np.ndarray, atoms: np.ndarray) -> None:
        """Fit new matches in this order, and then all that they may touch."""
        n_old = len(self.fits.cells)
        self.place(self._unfitted(cells, atoms))
        self._refit(n_old + np.arange(len(cells)))
        span = np.ptp(self.templates.taps[: self.atoms[0, 0].size])
        first, last = np.searchsorted(
            np.sort(cells), np.add.outer([-span, span + 1], self.fits.cells)
        )
        self.refit(last > first)

    def refit(self, flags: np.ndarray | bool = True) -> None:
        """The flagged matches, strongest first."""
        order = np.argsort(-np.abs(self.fits.amplitudes), kind="stable")
        self._refit(order[np.broadcast_to(flags, order.shape)[order]])

    def _refit(self, order: np.ndarray) -> None:
        flat = self.residual.reshape(-1)
        kernels.refit(flat, self._is_inside, self.templates, self.fits, order, self.positive)
        self.residual *= self.observed  # so a gap is taken to hold what the matches put there

    def _plus(self, values: np.ndarray, flags: np.ndarray) -> np.ndarray:
        total = values.copy()
        kernels.add_events(total.reshape(-1), self.templates, self.fits, np.flatnonzero(flags), 1.0)
        return total

    def without(self, flags: np.ndarray) -> np.ndarray:
        """The residual, were these matches given up."""
        return self._plus(self.residual, flags) * self.observed

    def drop(self, flags: np.ndarray) -> None:
        self.residual = self.without(flags)
        self.fits = Fits._make(column[~flags] for column in self.fits)

    def rebuild(self) -> None:
        """Bring the model up to date. With their baseline, the signals lost that of the model."""
        self.model = self._plus(np.zeros_like(self.model), self.fits.amplitudes != 0)
        if self._baseline_of is not None:
            self.residual = self._signals - self.model
            self.residual[self.box] += self._baseline_of(self.model[self.box])
            self.residual *= self.observed
