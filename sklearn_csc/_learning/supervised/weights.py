"""A network and its classifier U, as the unconstrained arrays that the optimiser moves."""

import math
from dataclasses import replace

import numpy as np

from ..._models.layered.network import Network
from ..._ops.convolution import unit_norm
from ..adam import Rates, Weights, through_unit_norm

_RATES = {"atoms": 0.1, "thresholds": 0.02, "coef": 0.06, "intercept": 0.02}  # for a whole row


def to_weights(network: Network, n_features: int, n_outputs: int, dtype: np.dtype) -> Weights:
    """Unit-norm atoms and relative thresholds, so that one step size suits any data."""
    weights = {"coef": np.zeros((n_outputs, n_features)), "intercept": np.zeros(n_outputs)}
    for index, layer in enumerate(network.layers):
        weights[f"atoms{index}"] = unit_norm(layer.dictionary.atoms)
        weights[f"thresholds{index}"] = layer.penalty.beta / layer.spreads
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
    layers = []
    for index, layer in enumerate(start.layers):
        raw, beta = weights[f"atoms{index}"], np.abs(weights[f"thresholds{index}"]) * layer.spreads
        dictionary = layer.dictionary._replace(
            atoms=raw * (_norms(layer.dictionary.atoms) / _norms(raw))
        )
        layers.append(
            layer._replace(dictionary=dictionary, penalty=replace(layer.penalty, beta=beta))
        )
    return Network(layers)


def to_weight_gradients(gradients: Weights, weights: Weights, start: Network) -> Weights:
    """Pull gradients in the network's own arrays back through `to_network`."""
    pulled = dict(gradients)
    for index, layer in enumerate(start.layers):
        atoms, thresholds = f"atoms{index}", f"thresholds{index}"
        shape, signs = weights[atoms].shape, np.copysign(1, weights[thresholds])
        d_unit = (gradients[atoms] * _norms(layer.dictionary.atoms)).reshape(shape[0], -1)
        pulled[atoms] = through_unit_norm(weights[atoms].reshape(d_unit.shape), d_unit).reshape(
            shape
        )
        pulled[thresholds] = gradients[thresholds] * layer.spreads * signs
    return pulled
