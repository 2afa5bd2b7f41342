"""The minibatch loop of the denoiser and the classifier: Adam with cosine decay."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

Weights = dict[str, np.ndarray]
Rates = dict[str, float | np.ndarray]
_MOMENTUM, _MEMORY = 0.9, 0.995  # Adam's β₁ and β₂; runs are short, so β₂ forgets in 200 updates
_WARM_UP = 0.02  # share of the updates
_CLIP = 3.0  # times the usual norm of the gradient
_REFRESH = 40  # updates between two factorisations, which cost about as much as one update


@dataclass
class Moments:
    """What Adam remembers of one array.

    For a matrix, that includes the principal axes of its gradients, along its rows and along its
    columns. Adam in these axes (SOAP, Vyas et al. 2024) needs several times fewer updates.
    """

    mean: np.ndarray
    square: np.ndarray
    count: int = 0
    scatters: list[np.ndarray] = field(default_factory=list)
    axes: list[np.ndarray] = field(default_factory=list)

    def move(self, gradient: np.ndarray, is_matrix: bool) -> np.ndarray | float:
        """Take in a gradient, and give a step of about 1 in each entry."""
        if self.count > 10:
            norm = math.sqrt(np.square(gradient).sum())
            usual = math.sqrt(self.square.sum() / (1 - _MEMORY**self.count))
            gradient = gradient * (_CLIP * usual / norm if norm > _CLIP * usual > 0 else 1)
        if is_matrix and not self.axes:
            # In its own axes a gradient is diagonal, so the first one only sets them.
            self.scatters = self._scatter(gradient)
            self.axes = [np.linalg.eigh(scatter)[1][..., ::-1].copy() for scatter in self.scatters]
            return 0.0
        self.count += 1
        turned = self._enter(gradient) if is_matrix else gradient
        self.mean += (1 - _MOMENTUM) * (turned - self.mean)
        self.square += (1 - _MEMORY) * (turned * turned - self.square)
        move = self.mean / (np.sqrt(self.square) + 1e-10)
        if is_matrix:
            move = self._leave(move)
            self._follow(gradient)
        return math.sqrt(1 - _MEMORY**self.count) / (1 - _MOMENTUM**self.count) * move

    @staticmethod
    def _scatter(gradient: np.ndarray) -> list[np.ndarray]:
        return [gradient @ gradient.mT, gradient.mT @ gradient]

    def _enter(self, matrix: np.ndarray) -> np.ndarray:
        return self.axes[0].mT @ matrix @ self.axes[1]

    def _leave(self, matrix: np.ndarray) -> np.ndarray:
        return self.axes[0] @ matrix @ self.axes[1].mT

    def _follow(self, gradient: np.ndarray) -> None:
        """Now and then, turn the axes by a power step, and the mean with them."""
        for scatter, new in zip(self.scatters, self._scatter(gradient), strict=True):
            scatter *= _MEMORY
            scatter += new
        if self.count % _REFRESH == 0 or self.count in (2, 4, 8, 16):
            outside = self._leave(self.mean)
            pairs = zip(self.scatters, self.axes, strict=True)
            self.axes = [np.linalg.qr(scatter @ axes)[0] for scatter, axes in pairs]
            self.mean[...] = self._enter(outside)


def cosine_schedule(n_updates: int) -> Iterator[float]:
    """A short rise, and a fall to zero."""
    for update in range(n_updates):
        progress = (update + 0.5) / n_updates
        yield min(progress / _WARM_UP, 1) * (1 + math.cos(math.pi * progress)) / 2


def adam_updates(
    weights: Weights,
    differentiate: Callable[[int], tuple[float, Weights]],
    rates: Rates,
    schedule: Iterable[float],
    matrices: Collection[str] = (),
    moments: dict[str, Moments] | None = None,
) -> Iterator[float]:
    """Update ``weights`` in place, once for each factor on the rates, and yield each loss.

    ``differentiate(update)`` returns the loss and the gradients of those weights that are to move
    in this update, so a caller alternates by returning different ones. The weights named in
    ``matrices`` move in the principal axes of their last two dimensions. A caller that keeps
    ``moments`` can go on later.
    """
    moments = {} if moments is None else moments
    for update, factor in enumerate(schedule):
        loss, gradients = differentiate(update)
        for name, gradient in gradients.items():
            if name not in moments:
                moments[name] = Moments(np.zeros_like(weights[name]), np.zeros_like(weights[name]))
            weights[name] -= rates[name] * factor * moments[name].move(gradient, name in matrices)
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
