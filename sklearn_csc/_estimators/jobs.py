"""Spreading work over threads and joblib's workers, with a progress bar."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import joblib
import numpy as np
from threadpoolctl import threadpool_limits
from tqdm.auto import tqdm

from .._ops.threads import Brake, Runner, thread_runner

Sent = dict[int, tuple[Any, Any]]  # by its id, an array and its address on the workers


def progress(items: Iterable[Any], total: int, label: str | None) -> Iterator[Any]:
    """The items, under a progress bar if it has a label."""
    return iter(tqdm(items, desc=label, total=total) if label else items)


def with_bar(run: Runner, label: str) -> Runner:
    """The runner, under a progress bar."""

    def run_with_bar(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        with tqdm(desc=label, total=len(items := list(items))) as bar:
            return run(lambda item: (function(item), bar.update())[0], items)

    return run_with_bar


class _SerialBlas:
    """One BLAS thread, until the last of several calls that overlap in time has left."""

    def __init__(self) -> None:
        self._lock, self._n_inside, self._stack = threading.Lock(), 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._n_inside:
                self._stack.enter_context(threadpool_limits(1, "blas"))
            self._n_inside += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._n_inside -= 1
            if not self._n_inside:
                self._stack.close()


serial_blas = _SerialBlas()


def count_threads(n_jobs: int | None, n_batches: int = 1) -> int:
    """The threads that each batch may use, when the batches are fewer than the jobs."""
    return max(1, min(joblib.effective_n_jobs(n_jobs) // n_batches, joblib.cpu_count()))


def _run_batch(function: Callable[..., Any], batch: Any, n_threads: int, brake: Brake) -> Any:
    with thread_runner(n_threads, brake) as run:
        return function(batch, run=run)


def _with_addresses(jobs: Sequence[Any], client: Any, sent: Sent) -> list[Any]:
    """Pairs of a batch and its codes, with each batch replaced by its copy on a Dask cluster."""
    for batch, _ in jobs:
        if id(batch) not in sent:  # as a task, since scattered data would be lost with its worker
            sent[id(batch)] = batch, client.submit(np.asarray, batch, pure=False)
    return [(sent[id(batch)][1], codes) for batch, codes in jobs]


def _in_parallel(
    function: Callable[..., Any],
    batches: Sequence[Any],
    n_jobs: int,
    n_threads: int,
    sent: Sent | None,
) -> Iterator[Any]:
    backend, brake = joblib.parallel.get_active_backend()[0], Brake()
    if sent is not None and hasattr(backend, "client"):
        batches = [_with_addresses(group, backend.client, sent) for group in batches]
    return_as = "generator" if backend.supports_return_generator else "list"
    parallel = joblib.Parallel(n_jobs, prefer="threads", return_as=return_as, batch_size=1)
    try:
        yield from parallel(
            joblib.delayed(_run_batch)(function, b, n_threads, brake) for b in batches
        )
    finally:
        brake.is_on = True  # joblib abandons its threads, but cannot stop them


def map_batches(
    function: Callable[..., Any],
    batches: Sequence[Any],
    n_jobs: int | None,
    label: str | None = None,
    sent: Sent | None = None,
) -> Iterator[Any]:
    """Yield ``function(batch, run=threads)`` in order, from threads or joblib's chosen backend.

    ``function`` must pickle and write to nothing shared, since it may run on another machine.
    With ``sent``, each job lists pairs, whose first arrays a cluster keeps for later calls.
    """
    n_threads = count_threads(n_jobs, len(batches))
    # Resolved here, since joblib forgets a configured number when it is asked to prefer threads.
    n_workers = joblib.effective_n_jobs(n_jobs)
    if len(batches) == 1 or n_workers == 1:
        results: Iterable[Any] = (_run_batch(function, b, n_threads, Brake()) for b in batches)
    else:
        results = _in_parallel(function, batches, n_workers, n_threads, sent)
    return progress(results, len(batches), label)
