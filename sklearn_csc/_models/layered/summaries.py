"""What the layers never see: each channel's level, loudness, trend and range of values."""

import math
from typing import NamedTuple

import numpy as np

from ..._ops.geometry import Shape
from ..._ops.pieces import overview
from ..._ops.pooling import windows
from ..._ops.stores import Unread

N_MAIN = 2  # level and loudness come first among a channel's summaries; then a trend for each axis
RESOLUTION = 1e-3  # of a channel's usual loudness: smaller differences may be rounding error
_CELLS = (4, 4, 2)  # along each axis, by rank
_QUANTILES = np.array([0, 0.1, 0.25, 0.5, 0.75, 0.9, 1])
_SORTED_POSITIONS = 1 << 16


def measure(
    batch: np.ndarray, loudness: np.ndarray, scales: np.ndarray, full_shape: Shape
) -> np.ndarray:
    """``[sample, summary, channel]`` of raw samples or their mosaics, in units of ``scales``."""
    n, n_channels, *shape = batch.shape
    axes, cells = tuple(range(2, batch.ndim)), batch
    for axis in axes:
        spans = (slice(w.start, w.stop) for w in windows(shape[axis - 2], _CELLS[len(shape) - 1]))
        means = (cells[*[slice(None)] * axis, span].mean(axis, float) for span in spans)
        cells = np.stack(list(means), axis)
    flat = (n, n_channels, -1)
    trends = [(cells.take(-1, a) - cells.take(0, a)).reshape(flat).mean(2) for a in axes]
    step = math.ceil((math.prod(shape) / _SORTED_POSITIONS) ** (1 / len(shape)))
    values = np.sort(
        batch[:, :, *[slice(None, None, step)] * len(shape)].reshape(flat).astype(float)
    )
    quantiles = values[..., np.rint(_QUANTILES * (values.shape[2] - 1)).astype(int)]
    parts = [batch.mean(axes, float), *trends, cells.reshape(flat), quantiles]
    level, *others = np.moveaxis(np.dstack(parts) / scales[:, None], 2, 0)
    size = np.full_like(level, math.log(math.prod(full_shape)))
    return np.stack([level, np.log(loudness + RESOLUTION**2), *others, size], axis=1)


def to_ranks(measured: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Where each summary stands among those of training, from 0 to 1. One row for each sample.

    Half of that is by rank, which suits any distribution, and half by value, which keeps gaps.
    """
    low, high = knots[:-1], knots[1:]
    widths = np.maximum(high - low, RESOLUTION)
    steps = ((measured[:, None] - (low + high) / 2) / widths).clip(-0.5, 0.5) + 0.5
    heights = (1 / len(widths) + widths / widths.sum(axis=0)) / 2
    return np.einsum("nksc,ksc->nsc", steps, heights).reshape(len(measured), -1)


class Summaries(NamedTuple):
    """The main summaries themselves, and thresholded mixtures of the ranks of all."""

    knots: np.ndarray  # [quantile, summary, channel] in training
    picks: np.ndarray  # (few, n_mixtures): the ranks that each mixture reads
    weights: np.ndarray  # likewise
    thresholds: np.ndarray  # (n_mixtures,)

    def n_features(self, rank: int) -> int:
        return (N_MAIN + rank) * self.knots.shape[2] + len(self.thresholds)

    def features(self, batch: Unread, loudness: np.ndarray, scales: np.ndarray) -> np.ndarray:
        mosaic, main = np.asarray(overview(batch, batch.shape[1:])), slice(N_MAIN + batch.ndim - 2)
        measured = measure(mosaic, loudness, scales, batch.shape[2:])
        low, middle, high = self.knots[[1, len(self.knots) // 2, -2], main]
        # Nearly linear over the range of training, and gentle with what lies far beyond it.
        own = np.arcsinh((measured[:, main] - middle) / (high - low + 10 * RESOLUTION))
        ranks = to_ranks(measured, self.knots)
        terms = zip(self.picks, self.weights, strict=True)
        mixed = sum((ranks.take(picks, 1) * weights for picks, weights in terms), -self.thresholds)
        return np.hstack([own.reshape(len(batch), -1), np.maximum(mixed, 0)])
