"""From raw samples to what the first layer reads: no baseline, and channels of one scale."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..._ops.arrays import as_floats
from ..._ops.baseline import baseline_reach, split_raw
from ..._ops.geometry import Shape
from ..._ops.pieces import piece_tiles
from ..._ops.stores import Unread
from ..._ops.tiles import Tile, whole_tile

_PEAKEDNESS = 3.0  # root mean square over mean magnitude; noise has 1.25, and an ECG about 2
_SILENCE = 1e-6  # of the usual loudness: a fainter sample is rounding error, and stays faint


class Regions(NamedTuple):
    """The detail of a batch, a bounded region at a time."""

    tiles: list[Tile]
    read: Callable[[int], np.ndarray]  # from a tile's number; the last one read is kept

    def loudness(self) -> np.ndarray:
        """``(n, C)``: the root mean square of the detail, unless a few spikes make that large."""
        sums, size = np.zeros(()), 0
        for number, tile in enumerate(self.tiles):
            own = np.abs(self.read(number)[:, :, *tile.kept])
            rows = own.reshape(*own.shape[:2], -1)
            powers = rows.sum(2, float), np.einsum("ncp,ncp->nc", rows, rows, dtype=float)
            sums, size = sums + np.stack(powers), size + rows.shape[2]
        return np.minimum(np.sqrt(sums[1] / size), _PEAKEDNESS * sums[0] / size)


class Intake(NamedTuple):
    baseline: str | None
    baseline_size: Shape
    boundary: str
    scales: np.ndarray | None = None  # (C,): each channel's usual loudness; None changes nothing

    def balance(self, signals: np.ndarray, power: int = -1) -> np.ndarray:
        """Give samples or atoms channels of one scale; ``power=1`` gives the data's own back."""
        if self.scales is None or len(self.scales) == 1:
            return signals
        factors = (self.scales / self.usual_loudness) ** power
        return signals * factors.astype(signals.dtype).reshape(-1, *[1] * (signals.ndim - 2))

    def split(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray | int]:
        """The balanced detail, and the baseline in the data's units."""
        signals = self.balance(as_floats(batch))
        detail, slow = split_raw(signals, self.baseline_size, self.boundary, self.baseline)
        return detail, slow if isinstance(slow, int) else self.balance(slow, 1)

    def regions(self, batch: Unread, halos: int | Shape = 0, multiple: int = 1) -> Regions:
        halos = tuple(np.add(halos, baseline_reach(self.baseline_size)).tolist())
        tiles = piece_tiles(batch.shape[1:], halos, multiple, self.boundary == "circular")
        return Regions(tiles, lru_cache(1)(lambda n: self.split(tiles[n].take(batch))[0]))

    def relative_loudness(self, regions: Regions) -> np.ndarray | None:
        """``(n, C)``, which is 1 for the usual sample."""
        return None if self.scales is None else regions.loudness() / self.usual_loudness

    def prepare(self, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        """Whole details at the usual loudness, and the relative loudness that they had."""
        detail = self.split(batch)[0]
        loudness = self.relative_loudness(Regions([whole_tile(batch.shape[2:])], lambda _: detail))
        return detail if loudness is None else scale_down(detail, gains(loudness)), loudness

    @property
    def usual_loudness(self) -> float:
        return 1.0 if self.scales is None else math.hypot(*self.scales) / len(self.scales) ** 0.5


def gains(loudness: np.ndarray) -> np.ndarray:
    """One for each sample, so that its channels keep their proportions."""
    return np.maximum(loudness.mean(axis=1), _SILENCE)


def scale_down(detail: np.ndarray, divisors: np.ndarray) -> np.ndarray:
    return detail / divisors.astype(detail.dtype).reshape(-1, *[1] * (detail.ndim - 1))
