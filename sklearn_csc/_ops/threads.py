"""Threads that share the work on one large sample, and stop together."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any

Runner = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]
# Yields ``function(batch, run=…)`` for each batch in order, perhaps from other machines.
Mapper = Callable[[Callable[..., Any], Sequence[Any]], Iterator[Any]]
Progress = Callable[[Iterable[Any], int], Iterable[Any]]  # passes on that many items


@dataclass
class Brake:
    """Stops the threads that share it, once they heed it. Unlike an Event, it pickles."""

    is_on: bool = False


_BRAKE: ContextVar[Brake | None] = ContextVar("brake", default=None)


def heed_brake() -> None:
    """Only the main thread hears Ctrl-C, so the others ask between long steps."""
    if (brake := _BRAKE.get()) and brake.is_on:
        raise CancelledError


def run_serially(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    results = []
    for item in items:
        heed_brake()
        results.append(function(item))
    return results


class _Team:
    """The caller works too, and all take from one queue: a future for each item costs too much.

    A call from within an item finds the threads busy, and runs alone.
    """

    def __init__(self, pool: ThreadPoolExecutor, n_helpers: int) -> None:
        self._pool, self._n_idle = pool, n_helpers
        self._errors: list[BaseException] = []  # the first is the cause, and stops the others

    def __call__(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        def run_item(item: Any) -> Any:
            heed_brake()
            if self._errors:
                raise CancelledError
            return function(item)

        if not self._n_idle:
            return [run_item(item) for item in items]
        if len(queue := deque(enumerate(items))) < 2:
            return [run_item(item) for _, item in queue]
        results = [None] * len(queue)

        def work() -> None:
            try:
                while True:
                    try:
                        index, item = queue.popleft()
                    except IndexError:
                        return
                    results[index] = run_item(item)
            except BaseException as error:
                self._errors.append(error)

        n_helpers, self._n_idle = self._n_idle, 0
        n_called = min(n_helpers, len(results) - 1)
        helpers = [self._pool.submit(copy_context().run, work) for _ in range(n_called)]
        work()
        for helper in helpers:
            helper.result()
        self._n_idle = n_helpers
        if self._errors:
            raise self._errors[0]
        return results


@contextmanager
def thread_runner(n_threads: int, brake: Brake | None = None) -> Iterator[Runner]:
    """An ordered map over threads. joblib polls every 10 ms, longer than most of these calls."""
    brake = brake or Brake()
    with _BRAKE.set(brake), ThreadPoolExecutor(max(n_threads - 1, 1)) as pool:
        try:
            yield _Team(pool, n_threads - 1)
        except KeyboardInterrupt:
            brake.is_on = True
            raise
