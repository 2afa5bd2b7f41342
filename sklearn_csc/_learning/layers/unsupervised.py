"""Learning a network's dictionaries without labels, one layer after the other."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..._models.layered.intake import Intake
from ..._models.layered.network import Layer, link_after
from ..._models.sparse.lasso import solve_lasso
from ..._models.sparse.statistics import Statistics
from ..._ops.baseline import clean_for_learning
from ..._ops.convolution import unit_norm
from ..._ops.threads import Mapper, Progress
from ..._problem.operators import Dictionary
from ..._problem.penalties import PENALTIES, lasso_penalty
from ..atoms.alternation import AtomProblem, update_online
from ..atoms.starts import learn_dictionary
from .banks import LayerPlan
from .whitened import Clusters, Whitening, draw_patches, learn_clusters

TRAINING_POSITIONS = 1 << 19  # bounds the time and memory of learning, whatever the data
_CLUSTER_ROUNDS = 10, 3  # for one bank, and for each of many; the first ones gain most
# Series hold most of their energy in slow waves, and rectified maps are noisy.
_SERIES, _IMAGES, _RECTIFIED = Whitening(0.03), Whitening(0.3), Whitening(2.0, is_signed=False)
_INPUT_TOL = 0.05  # a loose gap will do for codes that only teach the next layer
_SPREAD_CODES = 1 << 22  # responses from which a layer's spread is measured


class LearningSettings(NamedTuple):
    """All that learning depends on, besides the data. ``beta`` is not part of it."""

    plans: list[LayerPlan]
    threshold: str
    intake: Intake
    link: str | None
    whiten: bool
    by_lasso: bool  # whether each layer's input is the lasso code of the one before
    max_rounds: int | None


class LearnedLayer(NamedTuple):
    """One layer, after learning."""

    atoms: np.ndarray
    spreads: np.ndarray  # of each atom's response
    scale: float  # of the input: the norm of a strong patch
    state: Any  # arrays from which learning can go on
    n_rounds: int


_Past = LearnedLayer | None
_Lesson = tuple[np.ndarray, Any, int]


class _Learner(NamedTuple):
    """The two ways to learn one layer. Each gives its atoms, its state and the rounds taken."""

    settings: LearningSettings
    share: float  # of all the data so far, if there is a past
    rng: np.random.Generator
    mapper: Mapper

    def by_clusters(
        self, plan: LayerPlan, inputs: list[np.ndarray], past: _Past, whitening: Whitening
    ) -> _Lesson:
        states, first = [], 0
        n_rounds = self.settings.max_rounds or _CLUSTER_ROUNDS[len(plan.banks) > 1]
        atoms = np.zeros((plan.n_atoms, inputs[0].shape[1], *plan.span), inputs[0].dtype)
        for index, bank in enumerate(plan.banks):
            patches = draw_patches(inputs, plan.atom_shape, bank, self.rng)
            if past is None:
                options = plan.penalty, whitening, n_rounds, self.rng
                clusters = learn_clusters(patches, bank.n_atoms, *options)
            else:
                clusters = Clusters(*past.state[index]).update(patches, plan.penalty, self.share)
            own = atoms[first : (first := first + bank.n_atoms)]
            bank.lay_out(clusters.filters(), plan.atom_shape, own)
            states.append(tuple(clusters))
        return unit_norm(atoms), states, n_rounds

    def by_lasso(self, plan: LayerPlan, inputs: list[np.ndarray], past: _Past) -> _Lesson:
        settings, share, rng, mapper = self
        shape = (plan.n_atoms, inputs[0].shape[1], *plan.atom_shape)
        atoms = np.zeros(shape) if past is None else past.atoms
        positive = PENALTIES[settings.threshold].positive
        problem = AtomProblem(Dictionary(atoms, settings.intake.boundary, plan.stride), positive)
        batches = [batch / plan.penalty for batch in inputs]
        if past is None:
            best, history = learn_dictionary(problem, batches, rng, mapper, settings.max_rounds)
            return best.atoms, tuple(best.statistics), len(history)
        new = update_online(problem, Statistics(*past.state), share, batches, rng, mapper)
        return new.atoms, tuple(new.statistics), 1


def _spreads(dictionary: Dictionary, inputs: list[np.ndarray], plan: LayerPlan) -> np.ndarray:
    """The root mean square of the responses: one for each dilated atom, else one for all."""
    n_atoms = len(dictionary.atoms)
    step = math.ceil(sum(batch[:, 0].size for batch in inputs) * n_atoms / _SPREAD_CODES)
    firsts, squares, count = np.cumsum([0, *map(len, inputs)]), np.zeros(n_atoms), 0
    chosen = (batch[-first % step :: step] for batch, first in zip(inputs, firsts, strict=False))
    for responses in map(dictionary.pack().adjoint, filter(len, chosen)):
        rows = responses.reshape(*responses.shape[:2], -1)
        squares += np.einsum("nkp,nkp->k", rows, rows)
        count += rows[:, 0].size
    if not squares.any():
        return np.ones(n_atoms)
    mean = np.full(n_atoms, squares.mean())
    return np.sqrt((np.maximum(squares, 1e-6 * mean) if len(plan.banks) > 1 else mean) / count)


def _next_input(settings: LearningSettings, layer: Layer, batch: np.ndarray) -> np.ndarray:
    """The layer's β is relative: to its spreads, or for the lasso to the scale of the batch."""
    dictionary, penalty, _, spreads = layer
    if settings.by_lasso:
        lasso = lasso_penalty(penalty.beta, penalty.positive)
        return solve_lasso(dictionary, batch, lasso, _INPUT_TOL).codes.to_maps()
    maps = dictionary.respond(batch, replace(penalty, beta=penalty.beta * spreads))
    return link_after(spreads, settings.link, dictionary.boundary).forward([maps])


def learn_layers(
    settings: LearningSettings,
    inputs: list[np.ndarray],
    seed: int,
    mapper: Mapper,
    progress: Progress,
    past: list[LearnedLayer] | None = None,
    share: float = 1.0,
) -> list[LearnedLayer]:
    """Learn each layer from the codes of the one before, or go on from ``past``."""
    learner, learned = _Learner(settings, share, np.random.default_rng(seed), mapper), []
    inputs = [settings.intake.prepare(batch)[0] for batch in inputs]
    whitening = _SERIES if inputs[0].ndim == 3 else _IMAGES
    for index, plan in progress(enumerate(settings.plans), len(settings.plans)):
        before = None if past is None else past[index]
        cleaned, _, scale = clean_for_learning(inputs, plan.atom_shape)
        scale = scale if before is None else before.scale
        inputs = [np.nan_to_num(batch / scale, copy=False) for batch in cleaned]
        if plan.atoms is not None:
            atoms = plan.atoms if index else settings.intake.balance(plan.atoms)
            state, n_rounds = None, 0
        elif settings.whiten:
            own = _RECTIFIED if index and settings.link else whitening
            atoms, state, n_rounds = learner.by_clusters(plan, inputs, before, own)
        else:
            atoms, state, n_rounds = learner.by_lasso(plan, inputs, before)
        dictionary = Dictionary(atoms, settings.intake.boundary, plan.stride)
        spreads = before.spreads if before else _spreads(dictionary, inputs, plan) * scale
        learned.append(LearnedLayer(atoms, spreads, scale, state, n_rounds))
        if index + 1 < len(settings.plans):
            penalty = PENALTIES[settings.threshold](plan.penalty)
            layer = Layer(dictionary, penalty, spreads=spreads / scale)
            inputs = [_next_input(settings, layer, batch) * scale for batch in inputs]
    return learned
