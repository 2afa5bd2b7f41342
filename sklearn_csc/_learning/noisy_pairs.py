"""Training pairs for a denoiser, from clean data, noisy data, or both."""

import math
from typing import NamedTuple

import numpy as np

from .._models.denoising import per_channel
from .._models.noise import Noise, draw_noise
from .._ops.geometry import Shape, spatial_axes
from .._ops.patches import crop_shape, draw_corners, patch_view
from .flow import Pair

PAIR_POSITIONS = 4096


class Source(NamedTuple):
    """A batch of training samples."""

    signals: np.ndarray
    noise: Noise  # what the signals already hold
    clean: np.ndarray | None
    levels: np.ndarray  # (2, n, C): the range of the total noise to train at


def _turn(crops: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mirror and transpose images and volumes. Time has a direction, so 1-D signals stay."""
    if crops.ndim == 3:
        return crops
    crops = np.flip(crops, tuple(axis for axis in spatial_axes(crops) if rng.integers(2)))
    return crops.swapaxes(-1, -2) if rng.integers(2) and len(set(crops.shape[-2:])) == 1 else crops


def _draw_pair(source: Source, atom_shape: Shape, rng: np.random.Generator) -> Pair:
    shape = crop_shape(source.signals.shape[2:], PAIR_POSITIONS, tuple(4 * n for n in atom_shape))
    n_fit = min(PAIR_POSITIONS, source.signals[:, 0].size) // math.prod(shape)
    corners = draw_corners(source.signals, shape, max(1, n_fit), rng)
    rows, crops = corners[0], patch_view(source.signals, shape)[corners]
    offset = crops.mean(spatial_axes(crops), float, keepdims=True)
    own, mixture = per_channel(source.noise.std[rows], crops), source.noise.mixtures[rows[0]]
    if source.clean is not None:
        total, noisy = own, crops - offset
        target = patch_view(source.clean, shape)[corners] - offset
    else:
        low, high = source.levels[:, rows]
        share = rng.random((len(rows), 1))
        total = per_channel(low ** (1 - share) * high**share, crops)
        added = np.sqrt(np.maximum(total**2 - own**2, 0))
        if mixture is not None and own.mean() < added.mean():
            mixture = None
        crops = _turn(crops - offset, rng)
        fresh = draw_noise(crops.shape, mixture, rng)
        # The noise of the target is independent of the input's, so it averages out.
        opposite = np.divide(own**2, added, out=np.zeros(own.shape), where=added > 0)
        noisy, target = crops + added * fresh, crops - opposite * fresh
    unit = np.divide(1, total, out=np.zeros(total.shape), where=total > 0)
    return Pair((noisy * unit).astype(np.float32), (target * unit).astype(np.float32), mixture)


def draw_pairs(
    sources: list[Source],
    cumulative_sizes: np.ndarray,
    atom_shape: Shape,
    n_pairs: int,
    rng: np.random.Generator,
) -> list[Pair]:
    """Crops from sources that are picked in proportion to their size."""
    picks = np.searchsorted(cumulative_sizes, rng.random(n_pairs) * cumulative_sizes[-1])
    return [_draw_pair(sources[pick], atom_shape, rng) for pick in picks]
