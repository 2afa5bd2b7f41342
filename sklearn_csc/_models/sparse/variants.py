"""A blur, the Huber loss and the elastic net, each as a lasso with other atoms."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage, signal

from ..._ops.baseline import split_raw
from ..._ops.geometry import Shape, spatial_axes
from ..._ops.threads import Runner, run_serially
from ..._problem.operators import Dictionary
from ..noise.defects import fill_gaps
from .statistics import Statistics

_WINDOWS, _WILD = (7, 3, 3), 6.0  # by rank; times the usual distance from the median there


def blur_atoms(atoms: np.ndarray, psf: np.ndarray | None) -> np.ndarray:
    """Wider atoms with the same origins. ``psf`` has odd sizes."""
    return atoms if psf is None else signal.convolve(atoms, psf[None, None]).astype(atoms.dtype)


def despike(signals: np.ndarray) -> np.ndarray:
    """Hampel's filter: the local median in place of each value that is far from it."""
    window = {"size": _WINDOWS[signals.ndim - 3], "axes": spatial_axes(signals), "mode": "mirror"}
    medians = ndimage.median_filter(filled := fill_gaps(signals, np.isnan(signals)), **window)
    distances = np.abs(filled - medians)
    is_wild = np.abs(signals - medians) > _WILD * ndimage.median_filter(distances, **window)
    return np.where(is_wild, medians, signals)


def split_despiked(
    signals: np.ndarray,
    atom_shape: Shape,
    boundary: str,
    baseline: str | None,
    run: Runner = run_serially,
) -> tuple[np.ndarray, np.ndarray | int]:
    """`split_raw` with a baseline that outliers do not move, however many they are."""
    if baseline is None:
        return signals, 0
    slow = split_raw(despike(signals), atom_shape, boundary, baseline, run)[1]
    return signals - slow, slow


class Variant(NamedTuple):
    """Of ``loss(x − psf ∗ D z) + β‖z‖₁ + (ridge/2)‖z‖²``. The defaults give the lasso."""

    psf: np.ndarray | None = None
    ridge: float = 0.0
    cutoff: float = math.inf  # the error at which Huber's loss turns linear, over β

    @property
    def is_robust(self) -> bool:
        return math.isfinite(self.cutoff)

    def seen(self, dictionary: Dictionary) -> Dictionary:
        return dictionary._replace(atoms=blur_atoms(dictionary.atoms, self.psf))

    def as_lasso(self, dictionary: Dictionary, positive: bool) -> tuple[Dictionary, np.ndarray]:
        """The atoms to solve with, and the ridge on each.

        Huber's loss of ``r`` is the least ``½(r − o)² + δ|o|``. So it adds an impulse for each
        channel, after the real atoms, at a height that makes β the price of δ.
        """
        atoms = blur_atoms(dictionary.atoms, self.psf)
        n_atoms, n_channels, *shape = atoms.shape
        if self.is_robust:
            impulses = np.zeros((n_channels, n_channels, *shape), atoms.dtype)
            impulses[:, :, *(size // 2 for size in shape)] = np.eye(n_channels) / self.cutoff
            atoms = np.concatenate([atoms, impulses, *[-impulses] * positive])
        return dictionary._replace(atoms=atoms), self.ridge * (np.arange(len(atoms)) < n_atoms)

    def own_statistics(self, statistics: Statistics, n_atoms: int) -> Statistics:
        """From those of the lasso's atoms, those of the real, sharp ones."""
        gradient, lags = statistics.gradient[:n_atoms], statistics.lags[:n_atoms, :n_atoms]
        if self.psf is not None:
            psf, is_used = self.psf[None, None].astype(lags.dtype), statistics.usage[:n_atoms] > 0
            gradient = signal.correlate(gradient, psf, "valid")
            lags = signal.correlate(lags, signal.correlate(psf, psf), "valid")
            lags[~is_used] = 0  # whatever a transform's rounding left
        return Statistics(gradient, np.ascontiguousarray(lags))
