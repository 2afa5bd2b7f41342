"""The pursuits of the multi-layer model, as a fitted layered estimator runs them on one batch."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._ops.arrays import as_floats
from ..._ops.baseline import baseline_reach, split_raw
from ..._ops.geometry import Shape
from ..._ops.pooling import Pooling
from ..._ops.threads import Runner
from ..._problem.data_terms import SquaredError
from ..._problem.operators import Chain, Mask
from ..._problem.penalties import lasso_penalty
from ..._problem.solvers import Factor, fit_gain, nearest_image, proximal_descent
from ..report import Report, has_nonzero, make_report
from ..sparse.lasso import solve_lasso
from .features import pool_codes, pooled_forward
from .network import Maps, Network

_REFIT_STEPS = 12  # of conjugate gradients, each of which costs two passes


class LayeredCoder(NamedTuple):
    """Small enough to send to any worker. Whatever codes a batch also gives a `Report`."""

    network: Network
    pooling: Pooling | None
    pursuit: str
    tol: float
    n_iterations: int
    steps: list[float]  # of ML-ISTA and ML-FISTA
    baseline: str | None
    baseline_size: Shape

    def detail(self, batch: np.ndarray) -> np.ndarray:
        return self._split(batch)[0]

    def encode(self, run: Runner, job: tuple[np.ndarray, ...]) -> Report:
        """Write the maps of ``job[0]`` into the other arrays of ``job``."""
        batch, *out = job
        return self._pursue(self.detail(batch).astype(out[0].dtype, copy=False), run, out)[1]

    def features(self, batch: np.ndarray, run: Runner) -> tuple[np.ndarray, Report]:
        if self.pooling is not None and self.pursuit == "thresholding":
            reach = baseline_reach(self.baseline_size)
            rows = pooled_forward(self.network, self.pooling, batch, self.detail, reach, run)
            return rows, make_report(batch, bool(rows.max() > 1e-6))
        codes, report = self._pursue(self.detail(batch), run)
        if self.pooling is None:
            return codes[-1].reshape(len(batch), -1), report
        return pool_codes(self.network, self.pooling, batch.shape[2:], codes), report

    def reconstruct(self, batch: np.ndarray, run: Runner) -> tuple[np.ndarray, Report]:
        detail, baseline = self._split(batch)
        if self.pursuit == "thresholding" or (self.steps and self.n_iterations == 1):
            approximation = self._refit(detail)
            return approximation + baseline, make_report(batch, has_nonzero(approximation))
        codes, report = self._pursue(detail, run)
        return self.network.decode(codes[-1], batch.shape[2:]) + baseline, report

    def _split(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray | int]:
        boundary = self.network.layers[0].dictionary.boundary
        return split_raw(as_floats(batch), self.baseline_size, boundary, self.baseline)

    def _pursue(
        self, detail: np.ndarray, run: Runner, out: Sequence[np.ndarray] = ()
    ) -> tuple[Maps, Report]:
        gap = 0.0
        if self.pursuit == "thresholding":
            codes, out = self.network.forward(detail, out, run), ()
        elif self.pursuit == "basis_pursuit":
            codes, gap = self._basis_pursuit(detail, run)
        else:
            codes = self._multi_layer_ista(detail)
        for target, maps in zip(out, codes, strict=False):
            target[...] = maps
        return codes, make_report(detail, has_nonzero(codes[-1]), gap)

    def _basis_pursuit(self, signals: np.ndarray, run: Runner) -> tuple[Maps, float]:
        """A lasso at each layer. Also returns the worst relative duality gap."""
        codes, gap = [signals], 0.0
        for dictionary, penalty, *_ in self.network.layers:
            lasso = lasso_penalty(float(penalty.beta[0]), penalty.positive)
            solution = solve_lasso(dictionary, codes[-1], lasso, self.tol, self.n_iterations, run)
            codes.append(solution.codes.to_maps())
            gap = max(gap, solution.worst_gap)
        return codes[1:], gap

    def _multi_layer_ista(self, signals: np.ndarray) -> Maps:
        """ML-ISTA or ML-FISTA on ``½‖x − D₁⋯D_K Γ_K‖² + Σ β_i‖Γ_i‖₁``.

        The first iterate takes unit steps from zero, which is the forward pass. Unit steps diverge
        from there, so that iterate is rescaled and the later ones take the safe ``steps``.
        """
        network, shape, is_fista = self.network, signals.shape[2:], self.pursuit == "ml_fista"
        codes, n_more = network.forward(signals), self.n_iterations - 1
        if not n_more:
            return codes
        start = fit_gain(codes[-1], network.decode(codes[-1], shape), signals)
        penalties = [layer.penalty for layer in network.layers]
        factors = list(map(Factor, network.dictionaries(shape), penalties, self.steps))
        return proximal_descent(SquaredError(signals), factors, start, n_more, is_fista)

    def _refit(self, signals: np.ndarray) -> np.ndarray:
        """The least-squares approximation by the atoms that the forward pass keeps.

        Overlapping atoms count a feature many times over, so ``D·P_β(Dᵀx)`` itself is none. Only
        the layers before any pooling take part.
        """
        unpooled = itertools.takewhile(lambda layer: layer.link.stride == 1, self.network.layers)
        linear = Network(list(unpooled))
        support = Mask(linear.forward(signals)[-1] != 0)
        operator = Chain(linear.dictionaries(signals.shape[2:]))
        return nearest_image(operator, support, signals, _REFIT_STEPS)
