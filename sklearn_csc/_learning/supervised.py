"""The gradient of the label loss in a network's atoms and thresholds, and in the classifier U."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from .._kernels.pooling import through_threshold
from .._models.layered import Network, pool_codes
from .._ops.convolution import analyse, filter_gradient, synthesise, unit_norm
from .._ops.pooling import Pooling, add_halve_gradient, features_gradient
from .minibatch import Rates, Weights, through_unit_norm

_RATES = {"atoms": 0.1, "thresholds": 0.02, "coef": 0.06, "intercept": 0.02}


class Head(NamedTuple):
    """How maps become the input of U. The statistics are those of the starting network."""

    pooling: Pooling | None
    means: np.ndarray
    scales: np.ndarray


class Labelled(NamedTuple):
    """Part of a minibatch."""

    signals: np.ndarray
    classes: np.ndarray
    weights: np.ndarray  # of each sample's loss
    kept: np.ndarray | float  # dropout's factor for each feature


def to_weights(network: Network, n_features: int, n_classes: int, dtype: np.dtype) -> Weights:
    """Unit-norm atoms and relative thresholds, so that one step size suits any data."""
    weights = {"coef": np.zeros((n_classes, n_features)), "intercept": np.zeros(n_classes)}
    for index, layer in enumerate(network.layers):
        weights[f"atoms{index}"] = unit_norm(layer.atoms)
        weights[f"thresholds{index}"] = layer.thresholds / layer.spreads
    return {name: value.astype(dtype) for name, value in weights.items()}


def step_sizes(weights: Weights, rate: float) -> Rates:
    """Steps that move each atom, or each row of U, by a like amount whatever its length."""
    rates: Rates = {}
    for name, value in weights.items():
        kind = name.rstrip("0123456789")
        length = np.count_nonzero(value[0]) if kind == "atoms" else value[0].size
        rates[name] = rate * _RATES[kind] / math.sqrt(length)
    return rates


def _norms(atoms: np.ndarray) -> np.ndarray:
    return np.sqrt(np.square(atoms).sum(tuple(range(1, atoms.ndim)), keepdims=True))


def to_network(weights: Weights, start: Network) -> Network:
    """The network that the weights stand for. Atoms keep the norms that they started with."""
    layers = [
        layer._replace(
            atoms=weights[f"atoms{index}"]
            * (_norms(layer.atoms) / _norms(weights[f"atoms{index}"])),
            thresholds=np.abs(weights[f"thresholds{index}"]) * layer.spreads,
        )
        for index, layer in enumerate(start.layers)
    ]
    return start._replace(layers=layers)


def backpropagate(
    network: Network, head: Head, weights: Weights, part: Labelled
) -> tuple[float, Weights]:
    """The weighted cross-entropy, and its gradient in U and in the network's own arrays."""
    inputs, codes = [], [part.signals]
    for index, layer in enumerate(network.layers):
        inputs.append(network.link(index, codes[-1]))
        codes.append(
            analyse(
                inputs[-1],
                layer.atoms,
                network.boundary,
                layer.stride,
                network.threshold,
                layer.thresholds,
            )
        )
    codes, rank = codes[1:], part.signals.ndim - 2
    if head.pooling is None:
        features = codes[-1].reshape(len(codes[-1]), -1)
    else:
        features = pool_codes(network, head.pooling, part.signals.shape[2:], codes)
    factors = part.kept / head.scales
    standard, rows = (features - head.means) * factors, np.arange(len(features))
    log_odds = log_softmax(standard @ weights["coef"].T + weights["intercept"], axis=1)
    d_scores = np.exp(log_odds)
    d_scores[rows, part.classes] -= 1
    d_scores *= part.weights[:, None]
    gradients = {"coef": d_scores.T @ standard, "intercept": d_scores.sum(axis=0)}
    d_features = d_scores @ weights["coef"] * factors

    stop, d_input = features.shape[1], d_features
    for index, layer in reversed(list(enumerate(network.layers))):
        maps, is_last = codes[index], index == len(codes) - 1
        if head.pooling is None:
            d_maps = d_features.reshape(maps.shape) if is_last else np.zeros_like(maps)
        else:
            own = slice(stop - len(layer.atoms) * head.pooling.n_features(rank), stop)
            d_maps = features_gradient(
                d_features[:, own], features[:, own], maps, head.pooling, layer.spreads
            )
            stop = own.start
        if not is_last and network.pooled:
            add_halve_gradient(
                d_maps, d_input, inputs[index + 1], maps, network.link_unit(index + 1)
            )
        elif not is_last:
            d_maps += d_input
        flat = (*maps.shape[:2], -1)
        gradients[f"thresholds{index}"] = through_threshold(
            d_maps.reshape(flat), maps.reshape(flat)
        ) * (network.threshold != "hard")
        gradients[f"atoms{index}"] = filter_gradient(
            inputs[index], d_maps, layer.atoms != 0, network.boundary, layer.stride
        )
        if index:
            d_input = synthesise(
                d_maps, layer.atoms, network.boundary, layer.stride, inputs[index].shape[2:]
            )
    return float(-log_odds[rows, part.classes] @ part.weights), gradients


def to_weight_gradients(gradients: Weights, weights: Weights, start: Network) -> Weights:
    """Pull the gradients of `backpropagate` back through `to_network`."""
    pulled = dict(gradients)
    for index, layer in enumerate(start.layers):
        atoms, thresholds = f"atoms{index}", f"thresholds{index}"
        rows = (len(layer.atoms), -1)
        d_unit = (gradients[atoms] * _norms(layer.atoms)).reshape(rows)
        pulled[atoms] = through_unit_norm(weights[atoms].reshape(rows), d_unit).reshape(
            layer.atoms.shape
        )
        pulled[thresholds] = (
            gradients[thresholds] * layer.spreads * np.copysign(1, weights[thresholds])
        )
    return pulled
