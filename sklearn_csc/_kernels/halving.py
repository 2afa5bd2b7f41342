"""Sums of each sign of code maps over small windows, at every second position.

Maps are ``(n, K, rows, columns)``. ``rows`` and ``columns`` list what each output reads; an index
past the end stands for a zero.
"""

import numpy as np

from .jit import kernel


@kernel
def split_and_sum(out: np.ndarray, maps: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
    """Write ``out[n, sign, K, row, column]``."""
    height, width = maps.shape[2:]
    ups, downs = np.zeros(width + 1, maps.dtype), np.zeros(width + 1, maps.dtype)
    zero = maps.dtype.type(0)
    for sample in range(len(maps)):
        for k in range(maps.shape[1]):
            for row in range(len(rows)):
                for place in range(width):
                    ups[place] = downs[place] = zero
                for source in rows[row]:
                    for place in range(width if source < height else 0):
                        code = maps[sample, k, source, place]
                        ups[place] += max(code, zero)
                        downs[place] += max(-code, zero)
                for column in range(len(columns)):
                    up = down = zero
                    for j in range(columns.shape[1]):
                        up += ups[columns[column, j]]
                        down += downs[columns[column, j]]
                    out[sample, 0, k, row, column], out[sample, 1, k, row, column] = up, down


@kernel
def add_split_gradient(
    d_maps: np.ndarray, d_out: np.ndarray, maps: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> None:
    """Add the derivative of `split_and_sum` to ``d_maps``."""
    height, width = maps.shape[2:]
    ups, downs = np.zeros(width + 1, maps.dtype), np.zeros(width + 1, maps.dtype)
    zero = maps.dtype.type(0)
    for sample in range(len(maps)):
        for k in range(maps.shape[1]):
            for row in range(len(rows)):
                for place in range(width + 1):
                    ups[place] = downs[place] = zero
                for column in range(len(columns)):
                    up, down = d_out[sample, 0, k, row, column], d_out[sample, 1, k, row, column]
                    for j in range(columns.shape[1]):
                        ups[columns[column, j]] += up
                        downs[columns[column, j]] += down
                for source in rows[row]:
                    for place in range(width if source < height else 0):
                        code = maps[sample, k, source, place]
                        slope = ups[place] * (code > 0) - downs[place] * (code < 0)
                        d_maps[sample, k, source, place] += slope
