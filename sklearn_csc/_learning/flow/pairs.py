"""Training pairs for a denoiser, from clean data, noisy data, or both."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._models.flow.weights import Conditions, Flow
from ..._models.noise.model import Noise, measure_noise, white_noise
from ..._models.noise.policy import NoisePolicy, Prepared
from ..._models.noise.spectrum import draw_noise, fit_under
from ..._ops.geometry import per_channel, spatial_axes
from ..._ops.patches import crop_shape, draw_corners, patch_view, spread_patches
from ..._ops.pyramid import pair_means
from .gradients import Pair

PAIR_POSITIONS = 4096  # a crop whose maps stay in the cache, and whose edge is a small part of it
_ADDED = 0.5  # the noise added to noisy data, over that which it holds
# Interpolated pixels have no noise of their own, and would give added noise away. White noise of
# this relative level hides that.
_VEIL = 0.45
_NEARLY_CLEAN = 0.1  # noise below this share of the data's spread teaches too little
_WIDE_RANGE = (0.02, 0.8)  # of the data's spread
_CLEAN_BELOW = 0.6  # data with less than this share of a given level is taken to be clean
# A flow that has never met more noise than it was told of draws fibres in it.
_UNDERSTATED_SHARE, _UNDERSTATED_BY = 0.12, 1.35
_MERGED_CROPS = 4  # a guide's calls on one crop are too short to be efficient


class Examples(NamedTuple):
    """A batch of training samples."""

    batch: Prepared
    noise: Noise  # what the signals already hold
    clean: np.ndarray | None = None
    levels: np.ndarray | None = None  # (2, n, C): the range of the total noise to train at


def paired_examples(noisy: np.ndarray, clean: np.ndarray, policy: NoisePolicy) -> Examples:
    prepared = policy.prepare(noisy)
    return Examples(prepared, policy.assess(prepared), clean)


def clean_examples(clean: np.ndarray, levels: tuple[float, float]) -> Examples:
    none = np.zeros(clean.shape[:2])
    prepared = NoisePolicy(none[0]).prepare(clean)
    return Examples(prepared, white_noise(none), None, np.add.outer(levels, none))


def _spreads(signals: np.ndarray) -> np.ndarray:
    values = spread_patches(signals, (1,) * (signals.ndim - 2), 1 << 16)
    return values.std(axis=1, dtype=float).reshape(signals.shape[:2])


def prior_examples(sharp: np.ndarray) -> Examples:
    """For a flow that is to restore, and so meets every level of noise."""
    examples = clean_examples(sharp, (0, 0))
    return examples._replace(
        levels=np.multiply.outer(_WIDE_RANGE, _spreads(examples.batch.signals))
    )


def lone_examples(batch: np.ndarray, policy: NoisePolicy) -> Examples:
    """Data that comes alone, and may be noisy or clean."""
    prepared = policy.prepare(batch)
    noise = policy.assess(prepared)
    least = noise.std * math.hypot(1, _ADDED)
    if policy.given is None:
        # Nearly clean data must prepare the flow for any noise that comes later.
        spread = _spreads(prepared.signals)
        wide = np.maximum(least, np.multiply.outer(_WIDE_RANGE, spread))
        is_white = np.array([[traits.variance is None] for traits in noise.traits])
        levels = np.where(is_white & (noise.std < _NEARLY_CLEAN * spread), wide, least)
        return Examples(prepared, noise, None, levels)
    measured = measure_noise(prepared.signals, prepared.missing).std
    is_clean = measured < _CLEAN_BELOW * noise.std
    held = noise._replace(std=np.where(is_clean, measured, noise.std))
    levels = np.array([np.where(is_clean, noise.std, least)] * 2)
    return Examples(prepared, held, None, levels)


def _turn(crops: list[np.ndarray], rng: np.random.Generator) -> list[np.ndarray]:
    """Mirror and transpose images and volumes. Time has a direction, so 1-D signals stay."""
    if crops[0].ndim == 3:
        return crops
    axes = tuple(axis for axis in spatial_axes(crops[0]) if rng.integers(2))
    swaps = rng.integers(2) and len(set(crops[0].shape[-2:])) == 1
    return [np.flip(crop, axes).swapaxes(-1, -2 if swaps else -1) for crop in crops]


def _draw_pair(source: Examples, flow: Flow, rng: np.random.Generator) -> Pair:
    signals, missing = source.batch.signals, source.batch.missing
    shape = crop_shape(signals.shape[2:], PAIR_POSITIONS, tuple(4 * n for n in flow.atom_shape))
    n_fit = min(PAIR_POSITIONS, signals[:, 0].size) // math.prod(shape)
    corners = draw_corners(signals, shape, max(1, n_fit), rng)
    rows, crops = corners[0], patch_view(signals, shape)[corners]
    # Only a sample that is too large to share a pair has traits of its own.
    traits, own = source.noise.traits[rows[0]], per_channel(source.noise.std[rows], crops)
    box = tuple(slice(at[0], at[0] + n) for at, n in zip(corners[1:], shape, strict=True))
    local = traits.local_variance(box)
    variance = np.ones(crops.shape, np.float32) * (1 if local is None else local)
    observed, fresh_variance = variance > 0, traits.stein_variance(crops, box)
    if missing is not None:
        observed &= ~patch_view(missing, shape)[corners]
    offset = crops.mean(spatial_axes(crops), float, keepdims=True)
    target = crops if source.clean is None else patch_view(source.clean, shape)[corners]
    noisy, target, variance, fresh_variance, observed = _turn(
        [crops - offset, target - offset, variance, fresh_variance, observed], rng
    )
    total, mixture, cues = own, traits.mixture, traits.cues
    if source.levels is not None:
        low, high = source.levels[:, rows]
        total = per_channel(low + rng.random((len(rows), 1)) * (high - low), crops)
        added = np.sqrt(np.maximum(total**2 - own**2, 0))
        if own.mean() < added.mean():
            mixture = cues = None
        fresh = draw_noise(crops.shape, mixture, rng) * np.sqrt(fresh_variance)
        if mixture is not None:
            fresh = fit_under(fresh, noisy / np.where(own > 0, own, np.inf))
            noisy = noisy + _VEIL * own * draw_noise(crops.shape, None, rng)
        # The noise of the target is independent of the input's, so it averages out.
        opposite = np.divide(own**2, added, out=np.zeros(own.shape), where=added > 0)
        noisy, target = noisy + added * fresh, target - opposite * fresh
        if not own.any() and rng.random() < _UNDERSTATED_SHARE:
            total = total / rng.uniform(1, _UNDERSTATED_BY)
    conditions = Conditions(
        None if local is None else pair_means(variance.mean(axis=1, keepdims=True)),
        None if flow.guide else mixture,
        None if cues is None else np.tile(cues.astype(np.float32), (len(rows), 1)),
    )
    unit = np.where(total > 0, total, np.inf)
    noisy, target = ((side / unit).astype(np.float32) for side in (noisy, target))
    return Pair(noisy, target, conditions, observed)


def _merge(pairs: list[Pair]) -> Pair:
    """One batch of pairs of the same shape, for a flow with a guide."""

    def join(parts: tuple[np.ndarray | None, ...], default: float) -> np.ndarray | None:
        given = [part for part in parts if part is not None]
        filler = np.full_like(given[0], default) if given else None
        return np.concatenate([filler if p is None else p for p in parts]) if given else None

    noisy, target, conditions, observed = zip(*pairs, strict=True)
    variances, cues = zip(*((own.variance, own.cues) for own in conditions), strict=True)
    joined = Conditions(variance=join(variances, 1), cues=join(cues, 0))
    return Pair(np.concatenate(noisy), np.concatenate(target), joined, np.concatenate(observed))


def draw_minibatches(
    sources: list[Examples], flow: Flow, n_pairs: int, rng: np.random.Generator
) -> Iterator[list[Pair]]:
    """Crops without end, from sources that are picked in proportion to their size."""
    ends = np.cumsum([source.batch.signals.size for source in sources])
    while True:
        picks = np.searchsorted(ends, rng.random(n_pairs) * ends[-1])
        pairs = [_draw_pair(sources[pick], flow, rng) for pick in picks]
        if flow.guide and len({pair.noisy.shape for pair in pairs}) == 1:
            pairs = [_merge(pairs[i : i + _MERGED_CROPS]) for i in range(0, n_pairs, _MERGED_CROPS)]
        yield pairs
