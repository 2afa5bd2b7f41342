"""Values that are no measurement of the scene: gaps, masks, hot pixels and stripes."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from ..._ops.geometry import spatial_axes
from ..._ops.patches import spread_patches
from ..._ops.pyramid import pair_means, pair_sums, repeat_pairs
from .interference import find_interference
from .patches import MAD_TO_STD, is_large, standardise

_MAX_STRAYS = 0.2  # the share of the values outside a mask that may equal it
_MARKER_GAP, _MARKER_SAMPLE = 1e6, 1024  # times the range of the rest; values that are looked at
_MAX_SUSPECTS = 1 << 15  # judged at a time, which bounds the memory of their rings
_SAMPLED = 1 << 16  # values that stand for a plane
_SUSPECT = 5.5  # times the least scatter, which is half the noise's level
_STRONG, _STUCK, _HOT = 4.0, 1.5, 6.0  # times the scatter of the neighbours
_ALONE = 2.5  # times the rival neighbours' distance
_COMMON, _IN_COMPANY = 1e-3, 2.0  # a share of the values, and the same factor for so many
_HOT_OVERALL = 4.5  # times the plane's roughness, which spares single photons in dark corners
_MIN_STUCK, _MIN_STUCK_SHARE = 8, 0.2  # of the values that stand out: fewer agree by chance
_STRIPED = 2.5  # times what the lines' halves disagree by; in a drawn gradient they do not at all
_MIN_LINES, _MAX_ACROSS = 32, 512  # enough for a median; the second bounds the cost


def fill_gaps(signals: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """A copy of float signals, in which each gap takes the mean of the values around it."""
    observed = (~missing).astype(signals.dtype)
    filled = np.where(missing, 0, signals)
    if max(signals.shape[2:]) == 1 or not missing.any():
        return filled
    counts = pair_sums(observed)
    shares = observed / repeat_pairs(np.maximum(counts, 1), signals.shape[2:])
    coarse = fill_gaps(pair_sums(filled * shares), counts == 0)
    np.copyto(filled, repeat_pairs(coarse, signals.shape[2:]), where=missing)
    for _ in range(3):  # relax towards the harmonic interpolant
        smooth = ndimage.uniform_filter(filled, 3, axes=spatial_axes(signals))
        np.copyto(filled, smooth, where=missing)
    return filled


def find_markers(signals: np.ndarray) -> np.ndarray | None:
    """Flag a float such as −3.4e38 that stands for no data, and beside which all else is lost."""
    if signals.dtype.kind != "f" or not is_large(signals.shape[2:]):
        return None
    markers, ones = None, (1,) * (signals.ndim - 2)
    sampled = spread_patches(signals, ones, _MARKER_SAMPLE).swapaxes(1, 2)
    for index in np.ndindex(signals.shape[:2]):
        values = np.unique(sampled[index][~np.isnan(sampled[index])]).astype(float) / 4
        if len(values) <= 2:
            continue
        for end, rest in (values[0], values[1:]), (values[-1], values[:-1]):
            if abs(end - rest[0]) / _MARKER_GAP > rest[-1] - rest[0]:
                markers = np.zeros(signals.shape, bool) if markers is None else markers
                markers[index] = signals[index] == 4 * end
    return markers


def find_mask(plane: np.ndarray, values: set[float]) -> np.ndarray:
    """The pairs of a ``(1, 1, *spatial)`` plane that lie in a masked or saturated region."""
    rank, mask = plane.ndim - 2, np.False_
    for value in values:
        equal = pair_means((plane == value).astype(np.float32))[0, 0]
        size = (17, 3, 3)[rank - 1]
        region = ndimage.maximum_filter(ndimage.minimum_filter(equal == 1, size), size)
        # Between sparse photons, zeros are noise like any other value.
        if not region.all() and equal[~region].mean() < _MAX_STRAYS:
            mask = mask | region
    return np.asarray(mask)


def _sample(values: np.ndarray) -> np.ndarray:
    return values.ravel()[:: values.size // _SAMPLED | 1]


def _roughness(plane: np.ndarray) -> np.ndarray:
    """Each value less the mean of its nearest neighbours, scaled to keep white noise's level."""
    padded, rough = np.pad(plane, 1, "reflect"), plane * (2 * plane.ndim)
    for axis, start in itertools.product(range(plane.ndim), (0, 2)):
        box = [slice(1, -1)] * plane.ndim
        box[axis] = slice(start, start + plane.shape[axis])
        rough -= padded[*box]
    rough *= (2 * plane.ndim * (2 * plane.ndim + 1)) ** -0.5
    return np.abs(rough, out=rough)


class _Surroundings(NamedTuple):
    """What lies within two steps of each of some values."""

    medians: np.ndarray  # of the touching values
    scatter: np.ndarray  # the usual distance from that median
    rivals: np.ndarray  # the greatest distance of a touching value, or second greatest of any
    crowd: np.ndarray  # the third greatest distance: a line through the value has four
    has_twin: np.ndarray  # whether a touching value is the same


def _surroundings(plane: np.ndarray, places: np.ndarray) -> _Surroundings:
    offsets = np.array(list(itertools.product(range(-2, 3), repeat=plane.ndim)))
    distances = np.abs(offsets).max(axis=1)
    in_ring = (distances > 0) & (np.count_nonzero(offsets, axis=1) <= 2)
    padded, touching = np.pad(plane, 2, "reflect"), distances[in_ring] == 1
    steps = offsets[in_ring] @ np.array(padded.strides) // padded.itemsize

    def survey(some: np.ndarray) -> _Surroundings:
        inside = np.add(np.unravel_index(some, plane.shape), 2)
        ring = padded.ravel()[np.ravel_multi_index(tuple(inside), padded.shape)[:, None] + steps]
        near, middle = np.sort(ring[:, touching], axis=1), np.count_nonzero(touching) // 2
        medians = (near[:, middle - 1] + near[:, middle]) / 2
        deviations = np.sort(np.abs(ring - medians[:, None]), axis=1)
        nearest = np.maximum(near[:, -1] - medians, medians - near[:, 0])
        return _Surroundings(
            medians,
            scatter=deviations[:, 2 * len(steps) // 3].copy(),
            rivals=np.maximum(nearest, deviations[:, -2]),
            crowd=deviations[:, -3].copy(),
            has_twin=(near == plane.ravel()[some, None]).any(axis=1),
        )

    parts = map(survey, np.array_split(places, len(places) // _MAX_SUSPECTS + 1))
    return _Surroundings._make(map(np.concatenate, zip(*parts, strict=True)))


def _stuck_places(plane: np.ndarray, value: float, floor: float) -> tuple[np.ndarray, np.ndarray]:
    """Where a value is wrong, and what belongs there, if it is strewn about at random."""
    places = np.flatnonzero(plane == value)
    around = _surroundings(plane, places)
    standing = np.abs(value - around.medians) / np.maximum(around.scatter, floor)
    apart, strong = standing > _STUCK, standing > _STRONG
    # The pixels of thin strokes touch each other far more often than chance has it.
    by_chance = 1 - (1 - apart.sum() / plane.size) ** (3**plane.ndim - 1)
    is_strewn = around.has_twin[apart].sum() < (1.3 * by_chance + 0.15) * apart.sum()
    apart &= is_strewn and strong.sum() > _MIN_STUCK_SHARE * apart.sum()
    return places[apart], around.medians[apart]


def find_outliers(plane: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Hot and dead pixels of a standardised image or volume: flat indices, and better values.

    No lens gives a spot whose neighbours stay at the background, so stars and beads are spared.
    """
    rough, flat = _roughness(plane), plane.ravel()
    gaps = np.diff(np.unique(_sample(plane)))
    # Counts scatter by at least their own step, even where the neighbours are all equal.
    floor = max(float(np.median(_sample(rough))) * MAD_TO_STD / 2, gaps.min(initial=1))
    suspects = np.flatnonzero(rough > _SUSPECT * floor)
    around = _surroundings(plane, suspects)
    excess = np.abs(flat[suspects] - around.medians)
    standing = excess / np.maximum(around.scatter, floor)

    # A dot on a perfectly even ground was drawn.
    is_alone = (standing > _HOT) & (excess > _ALONE * around.rivals) & (around.scatter > 0)
    is_hot, roughness = np.zeros(len(suspects), bool), np.vdot(rough, rough)
    for _ in range(3):  # the outliers found so far no longer count as roughness
        spared = roughness - np.square(excess[is_hot]).sum()
        is_hot = is_alone & (excess**2 * plane.size > _HOT_OVERALL**2 * spared)
    if is_hot.sum() > _COMMON * plane.size:  # then some have each other for company
        is_hot |= (standing > _STRONG) & (excess > _IN_COMPANY * around.crowd)
    found = [(suspects[is_hot], around.medians[is_hot])]

    # A value that keeps standing out is stuck, and is wrong in busy places too.
    values, counts = np.unique(flat[suspects[standing > _STRONG]], return_counts=True)
    is_common = counts >= max(_MIN_STUCK, _MIN_STUCK_SHARE * counts.sum())
    found += [_stuck_places(plane, value, floor) for value in values[is_common]]
    places, better = map(np.concatenate, zip(*found, strict=True))
    return places, better


def find_stripes(plane: np.ndarray, axis: int) -> np.ndarray | None:
    """The offset of each line across ``axis``, if all lines have random ones."""
    lines = np.moveaxis(plane, axis, 0)
    if len(lines) < _MIN_LINES or lines[0].size < _MIN_LINES:
        return None
    stride = -(-int((lines[0].size / _MAX_ACROSS) ** (1 / (plane.ndim - 1)) * 8) // 8)
    thinned = [slice(None, None, max(stride, 1))] * (plane.ndim - 1)
    lines = lines[:, *thinned].reshape(len(lines), -1)
    halves = []
    for half in np.array_split(np.diff(lines, axis=0), 2, axis=1):
        quarter = half.shape[1] // 4
        halves.append(np.sort(half, axis=1)[:, quarter:-quarter].mean(axis=1))
    jumps = (halves[0] + halves[1]) / 2
    jumps -= ndimage.median_filter(ndimage.uniform_filter1d(jumps, 9), 15)  # the scene's own slope
    size, error = (MAD_TO_STD * np.median(np.abs(x)) for x in (jumps, (halves[0] - halves[1]) / 2))
    jumps[np.abs(jumps) > 4 * size] = 0  # edges in the scene
    # The jumps between independent offsets alternate; those of a pattern in the scene do not.
    if not 0 < _STRIPED * error < size or jumps[1:] @ jumps[:-1] > -0.25 * jumps @ jumps:
        return None
    ratio = 4 * error**2 / (size**2 - error**2) + 0.01
    eigenvalues = 2 - 2 * np.cos(np.pi * np.arange(len(lines)) / len(lines))
    spectrum = fft.dct(-np.diff(jumps, prepend=0, append=0), norm="ortho")
    offsets = fft.idct(spectrum / (eigenvalues + ratio), norm="ortho")
    return offsets.reshape(-1, *[1] * (plane.ndim - axis - 1))


def repair(signals: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Signals less their outliers, stripes or hum: a copy in ``dtype``, if they have any.

    Recordings keep their outliers, which may be the very events that are sought.
    """
    shape, repaired = signals.shape[2:], signals
    if not is_large(shape):
        return signals
    for index in np.ndindex(signals.shape[:2]):
        planes, origins, units = standardise(signals[index][None, None])
        plane, unit = np.ascontiguousarray(planes[0, 0]), units.item()
        if len(shape) == 1:
            places, stripes = np.empty(0, int), [find_interference(plane)]
        else:
            places, better = find_outliers(plane)
            plane.flat[places] = better
            stripes = [find_stripes(plane, axis) for axis in range(len(shape))]
        offsets = [offset for offset in stripes if offset is not None]
        if repaired is signals and (len(places) or offsets):
            repaired = signals.astype(dtype)
        if len(places):
            repaired[index].flat[places] = origins.item() + unit * better.astype(float)
        for offset in offsets:
            repaired[index] -= unit * offset
    return repaired
