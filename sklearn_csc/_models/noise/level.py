"""How the noise's level varies with brightness and with position, in one plane.

The variance is a curve of the brightness times a smooth field. Both are fitted to the fine
cosines of those patches whose coarse cosines are weak enough to be noise.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ..._ops.geometry import Shape, code_shape
from ..._ops.pyramid import pair_means, repeat_pairs
from ..._ops.tiles import Box
from .patches import Patches, cosine_basis, patch_shape

_COARSE_BELOW = 0.6  # of the Nyquist frequency
_WHITE_RATIO = 1.25  # of coarse to fine power; white noise passes two times in three
_MIN_WHITE_SHARE, _CALM_SHARE = 0.03, 0.15  # of the live patches
_PEAK = 6.5  # the usual greatest square among a patch's fine cosines, in white noise
_QUIETEST, _LOUD = 0.35, 2.5  # times the model's variance: noise alone stays between them
_N_KNOTS, _MAX_CELLS = 12, 16  # few, so that many patches stand behind each
_CELL_SIZES = (1024, 24, 12)  # the least, by rank
_PRIOR_PATCHES = 3.0  # with fewer patches than this, a knot or cell follows its neighbours
_N_ROUNDS = 4  # of choosing patches and fitting to them, each of which needs the other
_UNEVEN = 1.9  # a smaller ratio of variances is more often texture, and matters little
_CURVE_GAIN, _FIELD_GAIN = 0.9, 0.75  # of the misfit: a field has more values to earn
_AS_GOOD = 1.25  # times the least misfit
_JUMP = 4.0  # between the variances of neighbouring cells
_FLOOR = 0.25  # of the least variance that was seen, for still darker places
_PILOT_CUT = 2.5  # noise levels


class Curve(NamedTuple):
    """Variance against brightness."""

    knots: np.ndarray
    variances: np.ndarray

    def __call__(self, brightness: np.ndarray) -> np.ndarray:
        return np.interp(brightness, self.knots, self.variances).astype(np.float32)


class Level(NamedTuple):
    """The variance of the fine cosines is ``typical * curve(brightness) * field(position)``."""

    typical: float
    curve: Curve | None
    field: np.ndarray | None  # one value for each cell of a grid
    quiet: np.ndarray  # flags the patches that are far quieter than that
    is_white: bool


class _Evidence(NamedTuple):
    """Independent statistics of the live patches: two choose a patch, and the third measures."""

    coarse: np.ndarray
    test: np.ndarray
    fine: np.ndarray
    peak: np.ndarray  # the strongest fine cosine's square
    means: np.ndarray
    cells: np.ndarray
    cell_shape: Shape
    n_fine: int  # cosines in each value of ``fine``
    overlap: float  # how many patches hold each value


class _Fit(NamedTuple):
    curve: Curve | None
    field: np.ndarray | None
    variances: np.ndarray  # that they give each patch


def _gather(patches: Patches, shape: Shape) -> _Evidence:
    live = ~patches.dead[0, 0]
    squares = np.square(patches.cosines[0, 0][live])
    n_coarse = np.count_nonzero(cosine_basis(patch_shape(shape))[1] < _COARSE_BELOW)
    parts = squares[:, :n_coarse], squares[:, n_coarse::2], squares[:, n_coarse + 1 :: 2]
    coarse, test, fine = (np.einsum("pf->p", part) / part.shape[1] + 1e-20 for part in parts)
    counts = tuple(max(1, min(n // _CELL_SIZES[len(shape) - 1], _MAX_CELLS)) for n in shape)
    indices = [c[live] * k // n for c, k, n in zip(patches.centres, counts, shape, strict=True)]
    overlap = max(1, len(live) * (squares.shape[1] + 1) / math.prod(shape))
    cells = np.ravel_multi_index(tuple(indices), counts)
    peak, means = squares[:, n_coarse:].max(axis=1), patches.means[0, 0][live]
    return _Evidence(coarse, test, fine, peak, means, cells, counts, parts[2].shape[1], overlap)


def _group_levels(
    values: np.ndarray, groups: np.ndarray, shape: Shape, overlap: float, robust: bool
) -> np.ndarray:
    """The mean or median of each group, drawn to its neighbours' where it has few members."""
    n_groups = math.prod(shape)
    counts = np.bincount(groups, minlength=n_groups)
    if robust:
        middles = np.minimum(np.cumsum(counts) - counts + counts // 2, len(values) - 1)
        own = values[np.lexsort((values, groups))[middles]]
    else:
        own = np.bincount(groups, values, n_groups) / np.maximum(counts, 1)
    logs = np.log(np.where(counts > 0, own, 1)).reshape(shape)
    weights = counts.reshape(shape) / overlap
    smooth = np.full(shape, np.average(logs, weights=weights))
    for width in (2.0, 0.8, 0.0):
        sums, shares = (ndimage.gaussian_filter(a, width) for a in (logs * weights, weights))
        area = max(1, 2.5 * width) ** len(shape)
        smooth = (area * sums + _PRIOR_PATCHES * smooth) / (area * shares + _PRIOR_PATCHES)
    return np.exp(smooth)


def fit_curve(values: np.ndarray, means: np.ndarray, overlap: float, robust: bool) -> Curve:
    """A rising line, as photons give, with a correction where the patches ask for one."""
    by_rank = np.quantile(means, np.linspace(0, 1, _N_KNOTS + 1))
    edges = (by_rank + np.linspace(by_rank[0], by_rank[-1], _N_KNOTS + 1))[1:-1] / 2
    groups = np.unique(np.digitize(means, edges), return_inverse=True)[1]
    counts = np.bincount(groups)
    centres = np.bincount(groups, means) / counts
    levels = _group_levels(values, groups, counts.shape, 1e-3, robust)
    weights = np.sqrt(np.minimum(counts / overlap, 30)) / levels
    design = np.stack([centres, np.ones_like(centres)], axis=1)
    slope, offset = np.linalg.lstsq(design * weights[:, None], levels * weights)[0]
    if slope < 0 or len(centres) < 3:
        slope, offset = 0.0, levels.mean()

    floor = _FLOOR * levels.min()

    def line(brightness: np.ndarray) -> np.ndarray:
        return np.maximum(slope * brightness + offset, floor)

    factors = _group_levels(values / line(means), groups, counts.shape, overlap, robust)
    darkest = max((floor - offset) / slope, -1) if slope > 0 else -1
    knots = np.concatenate([[min(darkest, centres[0] - 1e-6)], centres, [1 + 1e-6]])
    return Curve(knots, line(knots) * np.pad(factors, 1, "edge"))


def _fitting(evidence: _Evidence, ratio: float, model: np.ndarray | float) -> np.ndarray:
    """Flag the patches that look like nothing but noise of the model's variance."""
    is_calm = evidence.coarse <= ratio * model
    return is_calm & (evidence.test > _QUIETEST * model) & (evidence.test < _LOUD * model)


def _fit(evidence: _Evidence, ratio: float, by_brightness: bool, by_position: bool) -> _Fit:
    coarse, test, fine, _, means, cells, cell_shape, _, overlap = evidence
    chosen = coarse <= ratio * test
    curve, field = None, None
    from_curve = from_field = np.ones(len(fine))
    for round_ in range(_N_ROUNDS):
        robust = round_ == 0
        if by_brightness:
            curve = fit_curve((fine / from_field)[chosen], means[chosen], overlap, robust)
            from_curve = curve(means)
        if by_position:
            values = (fine / from_curve)[chosen]
            field = _group_levels(values, cells[chosen], cell_shape, overlap, robust)
            from_field = field.flat[cells]
        model = from_curve * from_field
        fitting = _fitting(evidence, ratio, model)
        chosen = fitting if fitting.sum() > overlap else chosen
    return _Fit(curve, field, model)


def fit_level(patches: Patches, shape: Shape) -> Level:
    """The simplest model that explains the live patches of one plane."""
    evidence = _gather(patches, shape)
    ratios = evidence.coarse / evidence.test
    # Only white noise can be told from a texture that comes and goes with position.
    is_white = bool(np.mean(ratios < _WHITE_RATIO) > _MIN_WHITE_SHARE)
    if is_white:  # a fine weave has no coarse cosines either, but its power is in a few fine ones
        evidence = evidence._replace(coarse=np.maximum(evidence.coarse, evidence.peak / _PEAK))
        ratios = evidence.coarse / evidence.test
        is_white = bool(np.mean(ratios < _WHITE_RATIO) > _MIN_WHITE_SHARE / 2)
    ratio = _WHITE_RATIO if is_white else float(np.quantile(ratios, _CALM_SHARE))
    calm = ratios <= ratio
    typical = float(np.median(evidence.fine[calm]))
    for _ in range(_N_ROUNDS):
        fitting = _fitting(evidence, ratio, typical)
        typical = float(evidence.fine[fitting].mean()) if fitting.any() else typical

    def misfit(model: np.ndarray | float) -> float:
        return float(np.minimum(np.log(evidence.fine / model)[calm] ** 2, 4).mean())

    def is_uneven(model: np.ndarray) -> bool:
        low, high = np.quantile(model[calm], [0.03, 0.97])
        return bool(high > _UNEVEN * low)

    best, least = _Fit(None, None, np.full(len(calm), typical)), misfit(typical)
    kinds = [(True, False), (False, True), (True, True)] if is_white else [(True, False)]
    # The log of a mean of n squares has a variance of 2/n, which no model can undercut.
    for by_brightness, by_position in kinds if least > _AS_GOOD * 2 / evidence.n_fine else []:
        if by_brightness and by_position and best.curve is None and best.field is None:
            break
        trial = _fit(evidence, ratio, by_brightness, by_position)
        bar = (_FIELD_GAIN if by_position else _CURVE_GAIN) * least
        if is_uneven(trial.variances) and misfit(trial.variances) < bar:
            best, least = trial, misfit(trial.variances)
    curve, field, model = best
    typical = float(np.median(model))
    quiet = np.zeros_like(patches.dead[0, 0])
    quiet[~patches.dead[0, 0]] = is_white & (evidence.test + evidence.fine < 2 * _QUIETEST * model)
    if field is not None:
        # A cell on the edge of a quiet region may hold loud positions too.
        loudest = ndimage.maximum_filter(field, 3)
        field = np.where(loudest > _JUMP * field, loudest, field)
    if curve is not None:
        curve = curve._replace(variances=curve.variances / typical)
    elif field is not None:
        field = field / typical
    return Level(typical, curve, field, quiet, is_white)


def _stretch(field: np.ndarray, box: Box, shape: Shape) -> np.ndarray:
    """At the pairs of a box of the sample, linearly between the centres of the cells."""
    for axis, (span, length) in enumerate(zip(box, code_shape(shape, 2), strict=True)):
        n_cells, pairs = field.shape[axis], np.arange(span.start // 2, (span.stop + 1) // 2)
        places = np.clip((pairs + 0.5) * n_cells / length - 0.5, 0, n_cells - 1)
        lower = places.astype(int)
        share = (places - lower).astype(np.float32).reshape(-1, *[1] * (field.ndim - axis - 1))
        below, above = (field.take(i, axis, mode="clip") for i in (lower, lower + 1))
        field = below + share * (above - below)
    return field


def variance_map(level: Level, plane: np.ndarray, box: Box, shape: Shape) -> np.ndarray | None:
    """The variance over ``typical`` for each pair of a ``(1, 1, *spatial)`` plane, if it varies.

    The plane is this box of a sample of this shape.
    """
    field = None if level.field is None else _stretch(level.field.astype(np.float32), box, shape)
    if level.curve is None:
        return field
    # The brightness is that of the coarsest block which differs from no finer one beyond noise.
    blocks = [pair_means(plane)]
    for _ in range(3):
        blocks.append(pair_means(blocks[-1]))
    pilot = blocks.pop()
    while blocks:
        pilot = repeat_pairs(pilot, blocks[-1].shape[2:])
        pilot = ndimage.uniform_filter(pilot, 3, axes=range(2, pilot.ndim))
        block_size = 2 ** (len(shape) * len(blocks))
        noise = level.curve(pilot) * (_PILOT_CUT**2 * level.typical / block_size)
        detail = blocks.pop() - pilot
        pilot += detail * np.maximum(1 - noise / (np.square(detail) + 1e-20), 0).astype(np.float32)
    return level.curve(pilot[0, 0]) * (1 if field is None else field)


def quiet_ceiling(plane: np.ndarray) -> np.ndarray:
    """For each pair, the most variance that white noise can have, given the local roughness."""
    rank = plane.ndim - 2
    rough = plane - repeat_pairs(pair_means(plane), plane.shape[2:])
    rough = pair_means(np.square(rough, out=rough))[0, 0]
    local = ndimage.uniform_filter(rough, (41, 5, 3)[rank - 1])
    return np.maximum(local, 0) * (_LOUD / (1 - 0.5**rank))
