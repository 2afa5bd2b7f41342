"""Backpropagation of the denoising error through a flow's steps and its guide."""

from typing import NamedTuple

import numpy as np

from ..._kernels.flow import Step, pull_back
from ..._models.flow.guide import (
    ENERGY_CEILING,
    FEATURE_SCALE,
    LOG_LIMIT,
    Ascent,
    Trace,
    precision_cue,
)
from ..._models.flow.stages import Landscape, Stage, centre
from ..._models.flow.weights import Bank, Conditions, Flow, GuideLevel
from ..._ops.convolution import analyse, filter_gradient, synthesise
from ..._ops.geometry import per_channel, spatial_axes
from ..._ops.pyramid import collapse, pair_shares, pair_sums, repeat_pairs

# Added to the mean squared error, so that no easy or tiny crop rules the gradient.
_ERROR_FLOOR, _FLOOR_VALUES = 2e-3, 4
# The same for a crop that holds no noise. With less, a guide leaves alone whatever might be clean.
_CLEAN_FLOOR, _CLEAN_BELOW = 1.0, 0.15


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
        d_state, d_step = grid.zeros(len(state)), Step._make([*map(np.zeros_like, step[:-1]), 0.0])
        pull_back(
            d_state.reshape(-1),
            d_step,
            self.d_logs,
            grid.embed(d_field).reshape(-1),
            grid.embed(state).reshape(-1),
            layout,
            step,
            controls,
            len(state) * len(layout.starts),
            self.for_filters,
            self.scratch,
        )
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


def _through_layer(
    d_output: np.ndarray, inputs: np.ndarray, atoms: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The derivatives of ``Dᵀx + offsets`` in ``x``, ``D`` and the offsets."""
    d_atoms = filter_gradient(inputs, d_output, np.ones(atoms.shape, bool))
    d_offsets = d_output.reshape(*d_output.shape[:2], -1).sum(axis=(0, 2))
    return synthesise(d_output, atoms), d_atoms, d_offsets


def _through_guide(
    guide: list[GuideLevel],
    traces: list[Trace],
    ascents: list[Ascent],
    d_heads: list[np.ndarray],
    cues: np.ndarray | None,
) -> list[GuideLevel]:
    """The gradients of the guide's weights, from those of its heads' outputs."""
    d_guide: list[GuideLevel] = []
    d_joins: list[np.ndarray] = []
    for level, ascent, d_output in zip(guide, ascents, d_heads, strict=True):
        d_hidden, d_head, d_offsets = _through_layer(d_output, ascent.hidden, level.head)
        if d_joins:
            d_hidden += pair_sums(d_joins[-1])
        d_hidden *= ascent.hidden > 0
        d_join, d_up, d_bias = _through_layer(d_hidden, ascent.inputs, level.up)
        d_joins.append(d_join)
        d_guide.append(
            level._replace(up=d_up, up_thresholds=-d_bias, head=d_head, head_offsets=d_offsets)
        )
    for scale in reversed(range(len(guide))):
        level, trace, d_hidden = guide[scale], traces[scale], d_joins[scale]
        d_hidden *= trace.hidden > 0
        d_inputs, d_down, d_bias = _through_layer(d_hidden, trace.inputs, level.down)
        d_features, d_finer = np.split(d_inputs, [len(level.probes)], axis=1)
        shape, dtype = trace.signals.shape[2:], d_inputs.dtype
        shares = pair_shares(shape, dtype)
        if scale:
            d_joins[scale - 1] += repeat_pairs(d_finer * shares, shape)
        d_sums = d_features / trace.energies * (trace.energies < ENERGY_CEILING)
        d_sums *= 2 * FEATURE_SCALE * trace.precision * shares
        d_responses = repeat_pairs(d_sums, shape)
        d_responses *= analyse(trace.signals, level.probes, "reflect")
        support = np.ones(level.probes.shape, bool)
        d_cues = np.zeros_like(level.cue_weights)
        if cues is not None:
            d_cues[:, :-1] = d_features.sum(spatial_axes(d_features)).T @ cues
        if isinstance(trace.precision, np.ndarray):
            weighted = d_features * precision_cue(trace.precision)
            d_cues[:, -1] = weighted.sum((0, *spatial_axes(weighted)))
        d_guide[scale] = d_guide[scale]._replace(
            probes=filter_gradient(trace.signals, d_responses, support, "reflect"),
            cue_weights=d_cues,
            down=d_down,
            down_thresholds=-d_bias,
        )
    return d_guide


def backpropagate(flow: Flow, for_filters: bool, pair: Pair) -> tuple[float, Flow]:
    """The loss, and its gradient in the guide and in either the filters or the activations.

    The loss is the log of each crop's mean squared error, which makes every level count alike.
    """
    axes = spatial_axes(pair.noisy)
    offset = pair.noisy.mean(axes, keepdims=True)
    noisy, record = pair.noisy - offset, (list[Trace](), list[Ascent]())
    landscape = Landscape(flow, noisy, pair.conditions, record=record)
    state, history = noisy, []
    for index in range(len(flow.data_weights)):
        history.append(landscape.scales(state))
        state = landscape.take_step(history[-1], index)
    error = (state - (pair.target - offset)) * pair.observed
    size = error[0].size
    held = np.square(pair.noisy - pair.target).mean((1, *axes))
    floors = _ERROR_FLOOR + _FLOOR_VALUES / size + _CLEAN_FLOOR * np.exp(-held / _CLEAN_BELOW)
    mean_squares = np.square(error).mean((1, *axes)) + floors
    d_state = error * per_channel(2 / (error.size * mean_squares[:, None]), error)

    stages = [
        _StageGradients(stage, bank, for_filters)
        for stage, bank in zip(landscape.stages, flow.banks, strict=True)
    ]
    d_data_weights = np.zeros_like(flow.data_weights)
    for index, scales in reversed(list(enumerate(history))):
        d_data_weights[index] = np.vdot(d_state, noisy - scales[0])
        d_field = centre(-d_state) if flow.autoencoder else -d_state
        parts = zip(stages, scales, landscape.scales(d_field), strict=True)
        through = collapse([stage.add_step(index, scale, d) for stage, scale, d in parts])
        d_state = d_state * (1 - float(flow.data_weights[index])) + through
        if flow.autoencoder:
            d_state += d_field
    d_guide = []
    if flow.guide:
        d_heads = list(map(_StageGradients.d_head_output, stages, landscape.precisions))
        d_guide = _through_guide(flow.guide, *record, d_heads, pair.conditions.cues)
    d_banks = [stage.d_bank for stage in stages]
    gradients = flow._replace(banks=d_banks, guide=d_guide, data_weights=d_data_weights)
    return float(np.log(mean_squares).mean()), gradients
