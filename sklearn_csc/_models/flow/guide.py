"""The guide: a layered network that reads the noisy input and sets the flow's thresholds.

At each scale it takes the logarithm of local filter energies against the noise. One thresholding
layer passes them down to the next scale, one more brings the coarser maps back up, and a linear
head gives the logarithms of the controls.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._ops.convolution import analyse, filter_gradient, pair_energies
from ..._ops.geometry import per_channel, spatial_axes
from ..._ops.pyramid import pair_means, pair_shares, pair_sums, pyramid, repeat_pairs
from ..._ops.threads import Runner
from ..._problem.operators import Dictionary
from ..._problem.penalties import PositiveL1
from ..layered.network import Layer, Link, Maps, Network, Record
from .weights import Conditions, GuideLevel

_ENERGY_FLOOR = 0.05  # of the noise's variance: fainter responses all look alike
_ENERGY_CEILING = 1e5  # and so do any that are stronger than photos give
_FEATURE_SCALE = 0.5  # the logarithm of an amplitude, which is of the order of 1
LOG_LIMIT = 5.0  # of a control, so that no input can make a step huge


class Reading(NamedTuple):
    """What the guide measures at one scale."""

    signals: np.ndarray
    precision: np.ndarray | float
    energies: np.ndarray  # with their floor
    features: np.ndarray

    def pull_back(
        self, level: GuideLevel, d_features: np.ndarray, cues: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients in the probes and in the cues' weights."""
        shape, d_cues = self.signals.shape[2:], np.zeros_like(level.cue_weights)
        d_sums = d_features / self.energies * (self.energies < _ENERGY_CEILING)
        d_sums *= 2 * _FEATURE_SCALE * self.precision * pair_shares(shape, d_sums.dtype)
        d_responses = repeat_pairs(d_sums, shape)
        d_responses *= analyse(self.signals, level.probes, "reflect")
        if cues is not None:
            d_cues[:, :-1] = d_features.sum(spatial_axes(d_features)).T @ cues
        if isinstance(self.precision, np.ndarray):
            weighted = d_features * _precision_cue(self.precision)
            d_cues[:, -1] = weighted.sum((0, *spatial_axes(weighted)))
        support = np.ones(level.probes.shape, bool)
        return filter_gradient(self.signals, d_responses, support, "reflect"), d_cues


class Tape(NamedTuple):
    """Receives what backpropagation needs."""

    readings: list[Reading]
    records: list[Record]


@dataclass(frozen=True)
class _Down(Link):
    """A scale's own features, then the means of the finer scale's maps."""

    features: np.ndarray

    def forward(self, codes: Maps) -> np.ndarray:
        return np.concatenate([self.features, pair_means(codes[-1])], axis=1)

    def pull_back(self, d_inputs: np.ndarray, records: list[Record], d_codes: Maps) -> None:
        d_means, shape = d_inputs[:, self.features.shape[1] :], d_codes[-1].shape[2:]
        d_codes[-1] += repeat_pairs(d_means * pair_shares(shape, d_means.dtype), shape)


@dataclass(frozen=True)
class _Up(Link):
    """The coarser scale's maps, added to those that this scale had on the way down."""

    back: int  # layers

    def forward(self, codes: Maps) -> np.ndarray:
        inputs = repeat_pairs(codes[-1], codes[-self.back].shape[2:])
        return np.add(inputs, codes[-self.back], out=inputs)

    def pull_back(self, d_inputs: np.ndarray, records: list[Record], d_codes: Maps) -> None:
        d_codes[-1] += pair_sums(d_inputs)
        d_codes[-self.back] += d_inputs


def guide_network(guide: list[GuideLevel], features: list[np.ndarray]) -> Network:
    """The layers down through the scales and up again. Its input is the finest features."""
    layers: list[Layer] = []
    for level, own in zip(guide, features, strict=True):
        link = _Down(own) if layers else Link()
        layers.append(Layer(Dictionary(level.down), PositiveL1(level.down_thresholds), link))
    for climbed, level in enumerate(reversed(guide)):
        link = _Up(2 * climbed + 1) if climbed else Link()
        layers.append(Layer(Dictionary(level.up), PositiveL1(level.up_thresholds), link))
    return Network(layers)


def _precision_cue(precision: np.ndarray) -> np.ndarray:
    """Tells the guide how the local level was set, so that it can doubt it."""
    return np.log(np.minimum(precision, 1 / _ENERGY_FLOOR)) * _FEATURE_SCALE


def _read(
    level: GuideLevel, signals: np.ndarray, precision: np.ndarray | float, conditions: Conditions
) -> Reading:
    energies = pair_energies(signals, level.probes, "reflect")
    energies *= pair_shares(signals.shape[2:], signals.dtype) * precision * conditions.strength**2
    energies += _ENERGY_FLOOR
    np.minimum(energies, _ENERGY_CEILING, out=energies)
    inputs = np.log(energies)
    inputs *= _FEATURE_SCALE
    if conditions.cues is not None:
        inputs += per_channel(conditions.cues @ level.cue_weights[:, :-1].T, inputs)
    if isinstance(precision, np.ndarray) and level.cue_weights[:, -1].any():
        inputs += per_channel(level.cue_weights[None, :, -1], inputs) * _precision_cue(precision)
    return Reading(signals, precision, energies, inputs)


def read_input(
    guide: list[GuideLevel],
    noisy: np.ndarray,
    precisions: list[np.ndarray | float],
    conditions: Conditions,
    run: Runner,
    tape: Tape | None = None,
) -> list[np.ndarray]:
    """The last hidden maps at each scale, finest first."""
    read = partial(_read, conditions=conditions)
    readings: Iterable[Reading] = map(
        read, guide, pyramid(noisy, len(guide)), precisions, strict=True
    )
    if tape:
        readings = tape.readings[:] = list(readings)
    features = [reading.features for reading in readings]
    network = guide_network(guide, features)
    codes = network.forward(features[0], run=run, records=tape.records if tape else None)
    return codes[len(guide) :][::-1]


def write_controls(level: GuideLevel, hidden: np.ndarray, out: np.ndarray, run: Runner) -> None:
    """Fill ``(n, sets * 2J, *half)`` with the controls of one scale."""
    analyse(hidden, level.head, out=out, run=run)
    out += per_channel(level.head_offsets[None], out)
    np.exp(np.clip(out, -LOG_LIMIT, LOG_LIMIT, out=out), out=out)
