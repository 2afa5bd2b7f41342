"""A network and its linear map U as the arrays that the optimiser moves, and their gradients."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from ..._models.layered.features import pool_codes
from ..._models.layered.network import Maps, Network, Record
from ..._ops.convolution import unit_norm
from ..._ops.pooling import Pooling, features_gradient
from ..adam import Rates, Weights, through_unit_norm

_RATES = {"atoms": 0.1, "thresholds": 0.02, "coef": 0.06, "intercept": 0.02}  # for a whole row
# From scores and targets to each sample's loss, and its gradient in the scores.
Loss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def cross_entropy(scores: np.ndarray, classes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    log_odds, own = log_softmax(scores, axis=1), (np.arange(len(scores)), classes)
    d_scores = np.exp(log_odds)
    d_scores[own] -= 1
    return -log_odds[own], d_scores


class Head(NamedTuple):
    """How maps become the input of U. The statistics are those of the starting network."""

    pooling: Pooling | None
    means: np.ndarray
    scales: np.ndarray

    @classmethod
    def from_features(cls, pooling: Pooling | None, features: np.ndarray) -> "Head":
        """Rare features are not blown up, and those that are constant at first may come alive."""
        variances = features.std(axis=0) ** 2
        floor = variances.mean(dtype=float).astype(variances.dtype) if variances.any() else 1
        return cls(pooling, features.mean(axis=0), np.sqrt(variances + floor))


class Part(NamedTuple):
    """The samples of a minibatch that one thread takes."""

    signals: np.ndarray
    targets: np.ndarray
    weights: np.ndarray  # of each sample's loss
    kept: np.ndarray | float  # dropout's factor for each feature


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
        gains = _norms(layer.dictionary.atoms) / _norms(raw)
        penalty = replace(layer.penalty, beta=beta)
        dictionary = layer.dictionary._replace(atoms=raw * gains)
        layers.append(layer._replace(dictionary=dictionary, penalty=penalty))
    return Network(layers)


def _through_pooling(
    network: Network, pooling: Pooling, codes: Maps, features: np.ndarray, d_features: np.ndarray
) -> Iterator[np.ndarray]:
    stop = 0
    for layer, maps in zip(network.layers, codes, strict=True):
        own = slice(stop, stop := stop + maps.shape[1] * pooling.n_features(maps.ndim - 2))
        yield features_gradient(d_features[:, own], features[:, own], maps, pooling, layer.spreads)


def through_model(
    start: Network, head: Head, weights: Weights, loss: Loss, part: Part
) -> tuple[float, Weights]:
    """The weighted loss, and its gradient in each of the weights."""
    network, records = to_network(weights, start), list[Record]()
    codes = network.forward(part.signals, records=records)
    if head.pooling is None:
        features = codes[-1].reshape(len(codes[-1]), -1)
    else:
        features = pool_codes(network, head.pooling, part.signals.shape[2:], codes)
    factors = part.kept / head.scales
    standard = (features - head.means) * factors
    losses, d_scores = loss(standard @ weights["coef"].T + weights["intercept"], part.targets)
    d_scores *= part.weights[:, None]
    gradients = {"coef": d_scores.T @ standard, "intercept": d_scores.sum(axis=0)}
    d_features = d_scores @ weights["coef"] * factors
    if head.pooling is None:
        d_codes = [*map(np.zeros_like, codes[:-1]), d_features.reshape(codes[-1].shape)]
    else:
        d_codes = list(_through_pooling(network, head.pooling, codes, features, d_features))
    for index, gradient in enumerate(network.pull_back(records, d_codes)):
        raw, layer = weights[f"atoms{index}"], start.layers[index]
        d_unit = (gradient.atoms * _norms(layer.dictionary.atoms)).reshape(len(raw), -1)
        d_raw = through_unit_norm(raw.reshape(d_unit.shape), d_unit)
        signs = np.copysign(1, weights[f"thresholds{index}"])
        gradients[f"atoms{index}"] = d_raw.reshape(raw.shape)
        gradients[f"thresholds{index}"] = gradient.beta * layer.spreads * signs
    return float(losses @ part.weights), gradients
