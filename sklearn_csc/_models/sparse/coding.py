"""What a fitted `ConvSparseCoder` does to one batch. Small enough to send to any worker."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._ops.arrays import as_floats, compute_dtype
from ..._ops.baseline import split_raw
from ..._ops.convolution import atom_norms, unit_norm
from ..._ops.sparse import Codes
from ..._ops.threads import Runner
from ..._ops.tiles import Tile, corner, map_tiles, split_tiles
from ..._problem.operators import Dictionary
from ..._problem.penalties import L1
from ..._problem.solvers import fit_gain
from ..events.recordings import HALO, TILE_VALUES
from ..events.survey import Background, examine_batch
from ..report import Report, make_report
from .gaps import improve_gaps
from .greedy import Limits, solve_greedily
from .lasso import solve_by_tiles
from .variants import Variant, split_despiked
from .working_set import synthesise_sparse

Preparer = Callable[[np.ndarray], np.ndarray]
POOLINGS = {"mean": np.add, "max": np.maximum}
_HIDDEN_SHARE = 0.1  # few enough to leave the codes much as they were
_TILE_CODES = 1 << 22  # 16 MB of dense float32 maps at a time


class BatchCoder(NamedTuple):
    """Each public method returns its result and a `Report`."""

    dictionary: Dictionary  # as it is seen, so that the variant has no blur
    variant: Variant
    algorithm: str
    penalty: L1  # of zero, for OMP
    tol: float
    max_rounds: int
    limits: Limits
    baseline: str | None
    background: Background | None  # if the error is weighed by it. The penalty is then relative.

    def codes(self, batch: np.ndarray, run: Runner) -> tuple[Codes, Report]:
        if self.background is not None:
            return self._weigh(batch, None, run)
        return self._solve(batch, lambda part: self._split(part, run)[0], run)

    def rows(self, batch: np.ndarray, run: Runner) -> tuple[sparse.csr_matrix, Report]:
        codes, report = self.codes(batch, run)
        return codes.to_rows(), report

    def pool(self, batch: np.ndarray, run: Runner, how: str) -> tuple[np.ndarray, Report]:
        codes, report = self.codes(batch, run)
        pooled = np.zeros(codes.shape[:2], codes.values.dtype)
        POOLINGS[how].at(pooled, (codes.samples, codes.atoms), np.abs(codes.values))
        return pooled / (math.prod(codes.shape[2:]) if how == "mean" else 1), report

    def reconstruct(self, batch: np.ndarray, run: Runner) -> tuple[np.ndarray, Report]:
        model, baseline, report = self._approximate(batch, run)
        model += baseline
        if self.baseline is not None and batch.dtype.kind == "f" and np.isnan(batch.min()):
            limit = self.variant.cutoff * (self.penalty.beta or 1)
            tamed = np.clip(batch, model - limit, model + limit)
            improve_gaps(tamed, model, lambda fewer: np.add(*self._approximate(fewer, run)[:2]))
        return model, report

    def prediction_error(
        self, batch: np.ndarray, run: Runner
    ) -> tuple[tuple[float, float], Report]:
        """The squared error on hidden values, and their energy."""
        order = np.random.default_rng(0).permutation(batch[0].size).reshape(batch.shape[1:])
        hidden = order < math.ceil(_HIDDEN_SHARE * order.size)
        approximation, baseline, report = self._approximate(
            np.where(hidden, np.nan, as_floats(batch)), run
        )
        truth = (batch - baseline)[:, hidden].astype(float)
        return (np.nansum((truth - approximation[:, hidden]) ** 2), np.nansum(truth**2)), report

    def _split(self, batch: np.ndarray, run: Runner) -> tuple[np.ndarray, np.ndarray | int]:
        split = split_despiked if self.variant.is_robust else split_raw
        return split(
            as_floats(batch),
            self.dictionary.atom_shape,
            self.dictionary.boundary,
            self.baseline,
            run,
        )

    def _weigh(
        self, batch: np.ndarray, parts: np.ndarray | None, run: Runner
    ) -> tuple[Codes, Report]:
        """Code whitened recordings with whitened atoms, and return to the data's own units.

        ``parts`` receives the detail and the baseline.
        """
        atoms, (size,) = self.dictionary.atoms, self.dictionary.atom_shape

        def code_tile(part: np.ndarray, tile: Tile) -> tuple[Codes, float]:
            recording = examine_batch(as_floats(part), atoms, self.background)
            (detail, baseline), whitener = recording.split(), recording.whitener
            if parts is not None:
                pair = np.where(recording.missing, np.nan, detail), baseline
                parts[..., tile.inner[0]] = np.stack(pair)[..., tile.kept[0]]
            scales, whitened = recording.scales(), whitener.forward(atoms)
            coder = self._replace(dictionary=Dictionary(unit_norm(whitened)))
            codes, report = coder._solve(recording.whiten(detail) / scales, np.asarray, run)
            factors = (
                scales[codes.samples, 0, codes.positions[:, 0]] / atom_norms(whitened)[codes.atoms]
            )
            codes = codes._replace(values=(codes.values * factors).astype(detail.dtype))
            placed = codes.shifted(np.array([-whitener.order // 2]))
            return placed.inside(tile.kept).shifted(corner(tile.outer)), report.gap

        tiles = split_tiles(batch.shape[2:], TILE_VALUES // batch.shape[1], HALO * size)
        found, gaps = zip(*map_tiles(code_tile, batch, tiles), strict=True)
        codes = Codes.join(list(found), batch.shape[2:])
        return codes, make_report(batch, len(codes.values) > 0, max(gaps))

    def _solve(self, batch: np.ndarray, prepare: Preparer, run: Runner) -> tuple[Codes, Report]:
        """Code ``prepare(batch)``. The lasso prepares a huge sample one tile at a time."""
        gap = 0.0
        if self.algorithm == "lasso":
            settings = self.penalty, self.tol, self.max_rounds
            dictionary, ridges = self.variant.as_lasso(self.dictionary, self.penalty.positive)
            codes, gap = solve_by_tiles(dictionary, batch, prepare, *settings, run, ridges)
            codes = codes.of_first_atoms(len(self.dictionary.atoms))
        elif self.algorithm == "threshold":
            codes = self._threshold(np.nan_to_num(prepare(batch)), run)
            codes = codes._replace(values=codes.values / (1 + self.variant.ridge))
        else:
            codes = solve_greedily(self.dictionary, prepare(batch), self.limits, run=run)
        return codes, make_report(batch, len(codes.values) > 0, gap)

    def _threshold(self, detail: np.ndarray, run: Runner) -> Codes:
        dictionary, shape = self.dictionary, detail.shape[2:]

        def code_tile(part: np.ndarray, tile: Tile) -> Codes:
            return Codes.from_maps(dictionary.respond(part, self.penalty)).kept_by(tile)

        limit = _TILE_CODES // len(dictionary.atoms)
        tiles = split_tiles(shape, limit, dictionary.reach, wraps=dictionary.wraps)
        return Codes.join(map_tiles(code_tile, detail, tiles, run), shape)

    def _approximate(
        self, batch: np.ndarray, run: Runner
    ) -> tuple[np.ndarray, np.ndarray | int, Report]:
        """``D z`` and the baseline."""
        if self.background is None:
            detail, baseline = self._split(batch, run)
            codes, report = self._solve(detail, np.asarray, run)
        else:
            detail, baseline = parts = np.empty((2, *batch.shape), compute_dtype(batch.dtype))
            codes, report = self._weigh(batch, parts, run)
        approximation = synthesise_sparse(self.dictionary, codes, detail.shape[2:])
        if self.algorithm == "threshold":  # overlapping atoms count a feature many times over
            seen = np.where(np.isnan(detail), 0, approximation)
            approximation = fit_gain(approximation, seen, np.nan_to_num(detail))
        return approximation, baseline, report


def decode_batch(dictionary: Dictionary, batch: Any, run: Runner) -> np.ndarray:
    """``D z`` for dense maps, or for rows paired with the shape of one sample's maps."""
    if isinstance(batch, tuple):
        rows, shape = batch[0], (batch[0].shape[0], *batch[1])
        if sparse.issparse(rows):
            return synthesise_sparse(dictionary, Codes.from_rows(rows, shape), shape[2:])
        batch = rows.reshape(shape)
    return dictionary.forward(as_floats(batch))
