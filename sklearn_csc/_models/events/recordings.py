"""A batch of recordings, taken apart into faults, background, and what stands out of it."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ..._ops.baseline import remove_baseline
from ..._ops.blocks import repeat_blocks
from ..._ops.geometry import Shape
from ..._ops.threads import run_serially
from ..noise.background import Whitener, false_alarm_level
from ..noise.interference import find_hum
from .faults import mend
from .peaks import Loudness, Peaks, find_peaks, typical_sizes

TILE_VALUES = 1 << 21  # a recording is held in about ten forms
HALO = 24  # atoms: the local level looks a quarter as far
_MIN_LENGTH, _MIN_ATOMS = 512, 8
_OWN_LENGTH, _OWN_ATOMS = 1 << 14, 32
_NOISE_SCALE = 7.5  # false-alarm levels, so that the default beta leaves little noise in codes
_QUIETER = 2  # times; where the level falls by more, the gain has fallen and events are smaller
_SMOOTHING = 32  # blocks, so that the scale changes little under one atom


def is_recording(shape: Shape, atom_shape: Shape) -> bool:
    """A short series is all signal, like a photo, and has no background to measure."""
    return len(shape) == 1 and shape[0] >= max(_MIN_LENGTH, _MIN_ATOMS * atom_shape[0])


def has_own_background(length: int, atom_size: int) -> bool:
    """Whether a sample is long enough to tell its own spectrum, and to repay measuring it."""
    return length >= max(_OWN_LENGTH, _OWN_ATOMS * atom_size)


def batch_positions(shapes: list[Shape], atom_size: int, limit: int) -> int:
    """The most that a batch may hold, so that recordings with their own background stand alone."""
    lengths = [shape[0] for shape in shapes if has_own_background(shape[0], atom_size)]
    return min([limit, *lengths]) if len(shapes[0]) == 1 else limit


def rough_detail(signals: np.ndarray, atom_size: int) -> np.ndarray:
    """Less one running mean, so that a fault is felt no further than half an atom away."""
    slow = ndimage.uniform_filter1d(signals, atom_size | 1, output=float, mode="nearest")
    return (signals - slow).astype(signals.dtype)


class Recording(NamedTuple):
    """A batch without its faults, as atoms of one size see it."""

    signals: np.ndarray  # finite, and smooth across what is missing
    steps: np.ndarray | int  # what was taken out to make them so
    hum: np.ndarray | int  # taken out as well
    missing: np.ndarray  # gaps and faults
    faults: np.ndarray
    size: int
    whitener: Whitener
    rough: np.ndarray  # their `rough_detail`
    whitened: np.ndarray  # the same, whitened
    loudness: Loudness
    peaks: Peaks

    @classmethod
    def read(
        cls, batch: np.ndarray, faults: np.ndarray, size: int, whitener: Whitener
    ) -> Recording:
        missing = np.isnan(batch) | faults
        signals, steps = mend(batch, missing, size)
        if np.ndim(hum := find_hum(rough := rough_detail(signals, size), missing, whitener.taps)):
            signals, steps = mend(batch - hum, missing, size)
            rough = rough_detail(signals, size)
        whitened = whitener.whiten(rough, missing)
        found = find_peaks(whitened, size, whitener.freedom)
        return cls(signals, steps, hum, missing, faults, size, whitener, rough, whitened, *found)

    @property
    def events(self) -> Peaks:
        return self.peaks.select(self.peaks.recur)

    def by_position(self, by_block: np.ndarray, length: int) -> np.ndarray:
        """``(n, 1, length)`` values, from those of the blocks."""
        return repeat_blocks(by_block[:, None], (self.loudness.block,), (length,))

    def split(self, spare_events: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Finite detail, and the baseline with its steps. Spared events do not lift it."""
        ignored = self.by_position(self.loudness.is_loud() & spare_events, self.signals.shape[2])
        detail, baseline = remove_baseline(
            self.signals, (self.size,), "zero", run_serially, self.missing | ignored
        )
        return detail, baseline + self.steps

    def whiten(self, detail: np.ndarray) -> np.ndarray:
        return self.whitener.whiten(detail, self.missing)

    def whitened_detail(self) -> np.ndarray:
        return self.whiten(self.split()[0])

    def scales(self) -> np.ndarray:
        """What ``beta`` multiplies at each whitened position: an event's size, or the noise's."""
        (n, n_channels, length), variances = self.whitened.shape, self.loudness.variances
        smooth = ndimage.convolve1d(variances, np.ones(_SMOOTHING) / _SMOOTHING, mode="nearest")
        levels = np.sqrt(smooth)
        gains = np.minimum(_QUIETER * levels / np.median(levels, axis=1, keepdims=True), 1)
        events = gains * typical_sizes(self.peaks.sizes, self.peaks.samples, n)[:, None]
        responses = levels * np.sqrt(n_channels / self.whitener.freedom)
        scales = np.maximum(events, _NOISE_SCALE * false_alarm_level(length) * responses)
        return self.by_position(scales.astype(self.whitened.dtype), length)
