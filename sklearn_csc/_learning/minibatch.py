"""The minibatch loop of the denoiser and the classifier: Adam with cosine decay."""

import math
from collections.abc import Callable, Iterator
from functools import reduce

import numpy as np

Weights = dict[str, np.ndarray]
Rates = dict[str, float | np.ndarray]
_MOMENTUM, _MEMORY = 0.9, 0.995
_WARM_UP = 0.02  # share of the updates
_CLIP = 3.0  # times the usual norm of the gradient


def descend(
    weights: Weights,
    differentiate: Callable[[int], tuple[float, Weights]],
    rates: Rates,
    n_updates: int,
) -> Iterator[float]:
    """Update ``weights`` in place, and yield each minibatch's loss.

    ``differentiate(update)`` returns the loss and the gradients of those weights that are to move
    in this update, so a caller alternates by returning different ones.
    """
    means = {name: np.zeros_like(value) for name, value in weights.items()}
    squares = {name: np.zeros_like(value) for name, value in weights.items()}
    counts = dict.fromkeys(weights, 0)
    for update in range(n_updates):
        loss, gradients = differentiate(update)
        progress = (update + 0.5) / n_updates
        schedule = min(progress / _WARM_UP, 1) * (1 + math.cos(math.pi * progress)) / 2
        for name, gradient in gradients.items():
            mean, square = means[name], squares[name]
            norm = math.sqrt(np.square(gradient).sum())
            if counts[name] > 10:
                usual = math.sqrt(square.sum() / (1 - _MEMORY ** counts[name]))
                gradient = gradient * (_CLIP * usual / norm if norm > _CLIP * usual > 0 else 1)
            counts[name] += 1
            mean += (1 - _MOMENTUM) * (gradient - mean)
            square += (1 - _MEMORY) * (gradient * gradient - square)
            unbias = math.sqrt(1 - _MEMORY ** counts[name]) / (1 - _MOMENTUM ** counts[name])
            weights[name] -= rates[name] * schedule * unbias * mean / (np.sqrt(square) + 1e-10)
        yield loss


def add_up(results: list[tuple[float, Weights]]) -> tuple[float, Weights]:
    """Sum the losses and gradients of a minibatch's parts, in order."""
    losses, gradients = zip(*results, strict=True)
    return sum(losses), {
        name: reduce(np.add, (part[name] for part in gradients)) for name in gradients[0]
    }


def through_unit_norm(raw: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Pull a gradient in ``raw / ‖raw‖``, with the norm along the last axis, back to ``raw``."""
    squared = np.square(raw).sum(axis=-1, keepdims=True)
    radial = (raw * gradient).sum(axis=-1, keepdims=True) / squared
    return (gradient - radial * raw) / np.sqrt(squared)
