"""Learning atoms by alternating minimisation of ``½‖x − D z‖² + β‖z‖₁``.

Each round takes one short, warm-started step on the codes and one on the atoms. A worker is sent
a batch with its sparse codes, and returns new sparse codes and `Statistics`; it keeps no state.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._kernels.survey import Entries
from .._models.greedy import Limits, solve_greedily
from .._models.lasso import converge, improve
from .._models.working_set import Dictionary, WorkingSet, synthesise_sparse, to_codes, to_entries
from .._ops.geometry import per_axis
from .._ops.sparse import Codes
from .._ops.threads import Runner
from .atom_moves import centring_shifts, duplicates, extend_atoms, pick_atoms, shift_atoms
from .atom_step import Statistics, collect_statistics, curvature, improve_atoms, project

Mapper = Callable[[Callable[..., Any], Sequence[Any]], Iterator[Any]]

_COLD_ROUNDS, _SWEEPS = 3, 4
_MOMENTUM = 0.7
_JUMP_EVERY = 6  # rounds; a jump has as long to pay off
_SLOW, _STALL = 1e-3, 2e-4  # relative gains over that many rounds


class Task(NamedTuple):
    """What to learn. Signals come divided by β, or by their scale if ``limits`` asks for OMP."""

    dictionary: Dictionary
    rank1: bool = False
    limits: Limits | None = None


class Iterate(NamedTuple):
    """Atoms, with the codes found for them."""

    atoms: np.ndarray
    entries: list[Entries | None]
    objective: float
    statistics: Statistics


def _code_batch(
    task: Task, job: tuple[np.ndarray, Entries | None], run: Runner
) -> tuple[Entries | None, float, Statistics]:
    signals, entries = job
    if task.limits is not None:
        codes = solve_greedily(task.dictionary, signals, task.limits, run=run)
        entries = to_entries(task.dictionary.grid(signals.shape[1:], signals.dtype), codes)
    state = WorkingSet(task.dictionary, signals, entries=entries, run=run)
    if entries is None:
        converge(state, 1e-2, _COLD_ROUNDS)
        state.stale[:] = True
    elif task.limits is None:
        state.scan(1.0)
        improve(state, np.zeros(len(signals)), np.ones(len(signals)), _SWEEPS)
        state.stale[:] = True
    objective = state.squared_residuals().sum() / 2
    if task.limits is None:
        objective += np.abs(state.entries.values).sum(dtype=float)
    elif task.limits.error is not None:  # the error is fixed, so fewer atoms is better
        objective = len(state.entries.values)
    return state.entries, float(objective), collect_statistics(state)


def code_batches(
    task: Task,
    atoms: np.ndarray,
    batches: list[np.ndarray],
    entries: Sequence[Entries | None],
    mapper: Mapper,
) -> Iterate:
    """One step on the codes of all batches."""
    task = task._replace(dictionary=task.dictionary._replace(atoms=atoms))
    results = mapper(partial(_code_batch, task), list(zip(batches, entries, strict=True)))
    found, objective, totals = [], 0.0, [0, 0]
    for batch_entries, batch_objective, statistics in results:
        found.append(batch_entries)
        objective += batch_objective
        totals = [total + part for total, part in zip(totals, statistics, strict=True)]
    return Iterate(atoms, found, objective, Statistics._make(totals))


def _codes(task: Task, best: Iterate, batches: list[np.ndarray], index: int) -> Codes:
    batch, entries = batches[index], best.entries[index]
    assert entries is not None
    grid = task.dictionary.grid(batch.shape[1:], batch.dtype)
    return to_codes(grid, entries, len(batch), len(best.atoms))


def _centring_shifts(task: Task, best: Iterate, batches: list[np.ndarray]) -> np.ndarray:
    """In code positions, judged on the largest batch."""
    index = int(np.argmax([batch.size for batch in batches]))
    dictionary, codes = (
        task.dictionary._replace(atoms=best.atoms),
        _codes(task, best, batches, index),
    )
    residuals = batches[index] - synthesise_sparse(dictionary, codes, batches[index].shape[2:])
    extended = extend_atoms(best.atoms, residuals, codes, dictionary.stride)
    return np.fix(centring_shifts(extended, best.atoms.shape[2:]) / dictionary.stride).astype(int)


def _jump(
    task: Task,
    best: Iterate,
    batches: list[np.ndarray],
    pool: np.ndarray,
    replaced: np.ndarray,
    shifts: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, list[Entries | None]]:
    """Replace some atoms and shift others by whole code positions, with their codes to match."""
    dictionary = task.dictionary
    atoms = shift_atoms(best.atoms, shifts * dictionary.stride)
    if replaced.any():
        atoms[replaced] = pick_atoms(
            pool, atoms[~replaced], replaced.sum(), dictionary.positive, rng
        )
    moved: list[Entries | None] = []
    for index, batch in enumerate(batches):
        grid = dictionary.grid(batch.shape[1:], batch.dtype)
        codes = _codes(task, best, batches, index)
        positions = codes.positions - shifts[codes.atoms]
        kept = ((positions >= 0) & (positions < grid.code_shape)).all(axis=1) & ~replaced[
            codes.atoms
        ]
        moved.append(to_entries(grid, codes._replace(positions=positions).select(kept)))
    return project(atoms, task.rank1), moved


def learn_atoms(
    task: Task,
    batches: list[np.ndarray],
    pool: np.ndarray,
    max_rounds: int,
    rng: np.random.Generator,
    mapper: Mapper,
) -> Iterator[Iterate]:
    """Yield the best iterate so far after each round, so the objective never rises.

    Momentum and jumps may go uphill; what does not pay off is taken back.
    """
    positive, stride = task.dictionary.positive, per_axis(task.dictionary.stride, pool.ndim - 2)
    atoms = project(task.dictionary.atoms, task.rank1)
    best = current = code_batches(task, atoms, batches, [None] * len(batches), mapper)
    previous, checked, grace, failures = atoms, np.inf, 0, 0
    for done in range(1, max_rounds + 1):
        stepped = improve_atoms(current.atoms, current.statistics, task.rank1)
        atoms = (
            project(stepped + _MOMENTUM * (stepped - previous), task.rank1) if done > 2 else stepped
        )
        previous, entries = stepped, current.entries
        if done == 1 or (done % _JUMP_EVERY == 0 and done + _JUMP_EVERY <= max_rounds + 1):
            usage, gain = best.statistics.usage, checked - best.objective
            stalled, checked = gain <= _STALL * best.objective, best.objective
            if stalled and (failures > 1 or not usage.any()):
                return
            replaced, shifts = usage == 0, np.zeros((len(atoms), len(stride)), int)
            # While plain rounds still gain much, they are the better use of the time.
            if failures < 2 and (gain <= _SLOW * best.objective or 2 * done >= max_rounds > 2):
                replaced |= duplicates(best.atoms, usage, positive)
                if failures == 0:
                    shifts = _centring_shifts(task, best, batches)
                if stalled and not shifts.any():
                    replaced[usage.argmin()] = True
            if replaced.any() or shifts.any():
                start = best._replace(atoms=stepped) if best is current else best
                atoms, entries = _jump(task, start, batches, pool, replaced, shifts, rng)
                previous, grace = atoms, _JUMP_EVERY - 1
        current = code_batches(task, atoms, batches, entries, mapper)
        if current.objective <= best.objective:
            best, grace = current, 0
        elif grace > 1:
            grace -= 1
        elif task.limits is None or grace:
            failures, grace = failures + grace, 0
            current = best
            previous = improve_atoms(best.atoms, best.statistics, task.rank1)
        yield best


def update_online(
    task: Task,
    past: Statistics,
    share: float,
    batches: list[np.ndarray],
    pool: np.ndarray,
    rng: np.random.Generator,
    mapper: Mapper,
) -> Iterate:
    """Add a batch, which is ``share`` of all the data so far, to the statistics of the past."""
    atoms = task.dictionary.atoms
    new = code_batches(task, atoms, batches, [None] * len(batches), mapper)
    for _ in range(2 if task.limits is None else 0):
        new = code_batches(task, atoms, batches, new.entries, mapper)
    # The past fades, since its codes were found for worse atoms.
    gradient, lags = (
        (1 - share) ** 2 * old + part for old, part in zip(past, new.statistics, strict=True)
    )
    total = Statistics(gradient, lags)
    moved = improve_atoms(atoms, total, task.rank1)
    total = total._replace(gradient=gradient - curvature(total, moved - atoms))
    if (dead := total.usage == 0).any():
        moved = moved.copy()
        moved[dead] = project(
            pick_atoms(pool, moved[~dead], dead.sum(), task.dictionary.positive, rng), task.rank1
        )
    return new._replace(atoms=moved, statistics=total)
