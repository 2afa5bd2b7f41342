"""Merging the non-zeros that describe one occurrence of a waveform."""

import numpy as np

from .jit import kernel
from .survey import seek

_CORRECTION = 0.3  # an entry this much weaker than a close neighbour only adjusts its shape


@kernel
def absorb(
    entries: tuple[np.ndarray, np.ndarray, np.ndarray],
    order: np.ndarray,
    shape: np.ndarray,
    row_lags: np.ndarray,
    shares: np.ndarray,
    is_close: np.ndarray,
    wraps: bool,
) -> np.ndarray:
    """Let each entry, strongest first, take over the neighbours that it explains.

    Entries are sorted flat indices in maps of ``shape``, atoms and values. ``shares[k, l, row,
    column]`` is how much of atom l at that lag is added to atom k, or NaN if they are different
    waveforms. Returns the amplitude of each event, and zero for the other entries.
    """
    starts, atoms, values = entries
    amplitudes, is_free = np.zeros_like(values), np.ones(len(values), np.bool_)
    width, reach = shape[-1], shares.shape[3] // 2
    for i in order:
        if not is_free[i]:
            continue
        is_free[i], amplitudes[i], column = False, values[i], starts[i] % width
        is_flank = False
        for row in range(len(row_lags)):
            origin, pitch, is_inside = starts[i] - column, width, True
            for axis in range(len(shape) - 2, -1, -1):
                here = starts[i] // pitch % shape[axis]
                there = here + row_lags[row, axis]
                is_inside &= wraps or 0 <= there < shape[axis]
                origin += (there % shape[axis] - here) * pitch
                pitch *= shape[axis]
            for lap in range(-np.intp(wraps), np.intp(wraps) + 1 if is_inside else -1):
                left = column - reach + lap * width
                j = seek(starts, origin + max(left, 0), np.intp(0))
                while j < len(starts) and starts[j] <= origin + min(left + 2 * reach, width - 1):
                    lag = starts[j] - origin - left
                    share = shares[atoms[i], atoms[j], row, lag]
                    if is_free[j] and not np.isnan(share):
                        amplitudes[i] += share * values[j]
                        is_free[j] = False
                    elif is_free[j]:
                        is_faint = abs(values[j]) < _CORRECTION * abs(values[i])
                        is_free[j] = not (is_faint and is_close[row, lag])
                    elif not np.isnan(share) and abs(values[j]) > abs(values[i]):
                        is_flank = True  # of an event so wide that its peak is out of reach
                    j += 1
        amplitudes[i] *= not is_flank
    return amplitudes
