"""Orthogonal matching pursuit for P₀,∞ and P₀,∞^ε, with many far-apart choices in each round."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from .._kernels.lasso import Plan
from .._ops.geometry import Shape
from .._ops.sparse import Codes
from .._ops.threads import Runner, run_serially
from .working_set import Dictionary, WorkingSet

_WEAKNESS = 0.6  # an atom is chosen only if it is this strong beside the strongest
_SWEEPS, _MAX_REFITS = 12, 200


class Limits(NamedTuple):
    """Where the pursuit stops."""

    stripe_nonzeros: int | None = None
    error: float | None = None  # ℓ2, for each sample


def stripe_counts(counts: np.ndarray, stripe: Shape) -> np.ndarray:
    """From non-zeros at each of ``(n, *positions)``, those in each stripe. Stripes wrap round."""
    for axis, width in enumerate(stripe, start=1):
        size = min(width, counts.shape[axis])
        means = ndimage.uniform_filter1d(counts.astype(float), size, axis, mode="wrap")
        counts = np.rint(means * size).astype(np.int32)
    return counts


def _refit(state: WorkingSet, floors: np.ndarray, awake: np.ndarray) -> np.ndarray:
    """Least squares on the support, until the residual is orthogonal to it; return ``‖r‖²``."""
    n = len(floors)
    plan = Plan(np.zeros(n), np.full(n, _SWEEPS), np.full(n, 0.9))
    for _ in range(_MAX_REFITS):
        state.descend(awake, plan)
        squares = state.squared_residuals()
        state.scan(0.0)
        unsettled = state.by_sample(state.survey.unsettled) > floors[:, None]
        if not unsettled.any():
            break
        awake = state.grid.widen(unsettled)
    return squares


def _choose(
    strength: np.ndarray, stripe: Shape, surplus: np.ndarray, floors: np.ndarray
) -> np.ndarray:
    """Flag strong positions that share no stripe, and no more than each sample's error needs."""
    flat = strength.reshape(len(strength), -1)
    bars = np.maximum(_WEAKNESS * flat.max(axis=1), floors)
    strong = np.flatnonzero(flat > bars[:, None])
    strong = strong[np.lexsort((flat.flat[strong], strong // flat.shape[1]))]
    ranks = np.zeros(strength.shape, np.int32)  # unlike strengths, they have no ties
    ranks.flat[strong] = np.arange(1, len(strong) + 1)
    sizes = (
        1,
        *(min(2 * width - 1, n) for width, n in zip(stripe, strength.shape[1:], strict=True)),
    )
    best = strong[
        ndimage.maximum_filter(ranks, sizes, mode="wrap").flat[strong] == ranks.flat[strong]
    ][::-1]
    samples, gains = best // flat.shape[1], np.square(flat.flat[best], dtype=float)
    earlier = np.cumsum(gains) - gains
    earlier -= earlier[np.searchsorted(-samples, -samples)]
    chosen = np.zeros(strength.shape, bool)
    chosen.flat[best[earlier < surplus[samples]]] = True
    return chosen


def solve_greedily(
    dictionary: Dictionary,
    signals: np.ndarray,
    limits: Limits,
    stripe: Shape | None = None,
    run: Runner = run_serially,
) -> Codes:
    """Code each sample with unit-norm atoms. NaN leaves the data term.

    ``stripe`` is a stripe's size in code positions, by default the span of overlapping atoms.
    """
    peaks = np.nan_to_num(np.fmax.reduce(np.abs(signals).reshape(len(signals), -1), axis=1))
    units = np.where(peaks > 0, peaks, 1)
    state = WorkingSet(dictionary, (signals.T / units).T, run=run)
    grid, stripe = state.grid, stripe or state.grid.lag_shape
    allowed = np.square((limits.error or 0) / units, dtype=float)
    squares = state.squared_residuals()
    state.scan(0.0)
    floors = np.finfo(grid.dtype).eps ** 0.75 * state.by_sample(state.survey.peak).max(axis=1)
    by_position = state.survey.strength.reshape(len(signals), *grid.code_shape[:-1], -1)
    strength = by_position[..., : grid.code_shape[-1]]
    for _ in range(signals[0].size):
        free = strength.copy()
        if limits.stripe_nonzeros is not None:
            codes, counts = state.codes(), np.zeros(strength.shape, np.int32)
            np.add.at(counts, (codes.samples, *codes.positions.T), 1)
            full = stripe_counts(counts, stripe) >= limits.stripe_nonzeros
            free[stripe_counts(full, stripe) > 0] = 0
        chosen = _choose(free, stripe, squares - allowed, 20 * floors)
        if not chosen.any():
            break
        # Hide all but the chosen from the working set, which admits whatever it sees.
        kept = strength.copy()
        strength *= chosen
        awake = state.by_sample(state.survey.strength.reshape(-1, grid.lanes).any(axis=1))
        state.admit(awake, np.zeros(len(signals)))
        strength[...] = kept
        squares = _refit(state, floors, grid.widen(awake))
        state.drop(
            np.abs(state.entries.values) < 5 * floors[state.entries.starts // grid.sample_size]
        )
    codes = state.codes()
    return codes._replace(values=codes.values * units[codes.samples])
