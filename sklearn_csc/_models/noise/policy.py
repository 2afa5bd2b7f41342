"""Deciding which noise each sample has: what was given, what a fit saw, or its own."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._ops import pieces
from ..._ops.arrays import compute_dtype
from ..._ops.blocks import repeat_blocks
from ..._ops.geometry import Shape, per_channel, spatial_axes
from ..._ops.pyramid import pair_means
from ..._ops.tiles import Box, Tile, whole_box, whole_tile
from .defects import fill_gaps, find_markers, repair
from .model import Noise, Traits, measure_noise, white_noise
from .prediction import predict_gaps

_HARMLESS = 0.05  # relative; a wrong level costs nothing that matters below this
_NO_NOISE = 1e-12  # of a channel's range; dividing by less would overflow float32


class Prepared(NamedTuple):
    """A batch with its gaps filled and its defects repaired."""

    signals: np.ndarray
    missing: np.ndarray | None
    markers: np.ndarray | None = None  # the missing values that are numbers, and are to stay

    @property
    def gaps(self) -> np.ndarray | None:
        """The missing values that are to be filled, if there are any."""
        if self.missing is None or self.markers is None:
            return self.missing
        return gaps if (gaps := self.missing & ~self.markers).any() else None

    def put_markers_back(self, result: np.ndarray, original: np.ndarray) -> np.ndarray:
        """The result may be finer than the original, by a whole factor."""
        if self.markers is not None:
            shape = result.shape[2:]
            block = tuple(np.floor_divide(shape, original.shape[2:]))
            values, markers = (repeat_blocks(x, block, shape) for x in (original, self.markers))
            np.copyto(result, values, where=markers)
        return result

    def observed_sums(self, values: np.ndarray, box: Box) -> np.ndarray:
        """``(n, 2)``: each sample's sum over the observed values in a box, and their number."""
        observed = np.broadcast_to(True if self.missing is None else ~self.missing, values.shape)
        values, observed = values[:, :, *box], observed[:, :, *box]
        axes = tuple(range(1, values.ndim))
        return np.stack([values.sum(axes, where=observed), observed.sum(axes)], axis=1)

    def select(self, rows: Sequence[int], channels: Sequence[int]) -> Prepared:
        if (len(rows), len(channels)) == self.signals.shape[:2]:
            return self
        index = np.ix_(rows, channels)
        return Prepared(self.signals[index], None if self.missing is None else self.missing[index])


class NoisePolicy(NamedTuple):
    """With no ``given`` level, each sample's noise is measured."""

    given: np.ndarray | None  # (C,) or (C, *spatial): the level of white noise
    pooled: np.ndarray | None = None  # (C,): steadier than the estimates that agree with it

    def select(self, channels: Sequence[int]) -> NoisePolicy:
        return NoisePolicy._make(None if part is None else part[list(channels)] for part in self)

    @property
    def is_map(self) -> bool:
        return self.given is not None and self.given.ndim > 1

    def within(self, box: Box) -> NoisePolicy:
        return self._replace(given=self.given[:, *box]) if self.is_map else self  # type: ignore[index]

    def surveys(self, mosaic: np.ndarray) -> bool:
        """Whether a huge sample's noise is measured once. A recording's may change as it goes."""
        return mosaic.ndim > 3 and not self.is_map

    def at_strength(self, strength: float, n_channels: int) -> NoisePolicy:
        """At a strength of zero there is no noise, so that even the defects stay."""
        return self if strength else NoisePolicy(np.zeros(n_channels))

    def prepare(self, batch: np.ndarray) -> Prepared:
        """A given level declares the noise to be white, so nothing is then taken for a defect."""
        dtype = compute_dtype(batch.dtype)
        missing = markers = find_markers(batch)
        if batch.dtype.kind == "f" and np.isnan(batch.min()):
            missing = np.isnan(batch) if markers is None else np.isnan(batch) | markers
        if missing is not None:
            fill = predict_gaps if batch.ndim == 3 else fill_gaps
            batch = fill(batch.astype(dtype, copy=False), missing)
        return Prepared(repair(batch, dtype) if self.given is None else batch, missing, markers)

    def assess(self, batch: Prepared) -> Noise:
        """The noise. It is zero in a channel that is constant, or nearly free of it."""
        signals = batch.signals
        if self.given is not None:
            noise = _given_noise(self.given, len(signals))
        else:
            noise = measure_noise(signals, batch.missing)
            if self.pooled is not None:
                margin = math.exp(_HARMLESS + 6 / math.sqrt(signals[0, 0].size))
                agrees = (noise.std <= self.pooled * margin) & (self.pooled <= noise.std * margin)
                noise = noise._replace(std=np.where(agrees, self.pooled, noise.std))
        low, high = value_range(signals)
        is_noisy = (low < high) & (noise.std > _NO_NOISE * high - _NO_NOISE * low)
        return noise._replace(std=noise.std * is_noisy)

    def survey(self, mosaic: np.ndarray) -> Noise | None:
        """What the pieces of a huge sample are to know."""
        if not self.surveys(mosaic):
            return None
        std, [traits] = self.assess(self.prepare(mosaic))
        return Noise(std, [traits._replace(variance=None)])

    def assess_piece(self, piece: pieces.Piece) -> tuple[Prepared, Noise]:
        policy = self.within(piece.tile.outer)
        prepared = policy.prepare(piece.read_anchored())
        if piece.known is None:
            return prepared, policy.assess(prepared)
        std, [traits] = piece.known
        return prepared, Noise(std, [traits.moved_to(piece, prepared.signals[0])])


def noise_tiles(
    shape: Shape, halos: int | Shape, multiple: int | Shape, most: float = math.inf
) -> list[Tile]:
    """Of a sample of shape ``(C, *spatial)``. Most are small enough to be measured whole."""
    if math.prod(shape) <= 2 * pieces.PIECE_VALUES:
        return [whole_tile(shape[1:])]
    return pieces.piece_tiles(shape, halos, multiple, most=most)


def value_range(signals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of each sample and channel."""
    axes = spatial_axes(signals)
    return signals.min(axes).astype(float), signals.max(axes).astype(float)


def typical_levels(levels: np.ndarray) -> np.ndarray:
    """The median of each channel's levels above zero. Axis 0 counts the channels."""
    rows = levels.reshape(len(levels), -1)
    return np.array([np.median(row[row > 0]) if row.any() else 0 for row in rows], float)


def _given_noise(given: np.ndarray, n_samples: int) -> Noise:
    if given.ndim == 1:
        return white_noise(np.tile(given, (n_samples, 1)))
    std = typical_levels(given)
    relative = given / per_channel(np.where(std > 0, std, 1)[None], given[None])
    variance = pair_means(np.square(np.minimum(relative, 1e9), dtype=np.float32))[0]
    return Noise(np.tile(std, (n_samples, 1)), [Traits(variance)] * n_samples)


def level_maps(noise: Noise, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """The standard deviation at each position, as ``(n, C, *shape)``."""
    maps = np.ones((*noise.std.shape, *shape), dtype)
    for sample, traits in zip(maps, noise.traits, strict=True):
        if (variance := traits.local_variance(whole_box(shape))) is not None:
            np.sqrt(variance[0], out=sample)
    maps *= per_channel(noise.std, maps)
    return maps


def normalise(signals: np.ndarray, std: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Centred signals in units of their noise; zero where there is no noise."""
    wide = np.result_type(signals.dtype, dtype)
    # Halves, since the difference of two finite values may overflow.
    centred = np.multiply(signals, 0.5, dtype=wide)
    centred -= centred[:, :, *[slice(1)] * (signals.ndim - 2)].copy()
    units = per_channel(np.where(std > 0, std / 2, np.inf), signals)
    np.divide(centred, units, out=centred, casting="unsafe")
    centred -= centred.mean(spatial_axes(signals), float, keepdims=True).astype(wide)
    return centred.astype(dtype, copy=False)
