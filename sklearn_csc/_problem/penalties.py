"""What a code costs. Each penalty is known by its proximal map."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from .._kernels.thresholds import through_threshold
from .._ops.convolution import shrink


@dataclass(frozen=True)
class Penalty:
    """A subclass names a ``threshold`` that the kernels know, or has a `prox` of its own."""

    beta: Any  # a number, or one for each atom
    threshold: ClassVar[str | None] = None
    positive: ClassVar[bool] = False

    def prox(self, maps: np.ndarray, length: float = 1.0) -> np.ndarray:
        """Overwrite the maps with the minimiser of ``½‖z − maps‖² + length·penalty(z)``."""
        return shrink(maps, self.threshold, length * self.beta)

    def pull_back(self, d_maps: np.ndarray, maps: np.ndarray) -> np.ndarray:
        """Take a gradient in the output of `prox` to its input, in place; return that in β."""
        flat = (*maps.shape[:2], -1)
        return through_threshold(d_maps.reshape(flat), maps.reshape(flat))


class L1(Penalty):
    """``β‖z‖₁``. Coordinate descent solves for this one and its subclass."""

    threshold = "soft"

    def value(self, codes: np.ndarray) -> float:
        return float(self.beta * np.abs(codes).sum(dtype=float))


class PositiveL1(L1):
    """``β‖z‖₁`` with ``z ≥ 0``."""

    threshold, positive = "nonnegative", True


class L0(Penalty):
    """``(β²/2)·‖z‖₀``."""

    threshold = "hard"

    def prox(self, maps: np.ndarray, length: float = 1.0) -> np.ndarray:
        return super().prox(maps, math.sqrt(length))

    def pull_back(self, d_maps: np.ndarray, maps: np.ndarray) -> np.ndarray:
        return np.zeros_like(super().pull_back(d_maps, maps))


# The values of the ``threshold`` parameter.
PENALTIES: dict[str, type[Penalty]] = {"soft": L1, "hard": L0, "nonnegative": PositiveL1}


def lasso_penalty(beta: float, positive: bool) -> L1:
    return PositiveL1(beta) if positive else L1(beta)
