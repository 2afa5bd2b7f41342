"""Statistics over blocks and windows of ``(n, C, *spatial)`` arrays, in which NaN is unknown."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .geometry import Shape

_SHORT_RUN = 12  # values, up to which `reduceat` spends its time on starting each run


def known_quantile(values: np.ndarray, share: float = 0.5) -> np.ndarray:
    """Along the last axis; NaN if nothing is known. NumPy's own loops over the other axes."""
    ordered = np.sort(values, axis=-1)
    if not np.isnan(ordered[..., -1]).any():
        return ordered[..., int(ordered.shape[-1] * share)]
    counts = np.count_nonzero(ordered == ordered, axis=-1, keepdims=True)
    return np.take_along_axis(ordered, (counts * share).astype(int), -1)[..., 0]


def _sum_runs(array: np.ndarray, size: int, axis: int, dtype: np.dtype) -> np.ndarray:
    if size > _SHORT_RUN:
        return np.add.reduceat(array, np.arange(0, array.shape[axis], size), axis, dtype)
    before = [slice(None)] * axis
    sums = array[*before, ::size].astype(dtype)
    for first in range(1, size):
        part = array[*before, first::size]
        sums[*before, : part.shape[axis]] += part
    return sums


def block_means(values: np.ndarray, block: Shape, is_known: np.ndarray) -> np.ndarray:
    """The mean of each block's known values, or NaN where they are fewer than half."""

    def sums(array: np.ndarray) -> np.ndarray:
        for axis, size in enumerate(block, start=2):
            array = _sum_runs(array, size, axis, values.dtype)
        return array

    if is_known.all():
        totals, counts = sums(values), sums(np.ones((1, 1, *values.shape[2:]), bool))
    else:
        totals, counts = sums(np.where(is_known, values, 0)), sums(is_known)
    return totals / np.where(
        2 * counts > np.minimum(block, values.shape[2:]).prod(), counts, np.nan
    )


def repeat_blocks(values: np.ndarray, block: Shape, shape: Shape) -> np.ndarray:
    """Each block's value at each of its positions."""
    for axis, (size, length) in enumerate(zip(block, shape, strict=True), start=2):
        values = values.take(np.arange(length) // size, axis)
    return values


def running_quantile(values: np.ndarray, window: int, step: int, share: float = 0.5) -> np.ndarray:
    """For each ``step`` values, over ``window`` such steps around them; an axis at a time."""
    for axis in range(2, values.ndim):
        length, size = values.shape[axis], min(window * step, values.shape[axis])
        starts = np.clip(np.arange(0, length, step) - window // 2 * step, 0, length - size)
        windows = np.moveaxis(sliding_window_view(values, size, axis), axis, 0)[starts]
        values = np.moveaxis(known_quantile(windows, share), 0, axis)
    return values


def windows_at(
    signals: np.ndarray, samples: np.ndarray, starts: np.ndarray, size: int
) -> np.ndarray:
    """``(P, C, size)`` pieces of recordings, with zeros past the ends and for NaN."""
    places = starts[:, None] + np.arange(size)
    inside = places.clip(0, signals.shape[2] - 1)
    pieces = signals[samples[:, None], :, inside] * (inside == places)[..., None]
    return np.nan_to_num(np.ascontiguousarray(pieces.swapaxes(1, 2)), copy=False)


def find_runs(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The row, the start and the stop of each run of ``(n, T)`` flags."""
    rows, edges = np.nonzero(np.diff(flags, axis=1, prepend=False, append=False))
    return rows[::2], edges[::2], edges[1::2]


def mark_runs(shape: Shape, rows: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The inverse of `find_runs`. The runs may overlap."""
    edges = np.zeros((shape[0], shape[1] + 1), np.int32)
    np.add.at(edges, (rows, starts.clip(0, shape[1])), 1)
    np.add.at(edges, (rows, stops.clip(0, shape[1])), -1)
    return edges.cumsum(axis=1, dtype=np.int32)[:, :-1] > 0


def bridge_gaps(signals: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """A copy of recordings with a straight line across each gap."""
    bridged = signals.copy()
    for index in zip(*np.nonzero(missing.any(axis=-1)), strict=True):
        line, gaps = bridged[index], missing[index]
        known = np.flatnonzero(~gaps)
        line[gaps] = np.interp(np.flatnonzero(gaps), known, line[known]) if len(known) else 0
    return bridged
