"""How the layered transformer and the classifier come by a network, without labels."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import joblib
import numpy as np
from sklearn.utils.validation import check_memory

from .._inputs import parameters as rules
from .._inputs.features import MIXTURE_SHARES, choose_betas, choose_poolings, is_rich
from .._inputs.layers import Recipe, plan_layers
from .._inputs.parameters import refuse_ignored
from .._inputs.signals import Signals
from .._learning.layers import unsupervised
from .._learning.layers.banks import LayerPlan
from .._learning.layers.locality import measure_locality
from .._learning.layers.summaries import SUMMARY_POSITIONS, fit_summaries
from .._learning.layers.unsupervised import LearnedLayer, LearningSettings
from .._ops.arrays import channels_back
from .._ops.pooling import count_per_map
from .._problem.penalties import PENALTIES
from .layered_base import LayeredEstimator

_TOO_SHORT_FOR_BASELINE = 3  # values


class LayeredLearner(LayeredEstimator):
    """Checks the parameters of the network, and learns it."""

    _rules: ClassVar = {
        "n_components": rules.AUTO | rules.ATOM_COUNT | rules.sequence_of(rules.ATOM_COUNT),
        "atom_size": rules.AUTO | rules.COUNT | rules.sequence_of(rules.SIZE),
        "stride": rules.SIZE,
        "beta": rules.AUTO | rules.NONNEGATIVE | rules.sequence_of(rules.NONNEGATIVE),
        "fit_beta": rules.POSITIVE | rules.sequence_of(rules.POSITIVE),
        "threshold": rules.one_of(*PENALTIES),
        "pursuit": rules.one_of("thresholding", "basis_pursuit", "ml_ista", "ml_fista"),
        "dictionaries": rules.NONE
        | rules.Rule(lambda value: rules.is_sequence(value) and len(value), "a list of arrays"),
        "link": rules.one_of("auto", "pool", "smooth", None),
        "features": rules.one_of("auto", "rich", "plain"),
        "invariance": rules.one_of(None, "mirror", "flips", "turns", "flips_and_turns"),
        "dilations": rules.one_of("auto", None) | rules.sequence_of(rules.COUNT),
        "whiten": rules.AUTO | rules.FLAG,
        "pooling": rules.one_of("auto", None) | rules.SIZE,
        "tol": rules.AUTO | rules.NONNEGATIVE,
        "memory": rules.NONE | rules.PATH | rules.instance_of(joblib.Memory, "a joblib.Memory"),
    }

    _built_in = (
        *("n_components", "atom_size", "stride", "dictionaries", "link", "dilations", "whiten"),
        *("beta", "beta_scale", "fit_beta", "threshold", "pursuit", "boundary", "baseline"),
        *("pooling", "features", "invariance"),
    )

    def _check_combinations(self, signals: Signals) -> None:
        is_lasso = self.threshold != "hard" and 0 not in np.ravel(self.beta).tolist()
        if self.pursuit == "basis_pursuit" and not is_lasso:
            raise ValueError(
                'pursuit="basis_pursuit" solves a lasso: it needs beta above 0, and a '
                'threshold other than "hard".'
            )
        if self.dictionaries is not None:
            refuse_ignored(self, ["whiten", "dilations"], "with fixed dictionaries")
        if self.pooling is None and (self.features == "rich" or self.invariance):
            raise ValueError('features="rich" and invariance act on pooled features: set pooling.')
        if "turns" in (self.invariance or "") and signals.rank == 1:
            raise ValueError("Quarter turns need two spatial axes, and these samples have one.")
        is_dilated = rules.is_sequence(self.dilations)
        if self.pursuit != "thresholding" and (self.link in ("pool", "smooth") or is_dilated):
            raise ValueError(
                'link="pool", link="smooth" and dilations need pursuit="thresholding".'
            )
        if self.whiten != "auto" and not self.whiten and is_dilated:
            raise ValueError("dilations need whiten=True.")

    def _settings(self, plans: list[LayerPlan], max_rounds: int | None) -> LearningSettings:
        return LearningSettings(
            plans=plans,
            threshold=self.threshold,
            intake=self._intake(),
            link=self.link_,
            whiten=self.whiten_,
            by_lasso=self.pursuit == "basis_pursuit",
            max_rounds=max_rounds,
        )

    def _learn(
        self, signals: Signals, recipe: Recipe, max_rounds: int | None, rng: np.random.Generator
    ) -> list[LearnedLayer]:
        """Learn the layers without labels, and set all that describes the network."""
        self._check_combinations(signals)
        # A cache needs a repeatable key, and fixed dictionaries leave nothing to chance.
        if self.dictionaries is not None or (self.memory is not None and self.random_state is None):
            rng = np.random.default_rng(0)
        plans, self.link_, self.whiten_ = plan_layers(self, signals, recipe, rng)
        self.strides_, self.flat_input_ = [plan.stride for plan in plans], signals.is_flat
        self.plans_ = [([*map(tuple, p.banks)], p.atom_shape, p.stride, p.penalty) for p in plans]
        self._check_strides(signals)
        is_long = math.prod(signals.largest_shape) > _TOO_SHORT_FOR_BASELINE
        self.baseline_ = self.baseline if is_long else None
        self.baseline_size_ = tuple(size * (3 if self.link_ else 1) for size in plans[0].span)
        poolings = choose_poolings(self, signals, recipe.is_differentiable)
        self.poolings_, self.invariance_ = list(map(tuple, poolings)), self.invariance
        betas = choose_betas(self.beta, len(plans), poolings)
        self.channel_scales_, self.summaries_ = None, None
        if is_rich(self):
            self._fit_summaries(signals, sum(plan.n_atoms for plan in plans), rng)

        learn = self._cached(unsupervised.learn_layers, "mapper", "progress")
        sample = self._draw(signals, rng)
        seed, progress = int(rng.integers(2**31)), self._progress("Learning layers")
        settings = self._settings(plans, max_rounds)
        learned = learn(settings, sample, seed, self._learning_mapper(), progress)
        self._keep_atoms([layer.atoms for layer in learned])
        self.spreads_ = [np.array(layer.spreads) for layer in learned]
        scales = [a.scale if self.pursuit == "basis_pursuit" else a.spreads for a in learned]
        if self.beta_scale == "absolute":
            scales = [1.0] * len(learned)
        layers = zip(learned, betas, scales, strict=True)
        self._keep_thresholds([np.full(len(a.atoms), beta * scale) for a, beta, scale in layers])
        if is_rich(self) and signals.rank > 1 and isinstance(self.pooling, str):
            locality = measure_locality(self._coder(), sample)
            self.poolings_ = [tuple(pooling._replace(locality=locality)) for pooling in poolings]
        return learned

    def _fit_summaries(self, signals: Signals, n_maps: int, rng: np.random.Generator) -> None:
        n_pooled = n_maps * count_per_map(self._poolings(), signals.rank)
        most = round(n_pooled * MIXTURE_SHARES[signals.rank - 1])
        whole, seed = signals.draw_whole(SUMMARY_POSITIONS, rng), int(rng.integers(2**31))
        fit, batches = self._cached(fit_summaries), list(whole.overviews())
        scales, summaries = fit(self._intake(), batches, whole.shapes, most, seed)
        self.channel_scales_, self.summaries_ = scales, tuple(summaries)

    def _draw(self, signals: Signals, rng: np.random.Generator) -> list[np.ndarray]:
        return signals.by_shape()[0].draw(self.baseline_size_, unsupervised.TRAINING_POSITIONS, rng)

    def _cached(self, function: Callable[..., Any], *ignored: str) -> Callable[..., Any]:
        memory = self.memory if isinstance(self.memory, joblib.Memory | None) else str(self.memory)
        return check_memory(memory).cache(function, ignore=list(ignored))

    def _keep_thresholds(self, thresholds: list[np.ndarray]) -> None:
        self.thresholds_ = thresholds
        self.beta_ = np.array([np.median(thresholds) for thresholds in self.thresholds_])

    def _keep_atoms(self, atoms: list[np.ndarray]) -> None:
        first = channels_back(self._intake().balance(atoms[0], 1), self.channel_axis)
        self.components_ = [np.array(first, order="C"), *map(np.array, atoms[1:])]
