"""The input layer: whatever users hold goes in, ``(n, C, *spatial)`` batches come out."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from .._ops.geometry import Shape
from .memory import allocate

_CHECK_VALUES = 1 << 22


def compute_dtype(dtype: np.dtype) -> np.dtype:
    """float32 for whatever it holds exactly, else float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def as_floats(array: np.ndarray) -> np.ndarray:
    """The array in its compute dtype. It may be the caller's own, so it is never written to."""
    return array.astype(compute_dtype(array.dtype), copy=False)


def channels_first(stack: np.ndarray, channel_axis: int | None) -> np.ndarray:
    """View a stack of samples or atoms as ``(n, C, *spatial)``."""
    if channel_axis is None:
        return stack[:, None]
    return stack if channel_axis == 0 else np.moveaxis(stack, -1, 1)


def channels_back(stack: np.ndarray, channel_axis: int | None) -> np.ndarray:
    """The inverse of `channels_first`."""
    if channel_axis is None:
        return stack[:, 0]
    return stack if channel_axis == 0 else np.moveaxis(stack, 1, -1)


@dataclass(frozen=True)
class Signals:
    """Validated samples: views of the caller's data, converted only a batch at a time."""

    stacks: list[np.ndarray]  # (n, C, *spatial): one for an array, one for each entry of a list
    channel_axis: int | None
    is_list: bool
    is_flat: bool

    def __len__(self) -> int:
        return sum(map(len, self.stacks))

    @property
    def n_channels(self) -> int:
        return self.stacks[0].shape[1]

    @property
    def rank(self) -> int:
        return self.stacks[0].ndim - 2

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*{compute_dtype(stack.dtype) for stack in self.stacks})

    @property
    def n_positions(self) -> int:
        return sum(stack.size for stack in self.stacks) // self.n_channels

    @property
    def shape(self) -> Shape | None:
        """The spatial shape, if all samples share one."""
        shapes = {stack.shape[2:] for stack in self.stacks}
        return shapes.pop() if len(shapes) == 1 else None

    @property
    def largest_shape(self) -> Shape:
        return tuple(np.max([stack.shape[2:] for stack in self.stacks], axis=0).tolist())

    def batches(self, max_positions: int) -> list[np.ndarray]:
        """Runs of samples of one shape and dtype, in order. Large samples stand alone."""
        batches = []
        for run in self._runs():
            step = max(1, max_positions // math.prod(run[0].shape[2:]))
            pieces = [stack[i : i + step] for stack in run for i in range(0, len(stack), step)]
            step = max(1, step // max(map(len, pieces)))
            for first in range(0, len(pieces), step):
                part = pieces[first : first + step]
                batches.append(part[0] if len(part) == 1 else np.concatenate(part))
        return batches

    def paired_batches(
        self, other: "Signals", max_positions: int, name: str
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """`batches`, each beside the same samples of ``other``."""
        mine, theirs = ([x for stack in s.stacks for x in stack] for s in (self, other))
        if [x.shape for x in mine] != [x.shape for x in theirs]:
            raise ValueError(f"{name} must hold one sample of the same shape for each sample of X.")
        batches, samples = self.batches(max_positions), iter(theirs)
        if other is self:
            return [(batch, batch) for batch in batches]
        runs = [list(itertools.islice(samples, len(batch))) for batch in batches]
        stacks = [run[0][None] if len(run) == 1 else np.stack(run) for run in runs]
        return list(zip(batches, stacks, strict=True))

    def _runs(self) -> Iterator[list[np.ndarray]]:
        run = [self.stacks[0]]
        for stack in self.stacks[1:]:
            if (stack.shape[1:], stack.dtype) != (run[0].shape[1:], run[0].dtype):
                yield run
                run = []
            run.append(stack)
        yield run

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


def is_sample_list(X: Any) -> bool:
    """Whether ``X`` holds separate arrays, as opposed to being one array or one nested list."""
    if isinstance(X, list | tuple):
        has_arrays = any(hasattr(entry, "shape") and np.ndim(entry) for entry in X)
        return has_arrays or len({len(entry) for entry in X if isinstance(entry, Sequence)}) > 1
    if getattr(X, "ndim", None) == 1 and getattr(X, "dtype", None) == np.dtype(object):
        return len(X) > 0 and all(np.ndim(entry) for entry in X)
    return False


def as_numbers(data: Any, name: str = "X", ensure_2d: bool = False) -> np.ndarray:
    """A real array in the dtype that it came in. Masked entries become NaN."""
    if sparse.issparse(data):
        raise ValueError(f"{name} is sparse, but dense data is required. Use {name}.toarray().")
    if np.ma.is_masked(data):
        data = data.astype(compute_dtype(data.dtype)).filled(np.nan)
    if np.isscalar(data) or data is None:
        raise ValueError(f"{name} must be an array; got {data!r}.")
    options = {"allow_nd": True, "ensure_all_finite": False, "input_name": name}
    array = check_array(data, ensure_2d=ensure_2d, **options)
    if array.dtype.kind == "O":
        array = array.astype(np.float64)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers; its dtype is {array.dtype}.")
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}.")
    return array


def check_finite(array: np.ndarray, name: str = "X", nan_policy: str | None = None) -> None:
    """Refuse infinity, and NaN unless it is to be omitted. Reads a block at a time."""
    if array.dtype.kind != "f":
        return
    array = array[tuple(slice(None if step else 1) for step in array.strides)]  # skip repeats
    for block in np.nditer(
        array, ["external_loop", "buffered"], buffersize=min(array.size, _CHECK_VALUES)
    ):
        if np.isfinite(block).all():
            continue
        if np.isinf(block).any():
            raise ValueError(f"{name} contains infinity. Replace those values or leave them out.")
        if nan_policy != "omit":
            advice = (
                'Pass nan_policy="omit" to treat it as missing' if nan_policy else "Fill the gaps"
            )
            raise ValueError(f"{name} contains NaN. {advice}.")


def _unflatten(rows: np.ndarray, signal_shape: Shape) -> np.ndarray:
    if math.prod(signal_shape) != rows.shape[1]:
        raise ValueError(
            f"signal_shape={signal_shape} holds {math.prod(signal_shape)} values, but each row "
            f"of X has {rows.shape[1]}. Give the shape of one sample, channels included."
        )
    return rows.reshape(len(rows), *signal_shape)


def read_signals(
    X: Any,
    channel_axis: int | None = None,
    signal_shape: Sequence[int] | None = None,
    nan_policy: str | None = None,
    name: str = "X",
) -> Signals:
    """Validate ``X`` without copying it."""
    is_list = is_sample_list(X)
    if is_list:
        stacks = [as_numbers(sample, name)[None] for sample in X]
    else:
        stacks = [as_numbers(X, name, ensure_2d=True)]
    if len({stack.ndim for stack in stacks}) > 1:
        raise ValueError(f"The samples in {name} differ in their number of axes.")
    for stack in stacks:
        check_finite(stack, name, nan_policy)
    is_flat = stacks[0].ndim == 2 and not is_list
    if signal_shape is not None and stacks[0].ndim == 2:
        stacks = [_unflatten(stack, tuple(signal_shape)) for stack in stacks]
    rank = stacks[0].ndim - 1 - (channel_axis is not None)
    if not 1 <= rank <= 3:
        raise ValueError(
            f"A sample of shape {stacks[0].shape[1:]} with channel_axis={channel_axis} has {rank} "
            "spatial axes, but needs 1 to 3. Axis 0 of X counts samples, so pass one sample as "
            "[image]; check channel_axis, and give signal_shape for flattened samples."
        )
    stacks = [channels_first(stack, channel_axis) for stack in stacks]
    if len(counts := {stack.shape[1] for stack in stacks}) > 1:
        raise ValueError(
            f"The samples in {name} differ in their number of channels: {sorted(counts)}. "
            "Check channel_axis."
        )
    return Signals(stacks, channel_axis, is_list, is_flat)


def refuse_unmarked_colour(signals: Signals, size_name: str = "atom_size") -> None:
    """Refuse what is most likely colour photos, or one colour photo, taken for something else."""
    shapes = {stack.shape[2:] for stack in signals.stacks}
    if signals.channel_axis is None and all(len(s) == 3 and s[2] in (3, 4) for s in shapes):
        raise ValueError(
            f"Samples of shape {shapes.pop()} look like colour images: pass channel_axis=-1. "
            f"For a volume this thin, give {size_name} as a tuple of three."
        )


def check_rank(signals: Signals, rank: int, owner: str) -> None:
    """Refuse samples that have not the spatial axes of ``owner``."""
    if signals.rank != rank:
        raise ValueError(
            f"Each sample of X has {signals.rank} spatial axes, but {owner} has {rank}. Axis 0 of "
            "X counts samples: pass one image as [image], give signal_shape for flattened "
            "samples, and channel_axis for channels."
        )


def check_atoms_match(signals: Signals, atoms_shape: Shape, owner: str) -> None:
    """Refuse samples whose axes or channels differ from those of ``(K, C, *atom)`` atoms."""
    check_rank(signals, len(atoms_shape) - 2, owner)
    if signals.n_channels != atoms_shape[1]:
        raise ValueError(
            f"X has {signals.n_channels} channels, but {owner} has {atoms_shape[1]}. "
            "Check channel_axis."
        )


def choose_atom_shape(size: Any, signals: Signals, auto: Shape, name: str = "atom_size") -> Shape:
    """Resolve an int, a tuple or ``"auto"``. ``auto`` holds the size for 1, 2 and 3 axes."""
    if np.ndim(size):
        check_rank(signals, len(size), f"{name}={size}")
    else:
        refuse_unmarked_colour(signals, name)
    if isinstance(size, str):
        return tuple(min(auto[signals.rank - 1], (n + 1) // 2) for n in signals.largest_shape)
    shape = tuple(np.broadcast_to(size, signals.rank).tolist())
    if not any(np.all(np.less_equal(shape, stack.shape[2:])) for stack in signals.stacks):
        raise ValueError(
            f"{name}={size} is larger than every training sample (up to {signals.largest_shape}). "
            f"Lower {name}, or check channel_axis and signal_shape."
        )
    return shape


def read_atoms(atoms: Any, channel_axis: int | None, name: str) -> np.ndarray:
    """A copy of the user's atoms as ``(K, C, *atom)``."""
    array = as_numbers(atoms, name)
    check_finite(array, name)
    if not 1 <= array.ndim - 1 - (channel_axis is not None) <= 3:
        raise ValueError(
            f"{name} has shape {array.shape}. It must stack atoms along axis 0, each laid out "
            f"like a sample with channel_axis={channel_axis}."
        )
    if len(zero := np.flatnonzero(~array.reshape(len(array), -1).any(axis=1))):
        raise ValueError(f"Atom {zero[0]} of {name} is all zero. Remove it.")
    return np.array(channels_first(as_floats(array), channel_axis), order="C")
