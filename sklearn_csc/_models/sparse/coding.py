"""What a fitted `ConvSparseCoder` does to one piece. Small enough to send to any worker."""

import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from ..._ops.arrays import as_floats
from ..._ops.baseline import split_raw
from ..._ops.convolution import atom_norms, unit_norm
from ..._ops.geometry import Shape
from ..._ops.pieces import Piece, piece_tiles
from ..._ops.sparse import Codes
from ..._ops.threads import Mapper, Runner
from ..._ops.tiles import Tile, corner, map_tiles, split_tiles, whole_box
from ..._problem.operators import Dictionary
from ..._problem.penalties import L1
from ..._problem.solvers import gain_products, sample_ratios
from ..events.recordings import HALO, TILE_VALUES
from ..events.survey import Background, examine_batch
from ..report import Report, make_report
from .gaps import improve_gaps
from .greedy import Limits, solve_greedily
from .lasso import solve_lasso
from .seams import Settled, code_in_waves
from .variants import Variant, split_despiked
from .working_set import synthesise_sparse

POOLINGS = {"mean": np.add, "max": np.maximum}
_HIDDEN_SHARE = 0.1  # few enough to leave the codes much as they were
_HIDDEN_PERIOD = 262_139  # a prime, so that the pattern lines up with no axis
_HALOS = (10, 6, 3)  # atoms, by rank: enough for the baseline, and for the codes to forget the cut
_ERROR_SHARE = 0.98  # later tiles change the error along a seam a little
_WHOLE_VECTORS = 16  # positions, on any CPU
_TILE_CODES = 1 << 22  # 16 MB of dense float32 maps at a time


class BatchCoder(NamedTuple):
    """Whatever codes a piece returns its result and a `Report`."""

    dictionary: Dictionary  # as it is seen, so that the variant has no blur
    variant: Variant
    algorithm: str
    penalty: L1  # of zero, for OMP
    tol: float | None
    max_rounds: int
    limits: Limits
    baseline: str | None
    background: Background | None  # if the error is weighed by it. The penalty is then relative.

    def tiles(self, shape: Shape) -> list[Tile]:
        """Of a sample of shape ``(C, *spatial)``."""
        size, wraps = self.dictionary.atom_shape, self.dictionary.wraps
        if self.background is not None:
            return split_tiles(shape[1:], TILE_VALUES // shape[0], HALO * size[0])
        vectors = math.gcd(_WHOLE_VECTORS, shape[-1]) if wraps else _WHOLE_VECTORS
        halos = tuple(_HALOS[len(size) - 1] * n for n in size)
        return piece_tiles(shape, halos, (*[1] * (len(size) - 1), vectors), wraps)

    def all_codes(
        self, pieces: list[Piece], mapper: Mapper, as_rows: bool
    ) -> Iterator[tuple[Any, Report]]:
        """Each batch's `Codes`, or its sparse rows."""
        n_atoms, wraps = len(self.dictionary.atoms), self.dictionary.wraps
        for is_whole, run in itertools.groupby(pieces, lambda piece: piece.is_whole):
            if is_whole:
                yield from mapper(self._rows if as_rows else self._codes, list(run))
                continue
            cut = list(run)
            shapes = {piece.rows.start: piece.shape for piece in cut}
            results = code_in_waves(self._rows, cut, n_atoms, wraps, mapper)
            for shape, (row, report) in zip(shapes.values(), results, strict=True):
                yield row if as_rows else Codes.from_rows(row, (1, n_atoms, *shape)), report

    def pool(self, piece: Piece, run: Runner, how: str) -> tuple[np.ndarray, Report]:
        """The piece's part of each map's mean or greatest magnitude."""
        codes, report = self._codes(piece, run)
        pooled = np.zeros(codes.shape[:2], codes.values.dtype)
        POOLINGS[how].at(pooled, (codes.samples, codes.atoms), np.abs(codes.values))
        pooled = pooled[:, : len(self.dictionary.atoms)]
        return pooled / (math.prod(piece.shape) if how == "mean" else 1), report

    def gain_products(self, piece: Piece, run: Runner, hides: bool = False) -> np.ndarray:
        """Of thresholded codes, in the piece's own box."""
        batch = _hide(piece.read())[0] if hides else piece.read()
        approximation, (detail, _), _ = self._synthesise(batch, run)
        return _products(piece.kept(approximation), piece.kept(detail))

    def reconstruct(self, piece: Piece, run: Runner) -> tuple[np.ndarray, Report]:
        batch = piece.read() if self.baseline is None else piece.read_anchored()
        approximate = partial(self._for(piece)._approximate, run=run, products=piece.known)
        model, baseline, report = approximate(batch)
        model += baseline
        if self.baseline is not None and batch.dtype.kind == "f" and np.isnan(batch.min()):
            limit = self.variant.cutoff * (self.penalty.beta or 1)
            tamed = np.clip(batch, model - limit, model + limit)
            improve_gaps(tamed, model, lambda fewer: np.add(*approximate(fewer)[:2]))
        return piece.kept(model), report

    def prediction_error(self, piece: Piece, run: Runner) -> tuple[tuple[float, float], Report]:
        """The squared error on hidden values, and their energy."""
        rest, hidden = _hide(batch := piece.read())
        approximation, baseline, report = self._for(piece)._approximate(rest, run, piece.known)
        tested = piece.kept(hidden[None])[0]
        truth, guess = (piece.kept(x)[:, tested] for x in (batch - baseline, approximation))
        truth = truth.astype(float)
        return (np.nansum((truth - guess) ** 2), np.nansum(truth**2)), report

    def _for(self, piece: Piece) -> BatchCoder:
        """A tile may leave its share of the sample's error."""
        if self.limits.error is None or piece.is_whole:
            return self
        share = math.prod(s.stop - s.start for s in piece.tile.inner) / math.prod(piece.shape)
        error = self.limits.error * (_ERROR_SHARE * share) ** 0.5
        return self._replace(limits=self.limits._replace(error=error, box=piece.tile.kept))

    def _codes(self, piece: Piece, run: Runner) -> tuple[Codes, Report]:
        """In the sample's own positions. A tile's include the impulses of a robust loss."""
        if self.background is not None:
            codes, _, report = self._weigh(piece.read(), run)
        else:
            detail = self._split(piece.read(), run)[0]
            codes, report = self._for(piece)._solve(detail, run, piece.known)
        if piece.is_whole:
            return codes.of_first_atoms(len(self.dictionary.atoms)), report
        return Codes.join([codes.kept_by(piece.tile)], piece.shape), report

    def _rows(self, piece: Piece, run: Runner) -> tuple[sparse.csr_matrix, Report]:
        codes, report = self._codes(piece, run)
        return codes.to_rows(), report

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
        self, batch: np.ndarray, run: Runner
    ) -> tuple[Codes, tuple[np.ndarray, np.ndarray], Report]:
        """Code whitened recordings with whitened atoms, and return to the data's own units.

        Also returns the detail and the baseline.
        """
        atoms = self.dictionary.atoms
        recording = examine_batch(as_floats(batch), atoms, self.background)
        (detail, baseline), whitener = recording.split(), recording.whitener
        scales, whitened = recording.scales(), whitener.forward(atoms)
        coder = self._replace(dictionary=Dictionary(unit_norm(whitened)))
        codes, report = coder._solve(recording.whiten(detail) / scales, run)
        factors = scales[codes.samples, 0, codes.positions[:, 0]]
        factors = factors / atom_norms(whitened)[codes.atoms]
        codes = codes._replace(values=(codes.values * factors).astype(detail.dtype))
        placed = codes.shifted(np.array([-whitener.order // 2])).inside(whole_box(batch.shape[2:]))
        detail[recording.missing] = np.nan
        report = make_report(batch, len(placed.values) > 0, report.gap)
        return Codes.join([placed], batch.shape[2:]), (detail, baseline), report

    def _solve(
        self, detail: np.ndarray, run: Runner, settled: Settled | None = None
    ) -> tuple[Codes, Report]:
        gap, given = 0.0, settled and (settled.codes, settled.flags())
        if self.algorithm == "lasso":
            settings = self.penalty, self.tol, self.max_rounds
            dictionary, ridges = self.variant.as_lasso(self.dictionary, self.penalty.positive)
            solution = solve_lasso(dictionary, detail, *settings, run, given, ridges)
            codes, gap = solution.codes, solution.worst_gap
        elif self.algorithm == "threshold":
            codes = self._threshold(np.nan_to_num(detail), run)
            codes = codes._replace(values=codes.values / (1 + self.variant.ridge))
        else:
            codes = solve_greedily(self.dictionary, detail, self.limits, None, run, given)
        return codes, make_report(
            detail, bool((codes.atoms < len(self.dictionary.atoms)).any()), gap
        )

    def _threshold(self, detail: np.ndarray, run: Runner) -> Codes:
        dictionary, shape = self.dictionary, detail.shape[2:]

        def code_tile(part: np.ndarray, tile: Tile) -> Codes:
            maps = dictionary.respond(part, self.penalty)[:, :, *tile.kept]
            return Codes.from_maps(maps).shifted(corner(tile.inner).astype(np.int32))

        limit = _TILE_CODES // len(dictionary.atoms)
        tiles = split_tiles(shape, limit, dictionary.reach, wraps=dictionary.wraps)
        return Codes.join(map_tiles(code_tile, detail, tiles, run), shape)

    def _synthesise(
        self, batch: np.ndarray, run: Runner
    ) -> tuple[np.ndarray, tuple[np.ndarray, Any], Report]:
        """``D z``, and the detail with the baseline."""
        if self.background is None:
            parts = self._split(batch, run)
            codes, report = self._solve(parts[0], run)
        else:
            codes, parts, report = self._weigh(batch, run)
        codes = codes.of_first_atoms(len(self.dictionary.atoms))
        return synthesise_sparse(self.dictionary, codes, batch.shape[2:]), parts, report

    def _approximate(
        self, batch: np.ndarray, run: Runner, products: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | int, Report]:
        """The model of the detail, and the baseline."""
        model, (detail, baseline), report = self._synthesise(batch, run)
        if self.algorithm == "threshold":  # overlapping atoms count a feature many times over
            model *= sample_ratios(
                model, *_products(model, detail) if products is None else products
            )
        return model, baseline, report


def _products(approximation: np.ndarray, detail: np.ndarray) -> np.ndarray:
    return gain_products(np.where(np.isnan(detail), 0, approximation), np.nan_to_num(detail))


def _hide(batch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The batch with NaN in the same places of each sample, and those places."""
    order = np.random.default_rng(0).permutation(min(batch[0].size, _HIDDEN_PERIOD))
    hidden = np.resize(order < math.ceil(_HIDDEN_SHARE * order.size), batch.shape[1:])
    return np.where(hidden, np.nan, as_floats(batch)), hidden


def decode_batch(dictionary: Dictionary, batch: Any, run: Runner) -> np.ndarray:
    """``D z`` for dense maps, or for rows paired with the shape of one sample's maps."""
    if isinstance(batch, tuple):
        rows, shape = batch[0], (batch[0].shape[0], *batch[1])
        if sparse.issparse(rows):
            return synthesise_sparse(dictionary, Codes.from_rows(rows, shape), shape[2:])
        batch = rows.reshape(shape)
    return dictionary.forward(as_floats(np.asarray(batch)))
