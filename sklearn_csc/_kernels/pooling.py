"""Reducing code maps, one sign at a time."""

from typing import NamedTuple

import numpy as np

from .jit import kernel
from .simd import keep_first, lanes_of, largest, load, maximum, splat, store, total, where_greater

SUM, ACTIVE, PEAK = range(3)


class Cells(NamedTuple):
    """Boxes of a map, each as the vectors ``first[c]`` to ``first[c + 1]``."""

    first: np.ndarray
    places: np.ndarray
    counts: np.ndarray


@kernel
def _with_slack(maps: np.ndarray, spare: np.ndarray, index: int) -> tuple[np.ndarray, int]:
    """An array and offset from which whole vectors of a map can be read, even of the last one."""
    size = len(spare) - lanes_of(maps)
    if (index + 1) * size + lanes_of(maps) <= len(maps):
        return maps, index * size
    for place in range(size):
        spare[place] = maps[index * size + place]
    return spare, 0


@kernel
def pool(
    out: np.ndarray, maps: np.ndarray, cells: Cells, cuts: np.ndarray, sums_only: bool
) -> None:
    """Add to ``out[statistic, map, level, sign, cell]``; maps are cut at ``cuts[k, level]``."""
    spare = np.zeros(len(maps) // out.shape[1] + lanes_of(maps), maps.dtype)
    for index in range(out.shape[1]):
        values, origin = _with_slack(maps, spare, index)
        for level in range(cuts.shape[1]):
            cut = cuts[index % len(cuts), level]
            for cell in range(len(cells.first) - 1):
                for sign in range(out.shape[3]):
                    sums = active = peaks = splat(maps, 0)
                    for j in range(cells.first[cell], cells.first[cell + 1]):
                        code = keep_first(load(values, origin + cells.places[j]), cells.counts[j])
                        excess = maximum(code * (1 - 2 * sign) - cut, 0)
                        sums += excess
                        active += where_greater(excess, 0, 1, 0)
                        peaks = maximum(peaks, excess)
                    out[SUM, index, level, sign, cell] += total(sums)
                    if not sums_only:
                        out[ACTIVE, index, level, sign, cell] += total(active)
                        before = out[PEAK, index, level, sign, cell]
                        out[PEAK, index, level, sign, cell] = max(before, largest(peaks))


@kernel
def unpool(
    d_maps: np.ndarray, d_sums: np.ndarray, maps: np.ndarray, cells: Cells, cuts: np.ndarray
) -> None:
    """Add the derivative of `pool`'s sums to flat ``d_maps``, which has a vector of slack."""
    size = len(maps) // len(d_sums)
    spare = np.zeros(size + lanes_of(maps), maps.dtype)
    for index in range(len(d_sums)):
        values, origin = _with_slack(maps, spare, index)
        for level in range(cuts.shape[1]):
            cut = cuts[index % len(cuts), level]
            for cell in range(len(cells.first) - 1):
                up = d_sums[index, level, 0, cell]
                down = -d_sums[index, level, 1, cell] if d_sums.shape[2] > 1 else up - up
                for j in range(cells.first[cell], cells.first[cell + 1]):
                    code = keep_first(load(values, origin + cells.places[j]), cells.counts[j])
                    slope = where_greater(code, cut, up, where_greater(-code, cut, down, 0))
                    place = index * size + cells.places[j]
                    store(d_maps, place, load(d_maps, place) + slope)


@kernel
def split_and_bin(out: np.ndarray, maps: np.ndarray, bins: np.ndarray) -> None:
    """Add the positive and negative parts of ``(n, K, P)`` maps to ``out[n, sign, K, bins[P]]``."""
    zero = maps.dtype.type(0)
    for sample in range(len(maps)):
        for k in range(maps.shape[1]):
            for place in range(len(bins)):
                code, cell = maps[sample, k, place], np.uintp(bins[place])
                out[sample, 0, k, cell] += max(code, zero)
                out[sample, 1, k, cell] += max(-code, zero)


@kernel
def unbin(d_maps: np.ndarray, d_out: np.ndarray, maps: np.ndarray, bins: np.ndarray) -> None:
    """Add the derivative of `split_and_bin` to ``d_maps``."""
    for sample in range(len(maps)):
        for k in range(maps.shape[1]):
            for place in range(len(bins)):
                code, cell = maps[sample, k, place], np.uintp(bins[place])
                up, down = d_out[sample, 0, k, cell], d_out[sample, 1, k, cell]
                d_maps[sample, k, place] += up * (code > 0) - down * (code < 0)
