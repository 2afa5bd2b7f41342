"""Threads that share the work on one large sample."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

Runner = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]
# Yields ``function(batch, run=…)`` for each batch in order, perhaps from other machines.
Mapper = Callable[[Callable[..., Any], Sequence[Any]], Iterator[Any]]
Progress = Callable[[Iterable[Any], int], Iterable[Any]]  # passes on that many items


def run_serially(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    return [function(item) for item in items]


def _run_on(
    pool: ThreadPoolExecutor, n_helpers: int, function: Callable[[Any], Any], items: Iterable[Any]
) -> list[Any]:
    """The caller works too, and all take from one queue: a future for each item costs too much."""
    queue = deque(enumerate(items))
    results = [None] * len(queue)

    def work() -> None:
        try:
            while True:
                try:
                    index, item = queue.popleft()
                except IndexError:
                    return
                results[index] = function(item)
        finally:
            queue.clear()  # an error or Ctrl-C stops the others

    helpers = [pool.submit(work) for _ in range(min(n_helpers, len(queue) - 1))]
    work()
    for helper in helpers:
        helper.result()
    return results


@contextmanager
def thread_runner(n_threads: int) -> Iterator[Runner]:
    """An ordered map over threads. joblib polls every 10 ms, longer than most of these calls."""
    if n_threads == 1:
        yield run_serially
        return
    with ThreadPoolExecutor(n_threads - 1) as pool:
        yield partial(_run_on, pool, n_threads - 1)
