"""Reducing code maps over weighted cells, with the two signs kept apart."""

from typing import NamedTuple

import numpy as np

from .jit import inner_kernel, kernel
from .simd import lanes_of, largest, load, maximum, splat, store, total, where_greater


class Cells(NamedTuple):
    """Parts of a map, each as the vectors ``first[c]`` to ``first[c + 1]``.

    The weights of vector ``j`` are ``across[j]`` times the profile that starts at ``along[j]``.
    """

    first: np.ndarray
    places: np.ndarray
    across: np.ndarray
    along: np.ndarray
    profiles: np.ndarray


@kernel
def _split_tail(maps: np.ndarray, n_maps: int) -> tuple[int, np.ndarray]:
    """How many maps can be read by whole vectors, and a padded copy of the others."""
    size = len(maps) // n_maps
    n_safe = max(0, (len(maps) - lanes_of(maps)) // size)
    tail = np.zeros(len(maps) - n_safe * size + lanes_of(maps), maps.dtype)
    for place in range(len(maps) - n_safe * size):
        tail[place] = maps[n_safe * size + place]
    return n_safe, tail


@inner_kernel
def _pool_map(
    out: np.ndarray,
    values: np.ndarray,
    origin: int,
    cells: Cells,
    cuts: np.ndarray,
    rows: tuple[int, int, int],
) -> None:
    """Write ``out[row, sign, cell]``. With one sign, the positive part overwrites the negative."""
    first, places, across, along, profiles = cells
    (sum_row, active_row, peak_row), last, zero = rows, out.shape[1] - 1, splat(values, 0)
    for cell in range(len(first) - 1):
        vectors = range(np.uintp(first[cell]), np.uintp(first[cell + 1]))
        for level in range(len(cuts) if sum_row >= 0 else 0):
            cut, up, down = cuts[level], zero, zero
            for j in vectors:
                code, weight = (
                    load(values, origin + places[j]),
                    load(profiles, along[j]) * across[j],
                )
                up += maximum(code - cut, 0) * weight
                down += maximum(-cut - code, 0) * weight
            out[sum_row + level, last, cell], out[sum_row + level, 0, cell] = total(down), total(up)
        for level in range(len(cuts) if active_row >= 0 else 0):
            cut, up, down, row = cuts[level], zero, zero, active_row + level
            for j in vectors:
                code, weight = (
                    load(values, origin + places[j]),
                    load(profiles, along[j]) * across[j],
                )
                up += where_greater(code, cut, weight, 0)
                down += where_greater(-cut, code, weight, 0)
            out[row, last, cell], out[row, 0, cell] = total(down), total(up)
        if peak_row >= 0:
            cut, up, down = cuts[0], zero, zero
            for j in vectors:
                code = where_greater(
                    load(profiles, along[j]), 0, load(values, origin + places[j]), 0
                )
                up, down = maximum(up, code - cut), maximum(down, -cut - code)
            out[peak_row, last, cell], out[peak_row, 0, cell] = largest(down), largest(up)


@inner_kernel
def _pool_maps(
    out: np.ndarray,
    maps: np.ndarray,
    tail: np.ndarray,
    n_safe: int,
    cells: Cells,
    cuts: np.ndarray,
    rows: tuple[int, int, int],
) -> None:
    size = len(maps) // (len(out) * len(cuts))
    for sample in range(len(out)):
        for k in range(len(cuts)):
            index = sample * len(cuts) + k
            values, start = (maps, index) if index < n_safe else (tail, index - n_safe)
            _pool_map(out[sample, k], values, start * size, cells, cuts[k], rows)


@kernel
def pool(
    out: np.ndarray, maps: np.ndarray, cells: Cells, cuts: np.ndarray, rows: tuple[int, int, int]
) -> None:
    """Write ``out[sample, k, row, sign, cell]``; flat maps are cut at ``cuts[k, level]``.

    ``rows`` says where the sums, the active weights and the peak start; -1 leaves one out.
    """
    n_safe, tail = _split_tail(maps, len(out) * len(cuts))
    _pool_maps(out, maps, tail, n_safe, cells, cuts, rows)


@kernel
def unpool(
    d_maps: np.ndarray, d_sums: np.ndarray, maps: np.ndarray, cells: Cells, cuts: np.ndarray
) -> None:
    """Add the derivative of `pool`'s sums to flat ``d_maps``, which has a vector of slack."""
    first, places, across, along, profiles = cells
    size, (n_safe, tail) = len(maps) // len(d_sums), _split_tail(maps, len(d_sums))
    for index in range(len(d_sums)):
        values, origin = (maps, index * size) if index < n_safe else (tail, (index - n_safe) * size)
        for level in range(cuts.shape[1]):
            cut = cuts[index % len(cuts), level]
            for cell in range(len(first) - 1):
                up = d_sums[index, level, 0, cell]
                down = -d_sums[index, level, 1, cell] if d_sums.shape[2] > 1 else up - up
                for j in range(np.uintp(first[cell]), np.uintp(first[cell + 1])):
                    code = load(values, origin + places[j])
                    slope = where_greater(code, cut, up, where_greater(-cut, code, down, 0))
                    weight, place = load(profiles, along[j]) * across[j], index * size + places[j]
                    store(d_maps, place, load(d_maps, place) + slope * weight)


@kernel
def keep_winners(out: np.ndarray, maps: np.ndarray, gains: np.ndarray, n_rivals: int) -> None:
    """Of each run of ``n_rivals`` of ``(n, K, P)`` maps, copy the code that is largest in gain.

    ``P`` is a vector at least; the last vector overlaps the one before it.
    """
    size, lanes = maps.shape[2], lanes_of(maps)
    for sample in range(len(maps)):
        for first in range(0, len(gains), n_rivals):
            rivals = range(np.uintp(first), np.uintp(min(first + n_rivals, len(gains))))
            for start in range(0, size, lanes):
                origin, best = sample * len(gains) * size + min(start, size - lanes), splat(maps, 0)
                for k in rivals:
                    best = maximum(best, abs(load(maps, origin + np.intp(k) * size)) * gains[k])
                for k in rivals:
                    place = origin + np.intp(k) * size
                    code = load(maps, place)
                    store(out, place, where_greater(best, abs(code) * gains[k], 0, code))
