"""Cutting samples into tiles of overlapping patches, and averaging the patches back."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._models.denoising import normalise, per_channel
from .._ops.geometry import Shape, spatial_axes
from .._ops.patches import crop_shape, patch_view
from .._ops.threads import Runner

_TILE_VALUES = 1 << 20  # in a tile's patches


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
    std: np.ndarray  # (n, C)
    sweeps: list[Sweep]


def split_patch_tiles(
    batch: np.ndarray, std: np.ndarray, shape: Shape, stride: Shape
) -> list[PatchTile]:
    """Tiles that hold every patch of the batch, but for those with no noise to remove."""
    sweeps = list(map(Sweep, batch.shape[2:], shape, stride))
    budget = max(1, _TILE_VALUES // (batch.shape[1] * math.prod(shape)))
    counts = crop_shape(tuple(sweep.n_regular for sweep in sweeps), budget)
    step = max(1, budget // math.prod(counts))
    rows = [slice(first, first + step) for first in range(0, len(batch), step)]
    boxes = itertools.product(rows, [slice(None)], *map(Sweep.spans, sweeps, counts))
    return [PatchTile(box, batch[box], std[box[0]], sweeps) for box in boxes if std[box[0]].any()]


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
    view = windows(normalise(tile.signals, tile.std, dtype), shape)
    view = view[:, *(slice(None, None, step) for step in stride)]
    patches = remove_means(view.copy().reshape(-1, tile.signals.shape[1], *shape))
    noise = _overlap_add(find_noise(patches).reshape(view.shape), stride)
    noise = noise[tuple(map(slice, tile.signals.shape))] * per_channel(tile.std, noise)
    for axis, sweep in zip(spatial_axes(noise), tile.sweeps, strict=True):
        np.moveaxis(noise, axis, -1)[...] /= sweep.coverage(tile.box[axis])
    return noise
