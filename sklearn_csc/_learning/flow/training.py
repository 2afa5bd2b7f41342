"""Training a flow on the denoising error, alternating between filters and activations."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ..._models.flow.weights import Flow
from ..._ops.threads import Runner
from ..adam import Rates, Weights, adam_updates, add_up, cosine_schedule
from .gradients import Pair, through_flow
from .parameters import Parameters

# Adam moves an entry by about its rate, so the guide's wide layers, with small entries, go slowest.
_RATES = {"filters": 0.02, "roots": 0.02, "values": 0.05, "data_weights": 0.01, "probes": 0.01}
_RATES |= dict.fromkeys(("down", "up", "head"), 0.003)
_RATES |= dict.fromkeys(("cue_weights", "down_thresholds", "up_thresholds", "head_offsets"), 0.005)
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
    flow: Flow, draws: Iterator[list[Pair]], count: int, rate: float, activation: str, run: Runner
) -> Iterator[tuple[float, Callable[[], Flow]]]:
    """Yield the loss of ``count`` updates, each with a function that builds the flow as it is."""
    parameters = Parameters(flow, activation)
    weights = parameters.to_weights(np.float32)
    kinds = {name: name.rstrip("0123456789") for name in weights}
    rates: Rates = {name: rate * _RATES[kind] for name, kind in kinds.items()}
    small = [name for name in weights if max(weights[name].shape) <= _MAX_FRAME]
    matrices = [name for name in small if kinds[name] in _MATRICES]

    def alternate(update: int) -> tuple[float, Weights]:
        return differentiate(parameters, weights, next(draws), update % 2 == 1, run)

    for loss in adam_updates(weights, alternate, rates, cosine_schedule(count), matrices):
        yield loss, partial(parameters.to_flow, weights)
