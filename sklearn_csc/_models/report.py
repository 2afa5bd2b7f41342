"""What the estimators need to know of a solve, to warn about it."""

from typing import NamedTuple

import numpy as np

from .._ops.geometry import spatial_axes


class Report(NamedTuple):
    """How the coding of one batch went."""

    gap: float  # the worst relative duality gap
    has_signal: bool
    has_codes: bool


def has_nonzero(array: np.ndarray) -> bool:
    """Looks at one map first, which nearly always answers."""
    return bool(array[0, 0].any() or array.any())


def make_report(batch: np.ndarray, has_codes: bool, gap: float = 0.0) -> Report:
    """Constant samples need no codes."""
    axes = spatial_axes(batch)
    varies = has_codes or (np.fmin.reduce(batch, axes) < np.fmax.reduce(batch, axes)).any()
    return Report(gap, bool(varies), has_codes)
