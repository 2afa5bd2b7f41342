"""Learning a network's dictionaries without labels, one layer after the other."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._learning.atom_moves import candidate_patches
from .._learning.atom_step import Statistics
from .._learning.dictionary import Task, update_online
from .._learning.whitened import Clusters, draw_patches, learn_clusters, update_clusters
from .._models.lasso import solve_lasso
from .._models.layered import Layer, Network
from .._models.working_set import Dictionary
from .._ops.baseline import clean_for_learning, split_raw
from .._ops.convolution import analyse
from .._ops.geometry import Shape
from .atom_learning import LEARNING_ROUNDS, learn_dictionary
from .jobs import map_batches, progress

TRAINING_POSITIONS = 1 << 19
_CLUSTER_ROUNDS = 10
_SPREAD_CODES = 1 << 24  # responses from which a layer's spread is measured


class LayerPlan(NamedTuple):
    """One layer, before learning."""

    n_atoms: int  # for each dilation
    atom_shape: Shape
    stride: int
    penalty: float  # relative
    dilations: Shape = (1,)
    atoms: np.ndarray | None = None  # if they are given

    @property
    def span(self) -> Shape:
        return tuple((size - 1) * max(self.dilations) + 1 for size in self.atom_shape)


class Recipe(NamedTuple):
    """All that learning depends on, besides the data. ``beta`` is not part of it."""

    plans: list[LayerPlan]
    threshold: str
    boundary: str
    pooled: bool
    whiten: bool
    by_lasso: bool  # whether each layer's input is the lasso code of the one before
    max_rounds: int | None
    baseline: str | None
    baseline_size: Shape


class Learned(NamedTuple):
    """One layer, after learning."""

    atoms: np.ndarray
    spreads: np.ndarray  # of each atom's response
    scale: float  # of the input: the norm of a strong patch
    state: Any  # arrays from which learning can go on
    n_rounds: int


def _dilate(filters: np.ndarray, plan: LayerPlan, dilation: int) -> np.ndarray:
    """Spread rows of filters out around the origin of the layer's widest atom."""
    compact = filters.reshape(len(filters), -1, *plan.atom_shape)
    atoms = np.zeros((*compact.shape[:2], *plan.span), filters.dtype)
    starts = [
        wide // 2 - ((n - 1) * dilation + 1) // 2
        for wide, n in zip(plan.span, plan.atom_shape, strict=True)
    ]
    atoms[
        :,
        :,
        *(
            slice(a, a + (n - 1) * dilation + 1, dilation)
            for a, n in zip(starts, plan.atom_shape, strict=True)
        ),
    ] = compact
    return atoms


def _learn_whitened(
    plan: LayerPlan,
    inputs: list[np.ndarray],
    n_rounds: int,
    past: Learned | None,
    share: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, Any, int]:
    banks, states = [], []
    for index, dilation in enumerate(plan.dilations):
        patches = draw_patches(inputs, plan.atom_shape, dilation, plan.n_atoms, rng)
        if past is None:
            clusters = learn_clusters(patches, plan.n_atoms, plan.penalty, n_rounds, rng)
        else:
            clusters = update_clusters(Clusters(*past.state[index]), patches, plan.penalty, share)
        banks.append(_dilate(clusters.filters(), plan, dilation))
        states.append(tuple(clusters))
    return np.concatenate(banks), states, n_rounds


def _learn_by_lasso(
    recipe: Recipe,
    plan: LayerPlan,
    inputs: list[np.ndarray],
    past: Learned | None,
    share: float,
    rng: np.random.Generator,
    n_jobs: int | None,
) -> tuple[np.ndarray, Any, int]:
    shape = (plan.n_atoms, inputs[0].shape[1], *plan.atom_shape)
    task = Task(_dictionary(recipe, plan, np.zeros(shape) if past is None else past.atoms))
    batches = [batch / plan.penalty for batch in inputs]
    if past is None:
        best, history = learn_dictionary(
            task, batches, rng, recipe.max_rounds or LEARNING_ROUNDS, n_jobs=n_jobs
        )
        return best.atoms, tuple(best.statistics), len(history)
    pool, mapper = (
        candidate_patches(batches, shape[2:], shape[0], rng),
        partial(map_batches, n_jobs=n_jobs),
    )
    new = update_online(task, Statistics(*past.state), share, batches, pool, rng, mapper)
    return new.atoms, tuple(new.statistics), 1


def _dictionary(recipe: Recipe, plan: LayerPlan, atoms: np.ndarray) -> Dictionary:
    return Dictionary(atoms, recipe.boundary, plan.stride, recipe.threshold == "nonnegative")


def _spreads(
    recipe: Recipe, plan: LayerPlan, atoms: np.ndarray, inputs: list[np.ndarray]
) -> np.ndarray:
    """The root mean square of the responses: one for each dilated atom, else one for all."""
    step = math.ceil(sum(batch[:, 0].size for batch in inputs) * len(atoms) / _SPREAD_CODES)
    squares, count = np.zeros(len(atoms)), 0
    for batch in inputs:
        responses = analyse(batch[::step], atoms, recipe.boundary, plan.stride)
        rows = responses.reshape(*responses.shape[:2], -1)
        squares += np.einsum("nkp,nkp->k", rows, rows)
        count += rows[:, 0].size
    squares = (
        np.maximum(squares, 1e-6 * squares.mean())
        if len(plan.dilations) > 1
        else np.full(len(atoms), squares.mean())
    )
    return np.sqrt(squares / count) if squares.any() else np.ones(len(atoms))


def learn_layers(
    recipe: Recipe,
    inputs: list[np.ndarray],
    seed: int,
    past: list[Learned] | None = None,
    share: float = 1.0,
    n_jobs: int | None = None,
    verbose: int = 0,
) -> list[Learned]:
    """Learn each layer from the codes of the one before, or go on from ``past``."""
    rng, learned = np.random.default_rng(seed), []
    inputs = [
        split_raw(b, recipe.baseline_size, recipe.boundary, recipe.baseline)[0] for b in inputs
    ]
    for index in progress(range(len(recipe.plans)), len(recipe.plans), verbose, "Learning layers"):
        plan, before = recipe.plans[index], None if past is None else past[index]
        cleaned, _, scale = clean_for_learning(inputs, plan.atom_shape)
        scale = scale if before is None else before.scale
        inputs = [np.nan_to_num(batch / scale, copy=False) for batch in cleaned]
        if plan.atoms is not None:
            atoms, state, n_rounds = plan.atoms, None, 0
        elif recipe.whiten:
            atoms, state, n_rounds = _learn_whitened(
                plan, inputs, recipe.max_rounds or _CLUSTER_ROUNDS, before, share, rng
            )
        else:
            atoms, state, n_rounds = _learn_by_lasso(
                recipe, plan, inputs, before, share, rng, n_jobs
            )
        spreads = (
            _spreads(recipe, plan, atoms, inputs) * scale if before is None else before.spreads
        )
        learned.append(Learned(atoms, spreads, scale, state, n_rounds))
        if index + 1 < len(recipe.plans):
            layer = Layer(atoms, plan.stride, plan.penalty * spreads / scale, spreads / scale)
            inputs = [_next_input(recipe, plan, layer, batch) * scale for batch in inputs]
    return learned


def _next_input(recipe: Recipe, plan: LayerPlan, layer: Layer, batch: np.ndarray) -> np.ndarray:
    if recipe.by_lasso:
        return solve_lasso(
            _dictionary(recipe, plan, layer.atoms), batch, plan.penalty, 0.05
        ).codes.to_maps()
    maps = analyse(
        batch, layer.atoms, recipe.boundary, layer.stride, recipe.threshold, layer.thresholds
    )
    return Network([layer], recipe.threshold, recipe.boundary, recipe.pooled).link(1, maps)
