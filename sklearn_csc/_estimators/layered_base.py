"""What a fitted layered transformer or classifier does with samples."""

import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .._inputs.containers import is_sample_list
from .._inputs.memory import allocate, allocate_batches, check_fits
from .._inputs.reading import read_signals
from .._inputs.results import check_out, gather_pieces
from .._inputs.signals import BATCH_POSITIONS, Batches, Signals
from .._models.layered.intake import Intake
from .._models.layered.network import Layer, Link, Network, link_after
from .._models.layered.pursuits import LayeredCoder
from .._models.layered.summaries import Summaries
from .._models.sparse.lasso import MAX_ROUNDS
from .._ops.arrays import as_floats, channels_first
from .._ops.geometry import Shape, code_shape
from .._ops.pieces import with_totals
from .._ops.pooling import Pooling, count_per_map
from .._ops.symmetry import poses
from .._ops.threads import thread_runner
from .._problem.operators import Dictionary
from .._problem.penalties import PENALTIES
from .._problem.solvers import safe_step
from .base import SignalEstimator
from .jobs import count_threads
from .names import NumberedColumns
from .solver_warnings import then_warn, warn_about

_BATCH_CODES = 1 << 23  # a pursuit holds a few copies of a batch's maps
_PURSUIT_ITERATIONS = 50  # a fixed budget, since ML-ISTA has no duality gap to stop at
_WAY_OUT = "Use transform with pooling (there is no sparse_output here), or pass fewer samples."


class LayeredEstimator(NumberedColumns, SignalEstimator):
    """A stack of convolutional dictionaries with a threshold after each."""

    poolings_: list[tuple[Any, ...]]
    summaries_: tuple[Any, ...] | None
    channel_scales_: np.ndarray | None
    plans_: list[tuple[Any, ...]]
    tol: float | str = "auto"  # a parameter only where basis pursuit is

    def encode(self, X: Any) -> list[Any]:
        """``[Γ₁, …, Γ_K]``, each ``(n_samples, K_i, *spatial)``, or a list for mixed sizes."""
        signals = self._read(X)
        coder = self._coder()
        batches = signals.batches()
        shapes = [[(b[0], *s) for s in coder.network.map_shapes(b[2:])] for b in batches.shapes]
        check_fits((sum(math.prod(s) for row in shapes for s in row),), signals.dtype, _WAY_OUT)
        by_layer = map(list, zip(*shapes, strict=True))
        layers = [allocate_batches(own, signals.dtype, _WAY_OUT) for own in by_layer]
        jobs = zip(batches.unread, *(views for _, views in layers), strict=True)
        # The maps are written in place, so threads do this work whatever joblib's backend is.
        with thread_runner(count_threads(self.n_jobs)) as run:
            reports = run(partial(coder.encode, run), jobs)
        warn_about(reports, self._given_tol, self.beta, self._heeds_max_iter)
        return [maps for maps, _ in layers]

    def decode(self, codes: Any) -> Any:
        """``D₁⋯D_K Γ_K``, from the list that `encode` returns or from ``Γ_K`` alone."""
        self._check_fitted()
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
            results.append(
                self._intake().balance(network.decode(as_floats(np.asarray(maps)), shape), 1)
            )
        like = replace(last, channel_axis=self.channel_axis, is_flat=self.flat_input_)
        return like.gather(results)

    def reconstruct(self, X: Any) -> Any:
        """The approximation of ``X`` in its shape and units, baseline restored.

        One thresholding pass selects atoms but does not size them, so they are refitted by least
        squares; with a link, those of the first layer.
        """
        signals = self._read(X)
        check_out(None, signals)
        pieces = self._batches(signals).pieces((coder := self._packed_coder()).tiles)
        pieces = with_totals(pieces, coder.gain_products, self._mapper()) if coder.steps else pieces
        return gather_pieces(signals, pieces, self._map(coder.reconstruct, pieces))

    def transform(self, X: Any) -> Any:
        """One row of features for each sample: all layers pooled, or the last one flattened."""
        return self._features(self._read(X))

    def _features(self, signals: Signals) -> np.ndarray:
        if self.pooling is None and signals.shape is None:
            raise ValueError(
                "Samples of different sizes give rows of different widths. Use encode or pooling."
            )
        shape = len(signals), self._count_features(signals.shape)
        rows = allocate(shape, signals.dtype, _WAY_OUT)
        for numbers, part in self._feature_batches(signals):
            if len(part) == len(rows):
                rows = part
            else:
                rows[numbers] = part
        return rows

    def _feature_batches(self, signals: Signals) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Samples' numbers with their features. Those of one size go together."""
        (signals, order), first = signals.by_shape(), 0
        for part in self._map(self._packed_coder().features, self._batches(signals).unread):
            yield order[first : (first := first + len(part))], part

    def _count_features(self, shape: Shape | None) -> int:
        if not self.poolings_:
            return math.prod(self._network().map_shapes(shape or self._training_shape())[-1])
        rank, summaries = self.n_spatial_axes_, self._summaries()
        n_pooled = sum(map(len, self.components_)) * count_per_map(self._poolings(), rank)
        return n_pooled + (summaries.n_features(rank) if summaries else 0)

    def _count_columns(self) -> int:
        return self._count_features(None)

    def _check_strides(self, signals: Signals) -> None:
        step = math.prod(self.strides_)
        learns_by_lasso = self.dictionaries is None and not self.whiten_
        by_lasso = learns_by_lasso or self.pursuit == "basis_pursuit"
        if by_lasso and self.boundary == "circular" and np.mod(signals.shapes, step).any():
            raise ValueError(
                f'With boundary="circular" the lasso needs sizes that are multiples of {step}, '
                "the product of stride. Crop the samples, or use the zero boundary."
            )

    def _network(self) -> Network:
        first = self._intake().balance(channels_first(self.components_[0], self.channel_axis))
        atoms = [first, *self.components_[1:]]
        dictionaries = map(Dictionary, atoms, itertools.repeat(self.boundary), self.strides_)
        penalties = map(PENALTIES[self.threshold], self.thresholds_)
        links = [Link(), *(link_after(own, self.link_, self.boundary) for own in self.spreads_)]
        parts = dictionaries, penalties, links[:-1], self.spreads_
        return Network(list(map(Layer, *parts, strict=True)))

    def _intake(self) -> Intake:
        return Intake(self.baseline_, self.baseline_size_, self.boundary, self.channel_scales_)

    def _poolings(self) -> list[Pooling]:
        return [Pooling(*fields) for fields in self.poolings_]

    def _summaries(self) -> Summaries | None:
        return None if self.summaries_ is None else Summaries(*self.summaries_)

    def _pursuit_limit(self) -> int | None:
        """The iterations that the parameters ask of the pursuit."""
        raise NotImplementedError

    @property
    def _heeds_max_iter(self) -> bool:
        """Whether it limits the lasso, since there is no learning for it to limit."""
        return self.pursuit == "basis_pursuit" and self.dictionaries is not None

    def _coder(self) -> LayeredCoder:
        network, limit = self._network(), self._pursuit_limit()
        if self.pursuit == "basis_pursuit":
            limit = (self._heeds_max_iter and limit) or MAX_ROUNDS
        iterated = network.layers if self.pursuit.startswith("ml_") else []
        return LayeredCoder(
            network=network,
            poolings=self._poolings(),
            pursuit=self.pursuit,
            tol=self._given_tol,
            n_iterations=limit or _PURSUIT_ITERATIONS,
            steps=[safe_step(layer.dictionary) for layer in iterated],
            intake=self._intake(),
            summaries=self._summaries(),
            poses=poses(self.invariance_, self.n_spatial_axes_),
        )

    def _read(self, X: Any, may_change: Container[str] = ()) -> Signals:
        signals = super()._read(X, may_change)
        self._check_strides(signals)
        return signals

    def _packed_coder(self) -> LayeredCoder:
        coder = self._coder()
        return coder._replace(network=coder.network.packed())

    def _batches(self, signals: Signals) -> Batches:
        limit = self._network().block_positions(signals.rank, _BATCH_CODES)
        return signals.batches(min(BATCH_POSITIONS, limit))

    def _map(self, work: Callable[..., Any], jobs: Sequence[Any]) -> Iterator[Any]:
        results = self._mapper("Coding")(work, jobs)
        return then_warn(results, self._given_tol, self.beta, self._heeds_max_iter)
