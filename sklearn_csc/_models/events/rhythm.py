"""What the times of a recording's strong events, its leaders, say about weaker ones."""

import numpy as np

MIN_BEATS = 20
_LOCKED, _LAG_WIDTH = 3, 0.05  # times as often as chance, within that share of the usual gap
_MAX_LAG = 3  # atoms
_ON_TIME = 0.1  # of a period


def is_locked(times: np.ndarray, leaders: np.ndarray, span: int) -> np.ndarray:
    """Flag the times that keep a lag to the leader before or after, as a part of its waveform."""
    flags, gaps = np.zeros(len(times), bool), np.diff(leaders)
    if not gaps.any():
        return flags
    after = np.searchsorted(leaders, times).clip(1, len(gaps))
    width = _LAG_WIDTH * min(np.median(gaps), 2 * span)
    for lags in (times - leaders[after - 1], leaders[after] - times):
        ordered = np.sort(lags)
        counts = np.searchsorted(ordered, lags + width) - np.searchsorted(ordered, lags - width)
        by_chance = 1 + len(times) * 2 * width / gaps.mean()
        flags |= (counts > _LOCKED * by_chance) & (np.abs(lags) < _MAX_LAG * span)
    return flags


def is_due(times: np.ndarray, leaders: np.ndarray) -> np.ndarray:
    """Flag the times at which a steady rhythm of leaders has missed a beat."""
    gaps = np.diff(leaders)
    if len(gaps) < MIN_BEATS:
        return np.zeros(len(times), bool)
    low, period, high = np.quantile(gaps, [0.25, 0.5, 0.75])
    after = np.searchsorted(leaders, times).clip(1, len(gaps))
    nearest = np.minimum(times - leaders[after - 1], leaders[after] - times)
    return (np.abs(nearest - period) < _ON_TIME * period) & (high - low < _ON_TIME * period)
