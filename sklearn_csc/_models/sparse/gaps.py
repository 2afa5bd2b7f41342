"""Filling gaps from a sparse approximation and from the values around them."""

from collections.abc import Callable

import numpy as np
from scipy import optimize

from ..._ops.blocks import bridge_gaps
from ..._ops.geometry import spatial_axes
from ..._problem.solvers import conjugate_gradients
from ..noise.defects import fill_gaps

_MOST_HIDDEN, _ENOUGH_HIDDEN = 0.15, 2000  # a share of the observed values, and a number
_MAX_COPIES = 16  # of the pattern of gaps
_PRIOR = 5  # hidden values that plain interpolation counts for
_PLATE_EFFORT = 20, 0.003  # the most steps, and the tolerance


def _interpolate(signals: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Of one sample: straight lines in one axis, and a thin plate in more."""
    if signals.ndim == 3:
        return bridge_gaps(signals, missing)

    def stiffness(values: np.ndarray) -> np.ndarray:
        return missing * _laplacian(_laplacian(values))

    filled = fill_gaps(signals, missing)
    unit = np.abs(forces := stiffness(filled)).max() or 1
    return filled - unit * conjugate_gradients(stiffness, np.asarray, forces / unit, *_PLATE_EFFORT)


def _laplacian(signals: np.ndarray) -> np.ndarray:
    bends = np.zeros_like(signals)
    for axis in spatial_axes(signals):
        slopes = np.diff(signals, axis=axis)
        bends[*[slice(None)] * axis, :-1] += slopes
        bends[*[slice(None)] * axis, 1:] -= slopes
    return bends


def _more_gaps(missing: np.ndarray) -> np.ndarray:
    """Observed places of one sample, in shifted copies of its own gaps."""
    rng, hidden = np.random.default_rng(0), np.zeros_like(missing)
    most = _MOST_HIDDEN * np.count_nonzero(~missing)
    for _ in range(_MAX_COPIES):
        hidden |= np.roll(missing, rng.integers(missing.shape[2:]), spatial_axes(missing))
        hidden &= ~missing
        if (count := np.count_nonzero(hidden)) >= min(most, _ENOUGH_HIDDEN):
            break
    if count > 2 * most:
        hidden &= rng.random(hidden.shape, np.float32) < most / count
    return hidden


def _parts(
    signals: np.ndarray, model: np.ndarray, missing: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Plain interpolation; then the model's detail, which it lacks, and less the noise it has."""
    plain, smoothed = (_interpolate(x, missing)[wanted].astype(float) for x in (signals, model))
    return plain, np.stack([model[wanted] - smoothed, smoothed - plain], axis=1)


def _weights(design: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Least squares, drawn to zero where there are few errors."""
    unit = np.abs(design).max(initial=0) or 1
    prior = np.diag(np.sqrt(np.square(design / unit).sum(axis=0) * _PRIOR / max(len(errors), 1)))
    system, target = np.vstack([design / unit, prior]), np.append(errors / unit, [0, 0])
    return optimize.lsq_linear(system, target, (0, 1), "bvls").x


def improve_gaps(
    batch: np.ndarray, model: np.ndarray, approximate: Callable[[np.ndarray], np.ndarray]
) -> None:
    """Where a batch is NaN, overwrite its model with the blend that best fills similar gaps.

    Codes shrink towards the baseline. Interpolation is exact on smooth signals, but blind to shape.
    """
    missing = np.isnan(batch)
    rows = np.flatnonzero(missing.any(axis=(1, *spatial_axes(batch))))
    if not len(rows):
        return
    hidden = np.concatenate([_more_gaps(missing[[row]]) for row in rows])
    trials = approximate(np.where(hidden, np.nan, batch[rows]))
    for row, trial, tested in zip(rows, trials[:, None], hidden[:, None], strict=True):
        signals, own, gaps = (array[row : row + 1] for array in (batch, model, missing))
        plain, extras = _parts(signals, trial, gaps | tested, tested)
        weights = _weights(extras, signals[tested] - plain)
        # Atoms that were learned from few values remember the hidden ones, and so flatter.
        weights *= 1 - gaps.mean()
        plain, extras = _parts(signals, own, gaps, gaps)
        # A channel with no values of its own has only the model.
        is_blank = np.broadcast_to(gaps.all(spatial_axes(gaps), keepdims=True), gaps.shape)
        own[gaps] = np.where(is_blank[gaps], own[gaps], plain + extras @ weights)
