"""What the layered transformer and the layered classifier share."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import joblib
import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.utils.validation import check_is_fitted, check_memory

from .._inputs import parameters as rules
from .._inputs.features import MIXTURE_SHARES, choose_betas, choose_poolings, is_rich
from .._inputs.layers import Recipe, plan_layers
from .._inputs.memory import allocate, allocate_batches, check_fits
from .._inputs.parameters import refuse_ignored
from .._inputs.reading import is_sample_list, read_signals
from .._inputs.signals import BATCH_POSITIONS, Signals
from .._learning.layers import unsupervised
from .._learning.layers.banks import LayerPlan
from .._learning.layers.locality import measure_locality
from .._learning.layers.summaries import SUMMARY_POSITIONS, fit_summaries
from .._learning.layers.unsupervised import LearnedLayer, LearningSettings
from .._models.layered.intake import Intake
from .._models.layered.network import Layer, Link, Network, link_after
from .._models.layered.pursuits import LayeredCoder
from .._models.layered.summaries import Summaries
from .._models.sparse.lasso import MAX_ROUNDS
from .._ops.arrays import as_floats, channels_back, channels_first
from .._ops.geometry import Shape, code_shape
from .._ops.pooling import Pooling, count_per_map
from .._ops.symmetry import poses
from .._ops.threads import run_serially, thread_runner
from .._problem.operators import Dictionary
from .._problem.penalties import PENALTIES
from .._problem.solvers import safe_step
from .base import SignalEstimator
from .jobs import count_threads
from .solver_warnings import then_warn, warn_about

_BATCH_CODES = 1 << 23  # a pursuit holds a few copies of a batch's maps
_PURSUIT_ITERATIONS = 50  # a fixed budget, since ML-ISTA has no duality gap to stop at
_TOO_SHORT_FOR_BASELINE = 3  # values
_WAY_OUT = "Use transform with pooling (there is no sparse_output here), or pass fewer samples."


class LayeredEstimator(ClassNamePrefixFeaturesOutMixin, SignalEstimator):
    """A stack of convolutional dictionaries with a threshold after each."""

    _rules: ClassVar = {
        "n_components": rules.AUTO | rules.SIZE,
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
        "tol": rules.NONNEGATIVE,
        "memory": rules.NONE | rules.PATH | rules.instance_of(joblib.Memory, "a joblib.Memory"),
    }
    poolings_: list[tuple[Any, ...]]
    summaries_: tuple[Any, ...] | None
    channel_scales_: np.ndarray | None
    plans_: list[tuple[Any, ...]]
    tol: float = 1e-2  # a parameter only where basis pursuit is

    def encode(self, X: Any) -> list[Any]:
        """``[Γ₁, …, Γ_K]``, each ``(n_samples, K_i, *spatial)``, or a list for mixed sizes."""
        signals = self._read(X)
        coder = self._coder()
        batches = signals.batches()
        shapes = [[(b[0], *s) for s in coder.network.map_shapes(b[2:])] for b in batches.shapes]
        check_fits((sum(math.prod(s) for row in shapes for s in row),), signals.dtype, _WAY_OUT)
        by_layer = map(list, zip(*shapes, strict=True))
        layers = [allocate_batches(own, signals.dtype, _WAY_OUT) for own in by_layer]
        jobs = zip(batches, *(views for _, views in layers), strict=True)
        # The maps are written in place, so threads do this work whatever joblib's backend is.
        with thread_runner(count_threads(self.n_jobs)) as run:
            outer, inner = (run, run_serially) if len(batches) > 1 else (run_serially, run)
            warn_about(outer(partial(coder.encode, inner), jobs), self.tol, self.beta)
        return [maps for maps, _ in layers]

    def decode(self, codes: Any) -> Any:
        """``D₁⋯D_K Γ_K``, from the list that `encode` returns or from ``Γ_K`` alone."""
        check_is_fitted(self)
        network, rank = self._network(), self.n_spatial_axes_
        is_list = isinstance(codes, list | tuple) and len(codes) > 0
        has_layers = is_list and (is_sample_list(codes[0]) or np.ndim(codes[0]) == rank + 2)
        layers, n_atoms = codes if has_layers else [codes], len(self.components_[-1])
        first, last = (read_signals(maps, 0, name="codes") for maps in (layers[0], layers[-1]))
        if (last.n_channels, last.rank) != (n_atoms, rank):
            raise ValueError(
                f"The last codes must have shape (n_samples, {n_atoms}, *spatial), with {rank} "
                f"spatial axes; got samples of {(last.n_channels, *last.shapes[0])}."
            )
        step = network.steps()[0 if len(layers) > 1 else -1]
        results = []
        for finest, maps in zip(first.stacks, last.stacks, strict=True):
            shape = tuple(n * step for n in finest.shape[2:])
            if self.spatial_shape_ and code_shape(self.spatial_shape_, step) == finest.shape[2:]:
                shape = self.spatial_shape_
            results.append(self._intake().balance(network.decode(as_floats(maps), shape), 1))
        like = replace(last, channel_axis=self.channel_axis, is_flat=self.flat_input_)
        return like.gather(results)

    def reconstruct(self, X: Any) -> Any:
        """The approximation of ``X`` in its shape and units, baseline restored.

        One thresholding pass selects atoms but does not size them, so they are refitted by least
        squares; with ``link="pool"``, those of the first layer.
        """
        signals = self._read(X)
        return signals.gather(self._map(LayeredCoder.reconstruct, signals))

    def transform(self, X: Any) -> Any:
        """One row of features for each sample: all layers pooled, or the last one flattened."""
        return self._features(self._read(X))

    def _features(self, signals: Signals) -> np.ndarray:
        if self.pooling is None and signals.shape is None:
            raise ValueError(
                "Samples of different sizes give rows of different widths. Use encode or pooling."
            )
        rows = allocate(
            (len(signals), self._count_features(signals.shape)), signals.dtype, _WAY_OUT
        )
        for numbers, part in self._feature_batches(signals):
            rows[numbers] = part
        return rows

    def _feature_batches(self, signals: Signals) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Samples' numbers with their features. Those of one size go together."""
        (signals, order), first = signals.by_shape(), 0
        for part in self._map(LayeredCoder.features, signals):
            yield order[first : (first := first + len(part))], part

    def _count_features(self, shape: Shape | None) -> int:
        if not self.poolings_:
            return math.prod(self._network().map_shapes(shape or self._training_shape())[-1])
        rank, summaries = self.n_spatial_axes_, self._summaries()
        n_pooled = sum(map(len, self.components_)) * count_per_map(self._poolings(), rank)
        return n_pooled + (summaries.n_features(rank) if summaries else 0)

    @property
    def _n_features_out(self) -> int:
        return self._count_features(None)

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
        self.plans_ = [
            (list(map(tuple, p.banks)), p.atom_shape, p.stride, p.penalty) for p in plans
        ]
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
        sample = signals.by_shape()[0].draw(
            self.baseline_size_, unsupervised.TRAINING_POSITIONS, rng
        )
        seed, progress = int(rng.integers(2**31)), self._progress("Learning layers")
        learned = learn(self._settings(plans, max_rounds), sample, seed, self._mapper(), progress)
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
        self.channel_scales_, summaries = self._cached(fit_summaries)(
            self._intake(), whole, most, seed
        )
        self.summaries_ = tuple(summaries)

    def _cached(self, function: Callable[..., Any], *ignored: str) -> Callable[..., Any]:
        memory = self.memory if isinstance(self.memory, joblib.Memory | None) else str(self.memory)
        return check_memory(memory).cache(function, ignore=list(ignored))

    def _keep_thresholds(self, thresholds: list[np.ndarray]) -> None:
        self.thresholds_ = thresholds
        self.beta_ = np.array([np.median(thresholds) for thresholds in self.thresholds_])

    def _check_strides(self, signals: Signals) -> None:
        step = math.prod(self.strides_)
        learns_by_lasso = self.dictionaries is None and not self.whiten_
        by_lasso = learns_by_lasso or self.pursuit == "basis_pursuit"
        if by_lasso and self.boundary == "circular" and np.mod(signals.shapes, step).any():
            raise ValueError(
                f'With boundary="circular" the lasso needs sizes that are multiples of {step}, '
                "the product of stride. Crop the samples, or use the zero boundary."
            )

    def _keep_atoms(self, atoms: list[np.ndarray]) -> None:
        first = channels_back(self._intake().balance(atoms[0], 1), self.channel_axis)
        self.components_ = [np.array(first, order="C"), *map(np.array, atoms[1:])]

    def _network(self) -> Network:
        first = self._intake().balance(channels_first(self.components_[0], self.channel_axis))
        atoms = [first, *self.components_[1:]]
        dictionaries = map(Dictionary, atoms, itertools.repeat(self.boundary), self.strides_)
        penalties = map(PENALTIES[self.threshold], self.thresholds_)
        links = [Link(), *(link_after(own, self.link_, self.boundary) for own in self.spreads_)]
        return Network(list(map(Layer, dictionaries, penalties, links, self.spreads_)))

    def _intake(self) -> Intake:
        return Intake(self.baseline_, self.baseline_size_, self.boundary, self.channel_scales_)

    def _poolings(self) -> list[Pooling]:
        return [Pooling(*fields) for fields in self.poolings_]

    def _summaries(self) -> Summaries | None:
        return None if self.summaries_ is None else Summaries(*self.summaries_)

    def _pursuit_limit(self) -> int | None:
        """The iterations that the parameters ask of the pursuit."""
        raise NotImplementedError

    def _coder(self) -> LayeredCoder:
        network, limit = self._network(), self._pursuit_limit()
        if self.pursuit == "basis_pursuit":
            limit = limit if limit and self.dictionaries is not None else MAX_ROUNDS
        iterated = network.layers if self.pursuit.startswith("ml_") else []
        return LayeredCoder(
            network=network,
            poolings=self._poolings(),
            pursuit=self.pursuit,
            tol=self.tol,
            n_iterations=limit or _PURSUIT_ITERATIONS,
            steps=[safe_step(layer.dictionary) for layer in iterated],
            intake=self._intake(),
            summaries=self._summaries(),
            poses=poses(self.invariance_, self.n_spatial_axes_),
        )

    def _read(self, X: Any) -> Signals:
        signals = super()._read(X)
        self._check_strides(signals)
        return signals

    def _map(self, method: Callable[..., Any], signals: Signals) -> Iterator[Any]:
        coder = self._coder()
        if self.pursuit != "thresholding" or method is LayeredCoder.reconstruct:
            size = sum(map(math.prod, coder.network.map_shapes(signals.largest_shape)))
            way_out = "Only pooled thresholding works tile by tile: cut the sample up."
            check_fits((4, size), signals.dtype, way_out)
        limit = min(BATCH_POSITIONS, coder.network.block_positions(signals.rank, _BATCH_CODES))
        results = self._mapper("Coding")(partial(method, coder), signals.batches(limit))
        return then_warn(results, self.tol, self.beta)
