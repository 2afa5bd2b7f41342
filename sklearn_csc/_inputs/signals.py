"""The one source of samples: views of what the caller holds, read a batch at a time."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from .._ops import pieces
from .._ops.arrays import channels_back, compute_dtype
from .._ops.geometry import Shape
from .._ops.patches import subsample
from .._ops.pieces import Piece, overview, usual_values
from .._ops.stores import Unread, join_unread
from .._ops.threads import Mapper, Runner
from .._ops.tiles import Tile, whole_box
from .memory import allocate

BATCH_POSITIONS = 1 << 16  # enough to repay a call, and few enough to share out among jobs
_ATOMS_ACROSS = 12  # a crop to learn from, so that few of its atoms meet its edge
_WHOLE_SAMPLES = 16, 1000
SAMPLED_VALUES = 1 << 24  # that a denoiser learns from, unless it trains for long

Survey = Callable[[np.ndarray], Any] | None


class Batches(Sequence[np.ndarray]):
    """``(n, C, *spatial)`` arrays, each read and put together when it is asked for."""

    def __init__(self, groups: list[list[Unread]]) -> None:
        self._groups = groups
        self.shapes = [(sum(map(len, group)), *group[0].shape[1:]) for group in groups]
        self.unread = list(map(join_unread, groups))

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Batches(self._groups[index])
        return np.asarray(self.unread[index])

    def overviews(self) -> Iterator[np.ndarray]:
        """The batches, with a mosaic in place of each huge sample."""
        for batch, shape in zip(self.unread, self.shapes, strict=True):
            yield np.asarray(overview(batch, shape[1:]))

    def pieces(self, tiler: Callable[[Shape], list[Tile]]) -> list[Piece]:
        """``tiler`` gives the tiles of a sample of shape ``(C, *spatial)``."""
        found, first, tiler = [], 0, cache(tiler)
        for group, (n, *shape) in zip(self._groups, self.shapes, strict=True):
            rows, whole = slice(first, first := first + n), whole_box(tuple(shape[1:]))
            for tile in tiler(tuple(shape)):
                parts = group if tile.outer == whole else list(map(tile.cut, group))
                found.append(Piece(join_unread(parts), rows, tuple(shape[1:]), tile))
        return found


def _look_over(survey: Survey, mosaic: Unread, run: Runner) -> dict[str, Any]:
    values = np.asarray(mosaic)
    return {"usual": usual_values(values)} | ({"known": survey(values)} if survey else {})


@dataclass(frozen=True)
class Signals:
    """Validated samples, and the container and layout in which they came."""

    stacks: list[Unread]  # (n, C, *spatial): one for an array, one for each entry of a list
    channel_axis: int | None = 0
    is_list: bool = False
    is_flat: bool = False
    may_be_photos: bool = True  # if so, a last axis of 3 or 4 is suspected of holding colours

    def __len__(self) -> int:
        return sum(map(len, self.stacks))

    @property
    def n_channels(self) -> int:
        return self.stacks[0].shape[1]

    @property
    def rank(self) -> int:
        return self.stacks[0].ndim - 2

    @cached_property
    def dtype(self) -> np.dtype:
        return np.result_type(*{compute_dtype(stack.dtype) for stack in self.stacks})

    @property
    def n_positions(self) -> int:
        return sum(stack.size for stack in self.stacks) // self.n_channels

    @cached_property
    def shapes(self) -> list[Shape]:
        """The different spatial shapes, in order."""
        return sorted({stack.shape[2:] for stack in self.stacks})

    @property
    def shape(self) -> Shape | None:
        """The spatial shape, if all samples share one."""
        return self.shapes[0] if len(self.shapes) == 1 else None

    @property
    def largest_shape(self) -> Shape:
        return tuple(np.max(self.shapes, axis=0).tolist())

    @property
    def shape_numbers(self) -> np.ndarray:
        """Each sample's place in `shapes`."""
        numbers = {shape: number for number, shape in enumerate(self.shapes)}
        return np.array([numbers[sample.shape[2:]] for sample in self._samples])

    @cached_property
    def _samples(self) -> list[Unread]:
        return [stack[row : row + 1] for stack in self.stacks for row in range(len(stack))]

    def select(self, rows: Iterable[int]) -> Signals:
        return replace(self, stacks=[self._samples[row] for row in rows])

    def by_shape(self) -> tuple[Signals, np.ndarray]:
        """The samples with those of one shape together, for larger batches; and their numbers."""
        if self.shape is not None:
            return self, np.arange(len(self))
        order = np.argsort(self.shape_numbers, kind="stable")
        return self.select(order), order

    def take(self, rows: Iterable[int]) -> np.ndarray:
        """One batch of samples that share a shape."""
        return np.asarray(join_unread(self.select(rows).stacks))

    def batches(self, max_positions: int = BATCH_POSITIONS) -> Batches:
        """Runs of samples of one shape and dtype, in order. Large samples stand alone."""
        groups, max_positions = [], min(max_positions, pieces.PIECE_VALUES // self.n_channels)
        for (shape, _), run in itertools.groupby(self.stacks, lambda x: (x.shape[2:], x.dtype)):
            step = max(1, max_positions // math.prod(shape))
            parts = [stack[i : i + step] for stack in run for i in range(0, len(stack), step)]
            step = max(1, step // max(map(len, parts)))
            groups += [parts[first : first + step] for first in range(0, len(parts), step)]
        return Batches(groups)

    def surveyed(
        self,
        cut: list[Piece],
        survey: Survey,
        mapper: Mapper,
    ) -> list[Piece]:
        """The pieces, with their samples' usual values and what ``survey`` finds in a mosaic."""
        if not (rows := sorted({piece.rows.start for piece in cut if not piece.is_whole})):
            return cut
        mosaics = [overview(x, x.shape[1:]) for x in self.select(rows).stacks]
        found = dict(zip(rows, mapper(partial(_look_over, survey), mosaics), strict=True))
        return [replace(piece, **found.get(piece.rows.start, {})) for piece in cut]

    def batches_like(self, other: Signals, name: str) -> Batches:
        """Batches that hold the same rows as those of ``other``, which is ``X``."""
        if [x.shape for x in self._samples] != [x.shape for x in other._samples]:
            raise ValueError(f"{name} must hold one sample of the same shape for each sample of X.")
        samples = iter(self._samples)
        return Batches([list(itertools.islice(samples, n)) for n, *_ in other.batches().shapes])

    def draw(
        self, atom_shape: Shape, max_positions: int, rng: np.random.Generator
    ) -> list[np.ndarray]:
        """Batches of floats to learn from: random samples and crops, if there are too many."""
        at_least = tuple(_ATOMS_ACROSS * size for size in atom_shape)
        drawn = Signals(subsample(self.stacks, max_positions, at_least, rng))
        return [np.ascontiguousarray(batch, self.dtype) for batch in drawn.batches()]

    def cropped(self, n_values: int, at_least: Shape | int, seed: int) -> Signals:
        """These; or random samples and crops, if they hold more values, or a sample is huge."""
        if max(map(math.prod, self.shapes)) * self.n_channels > SAMPLED_VALUES:
            n_values = min(n_values, SAMPLED_VALUES)
        if self.n_positions * self.n_channels <= n_values:
            return self
        limit, rng = n_values // self.n_channels, np.random.default_rng(seed)
        return replace(self, stacks=subsample(self._samples, limit, at_least, rng))

    def draw_whole(self, max_positions: int, rng: np.random.Generator) -> Batches:
        """Batches of random uncut samples: a few at least, and not very many."""
        count = np.clip(max_positions * len(self) // self.n_positions, *_WHOLE_SAMPLES)
        chosen = self.select(np.sort(rng.permutation(len(self))[:count]))
        return chosen.by_shape()[0].batches()

    def gather(self, results: Iterable[np.ndarray]) -> Any:
        """Put the batches' results, shaped like signals, into the input's container and layout."""
        stacks = (channels_back(result, self.channel_axis) for result in results)
        if self.is_list:
            return [np.ascontiguousarray(sample) for stack in stacks for sample in stack]
        joined = join(stacks, len(self), self.dtype)
        return joined.reshape(len(self), -1) if self.is_flat else joined


def join(parts: Iterable[np.ndarray], n_samples: int, dtype: np.dtype) -> np.ndarray:
    """Concatenate results as they arrive, without holding them twice."""
    joined, first = np.empty(0), 0
    for part in parts:
        if len(part) == n_samples:
            joined = np.ascontiguousarray(part, dtype)
            continue
        if first == 0:
            joined = allocate((n_samples, *part.shape[1:]), dtype)
        joined[first : first + len(part)] = part
        first += len(part)
    return joined
