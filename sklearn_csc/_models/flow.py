"""The gradient flow ``u ← u − ∇E_t(u) − λ_t(u − f)``, on signals in units of their noise."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from .._kernels import flow as kernels
from .._kernels.flow import N_COEFFICIENTS, Step
from .._ops.convolution import as_matrix
from .._ops.geometry import Grid, Shape, make_grid, spatial_axes
from .._ops.threads import Runner, run_serially
from .noise import response_variances

_BAND_POSITIONS = 1 << 15
_MAX_HALVINGS = 12


class Flow(NamedTuple):
    """The weights of a flow. A tied flow has one set, which all its steps share."""

    filters: np.ndarray  # (sets, K, C, *atom)
    mixing: np.ndarray  # (sets, J, K), non-negative
    polynomials: np.ndarray  # (sets, J, N_COEFFICIENTS)
    data_weights: np.ndarray  # (n_steps,)
    autoencoder: bool
    tied: bool

    @property
    def linear(self) -> float:
        """The auto-encoder's linear gain: with it a tight frame cancels the term ``½‖u‖²``."""
        _, n_filters, n_channels = self.filters.shape[:3]
        return -self.autoencoder * n_channels / max(n_filters, self.filters[0, 0].size)

    @property
    def halo(self) -> int | None:
        """How far an output looks along the first axis; None if it sees the whole sample."""
        local = not (self.autoencoder or self.tied)
        return len(self.data_weights) * (self.filters.shape[3] - 1) if local else None


def flow_grid(flow: Flow, batch_shape: Shape, dtype: np.dtype) -> Grid:
    return make_grid(batch_shape[1:], flow.filters.shape[3:], dtype, "reflect")


def noise_in_responses(flow: Flow, mixture: np.ndarray | None) -> np.ndarray:
    """``(sets, 1, K)`` variances. A tied flow descends one energy, whatever the spectrum."""
    if mixture is None or flow.tied:
        return np.ones_like(flow.mixing[:, :1])
    return response_variances(flow.filters, mixture)[:, None]


def make_steps(flow: Flow, dtype: np.dtype, mixture: np.ndarray | None = None) -> list[Step]:
    """The kernel's weights for each step. Each response is measured against its own noise."""
    steps, variances = [], noise_in_responses(flow, mixture)
    for index, filters in enumerate(flow.filters):
        mixing = flow.mixing[index] / variances[index]
        matrices = (as_matrix(filters, dtype), mixing, flow.mixing[index].T)
        pairs = [as_matrix(side, dtype) for matrix in matrices for side in (matrix, matrix.T)]
        steps.append(Step._make([*pairs, as_matrix(flow.polynomials[index], dtype), flow.linear]))
    return steps * (len(flow.data_weights) // len(steps))


def new_scratch(grid: Grid, step: Step) -> kernels.Operand:
    return grid.new_strip(kernels.N_STRIPS * max(step.mixing.shape))


def centre(grid: Grid, buffer: np.ndarray) -> np.ndarray:
    """Remove each channel's mean. The auto-encoder's energy is that of the centred signal."""
    signals = grid.extract(buffer)
    return grid.embed(signals - signals.mean(spatial_axes(signals), keepdims=True), ghosts=False)


def gradient(grid: Grid, state: np.ndarray, step: Step, run: Runner = run_serially) -> np.ndarray:
    """``∇E`` of a buffer of centred samples. Fills the buffer's ghosts."""
    grid.fill_ghosts(state)
    field = grid.zeros(len(state))
    edges = grid.split_vectors(_BAND_POSITIONS).tolist()
    if len(edges) == 2:
        edges[1] *= len(state)
        rows = [slice(None)]
    else:
        rows = [slice(row, row + 1) for row in range(len(state))]

    def add_band(row: slice, band: int) -> None:
        buffers = field[row].reshape(-1), state[row].reshape(-1)
        vectors = edges[band], edges[band + 1]
        kernels.add_field(*buffers, grid.layout, step, vectors, new_scratch(grid, step))

    for row in rows:
        for parity in (0, 1):
            run(partial(add_band, row), range(parity, len(edges) - 1, 2))
    grid.fold_ghosts(field)
    return centre(grid, field + state) if step.linear else field


def potential_terms(polynomials: np.ndarray) -> np.ndarray:
    """The weights of ``1/v``, ``log v``, ``v``, ``v²``, … in the potential ``½∫h de``."""
    powers = np.zeros((N_COEFFICIENTS, N_COEFFICIENTS))
    for degree in range(N_COEFFICIENTS):
        powers[degree, : degree + 1] = (Polynomial([-1, 2]) ** degree).coef
    return polynomials @ powers / np.array([1, -1, *range(-1, 1 - N_COEFFICIENTS, -1)])


def energies(grid: Grid, state: np.ndarray, step: Step) -> np.ndarray:
    """``E`` of each centred sample in a buffer. Fills the buffer's ghosts."""
    grid.fill_ghosts(state)
    terms, scratch = potential_terms(step.polynomials), new_scratch(grid, step)
    sums = np.array([kernels.sum_potentials(u, grid.layout, step, terms, scratch) for u in state])
    if step.linear:
        sums += np.square(grid.extract(state), dtype=float).reshape(len(state), -1).sum(axis=1) / 2
    return sums


def _descend(
    grid: Grid, state: np.ndarray, field: np.ndarray, step: Step, before: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Take a unit step, halved for each sample until its energy does not rise."""
    moved, after, rising = state.copy(), before.copy(), np.arange(len(state))
    for halvings in range(_MAX_HALVINGS):
        trial = state[rising] - field[rising] / 2**halvings
        reached = energies(grid, trial, step)
        fell = reached <= before[rising]
        moved[rising[fell]], after[rising[fell]] = trial[fell], reached[fell]
        rising = rising[~fell]
        if not len(rising):
            break
    return moved, after


def iterate(
    grid: Grid,
    noisy: np.ndarray,
    steps: list[Step],
    data_weights: np.ndarray,
    monotone: bool = False,
    run: Runner = run_serially,
) -> Iterator[np.ndarray]:
    """Yield the buffer after each step. A ``monotone`` flow is tied and has no data term."""
    state = noisy
    energy = energies(grid, state, steps[0]) if monotone else None
    for step, weight in zip(steps, data_weights.tolist(), strict=True):
        field = gradient(grid, state, step, run)
        if energy is not None:
            state, energy = _descend(grid, state, field, step, energy)
        else:
            pull = noisy - state
            pull *= weight
            pull -= field
            state = np.add(pull, state, out=field)
        yield state
