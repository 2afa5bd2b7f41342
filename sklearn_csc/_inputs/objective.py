"""From a coder's parameters and its data to the weights in its objective."""

import math
from typing import Any, NamedTuple

import numpy as np

from .._learning.atoms.training import TrainingSet
from .._models.noise.patches import MAD_TO_STD
from .._models.sparse.variants import blur_atoms
from .._ops.convolution import atom_norms, unit_norm

_EFFICIENT = 1.345  # noise levels: at this cut-off, Huber's loss loses 5% on Gaussian noise
_DEARER = 2.5  # so many times its price, where an atom's own shape is taken for outliers
_LEARNED_MASS = 0.7  # the ℓ1 norm of a usual learned atom, over that of a flat one


class Weights(NamedTuple):
    beta: float
    ridge: float
    delta: float | None


def _noise_level(batches: list[np.ndarray]) -> float:
    jumps = np.concatenate([np.abs(np.diff(batch)).ravel() for batch in batches])
    jumps = jumps[~np.isnan(jumps)]
    return float(np.median(jumps)) * MAD_TO_STD / math.sqrt(2) if len(jumps) else 0.0


def choose_weights(
    coder: Any, atoms: np.ndarray, psf: np.ndarray | None, training: TrainingSet
) -> Weights:
    """A relative ``beta`` keeps its meaning under a blur, which makes atoms fainter."""
    is_fixed = coder.dictionary is not None
    seen = blur_atoms(atoms if is_fixed else unit_norm(np.ones_like(atoms[:1])), psf)
    is_relative = coder.beta_scale == "relative"
    gain = float(atom_norms(seen).mean()) if is_relative and psf is not None else 1
    beta = float(coder.beta) * (gain * training.scale if is_relative else 1)
    delta = None if coder.loss == "squared" else coder.delta
    if isinstance(delta, str):
        mass = np.abs(seen).reshape(len(seen), -1).sum(axis=1).min()
        mass *= 1 if is_fixed else _LEARNED_MASS
        delta = max(
            _EFFICIENT * _noise_level(training.batches), _DEARER * beta * coder.l1_ratio / mass
        )
    return Weights(beta, float(coder.beta * (1 - coder.l1_ratio) * gain**2), delta and float(delta))
