"""From whatever holds a user's numbers to an array, and telling one sample from many."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from .._ops.arrays import compute_dtype
from .._ops.stores import Store, Stored, Unread

_NARROW, _TALL = 4, 512  # columns that hold no atom, and rows that make a recording of them
_LEAST_SIDE, _LOOKED_AT = 64, 256  # of what may be an image
_SMOOTH = 0.4  # the steps between neighbouring rows, over those between far ones
_ALIKE = 3  # the ratio within which an image is as smooth down as across


def _is_array(entry: Any) -> bool:
    return hasattr(entry, "__array_interface__") or hasattr(entry, "shape")


def is_sample_list(X: Any) -> bool:
    """Whether ``X`` holds separate arrays, as opposed to being one array or one nested list."""
    if isinstance(X, list | tuple):
        has_arrays = any(_is_array(entry) and len(np.shape(entry)) for entry in X)
        return has_arrays or len({len(entry) for entry in X if isinstance(entry, Sequence)}) > 1
    if getattr(X, "ndim", None) == 1 and getattr(X, "dtype", None) == np.dtype(object):
        return len(X) > 0 and all(np.ndim(entry) for entry in X)
    return False


def _computed(data: Any) -> Any:
    return data.compute() if hasattr(data, "compute") else data


def _unwrap(data: Any, name: str) -> Any:
    """Keep the masks and the colours that NumPy's own conversion would lose."""
    if hasattr(data, "get_data") and not _is_array(data):
        raise ValueError(
            f"{name} holds a {type(data).__name__}, which is no array. Pass [raw.get_data()] for a "
            "recording or epochs.get_data() for trials, with channel_axis=0."
        )
    if getattr(data, "mode", None) in ("P", "PA"):  # a PIL image of indices into a palette
        colours = np.asarray(data.convert("RGB"))
        return colours if np.ptp(colours, axis=-1).any() else colours[..., 0]
    data = _computed(data)
    if isinstance(data, list | tuple) and len(data) and not np.isscalar(data[0]):
        return [_unwrap(entry, name) for entry in data]
    if np.ma.is_masked(data):
        return data.astype(compute_dtype(data.dtype)).filled(np.nan)
    return data


def as_numbers(data: Any, name: str = "X", has_samples: bool = False) -> np.ndarray:
    """A real array in the dtype that it came in. Masked entries become NaN."""
    if sparse.issparse(data):
        raise ValueError(f"{name} is sparse, but dense data is required. Use {name}.toarray().")
    if np.isscalar(data) or data is None:
        raise ValueError(f"{name} must be an array; got {data!r}.")
    # For the many short samples of a list, scikit-learn's check would take longer than coding.
    if type(data) is np.ndarray and data.dtype.kind in "biuf" and data.ndim and data.size:
        array = data
    else:
        options = {"allow_nd": True, "ensure_all_finite": False, "input_name": name}
        array = check_array(_unwrap(data, name), ensure_2d=False, **options)
    if has_samples and array.ndim == 1:
        raise ValueError(
            f"{name} has one axis, but axis 0 counts samples. Reshape your data: pass one "
            "recording as [x]."
        )
    if array.dtype.kind == "O":
        array = array.astype(np.float64)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers; its dtype is {array.dtype}.")
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}.")
    return array


def _is_store(data: Any) -> bool:
    """Whether it holds numbers that can be read by slices, and are not in memory already."""
    dtype, shape = getattr(data, "dtype", None), getattr(data, "shape", ())
    if hasattr(data, "__array_interface__") or hasattr(data, "iloc") or sparse.issparse(data):
        return False
    has_numbers = isinstance(dtype, np.dtype) and dtype.kind in "biuf"
    return has_numbers and hasattr(data, "__getitem__") and len(shape) > 0 and math.prod(shape) > 0


def _read_block(name: str, check: Callable[[np.ndarray], None], block: Any) -> np.ndarray:
    check(array := as_numbers(block, name))
    return array


def as_checked(
    data: Any, name: str, check: Callable[[np.ndarray], None], has_samples: bool = False
) -> Unread:
    """`as_numbers`, checked; or for a store, a view that checks each block as it is read."""
    if not _is_store(data) or (has_samples and len(data.shape) == 1):
        check(array := as_numbers(data, name, has_samples))
        return array
    # A store may scale its values, or mask them, on the way out.
    first = _computed(data[(slice(1),) * len(data.shape)])
    dtype = compute_dtype(first.dtype) if np.ma.isMaskedArray(first) else np.asarray(first).dtype
    return Stored.of(Store(data, partial(_read_block, name, check), dtype.newbyteorder("=")))


def _step(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.nansum(np.abs(one - other))) / one.size


def _is_one_sample(rows: np.ndarray, has_names: bool) -> bool:
    """Whether the values run on from row to row, as in an image or a table of time by channel."""
    if len(rows) >= _TALL and rows.shape[1] <= _NARROW:
        return True
    is_table = has_names and len(rows) >= max(_TALL, 16 * rows.shape[1])
    if not is_table and min(rows.shape[:2]) < _LEAST_SIDE:
        return False
    top, left = (max(length - _LOOKED_AT, 0) // 2 for length in rows.shape[:2])
    part = np.asarray(rows[top : top + _LOOKED_AT, left : left + _LOOKED_AT], float)
    down, across = _step(part[1:], part[:-1]), _step(part[:, 1:], part[:, :-1])
    is_smooth = 0 < down < _SMOOTH * _step(part, np.roll(part, len(part) // 3, axis=0))
    lags = range(1, _ALIKE + 1)
    are_windows = any(np.array_equal(part[1:, :-lag], part[:-1, lag:]) for lag in lags)
    return is_smooth and not are_windows and (is_table or across / _ALIKE < down < across * _ALIKE)


def refuse_bare_sample(X: Any, stack: np.ndarray) -> None:
    """Refuse an array whose rows cannot be meant as samples. ``stack`` has its channels first."""
    rows = np.moveaxis(stack, 1, -1)
    may_be_one = rows.ndim == 3 or rows.shape[2:] in ((3, 1), (4, 1))
    if may_be_one and _is_one_sample(rows, hasattr(X, "columns")):
        raise ValueError(
            f"X of shape {np.shape(X)} looks like one image or recording, but axis 0 counts "
            "samples. Pass it as [x], with channel_axis=-1 if its last axis holds channels. If "
            "the rows are samples after all, pass list(np.asarray(X))."
        )
