"""Refusing results that cannot fit, before any work is spent on them."""

import math
import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from .._ops.geometry import Shape

_WAY_OUT = "Pass fewer samples at a time."
_CGROUPS = Path("/sys/fs/cgroup")
_CONTAINER_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")  # in versions 2 and 1


@cache
def _memory_limit() -> float:
    """Systems that overcommit would grant more than this, and kill the process later."""
    limits = [math.inf]
    with suppress(AttributeError):  # Windows has no sysconf, and does not overcommit
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int((_CGROUPS / name).read_text()))
    return min(limits)


def allocate(shape: Shape, dtype: np.dtype, way_out: str = _WAY_OUT) -> np.ndarray:
    """Zeros whose pages cost nothing until they are written, or a ValueError with the size."""
    n_bytes = math.prod(shape) * dtype.itemsize
    if n_bytes <= _memory_limit():
        with suppress(MemoryError):
            return np.zeros(shape, dtype)
    raise ValueError(
        f"The result needs {n_bytes / 2**30:,.1f} GiB, more memory than is available. {way_out}"
    )


def check_fits(shape: Shape, dtype: np.dtype, way_out: str = _WAY_OUT) -> None:
    """Refuse work that needs such an array. Only asking for it finds a cap on address space."""
    allocate(shape, dtype, way_out)


def allocate_batches(
    shapes: list[Shape], dtype: np.dtype, way_out: str
) -> tuple[Any, list[np.ndarray]]:
    """Zeros for all samples (a list if their sizes differ), and each batch's view of them."""
    sizes = list(map(math.prod, shapes))
    memory = allocate((sum(sizes),), dtype, way_out)
    views = list(map(np.reshape, np.split(memory, np.cumsum(sizes)[:-1]), shapes, strict=True))
    if len({shape[1:] for shape in shapes}) > 1:
        return [sample for view in views for sample in view], views
    return memory.reshape(-1, *shapes[0][1:]), views
