"""From matches to one event for each occurrence."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import spatial

from ..._ops.geometry import Shape
from .peaks import typical_sizes
from .pursuit import Matches
from .rhythm import is_due, is_locked

_REACH = 0.4  # of an atom: nearer matches are one event, unless each is plainly one
_TWINS = 0.08  # of an atom: nearer matches of the same atom always are
_CLEAN, _DOUBTS = 0.05, 3.0  # a share of a match's energy, and standard errors, that may be left
_LEANING, _APART = 0.5, 0.1  # of a match's amplitude, in what its neighbours give its atom
_ORDINARY = 0.6  # of its atom's typical amplitude
_EXACT = 0.1  # a misfit or an excess that noise does not reach by chance
_WORST = 0.25  # of a match's energy: more than that was left by something else
_ROUGH, _ROUGH_REACH = 0.4, 0.65  # of a rough atom's match, and of its size: the rest of the event
_WEAK, _USUAL, _NEIGHBOURS = 0.3, 0.7, 21  # a share of that quantile of so many matches


def _pairs(groups: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The ``(P, 2)`` pairs of one group that are nearer than 1."""
    tree = spatial.KDTree(np.column_stack([groups, points]))
    return tree.query_pairs(1 - 1e-9, output_type="ndarray")


def _outshone(pairs: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Flag the lower of each pair, if the higher one stays."""
    ranks = np.argsort(np.argsort(-heights, kind="stable"))
    strong, weak = np.take_along_axis(pairs, np.argsort(ranks[pairs], axis=1), 1).T
    flags = np.zeros(len(heights), bool)
    while True:  # each pass settles one more link of every chain
        before, flags = flags, np.bincount(weak[~flags[strong]], minlength=len(flags)) > 0
        if np.array_equal(before, flags):
            return flags


def find_crowded(
    samples: np.ndarray, places: np.ndarray, heights: np.ndarray, distance: float
) -> np.ndarray:
    """Flag the matches that are nearer than this to a stronger one which stays."""
    return _outshone(_pairs(samples, places / max(distance, 0.5)), heights)


class Corrections(NamedTuple):
    """Tells the matches that only adjust a neighbour's shape."""

    peaks: np.ndarray  # (K, rank): where each atom is largest
    atom_shape: Shape
    always_within: float = 0  # positions
    never_beyond: float = math.inf
    are_rough: bool = False  # atoms of the lasso, which are parts of a waveform and not its mean

    def find(self, matches: Matches) -> np.ndarray:
        places, heights = matches.positions + self.peaks[matches.atoms], np.abs(matches.amplitudes)
        if self.always_within:
            distance = min(self.always_within, self.never_beyond)
            return find_crowded(matches.samples, places, heights, distance)

        def pairs_within(share: float, groups: np.ndarray = matches.samples) -> np.ndarray:
            reach = np.minimum(
                np.maximum(np.multiply(share, self.atom_shape), 1.5), self.never_beyond
            )
            return _pairs(groups, places / np.maximum(reach, 0.5))

        close = pairs_within(_REACH)
        stays, keys = ~_outshone(close, heights), matches.samples * len(self.peaks) + matches.atoms
        groups = np.unique(keys, return_inverse=True)[1]
        usual = typical_sizes(heights[stays], groups[stays], len(groups))[groups]
        is_exact = (matches.leanings < _APART) & (matches.misfits < _EXACT)
        is_ordinary = (heights > _ORDINARY * usual) & (matches.leanings < _LEANING)
        is_distinct = (is_exact | is_ordinary) & (
            matches.excess < _CLEAN + _DOUBTS * matches.doubts
        )
        merged = close[~is_distinct[close].all(axis=1)], pairs_within(_TWINS, groups)
        flags = _outshone(np.concatenate(merged), heights)

        # A match that fits badly leaves enough around it for another to be made of.
        left = np.sqrt(np.clip(matches.excess - matches.doubts, 0, _WORST))
        for shares, reach in ((left, 1), (_ROUGH * self.are_rough, _ROUGH_REACH)):
            pairs = pairs_within(reach)
            one, other = np.concatenate([pairs, pairs[:, ::-1]]).T
            flags[other[heights[other] < (shares * heights)[one]]] = True
        return flags


def _is_weak(heights: np.ndarray) -> np.ndarray:
    count = min(_NEIGHBOURS, len(heights))
    usual = np.sort(sliding_window_view(heights, count))[:, int(_USUAL * count)]
    return heights < _WEAK * usual[np.clip(np.arange(len(heights)) - count // 2, 0, len(usual) - 1)]


def find_ripples(matches: Matches, times: np.ndarray, heights: np.ndarray, span: int) -> np.ndarray:
    """Flag the matches of one recording, in order of time, that are weak beside their neighbours.

    A weak one stays if it is exact or of a weak kind, unless it follows the strong ones at a lag.
    It also stays where their rhythm lacks one.
    """
    is_weak = _is_weak(heights)
    is_own = (matches.misfits < _EXACT) | (
        (matches.excess < _EXACT) & (2 * matches.doubts < _EXACT)
    )
    for atom in np.unique(matches.atoms[is_weak]):
        own = matches.atoms == atom
        if np.median(matches.excess[own]) < _EXACT:
            is_own[own] |= ~_is_weak(heights[own])
    is_own[is_weak] &= ~is_locked(times[is_weak], times[~is_weak], span)
    is_own[is_weak] |= is_due(times[is_weak], times[~is_weak])
    return is_weak & ~is_own
