"""The levels at which the flow denoises, round by round, and how the rounds are tied together."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from .optics import Optics

_DETAIL = 4.0  # positions: the contrast is that of what is finer, or of what the blur takes
_MEAN_TO_RMS = 1.3
_LEAST_NOISE = 2e-3  # of the contrast; under a blur, less would ask more than float32 holds
_NOISE_FREE_LEVEL = 0.3  # of the contrast
_ALIKE = 5.0  # the ratio of levels within which related channels are in one unit
_FALL = 1.9  # of the level, from one round to the next
_ROUNDS, _MAX_ROUNDS = 6, 30
_BLOCK_ROUNDS, _GAP_ROUNDS = 4, 20  # more, with block means and for gaps that have no near values
_SATURATED_LEVEL, _SATURATED_ROUNDS = 6, 10  # a clipped light may be far brighter than it looks
_LINGER = 1.3  # above 1, the levels fall fast at first, and slowly at the end


class _Tuning(NamedTuple):
    first_level: float  # over the peak of the detail
    last_level: float  # over the geometric mean of the noise and the contrast
    first_weight: float
    last_weight: float
    memory: float


# `Optics.clarity` goes between these two. Under a blur, a weight of 1/4 lets no frequency of the
# noise through above the flow's level, and a memory needs more. With none, the rounds are ADMM.
_BLURRED, _SHARP = _Tuning(1.6, 1.35, 0.41, 0.27, 0.38), _Tuning(0.22, 1, 1, 1, 1)


class Schedule(NamedTuple):
    """For channels that go through the flow together, in units of its last level."""

    least_noise: np.ndarray  # (C,)
    levels: np.ndarray  # (n_rounds,), which fall to 1
    weights: np.ndarray  # of the flow's estimate against the data, for equal levels
    memory: float  # the share of what the flow removed that its next input gets back


def _contrast(plane: np.ndarray, observed: np.ndarray, optics: Optics) -> tuple[float, float]:
    """The usual size of a centred plane's detail, and the greatest."""
    smooth = plane
    for _ in range(2):
        sizes = np.rint(np.maximum(_DETAIL, 2 * optics.widths) * 6**0.5).astype(int) | 1
        smooth = ndimage.uniform_filter(smooth, sizes)
    detail = np.abs(np.subtract(plane, smooth, out=smooth), out=smooth)
    sampled = slice(None, None, detail.size >> 18 | 1)
    seen = detail.flat[sampled][observed.flat[sampled]]
    # One bright star must not raise the level at which the faint ones are judged.
    usual = (
        np.minimum(seen, np.quantile(seen, 0.99) or np.inf).mean(dtype=float) if len(seen) else 0
    )
    return _MEAN_TO_RMS * usual, detail.max()


def _loneliness(missing: np.ndarray) -> float:
    """The share of the values around a gap that are missing too."""
    if not missing.any():
        return 0.0
    around = ndimage.uniform_filter(missing, 5, np.float32, axes=range(1, missing.ndim))
    return float(around.mean(where=missing, dtype=float))


def plan_rounds(
    sample: np.ndarray, missing: np.ndarray, noise: np.ndarray, optics: Optics, is_saturated: bool
) -> tuple[np.ndarray, Schedule]:
    """Each channel's last level, and the rest, for a centred ``(C, *spatial)`` filled sample."""
    pairs = zip(sample, ~missing, strict=True)
    contrast, peak = np.array([_contrast(*pair, optics) for pair in pairs], float).T
    least = _LEAST_NOISE * contrast * (optics.psf.size > 1)
    noise = np.maximum(noise, least)
    clarity = min(optics.clarity, 1)
    tuning = _Tuning(*np.average([_BLURRED, _SHARP], 0, [1 - clarity, clarity]).tolist())
    last = tuning.last_level * np.sqrt(noise) * np.sqrt(np.maximum(noise, contrast))
    if optics.psf.size == 1:
        last = np.maximum(last, _NOISE_FREE_LEVEL * contrast)
    elif optics.least_gain:  # a mild blur cannot raise the noise by much
        last = np.minimum(last, noise / optics.least_gain)
    varies = last > 0
    if varies.any() and last.max() <= _ALIKE * last[varies].min():
        last = np.full_like(last, last[varies].mean())
    last = np.where(last > 0, last, 1)

    first = max((tuning.first_level * peak / last).max(), 1)
    count = max(_ROUNDS, 1 + math.log(first, _FALL))
    count += _BLOCK_ROUNDS * (optics.block > 1) + _GAP_ROUNDS * _loneliness(missing)
    if is_saturated and optics.psf.size > 1:
        first, count = first * _SATURATED_LEVEL, count + _SATURATED_ROUNDS
    to_go = np.linspace(1, 0, min(round(count), _MAX_ROUNDS)) ** _LINGER
    weights = tuning.last_weight * (tuning.first_weight / tuning.last_weight) ** to_go
    return last, Schedule(least / last, first**to_go, weights, tuning.memory)
