"""The dictionary half of alternating minimisation, from statistics of the sparse codes."""

from typing import NamedTuple

import numpy as np

from .._kernels import descent as kernels
from .._kernels.simd import aligned_zeros
from .._kernels.survey import Entries
from .._models.working_set import WorkingSet
from .._ops.convolution import analyse, unit_norm
from .._ops.geometry import Grid, spatial_axes

_N_STEPS = 6


class Statistics(NamedTuple):
    """For fixed codes, moving the atoms by Δ adds at most ``½⟨Δ, HΔ⟩ − ⟨gradient, Δ⟩``.

    That is exact away from edges and gaps. Its size does not depend on that of the data, and the
    statistics of separate batches add up.
    """

    gradient: np.ndarray  # (K, C, *atom)
    lags: np.ndarray  # (K, K, *lags): H, as filters that act on each channel of the atoms

    @property
    def usage(self) -> np.ndarray:
        """``Σz²`` for each atom."""
        return self.lags.reshape(*self.lags.shape[:2], -1)[
            ..., self.lags[0, 0].size // 2
        ].diagonal()


def _with_twins(grid: Grid, entries: Entries) -> Entries:
    """Add an entry at each place where one wraps round to."""
    parts = [entries]
    while len(grid.twins) and len(parts[-1].starts):
        starts, atoms, values = parts[-1]
        places = starts % grid.sample_size
        wraps = (twins := grid.twins[places]) >= 0
        parts.append(Entries((starts - places + twins)[wraps], atoms[wraps], values[wraps]))
    if len(parts) == 1:
        return entries
    starts, atoms, values = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(starts, kind="stable")
    return Entries(starts[order], atoms[order], values[order])


def collect_statistics(state: WorkingSet) -> Statistics:
    """The statistics of a working set's codes, in its units."""
    grid, atoms = state.grid, state.dictionary.atoms
    n_atoms, entries = (
        len(atoms),
        Entries(*(part[state.entries.values != 0] for part in state.entries)),
    )
    grid.fill_ghosts(state.residual)
    packed = aligned_zeros((n_atoms, state.canvas.packed.shape[1]), grid.dtype)
    kernels.add_patches(packed, state.canvas, entries)

    entries = _with_twins(grid, entries)
    products = np.zeros((n_atoms, len(grid.lag_rows), grid.lag_shape[-1], n_atoms), grid.dtype)
    kernels.add_pairs(products, entries, grid.lag_rows)
    half = np.moveaxis(products.reshape(n_atoms, -1, n_atoms), 2, 1)
    lags = half[..., ::-1] + half.swapaxes(0, 1)
    own = np.bincount(entries.atoms, np.square(entries.values), n_atoms)
    lags[np.arange(n_atoms), np.arange(n_atoms), lags.shape[2] // 2] += own
    lags = lags.reshape(n_atoms, n_atoms, *grid.lag_shape)
    for axis, step in enumerate(grid.stride, start=2):
        if step > 1:
            gaps = np.repeat(np.arange(1, lags.shape[axis]), step - 1)
            lags = np.insert(lags, gaps, 0, axis)
    return Statistics(packed[:, grid.chunks[1]].reshape(atoms.shape), np.ascontiguousarray(lags))


def project(atoms: np.ndarray, rank1: bool) -> np.ndarray:
    """The nearest unit-norm atoms; with ``rank1``, each a channel pattern times a waveform."""
    if rank1:
        left, _, right = np.linalg.svd(atoms.reshape(*atoms.shape[:2], -1), full_matrices=False)
        return (left[:, :, :1] * right[:, :1]).reshape(atoms.shape)
    return unit_norm(atoms)


def curvature(statistics: Statistics, change: np.ndarray) -> np.ndarray:
    """``HΔ``."""
    return analyse(change.swapaxes(0, 1), statistics.lags).swapaxes(0, 1)


def improve_atoms(atoms: np.ndarray, statistics: Statistics, rank1: bool) -> np.ndarray:
    """Lower the bound by projected gradient steps of Barzilai and Borwein's length."""
    axes, usage = (1, *spatial_axes(atoms)), statistics.usage
    weights = np.expand_dims(np.maximum(usage, 1e-30 + 1e-6 * usage.max()), axes)
    gradient, length = statistics.gradient, 0.5
    for _ in range(_N_STEPS):
        change = project(atoms + length * gradient / weights, rank1) - atoms
        bend = curvature(statistics, change)
        quadratic = float((change * bend).sum())
        if quadratic <= 0:
            break
        if quadratic / 2 < (change * gradient).sum():
            atoms, gradient = atoms + change, gradient - bend
            length = min(float((weights * change * change).sum()) / quadratic, 1e3)
        else:
            length = min(length / 3, float((weights * change * change).sum()) / quadratic)
    return atoms
