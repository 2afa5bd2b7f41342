"""What a flow has learned, and what it is told about the noise."""

from typing import Any, NamedTuple

import numpy as np


class Bank(NamedTuple):
    """The energies at one scale: a set for each step, or one that a tied flow's steps share."""

    filters: np.ndarray  # (sets, K, C, *atom)
    mixing: np.ndarray  # (sets, J, K), non-negative
    polynomials: np.ndarray  # (sets, J, N_COEFFICIENTS)


class GuideLevel(NamedTuple):
    """The guide's weights at one scale. Its W maps have half that scale's resolution."""

    probes: np.ndarray  # (K, C, *atom), of zero mean
    cue_weights: np.ndarray  # (K, cues + 1): the last weighs the log of the local precision
    down: np.ndarray  # (W, K or K + W, 3, …)
    down_thresholds: np.ndarray  # (W,)
    up: np.ndarray  # (W, W, 3, …)
    up_thresholds: np.ndarray  # (W,)
    head: np.ndarray  # (sets * 2J, W, 1, …)
    head_offsets: np.ndarray  # (sets * 2J,)


class Flow(NamedTuple):
    """The weights of a flow, from the finest scale on."""

    banks: list[Bank]
    guide: list[GuideLevel]  # empty if there is none
    data_weights: np.ndarray  # (n_steps,)
    autoencoder: bool
    tied: bool

    @property
    def n_channels(self) -> int:
        return self.banks[0].filters.shape[2]

    @property
    def atom_shape(self) -> tuple[int, ...]:
        return self.banks[0].filters.shape[3:]

    @property
    def linear(self) -> float:
        """The auto-encoder's linear gain: with it a tight frame cancels the term ``½‖u‖²``."""
        filters = self.banks[0].filters[0]
        return -self.autoencoder * self.n_channels / max(len(filters), filters[0].size)


def name_arrays(flow: Flow, dtype: Any) -> dict[str, Any]:
    """Copies of a flow's arrays in plain containers. The names are part of the stored format."""

    def named(record: Bank | GuideLevel) -> dict[str, np.ndarray]:
        return {name: np.array(array, dtype) for name, array in record._asdict().items()}

    return {
        "banks": list(map(named, flow.banks)),
        "guide": list(map(named, flow.guide)),
        "data_weights": np.array(flow.data_weights, dtype),
    }


def read_arrays(arrays: dict[str, Any], autoencoder: bool = False, tied: bool = False) -> Flow:
    """The inverse of `name_arrays`."""
    banks = [Bank(**bank) for bank in arrays["banks"]]
    guide = [GuideLevel(**level) for level in arrays["guide"]]
    return Flow(banks, guide, arrays["data_weights"], autoencoder, tied)


class Conditions(NamedTuple):
    """How the noise of a batch differs from even white noise of level 1."""

    variance: np.ndarray | None = None  # (n, 1, *half): one for each pair
    mixture: np.ndarray | None = None  # the spectrum, for a flow with no guide
    cues: np.ndarray | None = None  # (n, cues): the same for a guide
    strength: float = 1.0  # the signals were divided by this too, which the guide must not see
