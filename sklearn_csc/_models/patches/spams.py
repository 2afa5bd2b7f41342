"""The one door to SPAMS, an optional GPL library that is called and never copied."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import ModuleType

import numpy as np
from scipy import sparse
from threadpoolctl import ThreadpoolController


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
    """Rows of atoms for finite rows of patches. One thread and a given start make it repeatable."""
    with _serial_spams(needed_for) as spams:
        atoms = spams.trainDL(
            np.asfortranarray(patches.T),
            D=np.asfortranarray(start.T, patches.dtype),
            lambda1=penalty,
            iter=n_batches,
            batchsize=min(256, len(patches)),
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
