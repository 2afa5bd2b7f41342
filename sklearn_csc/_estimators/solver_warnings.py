"""Warnings about a finished solve."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from .._models.report import Report
from .._models.sparse.lasso import AUTO_GAP


def then_warn(
    results: Iterable[tuple[Any, Report]],
    tol: float | None,
    beta: object,
    heeds_max_iter: bool = False,
) -> Iterator[Any]:
    """Yield each batch's result, then warn once about them all."""
    reports = []
    for result, report in results:
        reports.append(report)
        yield result
    warn_about(reports, tol, beta, heeds_max_iter)


def warn_about(
    reports: Iterable[Report], tol: float | None, beta: object, heeds_max_iter: bool = False
) -> None:
    """Warn of a gap above ``tol``, and of codes that are all zero."""
    gap, has_signal, has_codes = Report.join(reports)
    if gap > (AUTO_GAP if tol is None else tol):
        names = "tol, beta or max_iter" if heeds_max_iter else "tol or beta"
        warnings.warn(
            f"The lasso stopped at a relative duality gap of {gap:.2e}, above "
            f"tol={'auto' if tol is None else format(tol, '.2e')}. "
            f"Raise {names}; a gap below about 1e-6 also needs float64 data.",
            ConvergenceWarning,
            stacklevel=4,
        )
    if has_signal and not has_codes:
        advice = "Lower max_error" if beta is None else "Lower beta"
        cause = "The pursuit" if beta is None else f"beta={beta}"
        warnings.warn(f"{cause} leaves every code zero. {advice}.", stacklevel=4)
