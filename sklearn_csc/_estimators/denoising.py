"""Running a flow over samples of any size, for the estimator and for the one-line functions."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from .._inputs.signals import Signals
from .._models.restoring.restorer import BatchRestorer
from .._ops.pieces import Piece
from .jobs import map_batches, with_bar


def map_restorer(
    method: Callable[..., Any],
    restorer: BatchRestorer,
    signals: Signals,
    n_jobs: int | None,
    verbose: int = 0,
) -> tuple[list[Piece], Iterator[Any]]:
    """The pieces, and a `BatchRestorer` method's result for each."""
    mapper, is_clear = partial(map_batches, n_jobs=n_jobs), restorer.optics.is_clear
    pieces = signals.surveyed(signals.batches().pieces(restorer.tiles), restorer.survey, mapper)
    label = ("Denoising" if is_clear else "Restoring") if verbose else None
    if label and len(pieces) == 1 and not is_clear:
        restorer, label = restorer._replace(watch=partial(with_bar, label=label)), None
    return pieces, mapper(partial(method, restorer), pieces, label=label)
