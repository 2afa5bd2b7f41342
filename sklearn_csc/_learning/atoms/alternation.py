"""Learning atoms by alternating minimisation of ``½‖x − D z‖² + β‖z‖₁``.

Each round takes one short, warm-started step on the codes and one on the atoms. A worker is sent
a batch with its sparse codes, and returns new sparse codes and `Statistics`; it keeps no state.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._models.events.finder import code_events
from ..._models.noise.background import Whitener
from ..._models.sparse.greedy import Limits, solve_greedily
from ..._models.sparse.lasso import converge, improve
from ..._models.sparse.statistics import Statistics, collect_statistics
from ..._models.sparse.variants import Variant, despike
from ..._models.sparse.working_set import WorkingSet, synthesise_sparse
from ..._ops.convolution import unit_norm
from ..._ops.sparse import Codes
from ..._ops.threads import Mapper, Runner
from ..._ops.tiles import whole_box
from ..._problem.operators import Dictionary
from ..._problem.penalties import L1
from .moves import (
    candidate_patches,
    centring_shifts,
    duplicates,
    extend_atoms,
    pick_atoms,
    shift_atoms,
)
from .step import curvature, improve_atoms

_COLD_ROUNDS, _COLD_TOL, _SWEEPS = 3, 1e-2, 4  # rough codes will do, since the atoms move next
_MOMENTUM = 0.7  # alternation zigzags along a valley, and this follows it
_MAX_FAILED_JUMPS = 2  # one that recentres, and one that only replaces
_JUMP_EVERY = 6  # rounds; a jump has as long to pay off
_LAGS_TO_A_POSITION, _LEAST_GROUPS = 3, 4  # for the batches that a worker takes together
_SLOW, _STALL = 1e-3, 2e-4  # relative gains over that many rounds


class AtomProblem(NamedTuple):
    """What to learn. Signals come divided by β, or by their scale if ``limits`` asks for OMP."""

    dictionary: Dictionary
    positive: bool = False
    rank1: bool = False
    limits: Limits | None = None
    whitener: Whitener | None = None  # the atoms are then whitened ones
    by_events: bool = False  # one non-zero for each occurrence, so that atoms become mean waveforms
    variant: Variant = Variant()

    @property
    def by_lasso(self) -> bool:
        return self.limits is None and not self.by_events

    def project(self, atoms: np.ndarray) -> np.ndarray:
        """The nearest unit-norm atoms; with ``rank1``, each a channel pattern times a waveform."""
        if self.whitener is not None:
            atoms = self.whitener.forward(self.whitener.unwhiten(atoms)).astype(atoms.dtype)
        if self.rank1:
            left, _, right = np.linalg.svd(atoms.reshape(*atoms.shape[:2], -1), full_matrices=False)
            return (left[:, :, :1] * right[:, :1]).reshape(atoms.shape)
        return unit_norm(atoms)

    def whitened(self, whitener: Whitener, by_events: bool) -> AtomProblem:
        """The same problem for whitened recordings."""
        atoms = self.dictionary.atoms
        whitened = unit_norm(whitener.forward(atoms.astype(float))).astype(atoms.dtype)
        return self.with_atoms(whitened)._replace(whitener=whitener, by_events=by_events)

    def in_data_units(self, atoms: np.ndarray) -> np.ndarray:
        if self.whitener is None:
            return atoms
        return unit_norm(self.whitener.unwhiten(atoms)).astype(atoms.dtype)

    def patches(self, batches: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
        """Those from which new atoms are picked."""
        n_atoms, _, *shape = self.dictionary.atoms.shape
        batches = list(map(despike, batches)) if self.variant.is_robust else batches
        return candidate_patches(batches, tuple(shape), n_atoms, rng)

    def with_atoms(self, atoms: np.ndarray) -> AtomProblem:
        return self._replace(dictionary=self.dictionary._replace(atoms=atoms))


class Iterate(NamedTuple):
    """Atoms, with each batch's codes for them."""

    atoms: np.ndarray
    codes: list[Codes]
    objective: float
    statistics: Statistics


Job = tuple[np.ndarray, Codes | None]  # a batch, and the codes to start from
Coded = tuple[list[Codes], float, Statistics]  # of some batches, with their objective


def _code_batch(problem: AtomProblem, job: Job, run: Runner) -> Coded:
    signals, codes = job
    dictionary, ridges = problem.variant.as_lasso(problem.dictionary, problem.positive)
    if problem.limits is not None:
        codes = solve_greedily(dictionary, signals, problem.limits, run=run)
    elif problem.by_events:
        codes = code_events(dictionary, signals, problem.positive, run)
    state = WorkingSet(dictionary, signals, 1.0, problem.positive, codes, run, ridges=ridges)
    if codes is None:
        converge(state, _COLD_TOL, _COLD_ROUNDS)
    elif problem.by_lasso:
        state.scan(1.0)
        improve(state, np.zeros(len(signals)), np.ones(len(signals)), _SWEEPS)
    state.stale[:] = True
    codes, objective = state.codes(), state.squared_residuals().sum() / 2
    if problem.limits is None:
        objective += L1(1.0).value(codes.values)
    elif problem.limits.error is not None:  # the error is fixed, so fewer atoms is better
        objective = len(codes.values)
    return [codes], float(objective), collect_statistics(state)


def _add_up(parts: Iterable[Coded]) -> Coded:
    found, objective, totals = [], 0.0, [0, 0]
    for codes, own_objective, statistics in parts:
        found += codes
        objective += own_objective
        totals = [total + part for total, part in zip(totals, statistics, strict=True)]
    return found, objective, Statistics._make(totals)


def _code_group(problem: AtomProblem, jobs: list[Job], run: Runner) -> Coded:
    return _add_up(_code_batch(problem, job, run) for job in jobs)


def code_batches(
    problem: AtomProblem, batches: list[np.ndarray], starts: Sequence[Codes], mapper: Mapper
) -> Iterate:
    """One step on the codes of all batches, from zero if there are no ``starts``."""
    jobs = list(itertools.zip_longest(batches, starts))
    # Sending a table of lags must not cost more than the coding that it comes from.
    n_lags = len(problem.dictionary.atoms) ** 2 * math.prod(
        2 * n for n in problem.dictionary.atom_shape
    )
    n_groups = max(
        _LAGS_TO_A_POSITION * sum(x[:, 0].size for x in batches) // n_lags, _LEAST_GROUPS
    )
    size = -(-len(jobs) // n_groups)
    groups = [jobs[first : first + size] for first in range(0, len(jobs), size)]
    found, objective, totals = _add_up(mapper(partial(_code_group, problem), groups))
    atoms = problem.dictionary.atoms
    own = problem.variant.own_statistics(totals, len(atoms))
    return Iterate(atoms, found, objective, own)


def _centring_shifts(problem: AtomProblem, best: Iterate, batches: list[np.ndarray]) -> np.ndarray:
    """In code positions, judged on the largest batch."""
    batch, codes = max(zip(batches, best.codes, strict=True), key=lambda pair: pair[0].size)
    dictionary, _ = problem.variant.as_lasso(
        problem.with_atoms(best.atoms).dictionary, problem.positive
    )
    residuals = batch - synthesise_sparse(dictionary, codes, batch.shape[2:])
    atoms, codes = best.atoms, codes.of_first_atoms(len(best.atoms))
    if problem.whitener is not None:  # the last values of its atoms only echo the waveform
        order, box = problem.whitener.order, whole_box(batch.shape[2:])
        atoms = atoms[..., : atoms.shape[2] - order]
        codes = codes.shifted(np.array([-order // 2])).inside(box)
    extended = extend_atoms(atoms, residuals, codes, dictionary.stride)
    return np.trunc(centring_shifts(extended, atoms.shape[2:]) / dictionary.stride).astype(int)


def _jump(
    problem: AtomProblem,
    start: Iterate,
    pool: np.ndarray,
    replaced: np.ndarray,
    shifts: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, list[Codes]]:
    """Replace some atoms and shift others by whole code positions, with their codes to match."""
    atoms = shift_atoms(start.atoms, shifts * problem.dictionary.stride)
    if replaced.any():
        atoms[replaced] = pick_atoms(pool, atoms[~replaced], replaced.sum(), problem.positive, rng)
    n_impulses = start.codes[0].shape[1] - len(atoms)  # of a robust loss, which stay
    replaced, shifts = np.pad(replaced, (0, n_impulses)), np.pad(shifts, [(0, n_impulses), (0, 0)])
    kept = (codes.select(~replaced[codes.atoms]) for codes in start.codes)
    moved = [z.shifted(-shifts[z.atoms]).inside(whole_box(z.shape[2:])) for z in kept]
    return problem.project(atoms), moved


def learn_atoms(
    problem: AtomProblem,
    batches: list[np.ndarray],
    pool: np.ndarray,
    max_rounds: int,
    rng: np.random.Generator,
    mapper: Mapper,
) -> Iterator[Iterate]:
    """Yield the best iterate so far after each round, so the objective never rises.

    Momentum and jumps may go uphill; what does not pay off is taken back.
    """
    project = problem.project
    previous = project(problem.dictionary.atoms)
    best = current = code_batches(problem.with_atoms(previous), batches, [], mapper)
    checked, n_failed_jumps = np.inf, 0
    deadline: int | None = None  # the round by which the last jump must pay off
    if problem.by_events:  # sorting them into kinds was the first round
        max_rounds -= 1
        yield best
    for done in range(1, max_rounds + 1):
        stepped = improve_atoms(current.atoms, current.statistics, project)
        atoms = project(stepped + _MOMENTUM * (stepped - previous)) if done > 2 else stepped
        previous, codes = stepped, current.codes
        is_due = done == 1 or (done % _JUMP_EVERY == 0 and done + _JUMP_EVERY <= max_rounds + 1)
        if is_due and not problem.by_events:
            usage, gain = best.statistics.usage, checked - best.objective
            stalled, checked = gain <= _STALL * best.objective, best.objective
            may_jump = n_failed_jumps < _MAX_FAILED_JUMPS
            if stalled and not (may_jump and usage.any()):
                return
            replaced, shifts = usage == 0, np.zeros((len(atoms), atoms.ndim - 2), int)
            # While plain rounds still gain much, they are the better use of the time.
            if may_jump and (gain <= _SLOW * best.objective or 2 * done >= max_rounds > 2):
                replaced |= duplicates(best.atoms, usage, problem.positive)
                if not n_failed_jumps:
                    shifts = _centring_shifts(problem, best, batches)
                if stalled and not shifts.any():
                    replaced[usage.argmin()] = True
            if replaced.any() or shifts.any():
                start = best._replace(atoms=stepped) if best is current else best
                atoms, codes = _jump(problem, start, pool, replaced, shifts, rng)
                previous, deadline = atoms, done + _JUMP_EVERY - 2
        current = code_batches(problem.with_atoms(atoms), batches, codes, mapper)
        if current.objective <= best.objective:
            best, deadline = current, None
        elif done == deadline or (deadline is None and problem.by_lasso):
            n_failed_jumps += deadline is not None
            current, deadline = best, None
            previous = improve_atoms(best.atoms, best.statistics, project)
        yield best


def update_online(
    problem: AtomProblem,
    past: Statistics,
    share: float,
    batches: list[np.ndarray],
    rng: np.random.Generator,
    mapper: Mapper,
) -> Iterate:
    """Add a batch, which is ``share`` of all the data so far, to the statistics of the past."""
    atoms = problem.dictionary.atoms
    pool = problem.patches(batches, rng)
    new = code_batches(problem, batches, [], mapper)
    for _ in range(2 if problem.by_lasso else 0):
        new = code_batches(problem, batches, new.codes, mapper)
    # The past fades, since its codes were found for worse atoms.
    gradient, lags = (
        (1 - share) ** 2 * old + part for old, part in zip(past, new.statistics, strict=True)
    )
    total = Statistics(gradient, lags)
    moved = improve_atoms(atoms, total, problem.project)
    total = total._replace(gradient=gradient - curvature(total, moved - atoms))
    if (dead := total.usage == 0).any() and not problem.by_events:
        moved = moved.copy()
        moved[dead] = problem.project(
            pick_atoms(pool, moved[~dead], dead.sum(), problem.positive, rng)
        )
    return new._replace(atoms=moved, statistics=total)
