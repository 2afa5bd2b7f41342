"""Taking overlapping patches a tile at a time, and averaging them back."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ..._ops.arrays import compute_dtype
from ..._ops.geometry import Shape, code_shape, per_channel, spatial_axes
from ..._ops.patches import patch_view
from ..._ops.pieces import Piece
from ..._ops.threads import Mapper, Progress, Runner
from ..._ops.tiles import Box, Tile, split_tiles, whole_box
from ..noise.model import Noise
from ..noise.policy import NoisePolicy, Prepared, noise_tiles, normalise, value_range
from .channels import Components

_TILE_VALUES = 1 << 20  # in a tile's patches
_TURN_VALUES = 1 << 22  # of the pieces that are held at a time
_LEAST_VARIANCE = 1e-8  # relative; stands in for none at all
_CLEAN_UNIT = 0.1  # of its range: the level at which data with no noise is shown, to learn from


class PatchGrid(NamedTuple):
    """A patch at every stride along each axis, and a last one at the very end."""

    lengths: Shape
    shape: Shape
    stride: Shape

    @property
    def starts(self) -> list[np.ndarray]:
        lasts = np.maximum(np.subtract(self.lengths, self.shape), 0)
        return [np.append(np.arange(0, n, s), n) for n, s in zip(lasts, self.stride, strict=True)]


class PatchTile(NamedTuple):
    """A box of a batch. Boxes overlap, but each patch belongs to one."""

    box: Box  # of the batch
    signals: np.ndarray  # (n, C, *box), a view
    std: np.ndarray  # (n, C)
    levels: np.ndarray | None  # as from `patch_levels`
    grid: PatchGrid


def patch_levels(noise: Noise, grid: PatchGrid) -> np.ndarray | None:
    """The relative level under each patch, as ``(n, *patches, C)``, unless it is 1 everywhere."""
    if all(traits.variance is None for traits in noise.traits):
        return None
    axes = zip(grid.starts, grid.shape, grid.lengths, strict=True)
    pairs = [np.minimum(starts + size // 2, length - 1) // 2 for starts, size, length in axes]
    levels = np.ones((*noise.std.shape, *map(len, pairs)), np.float32)
    for sample, traits in zip(levels, noise.traits, strict=True):
        if traits.variance is not None:
            means = ndimage.uniform_filter(traits.variance, (1, *code_shape(grid.shape, 2)))
            np.sqrt(np.maximum(means[:, *np.ix_(*pairs)], _LEAST_VARIANCE), out=sample)
    return np.moveaxis(levels, 1, -1)


def split_patch_tiles(batch: np.ndarray, noise: Noise, grid: PatchGrid) -> list[PatchTile]:
    """Tiles that hold every patch of the batch, but for those with no noise to remove."""
    starts, levels, tiles = grid.starts, patch_levels(noise, grid), []
    budget = max(1, _TILE_VALUES // (batch.shape[1] * math.prod(grid.shape)))
    for tile in split_tiles((len(batch), *map(len, starts)), budget):
        rows, *numbers = tile.inner
        axes = zip(starts, numbers, grid.shape, strict=True)
        spans = (slice(at[own][0], at[own][-1] + size) for at, own, size in axes)
        box = (rows, slice(None), *spans)
        if noise.std[rows].any():
            own_grid = grid._replace(lengths=batch[box].shape[2:])
            own_levels = None if levels is None else levels[tile.inner]
            tiles.append(PatchTile(box, batch[box], noise.std[rows], own_levels, own_grid))
    return tiles


def windows(signals: np.ndarray, shape: Shape) -> np.ndarray:
    """`patch_view`, after mirroring the axes that are shorter than a patch."""
    missing = np.maximum(np.subtract(shape, signals.shape[2:]), 0)
    if missing.any():
        signals = np.pad(signals, [(0, 0), (0, 0), *((0, n) for n in missing)], "symmetric")
    return patch_view(signals, shape)


def _overlap_add(patches: np.ndarray, grid: PatchGrid) -> np.ndarray:
    """The adjoint of taking ``(n, *patches, C, *shape)`` from `windows`, an axis at a time."""
    channel_axis = len(grid.shape) + 1
    for axis, (starts, step) in enumerate(zip(grid.starts, grid.stride, strict=True), start=1):
        layers, last = np.moveaxis(patches, channel_axis + 1, 0), starts[-1]
        shape, before = list(layers.shape[1:]), [slice(None)] * axis
        shape[axis] = last + len(layers)
        patches = np.zeros(shape, patches.dtype)
        for offset, layer in enumerate(layers):
            patches[*before, offset : offset + last : step] += layer[*before, :-1]
            patches[*before, offset + last] += layer[*before, -1]
    return np.moveaxis(patches, channel_axis, 1)


def remove_means(patches: np.ndarray) -> np.ndarray:
    """Centre each channel of contiguous ``(n, C, *shape)`` patches, in place."""
    rows = patches.reshape(*patches.shape[:2], -1)
    rows -= np.einsum("nct->nc", rows)[..., None] / rows.shape[2]  # mean is slow on short rows
    return patches


def tile_noise(
    find_noise: Callable[[np.ndarray], np.ndarray], dtype: np.dtype, tile: PatchTile, run: Runner
) -> np.ndarray:
    """The sum of ``find_noise(patches)`` over the tile's patches, in the data's units."""
    view = windows(normalise(tile.signals, tile.std, dtype), tile.grid.shape)
    taken = np.ascontiguousarray(view[np.ix_(np.arange(len(view)), *tile.grid.starts)])
    patches = remove_means(taken.reshape(-1, tile.signals.shape[1], *tile.grid.shape))
    if tile.levels is None:
        residuals = find_noise(patches)
    else:
        levels = per_channel(tile.levels.reshape(patches.shape[:2]), patches)
        residuals = find_noise(patches / levels) * levels
    noise = _overlap_add(residuals.reshape(taken.shape), tile.grid)
    return noise[tuple(map(slice, tile.signals.shape))] * per_channel(tile.std, noise)


def average(sums: np.ndarray, noise: Noise, grid: PatchGrid) -> np.ndarray:
    """Divide by the patches that hold each entry, in place. A mask has no noise to remove."""
    for axis, starts, size in zip(spatial_axes(sums), grid.starts, grid.shape, strict=True):
        coverage = np.convolve(np.bincount(starts), np.ones(size, int))[: sums.shape[axis]]
        np.moveaxis(sums, axis, -1)[...] /= coverage
    for sample, traits in zip(sums, noise.traits, strict=True):
        if (variance := traits.local_variance(whole_box(grid.lengths))) is not None:
            sample *= variance[0] > 0
    return sums


class Assessed(NamedTuple):
    """A batch with its noise, as patches are to be taken from it."""

    prepared: Prepared
    noise: Noise  # of ``signals``
    components: Components | None

    @classmethod
    def of(cls, prepared: Prepared, noise: Noise, n_channels: int) -> Assessed:
        """For patches of so many channels: all, or one."""
        signals = prepared.signals
        if n_channels == signals.shape[1]:
            return cls(prepared, noise, None)
        components = Components.of(signals, noise, compute_dtype(signals.dtype))
        return cls(prepared, components.noise, components)

    @property
    def signals(self) -> np.ndarray:
        return self.prepared.signals if self.components is None else self.components.planes

    def less(self, noise: np.ndarray) -> np.ndarray:
        """The batch less the noise that was found in ``signals``, which is overwritten."""
        noise = noise if self.components is None else self.components.to_channels(noise)
        return np.subtract(self.prepared.signals, noise, out=noise)


def draw_noisy_patches(
    batches: Sequence[np.ndarray],
    shapes: list[Shape],
    policy: NoisePolicy,
    out: np.ndarray,
    rng: np.random.Generator,
    progress: Progress,
) -> np.ndarray:
    """At most as many distinct patches as ``out`` holds, centred and in units of their noise."""
    shape, n_channels = out.shape[2:], out.shape[1]
    counts = [
        (n * n_held // n_channels, *np.maximum(np.subtract(lengths, shape), 0) + 1)
        for n, n_held, *lengths in shapes
    ]
    edges = np.cumsum([0, *map(math.prod, counts)])
    drawn = rng.choice(edges[-1], min(len(out), edges[-1]), replace=False)
    owners = np.searchsorted(edges, drawn, "right") - 1
    for number in progress(numbers := np.unique(owners), len(numbers)):
        prepared = policy.prepare(batches[number])
        assessed = Assessed.of(prepared, policy.assess(prepared), n_channels)
        batch, noise, rows = assessed.signals, assessed.noise, np.flatnonzero(owners == number)
        corners = np.unravel_index(drawn[rows] - edges[number], counts[number])
        low, high = value_range(batch)
        std = np.where(noise.std > 0, noise.std, _CLEAN_UNIT * (high - low))[corners[0]]
        levels = patch_levels(noise, PatchGrid(batch.shape[2:], shape, (1,) * len(shape)))
        std = std if levels is None else std * levels[corners]
        out[rows] = normalise(windows(batch, shape)[corners], std, out.dtype)
    return out[: len(drawn)]


class PatchPlan(NamedTuple):
    """How patches are taken from pieces."""

    policy: NoisePolicy
    strength: float
    shape: Shape  # of a patch, with its channels first
    stride: Shape

    def tiles(self, shape: Shape) -> list[Tile]:
        """The pieces of a sample of shape ``(C, *spatial)``, whose patches are the sample's own."""
        return noise_tiles(shape, self.shape[1:], tuple(2 * step for step in self.stride))

    def assess(self, piece: Piece, run: Runner) -> Assessed:
        return Assessed.of(*self.policy.assess_piece(piece), self.shape[0])

    def denoise(
        self,
        pieces: list[Piece],
        n_channels: int,
        find_sums: Callable[[list[PatchTile]], Iterator[np.ndarray]],
        mapper: Mapper,
    ) -> Iterator[np.ndarray]:
        """Yield each piece less its noise. ``find_sums`` gives `tile_noise` of tiles, in order."""
        sizes = [(p.rows.stop - p.rows.start) * math.prod(p.tile.shape) for p in pieces]
        turns = np.cumsum(sizes) * n_channels // _TURN_VALUES
        for _, turn in itertools.groupby(zip(turns, pieces, strict=True), lambda pair: pair[0]):
            yield from self._denoise([piece for _, piece in turn], find_sums, mapper)

    def _denoise(
        self,
        pieces: list[Piece],
        find_sums: Callable[[list[PatchTile]], Iterator[np.ndarray]],
        mapper: Mapper,
    ) -> Iterator[np.ndarray]:
        assessed = list(mapper(self.assess, pieces))
        grids, tiles = [PatchGrid(p.tile.shape, self.shape[1:], self.stride) for p in pieces], []
        for batch, grid in zip(assessed, grids, strict=True):
            scaled = batch.noise._replace(std=self.strength * batch.noise.std)
            tiles.append(split_patch_tiles(batch.signals, scaled, grid))
        shares = find_sums(list(itertools.chain(*tiles))) if any(tiles) else iter(())
        for piece, batch, grid, own in zip(pieces, assessed, grids, tiles, strict=True):
            sums = np.zeros_like(batch.signals, compute_dtype(batch.signals.dtype), subok=False)
            for tile in own:
                sums[tile.box] += next(shares)
            denoised = batch.less(average(sums, batch.noise, grid))
            if batch.prepared.markers is not None:
                batch.prepared.put_markers_back(denoised, piece.read())
            yield piece.kept(denoised)
        next(shares, None)  # closes the workers and the progress bar
