"""The spectrum of noise over several scales, and drawing more noise that has it.

Noise is modelled as a sum of white noises, each blurred by one of `BLURS`. A *mixture* holds
their variances, for each cosine across the channels; white noise of unit variance is None.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import linalg, ndimage, optimize

from ..._ops.cosines import from_cosines, to_cosines
from ..._ops.geometry import Shape
from ..._ops.pyramid import BINOMIAL
from .patches import cosine_basis, n_flattest

N_SCALES = 3  # wide blurs show only in the patches of coarser scales
BLURS = (0.0, 0.45, 0.6, 0.8, 1.1, 1.6, 2.3)  # pixels, in steps of about √2
_N_NARROW = 5  # the wider blurs are as often signal
_SIGNAL_BLURS = (3.3, 5.0, 9.0)  # fitted too, so that the scene is not taken for noise
_BAND_EDGES = (0.3, 0.55, 0.9)  # of the Nyquist frequency
N_BANDS = len(_BAND_EDGES) + 1
_CUT_OFF = 0.01  # of the strongest band at the finest scale
_CAUTION = 0.2  # the cost of calling power blurred noise where texture explains it as well
_N_WINDOWS, _MAX_WINDOW = 16, 33  # along an axis of frequencies, and the most in one
_MAX_KURTOSIS = 3.3  # a Gaussian patch has 2.9
_CHANCE = 1.1  # so that a chance dip in the signals' power costs the noise little
_MAX_WIDE_SHARE = 0.3  # of the sample's variance
_MAX_WHITE_FLOOR = 0.15  # of the noise; a sensor that leaves more has not blurred it widely
_MIN_WHITE_POWER = 0.7  # of the noise; a smaller excess of low frequencies is more often texture


class Bands(NamedTuple):
    """The flattest patches of one scale, in bands from low to high frequency."""

    powers: np.ndarray  # (N_BANDS,); NaN for a band that small patches do not have
    spread: float  # how much louder ordinary patches are than the flattest: near 1 in pure noise


def _blur_taps(blur: float) -> np.ndarray:
    """A Gaussian that keeps the variance of white noise."""
    radius = math.ceil(3 * blur)
    taps = np.exp(-(np.arange(-radius, radius + 1) ** 2) / (2 * blur**2 + 1e-12))
    return taps / np.linalg.norm(taps)


@cache
def _covariance(blur: float, size: int, scale: int) -> np.ndarray:
    """Along one axis of blurred noise that has been coarsened ``scale`` times."""
    taps = _blur_taps(blur)
    lags = np.correlate(taps, taps, "full")
    for _ in range(scale):
        lags = np.convolve(lags, np.correlate(BINOMIAL, BINOMIAL, "full"))
        lags = lags[len(lags) // 2 % 2 :: 2]
    return linalg.toeplitz(np.pad(lags[len(lags) // 2 :], (0, size))[:size])


def _blurred_variances(
    filters: np.ndarray, rank: int, blurs: tuple[float, ...], scale: int
) -> np.ndarray:
    """The variance of each filter's response to each blurred noise, along a new last axis."""
    axes, variances = tuple(range(-rank, 0)), []
    for blur in blurs:
        smoothed = filters
        for axis in axes:
            covariance = _covariance(blur, filters.shape[axis], scale)
            smoothed = np.moveaxis(np.moveaxis(smoothed, axis, -1) @ covariance, -1, axis)
        variances.append((filters * smoothed).sum(axes))
    return np.stack(variances, axis=-1)


def across_channels(array: np.ndarray, axis: int, inverse: bool = False) -> np.ndarray:
    """To cosines along the channels: their mean, then ever finer differences of colour."""
    basis = to_cosines(np.eye(array.shape[axis], dtype=array.dtype), 1)
    return np.moveaxis(np.tensordot(basis if inverse else basis.T, array, (1, axis)), 0, axis)


def response_variances(filters: np.ndarray, mixture: np.ndarray, scale: int) -> np.ndarray:
    """The variance of ``(sets, K, C, *atom)`` filters' responses, over that under white noise."""
    variances = _blurred_variances(across_channels(filters, 2), filters.ndim - 3, BLURS, scale)
    return np.maximum((variances * mixture).sum((-2, -1)) / variances[..., 0].sum(-1), 1e-4)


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
    return across_channels(noise, 1, inverse=True)


def fit_under(noise: np.ndarray, signals: np.ndarray) -> np.ndarray:
    """Drawn noise, less the power that it has beyond the signals' own at any frequency.

    A real spectrum has notches that no mixture has. There a denoiser could tell drawn noise from
    real noise, and would learn, or be rewarded for, nonsense.
    """
    rank, window = noise.ndim - 2, [max(n // _N_WINDOWS, 3) for n in noise.shape[2:]]
    drawn, held = (to_cosines(across_channels(x, 1), rank) for x in (noise, signals))
    # Summed directly: a running sum would lose the faint frequencies to the strong ones.
    powers = [np.square(x, dtype=float) for x in (drawn, held)]
    for axis, size in enumerate(window, start=2):
        box = np.ones(min(size | 1, _MAX_WINDOW))
        powers = [ndimage.correlate1d(power, box, axis) for power in powers]
    ratios = np.divide(powers[1], powers[0], out=np.ones(drawn.shape), where=powers[0] > 0)
    drawn *= np.sqrt(np.minimum(ratios * _CHANCE, 1))
    return across_channels(from_cosines(drawn, rank), 1, inverse=True)


@cache
def _band_means(shape: Shape) -> np.ndarray:
    """The ``(F, N_BANDS)`` matrix that averages the cosines of each band."""
    members = np.digitize(cosine_basis(shape)[1], _BAND_EDGES)[:, None] == np.arange(N_BANDS)
    return (members / np.maximum(members.sum(axis=0), 1)).astype(np.float32)


@cache
def band_spectra(shape: Shape, scale: int) -> np.ndarray:
    """Each band's power under each kind of noise, then under each kind of signal."""
    basis, frequency = cosine_basis(shape)
    blurred = _blurred_variances(basis, len(shape), BLURS + _SIGNAL_BLURS, scale)
    texture = blurred[:, :1] * (frequency[:, None] / 2**scale) ** np.array([-2.0, -3.0])
    return _band_means(shape).T @ np.hstack([blurred, texture])


def measure_bands(cosines: np.ndarray, shape: Shape) -> Bands:
    """From the ``(P, F)`` cosines of live patches."""
    averages = _band_means(shape)
    energies, sizes = np.square(cosines) @ averages, np.count_nonzero(averages, axis=0)
    if not energies.any():
        return Bands(np.full(N_BANDS, np.nan), 1.0)
    tiny = 1e-4 * energies.mean(axis=0) + 1e-30
    # Against the quieter patches, so that each band counts as it would in whitened noise.
    loudness = energies / (np.quantile(energies, 0.1, axis=0) + tiny) * np.sqrt(sizes)
    total, count = loudness.sum(axis=1), int(n_flattest(len(cosines)))
    # Ranking patches by a band would bias its power, so each is ranked by the others.
    flattest = np.argpartition(total[:, None] - loudness, count - 1, axis=0)[:count]
    flat = np.take_along_axis(energies, flattest, 0)
    powers = np.minimum(flat, 4 * np.median(flat, axis=0)).mean(axis=0)
    low, usual = np.quantile(total, [0.05, 0.35])
    return Bands(np.where(sizes > 0, powers, np.nan), float((usual + 1e-3) / (low + 1e-3)))


def has_heavy_tails(cosines: np.ndarray, shape: Shape) -> bool:
    """Whether the roughest quarter of ``(P, F)`` patches holds noise that is far from Gaussian."""
    energies = np.vecdot(cosines, cosines) + 1e-30
    smoothness = np.vecdot(*[cosines[:, : cosines.shape[1] // 5]] * 2) / energies
    roughest = np.argpartition(smoothness, len(cosines) // 4)[: len(cosines) // 4 + 1]
    basis = cosine_basis(shape)[0].reshape(cosines.shape[1], -1).astype(np.float32)
    shares = np.square(cosines[roughest] @ basis) / energies[roughest, None]
    return bool(np.square(shares).mean() * basis.shape[1] ** 2 > _MAX_KURTOSIS)


def fit_mixture(bands: list[Bands], shape: Shape, variance: float) -> np.ndarray:
    """The blurs' variances, from each scale's bands in patches of this shape.

    Wide blurs count as noise only where they are a small part of the sample's ``variance``.
    """
    powers = np.array([scale.powers for scale in bands])
    spectra = np.array([band_spectra(shape, scale) for scale in range(len(bands))])
    known = powers > 0
    mixture = np.zeros(len(BLURS))
    if not known[0].any():
        return mixture
    finest = powers[0][known[0]][-1]
    if len(shape) == 1:  # in a recording, whatever is smooth may be signal
        return finest * np.eye(len(BLURS))[0]
    errors = powers[known]  # each band is known to within a share of itself
    if finest < powers[0][known[0]][-2:][0] / 2:
        # Resizing and compression cut off more steeply than any blur, which must not rule the fit.
        errors = errors + _CUT_OFF * np.nanmax(powers[0])
    relative = spectra[known] / (errors / finest)[:, None]
    sizes = relative.max(axis=0)
    cost = np.zeros(len(sizes))
    cost[1 : len(BLURS)] = _CAUTION
    system = np.vstack([relative / sizes, cost])
    weights = optimize.nnls(system, np.append(powers[known] / errors, 0), maxiter=1000)[0]
    mixture += (weights / sizes * finest)[: len(BLURS)]
    is_minor = mixture[_N_NARROW:].sum() < _MAX_WIDE_SHARE * variance
    mixture[_N_NARROW:] *= is_minor and finest < _MAX_WHITE_FLOOR * mixture.sum()
    return mixture if finest < _MIN_WHITE_POWER * mixture.sum() else finest * np.eye(len(BLURS))[0]
