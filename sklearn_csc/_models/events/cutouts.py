"""Comparing the shapes of peaks, up to a small shift."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._ops.blocks import windows_at
from ..._ops.convolution import unit_norm
from .peaks import Peaks

_ALIKE = 0.8  # the correlation of two occurrences, once the noise is discounted
_SAME = 0.9  # one that counts however few values there are
_UNLIKELY = 500  # the odds against a likeness by chance, for peaks far above the noise
_LEAST_PURE = 0.4  # of a peak's energy is taken to be its own
_REFERENCES = 64  # peaks that all others are compared with at a time
_MAX_PRODUCTS = 1 << 22


def best_matches(
    pieces: np.ndarray, shapes: np.ndarray, positive: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """``(P, K)``: the largest product of each piece with each shorter shape, and its lag."""
    n_lags = pieces.shape[2] - shapes.shape[2] + 1
    padded = np.pad(shapes, [(0, 0), (0, 0), (n_lags - 1,) * 2]).astype(pieces.dtype)
    placed = sliding_window_view(padded, pieces.shape[2], 2)[:, :, ::-1].swapaxes(1, 2)
    best, lags = [], []
    for some in np.array_split(pieces, len(pieces) * len(shapes) * n_lags // _MAX_PRODUCTS + 1):
        products = np.tensordot(some, placed, ([1, 2], [2, 3]))
        lags.append((products if positive else np.abs(products)).argmax(axis=2))
        best.append(np.take_along_axis(products, lags[-1][..., None], 2)[..., 0])
    return np.concatenate(best), np.concatenate(lags)


class Cutouts(NamedTuple):
    """An atom's length around each of some peaks, with some slack to align them by."""

    pieces: np.ndarray  # (P, C, atom_size + 2·slack), whose middles have unit norm
    purities: np.ndarray  # the correlation of each with what it would be without noise
    slack: int
    freedom: float  # the independent values in an atom's length of background

    @classmethod
    def around(
        cls, whitened: list[np.ndarray], peaks: list[Peaks], atom_size: int, freedom: float
    ) -> Cutouts:
        slack = max(atom_size // 10, min(atom_size // 3, 8)) + 1
        pairs = zip(whitened, peaks, strict=True)
        pieces = np.concatenate([own.windows(batch, atom_size + 2 * slack) for batch, own in pairs])
        middles = pieces[..., slack:-slack]
        energies = np.square(middles, dtype=float).sum(axis=(1, 2)) + np.finfo(float).tiny
        noise = np.concatenate([own.variances for own in peaks]) * atom_size * pieces.shape[1]
        pieces = (pieces / np.sqrt(energies)[:, None, None]).clip(-1, 1).astype(np.float32)
        purities = np.sqrt(np.maximum(1 - np.minimum(noise, energies) / energies, _LEAST_PURE))
        return cls(pieces, purities, slack, freedom * atom_size)

    def select(self, index: np.ndarray) -> Cutouts:
        return self._replace(pieces=self.pieces[index], purities=self.purities[index])

    def shapes(self) -> np.ndarray:
        return self.pieces[..., self.slack : -self.slack]

    def _middles(self, waveforms: np.ndarray) -> np.ndarray:
        """As much as a shape holds around the centre of each waveform's energy, at unit norm."""
        size, waveforms = self.shapes().shape[2], unit_norm(waveforms)
        centres = np.square(waveforms).sum(axis=1) @ np.arange(waveforms.shape[2])
        starts = np.rint(centres).astype(int) - size // 2
        return unit_norm(windows_at(waveforms, np.arange(len(waveforms)), starts, size))

    def _count_alike(self, shapes: np.ndarray, purities: np.ndarray) -> np.ndarray:
        products, _ = best_matches(self.pieces, shapes)
        expected = np.outer(self.purities, purities)
        # A loud peak that passed by chance would do the most harm.
        trials = _UNLIKELY ** (expected**2) * 2 * len(shapes) * (2 * self.slack + 1)
        by_chance = np.minimum(np.sqrt(1 - trials ** (-2 / self.freedom)), _SAME)
        return (np.abs(products) > np.maximum(_ALIKE * expected, by_chance)).sum(axis=1)

    def resemble(self, waveforms: np.ndarray) -> np.ndarray:
        """Flag those that look like any of these noise-free waveforms."""
        return self._count_alike(self._middles(waveforms), np.ones(len(waveforms))) > 0

    def recur(self, times: int) -> np.ndarray:
        """Flag the shapes that are seen this often."""
        flags, tried = np.zeros((2, len(self.pieces)), bool)
        for _ in range(3):  # the rarer kinds are looked for among what is left
            left = np.flatnonzero(~flags)
            fresh = left[~tried[left]]
            picks = left if len(left) < _REFERENCES else fresh[:: len(fresh) // _REFERENCES + 1]
            tried[picks] = True
            if len(picks):
                alike = self.select(left)._count_alike(self.shapes()[picks], self.purities[picks])
                flags[left] = alike + ~np.isin(left, picks) >= times
        return flags

    def likeness_by_channel(self, waveforms: np.ndarray) -> np.ndarray:
        """The best correlation with ``(K, 1, T)`` waveforms that take any size in each channel."""
        lines = self.pieces.reshape(-1, 1, self.pieces.shape[2])
        products, _ = best_matches(lines, self._middles(waveforms))
        by_channel = products.reshape(*self.pieces.shape[:2], len(waveforms))
        return np.linalg.norm(by_channel, axis=1).max(axis=1)
