"""Noise that shows only because a known blur has left no fine detail to hide it."""

import numpy as np
from scipy import ndimage

from ..._ops.pyramid import pair_means
from ..._ops.tiles import whole_box
from .level import Level, fit_curve, variance_map
from .patches import is_large, standardise

_CURVATURE = np.array([1, -2, 1]) / 6**0.5  # keeps the level of white noise
_MAX_LEAK = 0.02  # the share of the scene's power at the finest frequencies that may get through
_MEDIAN_SHARE = 0.88  # of the mean, among blocks of noise
_RARE, _FAR = 0.995, 30  # in noise, that quantile is about ten times the median
_BLOCK_VALUES, _MAX_BLOCKS = 16, 1 << 16  # the least in a block; the most that are fitted


def _finest(values: np.ndarray, psf: np.ndarray) -> np.ndarray:
    for axis in np.flatnonzero(np.greater(psf.shape, 1)) - psf.ndim:
        values = ndimage.correlate1d(values, _CURVATURE, axis, mode="mirror")
    return values


def shown_variance(
    values: np.ndarray, missing: np.ndarray | None, psf: np.ndarray, std: float
) -> np.ndarray | None:
    """For each pair of a ``(1, 1, *spatial)`` plane and over ``std²``, if the blur lets it show.

    Blind measurement needs flat patches, which bright objects with photon noise seldom have, and
    deblurring turns a level that is too low into a storm.
    """
    leak = np.square(_finest(np.pad(psf, 2), psf)).sum()
    if leak > _MAX_LEAK or not is_large(values.shape[2:]):
        return None
    plane, _, unit = standardise(values)
    squares = np.square(_finest(plane, psf))
    if missing is not None:
        squares[ndimage.maximum_filter(missing, 3, axes=range(2, plane.ndim))] = np.nan
    pairs = squares = pair_means(squares)
    means, size = pair_means(plane), 1 << psf.ndim
    while size < _BLOCK_VALUES or means.size > _MAX_BLOCKS:
        squares, means, size = pair_means(squares), pair_means(means), size << psf.ndim
    if (known := squares > 0).sum() < _BLOCK_VALUES:
        return None
    # By medians, since a psf that is a little too wide lets the brightest points through.
    curve = fit_curve(squares[known] / _MEDIAN_SHARE, means[known], overlap=1, robust=True)
    level, shape = Level(1.0, curve, None, known, True), plane.shape[2:]
    shown = np.asarray(variance_map(level, plane, whole_box(shape), shape))
    ratios = (pairs[0, 0] / shown)[pairs[0, 0] > 0]
    usual, rare = np.quantile(ratios[:: len(ratios) // _MAX_BLOCKS | 1], [0.5, _RARE])
    # Heavy tails are the scene's own points, which a higher level would erase.
    return shown * (unit.item() / std) ** 2 if rare < _FAR * usual else None
