"""Sparse codes as lists of non-zeros."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .geometry import Shape, Tile


class Codes(NamedTuple):
    """The non-zeros of a batch's code maps, sorted by sample and position."""

    samples: np.ndarray
    atoms: np.ndarray
    positions: np.ndarray  # (n_nonzeros, rank)
    values: np.ndarray
    shape: Shape  # (n, K, *code_shape)

    @classmethod
    def from_maps(cls, maps: np.ndarray) -> "Codes":
        samples, *positions, atoms = np.nonzero(np.moveaxis(maps, 1, -1))
        values = maps[samples, atoms, *positions]
        return cls(samples, atoms, np.stack(positions, axis=-1), values, maps.shape)

    def to_maps(self, out: np.ndarray | None = None) -> np.ndarray:
        """Dense maps. ``out`` must be zero."""
        maps = np.zeros(self.shape, self.values.dtype) if out is None else out
        maps[self.samples, self.atoms, *self.positions.T] = self.values
        return maps

    def to_rows(self) -> sparse.csr_matrix:
        """Each sample's maps, flattened in C order."""
        columns = np.ravel_multi_index((self.atoms, *self.positions.T), self.shape[1:])
        shape = self.shape[0], math.prod(self.shape[1:])
        # Sorted by position already, the entries need only a radix sort by atom.
        order = np.argsort(self.atoms.astype(np.min_scalar_type(self.shape[1])), kind="stable")
        return sparse.csr_matrix((self.values[order], (self.samples[order], columns[order])), shape)

    @classmethod
    def from_rows(cls, rows: sparse.csr_matrix, shape: Shape) -> "Codes":
        """The inverse of `to_rows`, except that the entries are not sorted."""
        found = rows.tocoo()
        atoms, *positions = np.unravel_index(found.col, shape[1:])
        return cls(found.row, atoms, np.stack(positions, axis=-1), found.data, shape)

    @classmethod
    def join(cls, parts: list["Codes"], code_shape: Shape) -> "Codes":
        """The codes of whole maps, from those of their tiles."""
        columns = zip(*(part[:4] for part in parts), strict=True)
        joined = cls._make([*map(np.concatenate, columns), (*parts[0].shape[:2], *code_shape)])
        is_sorted = len(parts) == 1 or joined.shape[0] == 1
        return joined if is_sorted else joined.select(np.argsort(joined.samples, kind="stable"))

    def moved(self, rows: int) -> "Codes":
        """Shifted along the first spatial axis."""
        shift = np.eye(self.positions.shape[1], dtype=np.intp)[0] * rows
        return self._replace(positions=self.positions + shift) if rows else self

    def within(self, tile: Tile) -> "Codes":
        """From the codes of a tile with its halo, the tile's own, placed in the sample."""
        rows = self.positions[:, 0]
        is_own = (tile.kept.start <= rows) & (rows < tile.kept.stop)
        return (self if is_own.all() else self.select(is_own)).moved(tile.outer.start)

    def select(self, index: np.ndarray) -> "Codes":
        return Codes._make([*(part[index] for part in self[:4]), self.shape])
