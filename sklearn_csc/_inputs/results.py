"""Putting the results for pieces together, in new arrays or in the user's own."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import product, starmap
from typing import Any

import numpy as np

from .._ops.arrays import channels_back, compute_dtype
from .._ops.geometry import Shape
from .._ops.pieces import Piece
from .._ops.stores import Stored
from .._ops.tiles import whole_box
from .memory import allocate, check_fits
from .signals import Signals

_WAY_OUT = "Pass out= an array on disk, or fewer samples at a time."


def _sample_shapes(signals: Signals) -> list[Shape]:
    """In the user's layout, but never flattened."""
    stacks = (channels_back(stack, signals.channel_axis) for stack in signals.stacks)
    return [stack.shape[1:] for stack in stacks for _ in range(len(stack))]


def _mapped_from(array: Any) -> tuple[str, int] | None:
    """The file and the offset behind a view of a memory map."""
    while isinstance(array, np.ndarray) and not isinstance(array, np.memmap):
        array = array.base
    is_mapped = isinstance(array, np.memmap) and array.filename
    return (str(array.filename), array.offset) if is_mapped else None


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        file = _mapped_from(one)
        return np.may_share_memory(one, other) or (file is not None and file == _mapped_from(other))
    # Handles compare as wholes. Whatever has ufuncs would compare, and so read, each value.
    is_handle = type(one) is type(other) and not hasattr(one, "__array_ufunc__")
    return one is other or (is_handle and (one == other) is True)


def check_out(out: Any, signals: Signals) -> None:
    """Refuse, before any work, an ``out`` that cannot take a result like these signals."""
    if out is None:
        check_fits((signals.n_positions, signals.n_channels), signals.dtype, _WAY_OUT)
        return
    is_list, wanted = isinstance(out, list | tuple), _sample_shapes(signals)
    arrays = out if is_list else [out]
    if not all(hasattr(array, "shape") and hasattr(array, "__setitem__") for array in arrays):
        raise ValueError("out must be an array that can be assigned by slices, or a list of them.")
    if signals.is_flat:
        wanted = [(signals.stacks[0][0].size,)] * len(wanted)
    shapes = [tuple(a.shape) for a in out] if is_list else [out.shape[1:]] * sum(out.shape[:1])
    if shapes != wanted:
        raise ValueError(
            f"out must be shaped like X, which has {len(wanted)} samples, the first of shape "
            f"{wanted[0]}; got {f'a list of {len(out)}' if is_list else out.shape}."
        )
    if any(np.dtype(array.dtype).kind not in "iuf" for array in arrays):
        raise ValueError("out must hold real numbers.")
    inputs = [s.store.container if isinstance(s, Stored) else s for s in signals.stacks]
    pairs = (
        zip(inputs, arrays, strict=True) if is_list == signals.is_list else product(inputs, arrays)
    )
    if any(starmap(_is_same, pairs)):
        raise ValueError("out must not be X, whose values are still read while it is written.")


def _cast(block: np.ndarray, dtype: Any) -> np.ndarray:
    """Integers are rounded and clipped, where assignment would truncate and wrap round."""
    if np.dtype(dtype).kind == "f":
        return block
    bounds = np.iinfo(dtype).min, np.nextafter(float(np.iinfo(dtype).max) + 1, 0)
    return np.rint(block, dtype=float).clip(*bounds).astype(dtype)


def _write(out: Any, rows: slice, box: tuple[slice, ...], block: np.ndarray) -> None:
    if isinstance(out, list | tuple):
        for array, sample in zip(out[rows], block, strict=True):
            array[box] = _cast(sample, array.dtype)
    else:
        out[rows, *box] = _cast(block, out.dtype)


def _new_result(signals: Signals) -> Any:
    shapes = _sample_shapes(signals)
    if not signals.is_list:
        return allocate((len(shapes), *shapes[0]), signals.dtype, _WAY_OUT)
    pairs = zip(shapes, signals.stacks, strict=True)
    return [allocate(shape, compute_dtype(stack.dtype), _WAY_OUT) for shape, stack in pairs]


def gather_pieces(
    signals: Signals, pieces: list[Piece], results: Iterable[np.ndarray], out: Any = None
) -> Any:
    """From the results for the pieces' inner boxes, one in the layout of the input."""
    if out is None and all(piece.is_whole for piece in pieces):
        return signals.gather(results)
    axis = signals.channel_axis
    is_flattened = signals.is_flat and (signals.rank > 1 or axis is not None)
    if is_flattened and not (out is not None and all(piece.is_whole for piece in pieces)):
        # A box is no slice of a flattened row.
        rows = gather_pieces(replace(signals, is_flat=False), pieces, results)
        rows = rows.reshape(len(rows), -1)
        if out is not None:
            _write(out, slice(None), whole_box(rows.shape[1:]), rows)
        return rows if out is None else out
    out = _new_result(signals) if out is None else out
    for piece, result in zip(pieces, results, strict=True):
        block, box = channels_back(result, axis), list(piece.tile.inner)
        if is_flattened:
            block, box = block.reshape(len(block), -1), [slice(None)]
        elif axis is not None:
            box.insert(axis % (signals.rank + 1), slice(None))
        _write(out, piece.rows, tuple(box), block)
    return out
