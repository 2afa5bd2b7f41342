"""Orthogonal matching pursuit for P₀,∞ and P₀,∞^ε, with many far-apart choices in each round."""

from typing import NamedTuple

import numpy as np

from ..._kernels.descent import Effort
from ..._ops.convolution import atom_norms, unit_norm
from ..._ops.geometry import Shape, window_peaks
from ..._ops.sparse import Codes
from ..._ops.stripes import stripe_counts
from ..._ops.threads import Runner, run_serially
from ..._ops.tiles import Box
from ..._problem.operators import Dictionary
from .working_set import WorkingSet

_WEAKNESS = 0.6  # an atom is chosen only if it is this strong beside the strongest
_SWEEPS, _MAX_REFITS, _MOMENTUM = 12, 200, 0.9  # short descents, so that settled regions can sleep
_SLACK = 1e-3  # of the strongest correlation: how exact a refit must be to choose the next atoms
_QUEUE = 4  # blocks of candidates for each choice, along each axis, that count as a jam
_JITTER = 0.05  # small beside `_WEAKNESS`, so that it only breaks near ties
_DROP_BELOW, _CHOOSE_ABOVE = 5, 20  # times the rounding; apart, so that no dropped atom comes back


class Limits(NamedTuple):
    """Where the pursuit stops."""

    stripe_nonzeros: int | None = None
    error: float | None = None  # ℓ2, for each sample
    box: Box | None = None  # in which the error counts, if not everywhere


class _Pursuit:
    """A working set in units of each sample's peak, whose entries are fitted by least squares."""

    def __init__(
        self,
        dictionary: Dictionary,
        signals: np.ndarray,
        run: Runner,
        start: Codes | None = None,
        settled: tuple[Codes, np.ndarray] | None = None,
    ) -> None:
        peaks = np.nan_to_num(np.fmax.reduce(np.abs(signals).reshape(len(signals), -1), axis=1))
        self.units = np.where(peaks > 0, peaks, 1)
        if start is not None:
            start = start._replace(values=start.values / self.units[start.samples])
        self.state = WorkingSet(dictionary, (signals.T / self.units).T, start=start, run=run)
        if settled is not None:
            given, flags = settled
            self.state.settle(
                given._replace(values=given.values / self.units[given.samples]), flags
            )
        grid = self.state.grid
        self._survey()
        # Correlations below this are rounding.
        self.floors = np.finfo(grid.dtype).eps ** 0.75 * np.maximum(self._peaks(), 1)
        padded = self.state.survey.strength.reshape(len(signals), *grid.code_shape[:-1], -1)
        self.strength = padded[..., : grid.code_shape[-1]]

    def _survey(self) -> None:
        self.squares = self.state.squared_residuals()
        self.state.scan(0.0)

    def squared_errors(self, box: Box | None) -> np.ndarray:
        if box is None:
            return self.squares
        own = self.state.grid.extract(self.state.buffer)[:, :, *box]
        return np.square(own).sum(tuple(range(1, own.ndim)), float)

    def _peaks(self) -> np.ndarray:
        return self.state.by_sample(self.state.survey.peak).max(axis=1)

    def admit(self, chosen: tuple[np.ndarray, ...]) -> np.ndarray:
        """Add the strongest atom at each chosen position; flag the vectors that hold them."""
        state, strength = self.state, self.state.survey.strength
        width = -(-self.strength.shape[-1] // state.grid.lanes) * state.grid.lanes
        cells = np.ravel_multi_index(chosen, (*self.strength.shape[:-1], width))
        awake = np.zeros_like(state.stale)
        awake.flat[cells // state.grid.lanes] = True
        # The working set admits whatever it sees, so it is shown the chosen alone.
        shown = np.zeros_like(strength)
        shown[cells] = strength[cells]
        survey, state.survey = state.survey, state.survey._replace(strength=shown)
        state.admit(awake, np.zeros(len(awake)))
        state.survey = survey
        return awake

    def refit(self, slack: float, new: np.ndarray | bool = False) -> None:
        """Descend until the residual is orthogonal to the support, and drop what became zero."""
        state, n = self.state, len(self.floors)
        effort = Effort(np.zeros(n), np.full(n, _SWEEPS), np.full(n, _MOMENTUM))
        for _ in range(_MAX_REFITS):
            bars = np.maximum(self.floors, slack * self._peaks())
            awake, new = new | (state.by_sample(state.survey.unsettled) > bars[:, None]), False
            if not awake.any():
                break
            state.descend(state.grid.widen(awake), effort)
            self._survey()
        state.drop_below(_DROP_BELOW * self.floors)

    def codes(self) -> Codes:
        codes = self.state.codes()
        return codes._replace(values=codes.values * self.units[codes.samples])


def _rows_near(rows: np.ndarray, radius: int, length: int) -> np.ndarray:
    """Flag the indices of the first spatial axis within ``radius`` of ``rows``, wrapping round.

    Late rounds touch few rows. Filtering those alone keeps the cost linear in a signal's length.
    """
    step = max(radius // 2, 1)
    blocks = np.zeros((1, -(-length // step)), bool)
    blocks[0, rows // step] = True
    reach = -(-radius // step) + (length % step > 0)  # the last block may be short
    return np.repeat(window_peaks(blocks, (2 * reach + 1,))[0], step)[:length]


class _Stripes:
    """Keeps track of the positions that lie in no full stripe."""

    def __init__(self, shape: Shape, stripe: Shape, limit: int) -> None:
        self.stripe, self.limit = stripe, limit
        self.counts, self.is_open = np.zeros(shape, np.int32), np.ones(shape, bool)
        self._cells = np.empty(0, np.intp)

    def update(self, codes: Codes) -> None:
        shape, flat = self.counts.shape, self.counts.reshape(-1)
        cells = np.ravel_multi_index((codes.samples, *codes.positions.T), shape)
        touched = np.concatenate([self._cells, cells])
        before = flat[touched]
        flat[self._cells] = 0
        np.add.at(flat, cells, np.int32(1))
        self._cells = cells
        changed = np.unravel_index(touched[flat[touched] != before], shape)[1]
        if len(changed):
            # A change reaches one stripe's width, and the rows that it reaches read as far again.
            inner = _rows_near(changed, self.stripe[0] - 1, shape[1])
            outer = _rows_near(np.flatnonzero(inner), self.stripe[0] - 1, shape[1])
            full = stripe_counts(self.counts[:, outer], self.stripe) >= self.limit
            self.is_open[:, inner] = ~window_peaks(full, self.stripe)[:, inner[outer]]


def _local_best(
    where: tuple[np.ndarray, ...], scores: np.ndarray, shape: Shape, window: Shape
) -> np.ndarray:
    """Flag the candidates that beat all others in the window centred on them."""
    rows = np.flatnonzero(_rows_near(where[1], window[0] // 2, shape[1]))
    where = (where[0], np.searchsorted(rows, where[1]), *where[2:])
    order = np.argsort(scores, kind="stable")
    ranks = np.zeros((shape[0], len(rows), *shape[2:]), np.int32)  # unlike scores, they never tie
    ranks[tuple(index[order] for index in where)] = np.arange(1, len(order) + 1)
    return window_peaks(ranks, window)[where] == ranks[where]


def _choose(
    strength: np.ndarray, window: Shape, surplus: np.ndarray, floors: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Strong positions that are far apart, and no more than each sample's error needs."""
    n, shape = len(strength), strength.shape
    bars = np.maximum(_WEAKNESS * strength.reshape(n, -1).max(axis=1), floors)
    bars[surplus <= 0] = np.inf
    strong = np.flatnonzero(strength > bars.reshape(n, *[1] * len(window)))
    where = np.unravel_index(strong, shape)
    if not len(strong):
        return where
    samples, scores = where[0], strength[where].astype(float)
    best = _local_best(where, scores, shape, window)

    # On a plateau or a slope each candidate waits for its neighbour. Jitter breaks the queue.
    blocks = np.zeros((n, *(np.floor_divide(shape[1:], window) + 1)), bool)
    blocks[samples, *map(np.floor_divide, where[1:], window, strict=True)] = True
    n_best = np.bincount(samples[best], minlength=n)
    jammed = blocks.reshape(n, -1).sum(axis=1) > _QUEUE ** len(window) * n_best
    if jammed.any():
        jitter = np.random.default_rng(0).uniform(1, 1 + _JITTER, blocks.shape[1:])
        factors = jitter[tuple(map(np.floor_divide, where[1:], window, strict=True))]
        best = _local_best(where, scores * np.where(jammed[samples], factors, 1), shape, window)

    picks = np.flatnonzero(best)
    picks = picks[np.lexsort((-scores[picks], samples[picks]))]
    gains, owners = np.square(scores[picks]), samples[picks]
    earlier = np.cumsum(gains) - gains
    earlier -= earlier[np.searchsorted(owners, owners)]
    return tuple(index[picks[earlier < surplus[owners]]] for index in where)


def solve_greedily(
    dictionary: Dictionary,
    signals: np.ndarray,
    limits: Limits,
    stripe: Shape | None = None,
    run: Runner = run_serially,
    settled: tuple[Codes, np.ndarray] | None = None,
) -> Codes:
    """Code each sample as if the atoms had unit norm. NaN leaves the data term.

    ``stripe`` is a stripe's odd size in code positions, by default the span of overlapping atoms.
    ``settled`` is as in `solve_lasso`.
    """
    norms = atom_norms(dictionary.atoms).astype(signals.dtype)
    if settled is not None:
        settled = (
            settled[0]._replace(values=settled[0].values * norms[settled[0].atoms]),
            settled[1],
        )
    unit_atoms = dictionary._replace(atoms=unit_norm(dictionary.atoms))
    pursuit, given = (
        _Pursuit(unit_atoms, signals, run, None, settled),
        [settled[0]] if settled else [],
    )
    lags = pursuit.state.grid.lag_shape
    stripe = stripe or lags
    # Two choices of one round share no stripe, and are never next to each other.
    window = tuple(max(2 * width - 1, lag, 3) for width, lag in zip(stripe, lags, strict=True))
    allowed = np.square((limits.error or 0) / pursuit.units.astype(float))
    limit = limits.stripe_nonzeros
    stripes = None if limit is None else _Stripes(pursuit.strength.shape, stripe, limit)
    for _ in range(signals[0].size):
        free = pursuit.strength if settled is None else pursuit.strength * ~settled[1]
        if stripes is not None:
            stripes.update(Codes.join([pursuit.state.codes(), *given], free.shape[1:]))
            free = free * stripes.is_open
        chosen = _choose(
            free,
            window,
            pursuit.squared_errors(limits.box) - allowed,
            _CHOOSE_ABOVE * pursuit.floors,
        )
        if not len(chosen[0]):
            break
        pursuit.refit(_SLACK, pursuit.admit(chosen))
    pursuit.refit(0)
    codes = pursuit.codes()
    return codes._replace(values=codes.values / norms[codes.atoms])


def refit_support(dictionary: Dictionary, signals: np.ndarray, codes: Codes) -> Codes:
    """The least-squares codes on the support of ``codes``."""
    pursuit = _Pursuit(dictionary, signals, run_serially, codes)
    pursuit.refit(0)
    return pursuit.codes()
