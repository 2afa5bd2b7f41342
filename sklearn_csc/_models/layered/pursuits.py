"""The pursuits of the multi-layer model, as a fitted layered estimator runs them on one batch."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._ops.arrays import compute_dtype
from ..._ops.pooling import Pooling
from ..._ops.symmetry import Pose
from ..._ops.threads import Runner
from ..._problem.data_terms import SquaredError
from ..._problem.operators import Chain, Mask
from ..._problem.penalties import lasso_penalty
from ..._problem.solvers import Factor, Iteration, fit_gain, nearest_image, proximal_descent
from ..report import Report, has_nonzero, make_report
from ..sparse.lasso import solve_lasso
from .features import pool_codes, pooled_forward, to_rows
from .intake import Intake, gains
from .network import Maps, Network, Record
from .summaries import Summaries

_REFIT_STEPS = 12  # of conjugate gradients, each of which costs two passes


class Tape(NamedTuple):
    """Receives what backpropagation needs."""

    records: list[Record]
    iterations: list[Iteration]


class LayeredCoder(NamedTuple):
    """Small enough to send to any worker. Whatever codes a batch also gives a `Report`."""

    network: Network
    poolings: Sequence[Pooling]  # none flattens the last layer
    pursuit: str
    tol: float
    n_iterations: int
    steps: list[float]  # of ML-ISTA and ML-FISTA
    intake: Intake
    summaries: Summaries | None
    poses: Sequence[Pose]

    def encode(self, run: Runner, job: tuple[np.ndarray, ...]) -> Report:
        """Write the maps of ``job[0]`` into the other arrays of ``job``."""
        batch, *out = job
        detail = self.intake.split(batch)[0].astype(out[0].dtype, copy=False)
        return self.pursue(detail, run, out)[1]

    def features(self, batch: np.ndarray, run: Runner) -> tuple[np.ndarray, Report]:
        """The mean over the poses."""
        rows, report = self._features(batch, run)
        for pose in self.poses[1:]:
            rows += self._features(pose.apply(batch), run)[0]
        return rows if len(self.poses) == 1 else rows / len(self.poses), report

    def summarise(self, batch: np.ndarray, loudness: np.ndarray | None) -> np.ndarray:
        """The features that follow those of the maps."""
        if self.summaries is None or loudness is None or self.intake.scales is None:
            return np.empty((len(batch), 0))
        return self.summaries.features(batch, loudness, self.intake.scales)

    def reconstruct(self, batch: np.ndarray, run: Runner) -> tuple[np.ndarray, Report]:
        detail, baseline = self.intake.split(batch)
        if self.pursuit == "thresholding" or (self.steps and self.n_iterations == 1):
            approximation = self._refit(detail)
            report = make_report(batch, has_nonzero(approximation))
        else:
            codes, report = self.pursue(detail, run)
            approximation = self.network.decode(codes[-1], batch.shape[2:])
        return self.intake.balance(approximation, 1) + baseline, report

    def _features(self, batch: np.ndarray, run: Runner) -> tuple[np.ndarray, Report]:
        if self.poolings and self.pursuit == "thresholding":
            rows, loudness = self._pool_by_tiles(batch, run)
            report = make_report(batch, bool(rows.max() > 1e-6))
        else:
            detail, loudness = self.intake.prepare(batch)
            codes, report = self.pursue(detail, run)
            rows = codes[-1].reshape(len(batch), -1)
            if self.poolings:
                rows = to_rows(pool_codes(self.network, self.poolings, batch.shape[2:], codes))
        if self.summaries is None:
            return rows, report
        parts = rows, self.summarise(batch, loudness)
        return np.hstack(parts, dtype=compute_dtype(batch.dtype)), report

    def _pool_by_tiles(
        self, batch: np.ndarray, run: Runner
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """The maps' features, and the samples' relative loudness."""
        regions = self.intake.regions(batch, self.network.reach(), self.network.steps()[-1])
        loudness, unit = self.intake.relative_loudness(regions), self.intake.usual_loudness
        divisors = np.ones(len(batch)) if loudness is None else gains(loudness) * unit
        # Counts of winners gain nothing from double precision, and without a unit need no range.
        is_counted = any(pooling.n_rivals > 1 for pooling in self.poolings)
        dtype = np.dtype(np.float32) if is_counted else compute_dtype(batch.dtype)
        network, shape = self.network.in_unit(unit), batch.shape[2:]
        return pooled_forward(
            network, self.poolings, regions, divisors, shape, dtype, run
        ), loudness

    def pursue(
        self,
        detail: np.ndarray,
        run: Runner,
        out: Sequence[np.ndarray] = (),
        tape: Tape | None = None,
    ) -> tuple[Maps, Report]:
        """The codes of each layer. All but basis pursuit write to a ``tape``."""
        gap, records = 0.0, tape.records if tape else None
        if self.pursuit == "thresholding":
            codes, out = self.network.forward(detail, out, run, records), ()
        elif self.pursuit == "basis_pursuit":
            codes, gap = self._basis_pursuit(detail, run)
        else:
            codes = self._multi_layer_ista(detail, tape)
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

    def _multi_layer_ista(self, signals: np.ndarray, tape: Tape | None) -> Maps:
        """ML-ISTA or ML-FISTA on ``½‖x − D₁⋯D_K Γ_K‖² + Σ β_i‖Γ_i‖₁``.

        The first iterate takes unit steps from zero, which is the forward pass. Unit steps diverge
        from there, so that iterate is rescaled and the later ones take the safe ``steps``.
        """
        network, shape, is_fista = self.network, signals.shape[2:], self.pursuit == "ml_fista"
        records, iterations = tape or (None, None)
        codes, n_more = network.forward(signals, records=records), self.n_iterations - 1
        if not n_more:
            return codes
        start = fit_gain(codes[-1], network.decode(codes[-1], shape), signals)
        penalties = [layer.penalty for layer in network.layers]
        factors = list(map(Factor, network.dictionaries(shape), penalties, self.steps))
        return proximal_descent(SquaredError(signals), factors, start, n_more, is_fista, iterations)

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
