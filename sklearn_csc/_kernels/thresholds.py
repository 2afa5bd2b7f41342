"""Thresholding maps that exist already, and its derivative."""

import numpy as np

from .convolution import shrink
from .jit import kernel
from .simd import lanes_of, load, splat, store, total, where_greater


@kernel
def shrink_rows(rows: np.ndarray, betas: np.ndarray, kind: int) -> None:
    """Threshold in place. The rows take the ``betas`` in turn."""
    size, lanes = rows.shape[1], lanes_of(rows)
    whole, tail = size - size % lanes, np.zeros(lanes, rows.dtype)
    for row in range(len(rows)):
        beta = betas[row % len(betas)]
        for cell in range(row * size, row * size + whole, lanes):
            store(rows, cell, shrink(load(rows, cell), beta, kind))
        for lane in range(size - whole):
            tail[lane] = rows[row, whole + lane]
        store(tail, 0, shrink(load(tail, 0), beta, kind))
        for lane in range(size - whole):
            rows[row, whole + lane] = tail[lane]


@kernel
def through_threshold(d_maps: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Zero ``(n, K, P)`` gradients where the codes are zero; return those of soft thresholds."""
    size, lanes = maps.shape[2], lanes_of(maps)
    d_thresholds = np.zeros(maps.shape[1], maps.dtype)
    for sample in range(len(maps)):
        for k in range(maps.shape[1]):
            origin, sums = (sample * maps.shape[1] + k) * size, splat(maps, 0)
            for place in range(origin, origin + size - lanes + 1, lanes):
                code = load(maps, place)
                slope = where_greater(abs(code), 0, load(d_maps, place), 0)
                store(d_maps, place, slope)
                sums += where_greater(code, 0, slope, -slope)
            d_thresholds[k] -= total(sums)
            for place in range(size - size % lanes, size):
                d_maps[sample, k, place] *= maps[sample, k, place] != 0
                d_thresholds[k] -= d_maps[sample, k, place] * np.sign(maps[sample, k, place])
    return d_thresholds
