"""The noise that a user declares or a fit sees, and the functions that report it."""

from typing import Any

import numpy as np

from .._inputs.parameters import check_values
from .._inputs.signals import (
    Signals,
    as_numbers,
    channels_back,
    channels_first,
    check_finite,
    read_signals,
)
from .._models.noise.policy import NoisePolicy, level_maps, typical_levels

NOISE_BATCH = 1 << 16  # positions
_POOLED_POSITIONS = 1 << 22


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
    batches, policy = signals.batches(NOISE_BATCH), NoisePolicy(None)
    step = -(-min(signals.n_positions, len(batches) * NOISE_BATCH) // _POOLED_POSITIONS)
    std = np.concatenate([policy.assess(policy.prepare(batch)).std for batch in batches[::step]])
    return typical_levels(std.T)


def one_level(levels: np.ndarray) -> float:
    """The root mean square of the channels' levels."""
    return float(levels[0] if np.ptp(levels) == 0 else np.hypot.reduce(levels / len(levels) ** 0.5))


def read_one_image(image: Any, channel_axis: int | None) -> Signals:
    """Validate the argument of a function that takes one sample. Its last axis may be axis 2."""
    array = as_numbers(image, "image")
    channel_axis = -1 if channel_axis == array.ndim - 1 > 0 else channel_axis
    check_values({"channel_axis": channel_axis})
    if channel_axis is None and array.ndim == 3 and array.shape[2] in (3, 4):
        raise ValueError(
            f"An image of shape {array.shape} looks like a colour photo: pass channel_axis=-1."
        )
    return read_signals([array], channel_axis, nan_policy="omit", name="image")


def estimate_noise(image: Any, channel_axis: int | None = None) -> float:
    """Estimate the standard deviation of the noise in one signal, image or volume.

    The estimate includes noise that demosaicing, resizing or compression has blurred, and leaves
    out hot pixels, stripes, masks and NaN. Where the level varies, this is the typical value of
    `noise_map`.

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


def noise_map(image: Any, channel_axis: int | None = None) -> np.ndarray:
    """Estimate the standard deviation of the noise at each position.

    The level may follow the brightness, as photon noise does, and the position. It is zero in
    masked and saturated regions. A sample of fewer than 2,048 positions gets one level.

    Parameters
    ----------
    image : array-like
        One sample, with 1 to 3 spatial axes.
    channel_axis : {None, 0, -1}, default=None
        The axis of the channels, if there is one.

    Returns
    -------
    noise_std : ndarray
        Floats in the image's shape and units.
    """
    signals, policy = read_one_image(image, channel_axis), NoisePolicy(None)
    noise = policy.assess(policy.prepare(signals.stacks[0]))
    return signals.gather([level_maps(noise, signals.largest_shape, signals.dtype)])[0]
