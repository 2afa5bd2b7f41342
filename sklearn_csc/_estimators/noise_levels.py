"""Deciding which noise each sample has, from a given level, the fit's level and its own."""

import math
from typing import Any

import numpy as np

from .._inputs.parameters import check_values
from .._inputs.signals import Signals, as_numbers, read_signals
from .._models.noise import Noise, measure_noise
from .._ops.geometry import spatial_axes

NOISE_BATCH = 1 << 16  # positions
_POOLED_POSITIONS = 1 << 22
_TOLERANCE = 0.05  # relative; a wrong level costs nothing that matters below this


def pooled_levels(signals: Signals, noise_std: float | str) -> np.ndarray:
    """The typical level of each channel, over a bounded part of the data."""
    if not isinstance(noise_std, str):
        return np.full(signals.n_channels, float(noise_std))
    batches = signals.batches(NOISE_BATCH)
    step = -(-min(signals.n_positions, len(batches) * NOISE_BATCH) // _POOLED_POSITIONS)
    std = np.concatenate([measure_noise(batch).std for batch in batches[::step]])
    return np.array([np.median(s[s > 0]) if s.any() else 0.0 for s in std.T])


def sample_noise(batch: np.ndarray, noise_std: float | str, pooled: np.ndarray) -> Noise:
    """Under ``"auto"``, each sample's own estimate where it clearly differs from the pooled one."""
    if not isinstance(noise_std, str):
        noise = Noise(np.full(batch.shape[:2], float(noise_std)), [None] * len(batch))
    else:
        own = measure_noise(batch)
        margin = math.exp(_TOLERANCE + 6 / math.sqrt(batch[0, 0].size))
        agrees = (own.std <= pooled * margin) & (pooled <= own.std * margin)
        noise = own._replace(std=np.where(agrees, pooled, own.std))
    axes = spatial_axes(batch)
    return noise._replace(std=noise.std * (batch.min(axes) < batch.max(axes)))


def one_level(levels: np.ndarray) -> float:
    """The root mean square of the channels' levels."""
    return float(levels[0] if np.ptp(levels) == 0 else np.sqrt(np.mean(levels**2)))


def read_one_image(image: Any, channel_axis: int | None) -> Signals:
    """Validate the argument of a function that takes one sample. Its last axis may be axis 2."""
    array = as_numbers(image, "image")
    channel_axis = -1 if channel_axis == array.ndim - 1 > 0 else channel_axis
    check_values({"channel_axis": channel_axis})
    if channel_axis is None and array.ndim == 3 and array.shape[2] in (3, 4):
        raise ValueError(
            f"An image of shape {array.shape} looks like a colour photo: pass channel_axis=-1."
        )
    return read_signals([array], channel_axis, name="image")


def estimate_noise(image: Any, channel_axis: int | None = None) -> float:
    """Estimate the standard deviation of the noise in one signal, image or volume.

    The estimate comes from the flattest patches. It includes noise that demosaicing, resizing or
    compression has blurred, which estimates from the finest scale miss.

    Parameters
    ----------
    image : array-like
        One sample, with 1 to 3 spatial axes.
    channel_axis : {None, 0, -1}, default=None
        The axis of the channels, if there is one.

    Returns
    -------
    noise_std : float
        In the data's units; the root mean square over channels.
    """
    return one_level(pooled_levels(read_one_image(image, channel_axis), "auto"))
