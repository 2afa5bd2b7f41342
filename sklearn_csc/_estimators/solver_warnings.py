"""Warnings about a finished solve."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from .._models.report import Report


def then_warn(results: Iterable[tuple[Any, Report]], tol: float, beta: object) -> Iterator[Any]:
    """Yield each batch's result, then warn once about them all."""
    reports = []
    for result, report in results:
        reports.append(report)
        yield result
    warn_about(reports, tol, beta)


def warn_about(reports: Iterable[Report], tol: float, beta: object) -> None:
    """Warn of a gap above ``tol``, and of codes that are all zero."""
    gaps, has_signal, has_codes = zip(*reports, strict=True)
    if max(gaps) > tol:
        warnings.warn(
            f"The lasso stopped at a relative duality gap of {max(gaps):.2e}, above tol={tol:.2e}. "
            "Raise tol, beta or max_iter; a gap below about 1e-6 also needs float64 data.",
            ConvergenceWarning,
            stacklevel=4,
        )
    if any(has_signal) and not any(has_codes):
        advice = "Lower max_error" if beta is None else "Lower beta"
        cause = "The pursuit" if beta is None else f"beta={beta}"
        warnings.warn(f"{cause} leaves every code zero. {advice}.", stacklevel=4)
