"""Warnings about a finished solve."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning


class Report(NamedTuple):
    """How the coding of one batch went."""

    gap: float  # the worst relative duality gap
    has_signal: bool
    has_codes: bool


def has_nonzero(array: np.ndarray) -> bool:
    """Looks at one row first, which nearly always answers. NaN does not count."""
    return any(bool((np.abs(part) > 0).any()) for part in (array[0, 0][:64], array))


def then_warn(results: Iterable[tuple[Any, Report]], tol: float, beta: object) -> Iterator[Any]:
    """Yield each batch's result, then warn once about them all."""
    reports = []
    for result, report in results:
        reports.append(report)
        yield result
    warn_about(reports, tol, beta)


def warn_about(reports: Iterable[Report], tol: float, beta: object) -> None:
    gaps, has_signal, has_codes = zip(*reports, strict=True)
    if max(gaps) > tol:
        warnings.warn(
            f"The lasso stopped at a relative duality gap of {max(gaps):.2e}, above tol={tol:.2e}. "
            "Raise tol, beta or max_iter; a gap below about 1e-6 also needs float64 data.",
            ConvergenceWarning,
            stacklevel=4,
        )
    if any(has_signal) and not any(has_codes):
        warnings.warn(f"beta={beta} leaves every code zero. Lower beta.", stacklevel=4)
