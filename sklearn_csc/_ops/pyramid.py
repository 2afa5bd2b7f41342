"""Halving and doubling the resolution of ``(n, C, *spatial)`` arrays, with exact adjoints."""

from functools import cache, reduce

import numpy as np

from .convolution import analyse, synthesise
from .geometry import Shape, spatial_axes

# Centred on a pair. The factor keeps the power that white noise has at low frequencies.
BINOMIAL = np.array([0, 1, 3, 3, 1]) / 8 * np.sqrt(2)


def _along(axis: int, start: int) -> tuple[slice, ...]:
    return (*[slice(None)] * axis, slice(start, None, 2))


def pair_sums(maps: np.ndarray) -> np.ndarray:
    """The sum over each block of two entries along every axis. An odd last entry stands alone."""
    for axis in spatial_axes(maps):
        even, odd = maps[_along(axis, 0)], maps[_along(axis, 1)]
        if even.shape == odd.shape:
            maps = even + odd
        else:
            maps = even.copy()
            maps[*[slice(None)] * axis, : odd.shape[axis]] += odd
    return maps


def repeat_pairs(maps: np.ndarray, shape: Shape) -> np.ndarray:
    """The adjoint of `pair_sums`, for maps that had this spatial shape."""
    for axis in reversed(spatial_axes(maps)):
        length = shape[axis - 2]
        doubled = np.empty((*maps.shape[:axis], length, *maps.shape[axis + 1 :]), maps.dtype)
        doubled[_along(axis, 0)] = maps
        doubled[_along(axis, 1)] = maps[*[slice(None)] * axis, : length // 2]
        maps = doubled
    return maps


def pair_shares(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """One over the number of entries in each block."""
    shares = [np.where(np.arange(1, n + 1, 2) < n, 0.5, 1).astype(dtype) for n in shape]
    return reduce(np.multiply.outer, shares)


def pair_means(maps: np.ndarray) -> np.ndarray:
    """The mean over each block of `pair_sums`."""
    sums = pair_sums(maps)
    sums *= pair_shares(maps.shape[2:], maps.dtype)
    return sums


@cache
def _binomial_atom(rank: int) -> np.ndarray:
    return reduce(np.multiply.outer, [BINOMIAL] * rank)[None, None]


def coarsen(signals: np.ndarray) -> np.ndarray:
    """Smooth each channel, and keep one value for each pair."""
    planes = signals.reshape(-1, 1, *signals.shape[2:])
    coarse = analyse(planes, _binomial_atom(signals.ndim - 2), "reflect", 2)
    return coarse.reshape(*signals.shape[:2], *coarse.shape[2:])


def refine(coarse: np.ndarray, shape: Shape) -> np.ndarray:
    """The adjoint of `coarsen`, for signals that had this spatial shape."""
    planes = coarse.reshape(-1, 1, *coarse.shape[2:])
    fine = synthesise(planes, _binomial_atom(len(shape)), "reflect", 2, shape)
    return fine.reshape(*coarse.shape[:2], *shape)


def pyramid(signals: np.ndarray, n_scales: int) -> list[np.ndarray]:
    """The signals, and each coarser version of them."""
    scales = [signals]
    while len(scales) < n_scales:
        scales.append(coarsen(scales[-1]))
    return scales


def collapse(scales: list[np.ndarray]) -> np.ndarray:
    """The adjoint of `pyramid`. Overwrites the scales."""
    total = scales[-1]
    for finer in scales[-2::-1]:
        total = np.add(finer, refine(total, finer.shape[2:]), out=finer)
    return total
