"""`save` and `load`."""

import os
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.decomposition import DictionaryLearning, MiniBatchDictionaryLearning, SparseCoder

from .._storage.archive import MAX_BYTES, read_archive, write_archive
from .base import SignalEstimator
from .classifier import LayeredThresholdingClassifier
from .coder import ConvSparseCoder
from .denoiser import GradientFlowDenoiser
from .layered import LayeredThresholdingTransformer
from .patch_denoiser import PatchDenoiser

# All that a file can make `load` build.
_CLASSES = {
    kind.__name__: kind
    for kind in (
        ConvSparseCoder,
        GradientFlowDenoiser,
        LayeredThresholdingClassifier,
        LayeredThresholdingTransformer,
        PatchDenoiser,
        DictionaryLearning,
        MiniBatchDictionaryLearning,
        SparseCoder,
    )
}


def save(estimator: BaseEstimator, path: str | os.PathLike) -> None:
    """Store an estimator of this package in a versioned ``.npz`` file with no pickle inside.

    Parameters
    ----------
    estimator : estimator
        Fitted or not. Attributes that you added yourself are not stored. For a Pipeline, use
        pickle or save its steps.
    path : path
        Written exactly as named. If the call fails, an existing file is left as it was; if it
        succeeds, the file keeps its permissions.
    """
    if not isinstance(estimator, BaseEstimator):
        raise ValueError(f"save takes an estimator, then a path; got {type(estimator).__name__}.")
    if isinstance(estimator, SignalEstimator):
        estimator._refuse_changes()
    write_archive(estimator, path, _CLASSES)


def load(path: str | os.PathLike, max_bytes: int = MAX_BYTES) -> Any:
    """Open a file that `save` wrote, in this release or an earlier one.

    It runs no code from the file.

    Parameters
    ----------
    path : path
        The file.
    max_bytes : int, default=2**30
        Refuse a file that declares more data than this, before reading any of it.

    Returns
    -------
    estimator : estimator
        As it was saved.
    """
    return read_archive(path, _CLASSES, max_bytes)
