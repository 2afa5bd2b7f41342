"""Cutting samples into tiles of overlapping patches, and averaging the patches back."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from .._models.noise.model import Noise, Traits
from .._models.noise.policy import local_variance, normalise
from .._ops.geometry import Shape, code_shape, per_channel, spatial_axes
from .._ops.patches import crop_shape, patch_view
from .._ops.threads import Runner

_TILE_VALUES = 1 << 20  # in a tile's patches
_LEAST_VARIANCE = 1e-8  # relative; stands in for none at all


class Sweep(NamedTuple):
    """The patches along one axis: one every ``stride`` entries, and a last one at the very end."""

    length: int
    size: int
    stride: int

    @property
    def last(self) -> int:
        return max(self.length - self.size, 0)

    @property
    def n_regular(self) -> int:
        return self.last // self.stride + 1

    def spans(self, max_patches: int) -> list[slice]:
        """The entries under each run of evenly spaced patches."""
        step, reach = max_patches * self.stride, (self.n_regular - 1) * self.stride
        spans = [
            slice(start, min(start + step - self.stride, reach) + self.size)
            for start in range(0, reach + 1, step)
        ]
        return spans if reach == self.last else [*spans, slice(self.last, self.length)]

    def coverage(self, span: slice) -> np.ndarray:
        """How many patches hold each entry of a span."""
        entries = np.arange(*span.indices(self.length))
        begun = np.minimum(entries, self.last) // self.stride + 1
        ended = np.maximum((entries - self.size) // self.stride + 1, 0)
        return begun - ended + (entries >= self.last) * (self.last % self.stride > 0)


class PatchTile(NamedTuple):
    """A box of a batch. Boxes overlap, but each patch belongs to one."""

    box: tuple[slice, ...]  # of the batch
    signals: np.ndarray  # (n, C, *box), a view
    noise: Noise  # of those samples, with their maps cut to the box's pairs
    sweeps: list[Sweep]


def split_patch_tiles(
    batch: np.ndarray, noise: Noise, shape: Shape, stride: Shape
) -> list[PatchTile]:
    """Tiles that hold every patch of the batch, but for those with no noise to remove."""
    sweeps = list(map(Sweep, batch.shape[2:], shape, stride))
    budget = max(1, _TILE_VALUES // (batch.shape[1] * math.prod(shape)))
    counts = crop_shape(tuple(sweep.n_regular for sweep in sweeps), budget)
    step = max(1, budget // math.prod(counts))
    rows = [slice(first, first + step) for first in range(0, len(batch), step)]
    boxes = itertools.product(rows, [slice(None)], *map(Sweep.spans, sweeps, counts))
    return [
        PatchTile(box, batch[box], _cut(noise, box), sweeps)
        for box in boxes
        if noise.std[box[0]].any()
    ]


def _cut(noise: Noise, box: tuple[slice, ...]) -> Noise:
    pairs = [slice(span.start // 2, (span.stop + 1) // 2) for span in box[2:]]
    traits = [
        Traits(None if t.variance is None else t.variance[:, *pairs]) for t in noise.traits[box[0]]
    ]
    return Noise(noise.std[box[0]], traits)


def patch_levels(traits: list[Traits], corners: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    """The relative level under the patches that `windows` has at these indices, as ``(P, C)``."""
    maps = {row: t.variance for row, t in enumerate(traits) if t.variance is not None}
    levels = np.ones((len(corners[0]), len(next(iter(maps.values()), [1]))), np.float32)
    for row, variance in maps.items():
        own = corners[0] == row
        means = ndimage.uniform_filter(variance, (1, *code_shape(shape, 2)))
        centres = [
            (start[own] + size // 2) // 2 for start, size in zip(corners[1:], shape, strict=True)
        ]
        places = np.ravel_multi_index(centres, means.shape[1:], "clip")
        levels[own] = np.sqrt(
            np.maximum(means.reshape(len(means), -1)[:, places].T, _LEAST_VARIANCE)
        )
    return levels


def windows(signals: np.ndarray, shape: Shape) -> np.ndarray:
    """`patch_view`, after mirroring the axes that are shorter than a patch."""
    missing = np.maximum(np.subtract(shape, signals.shape[2:]), 0)
    if missing.any():
        signals = np.pad(signals, [(0, 0), (0, 0), *((0, n) for n in missing)], "symmetric")
    return patch_view(signals, shape)


def _overlap_add(patches: np.ndarray, stride: Shape) -> np.ndarray:
    """The adjoint of a strided `patch_view`, an axis at a time."""
    channel_axis = len(stride) + 1
    for axis, step in enumerate(stride, 1):
        layers = np.moveaxis(patches, channel_axis + 1, 0)
        shape = list(layers.shape[1:])
        reach = (shape[axis] - 1) * step + 1
        shape[axis] = reach + len(layers) - 1
        patches = np.zeros(shape, patches.dtype)
        for offset, layer in enumerate(layers):
            patches[*[slice(None)] * axis, offset : offset + reach : step] += layer
    return np.moveaxis(patches, channel_axis, 1)


def remove_means(patches: np.ndarray) -> np.ndarray:
    """Centre each channel of contiguous ``(n, C, *shape)`` patches, in place."""
    rows = patches.reshape(*patches.shape[:2], -1)
    rows -= np.einsum("nct->nc", rows)[..., None] / rows.shape[2]  # mean is slow on short rows
    return patches


def tile_noise(
    find_noise: Callable[[np.ndarray], np.ndarray], dtype: np.dtype, tile: PatchTile, run: Runner
) -> np.ndarray:
    """The tile's share of the average of ``find_noise(patches)``, in the data's units."""
    _, shape, stride = zip(*tile.sweeps, strict=True)
    view = windows(normalise(tile.signals, tile.noise.std, dtype), shape)
    view = view[:, *(slice(None, None, step) for step in stride)]
    patches = remove_means(view.copy().reshape(-1, tile.signals.shape[1], *shape))
    if all(traits.variance is None for traits in tile.noise.traits):
        residuals = find_noise(patches)
    else:
        rows, *counts = np.indices(view.shape[: len(shape) + 1]).reshape(len(shape) + 1, -1)
        starts = [
            i * step + span.start % 2
            for i, step, span in zip(counts, stride, tile.box[2:], strict=True)
        ]
        levels = per_channel(patch_levels(tile.noise.traits, [rows, *starts], shape), patches)
        residuals = find_noise(patches / levels) * levels
    noise = _overlap_add(residuals.reshape(view.shape), stride)
    noise = noise[tuple(map(slice, tile.signals.shape))] * per_channel(tile.noise.std, noise)
    within = [
        slice(span.start % 2, span.start % 2 + n)
        for span, n in zip(tile.box[2:], noise.shape[2:], strict=True)
    ]
    for sample, traits in zip(noise, tile.noise.traits, strict=True):
        if (variance := local_variance(traits, within)) is not None:
            sample *= variance[0] > 0  # a mask stays as it is
    for axis, sweep in zip(spatial_axes(noise), tile.sweeps, strict=True):
        np.moveaxis(noise, axis, -1)[...] /= sweep.coverage(tile.box[axis])
    return noise
