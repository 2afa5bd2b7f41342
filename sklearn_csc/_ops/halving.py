"""What stands between two layers: split signs, average, keep every second position, take a root."""

import math
from functools import lru_cache

import numpy as np

from .._kernels.halving import add_split_gradient, split_and_sum
from .geometry import Shape, code_shape
from .pooling import SOFTENING, soft_root
from .pyramid import repeat_pairs


@lru_cache(maxsize=16)
def _sources(shape: Shape, window: int, wraps: bool) -> tuple[np.ndarray, np.ndarray]:
    """The flat rows, and the columns, that each output reads."""

    def along(length: int) -> np.ndarray:
        places = np.arange(0, length, 2)[:, None] + np.arange(2 - window, 2)
        return places % length if wraps else np.where(places < 0, length, places)

    rows, outside = np.zeros((1, 1), int), math.prod(shape[:-1])
    for length in shape[:-1]:
        places = along(length)[None, :, None]
        flat = np.where(places < length, rows[:, None, :, None] * length + places, outside)
        rows = flat.reshape(len(rows) * places.shape[1], -1)
    return rows.astype(np.uintp), along(shape[-1]).astype(np.uintp)


def _by_rows(maps: np.ndarray) -> np.ndarray:
    return maps.reshape(*maps.shape[:2], -1, maps.shape[-1])


def halve(maps: np.ndarray, unit: float, window: int, wraps: bool) -> np.ndarray:
    """``2K`` channels: the root of each sign's means over ``window`` positions of each axis."""
    n, n_maps, *shape = maps.shape
    rows, columns = _sources(tuple(shape), window, wraps)
    out = np.empty((n, 2, n_maps, len(rows), len(columns)), maps.dtype)
    split_and_sum(out, _by_rows(maps), rows, columns)
    out *= 1 / (unit * window ** len(shape))
    soft_root(out)
    out *= unit
    return out.reshape(n, 2 * n_maps, *code_shape(tuple(shape), 2))


def add_halve_gradient(
    d_maps: np.ndarray,
    d_halved: np.ndarray,
    halved: np.ndarray,
    maps: np.ndarray,
    unit: float,
    window: int,
    wraps: bool,
) -> None:
    """Pull a gradient in the output of `halve` back, and add it to ``d_maps``."""
    rows, columns = _sources(maps.shape[2:], window, wraps)
    d_out = d_halved * (unit / 2 / window ** (maps.ndim - 2)) / (halved + SOFTENING * unit)
    d_out = d_out.reshape(len(maps), 2, -1, len(rows), len(columns))
    add_split_gradient(_by_rows(d_maps), d_out, _by_rows(maps), rows, columns)


def unhalve(halved: np.ndarray, shape: Shape) -> np.ndarray:
    """Join the signs and repeat each value: a picture of the maps, not an inverse of `halve`."""
    return repeat_pairs(np.subtract(*np.split(halved, 2, axis=1)), shape)
