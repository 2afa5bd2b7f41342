"""The dictionary half of alternating minimisation, from statistics of the sparse codes."""

from collections.abc import Callable

import numpy as np

from ..._models.sparse.statistics import Statistics
from ..._ops.convolution import analyse
from ..._ops.geometry import spatial_axes

_N_STEPS = 6  # they cost little beside a step on the codes, and more would outrun the codes


def curvature(statistics: Statistics, change: np.ndarray) -> np.ndarray:
    """``HΔ``."""
    return analyse(change.swapaxes(0, 1), statistics.lags).swapaxes(0, 1)


def improve_atoms(
    atoms: np.ndarray, statistics: Statistics, project: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Lower the bound by projected gradient steps of Barzilai and Borwein's length."""
    axes, usage = (1, *spatial_axes(atoms)), statistics.usage
    weights = np.expand_dims(np.maximum(usage, 1e-30 + 1e-6 * usage.max()), axes)
    gradient, length = statistics.gradient, 0.5
    for _ in range(_N_STEPS):
        change = project(atoms + length * gradient / weights) - atoms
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
