"""Statistics of code maps over cells, as features for a classifier."""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np

from .._kernels import pooling as kernels
from .._kernels.pooling import Cells
from .._kernels.simd import n_lanes
from .geometry import Shape, box_offsets
from .tiles import Tile, whole_box

SOFTENING = 0.01  # keeps the square root's slope finite at zero
_OVERLAP = 0.25  # of a box, on each side
_BELL_WIDTH, _BELL_REACH = 0.5, 1.25  # its standard deviation and its end, in cells
_FAINT_CELL = 0.02  # of the spread: a cell with less activity than this is not evened out


class Pooling(NamedTuple):
    """What to measure in each sign of each map."""

    grids: tuple[int, ...]  # a pyramid: the cells along each axis, at each of its levels
    cuts: tuple[float, ...] = (0.0,)  # further thresholds, in units of each map's spread
    statistics: tuple[str, ...] = ("mean",)  # or the "active" share; the "peak" over the first cut
    n_signs: int = 2
    n_rivals: int = 1  # of each run of this many maps, only the largest code counts
    is_bell: bool = False  # cells are Gaussian bells, not boxes
    locality: float = 1.0  # the share that a cell keeps of its difference from all cells' mean
    evening: float = 0.0  # the power of its mean over all maps by which a cell is divided

    @property
    def rows(self) -> list[str]:
        """The statistic of each of a map's rows, in the order in which `pool_tile` gives them."""
        counts = {"mean": len(self.cuts), "active": len(self.cuts), "peak": 1}
        return [name for name in counts if name in self.statistics for _ in range(counts[name])]

    @property
    def is_differentiable(self) -> bool:
        return tuple(self.statistics) == ("mean",) and self.n_rivals == 1

    def n_features(self, rank: int) -> int:
        """For each map."""
        return len(self.rows) * self.n_signs * sum(n**rank for n in self.grids)

    def cuts_for(self, spreads: np.ndarray, maps: np.ndarray) -> np.ndarray:
        return np.multiply.outer(spreads, self.cuts).astype(maps.dtype)


def count_per_map(poolings: list[Pooling], rank: int) -> int:
    return sum(pooling.n_features(rank) for pooling in poolings)


class Window(NamedTuple):
    """One cell along one axis."""

    start: int
    stop: int
    centre: float = 0.0
    width: float = math.inf

    def clipped(self, start: int, stop: int) -> Window:
        return self._replace(start=max(start, self.start), stop=min(stop, self.stop))

    def weights(self) -> np.ndarray:
        return np.exp(-0.5 * ((np.arange(self.start, self.stop) - self.centre) / self.width) ** 2)

    def area(self) -> float:
        return self.stop - self.start if self.width == math.inf else self.weights().sum()


def windows(length: int, count: int, is_bell: bool = False) -> list[Window]:
    """Overlapping windows that cover an axis symmetrically, none of them empty."""
    step = length / (count + 2 * _OVERLAP)
    starts = [round(i * step) for i in range(count)]
    bells: list[tuple[float, ...]] = [()] * count
    if is_bell and count > 1:
        step = length / count
        starts = [max(0, round((i + 0.5 - _BELL_REACH) * step)) for i in range(count)]
        bells = [((i + 0.5) * step - 0.5, _BELL_WIDTH * max(step, 1)) for i in range(count)]
    starts = [min(start, length - 1) for start in starts]
    ends = zip(starts, starts[::-1], bells, strict=True)
    return [Window(start, max(length - back, start + 1), *bell) for start, back, bell in ends]


def _boxes(shape: Shape, grids: Shape, is_bell: bool) -> Iterator[tuple[Window, ...]]:
    for count in grids:
        yield from itertools.product(*(windows(n, count, is_bell) for n in shape))


@lru_cache(maxsize=64)
def _cells(
    shape: Shape,
    grids: Shape,
    is_bell: bool,
    dtype: np.dtype,
    spans: tuple[tuple[int, int, int], ...],
    held: Shape,
) -> Cells:
    """The cells of maps of ``shape``, within an array of shape ``held``.

    For each axis, ``spans`` has the start and the stop of what is pooled, and the array's start.
    """
    lanes, places, across, along = n_lanes(dtype), [], [], []
    profiles, n_weights = [np.zeros(lanes)], lanes
    for box in _boxes(shape, grids, is_bell):
        own = [window.clipped(*span[:2]) for window, span in zip(box, spans, strict=True)]
        *rows, columns = (
            (np.arange(window.start, window.stop) - span[2]) * math.prod(held[axis + 1 :])
            for axis, (window, span) in enumerate(zip(own, spans, strict=True))
        )
        starts, vectors = box_offsets(rows), np.arange(0, len(columns), lanes)
        heights = reduce(np.multiply.outer, (window.weights() for window in own[:-1]), np.ones(()))
        places.append(box_offsets([starts, columns[vectors]]))
        across.append(np.repeat(heights, len(vectors)))
        along.append(np.tile(n_weights + vectors, len(starts)))
        profiles += [own[-1].weights(), np.zeros(-len(columns) % lanes)]
        n_weights += len(vectors) * lanes
    return Cells(
        first=np.cumsum([0, *map(len, places)]),
        places=np.concatenate(places),
        across=np.concatenate(across, dtype=dtype),
        along=np.concatenate(along),
        profiles=np.concatenate(profiles, dtype=dtype),
    )


def _cells_in(maps: np.ndarray, pooling: Pooling, shape: Shape, tile: Tile) -> Cells:
    spans = tuple((own.start, own.stop, held.start) for held, own in zip(*tile, strict=True))
    return _cells(shape, pooling.grids, pooling.is_bell, maps.dtype, spans, maps.shape[2:])


@lru_cache(maxsize=64)
def _areas(shape: Shape, grids: Shape, is_bell: bool) -> np.ndarray:
    return np.array([math.prod(map(Window.area, box)) for box in _boxes(shape, grids, is_bell)])


def keep_winners(maps: np.ndarray, spreads: np.ndarray, n_rivals: int) -> np.ndarray:
    """Zero each code that one of its rivals beats, in units of their spreads."""
    if n_rivals == 1:
        return maps
    flat, size = maps.reshape(*maps.shape[:2], -1), maps[0, 0].size
    if size < n_lanes(maps.dtype):
        flat = np.pad(flat, [(0, 0), (0, 0), (0, n_lanes(maps.dtype) - size)])
    winners, gains = np.empty_like(flat), (spreads.max() / spreads).astype(maps.dtype)
    kernels.keep_winners(winners, flat, gains, n_rivals)
    return np.ascontiguousarray(winners[..., :size]).reshape(maps.shape)


def pool_tile(
    maps: np.ndarray, pooling: Pooling, spreads: np.ndarray, shape: Shape, tile: Tile
) -> np.ndarray:
    """``[sample, map, row, sign, cell]`` of one tile of maps whose whole shape is ``shape``.

    Rivals have been through `keep_winners`.
    """
    cells, rows = _cells_in(maps, pooling, shape, tile), pooling.rows
    out = np.empty((*maps.shape[:2], len(rows), pooling.n_signs, len(cells.first) - 1), maps.dtype)
    firsts = tuple(rows.index(name) if name in rows else -1 for name in ("mean", "active", "peak"))
    cuts = pooling.cuts_for(spreads, maps)
    kernels.pool(out, maps.reshape(-1), cells, cuts, firsts)
    return out


def soft_root(values: np.ndarray) -> np.ndarray:
    """A square root of finite slope, in place."""
    values += SOFTENING**2
    np.sqrt(values, out=values)
    values -= SOFTENING
    return values


def _units(pooling: Pooling, spreads: np.ndarray, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """What turns each ``[map, row, sign, cell]`` into a number without a unit."""
    areas, spreads = _areas(shape, pooling.grids, pooling.is_bell), spreads[:, None, None]
    units = np.empty((len(spreads), len(pooling.rows), pooling.n_signs, len(areas)), dtype)
    for row, name in enumerate(pooling.rows):
        units[:, row] = (1 if name == "active" else spreads) * (1 if name == "peak" else areas)
    return units


def _blend(values: np.ndarray, locality: float) -> np.ndarray:
    """Move the cells towards their mean. This map is its own adjoint."""
    if locality == 1:
        return values
    n_cells = values.shape[-1]
    mixing = locality * np.eye(n_cells) + (1 - locality) / n_cells
    return (values.reshape(-1, n_cells) @ mixing.astype(values.dtype)).reshape(values.shape)


def _activity(values: np.ndarray) -> np.ndarray:
    """The mean of each sample's cell over all maps, with a floor."""
    return values.mean(axis=(1, 2, 3), keepdims=True) + _FAINT_CELL


class Pooled(NamedTuple):
    """One pooling of one layer."""

    pooling: Pooling
    spreads: np.ndarray
    shape: Shape  # of the maps
    values: np.ndarray  # [sample, map, row, sign, cell], without a unit

    @classmethod
    def join(
        cls, tiles: list[np.ndarray], pooling: Pooling, spreads: np.ndarray, shape: Shape
    ) -> Pooled:
        values = reduce(np.add, tiles) / (units := _units(pooling, spreads, shape, tiles[0].dtype))
        if "peak" in pooling.statistics and len(tiles) > 1:
            values[:, :, -1] = np.max([tile[:, :, -1] for tile in tiles], axis=0) / units[:, -1]
        return cls(pooling, spreads, shape, _blend(values, pooling.locality))

    def features(self) -> np.ndarray:
        power = self.pooling.evening
        values = self.values * _activity(self.values) ** -power if power else self.values.copy()
        return soft_root(values).reshape(len(values), -1)

    def pull_back(
        self, d_features: np.ndarray, features: np.ndarray, maps: np.ndarray
    ) -> np.ndarray:
        """The gradient in the whole maps, if the pooling is differentiable."""
        pooling, spreads, shape, values = self
        d_values = (d_features / (2 * (features + SOFTENING))).reshape(values.shape)
        if pooling.evening:
            activity = _activity(values)
            shared = (d_values * values).mean(axis=(1, 2, 3), keepdims=True)
            d_values -= pooling.evening * shared / activity
            d_values *= activity**-pooling.evening
        d_sums = _blend(d_values, pooling.locality) / _units(pooling, spreads, shape, maps.dtype)
        cells = _cells_in(maps, pooling, shape, Tile(whole_box(shape), whole_box(shape)))
        d_maps, cuts = np.zeros(maps.size + n_lanes(maps.dtype), maps.dtype), pooling.cuts_for
        d_rows = d_sums.reshape(-1, *values.shape[2:])
        kernels.unpool(d_maps, d_rows, maps.reshape(-1), cells, cuts(spreads, maps))
        return d_maps[: maps.size].reshape(maps.shape)
