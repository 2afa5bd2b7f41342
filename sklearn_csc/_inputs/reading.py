"""Validating whatever users hold as samples or as atoms."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from .._ops.arrays import as_floats, channels_back, channels_first
from .._ops.geometry import Shape
from .._ops.pieces import piece_tiles
from .._ops.stores import Stored, Unread
from .containers import as_checked, as_numbers, is_sample_list
from .limits import check_channels
from .parameters import check_values
from .signals import Signals

_CHECK_VALUES = 1 << 22  # at a time, so that a memory map is never copied whole


def check_finite(array: np.ndarray, name: str = "X", nan_policy: str | None = None) -> None:
    """Refuse infinity, and NaN unless it is to be omitted. Reads a block at a time."""
    if array.dtype.kind != "f":
        return
    array = array[tuple(slice(None if step else 1) for step in array.strides)]  # skip repeats
    size = min(array.size, _CHECK_VALUES)
    for block in np.nditer(array, ["external_loop", "buffered"], buffersize=size):
        if np.isfinite(block).all():
            continue
        if np.isinf(block).any():
            raise ValueError(f"{name} contains infinity. Replace those values or leave them out.")
        if nan_policy != "omit":
            omit = 'Pass nan_policy="omit" to treat it as missing'
            raise ValueError(f"{name} contains NaN. {omit if nan_policy else 'Fill the gaps'}.")


def _unflatten(rows: Unread, signal_shape: Shape) -> Unread:
    if math.prod(signal_shape) != rows.shape[1]:
        raise ValueError(
            f"signal_shape={signal_shape} holds {math.prod(signal_shape)} values, but each row "
            f"of X has {rows.shape[1]}. Give the shape of one sample, channels included."
        )
    if isinstance(rows, Stored):
        return rows.unflattened(signal_shape)
    return rows.reshape(len(rows), *signal_shape)


def check_channel_axis(channel_axis: int | None, n_axes: int) -> None:
    if channel_axis is not None and not -n_axes <= channel_axis < n_axes:
        raise ValueError(
            f"channel_axis={channel_axis}, but a sample has {n_axes} axes. It is counted within "
            "one sample."
        )


def read_signals(
    X: Any,
    channel_axis: int | None = None,
    signal_shape: Sequence[int] | None = None,
    nan_policy: str | None = None,
    name: str = "X",
) -> Signals:
    """Validate ``X`` without copying it. The values of a store are checked as they are read."""
    X = list(X) if isinstance(X, Iterator) else X
    is_list = is_sample_list(X)
    check = partial(check_finite, name=name, nan_policy=nan_policy)
    if is_list:
        stacks = [as_checked(sample, name, check)[None] for sample in X]
    else:
        stacks = [as_checked(X, name, check, has_samples=True)]
    if len({stack.ndim for stack in stacks}) > 1:
        raise ValueError(f"The samples in {name} differ in their number of axes.")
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
    check_channel_axis(channel_axis, stacks[0].ndim - 1)
    stacks = [channels_first(stack, channel_axis) for stack in stacks]
    if len(counts := {stack.shape[1] for stack in stacks}) > 1:
        raise ValueError(
            f"The samples in {name} differ in their number of channels: {sorted(counts)}. "
            "Check channel_axis."
        )
    check_channels(min(counts))
    return Signals(stacks, channel_axis, is_list, is_flat)


def check_signal_shape(signals: Signals, signal_shape: Sequence[int]) -> None:
    """Refuse training samples that contradict it. Later ones may have any size."""
    shapes = {channels_back(stack, signals.channel_axis).shape[1:] for stack in signals.stacks}
    if odd := shapes - {tuple(signal_shape)}:
        raise ValueError(
            f"signal_shape={signal_shape}, but X has a sample of shape {min(odd)}. It is needed "
            "only for flattened samples."
        )


def _blank_channels(sample: Unread) -> np.ndarray:
    is_blank = np.ones(sample.shape[1], bool)
    for tile in piece_tiles(sample.shape[1:], 0):
        is_blank &= np.isnan(np.fmax.reduce(tile.take(sample), tuple(range(2, sample.ndim))))[0]
        if not is_blank.any():
            break
    return is_blank


def refuse_unobserved(signals: Signals, or_channel: bool = False) -> None:
    """Refuse a sample of nothing but NaN, or one that has such a channel."""
    first = 0
    for stack in signals.stacks:
        corners = np.asarray(stack[:, :, *[slice(1)] * signals.rank]).reshape(len(stack), -1)
        for row in np.flatnonzero(np.isnan(corners).any(axis=1)).tolist():
            is_blank = _blank_channels(stack[row : row + 1])
            if is_blank.all() or (or_channel and is_blank.any()):
                part = "" if is_blank.all() else f"channel {is_blank.argmax()} of "
                raise ValueError(
                    f"Nothing is observed in {part}sample {first + row}: all its values are NaN. "
                    "Leave it out."
                )
        first += len(stack)


def refuse_unmarked_colour(signals: Signals, size_name: str = "atom_size") -> None:
    """Refuse what is most likely colour photos, or one colour photo, taken for something else."""
    is_thin = all(len(shape) == 3 and shape[2] in (3, 4) for shape in signals.shapes)
    if is_thin and signals.channel_axis is None and signals.may_be_photos:
        raise ValueError(
            f"Samples of shape {signals.shapes[0]} look like colour images: pass channel_axis=-1. "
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
    if not any(np.all(np.less_equal(shape, sample)) for sample in signals.shapes):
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
    check_channel_axis(channel_axis, array.ndim - 1)
    if len(zero := np.flatnonzero(~array.reshape(len(array), -1).any(axis=1))):
        raise ValueError(f"Atom {zero[0]} of {name} is all zero. Remove it.")
    return np.array(channels_first(as_floats(array), channel_axis), order="C")


def read_one_image(image: Any, channel_axis: int | None) -> Signals:
    """Validate the argument of a function that takes one sample."""
    array = as_checked(image, "image", lambda values: None)  # they are checked below
    check_values({"channel_axis": channel_axis})
    if channel_axis is None and array.ndim == 3 and array.shape[2] in (3, 4):
        raise ValueError(
            f"An image of shape {array.shape} looks like a colour photo: pass channel_axis=-1."
        )
    return read_signals(
        [array if isinstance(array, np.ndarray) else image],
        channel_axis,
        nan_policy="omit",
        name="image",
    )
