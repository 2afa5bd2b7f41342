"""Summaries of code maps: over cells for a classifier, and over pairs for the next layer."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from .._kernels import pooling as kernels
from .._kernels.pooling import ACTIVE, PEAK, SUM, Cells
from .._kernels.simd import n_lanes
from .geometry import Shape, box_offsets, code_shape
from .pyramid import repeat_pairs
from .tiles import Tile, whole_box

_OVERLAP = 0.25  # of a cell, on each side
_SOFTENING = 0.01  # keeps the square root's slope finite at zero
_Span = tuple[int, int]


class Pooling(NamedTuple):
    """What to measure in each map."""

    grids: tuple[int, ...]  # a pyramid: the cells along each axis, at each of its levels
    cuts: tuple[float, ...] = (0.0,)  # further thresholds, in units of each map's spread
    sums_only: bool = True  # else the share of active positions and the maximum too
    n_signs: int = 2

    def n_features(self, rank: int) -> int:
        """For each map."""
        n_statistics = len(self.cuts) if self.sums_only else 2 * len(self.cuts) + 1
        return n_statistics * self.n_signs * sum(n**rank for n in self.grids)

    def cuts_for(self, spreads: np.ndarray, maps: np.ndarray) -> np.ndarray:
        return np.multiply.outer(spreads, self.cuts).astype(maps.dtype)


def _windows(length: int, count: int) -> list[_Span]:
    """Overlapping windows that cover an axis symmetrically, none of them empty."""
    step = length / (count + 2 * _OVERLAP)
    starts = [min(round(i * step), length - 1) for i in range(count)]
    stops = [length - start for start in starts[::-1]]
    return [(start, max(stop, start + 1)) for start, stop in zip(starts, stops, strict=True)]


def _boxes(shape: Shape, grids: Shape) -> Iterator[tuple[_Span, ...]]:
    for count in grids:
        yield from itertools.product(*(_windows(n, count) for n in shape))


@lru_cache(maxsize=64)
def _cells(
    shape: Shape, grids: Shape, lanes: int, spans: tuple[tuple[int, int, int], ...], held: Shape
) -> Cells:
    """The cells of maps of ``shape``, within an array of shape ``held``.

    For each axis, ``spans`` has the start and the stop of what is pooled, and the array's start.
    """
    places, counts = [], []
    for box in _boxes(shape, grids):
        *leading, (left, right) = (
            (max(start, low) - origin, min(stop, high) - origin)
            for (start, stop), (low, high, origin) in zip(box, spans, strict=True)
        )
        rows = [np.arange(*ends) * math.prod(held[i + 1 :]) for i, ends in enumerate(leading)]
        starts, columns = box_offsets(rows), np.arange(left, right, lanes)
        places.append(box_offsets([starts, columns]))
        counts.append(np.tile(np.minimum(right - columns, lanes), len(starts)))
    return Cells(np.cumsum([0, *map(len, places)]), np.concatenate(places), np.concatenate(counts))


def _cells_in(maps: np.ndarray, pooling: Pooling, shape: Shape, tile: Tile) -> Cells:
    spans = tuple((own.start, own.stop, held.start) for held, own in zip(*tile, strict=True))
    return _cells(shape, pooling.grids, n_lanes(maps.dtype), spans, maps.shape[2:])


@lru_cache(maxsize=64)
def _areas(shape: Shape, grids: Shape, dtype: np.dtype) -> np.ndarray:
    boxes = _boxes(shape, grids)
    return np.array([math.prod(stop - start for start, stop in box) for box in boxes], dtype)


def pool_tile(
    maps: np.ndarray, pooling: Pooling, spreads: np.ndarray, shape: Shape, tile: Tile
) -> np.ndarray:
    """The statistics of one tile of maps whose whole shape is ``shape``."""
    cells = _cells_in(maps, pooling, shape, tile)
    sizes = (len(maps) * maps.shape[1], len(pooling.cuts), pooling.n_signs, len(cells.first) - 1)
    out = np.zeros((1 if pooling.sums_only else 3, *sizes), maps.dtype)
    kernels.pool(out, maps.reshape(-1), cells, pooling.cuts_for(spreads, maps), pooling.sums_only)
    return out.reshape(len(out), *maps.shape[:2], *sizes[1:])


def _root(values: np.ndarray) -> np.ndarray:
    values += _SOFTENING**2
    np.sqrt(values, out=values)
    values -= _SOFTENING
    return values


def to_features(
    tiles: list[np.ndarray], pooling: Pooling, spreads: np.ndarray, shape: Shape
) -> np.ndarray:
    """Join the tiles' statistics into rows of dimensionless, square-rooted features."""
    dtype = tiles[0].dtype
    areas, units = _areas(shape, pooling.grids, dtype), spreads.astype(dtype)[:, None, None, None]
    parts = [sum(tile[SUM] for tile in tiles) / (areas * units)]
    if not pooling.sums_only:
        parts.append(sum(tile[ACTIVE] for tile in tiles) / areas)
        parts.append(np.max([tile[PEAK, :, :, :1] for tile in tiles], axis=0) / units)
    return _root(np.concatenate(parts, axis=2)).reshape(len(parts[0]), -1)


def features_gradient(
    d_features: np.ndarray,
    features: np.ndarray,
    maps: np.ndarray,
    pooling: Pooling,
    spreads: np.ndarray,
) -> np.ndarray:
    """Pull a gradient in the features of a ``sums_only`` pooling back to the maps."""
    shape = maps.shape[2:]
    cells = _cells_in(maps, pooling, shape, Tile(whole_box(shape), whole_box(shape)))
    areas = _areas(shape, pooling.grids, maps.dtype)
    d_sums = (d_features / (2 * (features + _SOFTENING))).reshape(*maps.shape[:2], -1, len(areas))
    d_sums /= areas * spreads.astype(maps.dtype)[:, None, None]
    d_sums = d_sums.reshape(-1, len(pooling.cuts), pooling.n_signs, len(areas))
    d_maps = np.zeros(maps.size + n_lanes(maps.dtype), maps.dtype)
    kernels.unpool(d_maps, d_sums, maps.reshape(-1), cells, pooling.cuts_for(spreads, maps))
    return d_maps[: maps.size].reshape(maps.shape)


@lru_cache(maxsize=16)
def _bins(shape: Shape) -> np.ndarray:
    halves = code_shape(shape, 2)
    steps = [np.arange(n) // 2 * math.prod(halves[axis + 1 :]) for axis, n in enumerate(shape)]
    return box_offsets(steps).astype(np.uint32)


def halve(maps: np.ndarray, unit: float) -> np.ndarray:
    """Split signs into ``2K`` channels, average pairs along each axis, and take the square root."""
    n, n_maps, *shape = maps.shape
    halves = code_shape(tuple(shape), 2)
    out = np.zeros((n, 2, n_maps, math.prod(halves)), maps.dtype)
    kernels.split_and_bin(out, maps.reshape(n, n_maps, -1), _bins(tuple(shape)))
    out *= 1 / (unit * 2 ** len(shape))
    _root(out)
    out *= unit
    return out.reshape(n, 2 * n_maps, *halves)


def add_halve_gradient(
    d_maps: np.ndarray, d_halved: np.ndarray, halved: np.ndarray, maps: np.ndarray, unit: float
) -> None:
    """Pull a gradient in the output of `halve` back, and add it to ``d_maps``."""
    flat = (*maps.shape[:2], -1)
    d_out = d_halved * (unit / 2 ** (maps.ndim - 1)) / (halved + _SOFTENING * unit)
    d_out = d_out.reshape(len(maps), 2, *flat[1:])
    kernels.unbin(d_maps.reshape(flat), d_out, maps.reshape(flat), _bins(maps.shape[2:]))


def unhalve(halved: np.ndarray, shape: Shape) -> np.ndarray:
    """Join the signs and repeat each value: a picture of the maps, not an inverse of `halve`."""
    return repeat_pairs(np.subtract(*np.split(halved, 2, axis=1)), shape)
