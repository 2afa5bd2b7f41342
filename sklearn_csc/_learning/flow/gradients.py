"""Backpropagation of the denoising error through a flow's steps and its guide."""

from typing import NamedTuple

import numpy as np

from ..._kernels.flow import StepWeights, pull_back
from ..._models.flow.guide import LOG_LIMIT, Tape, guide_network
from ..._models.flow.stages import Landscape, Stage, centre
from ..._models.flow.weights import Bank, Conditions, Flow, GuideLevel
from ..._ops.geometry import per_channel, spatial_axes
from ..._ops.pyramid import collapse
from ..._problem.operators import Dictionary

# Added to the mean squared error, so that no easy or tiny crop rules the gradient.
_ERROR_FLOOR, _FLOOR_VALUES = 2e-3, 4
# The same for a crop that holds no noise. With less, a guide leaves alone whatever might be clean.
_CLEAN_FLOOR, _CLEAN_POWER = 1.0, 0.15


class Pair(NamedTuple):
    """Crops in units of their noise, and what they should become."""

    noisy: np.ndarray
    target: np.ndarray
    conditions: Conditions = Conditions()
    observed: np.ndarray | float = 1.0  # 0 where the target is a guess


class _StageGradients:
    """Sums the derivatives in one stage's weights, and in the logarithms of its controls."""

    def __init__(self, stage: Stage, bank: Bank, for_filters: bool) -> None:
        self.stage, self.for_filters = stage, for_filters
        self.d_bank = Bank._make(np.zeros(array.shape, stage.grid.dtype) for array in bank)
        self.d_logs = np.zeros_like(stage.flat_controls)
        self.scratch = stage.new_scratch()

    def add_step(self, index: int, state: np.ndarray, d_field: np.ndarray) -> np.ndarray:
        """Take in one step, and return the derivative in its state."""
        grid, (layout, step, controls) = self.stage.grid, self.stage.arguments(index)
        d_state = grid.zeros(len(state))
        d_step = StepWeights._make([*map(np.zeros_like, step[:-1]), 0.0])
        sums = d_state.reshape(-1), d_step, self.d_logs
        inputs = grid.embed(d_field).reshape(-1), grid.embed(state).reshape(-1)
        n_vectors = len(state) * len(layout.starts)
        pull_back(*sums, *inputs, layout, step, controls, n_vectors, self.for_filters, self.scratch)
        grid.fold_ghosts(d_state)
        shared = index % len(self.stage.steps)
        self.d_bank.filters[shared] += d_step.filters.reshape(self.d_bank.filters.shape[1:])
        # The responses' variances are held constant.
        variances = self.stage.variances[shared]
        self.d_bank.mixing[shared] += d_step.mixing / variances + d_step.spreading.T
        self.d_bank.polynomials[shared] += d_step.polynomials
        return grid.extract(d_state)

    def d_head_output(self, precision: np.ndarray | float) -> np.ndarray:
        """The derivative in what the guide's head gave, before it was clipped."""
        controls = self.stage.controls
        d_logs = self.d_logs[: controls.size].reshape(controls.shape)
        if isinstance(precision, np.ndarray):
            controls[:, :, 0] /= precision[:, None]
        limit = float(np.exp(LOG_LIMIT - 1e-5))
        d_logs *= (controls < limit) & (controls > 1 / limit)
        return d_logs.reshape(len(d_logs), -1, *d_logs.shape[4:])


def _through_guide(
    guide: list[GuideLevel], tape: Tape, d_heads: list[np.ndarray], cues: np.ndarray | None
) -> list[GuideLevel]:
    """The gradients of the guide's weights, from those of its heads' outputs."""
    heads, d_guide = [Dictionary(level.head) for level in guide], []
    d_codes = [np.zeros_like(record.codes) for record in tape.records[: len(guide)]]
    d_codes += list(map(Dictionary.forward, heads, d_heads, strict=True))[::-1]
    network = guide_network(guide, [reading.features for reading in tape.readings])
    gradients = network.pull_back(tape.records, d_codes, to_signals=True)
    for scale, (level, reading) in enumerate(zip(guide, tape.readings, strict=True)):
        down, up, d_head = gradients[scale], gradients[-1 - scale], d_heads[scale]
        d_probes, d_cues = reading.pull_back(level, down.inputs[:, : len(level.probes)], cues)
        d_level = GuideLevel(
            probes=d_probes,
            cue_weights=d_cues,
            down=down.atoms,
            down_thresholds=down.beta,
            up=up.atoms,
            up_thresholds=up.beta,
            head=heads[scale].atom_gradient(tape.records[-1 - scale].codes, d_head),
            head_offsets=d_head.reshape(*d_head.shape[:2], -1).sum(axis=(0, 2)),
        )
        d_guide.append(d_level)
    return d_guide


def through_flow(flow: Flow, for_filters: bool, pair: Pair) -> tuple[float, Flow]:
    """The loss, and its gradient in the guide and in either the filters or the activations.

    The loss is the log of each crop's mean squared error, which makes every level count alike.
    """
    axes = spatial_axes(pair.noisy)
    offset = pair.noisy.mean(axes, keepdims=True)
    noisy, tape = pair.noisy - offset, Tape([], [])
    landscape = Landscape(flow, noisy, pair.conditions, tape=tape)
    state, history = noisy, []
    for index in range(len(flow.data_weights)):
        history.append(landscape.scales(state))
        state = landscape.take_step(history[-1], index)
    error = (state - (pair.target - offset)) * pair.observed
    size = error[0].size
    held = np.square(pair.noisy - pair.target).mean((1, *axes))
    floors = _ERROR_FLOOR + _FLOOR_VALUES / size + _CLEAN_FLOOR * np.exp(-held / _CLEAN_POWER)
    mean_squares = np.square(error).mean((1, *axes)) + floors
    d_state = error * per_channel(2 / (error.size * mean_squares[:, None]), error)

    banks = zip(landscape.stages, flow.banks, strict=True)
    stages = [_StageGradients(stage, bank, for_filters) for stage, bank in banks]
    d_data_weights = np.zeros_like(flow.data_weights)
    for index, scales in reversed(list(enumerate(history))):
        d_data_weights[index] = -np.vdot(d_state, landscape.data_term.slope(scales[0]))
        d_field = centre(-d_state) if flow.autoencoder else -d_state
        parts = zip(stages, scales, landscape.scales(d_field), strict=True)
        through = collapse([stage.add_step(index, scale, d) for stage, scale, d in parts])
        d_state = d_state * (1 - float(flow.data_weights[index])) + through
        if flow.autoencoder:
            d_state += d_field
    d_guide = []
    if flow.guide:
        d_heads = list(
            map(_StageGradients.d_head_output, stages, landscape.precisions, strict=True)
        )
        d_guide = _through_guide(flow.guide, tape, d_heads, pair.conditions.cues)
    d_banks = [stage.d_bank for stage in stages]
    gradients = flow._replace(banks=d_banks, guide=d_guide, data_weights=d_data_weights)
    return float(np.log(mean_squares).mean()), gradients
