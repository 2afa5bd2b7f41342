"""The orthonormal cosine basis of a patch."""

from functools import reduce

import numpy as np
from scipy import fft

from .geometry import Shape


def frequencies(shape: Shape) -> np.ndarray:
    """The length of each basis patch's frequency vector, in units of the Nyquist frequency."""
    return np.sqrt(reduce(np.add.outer, [(np.arange(n) / n) ** 2 for n in shape]))


def to_cosines(patches: np.ndarray, rank: int) -> np.ndarray:
    """Coefficients over the last ``rank`` axes."""
    return fft.dctn(patches, axes=range(-rank, 0), norm="ortho")


def from_cosines(coefficients: np.ndarray, rank: int) -> np.ndarray:
    """The inverse of `to_cosines`."""
    return fft.idctn(coefficients, axes=range(-rank, 0), norm="ortho")


def cosine_atoms(
    n_atoms: int, shape: Shape, zero_mean: bool, rng: np.random.Generator
) -> np.ndarray:
    """The smoothest atoms of the basis for ``(C, *atom)``, then random mixtures of them."""
    spatial = np.broadcast_to(frequencies(shape[1:]), shape)
    # Differences between channels carry less signal than their mean.
    roughness = (spatial.T * np.where(np.arange(shape[0]) > 0, 1.5, 1)).T
    order = np.argsort(roughness, axis=None, kind="stable")
    if zero_mean and spatial.any():
        order = order[spatial.flat[order] > 0]
    coefficients = np.zeros((n_atoms, spatial.size))
    n_pure = min(n_atoms, len(order))
    coefficients[np.arange(n_pure), order[:n_pure]] = 1
    mixtures = rng.standard_normal((n_atoms - n_pure, len(order))) / (0.1 + roughness.flat[order])
    coefficients[n_pure:, order] = mixtures / np.linalg.norm(mixtures, axis=1, keepdims=True)
    return from_cosines(coefficients.reshape(n_atoms, *shape), len(shape))
