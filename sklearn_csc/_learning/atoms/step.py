"""The dictionary half of alternating minimisation, from statistics of the sparse codes."""

import numpy as np

from ..._models.sparse.statistics import Statistics
from ..._ops.convolution import analyse, unit_norm
from ..._ops.geometry import spatial_axes

_N_STEPS = 6  # they cost little beside a step on the codes, and more would outrun the codes


def project(atoms: np.ndarray, rank1: bool) -> np.ndarray:
    """The nearest unit-norm atoms; with ``rank1``, each a channel pattern times a waveform."""
    if rank1:
        left, _, right = np.linalg.svd(atoms.reshape(*atoms.shape[:2], -1), full_matrices=False)
        return (left[:, :, :1] * right[:, :1]).reshape(atoms.shape)
    return unit_norm(atoms)


def curvature(statistics: Statistics, change: np.ndarray) -> np.ndarray:
    """``HΔ``."""
    return analyse(change.swapaxes(0, 1), statistics.lags).swapaxes(0, 1)


def improve_atoms(atoms: np.ndarray, statistics: Statistics, rank1: bool) -> np.ndarray:
    """Lower the bound by projected gradient steps of Barzilai and Borwein's length."""
    axes, usage = (1, *spatial_axes(atoms)), statistics.usage
    weights = np.expand_dims(np.maximum(usage, 1e-30 + 1e-6 * usage.max()), axes)
    gradient, length = statistics.gradient, 0.5
    for _ in range(_N_STEPS):
        change = project(atoms + length * gradient / weights, rank1) - atoms
        bend = curvature(statistics, change)
        quadratic = float((change * bend).sum())
        if quadratic <= 0:
            break
        if quadratic / 2 < (change * gradient).sum():
            atoms, gradient = atoms + change, gradient - bend
            length = min(float((weights * change * change).sum()) / quadratic, 1e3)
        else:
            length = min(length / 3, float((weights * change * change).sum()) / quadratic)
    return atoms
