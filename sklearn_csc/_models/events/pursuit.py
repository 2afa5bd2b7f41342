"""Matching atoms to signals, strongest first, until only the background is left."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from ..._ops.blocks import block_means, repeat_blocks
from ..._ops.convolution import analyse, as_matrix
from ..._ops.geometry import per_channel, spatial_axes, window_peaks
from ..._ops.threads import Runner
from ..noise.background import block_variances
from .matching import Matching
from .peaks import typical_sizes
from .rhythm import MIN_BEATS, is_due
from .splitting import split_matches

_MAX_ROUNDS = 12
_FEW_NEW = 0.01  # of the matches; a round that adds no more is the last
_TRIAL = 0.7  # of the threshold: weaker matches are taken out too, so that the level can fall
_SURE = (1.1, 1.5)  # of the threshold, in long and in short samples: weaker ones count as level
_LIKENESS = 0.8  # of the local energy, for a response to have the shape of its atom
_SHADOW = (0.1, 0.25)  # of the model at a place, with and without that shape: less is a correction
_PRIOR = 100  # independent responses that the level of white noise counts for
_FEW_BLOCKS = 8  # of half an atom
_RING, _RING_WIDTH = 0.3, 11  # a share of a response, and blocks
_FAMILIAR = 0.7  # of the typical amplitude of an atom's sure matches
_SILENCE = 1e-4  # of a sample's greatest value, to stand in for a background of zero
_CORE = 0.05  # of an atom's greatest energy


class Matches(NamedTuple):
    """One row for each placed atom, in the units of the signals."""

    samples: np.ndarray
    atoms: np.ndarray
    positions: np.ndarray  # (n, rank), of the atom's origin
    offsets: np.ndarray  # (n, rank), from there to the best place between positions
    amplitudes: np.ndarray
    snr: np.ndarray  # in standard deviations of the background's response to that atom there
    bars: np.ndarray  # the snr that this background reaches as seldom as Gaussian noise the bar
    misfits: np.ndarray  # the share of the local energy that is left
    excess: np.ndarray  # what is left beyond the background's own, over the match's energy
    doubts: np.ndarray  # the standard error of that
    leanings: np.ndarray  # the other matches' response to this one's atom, over its amplitude

    def select(self, index: np.ndarray) -> Matches:
        return Matches._make(column[index] for column in self)


class _Candidates(NamedTuple):
    samples: np.ndarray
    atoms: np.ndarray
    positions: np.ndarray
    heights: np.ndarray


def _envelopes(atoms: np.ndarray) -> np.ndarray:
    """A row of weights for each atom, which are 1 where it lives and fade outside."""
    widths = [0, 0, *(size / 32 for size in atoms.shape[2:])]
    energy = ndimage.gaussian_filter(np.square(atoms).sum(axis=1, keepdims=True), widths)
    core = _CORE * energy.max(spatial_axes(atoms), keepdims=True) + 1e-30
    return as_matrix(np.broadcast_to(np.minimum(energy / core, 1), atoms.shape), atoms.dtype)


def _freedom(atoms: np.ndarray, n_positions: int) -> np.ndarray:
    """How many of each atom's responses to white noise are independent."""
    spectra = fft.fftn(atoms, [2 * size for size in atoms.shape[2:]], spatial_axes(atoms))
    powers = np.square(np.abs(spectra)).sum(axis=1).reshape(len(atoms), -1)
    return n_positions / np.maximum(np.square(powers).mean(axis=1), 1)


class _Pursuit:
    """A matching, with the level of what it leaves."""

    def __init__(self, matching: Matching, bar: float, run: Runner) -> None:
        self.matching, self.bar, self._run = matching, bar, run
        self._block = tuple((size + 1) // 2 for size in matching.atoms.shape[2:])
        self._observed, self._envelopes = (
            matching.observed[matching.box],
            _envelopes(matching.atoms),
        )
        self._freedom = _freedom(matching.atoms, self._observed[0, 0].size) + _PRIOR
        self._tried = np.empty(0, np.intp)

    def _variances(self, values: np.ndarray, is_known: np.ndarray) -> np.ndarray:
        energies = block_means(np.square(values), self._block, is_known)
        return np.maximum(block_variances(energies, 2), _SILENCE**2)

    def _at(self, by_block: np.ndarray, *index: np.ndarray) -> np.ndarray:
        """``index`` ends with the positions."""
        return by_block[*index[:-1], *(index[-1] // self._block).T]

    def _survey(self, residual: np.ndarray) -> np.ndarray:
        """Measure the background in a residual, and return the atoms' responses to it."""
        inside = residual[self.matching.box]
        responses = analyse(inside, self.matching.atoms, run=self._run)
        variances = self._variances(responses, self._observed.max(axis=1, keepdims=True))
        lulls = variances.min(axis=spatial_axes(inside))
        # A few responses may all be weak by chance, or all be of one event. The values are more.
        if (shares := _PRIOR / self._freedom).max() > 0.02:
            white = self._variances(inside, self._observed).mean(axis=1, keepdims=True)
            variances += per_channel(shares[None], inside) * np.maximum(white - variances, 0)
            if white[0, 0].size <= _FEW_BLOCKS:
                lulls = np.minimum(lulls, white.min(axis=spatial_axes(inside)))
        self._spreads, self._lulls = np.sqrt(variances), np.sqrt(lulls)
        return responses

    def _snr(self) -> np.ndarray:
        (samples, positions), fits = self.matching.places(), self.matching.fits
        return np.abs(fits.amplitudes) / self._at(self._spreads, samples, fits.atoms, positions)

    def _leniency(self) -> np.ndarray:
        """Less proof will do for a match that is expected, by its size or by a steady rhythm."""
        fits, (samples, positions) = self.matching.fits, self.matching.places()
        keys = (samples * len(self.matching.atoms) + fits.atoms) * 2 + (fits.amplitudes > 0)
        groups, heights = np.unique(keys, return_inverse=True)[1], np.abs(fits.amplitudes)
        is_sure = self._snr() > _SURE[1] * self.bar
        counts = np.bincount(groups, is_sure)[groups]
        typical = typical_sizes(heights[is_sure], groups[is_sure], len(groups))[groups]
        is_expected = (counts >= MIN_BEATS) & (heights > _FAMILIAR * typical)
        for sample in np.unique(samples[counts >= MIN_BEATS]) if len(self._block) == 1 else ():
            own, times = samples == sample, positions[:, 0]
            is_expected[own] |= is_due(times[own], np.sort(times[own & is_sure]))
        return np.where(is_expected, _TRIAL, 1)

    def _energies(self, values: np.ndarray, cells: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.vecdot(np.square(self.matching.patches(values, cells)), weights)

    def _candidates(self, is_open: np.ndarray) -> _Candidates:
        """The peaks of the responses that are over the trial bar, and not in a match's shadow."""
        matching, bar = self.matching, _TRIAL * self.bar
        responses = self._survey(matching.residual)
        strengths = responses if matching.positive else np.abs(responses, out=responses)
        strongest, window = strengths.max(axis=1).clip(0), tuple(n | 1 for n in self._block)
        least = np.where(is_open, bar * self._lulls.min(axis=1), np.inf)
        is_high = strongest > least.reshape(-1, *[1] * len(window))
        samples, *places = np.nonzero(
            is_high & (strongest == window_peaks(strongest, window, False))
        )
        heights, positions = strongest[samples, *places], np.stack(places, axis=-1)
        atoms = np.moveaxis(strengths, 1, -1)[samples, *places].argmax(axis=1)
        cells = matching.cells(samples, positions)

        # Where events crowd they set the level themselves, but each still has its atom's shape.
        around = self._energies(matching.residual, cells, self._envelopes[atoms])
        is_like, local = (
            heights**2 > _LIKENESS * around,
            self._at(self._spreads, samples, atoms, positions),
        )
        is_strong = heights > bar * np.where(is_like, self._lulls[samples, atoms], local)
        weights = np.square(matching.templates.filters)[atoms]
        under = np.sqrt(self._energies(matching.model, cells, weights))
        is_lit = heights * np.linalg.norm(weights, axis=1) > np.where(is_like, *_SHADOW) * under
        new = np.flatnonzero(is_strong & is_lit & ~np.isin(cells, self._tried))
        new = new[np.argsort(-heights[new], kind="stable")]
        return _Candidates(samples[new], atoms[new], positions[new], heights[new])

    def _outside_rings(self, found: _Candidates) -> np.ndarray:
        """Taking a baseline leaves a ring around an event, until that event has been matched."""
        blocks = found.samples, *(found.positions // self._block).T
        tallest = np.zeros(self._spreads[:, 0].shape, np.float32)
        np.maximum.at(tallest, blocks, found.heights)
        tallest = window_peaks(tallest, (_RING_WIDTH,) * len(self._block), wraps=False)
        return found.heights > _RING * tallest[blocks] * self.matching.has_baseline

    def extend(self, is_open: np.ndarray) -> np.ndarray:
        """Add matches to these samples. Flags those that had many to add."""
        matching, found = self.matching, self._candidates(is_open)
        is_due = self._outside_rings(found)
        cells = matching.cells(found.samples[is_due], found.positions[is_due])
        self._tried = np.concatenate([self._tried, cells])
        matching.add(cells, found.atoms[is_due])
        owners, fits = matching.places()[0], matching.fits
        is_faint = np.abs(fits.amplitudes) < _TRIAL * self.bar * self._lulls[owners, fits.atoms]
        matching.drop(is_faint & is_open[owners])
        matching.rebuild()
        if matching.has_baseline:  # which had taken a share of each amplitude
            matching.refit(is_open[matching.places()[0]])
            matching.rebuild()
        n_new, n_all = (np.bincount(s, minlength=len(is_open)) for s in (found.samples, owners))
        return n_new > _FEW_NEW * n_all

    def split(self) -> None:
        matching, (samples, positions) = self.matching, self.matching.places()
        variances = self._variances(matching.residual[matching.box], self._observed).mean(axis=1)
        own = self._at(variances, samples, positions)
        split_matches(matching, own * matching.atoms[0].size, own * self.bar**2)

    def settle(self, find_surplus: Callable[[Matches], np.ndarray]) -> None:
        """Give up the matches under the bar, then the surplus ones, and fit the rest again."""
        matching = self.matching
        sure = np.minimum(_SURE[0] + 3 * _PRIOR / self._freedom, _SURE[1])[matching.fits.atoms]
        self._survey(matching.without(self._snr() < sure * self.bar))
        matching.drop(self._snr() <= self.bar * self._leniency())
        matching.refit()
        matching.rebuild()
        matching.drop(find_surplus(self.describe()))
        matching.refit()
        matching.rebuild()

    def _bars(self, variances: np.ndarray, samples: np.ndarray) -> np.ndarray:
        """The first terms of Cornish and Fisher, for counts and impulses and for a rough level."""
        matching, z, axes = self.matching, self.bar, spatial_axes(variances)
        residual, atoms = matching.residual[matching.box], matching.fits.atoms
        levels = repeat_blocks(np.sqrt(variances), self._block, residual.shape[2:])
        squares = np.square(standard := np.clip(residual / levels, -z, z))
        skews, kurtoses = (squares * standard).mean(axes), np.square(squares).mean(axes) - 3
        cubes, fourths = ((matching.atoms**power).sum(axes)[atoms] for power in (3, 4))
        skew = np.vecdot(skews[samples], cubes) * np.sign(matching.fits.amplitudes)
        # Squared, so that only atoms of very few values answer to it: misfits have tails too.
        kurtosis = np.vecdot(kurtoses[samples], fourths**2)
        tails = np.maximum(skew * (z**2 - 1) / 6, kurtosis * (z**3 - 3 * z) / 24).clip(0)
        return (z + tails + (z**3 + z) / (4 * self._freedom[atoms])) * self._leniency()

    def describe(self) -> Matches:
        matching, snr = self.matching, self._snr()
        (samples, positions), (cells, atoms, offsets, amplitudes) = matching.places(), matching.fits
        variances = self._variances(matching.residual[matching.box], self._observed)
        weights = self._envelopes[atoms] * matching.patches(matching.observed, cells)
        left, own = self._energies(matching.residual, cells, weights), amplitudes**2 + _SILENCE**4
        noise = self._at(variances.mean(axis=1), samples, positions) * weights.sum(axis=1)
        spreads = self._at(self._spreads, samples, atoms, positions)
        model = np.vecdot(
            matching.patches(matching.model, cells), matching.templates.filters[atoms]
        )
        return Matches(
            samples=samples,
            atoms=atoms,
            positions=positions,
            offsets=offsets,
            amplitudes=amplitudes * matching.units[samples],
            snr=snr,
            bars=self._bars(variances, samples),
            misfits=left / (left + own),
            excess=(left - noise) / own,
            doubts=np.sqrt(2 * noise) * spreads / own,
            leanings=np.abs(model - amplitudes) / np.sqrt(own),
        )


def pursue(
    matching: Matching,
    bar: float,
    find_surplus: Callable[[Matches], np.ndarray],
    run: Runner,
    max_rounds: int = _MAX_ROUNDS,
    splits: bool = False,
) -> Matches:
    """Place atoms wherever they stand ``bar`` standard deviations out of what is left.

    The matches that ``find_surplus`` flags are given up, and the others are fitted again. With
    ``splits`` the atoms are exact, so that a match which is too wide is two.
    """
    pursuit, is_open = _Pursuit(matching, bar, run), np.ones(len(matching.units), bool)
    for _ in range(max_rounds):
        if not (is_open := pursuit.extend(is_open)).any():
            break
        if splits:
            pursuit.split()
    for _ in range(2):  # what is given up raises the level again
        pursuit.settle(find_surplus)
    return pursuit.describe()
