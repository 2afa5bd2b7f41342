"""Between the dtype and layout that users hold, and those of the lower layers."""

import numpy as np

_MAX_ROUNDING_BIAS = 0.005  # of a channel's mean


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
    return np.moveaxis(stack, channel_axis + (channel_axis >= 0), 1) if channel_axis else stack


def channels_back(stack: np.ndarray, channel_axis: int | None) -> np.ndarray:
    """The inverse of `channels_first`."""
    if channel_axis is None:
        return stack[:, 0]
    return np.moveaxis(stack, 1, channel_axis + (channel_axis >= 0)) if channel_axis else stack


def _to_bytes(plane: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round, but keep the mean: plain rounding would turn 0.3 photons a pixel into none."""
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    mean = np.clip(plane, low, high, out=plane).mean(dtype=float)
    rounded = np.rint(plane)
    if dtype.kind != "b" and abs(rounded.mean(dtype=float) - mean) > _MAX_ROUNDING_BIAS * abs(mean):
        # Each pixel passes its rounding error on to the next.
        sums = np.floor(np.cumsum(plane, dtype=float) + 0.5)
        rounded = np.diff(sums, prepend=0).reshape(plane.shape)
    return rounded.astype(dtype)


def cast_like(result: np.ndarray, original: np.ndarray) -> np.ndarray:
    """One sample in the original's dtype; wide integers stay floats."""
    if original.dtype.kind == "f":
        largest = np.finfo(original.dtype).max
        result = np.clip(result, -largest, largest, out=result).astype(original.dtype, copy=False)
    elif original.dtype.itemsize == 1:
        result = np.stack([_to_bytes(plane, original.dtype) for plane in result[0]])[None]
    return result
