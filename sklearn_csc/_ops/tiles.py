"""Cutting a sample into overlapping boxes along any axes, and working through them."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .geometry import Shape, per_axis
from .threads import Runner, run_serially

Box = tuple[slice, ...]


def corner(box: Box) -> np.ndarray:
    return np.array([span.start for span in box])


def moved(box: Box, offsets: np.ndarray) -> Box:
    pairs = zip(box, offsets.tolist(), strict=True)
    return tuple(slice(span.start + by, span.stop + by) for span, by in pairs)


def whole_box(shape: Shape) -> Box:
    return tuple(slice(0, length) for length in shape)


class Tile(NamedTuple):
    """A box of a sample, with the halo that makes its middle exact."""

    outer: Box  # past the sample's ends where it wraps
    inner: Box

    @property
    def kept(self) -> Box:
        """``inner``, counted within ``outer``."""
        return moved(self.inner, -corner(self.outer))

    def take(self, signals: np.ndarray) -> np.ndarray:
        """The outer box: a view, unless it wraps."""
        for axis, span in reversed(list(enumerate(self.outer, start=2))):
            length = signals.shape[axis]
            wraps = span.start < 0 or span.stop > length
            index = np.arange(span.start, span.stop) % length if wraps else span
            signals = signals[*[slice(None)] * axis, index]
        return signals


def split_tiles(
    shape: Shape, max_positions: int, halos: int | Shape = 0, multiple: int = 1, wraps: bool = False
) -> list[Tile]:
    """Tiles of about ``max_positions`` with their halos, in C order.

    They start at multiples of ``multiple``, and are about twice as thick as their halos at least.
    """
    if math.prod(shape) <= max_positions:
        return [Tile(whole_box(shape), whole_box(shape))]
    halos = tuple(-(-halo // multiple) * multiple for halo in per_axis(halos, len(shape)))
    axes, counts = range(len(shape)), [1] * len(shape)

    def side(axis: int) -> int:
        return -(-shape[axis] // counts[axis]) + halos[axis] * min(counts[axis] - 1, 2)

    def room(axis: int) -> float:
        if wraps and shape[axis] % multiple:  # a stride would lose its phase across the join
            return 0
        return shape[axis] / (counts[axis] + 1) / max(halos[axis], multiple)

    def spans(axis: int) -> Iterator[tuple[slice, slice]]:
        length, halo = shape[axis], halos[axis]
        step = -(-length // (counts[axis] * multiple)) * multiple
        overhang = halo if wraps and counts[axis] > 1 else 0
        for start in range(0, length, step):
            stop = min(start + step, length)
            outer = slice(max(start - halo, -overhang), min(stop + halo, length + overhang))
            yield outer, slice(start, stop)

    while math.prod(map(side, axes)) > max_positions and room(widest := max(axes, key=room)) >= 2:
        counts[widest] += 1
    return [Tile(*zip(*box, strict=True)) for box in itertools.product(*map(spans, axes))]


def map_tiles(
    work: Callable[[np.ndarray, Tile], Any],
    signals: np.ndarray,
    tiles: list[Tile],
    run: Runner = run_serially,
) -> list[Any]:
    """``work(part, tile)`` for each tile in order. A part is read only when its turn comes."""
    return run(lambda tile: work(tile.take(signals), tile), tiles)
