"""The noise that a user declares, or that a fit sees."""

from typing import Any

import numpy as np

from .._models.noise.policy import NoisePolicy, typical_levels
from .._ops.arrays import channels_back, channels_first
from .containers import as_numbers
from .parameters import check_values
from .reading import check_finite
from .signals import BATCH_POSITIONS, Signals

_POOLED_POSITIONS = 1 << 22  # more would not steady the level, which each sample then checks


def read_noise_std(noise_std: Any, signals: Signals) -> np.ndarray | None:
    """A given level as ``(C,)`` or ``(C, *spatial)``; None for ``"auto"``."""
    check_values({"noise_std": noise_std})
    if isinstance(noise_std, str):
        return None
    if np.ndim(noise_std) == 0:
        return np.full(signals.n_channels, float(noise_std))
    given = as_numbers(noise_std, "noise_std")
    check_finite(given, "noise_std")
    if given.min() < 0:
        raise ValueError(f"noise_std must be at least 0 everywhere; got {given.min()}.")
    if given.shape == (signals.n_channels,):
        return given.astype(float)
    sample = channels_back(signals.stacks[0], signals.channel_axis)[0]
    if signals.shape == given.shape:
        return np.broadcast_to(given, (signals.n_channels, *given.shape))
    if signals.shape is not None and given.shape in (sample.shape, (sample.size,)):
        return channels_first(given.reshape(1, *sample.shape), signals.channel_axis)[0]
    like = f"of shape {sample.shape}" if signals.shape else "(but the samples differ in size)"
    raise ValueError(
        f"noise_std has shape {given.shape}. It must be a number, one number for each of the "
        f"{signals.n_channels} channels, or a map shaped like a sample {like}."
    )


def pooled_levels(signals: Signals, noise_std: Any) -> np.ndarray:
    """The typical level of each channel, over a bounded part of the data."""
    if (given := read_noise_std(noise_std, signals)) is not None:
        return typical_levels(given)
    batches, policy = signals.batches(), NoisePolicy(None)
    step = -(-min(signals.n_positions, len(batches) * BATCH_POSITIONS) // _POOLED_POSITIONS)
    std = np.concatenate(
        [policy.assess(policy.prepare(x)).std for x in batches[::step].overviews()]
    )
    return typical_levels(std.T)


def one_level(levels: np.ndarray) -> float:
    """The root mean square of the channels' levels."""
    return float(levels[0] if np.ptp(levels) == 0 else np.hypot.reduce(levels / len(levels) ** 0.5))
