"""Running means, for the baseline."""

import numpy as np

from .jit import kernel


@kernel
def running_mean(values: np.ndarray, radius: int, wraps: bool) -> None:
    """Average ``(outer, n, inner)`` values in place along the middle axis, with ``n > 4·radius``.

    Unless it wraps, the mean goes on to each end along a line, so a ramp stays a ramp.
    """
    n, width = values.shape[1], 2 * radius + 1
    sums = np.zeros((n + width, min(values.shape[2], 64)))
    for outer in range(len(values)):
        for first in range(0, values.shape[2], 64):
            block = values[outer, :, first : first + 64]
            for i in range(n + width - 1):
                source = i - radius + (n if i < radius else -n if i >= n + radius else 0)
                for j in range(block.shape[1]):
                    sums[i + 1, j] = sums[i, j] + block[source, j]
            for i in range(n):
                for j in range(block.shape[1]):
                    block[i, j] = (sums[i + width, j] - sums[i, j]) * (1 / width)
            for i in range(0 if wraps else radius):
                for j in range(block.shape[1]):
                    block[i, j] = 2 * block[radius, j] - block[2 * radius - i, j]
                    block[n - 1 - i, j] = 2 * block[n - 1 - radius, j] - block[n - width + i, j]
