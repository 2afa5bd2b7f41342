"""The one door to SPAMS, an optional GPL library that is called and never copied."""

from types import ModuleType

import numpy as np
from threadpoolctl import threadpool_limits


def import_spams(needed_for: str) -> ModuleType:
    try:
        import spams
    except ImportError as error:
        raise ImportError(
            f'{needed_for} needs SPAMS. Install the "spams" extra of sklearn_csc: in its folder, '
            'run pip install ".[spams]".'
        ) from error
    return spams


def learn_patch_dictionary(
    patches: np.ndarray,
    start: np.ndarray,
    penalty: float,
    n_batches: int,
    needed_for: str,
    positive: bool = False,
) -> np.ndarray:
    """Rows of atoms for finite rows of patches. One thread and a given start make it repeatable."""
    spams = import_spams(needed_for)
    with threadpool_limits(1):  # also undoes the change that SPAMS makes to OpenMP's thread count
        atoms = spams.trainDL(
            np.asfortranarray(patches.T, np.float64),
            D=np.asfortranarray(start.T, np.float64),
            lambda1=penalty,
            iter=n_batches,
            batchsize=min(256, len(patches)),
            posAlpha=positive,
            numThreads=1,
            verbose=False,
        )
    return atoms.T
