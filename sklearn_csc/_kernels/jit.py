"""The one way in which kernels are compiled."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.codegen import get_host_cpu_features

# Those that numba compiles for, which its settings can make fewer than the host's.
_FEATURES = numba.config.CPU_FEATURES
VECTOR_BYTES = (
    64 if "+avx512f" in (get_host_cpu_features() if _FEATURES is None else _FEATURES) else 32
)

# numba's cache notices a change in a kernel's own file only. Kernels in any file call these,
# so their checksum goes into the name under which each kernel is cached.
_SHARED = ("jit.py", "simd.py", "tiles.py", "convolution.py", "survey.py")
_CHECKSUM = zlib.crc32(b"".join(Path(__file__).with_name(name).read_bytes() for name in _SHARED))


def _refuse(*arguments: Any) -> None:
    raise RuntimeError(
        "sklearn_csc cannot compute without numba's compiler: unset NUMBA_DISABLE_JIT."
    )


def kernel(function: Callable[..., Any], **options: bool) -> Any:
    """Compile ``function`` on first use, free of the GIL and cached on disk."""
    if numba.config.DISABLE_JIT:  # vectors have no meaning in plain Python
        return _refuse
    function.__qualname__ += f"_{_CHECKSUM:x}_{VECTOR_BYTES}_{numba.config.BOUNDSCHECK or 0}"
    options |= {"nogil": True, "no_cfunc_wrapper": True}
    compiled = numba.njit(error_model="numpy", **options)(function)
    with suppress(RuntimeError):  # no directory is writable: compile in every process
        compiled.enable_caching()
    return compiled


def inner_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that only kernels call, and that allocates nothing.

    It counts no references to its arrays, which would cost more than one coordinate update. So
    it may return an array to other inner kernels only.
    """
    return kernel(function, _nrt=False, forceinline=True, no_cpython_wrapper=True)
