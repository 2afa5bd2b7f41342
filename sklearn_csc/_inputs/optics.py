"""Validating a point-spread function, and what is left to restore from."""

from typing import Any

import numpy as np

from .._models.restoring.optics import Optics
from .._ops.geometry import spatial_axes
from .reading import as_numbers, check_finite
from .signals import Signals

_ZERO_SUM = 1e-6  # of the sum of the magnitudes


def read_psf(psf: Any, signals: Signals, upsample: int = 1) -> np.ndarray:
    """Floats with the samples' spatial axes. None is a single 1."""
    if psf is None:
        return np.ones((1,) * signals.rank)
    array = as_numbers(psf, "psf").astype(float)
    check_finite(array, "psf")
    if array.ndim != signals.rank:
        raise ValueError(
            f"psf has shape {array.shape}, but needs {signals.rank} axes: one for each spatial "
            "axis of a sample, and none for the channels."
        )
    if abs(array.sum()) <= _ZERO_SUM * np.abs(array).sum():
        raise ValueError("psf sums to zero, so the data says nothing of the level. Pass a blur.")
    room = tuple(upsample * length for length in signals.largest_shape)
    if np.greater(array.shape, room).any():
        raise ValueError(f"psf of shape {array.shape} is larger than the image, {room}. Crop it.")
    return array


def read_optics(psf: Any, signals: Signals, upsample: int = 1) -> Optics:
    return Optics.of(read_psf(psf, signals, upsample), int(upsample))


def refuse_unobserved(signals: Signals) -> None:
    """Refuse a sample that has a channel of nothing but NaN."""
    first = 0
    for stack in signals.stacks:
        is_suspect = (
            np.isnan(stack[:, :, *[slice(1)] * signals.rank]).reshape(len(stack), -1).any(1)
        )
        for row in np.flatnonzero(is_suspect):
            sample = stack[row : row + 1]
            if (blank := np.isnan(np.fmax.reduce(sample, spatial_axes(sample))[0])).any():
                part = "" if blank.all() else f"channel {blank.argmax()} of "
                raise ValueError(
                    f"Nothing is observed in {part}sample {first + row}: all its values are NaN. "
                    "Leave it out."
                )
        first += len(stack)
