"""What the displays share: getting axes, picking a sample, and drawing one of any rank."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._inputs.parameters import NONE, POSITIVE, check_values
from .._inputs.reading import read_signals
from .._ops.arrays import channels_back

Range = tuple[float, float]


def pyplot() -> ModuleType:
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            'Plotting needs matplotlib. Install the "plot" extra of sklearn_csc: in its folder, '
            'run pip install ".[plot]".'
        ) from error
    return plt


def get_axes(ax: Any, n_rows: int, n_columns: int, size: tuple[float, float]) -> np.ndarray:
    """The caller's axes, or a new grid of axes of ``size`` inches each, as a flat array."""
    if ax is None:
        inches = size[0] * n_columns, size[1] * n_rows
        ax = pyplot().subplots(n_rows, n_columns, figsize=inches, layout="constrained")[1]
    if np.size(ax) != n_rows * n_columns:
        raise ValueError(f"ax must hold {n_rows * n_columns} axes; got {np.size(ax)}.")
    return np.ravel(ax)


def sample_axes(ax: Any, count: int, sample: np.ndarray) -> np.ndarray:
    """Axes for ``count`` panels: traces go one under another, and images side by side."""
    if sample.ndim == 2:
        return get_axes(ax, count, 1, (9, 1.2 + 2.4 / count))
    width, aspect = min(6, 14 / count, 3 + 3 / count), sample.shape[-2] / sample.shape[-1]
    return get_axes(ax, 1, count, (width, width * min(max(aspect, 0.5), 1.5) + 0.3))


def check_has(estimator: Any, name: str, display: type) -> None:
    """Refuse an estimator that is not fitted, or has not what the display shows."""
    check_is_fitted(estimator)
    if not hasattr(estimator, name):
        raise ValueError(
            f"{display.__name__} needs an estimator with {name}, which this "
            f"{type(estimator).__name__} has not."
        )


def check_index(index: Any, count: int, name: str) -> int:
    """The index, counted from the start."""
    if not isinstance(index, int | np.integer) or not -count <= index < count:
        raise ValueError(f"{name} must be an int below {count}; got {index!r}.")
    return int(index) % count


def pick_sample(X: Any, sample: int) -> Any:
    """``X`` with one sample left in it."""
    sample = check_index(sample, len(X), "sample")
    return X[sample : sample + 1]


def first_sample(estimator: Any, X: Any) -> np.ndarray:
    """The first sample of an estimator's input or output, unflattened."""
    signals = read_signals(X, estimator.channel_axis, estimator.signal_shape, "omit")
    return channels_back(signals.stacks[0], estimator.channel_axis)[0]


def read_sample(sample: Any, channel_axis: int | None) -> np.ndarray:
    """One sample as ``(C, *spatial)`` floats."""
    return read_signals([np.asarray(sample)], channel_axis, None, "omit").stacks[0][0].astype(float)


def value_limits(samples: Sequence[np.ndarray]) -> Range:
    """The range that the samples share. Images leave out their extremes, to keep their contrast."""
    values = np.concatenate([sample[np.isfinite(sample)] for sample in samples])
    tail = 0.1 * (samples[0].ndim > 2)
    low, high = np.percentile(values, [tail, 100 - tail]) if len(values) else (0, 0)
    return (low, high) if low < high else (low - 1, high + 1)


def stack_traces(sample: np.ndarray, limits: Range | None = None) -> np.ndarray:
    """Each channel below the one before. With no limits, each has a scale of its own."""
    if limits is None and len(sample) > 1:
        lows, highs = np.array([value_limits([channel[None]]) for channel in sample]).T[..., None]
        sample, limits = (sample - lows) / (highs - lows), (0, 1)
    return sample - (np.ptp(limits or 0) * np.arange(len(sample)))[:, None]


def draw_traces(ax: Any, traces: np.ndarray, limits: Range, rate: float | None = None) -> None:
    """Stacked traces, of which the first lies within the limits."""
    span = limits[1] - limits[0]
    offsets = -span * np.arange(len(traces))
    ax.plot(np.arange(traces.shape[1]) / (rate or 1), traces.T, color="0.25", linewidth=0.8)
    ax.set_ylim(limits[0] + offsets[-1] - span / 12, limits[1] + span / 12)
    ax.margins(x=0)
    if len(traces) > 1:
        step = -(-len(traces) // 12)
        ax.set_yticks((offsets + np.mean(limits))[::step], range(0, len(traces), step))
        ax.set_ylabel("Channel")


def time_label(sampling_rate: float | None) -> str:
    check_values({"sampling_rate": sampling_rate}, {"sampling_rate": NONE | POSITIVE})
    return "Position" if sampling_rate is None else "Time (s)"


def draw_image(ax: Any, image: np.ndarray, limits: Range, **style: Any) -> None:
    """Three channels in colour, and any other number by their mean."""
    if len(image) == 3:
        pixels = np.moveaxis((image - limits[0]) / (limits[1] - limits[0]), 0, -1).clip(0, 1)
        # Missing values are see-through, as they are in grey images.
        pixels = np.dstack([np.nan_to_num(pixels), np.isfinite(pixels).all(axis=-1)])
    else:
        pixels = image.mean(axis=0)
    ax.set(xticks=[], yticks=[])
    ax.imshow(pixels, cmap="gray", vmin=limits[0], vmax=limits[1], **style)


def draw_sample(ax: Any, sample: np.ndarray, limits: Range) -> None:
    """Traces, an image, or the middle slice of a volume."""
    if sample.ndim == 2:
        draw_traces(ax, stack_traces(sample, limits), limits)
    else:
        draw_image(ax, sample if sample.ndim == 3 else sample[:, sample.shape[1] // 2], limits)


def count_on_x(ax: Any, label: str) -> None:
    ax.set_xlabel(label)
    ax.xaxis.get_major_locator().set_params(integer=True)
