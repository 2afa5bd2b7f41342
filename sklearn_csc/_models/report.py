"""What the estimators need to know of a solve, to warn about it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .._ops.geometry import spatial_axes
from .._ops.stores import Unread


class Report(NamedTuple):
    """How the coding of one batch went."""

    gap: float  # the worst relative duality gap
    has_signal: bool
    has_codes: bool

    @classmethod
    def join(cls, reports: Iterable[Report]) -> Report:
        return cls._make(map(max, zip(*reports, strict=True)))


def has_nonzero(array: np.ndarray) -> bool:
    """Looks at one map first, which nearly always answers."""
    return bool(array[0, 0].any() or array.any())


def make_report(batch: Unread, has_codes: bool, gap: float = 0.0) -> Report:
    """Constant samples need no codes."""
    if has_codes:
        return Report(gap, True, True)
    axes = spatial_axes(values := np.asarray(batch))
    return Report(
        gap, bool((np.fmin.reduce(values, axes) < np.fmax.reduce(values, axes)).any()), False
    )
