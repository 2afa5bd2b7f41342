"""The work that one worker takes: a batch of small samples, or a tile of a huge one."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .arrays import as_floats
from .blocks import known_quantile
from .geometry import Shape, per_axis, per_channel, spatial_axes
from .patches import crop_shape
from .stores import Unread, select_spans
from .threads import Mapper
from .tiles import Tile, split_tiles, whole_box

PIECE_VALUES = 1 << 22  # 16 MB of float32, of which a model holds up to twenty copies
_HALOS_ACROSS = 8  # at least, or else samples of many channels would be cut into little but halo
_OVERVIEW_POSITIONS = 1 << 16  # at least, however many the channels are
_RUNS = (1 << 15, 128, 32)  # the length of an overview's crops, by rank
_LEAST_RUNS = 4  # along an axis, to show what changes along it
_ALIGNMENT = 16  # crops keep the phase of a sensor's mosaic, and of compression's blocks


@dataclass(frozen=True, eq=False)
class Piece:
    """It is read where it is worked on, and only its own values or their address travel."""

    source: Unread  # the outer box of the tile
    rows: slice  # of all the samples
    shape: Shape  # of the whole samples
    tile: Tile
    known: Any = None  # what the work needs to know of the rest of the sample
    usual: np.ndarray | None = None  # (C,): the median of a sample that is cut

    @property
    def is_whole(self) -> bool:
        return self.tile.inner == whole_box(self.shape)

    def read(self) -> np.ndarray:
        return np.asarray(self.source)

    def read_anchored(self) -> np.ndarray:
        """A channel that lies wholly in a gap takes the sample's usual value."""
        values = self.read()
        if self.usual is None or values.dtype.kind != "f":
            return values
        is_blank = np.isnan(np.fmax.reduce(values, spatial_axes(values), keepdims=True))
        usual = per_channel(self.usual[None], values).astype(values.dtype)
        return np.where(is_blank, usual, values) if is_blank.any() else values

    def kept(self, result: np.ndarray) -> np.ndarray:
        """From a result for the outer box, which may be finer by a whole factor, the inner one."""
        factor = result.shape[2] // self.tile.shape[0]
        return result[:, :, *self.tile.enlarged(factor).kept]


def join_pieces(pieces: list[Piece], results: Iterable[np.ndarray]) -> np.ndarray:
    """One sample from the results for its inner boxes, which may be finer by a whole factor."""
    whole = None
    for piece, result in zip(pieces, results, strict=True):
        if piece.is_whole:
            whole = result
            continue
        factor = result.shape[2] // (piece.tile.inner[0].stop - piece.tile.inner[0].start)
        if whole is None:
            whole = np.empty((*result.shape[:2], *(factor * n for n in piece.shape)), result.dtype)
        whole[:, :, *piece.tile.enlarged(factor).inner] = result
    return np.asarray(whole)


def with_totals(
    pieces: list[Piece], measure: Callable[..., np.ndarray], mapper: Mapper
) -> list[Piece]:
    """Each tile of a sample that is cut comes to know the sum of a measure over them all."""
    cut = [piece for piece in pieces if not piece.is_whole]
    sums: dict[int, Any] = {}
    for piece, part in zip(cut, mapper(measure, cut) if cut else (), strict=True):
        sums[piece.rows.start] = sums.get(piece.rows.start, 0) + part
    return [replace(piece, known=sums.get(piece.rows.start)) for piece in pieces]


def piece_tiles(
    shape: Shape,
    halos: int | Shape,
    multiple: int | Shape = 1,
    wraps: bool = False,
    most: float = math.inf,
) -> list[Tile]:
    """The tiles of a sample of shape ``(C, *spatial)``, of ``most`` positions at most."""
    roomy = math.prod(_HALOS_ACROSS * halo for halo in per_axis(halos, len(shape) - 1))
    limit = max(PIECE_VALUES // shape[0], min(roomy, PIECE_VALUES))
    return split_tiles(shape[1:], int(min(limit, most)), halos, multiple, wraps)


def overview(signals: Unread, shape: Shape) -> Unread:
    """Signals of shape ``(C, *spatial)``; or if they are huge, a mosaic of evenly spread crops.

    Crops keep their order, their rows and their columns, so a mosaic is the sample in small.
    """
    limit = max(PIECE_VALUES // shape[0], _OVERVIEW_POSITIONS)
    if math.prod(shape[1:]) <= limit:
        return signals
    spans = []
    for length, wanted in zip(shape[1:], crop_shape(shape[1:], limit // 2), strict=True):
        count = max(wanted // _RUNS[len(shape) - 2], min(_LEAST_RUNS, wanted // _ALIGNMENT), 1)
        count = 1 if wanted == length else count
        run = wanted if count == 1 else wanted // count // _ALIGNMENT * _ALIGNMENT
        starts = (np.arange(count) + 0.5) * length / count - run / 2
        starts = starts.astype(int) // _ALIGNMENT * _ALIGNMENT
        spans.append([slice(start, start + run) for start in starts.tolist()])
    return select_spans(signals, spans)


def usual_values(sample: np.ndarray) -> np.ndarray:
    """The median of each channel of a batch of one; zero where nothing is known."""
    rows = as_floats(sample).reshape(sample.shape[1], -1)[:, ::7]
    return np.nan_to_num(known_quantile(rows))
