"""Minimising ``½‖x − D z‖² + β‖z‖₁`` over ``z``, down to a duality gap.

A round scans the residual for atoms that break the optimality conditions, admits them, and runs
coordinate descent on the non-zeros. Regions that are good enough sleep. The working set counts in
units of β, so the penalty is 1 here.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._kernels.descent import Plan
from .._ops.geometry import split_tiles
from .._ops.sparse import Codes
from .._ops.threads import Runner, run_serially
from .working_set import Dictionary, WorkingSet

MAX_ROUNDS = 2000
# A dense problem starts at a larger penalty: coordinate descent sheds surplus atoms slowly.
_FIRST_PENALTY, _PENALTY_DECAY = 0.5, 0.55
_EARLY_SWEEPS, _SWEEPS, _LATE_SWEEPS = 6, 8, 40
_SINGLE_ROUNDING = 1e-6  # what float32 can add to the gap, for each β of amplitude
_TILE_VALUES = 1 << 22
_HALO = 10  # atoms: enough for the baseline, and for the codes to forget the cut
_WHOLE_VECTORS = 16  # positions, on any CPU
_CHOOSINESS = 0.55
_MOMENTUM = 1.0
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
    peak, _, _, mass, alignment = map(state.by_sample, state.survey[:5])
    mass, alignment = mass.sum(axis=1), alignment.sum(axis=1)
    # The residual, shrunk until no atom correlates with it by more than β, is dual feasible.
    shrink = 1 / np.maximum(peak.max(axis=1), 1)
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
    # Where nearly every position violates, the milder ones would only be dropped again.
    excess = np.maximum(state.by_sample(state.survey.peak).mean(axis=1) - penalties, 0)
    state.admit(awake, penalties + _CHOOSINESS * excess)
    shape = penalties.shape
    state.descend(awake, Plan(penalties, np.full(shape, n_sweeps), np.full(shape, momentum)))


def converge(state: WorkingSet, tol: float, max_rounds: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Descend from zero until each sample's relative gap is at most ``tol``."""
    objectives, gaps = objectives_and_gaps(state)
    first_penalties = _FIRST_PENALTY * state.by_sample(state.survey.peak).mean(axis=1)
    lowest, least_gaps, idle = objectives, gaps, np.zeros(len(gaps), int)
    rose, n_rounds = np.zeros(len(gaps), bool), 0
    while (
        n_rounds < max_rounds and (is_open := (gaps > tol * objectives) & (idle < _PATIENCE)).any()
    ):
        mass = state.by_sample(state.survey.mass).sum(axis=1)
        # With no violation above this, the gap is below tol.
        harmless = np.minimum(tol * objectives / (3 * mass + 1e-30), math.sqrt(tol) / 2)
        penalties = np.maximum(1, first_penalties * _PENALTY_DECAY**n_rounds)
        n_sweeps = min(max(_SWEEPS, n_rounds // 2 * 2), _LATE_SWEEPS)
        improve(
            state,
            np.where(is_open, harmless, np.inf),
            penalties,
            np.where(penalties > 1, _EARLY_SWEEPS, n_sweeps),
            np.where(rose, 0, _MOMENTUM),
        )
        before, (objectives, gaps) = objectives, objectives_and_gaps(state)
        rose = objectives > before
        idle = np.where((objectives < lowest) | (gaps < least_gaps), 0, idle + 1)
        lowest, least_gaps = np.minimum(lowest, objectives), np.minimum(least_gaps, gaps)
        n_rounds += 1
    return objectives, gaps, n_rounds


def solve_lasso(
    dictionary: Dictionary,
    signals: np.ndarray,
    beta: float,
    tol: float,
    max_rounds: int = MAX_ROUNDS,
    run: Runner = run_serially,
    settled: tuple[int, Codes] | None = None,
) -> Solution:
    """Code each sample for ``beta > 0``. NaN leaves the data term.

    ``settled`` holds a number of leading rows and their codes, which are to stay as they are.
    """
    # Where float32's rounding is far below tol, it is twice as fast and as good.
    peak = max(np.fmax.reduce(signals, None), -np.fmin.reduce(signals, None))
    suffices = _SINGLE_ROUNDING * max(peak / beta, 200) < tol
    dtype = np.dtype(np.float32) if suffices else signals.dtype
    state = WorkingSet(dictionary, signals, beta, run=run, dtype=dtype)
    if settled is not None:
        state.settle(*settled)
    objectives, gaps, n_rounds = converge(state, tol, max_rounds)
    return Solution(state.codes(), objectives * state.unit**2, gaps * state.unit**2, n_rounds)


def solve_by_tiles(
    dictionary: Dictionary,
    signals: np.ndarray,
    prepare: Callable[[np.ndarray], np.ndarray],
    beta: float,
    tol: float,
    max_rounds: int,
    run: Runner,
) -> tuple[Codes, float]:
    """`solve_lasso` of ``prepare(signals)`` in bounded memory, with the worst relative gap.

    A huge sample is solved a tile at a time. Each tile looks ahead by a halo, and takes the codes
    behind it as given, so no seam is left. A circular sample has no first tile, and stays whole.
    """
    shape, halo = signals.shape[2:], _HALO * dictionary.atoms.shape[2]
    limit = signals.size if dictionary.boundary == "circular" else _TILE_VALUES // signals.shape[1]
    parts: list[Codes] = []
    gap = 0.0
    for tile in split_tiles(shape, limit, halo, multiple=_WHOLE_VECTORS):
        settled = None
        if parts:
            behind = parts[-1].select(parts[-1].positions[:, 0] >= tile.outer.start)
            settled = tile.kept.start, behind.moved(-tile.outer.start)
        part = prepare(tile.take(signals))
        solution = solve_lasso(dictionary, part, beta, tol, max_rounds, run, settled)
        parts.append(solution.codes.within(tile))
        gap = max(gap, solution.worst_gap)
    return Codes.join(parts, shape), gap
