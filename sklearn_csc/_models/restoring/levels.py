"""The white noise that stands for a sample's own, in the step towards the data."""

import numpy as np
from scipy import ndimage, signal

from ..._ops.geometry import per_channel, spatial_axes
from ..._ops.pyramid import repeat_pairs
from ..._ops.threads import Runner
from ..flow.running import BatchDenoiser
from ..noise.blurred import shown_variance
from ..noise.patches import MAD_TO_STD
from ..noise.policy import Prepared
from .optics import Optics

_QUIETEST = 0.1  # of the typical variance; trusting a place more than that gains nothing
_CLEARLY_MORE = 1.3  # a smaller excess of variance is chance, or a little of the scene
_UNREMOVED, _LEFT = 1.25, 0.3  # of what the denoiser removes: the noise before it, and after
_QUIET_SHARE, _UNEVEN = 0.1, 2.5  # of the places; and how much more power noise may have elsewhere
_SKEWS, _STARRY = (0.6, 1.2), (1.0, 0.2)  # from noise to stars, and the share that is then noise


def _skews(removed: np.ndarray) -> np.ndarray:
    """A crowd of faint stars has the spectrum of blurred noise, but lies all on one side."""
    squares, axes = np.square(removed), spatial_axes(removed)
    return (squares * removed).mean(axes) / np.maximum(squares.mean(axes), 1e-12) ** 1.5


def _noise_shares(removed: np.ndarray) -> np.ndarray:
    """Noise is everywhere, so what a denoiser takes only from some places is texture."""
    powers = np.square(removed).mean(axis=1, keepdims=True)
    powers = ndimage.uniform_filter(powers, 9, axes=spatial_axes(powers))
    sampled = powers.flat[:: powers.size >> 16 | 1]
    if not len(sampled := sampled[sampled > 1e-6 * sampled.max()]):
        return powers
    limit = _UNEVEN * np.quantile(sampled, _QUIET_SHARE)
    return limit / np.maximum(powers, limit)


def _passband_levels(noise: np.ndarray, psf: np.ndarray) -> np.ndarray:
    """The level of white noise that is as strong where the blur lets the scene through."""
    weights = (psf / np.linalg.norm(psf)).astype(noise.dtype)
    passed = (np.abs(signal.oaconvolve(plane, weights, "same")) for plane in noise[0])
    return np.array(
        [[MAD_TO_STD * np.median(plane.flat[:: plane.size >> 16 | 1]) for plane in passed]]
    )


def as_white(
    denoiser: BatchDenoiser, part: Prepared, optics: Optics, run: Runner
) -> tuple[Prepared, np.ndarray, np.ndarray | None]:
    """Signals with the ``(1, C)`` level of white noise that stands for theirs, and its map."""
    std, [traits] = denoiser.policy.assess(part)
    variances = traits.variance
    if variances is not None:
        variances = np.where(variances > 0, np.maximum(variances, _QUIETEST), np.float32(1))
    if traits.mixture is not None and not optics.is_clear:
        # Blurred noise and a soft scene look alike, and the denoiser is the better judge.
        [denoised] = denoiser._replace(strength=1.0).last_iterates(part, run)
        removed = np.subtract(part.signals, denoised, out=denoised)
        removed /= per_channel(np.where(std > 0, std, 1), removed)
        trust = np.interp(_skews(removed), _SKEWS, _STARRY)
        removed *= per_channel(trust, removed)
        variances = variances if trust.min() > _STARRY[1] else None  # a map of the stars
        if optics.psf.size == 1:
            removed *= _noise_shares(removed)
            part = part._replace(
                signals=part.signals - removed * per_channel(std, removed).astype(removed.dtype)
            )
        if variances is not None:
            removed /= np.sqrt(repeat_pairs(variances[None], removed.shape[2:]))
        shares = np.sqrt(np.square(removed).mean(spatial_axes(removed)))
        if optics.psf.size == 1:
            std = std * _LEFT * shares
        else:
            std = std * np.maximum(
                _UNREMOVED * shares, _passband_levels(removed, optics.coarse_psf)
            )
    for channel in np.flatnonzero(std).tolist() if denoiser.policy.given is None else []:
        plane = part.select([0], [channel])
        shown = shown_variance(plane.signals, plane.missing, optics.coarse_psf, std[0, channel])
        if shown is not None:
            if variances is None:
                variances = np.ones((std.size, *shown.shape), np.float32)
            np.copyto(variances[channel], shown, where=shown > _CLEARLY_MORE * variances[channel])
    return part, std, variances
