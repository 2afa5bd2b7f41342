"""`AtomsDisplay`."""

import math
from typing import Any, Self

import numpy as np

from .._estimators.base import SignalEstimator
from .._estimators.denoiser import GradientFlowDenoiser
from .._estimators.layered_base import LayeredEstimator
from .._inputs.containers import as_numbers
from .._inputs.parameters import COUNT, NONE, check_values
from .._ops.arrays import channels_first
from ..theory import effective_dictionary
from ._panels import check_has, check_index, draw_image, get_axes, time_label

_MAX_TRACES = 8  # 1-D atoms with more channels are drawn as images
_TRACE_ASPECT = 3  # a waveform's width over its height


class AtomsDisplay:
    """Atoms in a grid, in reading order, each scaled by its own largest magnitude.

    1-D atoms are a line for each channel, and images with three channels are in colour. Other
    channels lie side by side, as do the slices of a volume.

    Parameters
    ----------
    atoms : array-like of shape (n_atoms, *atom)
        Each laid out like a sample.
    channel_axis : int or None, default=None
        The axis of the channels, within one atom.

    Attributes
    ----------
    figure_, ax_ : matplotlib Figure and Axes
        Where it was drawn.
    """

    def __init__(self, atoms: Any, channel_axis: int | None = None) -> None:
        self.atoms = atoms
        self.channel_axis = channel_axis

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        *,
        layer: int = 0,
        max_atoms: int | None = 64,
        n_columns: int | None = None,
        sampling_rate: float | None = None,
        ax: Any = None,
    ) -> Self:
        """Draw the atoms of a fitted estimator.

        Parameters
        ----------
        estimator : estimator
            Any of this package's.
        layer : int, default=0
            The layer of a layered model, or the step of a flow. A deeper layer is drawn through
            its effective dictionary ``D₁⋯D_i``, which is approximate if layers are linked by
            pooling.
        max_atoms : int or None, default=64
            Draw the first atoms only.
        n_columns : int or None, default=None
            The width of the grid.
        sampling_rate : float or None, default=None
            Gives waveforms an axis in seconds.
        ax : matplotlib Axes or None, default=None
            Where to draw.

        Returns
        -------
        display : AtomsDisplay
        """
        check_values({"max_atoms": max_atoms}, {"max_atoms": NONE | COUNT})
        atoms, channel_axis = _atoms_of(estimator, layer, max_atoms)
        return cls(atoms, channel_axis).plot(ax, n_columns=n_columns, sampling_rate=sampling_rate)

    def plot(
        self, ax: Any = None, *, n_columns: int | None = None, sampling_rate: float | None = None
    ) -> Self:
        """Draw in ``ax`` or a new figure, ``n_columns`` atoms to a row."""
        check_values({"n_columns": n_columns}, {"n_columns": NONE | COUNT})
        atoms = channels_first(as_numbers(self.atoms, "atoms").astype(float), self.channel_axis)
        if not 3 <= atoms.ndim <= 5:
            raise ValueError("atoms must be a stack of atoms with 1 to 3 spatial axes each.")
        peaks = np.abs(atoms).reshape(len(atoms), -1).max(axis=1)
        atoms = (atoms.T / np.where(peaks > 0, peaks, 1)).T
        is_traces = atoms.ndim == 3 and atoms.shape[1] <= _MAX_TRACES
        cells = atoms if is_traces else _as_images(atoms)
        aspect = _TRACE_ASPECT if is_traces else (cells.shape[3] + 1) / (cells.shape[2] + 1)
        n_columns = n_columns or min(len(cells), math.ceil(math.sqrt(len(cells) / aspect)))
        n_rows = -(-len(cells) // n_columns)
        height = min(max(7 * n_rows / (n_columns * aspect), 1.5), 7)
        (self.ax_,) = get_axes(ax, 1, 1, (7, height))
        if is_traces:
            _draw_waveforms(self.ax_, cells, n_columns, sampling_rate)
        else:
            draw_image(self.ax_, _mosaic(cells, n_columns), (-1, 1), interpolation="nearest")
            self.ax_.set_axis_off()
        self.figure_ = self.ax_.figure
        return self


def _atoms_of(estimator: Any, layer: int, limit: int | None) -> tuple[np.ndarray, int | None]:
    inner = getattr(estimator, "estimator_", None)
    if isinstance(inner, SignalEstimator):
        return _atoms_of(inner, layer, limit)
    channel_axis = getattr(estimator, "channel_axis", None)
    if inner is not None:  # a learner of flattened patches
        name = "dictionary" if hasattr(inner, "dictionary") else "components_"
        check_has(inner, name, AtomsDisplay)
        shape = list(estimator.patch_shape_)
        if channel_axis is not None:
            shape.insert(channel_axis % (len(shape) + 1), estimator.n_channels_)
        banks = [np.reshape(getattr(inner, name), (-1, *shape))]
    else:
        check_has(estimator, "components_", AtomsDisplay)
        is_stack = isinstance(estimator, LayeredEstimator | GradientFlowDenoiser)
        banks = estimator.components_ if is_stack else [estimator.components_]
    layer = check_index(layer, len(banks), "layer")
    if layer == 0 or not isinstance(estimator, LayeredEstimator):
        return banks[layer][:limit], channel_axis
    first, *deeper = *banks[:layer], banks[layer][:limit]
    strides = estimator.strides_[: layer + 1]
    if estimator.link_:  # a map is its positive part less its negative part
        deeper = [np.subtract(*np.split(bank, 2, axis=1)) / 2 for bank in deeper]
        strides = [2 * stride for stride in strides]
    return effective_dictionary([first, *deeper], channel_axis, strides), channel_axis


def _draw_waveforms(ax: Any, atoms: np.ndarray, n_columns: int, rate: float | None) -> None:
    for number, atom in enumerate(atoms):
        row, column = divmod(number, n_columns)
        x = column + np.linspace(0.1, 0.85, atom.shape[1])
        for channel, waveform in enumerate(atom):
            colour = f"C{channel if len(atom) > 1 else number % 10}"
            ax.plot(
                x, 0.45 * waveform - row, color=colour, linewidth=1.2, label=f"Channel {channel}"
            )
        ax.text(column + 0.07, -row, number, color="0.4", ha="right", va="center", size="small")
    ax.set(xlim=(0, n_columns), ylim=(-row - 0.5, 0.5), yticks=[], xlabel=time_label(rate))
    ends = np.add.outer(np.arange(n_columns), [0.1, 0.85])
    last = atoms.shape[2] - 1
    ax.set_xticks(ends.ravel(), ["0", f"{last / rate:.2g}" if rate else str(last)] * n_columns)
    ax.spines[["left", "top", "right"]].set_visible(False)
    if atoms.shape[1] > 1:
        lines = ax.lines[-len(atoms) * atoms.shape[1] :][: atoms.shape[1]]
        ax.legend(handles=lines, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _mosaic(images: np.ndarray, n_columns: int) -> np.ndarray:
    """``(n, C, H, W)`` images as one, with lines of NaN between them."""
    widths = [(0, -len(images) % n_columns), (0, 0), (0, 1), (0, 1)]
    padded = np.pad(images, widths, constant_values=np.nan)
    rows = padded.reshape(-1, n_columns, *padded.shape[1:])
    return np.block([list(row) for row in rows])[:, :-1, :-1]


def _as_images(atoms: np.ndarray) -> np.ndarray:
    """One grey or colour image for each atom."""
    if atoms.ndim == 3:
        return atoms[:, None]
    planes = np.moveaxis(atoms, 1, -3) if atoms.shape[1] == 3 else atoms[..., None, :, :]
    planes = planes.reshape(len(atoms), -1, *planes.shape[-3:])
    if planes.shape[1] == 1:
        return planes[:, 0]
    n_columns = atoms.shape[2] if atoms.ndim == 5 else min(planes.shape[1], _MAX_TRACES)
    images = np.array([_mosaic(atom, n_columns) for atom in planes])
    # A wider gap between atoms than within one.
    return np.pad(images, [(0, 0), (0, 0), (0, 1), (0, 2)], constant_values=np.nan)
