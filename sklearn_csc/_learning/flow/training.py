"""Training a flow on the denoising error, alternating between filters and activations."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ..._models.flow.weights import Flow
from ..._ops.threads import Runner
from ..adam import Rates, Weights, adam_updates, add_up
from .gradients import Pair, through_flow
from .parameters import Parameters

_RATES = {
    "filters": 0.02,
    "roots": 0.02,
    "values": 0.05,
    "data_weights": 0.01,
    "probes": 0.01,
    "cue_weights": 0.005,
    "down": 0.003,
    "up": 0.003,
    "head": 0.003,
    "down_thresholds": 0.005,
    "up_thresholds": 0.005,
    "head_offsets": 0.005,
}
_MATRICES = ("filters", "values", "probes", "cue_weights", "down", "up", "head")
_MAX_FRAME = 1024  # rows or columns; the axes of a larger matrix cost more than they save


def differentiate(
    parameters: Parameters, weights: Weights, pairs: list[Pair], for_filters: bool, run: Runner
) -> tuple[float, Weights]:
    """The mean loss of the pairs, and its gradient in the weights whose turn it is."""
    flow = parameters.to_flow(weights)

    def differentiate_pair(pair: Pair) -> tuple[float, Weights]:
        loss, d_flow = through_flow(flow, for_filters, pair)
        return loss, parameters.pull_back(weights, d_flow, for_filters)

    loss, gradients = add_up(run(differentiate_pair, pairs))
    return loss / len(pairs), {name: value / len(pairs) for name, value in gradients.items()}


def train_flow(
    flow: Flow,
    draw_pairs: Callable[[], list[Pair]],
    n_updates: int,
    rate: float,
    activation: str,
    run: Runner,
) -> Iterator[tuple[float, Callable[[], Flow]]]:
    """Yield each update's loss, with a function that builds the flow as it then stands."""
    parameters = Parameters(flow, activation)
    weights = parameters.to_weights(np.float32)
    kinds = {name: name.rstrip("0123456789") for name in weights}
    rates: Rates = {name: rate * _RATES[kind] for name, kind in kinds.items()}
    matrices = [
        name
        for name, kind in kinds.items()
        if kind in _MATRICES and max(weights[name].shape) <= _MAX_FRAME
    ]

    def alternate(update: int) -> tuple[float, Weights]:
        return differentiate(parameters, weights, draw_pairs(), update % 2 == 1, run)

    for loss in adam_updates(weights, alternate, rates, n_updates, matrices):
        yield loss, partial(parameters.to_flow, weights)
