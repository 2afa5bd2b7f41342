"""From batches of samples to training patches, and to the samples less their noise."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ..._ops.arrays import compute_dtype
from ..._ops.geometry import Shape
from ..._ops.threads import Mapper, Progress, Runner
from ..noise.model import Noise
from ..noise.policy import NoisePolicy, Prepared, normalise, value_range
from .tiles import PatchGrid, PatchTile, average, patch_levels, split_patch_tiles, windows

_CLEAN_UNIT = 0.1  # of its range: the level at which data with no noise is shown, to learn from


def _assess(
    policy: NoisePolicy, batch: np.ndarray, run: Runner | None = None
) -> tuple[Prepared, Noise]:
    prepared = policy.prepare(batch)
    return prepared, policy.assess(prepared)


def draw_noisy_patches(
    batches: Sequence[np.ndarray],
    policy: NoisePolicy,
    out: np.ndarray,
    rng: np.random.Generator,
    progress: Progress,
) -> np.ndarray:
    """At most as many distinct patches as ``out`` holds, centred and in units of their noise."""
    shape = out.shape[2:]
    counts = [(len(b), *np.maximum(np.subtract(b.shape[2:], shape), 0) + 1) for b in batches]
    edges = np.cumsum([0, *map(math.prod, counts)])
    drawn = rng.choice(edges[-1], min(len(out), edges[-1]), replace=False)
    owners = np.searchsorted(edges, drawn, "right") - 1
    for number in progress(numbers := np.unique(owners), len(numbers)):
        prepared, noise = _assess(policy, batches[number])
        batch, rows = prepared.signals, np.flatnonzero(owners == number)
        corners = np.unravel_index(drawn[rows] - edges[number], counts[number])
        low, high = value_range(batch)
        std = np.where(noise.std > 0, noise.std, _CLEAN_UNIT * (high - low))[corners[0]]
        levels = patch_levels(noise, PatchGrid(batch.shape[2:], shape, (1,) * len(shape)))
        std = std if levels is None else std * levels[corners]
        out[rows] = normalise(windows(batch, shape)[corners], std, out.dtype)
    return out[: len(drawn)]


def denoise_by_patches(
    batches: Sequence[np.ndarray],
    policy: NoisePolicy,
    strength: float,
    make_grid: Callable[[Shape], PatchGrid],
    find_sums: Callable[[list[PatchTile]], Iterator[np.ndarray]],
    mapper: Mapper,
) -> Iterator[np.ndarray]:
    """Yield each batch less its noise. ``find_sums`` gives `tile_noise` of all tiles, in order."""
    assessed = list(mapper(partial(_assess, policy), batches))
    grids, tiles = [make_grid(batch.signals.shape[2:]) for batch, _ in assessed], []
    for (batch, noise), grid in zip(assessed, grids, strict=True):
        tiles.append(
            split_patch_tiles(batch.signals, noise._replace(std=strength * noise.std), grid)
        )
    shares = find_sums(list(itertools.chain(*tiles))) if any(tiles) else iter(())
    for original, (batch, noise), grid, own in zip(batches, assessed, grids, tiles, strict=True):
        sums = np.zeros_like(original, compute_dtype(original.dtype), subok=False)
        for tile in own:
            sums[tile.box] += next(shares)
        denoised = np.subtract(batch.signals, average(sums, noise, grid), out=sums)
        yield batch.put_markers_back(denoised, original)
    next(shares, None)  # closes the workers and the progress bar
