"""Separating the detail of raw signals from their offset, drift and artefacts."""

import math
from functools import partial

import numpy as np

from .._kernels.smoothing import running_mean
from .geometry import Shape, spatial_axes
from .threads import Runner, run_serially

_RADII = (1.5, 0.75, 0.75)  # of the running mean, in atoms, by rank
_STEP_VALUES = 1 << 20  # channels take turns past this, to bound the temporaries
_THREAD_VALUES = 1 << 18
_ARTEFACT_RATIO = 10  # to the usual peak
_ARTEFACT_SHARE = 0.005  # of the values; more than that is signal


def _radii(atom_shape: Shape) -> Shape:
    return tuple(max(1, round(_RADII[len(atom_shape) - 1] * size)) for size in atom_shape)


def baseline_reach(atom_shape: Shape) -> Shape:
    """How far the baseline looks along each axis, and a little more."""
    return tuple(5 * radius for radius in _radii(atom_shape))


def _smooth(
    signals: np.ndarray, radii: Shape, wraps: bool, run: Runner = run_serially
) -> np.ndarray:
    """Two running means along each axis. An axis that is too short gets its plain mean."""
    smooth = signals.copy()
    for axis, radius in enumerate(radii, start=2):
        if signals.shape[axis] <= 4 * radius:
            smooth[...] = smooth.mean(axis, keepdims=True)
            continue
        lines = smooth.reshape(math.prod(signals.shape[:axis]), signals.shape[axis], -1)
        parts = np.array_split(lines, min(len(lines), -(-lines.size // _THREAD_VALUES)))
        for _ in range(2):
            run(partial(running_mean, radius=radius, wraps=wraps), parts)
    return smooth


def _fill_gaps(signals: np.ndarray, missing: np.ndarray, radii: Shape) -> np.ndarray:
    """Replace missing values by the local mean of the others, from as near as possible."""
    known, weights = np.where(missing, 0, signals), (~missing).astype(signals.dtype)
    filled, missing = known.copy(), missing.copy()
    while missing.any():
        is_global = all(n <= 4 * r for n, r in zip(signals.shape[2:], radii, strict=True))
        # Padding keeps the lines that continue a running mean off the data.
        pads = [(0, 0)] * 2 + [(0, 0) if is_global else (2 * r, 2 * r) for r in radii]
        inside = tuple(slice(a, a + n) for (a, _), n in zip(pads, signals.shape, strict=True))
        total, weight = (_smooth(np.pad(x, pads), radii, True)[inside] for x in (known, weights))
        reached = missing & (weight > (0 if is_global else 0.02))
        filled[reached] = total[reached] / weight[reached]
        missing &= ~(reached | is_global)
        radii = tuple(3 * radius for radius in radii)
    return filled


def remove_baseline(
    signals: np.ndarray,
    atom_shape: Shape,
    boundary: str,
    run: Runner,
    ignored: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Split signals into detail and what varies more slowly than an atom.

    NaN stays in the detail. Neither it nor an ``ignored`` value moves the baseline.
    """
    radii = _radii(atom_shape)
    missing = np.isnan(signals) if ignored is None else np.isnan(signals) | ignored
    gaps, axes = missing.any(), spatial_axes(signals)
    sums = signals.sum(axes, float, keepdims=True, where=~missing if gaps else True)
    counts = (~missing).sum(axes, keepdims=True) if gaps else signals[0, 0].size
    offset = (sums / np.maximum(counts, 1)).astype(signals.dtype)
    detail, baseline = (
        np.subtract(signals, offset, order="C"),
        np.zeros(signals.shape, signals.dtype),
    )
    step = max(1, _STEP_VALUES // signals[:, 0].size)
    for channel in (slice(first, first + step) for first in range(0, signals.shape[1], step)):
        for _ in range(2):  # the second pass removes what the first leaves of a curved drift
            part = detail[:, channel]
            filled = _fill_gaps(part, missing[:, channel], radii) if gaps else part
            drift = _smooth(filled, radii, boundary == "circular", run)
            part -= drift
            baseline[:, channel] += drift
    baseline += offset
    return detail, baseline


def reduce_blocks(operation: np.ufunc, values: np.ndarray, block: Shape) -> np.ndarray:
    """Reduce over the channels and over blocks of an atom's size, to ``(n, n_blocks)``."""
    for axis, size in enumerate(block, start=2):
        whole = values.shape[axis] // size * size or values.shape[axis]
        head, tail = np.split(values, [whole], axis)
        split = head.reshape(*head.shape[:axis], -1, min(size, whole), *head.shape[axis + 1 :])
        parts = [operation.reduce(split, axis + 1)]
        parts += [operation.reduce(tail, axis, keepdims=True)] if tail.size else []
        values = np.concatenate(parts, axis)
    return operation.reduce(values, 1).reshape(len(values), -1)


def usual_largest(values: np.ndarray) -> np.ndarray:
    """The largest value along the last axis, once the top 1% and at least three are set aside."""
    n = values.shape[-1]
    place = n - 1 - min(max(3, n // 100), n // 3)
    return np.partition(values, place, axis=-1)[..., place]


def block_peaks(detail: np.ndarray, atom_shape: Shape) -> np.ndarray:
    """The largest magnitude in each block, ignoring NaN."""
    return np.nan_to_num(reduce_blocks(np.fmax, np.abs(detail), atom_shape))


def find_artefacts(detail: np.ndarray, usual_peaks: np.ndarray | float) -> np.ndarray | None:
    """Mark the rare values far above each sample's usual peak, if there are any."""
    limits = _ARTEFACT_RATIO * np.reshape(usual_peaks, (-1, *[1] * (detail.ndim - 1)))
    axes = tuple(range(1, detail.ndim))
    peaks = np.fmax(
        np.fmax.reduce(detail, axes, keepdims=True), -np.fmin.reduce(detail, axes, keepdims=True)
    )
    if not (peaks > limits).any():
        return None
    marked = (np.abs(detail) > limits) & (limits > 0)
    marked &= marked.sum(axes, keepdims=True) <= max(3, _ARTEFACT_SHARE * detail[0].size)
    return marked if marked.any() else None


def split_raw(
    signals: np.ndarray,
    atom_shape: Shape,
    boundary: str,
    baseline: str | None,
    run: Runner = run_serially,
) -> tuple[np.ndarray, np.ndarray | int]:
    """Detail and baseline as the ``baseline`` parameter asks. Spikes stay in the detail alone."""
    if baseline is None:
        return signals, 0
    detail, slow = remove_baseline(signals, atom_shape, boundary, run)
    spikes = find_artefacts(detail, usual_largest(block_peaks(detail, atom_shape)))
    if spikes is None:
        return detail, slow
    del detail, slow
    return remove_baseline(signals, atom_shape, boundary, run, spikes)


def clean_for_learning(
    details: list[np.ndarray], atom_shape: Shape
) -> tuple[list[np.ndarray], float, float]:
    """Turn artefacts into NaN. Also return the usual peak, and the usual largest patch norm."""
    peaks = np.concatenate([block_peaks(detail, atom_shape).ravel() for detail in details])
    peak = float(usual_largest(peaks) or peaks.max() or 1)
    cleaned, squares = [], []
    for detail in details:
        spikes = find_artefacts(detail, peak)
        cleaned.append(detail if spikes is None else np.where(spikes, np.nan, detail))
        energy = np.square(np.nan_to_num(cleaned[-1] / peak))
        squares.append(reduce_blocks(np.add, energy, atom_shape).ravel())
    energies = np.concatenate(squares)
    return cleaned, peak, peak * math.sqrt(usual_largest(energies) or energies.max() or 1)
