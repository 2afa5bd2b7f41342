"""Cutting a sample into overlapping boxes along any axes, and working through them."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .geometry import Shape, per_axis
from .stores import Unread, select_spans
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
    def shape(self) -> Shape:
        return tuple(span.stop - span.start for span in self.outer)

    @property
    def kept(self) -> Box:
        """``inner``, counted within ``outer``."""
        return moved(self.inner, -corner(self.outer))

    def enlarged(self, factor: int) -> Tile:
        boxes = (tuple(slice(s.start * factor, s.stop * factor) for s in box) for box in self)
        return Tile(*boxes)

    def narrowed(self, halos: Shape, multiple: int) -> Tile:
        """With halos of about these sizes at most, and counted within ``outer``."""
        widths = (-(-halo // multiple) * multiple for halo in halos)
        axes = zip(self.kept, widths, self.shape, strict=True)
        outer = tuple(slice(max(s.start - by, 0), min(s.stop + by, end)) for s, by, end in axes)
        return Tile(outer, self.kept)

    def cut(self, signals: Unread) -> Unread:
        """The outer box, not yet read."""
        return select_spans(signals, list(map(_laps, self.outer, signals.shape[2:], strict=True)))

    def take(self, signals: Unread) -> np.ndarray:
        """The outer box: of an array, a view unless it wraps."""
        return np.asarray(self.cut(signals))


def _laps(span: slice, length: int) -> list[slice]:
    """The slices of an axis that a span covers in turn, as it wraps round."""
    origins = range(span.start // length * length, span.stop, length)
    return [slice(max(span.start - at, 0), min(span.stop - at, length)) for at in origins]


def whole_tile(shape: Shape) -> Tile:
    return Tile(whole_box(shape), whole_box(shape))


def split_tiles(
    shape: Shape,
    max_positions: int,
    halos: int | Shape = 0,
    multiple: int | Shape = 1,
    wraps: bool = False,
) -> list[Tile]:
    """Tiles of about ``max_positions`` with their halos, in C order.

    They start at multiples of ``multiple``, and are about twice as thick as their halos at least.
    """
    if math.prod(shape) <= max_positions:
        return [whole_tile(shape)]
    steps = per_axis(multiple, len(shape))
    halos = tuple(-(-h // n) * n for h, n in zip(per_axis(halos, len(shape)), steps, strict=True))
    axes, counts = range(len(shape)), [1] * len(shape)

    def side(axis: int) -> int:
        return -(-shape[axis] // counts[axis]) + halos[axis] * min(counts[axis] - 1, 2)

    def room(axis: int) -> float:
        if wraps and shape[axis] % steps[axis]:  # a stride would lose its phase across the join
            return 0
        return shape[axis] / (counts[axis] + 1) / max(halos[axis], steps[axis])

    def spans(axis: int) -> Iterator[tuple[slice, slice]]:
        length, halo = shape[axis], halos[axis]
        step = -(-length // (counts[axis] * steps[axis])) * steps[axis]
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
    signals: Unread,
    tiles: list[Tile],
    run: Runner = run_serially,
) -> list[Any]:
    """``work(part, tile)`` for each tile in order. A part is read only when its turn comes."""
    return run(lambda tile: work(tile.take(signals), tile), tiles)
