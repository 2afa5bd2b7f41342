"""Validating a point-spread function."""

from typing import Any

import numpy as np

from .._models.restoring.optics import Optics
from .containers import as_numbers
from .reading import check_finite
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


def read_odd_psf(psf: Any, signals: Signals) -> np.ndarray | None:
    """The same blur with odd sizes, so that it can fold into atoms."""
    if psf is None:
        return None
    array = read_psf(psf, signals)
    return np.pad(array, [(0, 1 - size % 2) for size in array.shape])


def read_optics(psf: Any, signals: Signals, upsample: int = 1) -> Optics:
    return Optics.of(read_psf(psf, signals, upsample), int(upsample))
