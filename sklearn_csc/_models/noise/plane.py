"""Measuring the noise in one channel of one large sample."""

from typing import NamedTuple

import numpy as np

from ..._ops.geometry import Shape, code_shape
from ..._ops.pyramid import pyramid
from ..._ops.tiles import Box, whole_box
from . import level, spectrum
from .defects import find_mask
from .patches import Patches, has_noise, patch_shape, standardise, take_patches, white_variances

_MIN_QUIET_SHARE = 0.01  # of the patches
_MAX_SILENT_SHARE = 0.1  # of the sample; with more, the level has many sharp edges
_RAMP_RATIO = 1e-9  # of the finest cosines to the coarsest: below it, the plane is a drawn ramp
_MAX_SKEW = 1.2  # of the power from a mean, over that from a median
_LEAST_VARIANCE = 1e-4  # relative; zero is kept for masks
_FAR = 1e6  # units
_FEW_GAPS, _BEST_SHARE = 0.1, 0.2  # a share of a patch's values, and one of the patches


class Gauge(NamedTuple):
    """How one channel's level varies. Found in a mosaic, it serves every tile of the sample."""

    found: level.Level
    origin: float
    unit: float

    def variance(self, values: np.ndarray, box: Box, shape: Shape) -> np.ndarray | None:
        """As in `Plane`, for the ``(1, 1, *spatial)`` values of a box of a sample."""
        plane, origins, units = standardise(values)
        # Far beyond the range of the mosaic, all values are alike to the curve.
        shift, gain = (origins.item() - self.origin) / self.unit, units.item() / self.unit
        plane *= np.float32(min(gain, _FAR))
        plane += np.float32(np.clip(shift, -_FAR, _FAR))
        return _relative_variance(plane, self.found, take_patches(plane), values, box, shape)[0]


class Plane(NamedTuple):
    """What one channel tells, in its own unit."""

    unit: float
    spread: float  # the variance of its values
    variance: np.ndarray | None  # of the noise in each pair, over the typical one
    curve: level.Curve | None  # the same for each value in the data's units, if they are counts
    scales: list[Patches]  # divided by the relative level
    mixture: np.ndarray
    bands: list[spectrum.Bands]
    is_plain: bool  # white and Gaussian, at a level that changes gently
    gauge: Gauge


def _skip_gaps(patches: Patches, missing: np.ndarray) -> Patches:
    """Filled values hold little noise, so patches with many of them are left out."""
    gaps = take_patches(missing.astype(np.float32)).means
    dead = patches.dead | (gaps > max(np.quantile(gaps, _BEST_SHARE), _FEW_GAPS))
    cosines = patches.cosines / np.sqrt(np.maximum(1 - gaps, _FEW_GAPS))[..., None]
    return patches._replace(cosines=cosines, dead=dead)


def _relative_variance(
    plane: np.ndarray,
    found: level.Level,
    patches: Patches,
    values: np.ndarray,
    box: Box,
    shape: Shape,
) -> tuple[np.ndarray | None, np.ndarray]:
    """The map over the typical variance, and the pairs that tell nothing about the spectrum."""
    variance = level.variance_map(found, plane, box, shape)
    silent = np.zeros(code_shape(plane.shape[2:], 2), bool)
    if found.is_white and (found.field is not None or found.quiet.mean() > _MIN_QUIET_SHARE):
        ceiling = level.quiet_ceiling(plane) / np.float32(found.typical)
        silent = ceiling < (1 if variance is None else variance)
        variance = np.minimum(ceiling, 1 if variance is None else variance) + _LEAST_VARIANCE
    constant = patches.means[0, 0][~patches.cosines[0, 0].any(axis=1)]
    ends = [plane.min(), plane.max(), *plane[values == 0][:1]] if len(constant) else []
    mask = find_mask(plane, {end for end in ends if np.isclose(constant, end).any()})
    if mask.any():
        variance = np.where(mask, np.float32(0), np.float32(1) if variance is None else variance)
    return variance, silent | mask


def _even_scales(
    plane: np.ndarray, finest: Patches, variance: np.ndarray | None, silent: np.ndarray
) -> list[Patches]:
    """The patches of each scale that is large enough, with their noise evened out."""
    scales = []
    for scale, coarse in enumerate(pyramid(plane, spectrum.N_SCALES)):
        if scale and min(coarse.shape[2:]) < max(patch_shape(plane.shape[2:])):
            break
        patches = take_patches(coarse) if scale else finest
        pairs = tuple(centre * 2**scale // 2 for centre in patches.centres)
        if variance is not None:
            relative = np.sqrt(np.maximum(variance[pairs], _LEAST_VARIANCE))[:, None]
            patches = patches._replace(cosines=patches.cosines / relative)
        scales.append(patches._replace(dead=patches.dead | silent[pairs]))
    return scales


def _white_level(
    found: level.Level, patches: Patches, from_bands: float, shape: Shape
) -> tuple[float, bool]:
    """The best of three estimates of white noise's variance, and whether it is Gaussian."""
    is_gaussian = not spectrum.has_heavy_tails(patches.cosines[~patches.dead], shape)
    # Under an uneven level, the flattest patches are those where it was put too high.
    if found.curve or found.field is not None or found.quiet.mean() > _MIN_QUIET_SHARE:
        return found.typical, is_gaussian
    # Compression leaves few large cosines among zeros, which a median misses.
    from_median = white_variances(patches.cosines, patches.dead).item()
    agree = from_median * _MAX_SKEW > from_bands
    return (from_median, is_gaussian) if agree else (from_bands, False)


def measure_plane(values: np.ndarray, missing: np.ndarray | None) -> Plane | None:
    """Of ``(1, 1, *spatial)`` values; None if too few patches could hold noise."""
    plane, origins, units = standardise(values)
    shape, unit = patch_shape(values.shape[2:]), units.item()
    finest = take_patches(plane) if missing is None else _skip_gaps(take_patches(plane), missing)
    if not has_noise(finest.dead).item():
        return None
    found = level.fit_level(finest, values.shape[2:])
    whole = whole_box(values.shape[2:]), values.shape[2:]
    variance, silent = _relative_variance(plane, found, finest, values, *whole)
    scales = _even_scales(plane, finest._replace(dead=finest.dead | found.quiet), variance, silent)
    if scales[0].dead.all():
        return None
    spread = float(plane.var())
    bands = [spectrum.measure_bands(patches.cosines[~patches.dead], shape) for patches in scales]
    # Not of the flattest patches alone: compression leaves those with no fine cosines at all.
    finest_power = np.median(np.square(scales[0].cosines[~scales[0].dead][:, -3:]).sum(axis=1))
    if finest_power < _RAMP_RATIO * bands[0].powers[0]:
        return None
    mixture, is_plain, curve = spectrum.fit_mixture(bands, shape, spread), False, None
    if not mixture[1:].any():
        mixture[0], is_plain = _white_level(found, scales[0], mixture[0], shape)
        is_plain &= bool(silent.mean() < _MAX_SILENT_SHARE)
        if found.curve and found.field is None:
            with np.errstate(over="ignore"):  # the outermost knots lie beyond the data
                knots = np.nan_to_num(origins.item() + unit * found.curve.knots)
            curve = found.curve._replace(knots=knots)
    gauge = Gauge(found, origins.item(), unit)
    return Plane(unit, spread, variance, curve, scales, mixture, bands, is_plain, gauge)
