"""All that learning needs to know of a working set's codes."""

from typing import NamedTuple

import numpy as np

from ..._kernels import descent as kernels
from ..._kernels.simd import aligned_zeros
from ..._kernels.survey import Entries
from ..._ops.geometry import Grid
from .working_set import WorkingSet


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
        return self.lags[:, :, *(size // 2 for size in self.lags.shape[2:])].diagonal()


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
    n_atoms, entries = len(atoms), state.nonzeros()
    grid.fill_ghosts(state.buffer)
    packed = aligned_zeros((n_atoms, state.residual.packed.shape[1]), grid.dtype)
    kernels.add_patches(packed, state.residual, entries)

    entries = _with_twins(grid, entries)
    products = np.zeros((n_atoms, len(grid.lag_rows), grid.lag_shape[-1], n_atoms), grid.dtype)
    kernels.add_lag_products(products, entries, grid.lag_rows)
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
