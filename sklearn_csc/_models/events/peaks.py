"""What stands out of whitened recordings, before any atom is known."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage, special

from ..._ops.blocks import block_means, windows_at
from ..._ops.geometry import window_peaks
from ..noise.background import local_variances

_BLOCKS_PER_ATOM, _WINDOW = 16, 3  # energy is judged over three blocks, as wide as a typical core
_QUIET = 0.3  # the quantile of the blocks that tells the level, and that events do not yet reach
_CHANCE, _LEAST_BLOCKS = 1e-3, 1e4  # of a peak in noise that has at least that many blocks
_NO_NOISE, _SILENCE = 1e-18, 1e-7  # of the greatest energy: none at all, and what stands in for it
_LULL = 0.25  # of the energy that one block of noise in a hundred stays under
_TYPICAL = 0.6  # a quantile of sizes


class Loudness(NamedTuple):
    """The mean squares of a whitened batch, as ``(n, n_blocks)``."""

    block: int
    energies: np.ndarray  # over a few blocks
    variances: np.ndarray  # of the background, within a few atoms
    lasting: np.ndarray  # the same in the long run, if that is less
    bar: float  # the most energy that noise reaches, over its variance
    lulls: float  # the share of the blocks that are far quieter than a steady background gets

    def is_loud(self) -> np.ndarray:
        return self.energies > self.bar * self.variances


class Peaks(NamedTuple):
    """One row for each place where the energy is more than the lasting background explains."""

    samples: np.ndarray
    places: np.ndarray
    sizes: np.ndarray  # the norm of the excess
    contrasts: np.ndarray  # the same, over the sample's usual level
    variances: np.ndarray  # of the lasting background
    stand_out: np.ndarray  # of the nearby background too
    recur: np.ndarray

    def select(self, index: np.ndarray) -> Peaks:
        return Peaks._make(column[index] for column in self)

    def windows(self, signals: np.ndarray, size: int) -> np.ndarray:
        return windows_at(signals, self.samples, self.places - size // 2, size)


def _measure(blocks: np.ndarray, block: int, per_atom: int, freedom: float) -> Loudness:
    box = np.ones(_WINDOW) / _WINDOW
    energies = ndimage.convolve1d(np.nan_to_num(blocks), box, mode="constant")
    known, top = np.where(np.isnan(blocks), np.nan, energies), energies.max(axis=1, keepdims=True)
    # In Gaussian noise the energies follow a gamma law.
    shape = max(_WINDOW * block * freedom, 1) / 2
    rare = 1 - _CHANCE / max(blocks.shape[1], _LEAST_BLOCKS)
    low, quiet, bar = special.gammaincinv(shape, [0.01, _QUIET, rare]) / shape
    levels = np.array(local_variances(known[:, None], per_atom, _QUIET))[:, :, 0] / quiet
    has_noise = levels > _NO_NOISE * top
    variances, lasting = np.where(has_noise, levels, np.where(top, _SILENCE * top, 1))
    lulls = float(np.mean(has_noise[0] & (known < _LULL * low * variances)))
    return Loudness(block, energies, variances, lasting, bar, lulls)


def find_peaks(whitened: np.ndarray, atom_size: int, freedom: float) -> tuple[Loudness, Peaks]:
    """Peaks at least half an atom apart. None is yet known to recur."""
    block, n_channels = -(-atom_size // _BLOCKS_PER_ATOM), whitened.shape[1]
    per_atom = -(-atom_size // block)
    blocks = block_means(np.square(whitened, dtype=float), (block,), ~np.isnan(whitened))
    blocks = np.where(np.isnan(blocks).all(axis=1), np.nan, np.nansum(blocks, axis=1) / n_channels)
    loudness = _measure(blocks, block, per_atom, freedom)

    energies, lasting = loudness.energies, loudness.lasting
    excess = np.fmax(blocks - lasting, 0) * (energies > loudness.bar * lasting)
    is_peak = energies == window_peaks(energies, (per_atom | 1,), wraps=False)
    is_peak &= ndimage.maximum_filter1d(excess, _WINDOW) > 0
    is_peak[:, 1:] &= ~is_peak[:, :-1]
    samples, highest = np.nonzero(is_peak)

    lags, centres = np.arange(per_atom | 1) - per_atom // 2, highest
    for _ in range(3):  # the centre of a waveform's energy is steadier than its highest lobe
        middles = np.rint(centres).astype(int)
        around = windows_at(excess[:, None], samples, middles + lags[0], len(lags))[:, 0]
        centres = middles + around @ lags / np.maximum(around.sum(axis=1), np.finfo(float).tiny)
    sizes = np.sqrt(around.sum(axis=1) * block * n_channels)
    return loudness, Peaks(
        samples=samples,
        places=((centres + 0.5) * block).astype(int),
        sizes=sizes,
        contrasts=sizes / np.sqrt(np.median(loudness.variances, axis=1))[samples],
        variances=lasting[samples, highest],
        stand_out=loudness.is_loud()[samples, highest],
        recur=np.zeros(len(samples), bool),
    ).select(sizes > 0)


def typical_sizes(sizes: np.ndarray, groups: np.ndarray, n_groups: int) -> np.ndarray:
    """For each group, or 0. Neither a few giants nor the many ripples between events decide it."""
    order, weights = np.lexsort((sizes, groups)), np.sqrt(sizes, dtype=float)
    totals = np.bincount(groups, weights, n_groups)
    shares = np.cumsum(weights[order] / np.where(totals, totals, 1)[groups[order]])
    places = np.searchsorted(shares, np.cumsum(totals > 0) - 1 + _TYPICAL)
    return np.append(sizes[order], 0)[places] * (totals > 0)


def typical_size(sizes: np.ndarray) -> float:
    return float(typical_sizes(sizes, np.zeros(len(sizes), int), 1)[0])
