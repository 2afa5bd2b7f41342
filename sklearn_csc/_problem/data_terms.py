"""What it costs to miss the data."""

from typing import NamedTuple, Protocol

import numpy as np


class DataTerm(Protocol):
    """A convex function of the estimate, whose curvature is at most 1."""

    def slope(self, estimate: np.ndarray) -> np.ndarray:
        """The gradient, as a new array."""


class SquaredError(NamedTuple):
    """``½‖estimate − target‖²``."""

    target: np.ndarray

    def slope(self, estimate: np.ndarray) -> np.ndarray:
        return estimate - self.target
