"""Stretches of a recording that hold no signal: dropouts, bursts, glitches and steps."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np

from ..._ops.blocks import bridge_gaps, find_runs, known_quantile, mark_runs
from .peaks import Loudness, Peaks

MIN_RECURRENCES = 3
Span = tuple[int, int, int]  # a sample, a start and a stop

_LEAST_FLAT, _CHANCE = 4, 1e-4  # equal values in a row, and the odds of such a run in a sample
_LONG, _SILENT = 4, 256  # atoms, and positions that are long whatever the atom
_MOSTLY_ALIVE = 0.25  # of the values are flat at most, unless the recording has no noise
_RAISED = 9  # times the variance of the sample's quiet quarter
_DROWNS = 2  # times the norm of an event, over the length of one
_EDGE = 0.01  # of a fault's greatest energy
_MARGIN = 4  # positions, since noise may begin and end with a few small values
_STEP = 2  # times the range of the values on each side


def _flat_runs(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The runs of equal values that are too long to come from coarse rounding."""
    rows, starts, stops = find_runs(lines[:, 1:] == lines[:, :-1])
    lengths, size = stops + 1 - starts, lines.shape[1]
    n_runs, n_longer = np.bincount(rows)[rows], np.bincount(rows, lengths > 2)[rows]
    # The odds of one more equal value. A few runs in a sample, however long, are no evidence.
    odds = np.clip(n_longer / (n_runs + _LEAST_FLAT), n_runs / size, 4 * n_runs / size)
    is_unlikely = (lengths - 1) * np.log(np.minimum(odds, 0.99)) < math.log(_CHANCE / size)
    flags = is_unlikely & (lengths >= _LEAST_FLAT)
    return rows[flags], starts[flags], stops[flags] + 1


def find_dropouts(signals: np.ndarray, atom_size: int) -> np.ndarray:
    """Flag where a channel has stuck. Without noise, a flat line is the background itself."""
    lines, long = signals.reshape(-1, signals.shape[2]), _LONG * atom_size
    rows, starts, stops = _flat_runs(lines)
    if not len(rows):
        return np.zeros(signals.shape, bool)
    totals = partial(np.bincount, minlength=len(lines))
    live_rows, first, last = find_runs(~mark_runs(lines.shape, rows, starts, stops))
    has_noise = totals(live_rows, (last - first) * np.sign(last - first - long))[rows] > 0
    is_rare = totals(rows, stops - starts)[rows] < _MOSTLY_ALIVE * lines.shape[1]
    is_off = lines[rows, starts] != known_quantile(lines[:, :: lines.shape[1] // 4096 | 1])[rows]
    stuck = np.where(is_off, has_noise | is_rare, has_noise & (stops - starts > min(long, _SILENT)))
    return mark_runs(lines.shape, rows[stuck], starts[stuck], stops[stuck]).reshape(signals.shape)


def find_bursts(
    loudness: Loudness, detail: np.ndarray, events: Peaks, contrast: float, size: int
) -> Iterator[Span]:
    """Stretches whose noise drowns an event of this contrast, both whitened and in the detail."""
    quiet, block = np.quantile(loudness.variances, 0.25, axis=1), loudness.block
    bars = quiet * max(_RAISED, (_DROWNS * contrast) ** 2 / (size * detail.shape[1]))
    for row, first, last in zip(*find_runs(loudness.variances > bars[:, None]), strict=True):
        loud = first + np.flatnonzero(loudness.energies[row, first:last] > bars[row])
        start, stop = loud.min(initial=last) * block, (loud.max(initial=0) + 1) * block
        own, burst = events.select(events.samples == row), detail[row, :, start:stop]
        n_inside = np.count_nonzero((start <= own.places) & (own.places < stop))
        if not burst.size or n_inside >= MIN_RECURRENCES:  # the gain has merely changed
            continue
        energies = np.square(own.windows(detail, size), dtype=float).sum(axis=(1, 2))
        noise = np.square(burst, dtype=float).sum(axis=0).mean() * size
        if not len(energies) or noise > _DROWNS**2 * np.median(energies):
            yield row, start - _MARGIN, stop + _MARGIN


def find_extents(whitened: np.ndarray, peaks: Peaks, atom_size: int) -> Iterator[Span]:
    """How far each of these outsize peaks reaches."""
    for row, place in zip(peaks.samples, peaks.places, strict=True):
        first = max(place - atom_size, 0)
        energies = np.nansum(np.square(whitened[row, :, first : place + atom_size], dtype=float), 0)
        loud = first + np.flatnonzero(energies >= _EDGE * energies.max())
        margin = min(len(loud) // 4, _MARGIN)
        yield row, loud[0] - margin, loud[-1] + 1 + margin


def mend(
    signals: np.ndarray, missing: np.ndarray, atom_size: int
) -> tuple[np.ndarray, np.ndarray | int]:
    """Signals that run smoothly across what is missing, and the steps taken out for that."""
    if not missing.any():
        return signals, 0
    lines, gaps = (array.reshape(-1, signals.shape[2]) for array in (signals, missing))
    mended, (rows, starts, stops) = bridge_gaps(lines, gaps), find_runs(gaps)
    lags, last = np.arange(atom_size // 2 + 2), lines.shape[1] - 1
    before = mended[rows[:, None], np.maximum(starts[:, None] - 1 - lags, 0)]
    after = mended[rows[:, None], np.minimum(stops[:, None] + lags, last)]
    rises = after[:, 0] - before[:, 0]
    is_step = np.abs(rises) > _STEP * np.maximum(np.ptp(before, axis=1), np.ptp(after, axis=1))
    if not is_step.any():
        return mended.reshape(signals.shape), 0
    jumps = np.zeros(lines.shape, signals.dtype)
    jumps[rows[is_step], ((starts + stops) // 2)[is_step]] = rises[is_step]
    steps = jumps.cumsum(axis=1)
    return bridge_gaps(lines - steps, gaps).reshape(signals.shape), steps.reshape(signals.shape)
