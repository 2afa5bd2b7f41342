"""What a fitted `ConvSparseCoder` does to one batch. Small enough to send to any worker."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._ops.arrays import as_floats
from ..._ops.baseline import block_peaks, find_artefacts, split_raw, usual_largest
from ..._ops.sparse import Codes
from ..._ops.threads import Runner
from ..._ops.tiles import Tile, map_tiles, split_tiles
from ..._problem.operators import Dictionary
from ..._problem.penalties import L1
from ..._problem.solvers import fit_gain
from ..report import Report, make_report
from .events import merge_events
from .greedy import Limits, solve_greedily
from .lasso import solve_by_tiles
from .working_set import synthesise_sparse

Preparer = Callable[[np.ndarray], np.ndarray]
POOLINGS = {"mean": np.add, "max": np.maximum}
_HIDDEN_SHARE = 0.1  # few enough to leave the codes much as they were
_TILE_CODES = 1 << 22  # 16 MB of dense float32 maps at a time


class BatchCoder(NamedTuple):
    """Each public method returns its result and a `Report`."""

    dictionary: Dictionary
    algorithm: str
    penalty: L1  # of zero, for OMP
    tol: float
    max_rounds: int
    limits: Limits
    baseline: str | None

    def codes(self, batch: np.ndarray, run: Runner) -> tuple[Codes, Report]:
        return self._solve(batch, partial(self._detail, run=run), run)

    def rows(self, batch: np.ndarray, run: Runner) -> tuple[sparse.csr_matrix, Report]:
        codes, report = self.codes(batch, run)
        return codes.to_rows(), report

    def pool(self, batch: np.ndarray, run: Runner, how: str) -> tuple[np.ndarray, Report]:
        codes, report = self.codes(batch, run)
        pooled = np.zeros(codes.shape[:2], codes.values.dtype)
        POOLINGS[how].at(pooled, (codes.samples, codes.atoms), np.abs(codes.values))
        return pooled / (math.prod(codes.shape[2:]) if how == "mean" else 1), report

    def reconstruct(self, batch: np.ndarray, run: Runner) -> tuple[np.ndarray, Report]:
        detail, baseline = self._split(batch, run)
        approximation, report = self._approximate(detail, run)
        approximation += baseline
        return approximation, report

    def events(
        self, batch: np.ndarray, run: Runner, usual_peak: float, least: float | None
    ) -> tuple[Codes, Report]:
        atoms = self.dictionary.atoms

        def without_artefacts(part: np.ndarray) -> np.ndarray:
            detail = self._detail(part, run)
            peaks = np.maximum(usual_peak, usual_largest(block_peaks(detail, atoms.shape[2:])))
            spikes = find_artefacts(detail, peaks)
            return detail if spikes is None else np.where(spikes, np.nan, detail)

        codes, report = self._solve(batch, without_artefacts, run)
        # Thresholded neighbours repeat one response; those of a solver share it.
        events = merge_events(codes, self.dictionary, self.algorithm != "threshold")
        events = events._replace(values=self.penalty.unshrink(events.values))
        is_strong = np.abs(events.values) >= (2 * self.penalty.beta if least is None else least)
        return events.select(is_strong), report

    def prediction_error(
        self, batch: np.ndarray, run: Runner
    ) -> tuple[tuple[float, float], Report]:
        """The squared error on hidden values, and their energy."""
        order = np.random.default_rng(0).permutation(batch[0].size).reshape(batch.shape[1:])
        hidden = order < math.ceil(_HIDDEN_SHARE * order.size)
        detail, baseline = self._split(np.where(hidden, np.nan, as_floats(batch)), run)
        approximation, report = self._approximate(detail, run)
        truth = (batch - baseline)[:, hidden].astype(float)
        return (np.nansum((truth - approximation[:, hidden]) ** 2), np.nansum(truth**2)), report

    def _split(self, batch: np.ndarray, run: Runner) -> tuple[np.ndarray, np.ndarray | int]:
        return split_raw(
            as_floats(batch),
            self.dictionary.atom_shape,
            self.dictionary.boundary,
            self.baseline,
            run,
        )

    def _detail(self, batch: np.ndarray, run: Runner) -> np.ndarray:
        return self._split(batch, run)[0]

    def _solve(self, batch: np.ndarray, prepare: Preparer, run: Runner) -> tuple[Codes, Report]:
        """Code ``prepare(batch)``. The lasso prepares a huge sample one tile at a time."""
        gap = 0.0
        if self.algorithm == "lasso":
            settings = self.penalty, self.tol, self.max_rounds
            codes, gap = solve_by_tiles(self.dictionary, batch, prepare, *settings, run)
        elif self.algorithm == "threshold":
            codes = self._threshold(np.nan_to_num(prepare(batch)), run)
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

    def _approximate(self, detail: np.ndarray, run: Runner) -> tuple[np.ndarray, Report]:
        codes, report = self._solve(detail, np.asarray, run)
        approximation = synthesise_sparse(self.dictionary, codes, detail.shape[2:])
        if self.algorithm == "threshold":  # overlapping atoms count a feature many times over
            seen = np.where(np.isnan(detail), 0, approximation)
            approximation = fit_gain(approximation, seen, np.nan_to_num(detail))
        return approximation, report


def decode_batch(dictionary: Dictionary, batch: Any, run: Runner) -> np.ndarray:
    """``D z`` for dense maps, or for rows paired with the shape of one sample's maps."""
    if isinstance(batch, tuple):
        rows, shape = batch[0], (batch[0].shape[0], *batch[1])
        if sparse.issparse(rows):
            return synthesise_sparse(dictionary, Codes.from_rows(rows, shape), shape[2:])
        batch = rows.reshape(shape)
    return dictionary.forward(as_floats(batch))
