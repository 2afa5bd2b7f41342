"""Arrays whose values are read only when `numpy.asarray` asks for them."""

import itertools
import math
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from .geometry import Shape

_HANDLE_BYTES = 1 << 20  # a store that pickles to more holds its values, and not their address
_ROW_BLOCK = 1 << 20  # values: chosen rows that lie this close are read together

Unread = Any  # an ndarray, a `Stored` or a `Joined`


class _SmallFile:
    """Fails as soon as too much is written to it."""

    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes
        if self.size > _HANDLE_BYTES:
            raise OverflowError


@dataclass(frozen=True, eq=False)
class Store:
    """Any container that can be sliced, and the function that makes an array of a slice of it."""

    container: Any
    convert: Callable[[Any], np.ndarray]
    dtype: np.dtype
    row_shape: Shape | None = None  # of which the container's last axis is the flattened form

    def read(self, box: tuple[slice, ...]) -> np.ndarray:
        if self.row_shape is None:
            return self.convert(self.container[box])
        n_leading = len(box) - len(self.row_shape)
        rows = self.convert(self.container[*box[:n_leading], :])
        shaped = rows.reshape(*rows.shape[:-1], *self.row_shape)
        return shaped[*[slice(None)] * n_leading, *box[n_leading:]]

    @cached_property
    def travels(self) -> bool:
        """Whether another process can be sent the container, and read it for itself."""
        if hasattr(self.container, "compute"):  # a recipe, which cannot be run while it is sent
            return True
        try:
            pickle.dump(self.container, _SmallFile(), 5)
        except Exception:  # each library refuses in a way of its own
            return False
        return True


@dataclass(frozen=True, eq=False)
class Stored:
    """A view of a store. Slicing, flipping and moving its axes read nothing."""

    store: Store
    spans: tuple[range, ...]  # along each of the store's axes
    axes: tuple[int | None, ...]  # the store's axis behind each of the view's; None for a new one

    @classmethod
    def of(cls, store: Store) -> Stored:
        shape = store.container.shape
        return cls(store, tuple(map(range, shape)), tuple(range(len(shape))))

    @property
    def shape(self) -> Shape:
        return tuple(1 if axis is None else len(self.spans[axis]) for axis in self.axes)

    @property
    def dtype(self) -> np.dtype:
        return self.store.dtype

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def transpose(self, order: Sequence[int]) -> Stored:
        return replace(self, axes=tuple(self.axes[axis] for axis in order))

    def unflattened(self, shape: Shape) -> Stored:
        """With this shape in place of the last axis, which must be the store's own and whole."""
        spans = (*self.spans[:-1], *map(range, shape))
        axes = (*self.axes[:-1], *range(len(self.spans) - 1, len(spans)))
        return Stored(replace(self.store, row_shape=shape), spans, axes)

    def __getitem__(self, index: Any) -> Any:
        """Ints, slices and None give a view. An array of sorted rows is read at once."""
        if isinstance(index, np.ndarray):
            blocks = index * self[0].size // _ROW_BLOCK
            runs = np.split(index, np.flatnonzero(np.diff(blocks)) + 1)
            return np.concatenate([np.asarray(self[r[0] : r[-1] + 1])[r - r[0]] for r in runs])
        spans, axes, left = list(self.spans), [], iter(self.axes)
        for entry in index if isinstance(index, tuple) else (index,):
            axis, is_kept = None if entry is None else next(left), not np.isscalar(entry)
            if axis is not None:
                spans[axis] = spans[axis][entry if is_kept else slice(entry, entry + 1)]
            axes += [axis] * is_kept
        return Stored(self.store, tuple(spans), (*axes, *left))

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        rising = [span if span.step > 0 else span[::-1] for span in self.spans]
        block = self.store.read(tuple(slice(s[0], s[-1] + 1, s.step) for s in rising))
        flipped = tuple(axis for axis, span in enumerate(self.spans) if span.step < 0)
        shown = [axis for axis in self.axes if axis is not None]
        values = np.moveaxis(np.flip(block, flipped), shown, range(len(shown))).reshape(self.shape)
        return values.astype(dtype or self.dtype, copy=False)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.store.travels:
            return Stored, (self.store, self.spans, self.axes)
        return np.asarray, (np.asarray(self),)


@dataclass(frozen=True, eq=False)
class Joined:
    """Parts that are concatenated when they are read."""

    parts: list[Unread]
    axis: int

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.concatenate([np.asarray(part, dtype) for part in self.parts], self.axis)


def join_unread(parts: list[Unread], axis: int = 0) -> Unread:
    return parts[0] if len(parts) == 1 else Joined(parts, axis)


def select_spans(signals: Unread, spans: Sequence[Sequence[slice]]) -> Unread:
    """The slices of each spatial axis, end to end. Nothing is copied yet."""
    parts = [signals[:, :, *box] for box in itertools.product(*spans)]
    for axis, own in reversed(list(enumerate(spans, start=2))):
        parts = [join_unread(parts[i : i + len(own)], axis) for i in range(0, len(parts), len(own))]
    return parts[0]
