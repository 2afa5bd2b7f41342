"""What stands before a layer: how its input comes from the maps so far."""

from dataclasses import dataclass

import numpy as np

from ..._ops.geometry import Shape
from ..._ops.pooling import add_halve_gradient, halve, unhalve


class Link:
    """Passes the last maps on as they are. A subclass may read any of the earlier ones."""

    stride = 1

    def forward(self, codes: list[np.ndarray]) -> np.ndarray:
        return codes[-1]

    def pull_back(
        self,
        d_inputs: np.ndarray,
        inputs: np.ndarray,
        codes: list[np.ndarray],
        d_codes: list[np.ndarray],
    ) -> None:
        """Add the gradient to those in the maps that `forward` read."""
        d_codes[-1] += d_inputs

    def picture(self, inputs: np.ndarray, shape: Shape) -> np.ndarray:
        """Maps of this spatial shape that stand for the inputs."""
        return inputs


@dataclass(frozen=True)
class Halving(Link):
    """Splits signs, averages pairs along each axis, and takes a square root."""

    unit: float  # the usual size of a response
    stride = 2

    def forward(self, codes: list[np.ndarray]) -> np.ndarray:
        return halve(codes[-1], self.unit)

    def pull_back(
        self,
        d_inputs: np.ndarray,
        inputs: np.ndarray,
        codes: list[np.ndarray],
        d_codes: list[np.ndarray],
    ) -> None:
        add_halve_gradient(d_codes[-1], d_inputs, inputs, codes[-1], self.unit)

    def picture(self, inputs: np.ndarray, shape: Shape) -> np.ndarray:
        return unhalve(inputs, shape)


def link_after(spreads: np.ndarray, pooled: bool) -> Link:
    """The link that follows a layer whose responses have these spreads."""
    return Halving(float(spreads.mean())) if pooled else Link()
