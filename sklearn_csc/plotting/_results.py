"""`ObjectiveDisplay` and `BeforeAfterDisplay`: how learning went, and what came of it."""

from typing import Any, Self

import numpy as np

from . import _panels as panels


class ObjectiveDisplay:
    """The objective after each iteration of learning.

    Parameters
    ----------
    history : array-like of shape (n_iter,)
        On the training data.
    validation : array-like of shape (n_iter,) or None, default=None
        On held-out data.

    Attributes
    ----------
    figure_, ax_ : matplotlib Figure and Axes
        Where it was drawn.
    """

    def __init__(self, history: Any, validation: Any = None) -> None:
        self.history = history
        self.validation = validation

    @classmethod
    def from_estimator(cls, estimator: Any, *, ax: Any = None) -> Self:
        """Draw ``objective_history_``, and the held-out loss if the estimator stopped early on one.

        Parameters
        ----------
        estimator : estimator
            A coder, denoiser or classifier that has learned something.
        ax : matplotlib Axes or None, default=None
            Where to draw.

        Returns
        -------
        display : ObjectiveDisplay
        """
        panels.check_has(estimator, "objective_history_", cls)
        if not len(estimator.objective_history_):
            raise ValueError("The estimator has no objective to draw, since fit learned nothing.")
        validation = getattr(estimator, "validation_losses_", [])
        return cls(estimator.objective_history_, validation if len(validation) else None).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw in ``ax`` or a new figure."""
        (self.ax_,) = panels.get_axes(ax, 1, 1, (5.5, 3.5))
        for label, values in (("Training", self.history), ("Held out", self.validation)):
            if values is not None:
                style = ".-" if len(values) <= 60 else "-"
                self.ax_.plot(np.arange(1, len(values) + 1), values, style, label=label)
        if self.validation is not None:
            self.ax_.legend()
        self.ax_.set_ylabel("Objective")
        panels.count_on_x(self.ax_, "Iteration")
        self.figure_ = self.ax_.figure
        return self


class BeforeAfterDisplay:
    """A sample before and after, on one scale, and the difference on a scale of its own.

    A volume shows its middle slice, and missing values are left blank.

    Parameters
    ----------
    before, after : array-like
        One sample each.
    channel_axis : int or None, default=None
        The axis of the channels.

    Attributes
    ----------
    figure_, axes_ : matplotlib Figure and array of Axes
        Where it was drawn.
    """

    def __init__(self, before: Any, after: Any, *, channel_axis: int | None = None) -> None:
        self.before = before
        self.after = after
        self.channel_axis = channel_axis

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, *, sample: int = 0, difference: bool = True, ax: Any = None
    ) -> Self:
        """Denoise or reconstruct one sample and draw it.

        Parameters
        ----------
        estimator : estimator
            A fitted denoiser, or an estimator of this package with ``reconstruct``.
        X : array-like or list of arrays
            Samples, as the estimator takes them.
        sample : int, default=0
            Which one to draw.
        difference : bool, default=True
            Also draw what was removed.
        ax : sequence of matplotlib Axes or None, default=None
            Where to draw: three axes, or two without ``difference``.

        Returns
        -------
        display : BeforeAfterDisplay
        """
        panels.check_has(estimator, "channel_axis", cls)
        X = panels.pick_sample(X, sample)
        result = getattr(estimator, "reconstruct", estimator.transform)(X)
        pair = panels.first_sample(estimator, X), panels.first_sample(estimator, result)
        return cls(*pair, channel_axis=estimator.channel_axis).plot(ax, difference=difference)

    def plot(self, ax: Any = None, *, difference: bool = True) -> Self:
        """Draw in ``ax`` or a new figure, with or without the ``difference``."""
        before, after = (
            panels.read_sample(x, self.channel_axis) for x in (self.before, self.after)
        )
        if before.shape != after.shape:
            raise ValueError(
                f"before has shape {np.shape(self.before)}, but after has {np.shape(self.after)}."
            )
        # The tails of the noise would leave an image grey.
        limits = panels.value_limits([before, after] if before.ndim == 2 else [after])
        shown = [("Before", before, limits), ("After", after, limits)]
        if difference:
            removed = before - after
            shown.append(("Difference", removed, panels.value_limits([removed, -removed])))
        self.axes_ = panels.sample_axes(ax, len(shown), before)
        for axes, (title, values, scale) in zip(self.axes_, shown, strict=True):
            panels.draw_sample(axes, values, scale)
            axes.set_title(title)
        for axes in self.axes_[1:]:
            axes.sharex(self.axes_[0])
        self.figure_ = self.axes_[0].figure
        return self
