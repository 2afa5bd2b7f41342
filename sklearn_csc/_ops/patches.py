"""Taking patches and crops from signals."""

import itertools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .geometry import Shape, spatial_axes
from .stores import Unread


def patch_view(signals: np.ndarray, shape: Shape) -> np.ndarray:
    """Every patch that fits, as a view of shape ``(n, *positions, C, *shape)``."""
    windows = sliding_window_view(signals, shape, spatial_axes(signals))  # type: ignore[call-overload]
    return np.moveaxis(windows, 1, signals.ndim - 1)


def patch_step(lengths: Shape, shape: Shape, limit: int, min_step: int) -> int:
    """A step between patches that leaves ``limit`` of them at most."""
    counts, step = np.subtract(lengths, shape) + 1, min_step
    while np.prod(-(-counts // step)) > limit:
        step += 1 + step // 8
    return step


def spread_patches(signals: np.ndarray, shape: Shape, limit: int, min_step: int = 1) -> np.ndarray:
    """About ``limit`` evenly spread patches of each sample at most, as ``(n, P, C, *shape)``."""
    step = patch_step(signals.shape[2:], shape, limit, min_step)
    chosen = patch_view(signals, shape)[:, *[slice(None, None, step)] * len(shape)]
    return chosen.reshape(len(signals), -1, signals.shape[1], *shape)


def draw_corners(
    signals: np.ndarray, shape: Shape, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Random indices into `patch_view`."""
    limits = (len(signals), *(np.subtract(signals.shape[2:], shape) + 1))
    return tuple(rng.integers(limit, size=count) for limit in limits)


def crop_shape(shape: Shape, n_positions: int, at_least: Shape | int = 1) -> Shape:
    """A crop of about ``n_positions`` that is as near to a cube as the sample allows."""
    crop, floors = list(shape), np.broadcast_to(at_least, len(shape))
    for done, axis in enumerate(np.argsort(shape)):
        side = round(n_positions ** (1 / (len(shape) - done)))
        crop[axis] = min(shape[axis], max(side, int(floors[axis])))
        n_positions = max(1, n_positions // crop[axis])
    return tuple(crop)


def _read_crops(signals: Unread, shape: Shape, corners: tuple[np.ndarray, ...]) -> np.ndarray:
    starts = np.transpose(corners)
    boxes = (map(slice, start[1:], start[1:] + shape, strict=True) for start in starts)
    return np.array([signals[row, :, *box] for row, box in zip(corners[0], boxes, strict=True)])


def subsample(
    batches: list[Unread], max_positions: int, at_least: Shape | int, rng: np.random.Generator
) -> list[Unread]:
    """The batches, or random samples and crops of them if they hold more than ``max_positions``."""
    sizes = np.array([batch[:, 0].size for batch in batches])
    if sizes.sum() <= max_positions:
        return batches
    piece = min(max_positions // 64, int(sizes.max()))  # small batches are taken whole
    taken = []
    shares = rng.multinomial(max_positions // piece, sizes / sizes.sum())
    for batch, share in itertools.compress(zip(batches, shares, strict=True), shares):
        shape = crop_shape(batch.shape[2:], piece, at_least)
        count = -(-share * piece // math.prod(shape))
        if count and len(shape) == 1 and shape != batch.shape[2:]:
            # Overlapping crops would show one artefact several times, as if it recurred.
            n_crops = batch.shape[2] // shape[0]
            rows, at = np.divmod(np.sort(rng.permutation(len(batch) * n_crops)[:count]), n_crops)
            taken.append(_read_crops(batch, shape, (rows, at * shape[0])))
        elif count and shape == batch.shape[2:]:
            taken.append(batch[np.sort(rng.permutation(len(batch))[:count])])
        elif count:
            taken.append(_read_crops(batch, shape, draw_corners(batch, shape, count, rng)))
    return taken
