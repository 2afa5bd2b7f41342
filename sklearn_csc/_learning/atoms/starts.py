"""Where learning starts, and the best of several runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._models.patches.spams import learn_patch_dictionary
from ..._ops.convolution import as_matrix, unit_norm
from ..._ops.cosines import cosine_atoms
from ..._ops.patches import spread_patches
from ..._ops.threads import Mapper, Progress
from .alternation import AtomProblem, Iterate, learn_atoms
from .moves import pick_atoms

_MAX_ROUNDS = 60  # most runs stall before it
_EVENT_ROUNDS = 3  # mean waveforms only have to shed their neighbours
_SPAMS_PATCHES, _SPAMS_BATCHES = 20_000, 50


def _starting_atoms(
    problem: AtomProblem,
    init: Any,
    batches: Sequence[np.ndarray],
    pool: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    shape, positive = problem.dictionary.atoms.shape, problem.positive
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
    problem: AtomProblem,
    batches: list[np.ndarray],
    rng: np.random.Generator,
    mapper: Mapper,
    max_rounds: int | None,
    init: Any = "data",
    n_init: int = 1,
    progress: Progress = lambda rounds, total: rounds,
) -> tuple[Iterate, list[float]]:
    """The best of ``n_init`` runs, and its objectives. The problem's atoms give only a shape."""
    max_rounds = max_rounds or (_EVENT_ROUNDS if problem.by_events else _MAX_ROUNDS)
    pool = problem.patches(batches, rng)
    runs = []
    for _ in range(n_init):
        atoms = unit_norm(_starting_atoms(problem, init, batches, pool, rng).astype(pool.dtype))
        rounds = learn_atoms(problem.with_atoms(atoms), batches, pool, max_rounds, rng, mapper)
        history = []
        for best in progress(rounds, max_rounds):
            history.append(best.objective)
        runs.append((best._replace(codes=[]), history))
    return min(runs, key=lambda run: run[0].objective)
