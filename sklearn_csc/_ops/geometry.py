"""How samples of any rank lie in flat buffers, so that no kernel knows about axes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, lru_cache, reduce
from typing import Any

import numpy as np

from .._kernels.convolution import STRIP, Layout, Operand, fill_ghosts, fold_ghosts
from .._kernels.simd import aligned_zeros, n_lanes

Shape = tuple[int, ...]


def per_axis(value: int | Sequence[int], rank: int) -> Shape:
    """One int for each spatial axis."""
    if isinstance(value, int):  # every convolution comes here, and NumPy takes 50 times as long
        return (value,) * rank
    return tuple(int(entry) for entry in np.broadcast_to(value, rank))


def spatial_axes(array: np.ndarray) -> Shape:
    """The axes of signals, code maps or atoms that follow the first two."""
    return tuple(range(2, array.ndim))


def per_channel(values: np.ndarray, signals: np.ndarray) -> np.ndarray:
    """``(n, C)`` values, shaped to broadcast against signals."""
    return values.reshape(*values.shape, *[1] * (signals.ndim - 2))


def code_shape(shape: Shape, stride: int | Shape = 1) -> Shape:
    """The shape of a code map: positions 0, stride, 2·stride, … of each axis."""
    return tuple(-(-n // s) for n, s in zip(shape, per_axis(stride, len(shape)), strict=True))


def stripe_shape(atom_shape: Shape, stride: int | Shape) -> Shape:
    """The code positions whose atoms touch the patch under one atom."""
    return tuple(2 * size - 1 for size in code_shape(atom_shape, stride))


def box_offsets(offsets: Sequence[np.ndarray]) -> np.ndarray:
    """All sums of one offset from each axis, in C order."""
    return reduce(np.add.outer, offsets, np.zeros((), np.intp)).ravel()


def window_peaks(values: np.ndarray, window: Shape, wraps: bool = True) -> np.ndarray:
    """The maximum in the odd window around each of ``(n, *positions)`` non-negative values.

    Doubling the span takes a few vectorised passes, several times less than scipy.ndimage.
    """
    for axis, width in enumerate(window, start=1):
        lines = values.swapaxes(0, axis)
        radius = min(width // 2, len(lines))
        ends = (lines[len(lines) - radius :], lines[:radius])
        before, after = ends if wraps else map(np.zeros_like, ends)
        lines, span = np.concatenate([before, lines, after]), 1
        while (step := min(span, 2 * radius + 1 - span)) > 0:
            lines, span = np.maximum(lines[step:], lines[:-step]), span + step
        values = lines.swapaxes(0, axis)
    return values


def _shell(
    shape: Shape, before: np.ndarray, after: np.ndarray, mode: Any, locate: Callable[..., Any]
) -> tuple[np.ndarray, np.ndarray]:
    """Locate the entries that padding a box adds, and the entries inside that they repeat."""
    inside = [np.arange(n) for n in shape]
    padded = [np.arange(-a, n + b) for n, a, b in zip(shape, before, after, strict=True)]
    source = [np.pad(i, (a, b), mode) for i, a, b in zip(inside, before, after, strict=True)]

    def faces(index: list[np.ndarray]) -> Iterator[np.ndarray]:
        for axis in range(len(shape)):
            outside = index[axis][padded[axis] != source[axis]]
            yield locate([*inside[:axis], outside, *index[axis + 1 :]])

    return np.concatenate(list(faces(padded))), np.concatenate(list(faces(source)))


class Grid:
    """The padded buffer of samples of one shape, under atoms of one shape.

    A buffer is ``(n, sample_size)``. Each channel is split into one plane per phase of the
    stride, so neighbouring code positions always read neighbouring cells. Padding is zero, or
    under the ``"circular"`` and ``"reflect"`` boundaries holds ghosts: copies of real cells.
    ``roomy`` adds padding for atoms placed wholly or partly outside the signal.
    """

    def __init__(
        self,
        sample_shape: Shape,
        atom_shape: Shape,
        dtype: np.dtype,
        boundary: str,
        stride: Shape,
        roomy: bool,
    ) -> None:
        self.n_channels, self.shape = sample_shape[0], sample_shape[1:]
        self.atom_shape, self.dtype, self.boundary = atom_shape, dtype, boundary
        self.stride, self.lanes = stride, n_lanes(dtype)
        self.code_shape = code_shape(self.shape, stride)
        size, step = np.array(atom_shape), np.array(stride)
        self._room = (size // 2 // step + 1) * roomy
        self._before = size // 2 + self._room * step
        covered = np.maximum(
            self.code_shape + (size - 1) // step, -(-(self.shape + size // 2) // step)
        )
        self.plane_shape = tuple(int(n) for n in covered + 2 * self._room)
        # Slack lets a vector overrun; an odd count of vectors spreads planes over the cache.
        self.plane_size = (math.prod(self.plane_shape) // self.lanes + 2 | 1) * self.lanes
        self._channel_size = self.plane_size * math.prod(stride)
        self.sample_size = self.n_channels * self._channel_size
        self._pitch = [math.prod(self.plane_shape[axis + 1 :]) for axis in range(len(size))]

    def _cells(self, padded_indices: Sequence[np.ndarray]) -> np.ndarray:
        """Offsets of a box of padded coordinates, in every channel."""
        offsets = [np.arange(self.n_channels) * self._channel_size]
        for axis, indices in enumerate(padded_indices):
            coarse, phase = np.divmod(indices, self.stride[axis])
            phase_size = self.plane_size * math.prod(self.stride[axis + 1 :])
            offsets.append(coarse * self._pitch[axis] + phase * phase_size)
        return box_offsets(offsets)

    def patch_starts(self, positions: Iterable[np.ndarray]) -> np.ndarray:
        """Where the patches of code positions start; the indices of the axes broadcast."""
        terms = zip(positions, self._room, self._pitch, strict=True)
        return np.asarray(sum((index + room) * pitch for index, room, pitch in terms))

    def positions(self, starts: np.ndarray) -> np.ndarray:
        """The inverse of `patch_starts`, as ``(n, rank)``."""
        positions = np.empty((len(starts), len(self.shape)), np.intp)
        for axis, pitch in enumerate(self._pitch):  # NumPy vectorises // but not unravel_index
            index = starts // pitch
            positions[:, axis], starts = index - self._room[axis], starts - index * pitch
        return positions

    @cached_property
    def layout(self) -> Layout:
        *leading, width = self.code_shape
        columns = np.arange(0, width, self.lanes)
        n_rows = math.prod(leading)
        return Layout(
            taps=self._cells([np.arange(size) for size in self.atom_shape]),
            starts=self.patch_starts(np.ix_(*map(np.arange, leading), columns)).ravel(),
            counts=np.tile(np.minimum(width - columns, self.lanes), n_rows),
            places=box_offsets([np.arange(n_rows) * width, columns]),
            sample_size=self.sample_size,
            map_size=n_rows * width,
        )

    def pair_layout(self, maps: np.ndarray, pitches: Sequence[int], sample_size: int) -> Layout:
        """`layout` for maps of half the resolution that start at the offsets ``maps``."""
        *leading, width = self.code_shape
        positions = [*map(np.arange, leading), np.arange(0, width, self.lanes)]
        starts = box_offsets([i // 2 * pitch for i, pitch in zip(positions, pitches, strict=True)])
        return self.layout._replace(taps=maps, starts=starts, sample_size=sample_size)

    @cached_property
    def reach(self) -> int:
        """Patches that start this far apart share no vector."""
        return int((self.layout.taps % self.plane_size).max()) + self.lanes

    @cached_property
    def _ghosts(self) -> tuple[np.ndarray, np.ndarray]:
        size, shape = np.array(self.atom_shape), np.array(self.shape)
        last = (np.array(self.code_shape) - 1) * self.stride + (size - 1) // 2
        mode = "wrap" if self.boundary == "circular" else "symmetric"

        def locate(box: list[np.ndarray]) -> np.ndarray:
            return self._cells(list(map(np.add, box, self._before, strict=True)))

        return _shell(self.shape, size // 2, np.maximum(last + 1 - shape, 0), mode, locate)

    @cached_property
    def twins(self) -> np.ndarray:
        """For each patch start, the next place where the same atom wraps round to, or -1."""
        if not self._room.any():
            return np.empty(0, np.int32)

        def locate(box: list[np.ndarray]) -> np.ndarray:
            return self.patch_starts(np.ix_(*box)).ravel()

        outside, inside = _shell(self.code_shape, self._room, self._room, "wrap", locate)
        order = np.argsort(inside, kind="stable")
        outside, inside = outside[order], inside[order]
        twins = np.full(self.plane_size, -1, np.int32)
        follows = np.concatenate([[False], inside[1:] == inside[:-1]])
        twins[np.where(follows, np.roll(outside, 1), inside)] = outside
        return twins

    @cached_property
    def chunks(self) -> tuple[np.ndarray, np.ndarray, int]:
        """Vectors that cover one patch: their offsets, each tap's place in them, their lanes."""
        cells = np.sort(self.layout.taps).tolist()
        row = -(-self.atom_shape[-1] // self.stride[-1])
        lanes = self.lanes // 2 if 2 * row <= self.lanes else self.lanes
        offsets = [cells[0]]
        for cell in cells:
            if cell >= offsets[-1] + lanes:
                offsets.append(cell)
        chunk = np.searchsorted(offsets, self.layout.taps, "right") - 1
        return np.array(offsets), chunk * lanes + self.layout.taps - np.take(offsets, chunk), lanes

    @cached_property
    def lag_shape(self) -> Shape:
        """The lags, in code positions, at which two atoms overlap."""
        return stripe_shape(self.atom_shape, self.stride)

    @cached_property
    def lag_rows(self) -> np.ndarray:
        """The offset of the first lag in each row of `lag_shape`."""
        lags = [np.arange(-(n // 2), n // 2 + 1) for n in self.lag_shape]
        lags[-1] = lags[-1][:1]
        return box_offsets([lag * pitch for lag, pitch in zip(lags, self._pitch, strict=True)])

    def widen(self, marked: np.ndarray) -> np.ndarray:
        """Mark also the vectors whose atoms overlap those of marked ones, in ``(n, V)`` flags."""
        *leading, width = self.lag_shape
        wraps = self.boundary == "circular"
        window = (*leading, 2 * (-(-(width // 2) // self.lanes) + wraps) + 1)
        boxes = marked.reshape(len(marked), *self.code_shape[:-1], -1)
        return window_peaks(boxes, window, wraps).reshape(marked.shape)

    @cached_property
    def _phase_boxes(self) -> list[tuple[tuple[Any, ...], tuple[slice, ...]]]:
        """For each phase, its box of the planes and the signal entries that the box holds."""
        boxes, every = [], slice(None)
        for number, phase in enumerate(itertools.product(*map(range, self.stride))):
            here, there = [], []
            axes = zip(self.shape, self.stride, self._before.tolist(), phase, strict=True)
            for n, step, before, p in axes:
                first = (p - before) % step
                start = (first + before) // step
                here.append(slice(start, start + len(range(first, n, step))))
                there.append(slice(first, None, step))
            boxes.append(((every, every, number, *here), (every, every, *there)))
        return boxes

    def _phases(self, buffer: np.ndarray) -> list[tuple[np.ndarray, tuple[slice, ...]]]:
        """Each phase's view of the buffer, with the index of the signal entries that it holds."""
        planes = buffer.reshape(len(buffer), self.n_channels, -1, self.plane_size)
        planes = planes[..., : math.prod(self.plane_shape)]
        planes = planes.reshape(*planes.shape[:3], *self.plane_shape)
        return [(planes[here], there) for here, there in self._phase_boxes]

    def zeros(self, n_samples: int) -> np.ndarray:
        return aligned_zeros((n_samples, self.sample_size), self.dtype)

    def embed(self, signals: np.ndarray, ghosts: bool = True, unit: float = 1.0) -> np.ndarray:
        """A new buffer that holds ``(n, C, *shape)`` signals, divided by ``unit``."""
        buffer = self.zeros(len(signals))
        for view, index in self._phases(buffer):
            if unit == 1:
                view[...] = signals[index]
            else:
                np.divide(signals[index], unit, out=view)
        if ghosts:
            self.fill_ghosts(buffer)
        return buffer

    def extract(self, buffer: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """A copy of the signals in a buffer."""
        shape = (len(buffer), self.n_channels, *self.shape)
        signals = np.empty(shape, buffer.dtype) if out is None else out
        for view, index in self._phases(buffer):
            signals[index] = view
        return signals

    def fill_ghosts(self, buffer: np.ndarray) -> None:
        if self.boundary != "zero":
            fill_ghosts(buffer, *self._ghosts)

    def fold_ghosts(self, buffer: np.ndarray) -> None:
        if self.boundary != "zero":
            fold_ghosts(buffer, *self._ghosts)

    def new_strip(self, height: int) -> Operand:
        """Scratch space for ``height`` values at each position of a strip."""
        pitch = (STRIP + 1) * self.lanes
        values = aligned_zeros((height * pitch,), self.dtype)
        return values, np.arange(height) * pitch, np.arange(STRIP) * self.lanes

    def split_vectors(self, band_positions: int) -> np.ndarray:
        """Edges that cut a sample's vectors into one band, or an even number of them.

        Every second band can be written at once, under any boundary. The cut depends on the
        shape alone, so the number of threads never changes a result.
        """
        starts = self.layout.starts
        extent = int(starts[-1] - starts[0])
        n_bands = max(1, extent // max(band_positions, 6 * self.reach) // 2 * 2)
        cuts = starts[0] + np.arange(1, n_bands) * extent / n_bands
        return np.concatenate([[0], np.searchsorted(starts, cuts.astype(np.intp)), [len(starts)]])


# A grid's tables take several bytes for each position, so few large ones are kept.
_LARGE_GRID = 1 << 18
_small_grid, _large_grid = lru_cache(maxsize=64)(Grid), lru_cache(maxsize=8)(Grid)


def make_grid(
    sample_shape: Shape,
    atom_shape: Shape,
    dtype: np.dtype,
    boundary: str = "zero",
    stride: int | Shape = 1,
    roomy: bool = False,
) -> Grid:
    """The `Grid` for samples of shape ``(C, *spatial)``."""
    steps = per_axis(stride, len(atom_shape))
    cached = _large_grid if math.prod(sample_shape[1:]) > _LARGE_GRID else _small_grid
    return cached(tuple(sample_shape), tuple(atom_shape), dtype, boundary, steps, roomy)
