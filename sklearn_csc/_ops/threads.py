"""Threads that share the work on one large sample."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

Runner = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]


def run_serially(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    return [function(item) for item in items]


@contextmanager
def thread_runner(n_threads: int) -> Iterator[Runner]:
    """An ordered map over threads. joblib polls every 10 ms, longer than most of these calls."""
    if n_threads == 1:
        yield run_serially
        return
    with ThreadPoolExecutor(n_threads) as pool:
        yield lambda function, items: list(pool.map(function, items))
