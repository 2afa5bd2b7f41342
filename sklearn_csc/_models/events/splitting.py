"""Telling two events that are nearer than their width from one."""

import numpy as np

from ..._kernels.events import Fits
from .matching import Matching

_REFITS = 40  # two such matches are nearly alike, and so part slowly
_BETTER = 4.0  # times less that two must leave than one, beyond the background's own
_LEAST_SHARE = 0.12  # of the pair's amplitude; less only mends the atom's shape
_LEAST_MISFIT = 2e-4  # of a match's energy, which interpolation alone may leave


def _directions(matching: Matching, fits: Fits) -> np.ndarray:
    """A step along which each match is narrower than what lies under it."""
    shape = matching.atoms.shape[2:]
    places = np.indices(matching.atoms.shape[1:])[1:].reshape(len(shape), -1).T
    filters = matching.templates.filters[fits.atoms]
    spans = places - (np.square(filters) @ places)[:, None]
    weights = matching.patches(matching.residual, fits.cells) * filters
    axes = np.linalg.eigh(np.einsum("nt,nta,ntb->nab", weights, spans, spans))[1][..., -1]
    return np.rint(axes / np.abs(axes).max(axis=1, keepdims=True)).astype(int)


def split_matches(matching: Matching, backgrounds: np.ndarray, gains: np.ndarray) -> None:
    """Try two matches in place of each that fits badly, and keep them if they are far better.

    For each match, ``backgrounds`` is the energy of noise under it, and ``gains`` the least fall
    in energy that is no chance.
    """

    def left(cells: np.ndarray) -> np.ndarray:
        return np.square(matching.patches(matching.residual, cells)).sum(axis=1)

    before = left(matching.fits.cells)
    least = np.maximum(gains, _LEAST_MISFIT * matching.fits.amplitudes**2)
    if not (is_tried := before - backgrounds > least).any():
        return
    tried = Fits._make(column[is_tried] for column in matching.fits)
    samples, positions = (part[is_tried] for part in matching.places())
    steps = _directions(matching, tried)
    matching.drop(is_tried)
    n_others = len(matching.fits.cells)
    for side in (-1, 1):
        cells = matching.cells(samples, positions + side * steps)
        matching.place(tried._replace(cells=cells, amplitudes=tried.amplitudes / 2))
    is_new = np.arange(len(matching.fits.cells)) >= n_others
    for turn in range(_REFITS):
        matching.refit(is_new | (turn % 8 == 7))
        if turn % 8 == 7:
            matching.rebuild()

    after, halves = left(tried.cells), matching.fits.amplitudes[n_others:].reshape(2, -1)
    before, backgrounds = before[is_tried], backgrounds[is_tried]
    is_two = (before - after > least[is_tried]) & (halves.min(0) > _LEAST_SHARE * halves.sum(0))
    is_two &= before - backgrounds > _BETTER * (after - backgrounds - gains[is_tried])
    matching.drop(np.concatenate([np.zeros(n_others, bool), ~is_two, ~is_two]))
    matching.place(Fits._make(column[~is_two] for column in tried))
    matching.rebuild()
