"""The gradient flow ``u ← u − ∇E_t(u) − λ_t(u − f)``, on signals in units of their noise.

``E_t`` sums one energy for each scale. A *stage* holds those of one scale, for one batch.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.polynomial import Polynomial

from ..._kernels import flow as kernels
from ..._kernels.flow import N_COEFFICIENTS, Controls, StepWeights
from ..._ops.convolution import as_matrix
from ..._ops.geometry import Grid, Shape, box_offsets, code_shape, make_grid, spatial_axes
from ..._ops.pyramid import collapse, pair_means, pyramid
from ..._ops.threads import Runner, run_serially
from ..._problem.data_terms import SquaredError
from ..noise.spectrum import response_variances
from .guide import Tape, read_input, write_controls
from .weights import Bank, Conditions, Flow

_BAND_POSITIONS = 1 << 15  # a thread's share: a few milliseconds
_MAX_HALVINGS = 12  # a shorter step would change nothing that shows
_LEAST_VARIANCE = 1e-6  # relative


def centre(signals: np.ndarray) -> np.ndarray:
    """Remove each channel's mean. The auto-encoder's energy is that of the centred signal."""
    return signals - signals.mean(spatial_axes(signals), keepdims=True)


def _potential_terms(polynomials: np.ndarray) -> np.ndarray:
    """The weights of ``1/v``, ``log v``, ``v``, ``v²``, … in the potential ``½∫h de``."""
    powers = np.zeros((N_COEFFICIENTS, N_COEFFICIENTS))
    for degree in range(N_COEFFICIENTS):
        powers[degree, : degree + 1] = (Polynomial([-1, 2]) ** degree).coef
    return polynomials @ powers / np.array([1, -1, *range(-1, 1 - N_COEFFICIENTS, -1)])


class Stage:
    """The energies of one scale. Its controls are ``(n, sets, 2, J, *half)``.

    Along the axes where ``controls_shape`` is 1, one control serves all. The owner fills them.
    """

    def __init__(
        self, bank: Bank, variances: np.ndarray, linear: float, grid: Grid, controls_shape: Shape
    ) -> None:
        self.grid, dtype = grid, grid.dtype
        self.variances = variances  # (sets, 1, K): each response is judged against its own noise
        self.steps = []
        for filters, mixing, polynomials, variance in zip(*bank, variances, strict=True):
            matrices = (as_matrix(filters, dtype), mixing / variance, mixing.T)
            pairs = [as_matrix(side, dtype) for matrix in matrices for side in (matrix, matrix.T)]
            self.steps.append(StepWeights._make([*pairs, as_matrix(polynomials, dtype), linear]))
        size = math.prod(controls_shape)
        self.flat_controls = np.empty(size + self.grid.lanes, dtype)
        self.flat_controls[size:] = 1  # a vector may overrun
        self.controls = self.flat_controls[:size].reshape(controls_shape)
        pitches = [
            math.prod(controls_shape[axis + 1 :]) * (length > 1)
            for axis, length in enumerate(controls_shape)
        ]
        maps = box_offsets([np.arange(2) * pitches[2], np.arange(len(mixing)) * pitches[3]])
        self._layout = self.grid.pair_layout(maps, pitches[4:], pitches[0])
        self._set_pitch = pitches[1]

    def arguments(self, index: int) -> tuple[kernels.Layout, StepWeights, Controls]:
        """What every kernel takes, for one step."""
        index %= len(self.steps)
        layout = self._layout._replace(taps=self._layout.taps + index * self._set_pitch)
        return self.grid.layout, self.steps[index], Controls(self.flat_controls, layout)

    def new_scratch(self) -> kernels.Operand:
        return self.grid.new_strip(kernels.N_STRIPS * max(self.steps[0].mixing.shape))

    def gradient(self, state: np.ndarray, index: int, run: Runner) -> np.ndarray:
        """``Wᵀψ′(W u)``."""
        buffer, field = self.grid.embed(state), self.grid.zeros(len(state))
        arguments = field.reshape(-1), buffer.reshape(-1), *self.arguments(index)
        edges = self.grid.split_vectors(_BAND_POSITIONS).tolist()
        n_vectors, n_samples = edges[-1], len(state)
        if len(edges) == 2:  # small samples share one call
            edges, n_samples = [0, n_vectors * n_samples], 1

        def add_band(first: int, band: int) -> None:
            vectors = first + edges[band], first + edges[band + 1]
            kernels.add_field(*arguments, vectors, self.new_scratch())

        for sample in range(n_samples):
            for parity in (0, 1):
                run(partial(add_band, sample * n_vectors), range(parity, len(edges) - 1, 2))
        self.grid.fold_ghosts(field)
        return self.grid.extract(field)

    def energies(self, state: np.ndarray, index: int, samples: np.ndarray) -> np.ndarray:
        """``Σψ(W u)`` of some of the samples."""
        arguments = self.grid.embed(state).reshape(-1), *self.arguments(index)
        terms = _potential_terms(self.steps[index % len(self.steps)].polynomials)
        edges, scratch = self.grid.split_vectors(_BAND_POSITIONS).tolist(), self.new_scratch()

        def sum_band(span: tuple[int, int]) -> float:
            return kernels.sum_potentials(*arguments, span, terms, scratch)

        bands, n = list(itertools.pairwise(edges)), edges[-1]
        spans = [(sample * n + a, sample * n + b) for sample in samples.tolist() for a, b in bands]
        return np.reshape(run_serially(sum_band, spans), (len(samples), len(bands))).sum(axis=1)


class Landscape:
    """The energies of a flow's steps, once the guide has read a batch of noisy samples."""

    def __init__(
        self,
        flow: Flow,
        noisy: np.ndarray,
        conditions: Conditions,
        run: Runner = run_serially,
        tape: Tape | None = None,
    ) -> None:
        self.flow, self.noisy, self.run, self.data_term = flow, noisy, run, SquaredError(noisy)
        self.precisions: list[np.ndarray | float] = []
        variance = conditions.variance
        if variance is not None:
            # A mask is put back afterwards. Until then, its edge is an edge like any other.
            variance = np.where(variance > 0, np.maximum(variance, _LEAST_VARIANCE), 1)
        for scale in range(len(flow.banks)):
            variance = pair_means(variance) if scale and variance is not None else variance
            self.precisions.append(1.0 if variance is None else 1 / variance)
        hidden = []
        if flow.guide:
            hidden = read_input(flow.guide, noisy, self.precisions, conditions, run, tape)
        self.stages = [self._stage(scale, conditions) for scale in range(len(flow.banks))]
        for scale, (stage, precision) in enumerate(zip(self.stages, self.precisions, strict=True)):
            if flow.guide:
                out = stage.controls.reshape(len(noisy), -1, *stage.controls.shape[4:])
                write_controls(flow.guide[scale], hidden[scale], out, run)
            else:
                stage.controls.fill(1)
            if isinstance(precision, np.ndarray):
                stage.controls[:, :, 0] *= precision[:, None]

    def _stage(self, scale: int, conditions: Conditions) -> Stage:
        flow, (n, n_channels, *full) = self.flow, self.noisy.shape
        bank, shape = flow.banks[scale], code_shape(tuple(full), 2**scale)
        variances = np.ones_like(bank.mixing[:, :1])
        # A tied flow descends one energy, whatever the spectrum.
        if conditions.mixture is not None and not (flow.tied or flow.guide):
            variances = response_variances(bank.filters, conditions.mixture, scale)[:, None]
        n_sets, n_pools = bank.mixing.shape[:2] if flow.guide else (1, 1)
        varies = flow.guide or conditions.variance is not None
        places = (n, *code_shape(shape, 2)) if varies else (1,) * (len(shape) + 1)
        controls = (places[0], n_sets, 2, n_pools, *places[1:])
        linear = 0.0 if scale else flow.linear
        grid = make_grid((n_channels, *shape), flow.atom_shape, self.noisy.dtype, "reflect")
        return Stage(bank, variances, linear, grid, controls)

    def gradient(self, scales: list[np.ndarray], index: int) -> np.ndarray:
        """``∇E`` of centred samples, from their `pyramid`."""
        pairs = zip(self.stages, scales, strict=True)
        field = collapse([stage.gradient(state, index, self.run) for stage, state in pairs])
        return centre(field + scales[0]) if self.flow.autoencoder else field

    def energies(self, state: np.ndarray, index: int, samples: np.ndarray) -> np.ndarray:
        """``E`` of some of the centred samples."""
        pairs = zip(self.stages, self.scales(state), strict=True)
        sums = np.sum([stage.energies(scale, index, samples) for stage, scale in pairs], axis=0)
        if self.flow.autoencoder:
            sums += np.square(state[samples], dtype=float).reshape(len(samples), -1).sum(1) / 2
        return sums

    def scales(self, state: np.ndarray) -> list[np.ndarray]:
        return pyramid(state, len(self.stages))

    def take_step(self, scales: list[np.ndarray], index: int) -> np.ndarray:
        """The state after one step of unit length."""
        field = self.gradient(scales, index)
        pull = self.data_term.slope(scales[0])
        pull *= float(self.flow.data_weights[index])
        pull += field
        return np.subtract(scales[0], pull, out=field)

    def _take_safe_step(self, state: np.ndarray, energy: np.ndarray) -> np.ndarray:
        """A step that is halved for each sample until its energy, which is updated, falls."""
        field = self.gradient(self.scales(state), 0)
        moved, rising = state.copy(), np.arange(len(state))
        for halvings in range(_MAX_HALVINGS):
            trial = state - field / 2**halvings
            reached = self.energies(trial, 0, rising)
            fell = reached <= energy[rising]
            moved[rising[fell]], energy[rising[fell]] = trial[rising[fell]], reached[fell]
            rising = rising[~fell]
            if not len(rising):
                break
        return moved

    def iterate(self) -> Iterator[np.ndarray]:
        """Yield the state after each step."""
        state = self.noisy
        energy = self.energies(state, 0, np.arange(len(state))) if self.flow.tied else None
        for index in range(len(self.flow.data_weights)):
            if energy is None:
                state = self.take_step(self.scales(state), index)
            else:
                state = self._take_safe_step(state, energy)
            yield state
