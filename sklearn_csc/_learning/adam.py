"""The minibatch loop of the denoiser and the classifier: Adam with cosine decay."""

import math
from collections.abc import Callable, Collection, Iterator
from functools import reduce

import numpy as np

Weights = dict[str, np.ndarray]
Rates = dict[str, float | np.ndarray]
_MOMENTUM, _MEMORY = 0.9, 0.995  # Adam's β₁ and β₂; runs are short, so β₂ forgets in 200 updates
_WARM_UP = 0.02  # share of the updates
_CLIP = 3.0  # times the usual norm of the gradient
_REFRESH = 40  # updates between two factorisations, which cost about as much as one update


class _Frame:
    """The principal axes of a matrix's gradients, along its rows and along its columns.

    Adam in these axes (SOAP, Vyas et al. 2024) needs several times fewer updates.
    """

    def __init__(self, gradient: np.ndarray) -> None:
        self.scatters = self._scatter(gradient)
        self.axes = [np.linalg.eigh(scatter)[1][..., ::-1].copy() for scatter in self.scatters]

    @staticmethod
    def _scatter(gradient: np.ndarray) -> list[np.ndarray]:
        return [gradient @ gradient.mT, gradient.mT @ gradient]

    def enter(self, matrix: np.ndarray) -> np.ndarray:
        return self.axes[0].mT @ matrix @ self.axes[1]

    def leave(self, matrix: np.ndarray) -> np.ndarray:
        return self.axes[0] @ matrix @ self.axes[1].mT

    def follow(self, gradient: np.ndarray, mean: np.ndarray, count: int) -> None:
        """Take in a gradient. Now and then, turn the axes by a power step, and ``mean`` too."""
        for scatter, new in zip(self.scatters, self._scatter(gradient), strict=True):
            scatter *= _MEMORY
            scatter += new
        if count % _REFRESH == 0 or count in (2, 4, 8, 16):
            outside = self.leave(mean)
            pairs = zip(self.scatters, self.axes, strict=True)
            self.axes = [np.linalg.qr(scatter @ axes)[0] for scatter, axes in pairs]
            mean[...] = self.enter(outside)


def adam_updates(
    weights: Weights,
    differentiate: Callable[[int], tuple[float, Weights]],
    rates: Rates,
    n_updates: int,
    matrices: Collection[str] = (),
) -> Iterator[float]:
    """Update ``weights`` in place, and yield each minibatch's loss.

    ``differentiate(update)`` returns the loss and the gradients of those weights that are to move
    in this update, so a caller alternates by returning different ones. The weights named in
    ``matrices`` move in the principal axes of their last two dimensions.
    """
    means = {name: np.zeros_like(value) for name, value in weights.items()}
    squares = {name: np.zeros_like(value) for name, value in weights.items()}
    counts = dict.fromkeys(weights, 0)
    frames: dict[str, _Frame] = {}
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
            if name in matrices and name not in frames:
                # In its own axes a gradient is diagonal, so the first one only sets them.
                frames[name] = _Frame(gradient)
                continue
            counts[name] += 1
            turned = frames[name].enter(gradient) if name in frames else gradient
            mean += (1 - _MOMENTUM) * (turned - mean)
            square += (1 - _MEMORY) * (turned * turned - square)
            unbias = math.sqrt(1 - _MEMORY ** counts[name]) / (1 - _MOMENTUM ** counts[name])
            move = mean / (np.sqrt(square) + 1e-10)
            if name in frames:
                move = frames[name].leave(move)
                frames[name].follow(gradient, mean, counts[name])
            weights[name] -= rates[name] * schedule * unbias * move
        yield loss


def add_up(results: list[tuple[float, Weights]]) -> tuple[float, Weights]:
    """Sum the losses and gradients of a minibatch's parts, in order."""
    losses, gradients = zip(*results, strict=True)
    totals = {name: reduce(np.add, (part[name] for part in gradients)) for name in gradients[0]}
    return sum(losses), totals


def through_unit_norm(raw: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Pull a gradient in ``raw / ‖raw‖``, with the norm along the last axis, back to ``raw``."""
    squared = np.square(raw).sum(axis=-1, keepdims=True)
    radial = (raw * gradient).sum(axis=-1, keepdims=True) / squared
    return (gradient - radial * raw) / np.sqrt(squared)
