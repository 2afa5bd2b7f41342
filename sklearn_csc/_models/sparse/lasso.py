"""Minimising ``½‖x − D z‖² + β‖z‖₁`` over ``z``, down to a duality gap.

A round scans the residual for atoms that break the optimality conditions, admits them, and runs
coordinate descent on the non-zeros. Regions that are good enough sleep. The working set counts in
units of β, so the penalty is 1 here.
"""

import math
from typing import NamedTuple

import numpy as np

from ..._kernels.descent import Effort
from ..._ops.sparse import Codes
from ..._ops.threads import Runner, run_serially
from ..._problem.operators import Dictionary
from ..._problem.penalties import L1
from .working_set import WorkingSet

MAX_ROUNDS = 2000  # a backstop: the gap or `_PATIENCE` should end a solve
# A dense problem starts at a larger penalty: coordinate descent sheds surplus atoms slowly.
_FIRST_PENALTY, _PENALTY_DECAY = 0.5, 0.55
_EARLY_SWEEPS, _SWEEPS, _LATE_SWEEPS = 6, 8, 40  # more, once a scan finds few new atoms
_SINGLE_ROUNDING = 1e-6  # what float32 can add to the gap, for each β of amplitude
_ADMISSION_MARGIN = 0.55  # of the usual violation: milder ones would only be dropped again
_MOMENTUM = 1.0  # a whole step again; it is switched off wherever the objective rises
AUTO_GAP = 0.3  # with no tol, the most by which a correlation may exceed β; it bounds the gap too
_AUTO_ERROR, _AUTO_EFFORT = 8e-4, 1e-2  # relative; and the gap that regions then work towards
_FASTEST, _SLOWEST = 0.15, 0.85  # the ratio of one round's fall to the last
_QUICK_ROUNDS = 6  # a solve that needs more has a slow tail, however steep its last fall
_PATIENCE = 25  # rounds without progress, once rounding is all that is left


class Solution(NamedTuple):
    """Codes, with each sample's objective and a bound on its distance from the optimum."""

    codes: Codes
    objectives: np.ndarray
    gaps: np.ndarray
    n_rounds: int

    @property
    def worst_gap(self) -> float:
        """Relative to its objective."""
        return float((self.gaps / np.where(self.objectives > 0, self.objectives, 1)).max())


def objectives_and_gaps(state: WorkingSet) -> tuple[np.ndarray, np.ndarray]:
    """Scan, and bound each sample's distance from its optimum."""
    squares = state.squared_residuals()
    state.scan(1.0)
    mass = state.by_sample(state.survey.mass).sum(axis=1)
    alignment = state.by_sample(state.survey.alignment).sum(axis=1)
    # The residual, shrunk until no atom correlates with it by more than β, is dual feasible.
    shrink = 1 / np.maximum(state.by_sample(state.survey.peak).max(axis=1), 1)
    gaps = mass - shrink * alignment + (1 - shrink) ** 2 * squares / 2
    return squares / 2 + mass, np.maximum(gaps, 0)


def improve(
    state: WorkingSet,
    limits: np.ndarray,
    penalties: np.ndarray,
    n_sweeps: np.ndarray | int,
    momentum: np.ndarray | float = _MOMENTUM,
) -> None:
    """One round of descent around the violations that exceed each sample's limit."""
    awake = state.grid.widen(state.by_sample(state.survey.violation) > limits[:, None])
    excess = np.maximum(state.by_sample(state.survey.peak).mean(axis=1) - penalties, 0)
    state.admit(awake, penalties + _ADMISSION_MARGIN * excess)
    shape = penalties.shape
    state.descend(awake, Effort(penalties, np.full(shape, n_sweeps), np.full(shape, momentum)))


def _still_to_gain(falls: np.ndarray, earlier: np.ndarray, n_rounds: int) -> np.ndarray:
    """The rest of a geometric series of falls, which slows as it goes. It is no bound."""
    ratios = np.divide(falls, earlier, out=np.ones(len(falls)), where=earlier > np.abs(falls))
    ratios = np.sqrt(np.maximum(ratios, 1 - _QUICK_ROUNDS / n_rounds).clip(_FASTEST, _SLOWEST))
    return np.where(falls < 0, np.inf, falls * ratios / (1 - ratios))


def converge(
    state: WorkingSet, tol: float | None, max_rounds: int
) -> tuple[np.ndarray, np.ndarray, int]:
    """Descend from zero until each sample's relative gap is at most ``tol``.

    The gap is about a hundred times the true error. So with no ``tol``, a sample also stops once
    no atom breaks its condition by much, and its objective has next to nothing left to gain.
    """
    objectives, gaps = objectives_and_gaps(state)
    first_penalties = _FIRST_PENALTY * state.by_sample(state.survey.peak).mean(axis=1)
    at_zero, lowest, least_gaps, idle = objectives, objectives, gaps, np.zeros(len(gaps), int)
    falls, is_done, n_rounds = np.zeros(len(gaps)), np.zeros(len(gaps), bool), 0
    while n_rounds < max_rounds:
        # Noise that no atom explains must not make the codes' own error look small.
        allowed = _AUTO_ERROR * np.minimum(objectives, at_zero - objectives)
        is_open = (gaps > (allowed if tol is None else tol * objectives)) & ~is_done
        if not (is_open := is_open & (idle < _PATIENCE)).any():
            break
        mass = state.by_sample(state.survey.mass).sum(axis=1)
        # With no violation above this, the gap is small enough.
        gap = _AUTO_EFFORT if tol is None else tol
        harmless = np.minimum(gap * objectives / (3 * mass + 1e-30), math.sqrt(gap) / 2)
        penalties = np.maximum(1, first_penalties * _PENALTY_DECAY**n_rounds)
        n_sweeps = min(max(_SWEEPS, n_rounds // 2 * 2), _LATE_SWEEPS)
        sweeps = np.where(penalties > 1, _EARLY_SWEEPS, n_sweeps)
        limits, momentum = np.where(is_open, harmless, np.inf), np.where(falls < 0, 0, _MOMENTUM)
        improve(state, limits, penalties, sweeps, momentum)
        before, (objectives, gaps) = objectives, objectives_and_gaps(state)
        earlier, falls, n_rounds = falls, before - objectives, n_rounds + 1
        if tol is None:
            is_near = state.by_sample(state.survey.peak).max(axis=1) <= 1 + AUTO_GAP
            has_settled = _still_to_gain(falls, earlier, n_rounds) <= allowed
            is_done |= is_near & (penalties == 1) & has_settled
        idle = np.where((objectives < lowest) | (gaps < least_gaps), 0, idle + 1)
        lowest, least_gaps = np.minimum(lowest, objectives), np.minimum(least_gaps, gaps)
    return objectives, gaps, n_rounds


def solve_lasso(
    dictionary: Dictionary,
    signals: np.ndarray,
    penalty: L1,
    tol: float | None,
    max_rounds: int = MAX_ROUNDS,
    run: Runner = run_serially,
    settled: tuple[Codes, np.ndarray] | None = None,
    ridges: np.ndarray | float = 0.0,
) -> Solution:
    """Code each sample for a β above 0. NaN leaves the data term.

    ``settled`` holds codes, and flags the positions at which they are to stay as they are.
    ``ridges`` add ``½·ridge·z²`` for each atom, which is a lasso with more rows.
    """
    # Where float32's rounding is far below tol, it is twice as fast and as good.
    peak = max(np.fmax.reduce(signals, None), -np.fmin.reduce(signals, None))
    suffices = _SINGLE_ROUNDING * max(peak / penalty.beta, 200) < (
        _AUTO_EFFORT if tol is None else tol
    )
    dtype = np.dtype(np.float32) if suffices else signals.dtype
    state = WorkingSet(
        dictionary, signals, penalty.beta, penalty.positive, None, run, dtype, ridges
    )
    if settled is not None:
        state.settle(*settled)
    objectives, gaps, n_rounds = converge(state, tol, max_rounds)
    return Solution(state.codes(), objectives * state.unit**2, gaps * state.unit**2, n_rounds)
