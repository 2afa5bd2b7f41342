"""Measuring each sample's noise from that sample alone."""

import math
from typing import NamedTuple

import numpy as np

from ..._ops.geometry import Shape
from ..._ops.pieces import Piece
from ..._ops.pyramid import repeat_pairs
from ..._ops.tiles import Box
from . import patches, spectrum
from .interference import cap_levels
from .level import Curve
from .plane import Gauge, Plane, measure_plane

CUES_PER_CHANNEL = 11  # what `_cues` gives: seven bands, three spreads and the contrast
_CUE_RANGE, _CUE_UNIT = (1e-3, 1e3), 3  # of the ratios, and of their logarithms
_USUAL_CONTRAST, _HIGH_CONTRAST = 100, 400  # a scene's variance over its noise's
# Channels within these ratios share one level. A camera mixes the noise of its colours.
_SAME_LEVEL, _SAME_PHOTO_LEVEL = 1.25, 5.0
_WHITE_BANDS = (0.8, 1.25)  # the second finest band's power, over the finest one's
_PATCHED_VALUES = 1 << 18  # at a time, since their patches hold many copies
_MIN_LINE = 128  # positions; a shorter recording has too few moments to show a lull
_MAX_MIXED_CHANNELS = 4  # sensors mix the noise of a few colours, not that of many bands


def _with_channel(
    variance: np.ndarray | None, n_channels: int, channel: int, own: np.ndarray | None
) -> np.ndarray | None:
    """Fill in one channel's map. There is none until some channel's level varies."""
    if own is not None:
        variance = np.ones((n_channels, *own.shape), np.float32) if variance is None else variance
        variance[channel] = own
    return variance


class Traits(NamedTuple):
    """How one sample's noise differs from even, white, Gaussian noise."""

    variance: np.ndarray | None = None  # (C, *half): over ``std²`` in each pair, and 0 in a mask
    mixture: np.ndarray | None = None  # (C, len(BLURS))
    cues: np.ndarray | None = None  # (C * CUES_PER_CHANNEL,), for a guide
    is_plain: bool = True  # white and Gaussian, at a level that changes gently if at all
    curves: tuple[Curve | None, ...] = ()  # where a channel's white noise is that of counts
    gauges: tuple[Gauge | None, ...] = ()

    def moved_to(self, piece: Piece, values: np.ndarray) -> Traits:
        """From those of a mosaic, those of a piece with these ``(C, *spatial)`` values."""
        place, variance = (piece.tile.outer, piece.shape), None
        for channel, gauge in enumerate(self.gauges):
            own = gauge.variance(values[None, None, channel], *place) if gauge else None
            variance = _with_channel(variance, len(values), channel, own)
        return self._replace(variance=variance)

    def pair_variance(self, box: Box) -> np.ndarray | None:
        """The relative variance of the pairs that a box meets, as ``(1, C, *half)``."""
        pairs = (slice(span.start // 2, (span.stop + 1) // 2) for span in box)
        return None if self.variance is None else self.variance[None, :, *pairs]

    def local_variance(self, box: Box) -> np.ndarray | None:
        """The relative variance at each position of a box, as ``(1, C, *box)``."""
        if (halves := self.pair_variance(box)) is None:
            return None
        doubled = repeat_pairs(halves, tuple(2 * n for n in halves.shape[2:]))
        return doubled[:, :, *(slice(s.start % 2, s.start % 2 + s.stop - s.start) for s in box)]

    def stein_variance(self, values: np.ndarray, box: Box) -> np.ndarray:
        """The relative variance of fresh noise that can stand in for the noise in a box's values.

        For counts that is the variance at each noisy value itself, not at the mean around it.
        """
        local = self.local_variance(box)
        variance = np.ones(values.shape, np.float32) * (1 if local is None else local)
        for channel, curve in enumerate(self.curves):
            if curve is not None:
                variance[:, channel] = curve(values[:, channel]) * (variance[:, channel] > 0)
        return variance


class Noise(NamedTuple):
    """The noise in a batch of samples."""

    std: np.ndarray  # (n, C): the typical level
    traits: list[Traits]


def white_noise(std: np.ndarray) -> Noise:
    return Noise(std, [Traits()] * len(std))


def _cues(bands: list[spectrum.Bands], spread: float, variance: float, shape: Shape) -> np.ndarray:
    """Logarithms, near 0 for white noise of this variance, of what the flattest patches hold."""
    powers, spreads = np.ones((spectrum.N_SCALES, spectrum.N_BANDS)), np.ones(spectrum.N_SCALES)
    for scale, found in enumerate(bands):
        white = spectrum.band_spectra(shape, scale)[:, 0] * variance
        powers[scale:] = np.nan_to_num(found.powers / np.where(white > 0, white, 1), nan=1)
        spreads[scale:] = found.spread
    # A wide range may be that of one bright star, and is no sign that there is no noise.
    contrast = math.sqrt(min(spread / variance, _HIGH_CONTRAST) / _USUAL_CONTRAST)
    ratios = [*powers[0, 1:], *powers[1:, 1:3].ravel(), *spreads**2, contrast]
    return np.log(np.clip(ratios, *_CUE_RANGE)) / _CUE_UNIT


def _mixed_bands(
    planes: list[Plane], gains: np.ndarray, shape: Shape
) -> list[list[spectrum.Bands]]:
    """The bands of each cosine across the channels, which are first multiplied by ``gains``."""
    if len(planes) == 1:
        return [[b._replace(powers=b.powers * gains[0] ** 2) for b in planes[0].bands]]
    bands: list[list[spectrum.Bands]] = [[] for _ in planes]
    for parts in zip(*(plane.scales for plane in planes), strict=True):
        live = np.mean([part.dead[0, 0] for part in parts], axis=0) < 0.5
        cosines = np.array([part.cosines[0, 0][live] for part in parts])
        cosines *= gains[:, None, None].astype(np.float32)
        for own, mixed in zip(bands, spectrum.across_channels(cosines, 0), strict=True):
            own.append(spectrum.measure_bands(mixed, shape))
    return bands


def _level(plane: Plane | None, values: np.ndarray) -> float:
    if plane is not None:
        return plane.unit * math.sqrt(plane.mixture.sum())
    standard, _, unit = patches.standardise(values[None, None])
    return (patches.level_between_strokes(standard) * unit).item()


def _share_level(std: np.ndarray, ratio: float) -> np.ndarray:
    """Channels that differ by less than their estimates' errors get one level."""
    alike = std.max(axis=-1, keepdims=True) <= ratio * std.min(axis=-1, keepdims=True)
    return np.where(alike, std.mean(axis=-1, keepdims=True), std)


def _looks_white(bands: list[spectrum.Bands]) -> bool:
    second, finest = bands[0].powers[-2:]
    return bool(_WHITE_BANDS[0] * finest < second < _WHITE_BANDS[1] * finest)


def _join_spectra(planes: list[Plane], std: np.ndarray, shape: Shape) -> tuple[np.ndarray, Traits]:
    """The channels' final levels and their joint spectrum, from patches of this shape."""
    is_blurred = any(plane.mixture[1:].any() for plane in planes)
    if is_blurred:
        # The bands compare channels far more steadily than the fits do.
        rough = np.array([p.unit * np.nansum(p.bands[0].powers[1:]) ** 0.5 for p in planes])
        is_photo = len(planes) == 3 and len(shape) == 2
        rough = _share_level(rough, _SAME_PHOTO_LEVEL if is_photo else _SAME_LEVEL)
        std = rough * np.median(std / rough)
    else:
        std = _share_level(std, _SAME_LEVEL)
    if len(planes) <= _MAX_MIXED_CHANNELS:
        gains = np.array([plane.unit for plane in planes]) / std
        spread = float(np.mean([plane.spread for plane in planes] * gains**2))
        bands = _mixed_bands(planes, gains, shape)
        mixture = np.array([spectrum.fit_mixture(own, shape, spread) for own in bands])
        total = (is_blurred and float(mixture.sum(axis=1).mean())) or 1.0
        std, mixture = std * total**0.5, mixture / total
        cues = np.concatenate([_cues(own, spread, total, shape) for own in bands])
    else:
        bands, cues = [plane.bands for plane in planes], None
        mean = np.mean([plane.mixture / plane.mixture.sum() for plane in planes], axis=0)
        mixture = np.tile(mean, (len(planes), 1))
    levels = mixture[:, 0]
    is_white = not mixture[:, 1:].any() and levels.max() < _SAME_LEVEL**2 * levels.min()
    is_plain = is_white and all(map(_looks_white, bands)) and all(p.is_plain for p in planes)
    return std, Traits(mixture=None if is_white else mixture, cues=cues, is_plain=is_plain)


def _measure_sample(sample: np.ndarray, missing: np.ndarray | None) -> tuple[np.ndarray, Traits]:
    found: list[Plane | None] = []
    variance = None
    for index, values in enumerate(sample):
        gaps = None if missing is None or not missing[index].any() else missing[index][None, None]
        plane = measure_plane(values[None, None], gaps)
        variance = _with_channel(variance, len(sample), index, plane.variance if plane else None)
        # Only what is needed later is kept, since there may be hundreds of channels.
        scales = plane.scales if plane and len(sample) <= _MAX_MIXED_CHANNELS else []
        found.append(plane and plane._replace(variance=None, scales=scales))
    std = np.array(list(map(_level, found, sample, strict=True)))
    planes = [plane for plane in found if plane]
    if len(planes) == len(sample) and std.all():
        std, traits = _join_spectra(planes, std, patches.patch_shape(sample.shape[1:]))
    else:
        std, traits = _share_level(std, _SAME_LEVEL), Traits()
    curves = tuple(plane.curve if plane else None for plane in found)
    gauges = tuple(plane.gauge if plane else None for plane in found)
    return std, traits._replace(variance=variance, curves=curves, gauges=gauges)


def _measure_levels(signals: np.ndarray, missing: np.ndarray | None) -> Noise:
    shape = signals.shape[2:]
    if patches.is_large(shape):
        gaps = [None] * len(signals) if missing is None else missing
        std, traits = zip(*map(_measure_sample, signals, gaps, strict=True), strict=True)
        return Noise(np.array(std), list(traits))
    if math.prod(shape) == 1:
        return white_noise(np.zeros(signals.shape[:2]))
    planes, _, units = patches.standardise(signals)
    parts = np.array_split(planes, min(planes.size // _PATCHED_VALUES + 1, len(planes)))
    taken = map(patches.take_patches, parts)
    variances = np.concatenate([patches.white_variances(t.cosines, t.dead) for t in taken])
    if missing is not None:
        variances /= np.maximum(1 - missing.reshape(*units.shape, -1).mean(axis=-1), 0.1)
    return white_noise(_share_level(np.sqrt(variances) * units, _SAME_LEVEL))


def measure_noise(signals: np.ndarray, missing: np.ndarray | None = None) -> Noise:
    """The noise of `repair`ed signals, whose ``missing`` values have been filled."""
    noise = _measure_levels(signals, missing)
    if signals.ndim > 3 or signals.shape[2] < _MIN_LINE or missing is not None:
        return noise
    planes, _, units = patches.standardise(signals)
    measured = noise.std / np.where(units > 0, units, 1)
    are_counts = np.array([any(traits.curves) for traits in noise.traits])
    levels = cap_levels(planes, measured, are_counts)
    is_lower = levels < measured
    traits = [
        Traits() if own.any() else old for own, old in zip(is_lower, noise.traits, strict=True)
    ]
    return Noise(np.where(is_lower, levels * units, noise.std), traits)
