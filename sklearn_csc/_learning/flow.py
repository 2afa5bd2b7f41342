"""Training a flow on the denoising error, alternating between filters and activations."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from .._kernels.flow import N_COEFFICIENTS, Step, pull_back
from .._models.flow import (
    Flow,
    centre,
    flow_grid,
    iterate,
    make_steps,
    new_scratch,
    noise_in_responses,
)
from .._ops.cosines import cosine_atoms, from_cosines, to_cosines
from .._ops.geometry import Shape, spatial_axes
from .._ops.threads import Runner
from .minibatch import Rates, Weights, add_up, descend, through_unit_norm

# Each activation is ``t·v·p(v)`` with ``v = (1 + t²/knee²)^−½``; this is ``p`` at the start.
ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "learned": lambda v: v,
    "student": lambda v: v,
    "huber": np.ones_like,
}
_NODES = chebyshev.chebpts1(N_COEFFICIENTS)
# Values at these nodes are far better conditioned for Adam than the coefficients of powers.
_VALUES_TO_POWERS = np.linalg.inv(polynomial.polyvander(_NODES, N_COEFFICIENTS - 1)).T
_KNEE = 2.0  # noise levels
_COUPLING = 0.03
_RATES = {"cosines": 0.02, "roots": 0.02, "values": 0.05, "data_weights": 0.01}


class Pair(NamedTuple):
    """Crops in units of their noise, and what they should become."""

    noisy: np.ndarray
    target: np.ndarray
    mixture: np.ndarray | None = None  # of the noise


def initial_flow(
    sizes: Shape, activation: str, autoencoder: bool, tied: bool, rng: np.random.Generator
) -> Flow:
    """Cosine filters with mild shrinkage. ``sizes`` is ``(n_steps, J, K, C, *atom)``."""
    n_steps, n_groups, n_filters = sizes[:3]
    n_sets = 1 if tied else n_steps
    filters = [cosine_atoms(n_filters, sizes[3:], not autoencoder, rng) for _ in range(n_sets)]
    members = np.arange(n_filters) * n_groups // n_filters == np.arange(n_groups)[:, None]
    mixing = members * n_groups / (n_filters * _KNEE**2)
    if activation == "learned":
        mixing += _COUPLING**2
    values = np.tile(ACTIVATIONS[activation]((_NODES + 1) / 2), (n_sets, n_groups, 1))
    flow = Flow(
        np.array(filters), np.array([mixing] * n_sets), values, np.zeros(n_steps), autoencoder, tied
    )
    return flow._replace(polynomials=values @ _VALUES_TO_POWERS * _unit_gain(flow))


def _unit_gain(flow: Flow) -> float:
    """The size of polynomial with which all steps together shrink small responses to little."""
    n_frames = max(flow.filters.shape[1], flow.filters[0, 0].size) / flow.filters.shape[2]
    share = min(1, 2 / len(flow.data_weights))
    return share * _KNEE**2 / n_frames * flow.mixing.shape[2] / flow.mixing.shape[1]


def _free(flow: Flow) -> np.ndarray:
    """Flag the cosines that may move. The skip flow's filters keep a mean of exactly zero."""
    is_constant = np.arange(flow.filters[0, 0].size) % flow.filters[0, 0, 0].size == 0
    return ~is_constant | flow.autoencoder


def to_weights(flow: Flow) -> Weights:
    """The unconstrained weights that Adam moves."""
    cosines = to_cosines(flow.filters.astype(float), flow.filters.ndim - 2)
    return {
        "cosines": cosines.reshape(*cosines.shape[:2], -1) * _free(flow),
        "roots": np.sqrt(flow.mixing, dtype=float),
        "values": flow.polynomials @ np.linalg.inv(_VALUES_TO_POWERS) / _unit_gain(flow),
        "data_weights": flow.data_weights.astype(float),
    }


def to_flow(weights: Weights, like: Flow) -> Flow:
    """The inverse of `to_weights`."""
    cosines = weights["cosines"] / np.linalg.norm(weights["cosines"], axis=-1, keepdims=True)
    return like._replace(
        filters=from_cosines(cosines.reshape(like.filters.shape), like.filters.ndim - 2),
        mixing=weights["roots"] ** 2,
        polynomials=weights["values"] @ _VALUES_TO_POWERS * _unit_gain(like),
        data_weights=weights["data_weights"].copy(),
    )


def _backpropagate(
    flow: Flow, steps: list[Step], for_filters: bool, pair: Pair
) -> tuple[float, Weights]:
    """The log of the mean squared error, which makes every noise level count alike."""
    grid = flow_grid(flow, pair.noisy.shape, pair.noisy.dtype)
    if pair.mixture is not None:
        steps = make_steps(flow, grid.dtype, pair.mixture)
    variances = noise_in_responses(flow, pair.mixture)  # held constant in the gradient
    offset = pair.noisy.mean(spatial_axes(pair.noisy), keepdims=True)
    noisy = grid.embed(pair.noisy - offset)
    states = [noisy, *iterate(grid, noisy, steps, flow.data_weights)]
    error = grid.extract(states.pop()) - (pair.target - offset)
    mean_square = float(np.square(error).mean()) + 1e-3
    d_state = grid.embed(error * (2 / (error.size * mean_square)), ghosts=False)

    names = ("filters", "mixing", "polynomials", "data_weights")
    gradients = {name: np.zeros(getattr(flow, name).shape) for name in names}
    n_vectors, scratch = len(noisy) * len(grid.layout.starts), new_scratch(grid, steps[0])
    for index, step in reversed(list(enumerate(steps))):
        state, weight = states[index], float(flow.data_weights[index])
        gradients["data_weights"][index] = (d_state * (noisy - state)).sum()
        d_field = centre(grid, -d_state) if flow.autoencoder else -d_state
        d_state = d_state * (1 - weight) + (d_field if flow.autoencoder else 0)
        grid.fill_ghosts(d_field)
        d_step = Step._make([*map(np.zeros_like, step[:-1]), 0.0])
        buffers = d_field.reshape(-1), state.reshape(-1)
        pull_back(
            d_state.reshape(-1),
            d_step,
            *buffers,
            grid.layout,
            step,
            n_vectors,
            for_filters,
            scratch,
        )
        grid.fold_ghosts(d_state)
        shared = index % len(flow.filters)
        gradients["filters"][shared] += d_step.filters.reshape(flow.filters.shape[1:])
        gradients["mixing"][shared] += d_step.mixing / variances[shared] + d_step.spreading.T
        gradients["polynomials"][shared] += d_step.polynomials
    return math.log(mean_square), gradients


def differentiate(
    weights: Weights, like: Flow, pairs: list[Pair], for_filters: bool, run: Runner
) -> tuple[float, Weights]:
    """The loss summed over the pairs, and its gradient in the filters or in all the rest."""
    flow = to_flow(weights, like)
    steps = make_steps(flow, pairs[0].noisy.dtype)
    loss, gradients = add_up(run(partial(_backpropagate, flow, steps, for_filters), pairs))
    if for_filters:
        d_filters = gradients["filters"]
        d_cosines = to_cosines(d_filters, d_filters.ndim - 2).reshape(weights["cosines"].shape)
        return loss, {"cosines": through_unit_norm(weights["cosines"], d_cosines) * _free(flow)}
    return loss, {
        "roots": 2 * weights["roots"] * gradients["mixing"],
        "values": gradients["polynomials"] @ _VALUES_TO_POWERS.T * _unit_gain(flow),
        "data_weights": gradients["data_weights"],
    }


def train_flow(
    flow: Flow,
    draw_pairs: Callable[[], list[Pair]],
    n_updates: int,
    rate: float,
    activation: str,
    run: Runner,
) -> Iterator[tuple[float, Callable[[], Flow]]]:
    """Yield each update's mean loss, with a function that builds the flow as it then stands."""
    weights, learn_shape = to_weights(flow), activation == "learned"
    # A fixed activation's values move together and in proportion: only its height changes.
    shape = ACTIVATIONS[activation]((_NODES + 1) / 2)

    def alternate(update: int) -> tuple[float, Weights]:
        pairs = draw_pairs()
        loss, gradients = differentiate(weights, flow, pairs, update % 2 == 1, run)
        if flow.tied:
            gradients.pop("data_weights", None)
        if "values" in gradients and not learn_shape:
            gradients["values"] = (gradients["values"] @ shape)[..., None] * np.ones_like(shape)
        return loss / len(pairs), gradients

    rates: Rates = {name: rate * value for name, value in _RATES.items()}
    if not learn_shape:
        rates["values"] = rates["values"] * shape
    for loss in descend(weights, alternate, rates, n_updates):
        yield loss, partial(to_flow, weights, flow)
