"""Running means, for the baseline."""

import numpy as np

from .jit import inner_kernel, kernel


@inner_kernel
def _copy(target: np.ndarray, source: np.ndarray) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@kernel
def running_mean(values: np.ndarray, radius: int, wraps: bool) -> None:
    """Average ``(outer, n, inner)`` values in place along the middle axis, with ``n > 4·radius``.

    Unless it wraps, the mean goes on to each end along a line, so a ramp stays a ramp.
    """
    n, inner, width = values.shape[1], values.shape[2], 2 * radius + 1
    sums, line = np.empty(inner), np.empty((n + width, inner), values.dtype)
    flat = line.reshape(-1)
    for outer in range(len(values)):
        block = values[outer]
        out = block.reshape(-1)
        _copy(flat, out[(n - radius) * inner :])
        _copy(flat[radius * inner :], out)
        _copy(flat[(n + radius) * inner :], out[: (radius + 1) * inner])
        for j in range(inner):
            sums[j] = 0
            for i in range(width):
                sums[j] += line[i, j]
        if inner == 1:  # the sum then stays in a register
            total, ahead = sums[0], flat[width:]
            for i in range(n):
                out[i] = total * (1 / width)
                total += np.float64(ahead[i]) - flat[i]
        for i in range(n if inner > 1 else 0):
            row, leaving, entering = block[i], line[i], line[i + width]
            for j in range(inner):
                row[j] = sums[j] * (1 / width)
                sums[j] += np.float64(entering[j]) - leaving[j]
        for i in range(0 if wraps else radius):
            for j in range(inner):
                block[i, j] = 2 * block[radius, j] - block[2 * radius - i, j]
                block[n - 1 - i, j] = 2 * block[n - 1 - radius, j] - block[n - width + i, j]
