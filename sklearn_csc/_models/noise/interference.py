"""Noise in recordings that can be told from signal, although it is not white or not steady.

A steady spectrum that falls with frequency may be the signal itself, as in an EEG. So may a lone
tone or rhythm. Noise is a steady line, hump or shelf in a signal that is made of events.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, ndimage, signal, special

from ..._ops.blocks import known_quantile
from ..._ops.tiles import Tile, map_tiles, split_tiles
from .background import frame_powers

_FRAMES, _MIN_FRAMES = (128, 512), 16  # positions, and how many frames a sample must span
_MAX_FRAMES = 1024
_TILE = 1 << 18  # positions, each of which gets its own spectrum
_QUIET = 0.3  # the quantile of a frequency's power that tells its steady part
_HUMP, _FLANK = 6, 2  # times the least steady power at any lower frequency
_SHELF = 3  # the ratio of the ends of a band that is flat to within `_FLANK`
_UNSTEADY = 3  # the mean power over the steady one, at the frequencies that events rule
_OVERLAP = 4  # frames at each position
_WARY = 1.5  # times the noise's power, so that its chance peaks go too
_WINDOW, _SEGMENT = 12, 256  # positions: a lull, and a stretch that should hold one
_OUTLYING = 5  # times the median magnitude; events and glitches are clipped there
_NOTCH, _TONE = 0.8, 2048  # decades of gain, and positions over which a tone keeps its phase
_TROUGH = 32  # positions in a frame that looks for a quiet band
_LULL = 6  # times less variance than the level; white noise stays within 2


class _Spectrum(NamedTuple):
    frame: int
    noise: np.ndarray  # the power at each frequency, beyond the white noise's
    loss: float  # about the share of that noise which filtering leaves


def _humps(steady: np.ndarray) -> np.ndarray:
    """Flag the frequencies that rise well above some lower one."""
    valleys = np.minimum.accumulate(steady)
    labels, _ = ndimage.label(steady > _FLANK * valleys)
    return np.isin(labels, labels[steady > _HUMP * valleys]) & (labels > 0)


def _shelf(steady: np.ndarray) -> np.ndarray:
    """Flag the frequencies from the first wide and flat band on, if it is not the white floor."""
    smooth, bins = ndimage.median_filter(steady, 5), np.arange(len(steady))
    for first in range(2, len(steady) // _SHELF):
        band = smooth[first : max(_SHELF * (first + 1), first + len(steady) // 6)]
        if band.max() < _FLANK * band.min():
            return (bins >= first) & (band.min() > _HUMP * smooth.min())
    return bins < 0


def _measure(line: np.ndarray, frame: int) -> _Spectrum | None:
    frames = sliding_window_view(line, frame)[:: max(frame // 2, len(line) // _MAX_FRAMES)]
    powers = frame_powers(frames)[:, 1:]
    # Gaussian noise has exponential powers, and a tone has the same in every frame.
    means = powers.mean(axis=0)
    steady = np.minimum(np.quantile(powers, _QUIET, axis=0) / -np.log(1 - _QUIET), means)
    is_ruled = means > _UNSTEADY * steady
    is_noise = (_humps(steady) | _shelf(steady)) & ~is_ruled
    if not is_noise.any() or 2 * means[is_ruled].sum() <= means[~is_noise].sum():
        return None
    noise = np.where(is_noise, steady - steady.min(), 0)
    left = noise * np.clip(1 - _WARY * noise / np.maximum(powers, 1e-300), 0, 1)
    return _Spectrum(frame, np.append(0, noise), float(left.mean() / (noise.mean() + 1e-300)))


def _estimate(line: np.ndarray, spectrum: _Spectrum) -> np.ndarray:
    """The noise, by a Wiener filter on each frame."""
    size, hop = spectrum.frame, spectrum.frame // _OVERLAP
    window = signal.get_window("hann", size)
    padded = np.pad(line, (size, size + -len(line) % hop), "reflect", reflect_type="odd")
    frames = sliding_window_view(padded, size)[::hop]
    spectra = fft.rfft((frames - frames @ window[:, None] / window.sum()) * window)
    powers = ndimage.uniform_filter(np.square(np.abs(spectra)) / (window @ window), (3, 5))
    noise = _WARY * ndimage.uniform_filter1d(spectrum.noise, 5)
    shares = np.minimum(noise / np.maximum(powers, 1e-300), 1) * (spectrum.noise > 0)
    parts = (fft.irfft(spectra * shares) * window).reshape(len(frames), _OVERLAP, hop)
    total = np.zeros((len(frames) + _OVERLAP - 1, hop))
    for lag in range(_OVERLAP):
        total[lag : lag + len(frames)] += parts[:, lag]
    return total.ravel()[size : size + len(line)] * hop / (window @ window)


def find_interference(line: np.ndarray) -> np.ndarray | None:
    """The hum and the bands of noise in one standardised channel, if it has any."""
    found = np.zeros(len(line))

    def work(part: np.ndarray, tile: Tile) -> None:
        values = part[0, 0].astype(float)
        sizes = [size for size in _FRAMES if len(values) >= _MIN_FRAMES * size]
        if spectra := [each for size in sizes if (each := _measure(values, size))]:
            best = min(spectra, key=lambda each: each.loss)
            found[tile.inner] = _estimate(values, best)[tile.kept]

    map_tiles(work, line[None, None], split_tiles(line.shape, _TILE, _FRAMES[-1]))
    return found if found.any() else None


def _strongest_tone(lines: np.ndarray, near: float, width: float) -> np.ndarray:
    """Each sample's complex wave at its strongest frequency in a band."""
    size = fft.next_fast_len(2 * lines.shape[2], real=True)
    first, last = (max(round(size * (near + side * width / 2)), 0) for side in (-1, 1))
    powers = np.square(np.abs(fft.rfft(lines, size)[..., first : last + 1]), dtype=float).sum(
        axis=1
    )
    cycles = np.outer((first + powers.argmax(axis=1)) / size, np.arange(lines.shape[2]))
    return np.exp(2j * np.pi * cycles)[:, None]


def find_hum(detail: np.ndarray, missing: np.ndarray, taps: np.ndarray) -> np.ndarray | int:
    """The steady tone in each deep notch of a whitening filter.

    The filter leaves enough of a strong hum for it to show in mean waveforms and in the baseline.
    """
    depths = -np.log10(np.abs(fft.rfft(taps, 8 * len(taps))) + 1e-12)
    notches = signal.find_peaks(depths, prominence=_NOTCH)[0] / (8 * len(taps))
    if not len(notches) or detail.shape[2] < _SEGMENT:
        return 0
    limits = _OUTLYING * known_quantile(np.abs(np.where(missing, np.nan, detail)))[..., None]
    left, hum = np.nan_to_num(detail.clip(-limits, limits)) * ~missing, np.zeros_like(detail)

    def smooth(values: np.ndarray) -> np.ndarray:
        once = ndimage.uniform_filter1d(values, _TONE, mode="constant")
        return ndimage.uniform_filter1d(once, _TONE, mode="constant")

    shares = np.maximum(smooth(1.0 - missing), 1e-3)
    for notch in notches:
        wave = _strongest_tone(left, notch, 1 / len(taps))
        hum += 2 * (smooth(left * wave.conj()) / shares * wave).real
    return hum


def _variances_in_lulls(segments: np.ndarray) -> np.ndarray:
    least = sliding_window_view(segments, _WINDOW, 3)[..., ::3, :].var(axis=4, ddof=1).min(axis=3)
    shape = (_WINDOW - 1) / 2
    expected = special.gammaincinv(shape, _WINDOW / (3 * segments.shape[3])) / shape
    return np.quantile(least, 0.5, axis=2, method="lower") / expected


def _variances_in_troughs(segments: np.ndarray) -> np.ndarray:
    powers = frame_powers(sliding_window_view(segments, _TROUGH, 3)[..., :: _TROUGH // 2, :])
    # Filters roll off at both ends of the range.
    usual = np.median(powers[..., 2:-2], axis=(2, 3)) / np.log(2)
    return ndimage.uniform_filter1d(usual, 3).min(axis=2)


def cap_levels(lines: np.ndarray, std: np.ndarray, are_counts: np.ndarray) -> np.ndarray:
    """``(n, C)`` levels of white noise, lowered if the lines have lulls or a trough far below.

    White noise neither pauses nor spares a band, so what was measured was then signal.
    Counts do pause, where there are none.
    """
    size = min(_SEGMENT, lines.shape[2])
    starts = np.arange(0, lines.shape[2] - size + 1, max(size, lines.shape[2] // _MAX_FRAMES))
    segments = sliding_window_view(lines, size, 2)[:, :, starts]
    lulls, troughs = _variances_in_lulls(segments), _variances_in_troughs(segments).clip(0)
    by_chance = 1.5 + 50 / np.sqrt(segments[0, 0].size)
    variances = np.where(by_chance * troughs < std**2, troughs, std**2)
    variances = np.where((_LULL * lulls < variances) & ~are_counts[:, None], lulls, variances)
    return np.where(variances < std**2, np.sqrt(variances), std)
