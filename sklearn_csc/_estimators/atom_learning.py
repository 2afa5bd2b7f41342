"""From validated samples to learned atoms: sampling, cleaning, starts and restarts."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._inputs.signals import Signals
from .._learning.atom_moves import candidate_patches, pick_atoms
from .._learning.dictionary import Iterate, Task, learn_atoms
from .._ops.baseline import clean_for_learning, split_raw
from .._ops.convolution import as_matrix, unit_norm
from .._ops.cosines import cosine_atoms
from .._ops.geometry import Shape
from .._ops.patches import spread_patches, subsample
from .jobs import map_batches, progress
from .spams import learn_patch_dictionary

BATCH_POSITIONS = 1 << 16
LEARNING_ROUNDS = 60
_SPAMS_PATCHES, _SPAMS_BATCHES = 20_000, 50


class TrainingSet(NamedTuple):
    """Batches without baseline, in which artefacts have become NaN."""

    batches: list[np.ndarray]
    peak: float  # the usual largest magnitude
    scale: float  # the usual largest norm of a patch


def draw_sample(
    signals: Signals, atom_shape: Shape, max_positions: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Batches of floats with at most about ``max_positions`` in all."""
    at_least = tuple(12 * size for size in atom_shape)
    stacks = subsample(signals.stacks, max_positions, at_least, rng)
    batches = Signals(stacks, 0, False, False).batches(BATCH_POSITIONS)
    return [np.ascontiguousarray(batch, signals.dtype) for batch in batches]


def prepare_training(
    batches: list[np.ndarray], atom_shape: Shape, boundary: str, baseline: str | None
) -> TrainingSet:
    """Make batches fit to learn from."""
    details = [split_raw(batch, atom_shape, boundary, baseline)[0] for batch in batches]
    return TrainingSet(*clean_for_learning(details, atom_shape))


def _starting_atoms(
    task: Task, init: Any, batches: Sequence[np.ndarray], pool: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    shape, positive = task.dictionary.atoms.shape, task.dictionary.positive
    if isinstance(init, np.ndarray):
        return init
    if init == "random":
        return rng.standard_normal(shape)
    if init == "dct":
        return cosine_atoms(shape[0], shape[1:], True, rng)
    atoms = pick_atoms(pool, pool[:0], shape[0], positive, rng)
    if init == "spams":
        limit = max(1, _SPAMS_PATCHES // sum(map(len, batches)))
        roomy = [b for b in batches if np.all(np.greater_equal(b.shape[2:], shape[2:]))]
        rows = [spread_patches(b, shape[2:], limit).reshape(-1, atoms[0].size) for b in roomy]
        patches = rng.permutation(
            np.nan_to_num(np.concatenate([as_matrix(pool, pool.dtype), *rows]))
        )
        start = as_matrix(atoms, pool.dtype)
        learned = learn_patch_dictionary(
            patches, start, 1.0, _SPAMS_BATCHES, 'dict_init="spams"', positive
        )
        atoms = np.where(learned.any(axis=1, keepdims=True), learned, start).reshape(shape)
    return atoms


def learn_dictionary(
    task: Task,
    batches: list[np.ndarray],
    rng: np.random.Generator,
    max_rounds: int = LEARNING_ROUNDS,
    init: Any = "data",
    n_init: int = 1,
    n_jobs: int | None = None,
    verbose: int = 0,
) -> tuple[Iterate, list[float]]:
    """The best of ``n_init`` runs, and its objectives. The task's atoms give only a shape."""
    shape = task.dictionary.atoms.shape
    pool = candidate_patches(batches, shape[2:], shape[0], rng)
    runs = []
    for _ in range(n_init):
        atoms = unit_norm(_starting_atoms(task, init, batches, pool, rng).astype(pool.dtype))
        started = task._replace(dictionary=task.dictionary._replace(atoms=atoms))
        rounds = learn_atoms(
            started, batches, pool, max_rounds, rng, partial(map_batches, n_jobs=n_jobs)
        )
        history = []
        for best in progress(rounds, max_rounds, verbose, "Learning atoms"):
            history.append(best.objective)
        runs.append((best._replace(entries=[]), history))
    return min(runs, key=lambda run: run[0].objective)
