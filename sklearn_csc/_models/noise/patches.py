"""Patches in the cosine basis: what every measurement of noise starts from."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from ..._ops.arrays import compute_dtype
from ..._ops.cosines import frequencies, from_cosines
from ..._ops.geometry import Shape, spatial_axes
from ..._ops.patches import patch_step, spread_patches

PATCH_SIZES = (16, 8, 4)  # by rank
MAD_TO_STD = 1.4826  # a Gaussian's standard deviation over its median magnitude
_MIN_POSITIONS = 2048  # fewer give too few patches for a spectrum or a map
_MAX_PATCHES = 16_500  # a little over 128², which bounds the cost on large planes
_LARGE_PLANE = 1 << 14  # from here on, patches that overlap by half tell enough
_FLAT_SHARE, _MIN_FLAT = 0.05, 64  # few enough to miss the texture, and enough for a median
_TIED_SHARE, _CLIPPED_SHARE = 0.75, 0.25  # of a patch's values
_WHITE_CEILING = 1.8  # of low to high frequencies, which white noise seldom exceeds
_WHITE_SHARE = 0.2  # with a ratio below 1: a half in white noise, and a few in a hundred in print
_MIN_LIVE_SHARE = 0.02  # of the patches: above what the corners of a drawing give
_BLANK_RANGE = 0.3  # of the plane's
_CENSORED = 0.58  # what is left of the level of noise that is clipped at its middle


class Patches(NamedTuple):
    """Evenly spread patches of ``(n, C)`` planes, each plane in a unit of its own."""

    cosines: np.ndarray  # (n, C, P, F): the non-constant ones, from low to high frequency
    means: np.ndarray  # (n, C, P)
    dead: np.ndarray  # (n, C, P): masked, clipped or drawn, and so no guide to the noise
    centres: tuple[np.ndarray, ...]  # (P,) for each axis


def patch_shape(shape: Shape) -> Shape:
    return tuple(min(length, PATCH_SIZES[len(shape) - 1]) for length in shape)


def is_large(shape: Shape) -> bool:
    """A smaller sample tells nothing but one level."""
    return math.prod(shape) >= _MIN_POSITIONS and min(shape) >= PATCH_SIZES[len(shape) - 1]


@cache
def cosine_basis(shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The non-constant cosines as ``(F, *shape)`` from low to high, and their frequencies."""
    order = np.argsort(frequencies(shape), axis=None, kind="stable")[1:]
    basis = from_cosines(np.eye(len(order) + 1)[order].reshape(-1, *shape), len(shape))
    return basis, frequencies(shape).flat[order]


def standardise(signals: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """float32 planes between −1 and 1 with a median near 0, and ``(n, C)`` origins and units."""
    flat = signals.shape[:2] + (1,) * (signals.ndim - 2)
    dtype, axes = compute_dtype(signals.dtype), spatial_axes(signals)
    values = spread_patches(signals, flat[2:], 101).reshape(len(signals), -1, signals.shape[1])
    origin = np.sort(values, axis=1)[:, values.shape[1] // 2].astype(dtype).reshape(flat)
    # Halves, since the difference of two finite values may overflow.
    planes = np.multiply(signals, 0.5, dtype=dtype)
    planes -= origin / 2
    unit = np.maximum(planes.max(axes, keepdims=True), -planes.min(axes, keepdims=True))
    np.divide(planes, np.where(unit > 0, unit, 1), out=planes)
    origin, unit = (array.reshape(flat[:2]).astype(float) for array in (origin, unit))
    unit = 2 * np.minimum(unit, np.finfo(float).max / 2)
    return planes.astype(np.float32, copy=False), origin, unit


def _dead(values: np.ndarray, cosines: np.ndarray) -> np.ndarray:
    size, n_low = values.shape[-1], cosines.shape[-1] // 3 + 1
    tied = np.count_nonzero(values[..., 1:] == values[..., :-1], axis=-1) > _TIED_SHARE * size
    ends = values.min((2, 3), keepdims=True), values.max((2, 3), keepdims=True)
    at_ends = np.count_nonzero((values == ends[0]) | (values == ends[1]), axis=-1)
    flat = tied | (at_ends > max(_CLIPPED_SHARE * size, 2))
    # Where that is the rule, as in print, the exceptions are dense glyphs and not noise.
    flat |= (flat.mean(axis=-1, keepdims=True) > 0.5) & (at_ends > 2)
    # Sparse photons and clipped noise are full of ties too, but are white as a population.
    low, every = np.vecdot(*[cosines[..., :n_low]] * 2), np.vecdot(cosines, cosines)
    low, high = low * (cosines.shape[-1] - n_low), (every - low) * n_low
    n_white, n_rough = ((flat & test).sum(-1, keepdims=True) for test in (low < high, every > 0))
    return flat & ~((n_white > _WHITE_SHARE * n_rough) & (low < _WHITE_CEILING * high))


def take_patches(planes: np.ndarray) -> Patches:
    """Read a bounded number of patches from `standardise`d planes."""
    shape, min_step = patch_shape(planes.shape[2:]), 2 if planes[0, 0].size < _LARGE_PLANE else 4
    values = spread_patches(planes, shape, _MAX_PATCHES, min_step).swapaxes(1, 2)
    values = values.reshape(*values.shape[:3], -1)
    basis = cosine_basis(shape)[0].reshape(-1, math.prod(shape)).astype(np.float32)
    cosines = (values - values[..., :1]) @ basis.T  # a constant patch gives exact zeros
    step = patch_step(planes.shape[2:], shape, _MAX_PATCHES, min_step)
    pairs = zip(planes.shape[2:], shape, strict=True)
    middles = [np.arange(0, n - k + 1, step) + k // 2 for n, k in pairs]
    centres = np.meshgrid(*middles, indexing="ij")
    means = np.einsum("ncpt->ncp", values) / values.shape[-1]
    return Patches(cosines, means, _dead(values, cosines), tuple(map(np.ravel, centres)))


def has_noise(dead: np.ndarray) -> np.ndarray:
    """Whether enough patches are alive. In a drawing, only a few corners are."""
    return 1 - dead.mean(axis=-1) >= _MIN_LIVE_SHARE


def n_flattest(n_live: np.ndarray | int) -> np.ndarray:
    """How many patches are taken to hold nothing but noise."""
    return np.maximum(_FLAT_SHARE * n_live, np.minimum(_MIN_FLAT, (n_live + 1) // 2)).astype(int)


def white_variances(cosines: np.ndarray, dead: np.ndarray) -> np.ndarray:
    """The power of the finest third of the cosines, where the coarser half is the weakest."""
    n_low, n_patches = cosines.shape[-1] // 2, cosines.shape[-2]
    energy = np.where(dead, np.inf, np.vecdot(*[cosines[..., :n_low]] * 2))
    n_live = n_patches - dead.sum(axis=-1)
    counts, variances = np.maximum(n_flattest(n_live), 1), np.zeros(n_live.shape)
    for count in np.unique(counts):
        planes = counts == count
        flattest = np.argpartition(energy[planes], count - 1, axis=-1)[:, :count, None]
        fine = np.take_along_axis(cosines[planes][..., 4 * n_low // 3 :], flattest, 1)
        variances[planes] = np.median(np.square(fine), axis=(1, 2))
    return variances * MAD_TO_STD**2 * has_noise(dead)


def level_between_strokes(planes: np.ndarray) -> np.ndarray:
    """The level of planes in which no patch is alive: 0 in a drawing, but not in noisy print."""
    shape = tuple(min(length, 4) for length in planes.shape[2:])
    blocks = spread_patches(planes, shape, _MAX_PATCHES, 2).swapaxes(1, 2)
    blocks = blocks.reshape(*blocks.shape[:3], -1)
    finest = np.abs((blocks - blocks[..., :1]) @ cosine_basis(shape)[0][-1].ravel())
    is_blank = np.ptp(blocks, axis=-1) < _BLANK_RANGE * np.ptp(blocks, axis=(2, 3))[..., None]
    levels = np.zeros(planes.shape[:2])
    for index in np.ndindex(levels.shape):
        blank = finest[index][is_blank[index]]
        if len(blank) >= _MIN_FLAT:
            levels[index] = np.median(blank) * MAD_TO_STD / _CENSORED
    return levels
