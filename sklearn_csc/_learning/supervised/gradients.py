"""A network and its linear map U as the arrays that the optimiser moves, and their gradients."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from ..._models.layered.features import pool_codes
from ..._models.layered.network import Maps, Network
from ..._models.layered.pursuits import LayeredCoder, Tape
from ..._ops.convolution import unit_norm
from ..._ops.pooling import Pooled
from ..._ops.threads import run_serially
from ..._problem.solvers import safe_step
from ..adam import Rates, Weights, through_unit_norm
from .unrolled import pull_back_pursuit

_RATES = {"atoms": 0.1, "thresholds": 0.02, "coef": 0.06, "intercept": 0.02}  # for a whole row
# From scores and targets to each sample's loss, and its gradient in the scores.
Loss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def cross_entropy(
    scores: np.ndarray, classes: np.ndarray, doubt: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """``doubt`` is the share of each label that is spread over all classes."""
    log_odds, wanted = log_softmax(scores, axis=1), np.full_like(scores, doubt / scores.shape[1])
    wanted[np.arange(len(scores)), classes] += 1 - doubt
    return -(wanted * log_odds).sum(axis=1), np.exp(log_odds) - wanted


class Head(NamedTuple):
    """How features become the input of U. The statistics are those of the starting network."""

    means: np.ndarray
    scales: np.ndarray

    @classmethod
    def from_features(cls, features: np.ndarray) -> Head:
        """Rare features are not blown up, and those that are constant at first may come alive."""
        variances = features.std(axis=0) ** 2
        floor = np.median(variances[variances > 0]) if variances.any() else 1
        return cls(features.mean(axis=0), np.sqrt(variances + floor))


class Part(NamedTuple):
    """The samples of a minibatch that one thread takes."""

    details: np.ndarray
    summaries: np.ndarray  # the features that do not depend on the network
    targets: np.ndarray
    weights: np.ndarray  # of each sample's loss
    kept: np.ndarray | float  # dropout's factor for each feature


def to_weights(network: Network, n_features: int, n_outputs: int, dtype: np.dtype) -> Weights:
    """Unit-norm rows of atoms and relative thresholds, so that one step size suits any data."""
    weights = {"coef": np.zeros((n_outputs, n_features)), "intercept": np.zeros(n_outputs)}
    for index, layer in enumerate(network.layers):
        atoms = layer.dictionary.atoms
        weights[f"atoms{index}"] = unit_norm(atoms).reshape(len(atoms), -1)
        weights[f"thresholds{index}"] = layer.penalty.beta / layer.spreads
    return {name: value.astype(dtype) for name, value in weights.items()}


def step_sizes(weights: Weights, rate: float) -> Rates:
    """Steps that move each atom, or each row of U, by a like amount whatever its length."""
    rates: Rates = {}
    for name, value in weights.items():
        kind = name.rstrip("0123456789")
        length = np.count_nonzero(value) / len(value) if kind == "atoms" else value[0].size
        rates[name] = rate * _RATES[kind] / math.sqrt(max(length, 1))
    return rates


def _norms(atoms: np.ndarray) -> np.ndarray:
    return np.linalg.norm(atoms.reshape(len(atoms), -1), axis=1, keepdims=True)


def to_coder(weights: Weights, start: LayeredCoder) -> LayeredCoder:
    """The model that the weights stand for. Atoms keep the norms that they started with."""
    layers = []
    for index, layer in enumerate(start.network.layers):
        raw, beta = weights[f"atoms{index}"], np.abs(weights[f"thresholds{index}"]) * layer.spreads
        before = layer.dictionary.atoms
        atoms = (unit_norm(raw) * _norms(before)).reshape(before.shape)
        dictionary = layer.dictionary._replace(atoms=atoms)
        layers.append(
            layer._replace(dictionary=dictionary, penalty=replace(layer.penalty, beta=beta))
        )
    steps = [safe_step(layer.dictionary) for layer in layers] if start.steps else []
    return start._replace(network=Network(layers), steps=steps)


def _through_pooling(
    pooled: list[Pooled], features: Maps, d_features: np.ndarray, codes: Maps
) -> Iterator[np.ndarray]:
    stop = 0
    for part, own, maps in zip(pooled, features, codes, strict=True):
        yield part.pull_back(d_features[:, stop : (stop := stop + own.shape[1])], own, maps)


class Objective:
    """The loss at one setting of the weights. Parts of a minibatch share it."""

    def __init__(self, start: LayeredCoder, head: Head, loss: Loss, weights: Weights) -> None:
        self.coder, self.head, self.loss, self.weights = (
            to_coder(weights, start),
            head,
            loss,
            weights,
        )
        iterated = self.coder.network.layers if start.steps else []
        self.step_slopes = [-2 * layer.dictionary.log_norm_gradient() for layer in iterated]

    def differentiate(self, part: Part) -> tuple[float, Weights]:
        """The weighted loss, with its gradients in U and in the network's own arrays.

        Counts have no slope, so under them the network stays as it is.
        """
        coder, coef, tape = self.coder, self.weights["coef"], Tape([], [])
        codes, _ = coder.pursue(part.details, run_serially, tape=tape)
        pooled = pool_codes(coder.network, coder.poolings, part.details.shape[2:], codes)
        features = [own.features() for own in pooled] or [codes[-1].reshape(len(codes[-1]), -1)]
        factors = part.kept / self.head.scales
        standard = np.hstack([*features, part.summaries], dtype=coef.dtype)
        standard -= self.head.means
        standard *= factors
        losses, d_scores = self.loss(standard @ coef.T + self.weights["intercept"], part.targets)
        d_scores *= part.weights[:, None]
        gradients = {"coef": d_scores.T @ standard, "intercept": d_scores.sum(axis=0)}
        loss = float(losses @ part.weights)
        if not all(pooling.is_differentiable for pooling in coder.poolings):
            return loss, gradients
        d_features = d_scores @ coef * factors
        if pooled:
            d_codes = list(_through_pooling(pooled, features, d_features, codes))
        else:
            d_codes = [*map(np.zeros_like, codes[:-1]), d_features.reshape(codes[-1].shape)]
        layers = pull_back_pursuit(coder.network, coder.steps, self.step_slopes, tape, d_codes)
        for index, layer in enumerate(layers):
            gradients[f"atoms{index}"], gradients[f"thresholds{index}"] = layer.atoms, layer.beta
        return loss, gradients

    def in_weights(self, gradients: Weights) -> Weights:
        """From the gradients that `differentiate` gives, summed over parts, to the weights' own."""
        own = dict(gradients)
        for index, layer in enumerate(self.coder.network.layers):
            atoms, thresholds = f"atoms{index}", f"thresholds{index}"
            if atoms not in own:
                break
            d_unit = own[atoms].reshape(len(own[atoms]), -1) * _norms(layer.dictionary.atoms)
            own[atoms] = through_unit_norm(self.weights[atoms], d_unit)
            signs = np.copysign(1, self.weights[thresholds])
            own[thresholds] = (own[thresholds] * layer.spreads * signs).astype(signs.dtype)
        return own
