"""Filling a recording's gaps by linear prediction, from both sides and from the other channels.

This is the quadratic regulariser that the recording itself teaches. In one axis it carries a rhythm
across a gap, where a flow that has learned only to denoise fades out. Smooth fills would also pass
for events, beside which a steady tone is taken for hum.
"""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg, ndimage, signal

from ..._ops.blocks import bridge_gaps
from ..._ops.tiles import split_tiles
from ..._problem.solvers import conjugate_gradients
from .patches import standardise

_ORDER, _VALUES_PER_TAP = 48, 12
_TILE_VALUES, _LEAST_TILE, _HALO = 1 << 17, 1 << 13, 512  # each tile has its own predictors
_PASSES = 3  # each learns from the gaps as the last one filled them
_EFFORT = 25, 1e-2  # the most steps of conjugate gradients, and their tolerance
_ROUNDING = 1e-12
_RIDGE, _APART = 1e-7, 1e-3  # relative: on a channel's power, and on that of its errors


def _error_filter(line: np.ndarray, order: int) -> np.ndarray:
    """Yule and Walker's."""
    line = line * signal.windows.tukey(len(line), 0.1)
    lags = signal.correlate(line, line)[len(line) - 1 :][: order + 1]
    lags[0] = lags[0] * (1 + _RIDGE) or 1
    return np.append(1, -linalg.solve_toeplitz(lags[:-1], lags[1:]))


def _factorise(taps: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """The banded Cholesky factor of the filter's Gram matrix, among the gaps."""
    places, lags = (
        np.flatnonzero(gaps),
        np.append(np.correlate(taps, taps, "full")[len(taps) - 1 :], 0),
    )
    lags[0] *= 1 + _ROUNDING
    ahead = sliding_window_view(np.append(places, [2 * len(gaps)] * len(taps)), len(taps))
    return linalg.cholesky_banded(lags.take(ahead[:-1].T - places, mode="clip"), lower=True)


def _improve(lines: np.ndarray, missing: np.ndarray, order: int) -> None:
    """Give the gaps the values that leave the least errors of prediction."""
    lines -= (means := lines.mean(axis=1, keepdims=True))
    filters = np.array([_error_filter(line, order) for line in lines])
    errors = signal.oaconvolve(lines, filters, "valid", axes=1)
    scatter = errors @ errors.T
    shrinkage = _APART + len(lines) / errors.shape[1]
    precision = np.linalg.inv(scatter + np.diag(shrinkage * scatter.diagonal() + 1e-30))
    is_near = ndimage.maximum_filter1d(missing.any(axis=0), 4 * order + 1)
    near, gaps = lines[:, is_near], missing[:, is_near]

    def stiffness(values: np.ndarray) -> np.ndarray:
        # Forwards and backwards, so that both ends of the recording are held.
        forces = np.zeros(values.shape)
        for taps in (filters, filters[:, ::-1]):
            weighted = precision @ signal.oaconvolve(values, taps, "valid", axes=1)
            forces += signal.oaconvolve(weighted, taps[:, ::-1], axes=1)
        return forces * gaps

    factors = list(
        map(_factorise, filters * np.sqrt(2 * precision.diagonal())[:, None], gaps, strict=True)
    )

    def alone(forces: np.ndarray) -> np.ndarray:
        """Exact for one channel, away from its ends."""
        moves = np.zeros(forces.shape)
        for channel in np.flatnonzero(gaps.any(axis=1)):
            own = channel, gaps[channel]
            moves[own] = linalg.cho_solve_banded((factors[channel], True), forces[own])
        return moves

    change = conjugate_gradients(stiffness, alone, stiffness(near), *_EFFORT)
    lines[:, is_near] -= change
    lines += means


def predict_gaps(signals: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """A copy of ``(n, C, T)`` recordings, with other values in their gaps."""
    filled = bridge_gaps(signals, missing)
    limit = max(_TILE_VALUES // signals.shape[1], _LEAST_TILE)
    for row, tile in itertools.product(
        range(len(filled)), split_tiles(filled.shape[2:], limit, _HALO)
    ):
        part, gaps = (tile.take(array[row : row + 1]) for array in (filled, missing))
        order = min(_ORDER, np.count_nonzero(~gaps, axis=2).min() // _VALUES_PER_TAP)
        if order and gaps.any():
            planes, origins, units = standardise(part)
            lines = planes[0].astype(float)
            for _ in range(_PASSES):
                _improve(lines, gaps[0], order)
            own = (..., tile.kept[0])
            np.copyto(part[own], (origins.T + units.T * lines)[own], where=gaps[own])
    return filled
