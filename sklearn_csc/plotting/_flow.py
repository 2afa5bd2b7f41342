"""`ActivationDisplay` and `FlowDisplay`: what a gradient flow has learned, and what it does."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy.integrate import cumulative_trapezoid

from .._inputs.parameters import POSITIVE, check_values
from . import _panels as panels

_N_RESPONSES = 1001  # odd, so that one of them is zero


class ActivationDisplay:
    """Activations ``ψ′`` beside their potentials ``ψ``.

    Parameters
    ----------
    responses : array-like of shape (n_points,)
        A filter's response, in units of the noise.
    activations, potentials : array-like of shape (n_curves, n_points)
        Their values there.

    Attributes
    ----------
    figure_, axes_ : matplotlib Figure and array of Axes
        Where it was drawn.
    """

    def __init__(self, responses: Any, activations: Any, potentials: Any) -> None:
        self.responses = responses
        self.activations = activations
        self.potentials = potentials

    @classmethod
    def from_estimator(
        cls, estimator: Any, *, step: int = 0, max_response: float = 10.0, ax: Any = None
    ) -> Self:
        """Draw the activations of one step of a flow.

        Each acts on a pool of squared responses. It is drawn along the response that weighs most
        in its pool, with the others at zero. This is the finest scale, before a guide rescales
        it, and without the auto-encoder's fixed quadratic terms.

        Parameters
        ----------
        estimator : GradientFlowDenoiser
            Fitted.
        step : int, default=0
            The step of the flow.
        max_response : float, default=10.0
            The end of the horizontal axis, in units of the noise.
        ax : pair of matplotlib Axes or None, default=None
            Where to draw.

        Returns
        -------
        display : ActivationDisplay
        """
        panels.check_has(estimator, "polynomials_", cls)
        check_values({"max_response": max_response}, {"max_response": POSITIVE})
        step = panels.check_index(step, len(estimator.data_weights_), "step") % len(
            estimator.mixing_
        )
        responses = max_response * np.linspace(-1, 1, _N_RESPONSES) ** 3  # dense near the bend
        weights = estimator.mixing_[step].max(axis=1)[:, None]
        v = (1 + weights * responses**2) ** -0.5
        gains = v * polyval(2 * v - 1, estimator.polynomials_[step].T[..., None], tensor=False)
        activations = weights * responses * gains
        potentials = cumulative_trapezoid(activations, responses, initial=0)
        return cls(responses, activations, potentials - potentials[:, [_N_RESPONSES // 2]]).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw in a pair of axes or a new figure."""
        self.axes_ = panels.get_axes(ax, 1, 2, (4.5, 3.5))
        titled = {"Activation ψ′": self.activations, "Potential ψ": self.potentials}
        for axes, (title, curves) in zip(self.axes_, titled.items(), strict=True):
            axes.plot(self.responses, np.transpose(curves), linewidth=1.2)
            axes.set(title=title, xlabel="Response, in noise levels")
            axes.grid(alpha=0.3)
        self.figure_ = self.axes_[0].figure
        return self


class FlowDisplay:
    """The iterates of a flow on one sample, and their energy. A volume shows its middle slice.

    Parameters
    ----------
    iterates : sequence of array-like
        The sample before the first step and after each.
    energies : array-like of shape (n_iterates,)
        The energy of each.
    channel_axis : int or None, default=None
        The axis of the channels, within one iterate.

    Attributes
    ----------
    figure_, axes_ : matplotlib Figure and array of Axes
        Where it was drawn. The last axes hold the energy.
    """

    def __init__(
        self, iterates: Sequence[Any], energies: Any, *, channel_axis: int | None = None
    ) -> None:
        self.iterates = iterates
        self.energies = energies
        self.channel_axis = channel_axis

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, *, sample: int = 0, step: int = 0, ax: Any = None
    ) -> Self:
        """Run the flow on one sample and draw it.

        Parameters
        ----------
        estimator : GradientFlowDenoiser
            Fitted.
        X : array-like or list of arrays
            Samples, as the estimator takes them.
        sample : int, default=0
            Which one to draw.
        step : int, default=0
            The step whose energy measures all the iterates. Only a tied flow has one energy, and
            is sure to descend it.
        ax : sequence of ``n_steps + 2`` matplotlib Axes or None, default=None
            Where to draw.

        Returns
        -------
        display : FlowDisplay
        """
        panels.check_has(estimator, "trajectory", cls)
        trajectory = estimator.trajectory(panels.pick_sample(X, sample))
        iterates = [panels.first_sample(estimator, iterate) for iterate in trajectory]
        energies = estimator.energy(iterates, step, noisy=[iterates[0]] * len(iterates))
        return cls(iterates, energies, channel_axis=estimator.channel_axis).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw in one more axes than there are iterates, or in a new figure."""
        iterates = [panels.read_sample(iterate, self.channel_axis) for iterate in self.iterates]
        self.axes_ = panels.sample_axes(ax, len(iterates) + 1, iterates[0])
        limits = panels.value_limits(iterates)
        for step, iterate in enumerate(iterates):
            panels.draw_sample(self.axes_[step], iterate, limits)
            self.axes_[step].set_title(f"Step {step}" if step else "Input")
        self.axes_[-1].plot(self.energies, "o-")
        self.axes_[-1].set_title("Energy")
        panels.count_on_x(self.axes_[-1], "Step")
        self.figure_ = self.axes_[0].figure
        return self
