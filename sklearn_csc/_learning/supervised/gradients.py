"""The gradient of a loss in a network's atoms and thresholds, and in the linear map U."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from ..._models.layered.features import pool_codes
from ..._models.layered.network import Network, Record
from ..._ops.pooling import Pooling, features_gradient
from ..adam import Weights
from ..backpropagation import through_layers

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


def _through_pooling(
    network: Network,
    pooling: Pooling,
    codes: list[np.ndarray],
    features: np.ndarray,
    d_features: np.ndarray,
) -> Iterator[np.ndarray]:
    stop = 0
    for layer, maps in zip(network.layers, codes, strict=True):
        own = slice(stop, stop := stop + maps.shape[1] * pooling.n_features(maps.ndim - 2))
        yield features_gradient(d_features[:, own], features[:, own], maps, pooling, layer.spreads)


def through_model(
    network: Network, head: Head, weights: Weights, loss: Loss, part: Part
) -> tuple[float, Weights]:
    """The weighted loss, and its gradient in U and in the network's own arrays."""
    records: list[Record] = []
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
    for index, gradient in enumerate(through_layers(network, records, d_codes)):
        gradients[f"atoms{index}"], gradients[f"thresholds{index}"] = gradient.atoms, gradient.beta
    return float(losses @ part.weights), gradients
