"""Cutting a sample into overlapping boxes, along any axes."""

import itertools
import math

from .geometry import Shape, Tile


def _cut_axis(length: int, n_tiles: int, halo: int, multiple: int) -> list[Tile]:
    step, tiles = -(-length // (n_tiles * multiple)) * multiple, []
    for start in range(0, length, step):
        stop = min(start + step, length)
        first, last = max(start - halo, 0), min(stop + halo, length)
        kept = slice(start - first, stop - first)
        tiles.append(Tile(slice(first, last), slice(start, stop), kept))
    return tiles


def split_boxes(
    shape: Shape, max_positions: int, halos: Shape, multiple: int
) -> list[tuple[Tile, ...]]:
    """Boxes of about ``max_positions`` with their halos, as one `Tile` for each axis.

    They start at multiples of ``multiple``, and are never thinner than their halos.
    """
    halos = tuple(-(-halo // multiple) * multiple for halo in halos)
    counts = [1] * len(shape)

    def side(axis: int) -> int:
        return -(-shape[axis] // counts[axis]) + halos[axis] * min(counts[axis] - 1, 2)

    while math.prod(map(side, range(len(shape)))) > max_positions:
        room = [
            n / (count + 1) / max(halo, multiple)
            for n, count, halo in zip(shape, counts, halos, strict=True)
        ]
        if max(room) < 2:
            break
        counts[room.index(max(room))] += 1
    return list(
        itertools.product(*map(_cut_axis, shape, counts, halos, itertools.repeat(multiple)))
    )
