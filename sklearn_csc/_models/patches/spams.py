"""The one door to SPAMS, an optional GPL library that is called and never copied."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController

_BATCH_SIZE = 256
# Ctrl-C is heard only between calls, but very short ones learn a little worse.
_CALL_BATCHES, _CALL_WEIGHTS = (4, 32), 1 << 20


def import_spams(needed_for: str) -> ModuleType:
    try:
        import spams
    except ImportError as error:
        raise ImportError(
            f'{needed_for} needs SPAMS. Install the "spams" extra of sklearn_csc: in its folder, '
            'run pip install ".[spams]".'
        ) from error
    return spams


@cache
def _openmp() -> ThreadpoolController:
    """Finding the libraries takes longer than most calls to SPAMS."""
    return ThreadpoolController().select(user_api="openmp")


@contextmanager
def _serial_spams(needed_for: str) -> Iterator[ModuleType]:
    """Undo the change that SPAMS makes to OpenMP's thread count, which is each thread's own."""
    spams = import_spams(needed_for)
    with _openmp().limit(limits=1):
        yield spams


def learn_patch_dictionary(
    patches: np.ndarray,
    start: np.ndarray,
    penalty: float,
    n_batches: int,
    needed_for: str,
    positive: bool = False,
) -> np.ndarray:
    """Rows of atoms for finite, shuffled rows of patches. One thread makes it repeatable."""
    atoms, model = np.asfortranarray(start.T, patches.dtype), None
    size = min(_BATCH_SIZE, len(patches))
    step = int(np.clip(_CALL_WEIGHTS // atoms.size, *_CALL_BATCHES))
    with _serial_spams(needed_for) as spams:
        for first in range(0, n_batches, step):
            count = min(step, n_batches - first)
            chosen = np.arange(first * size, (first + count) * size) % len(patches)
            atoms, model = spams.trainDL(
                np.asfortranarray(patches[chosen].T),
                return_model=True,
                model=model,
                D=atoms,
                lambda1=penalty,
                iter=count,
                batchsize=size,
                posAlpha=positive,
                numThreads=1,
                verbose=False,
            )
    return atoms.T


def code_patches(
    patches: np.ndarray, atoms: np.ndarray, squared_error: float, max_atoms: int, needed_for: str
) -> sparse.csr_matrix:
    """Orthogonal matching pursuit of finite rows, each until its residual is this small."""
    with _serial_spams(needed_for) as spams:
        codes = spams.omp(
            np.asfortranarray(patches.T),
            np.asfortranarray(atoms.T, patches.dtype),
            L=min(max_atoms, *atoms.shape),
            eps=squared_error,
            numThreads=1,
        )
    return codes.T
