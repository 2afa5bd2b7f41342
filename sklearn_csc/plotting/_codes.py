"""`CodesDisplay` and `EventsDisplay`: where the atoms are in a signal."""

from typing import Any, Self

import numpy as np

from .._estimators.layered_base import LayeredEstimator
from .._inputs.parameters import COUNT, check_values
from .._models.events.recordings import rough_detail
from .._ops.blocks import bridge_gaps
from ._panels import (
    check_has,
    check_index,
    draw_sample,
    draw_traces,
    first_sample,
    pick_sample,
    read_sample,
    sample_axes,
    stack_traces,
    time_label,
    value_limits,
)

_N_COLOURS = 10  # in matplotlib's cycle
_SURROUNDINGS = 64  # positions that an event's peak is compared with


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


def _mark_traces(traces: np.ndarray, times: np.ndarray, atoms: np.ndarray) -> np.ndarray:
    """The height of each event, on the channel where those of its atom stand out most."""
    traces = bridge_gaps(traces, np.isnan(traces))  # an event may lie in a gap
    rough = rough_detail(traces[None], _SURROUNDINGS)[0]
    levels = np.median(np.abs(rough), axis=1, keepdims=True)
    heights = np.abs(rough[:, times]) / np.maximum(levels, 1e-6)
    totals = heights @ (atoms[:, None] == np.arange(atoms.max(initial=0) + 1))
    return traces[totals.argmax(axis=0)[atoms], times]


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
    channel_axis : int or None, default=None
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
            pooling = 2**layer if estimator.link_ else 1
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
    events : Bunch or DataFrame
        Its ``atom``, ``position`` and ``amplitude``, as ``find_events`` gives them.
    channel_axis : int or None, default=None
        The axis of the signal's channels. A recording's channels each get their own scale, and
        each event is marked on the one where it stands out most.
    sampling_rate : float or None, default=None
        Gives a recording an axis in seconds.

    Attributes
    ----------
    figure_, ax_ : matplotlib Figure and Axes
        Where it was drawn.
    marks_ : matplotlib PathCollection
        The dots.
    """

    def __init__(
        self,
        signal: Any,
        events: Any,
        *,
        channel_axis: int | None = None,
        sampling_rate: float | None = None,
    ) -> None:
        self.signal = signal
        self.events = events
        self.sampling_rate = sampling_rate
        self.channel_axis = channel_axis

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        sample: int = 0,
        min_amplitude: float | None = None,
        sampling_rate: float | None = None,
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
        sampling_rate : float or None, default=None
            Gives a recording an axis in seconds.
        ax : matplotlib Axes or None, default=None
            Where to draw.

        Returns
        -------
        display : EventsDisplay
        """
        check_has(estimator, "find_events", cls)
        X = pick_sample(X, sample)
        events = estimator.find_events(X, min_amplitude)
        signal, axis = first_sample(estimator, X), estimator.channel_axis
        return cls(signal, events, channel_axis=axis, sampling_rate=sampling_rate).plot(ax)

    def plot(self, ax: Any = None) -> Self:
        """Draw in ``ax`` or a new figure."""
        signal = read_sample(self.signal, self.channel_axis)
        atoms, amplitudes = np.asarray(self.events["atom"]), np.asarray(self.events["amplitude"])
        columns = [self.events[name] for name in self.events if name.startswith("position")]
        position = np.column_stack(columns)
        (self.ax_,) = sample_axes(ax, 1, signal)
        if signal.ndim == 2:
            self.ax_.set_xlabel(time_label(self.sampling_rate))
            traces, times = stack_traces(signal), position[:, 0].astype(int)
            draw_traces(self.ax_, traces, value_limits([traces[:1]]), self.sampling_rate)
            heights = _mark_traces(traces, times, atoms)
            xy = np.column_stack([times / (self.sampling_rate or 1), heights])
        else:
            _draw_backdrop(self.ax_, signal)
            xy = position[:, :-3:-1]
        self.marks_ = _draw_marks(self.ax_, xy, atoms, amplitudes, 70)
        if len(atoms) and atoms.max() < _N_COLOURS:
            for atom in np.unique(atoms):
                self.ax_.plot([], [], "o", color=f"C{atom}", label=f"Atom {atom}")
            self.ax_.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
        self.figure_ = self.ax_.figure
        return self
