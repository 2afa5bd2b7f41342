"""The guide: a layered network that reads the noisy input and sets the flow's thresholds.

At each scale it takes the logarithm of local filter energies against the noise. One thresholding
layer passes them down to the next scale, one more brings the coarser maps back up, and a linear
head gives the logarithms of the controls.
"""

from typing import NamedTuple

import numpy as np

from ..._ops.convolution import analyse, pair_energies
from ..._ops.geometry import per_channel
from ..._ops.pyramid import pair_means, pair_shares, pyramid, repeat_pairs
from ..._ops.threads import Runner
from .weights import Conditions, GuideLevel

ENERGY_FLOOR = 0.05  # of the noise's variance: fainter responses all look alike
ENERGY_CEILING = 1e5  # and so do any that are stronger than photos give
FEATURE_SCALE = 0.5
LOG_LIMIT = 5.0  # of a control, so that no input can make a step huge


class Trace(NamedTuple):
    """What backpropagation needs from the way down through one level."""

    signals: np.ndarray
    precision: np.ndarray | float
    energies: np.ndarray  # with their floor
    inputs: np.ndarray
    hidden: np.ndarray


class Ascent(NamedTuple):
    """The same from the way up."""

    inputs: np.ndarray
    hidden: np.ndarray


def _layer(inputs: np.ndarray, atoms: np.ndarray, cuts: np.ndarray, run: Runner) -> np.ndarray:
    return analyse(inputs, atoms, threshold="nonnegative", beta=cuts, run=run)


def precision_cue(precision: np.ndarray) -> np.ndarray:
    """Tells the guide how the local level was set, so that it can doubt it."""
    return np.log(np.minimum(precision, 1 / ENERGY_FLOOR)) * FEATURE_SCALE


def _go_down(
    level: GuideLevel,
    signals: np.ndarray,
    precision: np.ndarray | float,
    conditions: Conditions,
    finer: np.ndarray | None,
    run: Runner,
) -> Trace:
    energies = pair_energies(signals, level.probes, "reflect")
    energies *= pair_shares(signals.shape[2:], signals.dtype) * precision * conditions.strength**2
    energies += ENERGY_FLOOR
    np.minimum(energies, ENERGY_CEILING, out=energies)
    inputs = np.log(energies)
    inputs *= FEATURE_SCALE
    if conditions.cues is not None:
        inputs += per_channel(conditions.cues @ level.cue_weights[:, :-1].T, inputs)
    if isinstance(precision, np.ndarray) and level.cue_weights[:, -1].any():
        inputs += per_channel(level.cue_weights[None, :, -1], inputs) * precision_cue(precision)
    if finer is not None:
        inputs = np.concatenate([inputs, pair_means(finer)], axis=1)
    hidden = _layer(inputs, level.down, level.down_thresholds, run)
    return Trace(signals, precision, energies, inputs, hidden)


def read_input(
    guide: list[GuideLevel],
    noisy: np.ndarray,
    precisions: list[np.ndarray | float],
    conditions: Conditions,
    run: Runner,
    record: tuple[list[Trace], list[Ascent]] | None = None,
) -> list[np.ndarray]:
    """The last hidden maps at each scale. ``record`` receives the others, finest first."""
    descended: list[np.ndarray] = []
    for level, signals, precision in zip(
        guide, pyramid(noisy, len(guide)), precisions, strict=True
    ):
        finer = descended[-1] if descended else None
        trace = _go_down(level, signals, precision, conditions, finer, run)
        descended.append(trace.hidden)
        if record:
            record[0].append(trace)
        del trace  # frees its maps before the next are made
    ascended: list[np.ndarray] = []
    for level in reversed(guide):
        inputs = descended.pop()
        if ascended:
            inputs = inputs + repeat_pairs(ascended[0], inputs.shape[2:])
        ascended.insert(0, _layer(inputs, level.up, level.up_thresholds, run))
        if record:
            record[1].insert(0, Ascent(inputs, ascended[0]))
    return ascended


def write_controls(level: GuideLevel, hidden: np.ndarray, out: np.ndarray, run: Runner) -> None:
    """Fill ``(n, sets * 2J, *half)`` with the controls of one scale."""
    analyse(hidden, level.head, out=out, run=run)
    out += per_channel(level.head_offsets[None], out)
    np.exp(np.clip(out, -LOG_LIMIT, LOG_LIMIT, out=out), out=out)
