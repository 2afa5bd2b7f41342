"""Spreading batches over joblib's workers, with a progress bar."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import joblib
from tqdm.auto import tqdm

from .._ops.threads import Runner, thread_runner


def progress(items: Iterable[Any], total: int, label: str | None) -> Iterator[Any]:
    """The items, under a progress bar if it has a label."""
    return iter(tqdm(items, desc=label, total=total) if label else items)


def with_bar(run: Runner, label: str) -> Runner:
    """The runner, under a progress bar."""

    def run_with_bar(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        with tqdm(desc=label, total=len(items := list(items))) as bar:
            return run(lambda item: (function(item), bar.update())[0], items)

    return run_with_bar


def count_threads(n_jobs: int | None, n_batches: int = 1) -> int:
    """The threads that each batch may use, when the batches are fewer than the jobs."""
    return max(1, min(joblib.effective_n_jobs(n_jobs) // n_batches, joblib.cpu_count()))


def _run_batch(function: Callable[..., Any], batch: Any, n_threads: int) -> Any:
    with thread_runner(n_threads) as run:
        return function(batch, run=run)


def map_batches(
    function: Callable[..., Any],
    batches: Sequence[Any],
    n_jobs: int | None,
    label: str | None = None,
) -> Iterator[Any]:
    """Yield ``function(batch, run=threads)`` in order, from threads or joblib's chosen backend.

    ``function`` must pickle and write to nothing shared, since it may run on another machine.
    """
    n_threads = count_threads(n_jobs, len(batches))
    if len(batches) == 1 or joblib.effective_n_jobs(n_jobs) == 1:
        results: Iterable[Any] = (_run_batch(function, batch, n_threads) for batch in batches)
    else:
        streams = joblib.parallel.get_active_backend()[0].supports_return_generator
        parallel = joblib.Parallel(
            n_jobs, prefer="threads", return_as="generator" if streams else "list", batch_size=1
        )
        results = parallel(joblib.delayed(_run_batch)(function, b, n_threads) for b in batches)
    return progress(results, len(batches), label)
