"""Estimating noise from the flattest patches, and drawing more of it.

Noise is modelled as a sum of white noises, each blurred by one of `BLURS`. A *mixture* holds
their variances, for each cosine across the channels; white noise of unit variance is None.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import linalg, ndimage, optimize

from .._ops.cosines import frequencies, from_cosines, to_cosines
from .._ops.geometry import Shape
from .._ops.patches import spread_patches

BLURS = (0.0, 0.45, 0.6, 0.8, 1.1)
_SIGNAL_BLURS = (2.0, 3.5)  # anything this smooth is taken for signal
_PATCH_SIZES = (16, 8, 4)  # by rank
_MAX_PATCHES = 16_500
_FLAT_SHARE, _MIN_FLAT = 0.05, 64
_MIN_FOR_SPECTRUM = 400  # patches
_MIN_BLURRED_SHARE = 0.4  # of the variance; less than that is more often texture
_SAME_LEVEL = 1.25  # channels within this ratio share one level
_MAD_TO_STD = 1.4826


class Noise(NamedTuple):
    """The noise in a batch of samples."""

    std: np.ndarray  # (n, C)
    mixtures: list[np.ndarray | None]  # each (C, len(BLURS))


def _blur_taps(blur: float) -> np.ndarray:
    """A Gaussian that keeps the variance of white noise."""
    radius = math.ceil(3 * blur)
    taps = np.exp(-(np.arange(-radius, radius + 1) ** 2) / (2 * blur**2 + 1e-12))
    return taps / np.linalg.norm(taps)


@cache
def _covariance(blur: float, size: int) -> np.ndarray:
    taps = _blur_taps(blur)
    lags = np.correlate(taps, taps, "full")[len(taps) - 1 :]
    return linalg.toeplitz(np.pad(lags, (0, size))[:size])


def _blurred_variances(filters: np.ndarray, rank: int, blurs: tuple[float, ...]) -> np.ndarray:
    """The variance of each filter's response to each blurred noise, along a new last axis."""
    axes, variances = tuple(range(-rank, 0)), []
    for blur in blurs:
        smoothed = filters
        for axis in axes:
            covariance = _covariance(blur, filters.shape[axis])
            smoothed = np.moveaxis(np.moveaxis(smoothed, axis, -1) @ covariance, -1, axis)
        variances.append((filters * smoothed).sum(axes))
    return np.stack(variances, axis=-1)


def _across_channels(array: np.ndarray, axis: int, inverse: bool = False) -> np.ndarray:
    basis = to_cosines(np.eye(array.shape[axis], dtype=array.dtype), 1)
    return np.moveaxis(np.moveaxis(array, axis, -1) @ (basis.T if inverse else basis), -1, axis)


def response_variances(filters: np.ndarray, mixture: np.ndarray) -> np.ndarray:
    """The noise's variance in the responses of ``(sets, K, C, *atom)`` filters."""
    variances = _blurred_variances(_across_channels(filters, 2), filters.ndim - 3, BLURS)
    return np.maximum((variances * mixture).sum((-2, -1)), 1e-4)


def draw_noise(shape: Shape, mixture: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """float32 noise of shape ``(n, C, *spatial)``."""
    if mixture is None:
        return rng.standard_normal(shape, np.float32)
    noise = np.zeros(shape, np.float32)
    for blur, variances in zip(BLURS, mixture.T, strict=True):
        if variances.any():
            part = rng.standard_normal(shape, np.float32)
            for axis in range(2, len(shape)):
                part = ndimage.convolve1d(part, _blur_taps(blur), axis, mode="wrap")
            noise += part * np.sqrt(variances).reshape(-1, *[1] * (len(shape) - 2))
    return _across_channels(noise, 1, inverse=True)


def _without_noise(patches: np.ndarray) -> np.ndarray:
    """Mark masked and clipped ones among ``(n, C, P, taps)`` patches, unless nearly all are."""
    ties = (patches[..., 1:] == patches[..., :-1]).sum(axis=-1) > 0.75 * patches.shape[-1]
    ends = patches.min((2, 3), keepdims=True), patches.max((2, 3), keepdims=True)
    clipped = ((patches == ends[0]) | (patches == ends[1])).sum(axis=-1)
    dead = ties | (clipped > max(patches.shape[-1] // 4, 2))
    return dead & (dead.mean(axis=-1, keepdims=True) < 0.8)


def _flattest(energy: np.ndarray) -> np.ndarray:
    n_patches = energy.shape[-1]
    count = max(int(_FLAT_SHARE * n_patches), min(_MIN_FLAT, (n_patches + 1) // 2))
    return np.argpartition(energy, count - 1, axis=-1)[..., :count]


@cache
def _spectra(shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The non-constant cosines from low to high, and each kind of noise and signal's power."""
    order = np.argsort(frequencies(shape), axis=None, kind="stable")[1:]
    basis = from_cosines(np.eye(len(order) + 1)[order].reshape(-1, *shape), len(shape))
    texture = frequencies(shape).flat[order][:, None] ** -2.0
    spectra = np.hstack([_blurred_variances(basis, len(shape), BLURS + _SIGNAL_BLURS), texture])
    return basis.reshape(len(basis), -1).T.astype(np.float32), spectra


def _fit_mixture(squares: np.ndarray, energy: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    """Explain the power of each frequency in ``(P, F)`` squared coefficients."""
    power = np.median(squares[_flattest(energy)], axis=0)
    # Ranking patches by a frequency would bias its level, so each is ranked by the others.
    low = squares[:, : squares.shape[1] // 2].T
    power[: len(low)] = np.median(np.take_along_axis(low, _flattest(energy - low), 1), axis=1)
    if power.min() <= 0:
        return np.zeros(len(BLURS))
    relative = spectra / (power / power.mean())[:, None]
    weights = optimize.nnls(relative, np.ones(len(power)), maxiter=1000)[0]
    return weights[: len(BLURS)] * power.mean() * _MAD_TO_STD**2


def _variances(cosines: np.ndarray, dead: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    """Each channel's noise as ``(n, C, len(BLURS))``, from ``(n, C, P, F)`` coefficients."""
    squares, n_low = np.square(cosines), cosines.shape[-1] // 2
    energy = np.where(dead, np.inf, squares[..., :n_low].sum(axis=-1))
    flat = np.take_along_axis(squares, _flattest(energy)[..., None], 2)
    variances = np.zeros((*cosines.shape[:2], len(BLURS)))
    variances[..., 0] = np.median(flat[..., 4 * n_low // 3 :], axis=(2, 3)) * _MAD_TO_STD**2
    if cosines.shape[2] >= _MIN_FOR_SPECTRUM and len(spectra) > spectra.shape[1]:
        # Flat patches understate the middle frequencies, so white noise fails this test.
        middle = np.median(flat[..., n_low // 4 : n_low], axis=(2, 3)) * _MAD_TO_STD**2
        for index in zip(*np.nonzero(middle > variances[..., 0]), strict=True):
            mixture = _fit_mixture(squares[index], energy[index], spectra)
            if variances[index][0] < (1 - _MIN_BLURRED_SHARE) * mixture.sum():
                variances[index] = mixture
    return variances


def measure_noise(signals: np.ndarray) -> Noise:
    """Estimate each sample's noise from that sample alone. Reads a bounded part of it."""
    rank = signals.ndim - 2
    shape = tuple(min(n, _PATCH_SIZES[rank - 1]) for n in signals.shape[2:])
    mixtures: list[np.ndarray | None] = [None] * len(signals)
    if math.prod(shape) == 1:
        return Noise(np.zeros(signals.shape[:2]), mixtures)
    patches = spread_patches(signals, shape, _MAX_PATCHES, min_step=2).swapaxes(1, 2)
    patches = patches.reshape(*patches.shape[:3], -1)
    patches = patches.astype(np.result_type(patches.dtype, np.float32))
    dead = _without_noise(patches)
    patches -= patches[..., :1].copy()
    unit = np.abs(patches).max((2, 3), keepdims=True)
    patches = (patches / np.where(unit > 0, unit, 1)).astype(np.float32, copy=False)
    basis, spectra = _spectra(shape)
    cosines = patches @ basis

    variances = _variances(cosines, dead, spectra)
    std = np.sqrt(variances.sum(axis=-1)) * unit[..., 0, 0]
    alike = std.max(axis=1) <= _SAME_LEVEL * std.min(axis=1)
    std[alike] = std[alike].mean(axis=1, keepdims=True)
    if cosines.shape[2] < _MIN_FOR_SPECTRUM:
        return Noise(std, mixtures)
    to_std = np.divide(unit[..., 0, 0], std, out=np.zeros(std.shape), where=std > 0)
    if signals.shape[1] > 1:  # demosaicing and compression also correlate the channels
        mixed = _across_channels(cosines * to_std[..., None, None].astype(np.float32), 1)
        variances = _variances(
            mixed, np.broadcast_to(dead.all(1, keepdims=True), dead.shape), spectra
        )
    else:
        variances *= to_std[..., None] ** 2
    for sample, mixture in enumerate(variances):
        uneven = mixture[:, 0].max() > _SAME_LEVEL**2 * mixture[:, 0].min()
        if mixture[:, 1:].any() or uneven:
            mixtures[sample] = mixture
    return Noise(std, mixtures)
