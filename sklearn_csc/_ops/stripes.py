"""How much atoms overlap, and how many non-zeros a stripe holds."""

import numpy as np
from scipy import ndimage

from .convolution import overlaps
from .geometry import Shape, box_offsets, per_axis


def cross_talk(atoms: np.ndarray, stride: int | Shape) -> np.ndarray:
    """`overlaps` of two different columns of D: zero at the other lags, and for an atom itself."""
    products, sizes = overlaps(atoms), atoms.shape[2:]
    steps = per_axis(stride, len(sizes))
    misses = [np.arange(1 - n, n) % step for n, step in zip(sizes, steps, strict=True)]
    products *= box_offsets(misses).reshape(products.shape[2:]) == 0
    products[*np.diag_indices(len(atoms)), *np.subtract(sizes, 1)] = 0
    return products


def window_sums(values: np.ndarray, window: Shape) -> np.ndarray:
    """Sums over the window centred at each of ``(n, *positions)``. It wraps round, but once."""
    sums = values.astype(float)
    for axis, width in enumerate(window, start=1):
        size = min(width, sums.shape[axis])
        ndimage.uniform_filter1d(sums, size, axis, sums, "wrap")
        sums *= size
    return sums


def stripe_counts(counts: np.ndarray, stripe: Shape) -> np.ndarray:
    """From non-zeros at each of ``(n, *positions)``, those in each stripe. Stripes wrap round."""
    return np.rint(window_sums(counts, stripe)).astype(np.int32)
