"""The background of a recording: its spectrum, its channels' units, and its local level."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, linalg, signal

from ..._ops.blocks import bridge_gaps, known_quantile, repeat_blocks, running_quantile
from ..._ops.convolution import analyse, unit_norm
from ..._ops.geometry import per_channel, window_peaks

_MAX_FRAMES = 512  # their median is good to 6%
_MIN_FRAMES, _MOST_MISSING = 8, 0.3  # frames, and the share of one that may be missing
_MIN_FRAME, _MAX_FRAME = 24, 256  # positions: enough to resolve hum, and a filter that stays cheap
_FLOOR_BAND = 0.25  # of the frequencies; no band is raised above the median of these lowest ones
_FLOOR_BINS = 8  # at least, or the slow waves of coarsely sampled events would set the floor
_QUIET_FRAMES = 0.3  # the quantile of each frequency's power, which dense events do not yet reach
_QUIET_SHARE = 0.7  # of the frames tell how the channels correlate
_LEAST_SPREAD = 0.05  # of a mixture of channels, so that one which cancels is not blown up
_NO_NOISE, _SILENCE = 1e-9, 1e-3  # of a channel's peak: a level of none, and what stands in for it
_LEVEL_ATOMS = (11, 5, 3)  # along each axis, by rank
_ORDINARY = 8  # times the median energy, which a block of noise seldom exceeds
_LOUDER = 2  # times the long-run variance; a smaller rise is as often chance


class Whitener(NamedTuple):
    """A filter on each channel, then a mixing of channels, that makes the background even."""

    taps: np.ndarray  # causal, and odd in number
    mixing: np.ndarray  # (C, C)
    freedom: float  # the independent values for each whitened position, over all channels

    @property
    def order(self) -> int:
        return len(self.taps) - 1

    def mix(self, signals: np.ndarray) -> np.ndarray:
        return self.mixing.astype(signals.dtype) @ signals

    def forward(self, signals: np.ndarray) -> np.ndarray:
        """The full convolution: ``order`` values longer."""
        return _filter(
            np.pad(self.mix(signals), [(0, 0), (0, 0), (self.order // 2,) * 2]), self.taps
        )

    def unwhiten(self, atoms: np.ndarray) -> np.ndarray:
        """The atoms whose `forward` is nearest to the whitened ones."""
        gains = np.abs(self.mixing).max(axis=0)  # units may differ by more than the precision
        units = np.divide(1, gains, out=np.zeros_like(gains), where=gains > 0)
        unmixed = units[:, None] * np.linalg.pinv(self.mixing * units) @ atoms
        size, first = atoms.shape[2] - self.order, self.order // 2
        products = _filter(unmixed, self.taps[::-1])[..., first : first + size]
        bands = np.repeat(_lags(self.taps)[:size, None], size, axis=1)
        solved = linalg.solveh_banded(bands, products.reshape(-1, size).T, lower=True)
        return solved.T.reshape(products.shape)

    def whiten(self, detail: np.ndarray, missing: np.ndarray) -> np.ndarray:
        """`forward`, with no jolt at the ends or at gaps. What they hide comes out as NaN."""
        order = self.order
        ends = [(0, 0), (0, 0), (2 * order,) * 2]  # so that no line feels the next
        padded, unknown = np.pad(detail, ends), np.pad(missing, ends, constant_values=True)
        _continue_background(padded.reshape(-1), unknown.reshape(-1), self.taps)
        whitened = self.forward(padded)[..., 2 * order : -2 * order or None]
        hidden = unknown[..., 2 * order : -order or None]
        whitened[hidden | (hidden.mean(axis=1, keepdims=True) > 0.5)] = np.nan
        return whitened


def _filter(signals: np.ndarray, taps: np.ndarray) -> np.ndarray:
    lines = signals.reshape(-1, 1, signals.shape[-1])
    return analyse(lines, taps[None, None, ::-1]).reshape(signals.shape)


def _lags(taps: np.ndarray) -> np.ndarray:
    """The autocorrelation, raised a little at zero: a deep notch is nearly singular."""
    lags = np.correlate(taps, taps, "full")[len(taps) - 1 :]
    lags[0] *= 1 + 1e-10
    return lags


def _continue_background(values: np.ndarray, unknown: np.ndarray, taps: np.ndarray) -> None:
    """Near known values, give the unknown ones what the filter answers least: hum goes on."""
    order = len(taps) - 1
    places = np.flatnonzero(unknown & window_peaks(~unknown[None], (2 * order + 1,), False)[0])
    if not len(places):
        return
    lags = np.append(_lags(taps), 0)
    depth = int((np.searchsorted(places, places + order, "right") - np.arange(len(places))).max())
    following = sliding_window_view(np.pad(places, (0, depth - 1), constant_values=-1), depth)
    ahead = following.T - places
    bands = lags[np.where((ahead < 0) | (ahead > order), -1, ahead)]
    slope = _filter(values, np.concatenate([lags[-2:0:-1], lags[:-1]]))[places]
    values[places] -= linalg.solveh_banded(bands, slope, lower=True, check_finite=False)


def _frame_size(atom_size: int) -> int:
    """Half an atom, so that many frames fall between events."""
    return int(np.clip(atom_size // 8 * 4, _MIN_FRAME, _MAX_FRAME))


def _take_frames(batches: list[np.ndarray], size: int) -> np.ndarray:
    """Evenly spread ``(P, C, size)`` frames."""
    step = max(size // 2, sum(batch[:, 0].size for batch in batches) // _MAX_FRAMES)
    views = [sliding_window_view(b, size, 2).swapaxes(1, 2) for b in batches if b.shape[2] >= size]
    frames = [np.empty((0, batches[0].shape[1], size))]
    for view in views:
        picks = np.arange(0, view.shape[0] * view.shape[1], step)
        frames.append(view[np.divmod(picks, view.shape[1])])
    return np.concatenate(frames)


def _taps(powers: np.ndarray) -> tuple[np.ndarray, float]:
    """From ``(C, F)`` spectra, the filter, and the independent values for each of its outputs."""
    band = max(round(_FLOOR_BAND * powers.shape[1]), _FLOOR_BINS)
    floors = np.median(powers[:, :band], axis=1, keepdims=True)
    if not (is_live := floors[:, 0] > 0).any():
        return np.ones(1), 1.0
    relative = powers[is_live] / floors[is_live]
    floored = np.maximum(relative, 1).mean(axis=0)
    lags = fft.irfft(floored)[: powers.shape[1]]
    taps = np.append(1, -linalg.solve_toeplitz(lags[:-1], lags[1:]))
    left = relative / floored
    return taps / np.linalg.norm(taps), float(np.min(left.mean(1) ** 2 / np.square(left).mean(1)))


def _channel_ranges(batches: list[np.ndarray]) -> np.ndarray:
    """Half the range of each channel; infinite for one that is constant, so that it drops out."""
    halves = [np.fmax.reduce(b, 2) / 2 - np.fmin.reduce(b, 2) / 2 for b in batches]
    widest = np.fmax.reduce(np.concatenate(halves)).astype(float)
    return np.where(widest > 0, widest, np.inf)


def frame_powers(frames: np.ndarray) -> np.ndarray:
    """The power at each frequency of each frame, without its mean."""
    window = signal.get_window("hann", frames.shape[-1])
    centred = frames - frames @ window[:, None] / window.sum()
    return np.square(np.abs(fft.rfft(centred * window))) / (window @ window)


def _mixing(frames: np.ndarray) -> tuple[np.ndarray, float]:
    """What gives the channels one level and no correlation, and how many are independent."""
    energies = np.square(frames).mean(axis=2)
    levels = np.sqrt(np.median(energies, axis=0))
    levels = np.where(levels > _NO_NOISE, levels, _SILENCE)
    loudness = (energies / levels**2).sum(axis=1)
    quiet = frames[loudness <= np.quantile(loudness, _QUIET_SHARE)]
    lines = unit_norm(quiet.swapaxes(0, 1).reshape(len(levels), -1)) * (levels != _SILENCE)[:, None]
    correlations = lines @ lines.T
    np.fill_diagonal(correlations, 1)
    spreads, axes = np.linalg.eigh(correlations)
    left = np.minimum(spreads / _LEAST_SPREAD, 1)
    mixing = axes / np.sqrt(np.maximum(spreads, _LEAST_SPREAD)) @ axes.T
    return mixing / levels, float(left.sum() ** 2 / (left @ left))


def measure_whitener(batches: list[np.ndarray], atom_size: int) -> Whitener:
    """From the quieter frames of recordings, in which NaN is missing."""
    size, ranges = _frame_size(atom_size), _channel_ranges(batches)
    frames = _take_frames(batches, size) / ranges[:, None]
    frames = frames[np.isnan(frames).mean(axis=(1, 2)) < _MOST_MISSING]
    if len(frames) < _MIN_FRAMES:
        return Whitener(np.ones(1), np.diag(1 / ranges), 1.0)
    frames = bridge_gaps(frames, np.isnan(frames))
    powers = np.quantile(frame_powers(frames), _QUIET_FRAMES, axis=0)
    powers[powers < _NO_NOISE**2] = 0
    powers[:, :2] = powers[:, 1:2] * 2  # the mean took most of these
    powers[:, -1] *= 2.4  # that quantile is so much lower for a real value's square
    taps, in_time = _taps(powers)
    edge = len(taps) // 2
    whitened = _filter(frames - frames.mean(axis=2, keepdims=True), taps)[..., edge : size - edge]
    mixing, n_channels = _mixing(whitened)
    return Whitener(taps, mixing / ranges, in_time * n_channels)


def local_variances(
    energies: np.ndarray, per_atom: int, share: float = 0.5
) -> tuple[np.ndarray, np.ndarray]:
    """A quantile of the blocks' energies, ``per_atom`` to an atom: nearby, and lasting."""
    rank, window = energies.ndim - 2, _LEVEL_ATOMS[energies.ndim - 3]
    near = running_quantile(energies, window, per_atom, share)
    far = repeat_blocks(running_quantile(near, window, window), (window,) * rank, near.shape[2:])
    # A quantile trails where the level jumps, so the louder side is made wider.
    near = np.nan_to_num(near).reshape(-1, *near.shape[2:])
    near = window_peaks(near, (3,) * rank, False).reshape(far.shape)
    near = np.where(near <= _LOUDER * far, far, near)
    shape, block = energies.shape[2:], (per_atom,) * rank
    return repeat_blocks(near, block, shape), repeat_blocks(np.fmin(far, near), block, shape)


def block_variances(energies: np.ndarray, per_atom: int) -> np.ndarray:
    """`local_variances`, scaled so that they agree with the ordinary blocks on average."""
    local, lasting = local_variances(energies, per_atom)
    usual = np.where(local > _LOUDER**2 * lasting, local, lasting)  # a smaller rise may be chance
    ratios = np.divide(energies, usual, out=np.full_like(usual, np.nan), where=usual > 0)
    ratios = ratios.reshape(*ratios.shape[:2], -1)
    clipped = np.minimum(ratios, _ORDINARY * known_quantile(ratios)[..., None])
    gains = np.nansum(clipped, axis=2) / np.maximum((clipped == clipped).sum(axis=2), 1)
    return local * per_channel(gains, local)


def false_alarm_level(n_trials: float) -> float:
    """The standard deviations that this many Gaussian values seldom reach."""
    return math.sqrt(2 * math.log(max(n_trials, 100))) + 0.3
