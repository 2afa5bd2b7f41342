"""Slow, independent versions of the operators, built on scipy.ndimage."""

import numpy as np
from scipy import ndimage

MODES = {"zero": "constant", "circular": "wrap", "reflect": "reflect"}


def correlate(sample, atoms, boundary="zero", stride=1):
    """``Dᵀx`` for one ``(C, *spatial)`` sample and ``(K, C, *atom)`` atoms."""
    kept = tuple(slice(None, None, s) for s in np.broadcast_to(stride, sample.ndim - 1))
    mode = MODES[boundary]
    return np.array(
        [
            sum(ndimage.correlate(x, a, mode=mode) for x, a in zip(sample, atom, strict=True))[kept]
            for atom in atoms
        ]
    )


def convolve(maps, atoms, boundary="zero"):
    """``D z`` for one sample's ``(K, *spatial)`` maps."""
    mode = MODES[boundary]
    return np.array(
        [
            sum(ndimage.convolve(z, a, mode=mode) for z, a in zip(maps, channel, strict=True))
            for channel in atoms.swapaxes(0, 1)
        ]
    )


def dense_dictionary(atoms, shape, boundary="zero", stride=1):
    """The matrix D, with a row for each signal entry and a column for each code entry."""
    impulses = np.eye(atoms.shape[1] * np.prod(shape)).reshape(-1, atoms.shape[1], *shape)
    return np.array([correlate(x, atoms, boundary, stride).ravel() for x in impulses])


def random_atoms(rng, *shape):
    atoms = rng.standard_normal(shape)
    return (atoms.T / np.linalg.norm(atoms.reshape(len(atoms), -1), axis=1)).T


def psnr(clean, estimate):
    return 10 * np.log10(255**2 / np.mean((np.clip(estimate, 0, 255) - clean.astype(float)) ** 2))
