"""`CodesDisplay` and `EventsDisplay`: where the atoms are in a signal."""

from typing import Any, Self

import numpy as np

from .._estimators.layered_base import LayeredEstimator
from .._inputs.parameters import COUNT, check_values
from ._panels import (
    check_has,
    check_index,
    draw_sample,
    first_sample,
    pick_sample,
    read_sample,
    sample_axes,
    value_limits,
)

_N_COLOURS = 10  # in matplotlib's cycle


def _draw_backdrop(ax: Any, sample: np.ndarray) -> None:
    """Marks at any depth of a volume lie on its projection."""
    if sample.ndim == 4:
        deviations = np.nan_to_num(np.abs(sample - np.nanmedian(sample)))
        sample = np.take_along_axis(sample, deviations.argmax(axis=1)[:, None], axis=1)[:, 0]
    draw_sample(ax, sample, value_limits([sample]))


def _draw_marks(
    ax: Any, xy: np.ndarray, atoms: np.ndarray, amplitudes: np.ndarray, area: float
) -> Any:
    """Dots in their atoms' colours, whose areas grow with the amplitudes."""
    magnitudes = np.abs(amplitudes)
    sizes = area * (0.1 + 0.9 * magnitudes / (magnitudes.max(initial=0) or 1))
    colours = [f"C{atom % _N_COLOURS}" for atom in atoms]
    return ax.scatter(*xy.T, s=sizes, c=colours or None, linewidths=0, alpha=0.85, zorder=3)


class CodesDisplay:
    """The non-zeros of one sample's code maps, coloured by atom and sized by magnitude.

    They lie in a row for each atom under a 1-D signal, and over an image or a volume's projection.

    Parameters
    ----------
    signal : array-like
        One sample.
    codes : array-like of shape (n_atoms, *spatial)
        Its code maps.
    stride : int, default=1
        The signal's entries between neighbouring codes.
    channel_axis : {None, 0, -1}, default=None
        The axis of the signal's channels.

    Attributes
    ----------
    figure_, axes_ : matplotlib Figure and array of Axes
        Where it was drawn.
    marks_ : matplotlib PathCollection
        The dots.
    """

    def __init__(
        self, signal: Any, codes: Any, *, stride: int = 1, channel_axis: int | None = None
    ) -> None:
        self.signal = signal
        self.codes = codes
        self.stride = stride
        self.channel_axis = channel_axis

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        sample: int = 0,
        layer: int = -1,
        max_marks: int = 5000,
        ax: Any = None,
    ) -> Self:
        """Encode one sample and draw its codes.

        Parameters
        ----------
        estimator : estimator
            A fitted coder or layered model.
        X : array-like or list of arrays
            Samples, as the estimator takes them.
        sample : int, default=0
            Which one to draw.
        layer : int, default=-1
            The layer of a layered model.
        max_marks : int, default=5000
            Draw the strongest non-zeros only.
        ax : matplotlib Axes, a pair of them for a 1-D signal, or None, default=None
            Where to draw.

        Returns
        -------
        display : CodesDisplay
        """
        check_has(estimator, "encode", cls)
        X, is_layered = pick_sample(X, sample), isinstance(estimator, LayeredEstimator)
        layers = estimator.encode(X) if is_layered else [estimator.encode(X)]
        layer, stride = check_index(layer, len(layers), "layer"), 1
        if is_layered:
            pooling = 2**layer if estimator.link_ == "pool" else 1
            stride = pooling * int(np.prod(estimator.strides_[: layer + 1]))
        signal, channel_axis = first_sample(estimator, X), estimator.channel_axis
        display = cls(signal, layers[layer][0], stride=stride, channel_axis=channel_axis)
        return display.plot(ax, max_marks=max_marks)

    def plot(self, ax: Any = None, *, max_marks: int = 5000) -> Self:
        """Draw the ``max_marks`` strongest non-zeros in ``ax`` or a new figure."""
        check_values({"max_marks": max_marks}, {"max_marks": COUNT})
        signal, codes = read_sample(self.signal, self.channel_axis), np.asarray(self.codes)
        if codes.ndim != signal.ndim:
            raise ValueError(f"codes must be one sample's (n_atoms, *spatial); got {codes.shape}.")
        found = np.flatnonzero(codes)
        found = found[np.argsort(np.abs(codes.flat[found]), kind="stable")[-max_marks:]]
        atoms, *position = np.unravel_index(found, codes.shape)
        is_line = signal.ndim == 2
        self.axes_ = sample_axes(ax, 1 + is_line, signal)
        top, below = self.axes_[0], self.axes_[-1]
        _draw_backdrop(top, signal)
        x, y = position[-1] * self.stride, atoms if is_line else position[-2] * self.stride
        self.marks_ = _draw_marks(below, np.column_stack([x, y]), atoms, codes.flat[found], 50)
        if is_line:
            below.sharex(top)
            below.set(xlabel="Position", ylabel="Atom", ylim=(len(codes) - 0.5, -0.5))
            below.yaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
            below.margins(x=0)
        self.figure_ = top.figure
        return self


class EventsDisplay:
    """Events marked on a signal, coloured by atom and sized by amplitude.

    Parameters
    ----------
    signal : array-like
        One sample.
    events : Bunch
        Its ``atom``, ``position`` and ``amplitude``, as ``find_events`` gives them.
    channel_axis : {None, 0, -1}, default=None
        The axis of the signal's channels. On a recording, marks lie on the first.

    Attributes
    ----------
    figure_, ax_ : matplotlib Figure and Axes
        Where it was drawn.
    marks_ : matplotlib PathCollection
        The dots.
    """

    def __init__(self, signal: Any, events: Any, *, channel_axis: int | None = None) -> None:
        self.signal = signal
        self.events = events
        self.channel_axis = channel_axis

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        sample: int = 0,
        min_amplitude: float | None = None,
        ax: Any = None,
    ) -> Self:
        """Find the events in one sample and draw them.

        Parameters
        ----------
        estimator : ConvSparseCoder
            Fitted.
        X : array-like or list of arrays
            Samples, as the estimator takes them.
        sample : int, default=0
            Which one to draw.
        min_amplitude : float or None, default=None
            As in ``find_events``.
        ax : matplotlib Axes or None, default=None
            Where to draw.

        Returns
        -------
        display : EventsDisplay
        """
        check_has(estimator, "find_events", cls)
        X = pick_sample(X, sample)
        events = estimator.find_events(X, min_amplitude)
        return cls(first_sample(estimator, X), events, channel_axis=estimator.channel_axis).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw in ``ax`` or a new figure."""
        signal = read_sample(self.signal, self.channel_axis)
        atoms, position, amplitudes = (
            np.asarray(self.events[name]) for name in ("atom", "position", "amplitude")
        )
        (self.ax_,) = sample_axes(ax, 1, signal)
        xy = position[:, :-3:-1]
        _draw_backdrop(self.ax_, signal)
        if signal.ndim == 2:
            known = np.flatnonzero(np.isfinite(signal[0]))  # an event may lie in a gap
            xy = np.column_stack([xy, np.interp(xy[:, 0], known, signal[0, known])])
            self.ax_.set_xlabel("Position")
        self.marks_ = _draw_marks(self.ax_, xy, atoms, amplitudes, 70)
        if len(atoms) and atoms.max() < _N_COLOURS:
            for atom in np.unique(atoms):
                self.ax_.plot([], [], "o", color=f"C{atom}", label=f"Atom {atom}")
            self.ax_.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        self.figure_ = self.ax_.figure
        return self
