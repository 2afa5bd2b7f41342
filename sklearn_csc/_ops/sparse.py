"""Sparse codes as lists of non-zeros."""

import math
from typing import NamedTuple

import numpy as np
from scipy import sparse

from .geometry import Shape
from .threads import heed_brake, run_serially
from .tiles import Box, Tile, corner


class Codes(NamedTuple):
    """The non-zeros of a batch's code maps, in any order."""

    samples: np.ndarray
    atoms: np.ndarray
    positions: np.ndarray  # (n_nonzeros, rank)
    values: np.ndarray
    shape: Shape  # (n, K, *code_shape)

    @classmethod
    def from_maps(cls, maps: np.ndarray) -> Codes:
        # Several times faster than nonzero, and thresholding leaves many.
        cells = np.flatnonzero(maps != 0)
        values, cells = maps.reshape(-1)[cells], cells.astype("i4" if maps.size < 2**31 else "i8")
        index = np.empty((maps.ndim, len(cells)), cells.dtype)
        for places, length in zip(index[::-1], maps.shape[::-1], strict=True):
            cells, rest = cells // length, cells
            np.subtract(rest, cells * length, out=places)
        return cls(index[0], index[1], index[2:].T, values, maps.shape)

    def to_maps(self, out: np.ndarray | None = None) -> np.ndarray:
        """Dense maps. ``out`` must be zero."""
        maps = np.zeros(self.shape, self.values.dtype) if out is None else out
        maps[self.samples, self.atoms, *self.positions.T] = self.values
        return maps

    def to_rows(self) -> sparse.csr_matrix:
        """Each sample's maps, flattened in C order."""
        columns = np.ravel_multi_index((self.atoms, *self.positions.T), self.shape[1:])
        shape = self.shape[0], math.prod(self.shape[1:])
        # The solvers give entries by position, so a radix sort by atom spares SciPy a full one.
        order = np.argsort(self.atoms.astype(np.min_scalar_type(self.shape[1])), kind="stable")
        values, *index = run_serially(lambda x: x[order], (self.values, self.samples, columns))
        heed_brake()
        return sparse.csr_matrix((values, index), shape)

    @classmethod
    def from_rows(cls, rows: sparse.csr_matrix, shape: Shape) -> Codes:
        """The inverse of `to_rows`."""
        found = rows.tocoo()
        atoms, *positions = np.unravel_index(found.col, shape[1:])
        return cls(found.row, atoms, np.stack(positions, axis=-1), found.data, shape)

    @classmethod
    def join(cls, parts: list[Codes], code_shape: Shape) -> Codes:
        """The codes of whole maps, from those of their tiles."""
        *columns, shapes = zip(*parts, strict=True)
        joined = run_serially(np.concatenate, columns) if len(parts) > 1 else parts[0][:-1]
        return cls._make([*joined, (*shapes[0][:2], *code_shape)])

    def select(self, index: np.ndarray) -> Codes:
        columns = self.samples, self.atoms, self.positions, self.values
        return Codes._make([*(column[index] for column in columns), self.shape])

    def of_first_atoms(self, count: int) -> Codes:
        if count == self.shape[1]:
            return self
        return self.select(self.atoms < count)._replace(
            shape=(self.shape[0], count, *self.shape[2:])
        )

    def inside(self, box: Box) -> Codes:
        is_inside = np.ones(len(self.values), bool)
        for places, span in zip(self.positions.T, box, strict=True):
            is_inside &= (span.start <= places) & (places < span.stop)
        return self if is_inside.all() else self.select(is_inside)

    def shifted(self, offsets: np.ndarray) -> Codes:
        return self._replace(positions=self.positions + offsets) if offsets.any() else self

    def kept_by(self, tile: Tile) -> Codes:
        """From the codes of a tile with its halo, the tile's own, placed in the sample."""
        own = self if tile.inner == tile.outer else self.inside(tile.kept)
        return own.shifted(corner(tile.outer))
