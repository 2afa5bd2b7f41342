"""The pursuits of the multi-layer model, as a fitted layered estimator runs them on one batch."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._ops import pieces
from ..._ops.arrays import compute_dtype
from ..._ops.baseline import baseline_reach
from ..._ops.geometry import Shape
from ..._ops.pieces import Piece, overview, piece_tiles
from ..._ops.pooling import Pooling
from ..._ops.stores import Stored, Unread
from ..._ops.symmetry import Pose
from ..._ops.threads import Runner
from ..._ops.tiles import Tile
from ..._problem.data_terms import SquaredError
from ..._problem.operators import Chain, Mask
from ..._problem.penalties import lasso_penalty
from ..._problem.solvers import (
    Factor,
    Iteration,
    gain_products,
    nearest_image,
    proximal_descent,
    sample_ratios,
)
from ..report import Report, has_nonzero, make_report
from ..sparse.lasso import solve_lasso
from .features import Pursuit, pool_codes, pooled_forward, to_rows
from .intake import Intake, gains
from .network import Maps, Network, Record
from .summaries import Summaries

_REFIT_STEPS = 12  # of conjugate gradients, each of which costs two passes
_PURSUIT_CODES = 1 << 24  # 64 MB of float32, of which a pursuit holds several copies
_FELT_PASSES = 7  # all those of four iterations


class Tape(NamedTuple):
    """Receives what backpropagation needs."""

    records: list[Record]
    iterations: list[Iteration]


class LayeredCoder(NamedTuple):
    """Small enough to send to any worker. Whatever codes a batch also gives a `Report`."""

    network: Network
    poolings: Sequence[Pooling]  # none flattens the last layer
    pursuit: str
    tol: float | None
    n_iterations: int
    steps: list[float]  # of ML-ISTA and ML-FISTA
    intake: Intake
    summaries: Summaries | None
    poses: Sequence[Pose]
    start_products: np.ndarray | None = None  # for ML-ISTA's gain, if a sample's tiles share it

    @property
    def whole_positions(self) -> int:
        """The most whose maps a pursuit or a refit holds at once."""
        return self.network.block_positions(len(self.intake.baseline_size), _PURSUIT_CODES)

    def tiles(self, shape: Shape) -> list[Tile]:
        """The pieces in which a sample of shape ``(C, *spatial)`` is reconstructed."""
        coder = self._for_reconstructing()
        halos = tuple(np.add(coder._halos(), baseline_reach(self.intake.baseline_size)).tolist())
        spacing = coder.network.steps()[-1], self.network.wraps
        return piece_tiles(shape, halos, *spacing, coder.whole_positions)

    def gain_products(self, piece: Piece, run: Runner, divisor: float = 1.0) -> np.ndarray:
        """Of the forward pass, in the piece's own box."""
        detail = self.intake.split(piece.read())[0] / divisor
        decoded = self.network.decode(self.network.forward(detail)[-1], detail.shape[2:])
        return gain_products(piece.kept(decoded), piece.kept(detail))

    def encode(self, run: Runner, job: tuple[np.ndarray, ...]) -> Report:
        """Write the maps of ``job[0]`` into the other arrays of ``job``."""
        batch, *out = job
        detail = self.intake.split(np.asarray(batch))[0].astype(out[0].dtype, copy=False)
        return self.pursue(detail, run, out)[1]

    def features(self, batch: Unread, run: Runner) -> tuple[np.ndarray, Report]:
        """The mean over the poses. A huge sample in a store is read a region at a time."""
        if not (self.poolings and isinstance(batch, Stored) and batch.size > pieces.PIECE_VALUES):
            batch = np.asarray(batch)
        rows, report = self._features(batch, run)
        for pose in self.poses[1:]:
            rows += self._features(pose.apply(batch), run)[0]
        return rows if len(self.poses) == 1 else rows / len(self.poses), report

    def summarise(self, batch: np.ndarray, loudness: np.ndarray | None) -> np.ndarray:
        """The features that follow those of the maps."""
        if self.summaries is None or loudness is None or self.intake.scales is None:
            return np.empty((len(batch), 0))
        return self.summaries.features(batch, loudness, self.intake.scales)

    def reconstruct(self, piece: Piece, run: Runner) -> tuple[np.ndarray, Report]:
        detail, baseline = self.intake.split(batch := piece.read())
        coder = self._for_reconstructing()
        tile = piece.tile.narrowed(coder._halos(), coder.network.steps()[-1])
        detail = tile.take(detail)  # the rest of the halo served the baseline
        if self._is_one_pass:
            approximation = coder._refit(detail)
            report = make_report(batch, has_nonzero(approximation))
        else:
            codes, report = self._replace(start_products=piece.known).pursue(detail, run)
            approximation = self.network.decode(codes[-1], detail.shape[2:])
        baseline = piece.kept(np.broadcast_to(baseline, batch.shape))
        return self.intake.balance(approximation[:, :, *tile.kept], 1) + baseline, report

    @property
    def _is_one_pass(self) -> bool:
        return self.pursuit == "thresholding" or (bool(self.steps) and self.n_iterations == 1)

    def _for_reconstructing(self) -> LayeredCoder:
        """After one pass, only the layers before any pooling take part."""
        unpooled = itertools.takewhile(lambda layer: layer.link.stride == 1, self.network.layers)
        return self._replace(network=Network(list(unpooled))) if self._is_one_pass else self

    def _features(self, batch: np.ndarray, run: Runner) -> tuple[np.ndarray, Report]:
        is_huge = math.prod(batch.shape[2:]) > self.whole_positions
        if self.poolings and (self.pursuit == "thresholding" or is_huge):
            rows, loudness, gap = self._pool_by_tiles(batch, run)
            has_codes = bool(rows.max() > 1e-6)
            report = make_report(overview(batch, batch.shape[1:]), has_codes, gap)
        else:
            detail, loudness = self.intake.prepare(np.asarray(batch))
            codes, report = self.pursue(detail, run)
            rows = codes[-1].reshape(len(batch), -1)
            if self.poolings:
                rows = to_rows(pool_codes(self.network, self.poolings, batch.shape[2:], codes))
        if self.summaries is None:
            return rows, report
        parts = rows, self.summarise(batch, loudness)
        return np.hstack(parts, dtype=compute_dtype(batch.dtype)), report

    def _pool_by_tiles(
        self, batch: Unread, run: Runner
    ) -> tuple[np.ndarray, np.ndarray | None, float]:
        """The maps' features, the samples' relative loudness, and the worst gap of a lasso."""
        is_one_pass = self.pursuit == "thresholding"
        halos = self.network.reach() if is_one_pass else self._halos()
        regions = self.intake.regions(batch, halos, self.network.steps()[-1])
        loudness, unit = self.intake.relative_loudness(regions), self.intake.usual_loudness
        divisors = np.ones(len(batch)) if loudness is None else gains(loudness) * unit
        # Counts of winners gain nothing from double precision, and without a unit need no range.
        is_counted = is_one_pass and any(pooling.n_rivals > 1 for pooling in self.poolings)
        dtype = np.dtype(np.float32) if is_counted else compute_dtype(batch.dtype)
        coder, gaps = self._replace(network=self.network.in_unit(unit)), [0.0]
        if self.steps:
            cut = (
                Piece(t.cut(batch), slice(1), batch.shape[2:], t)
                for t in self.tiles(batch.shape[1:])
            )
            products = [coder.gain_products(piece, run, divisors.item()) for piece in cut]
            coder = coder._replace(start_products=np.sum(products, axis=0))

        def code(part: np.ndarray) -> Maps:
            codes, report = coder.pursue(part, run)
            gaps.append(report.gap)
            return codes

        pursuit = None if is_one_pass else Pursuit(code, halos, self.whole_positions)
        settings = self.poolings, regions, divisors, batch.shape[2:], dtype
        return pooled_forward(coder.network, *settings, run, pursuit), loudness, max(gaps)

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
        if (products := self.start_products) is None:
            products = gain_products(network.decode(codes[-1], shape), signals)
        start = codes[-1] * sample_ratios(codes[-1], *products)
        penalties = [layer.penalty for layer in network.layers]
        factors = list(map(Factor, network.dictionaries(shape), penalties, self.steps, strict=True))
        return proximal_descent(SquaredError(signals), factors, start, n_more, is_fista, iterations)

    def _halos(self) -> Shape:
        """Each iteration goes down and up through the layers, but what it carries soon fades."""
        return tuple(_FELT_PASSES * reach for reach in self.network.reach())

    def _refit(self, signals: np.ndarray) -> np.ndarray:
        """The least-squares approximation by the atoms that the forward pass keeps.

        Overlapping atoms count a feature many times over, so ``D·P_β(Dᵀx)`` itself is none.
        """
        support = Mask(self.network.forward(signals)[-1] != 0)
        operator = Chain(self.network.dictionaries(signals.shape[2:]))
        return nearest_image(operator, support, signals, _REFIT_STEPS)
