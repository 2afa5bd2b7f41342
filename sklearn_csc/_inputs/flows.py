"""From `GradientFlowDenoiser`'s parameters and data to its sizes, and how long it trains."""

import math
from typing import Any

import numpy as np

from .._learning.flow import pairs
from .._learning.flow.parameters import Architecture
from .._models.flow.weights import Flow
from .limits import JOINT_CHANNELS, check_weights
from .parameters import default_parameters, refuse_ignored
from .reading import choose_atom_shape
from .signals import Signals

_AUTO_ATOM, _AUTO_SCALES = (31, 7, 3), (1, 3, 2)  # by rank
_MAX_AUTO_FILTERS, _AUTO_GROUPS = 32, 8  # for each channel
_MAX_AUTO_GROUPS = 32  # in all, since each costs a root and a polynomial at every position
_MIN_ATOMS_ACROSS = 3  # the coarsest scale of an automatic choice
_STAND_IN_UPDATES = 300  # at least
_EPOCHS, _MIN_UPDATES, _MAX_UPDATES = 60, 10, 4500  # the most bounds the time of a default fit


def _choose_scales(model: Any, signals: Signals, atom_shape: tuple[int, ...]) -> int:
    if not isinstance(model.n_scales, str):
        if model.n_scales > max(signals.largest_shape).bit_length():
            raise ValueError(
                f"n_scales={model.n_scales} halves samples of shape {signals.largest_shape} to "
                "nothing. Lower it."
            )
        return model.n_scales
    kind = (model.n_components, model.atom_size, model.flow, model.activation, model.tied)
    if np.ndim(model.atom_size) or kind != ("auto", "auto", "skip", "learned", False):
        return 1
    room = min(np.divide(signals.largest_shape, atom_shape)) / _MIN_ATOMS_ACROSS
    return min(max(1 + math.floor(math.log2(room)), 1), _AUTO_SCALES[signals.rank - 1])


def choose_architecture(model: Any, signals: Signals) -> Architecture:
    """Resolve each ``"auto"``."""
    shape = choose_atom_shape(model.atom_size, signals, _AUTO_ATOM)
    if isinstance(model.atom_size, str):
        shape = tuple(max(3, size | 1) for size in shape)  # odd sizes mirror evenly
    elif max(shape) == 1:
        raise ValueError("atom_size must be at least 2: a filter compares neighbours.")
    autoencoder, n_taps = model.flow == "autoencoder", math.prod(shape)
    n_filters, n_groups = model.n_components, model.n_groups
    is_shared = isinstance(n_filters, str) and signals.n_channels > JOINT_CHANNELS
    n_channels = 1 if is_shared else signals.n_channels
    if isinstance(n_filters, str):
        # The auto-encoder rebuilds the signal from its responses, so it needs a whole basis.
        per_channel = n_taps if autoencoder else min(n_taps - 1, _MAX_AUTO_FILTERS)
        n_filters = n_channels * per_channel
    if model.activation != "learned":
        refuse_ignored(model, ["n_groups"], "with a fixed activation")
        n_groups = n_filters
    elif isinstance(n_groups, str):
        n_groups = min(n_filters, _AUTO_GROUPS * n_channels, _MAX_AUTO_GROUPS)
    elif n_groups > n_filters:
        raise ValueError(f"n_groups={n_groups} exceeds the {n_filters} filters. Lower it.")
    way_out = "Lower n_components, atom_size or n_steps."
    check_weights((model.n_steps, n_filters, max(n_channels * n_taps, n_groups)), way_out)
    return Architecture(
        n_steps=model.n_steps,
        n_scales=_choose_scales(model, signals, shape),
        n_filters=n_filters,
        n_groups=n_groups,
        atom_shape=(n_channels, *shape),
        guide_width=model.guide_width or 0,
        activation=model.activation,
        autoencoder=autoencoder,
        tied=bool(model.tied),
    )


def _architecture_of(model: Any, flow: Flow) -> dict[str, Any]:
    """The parameters that the weights betray. Where they betray nothing, the model's own."""
    filters, mixing, _ = flow.banks[0]
    n_sets, n_groups, n_filters = mixing.shape
    # Only an auto-encoder has filters that are mostly a constant.
    constant = np.abs(filters.reshape(*filters.shape[:3], -1).mean(axis=-1)).max()
    constant *= math.sqrt(math.prod(flow.atom_shape))
    has_pools = np.count_nonzero(mixing) > n_sets * n_groups  # a fixed activation has none
    return {
        "n_components": n_filters,
        "atom_size": flow.atom_shape,
        "n_groups": n_groups,
        "n_steps": len(flow.data_weights),
        "n_scales": len(flow.banks),
        "guide_width": len(flow.guide[0].up) if flow.guide else None,
        "tied": n_sets == 1 if len(flow.data_weights) > 1 else model.tied,
        "flow": "skip" if constant < 1e-4 else "autoencoder" if constant > 0.8 else model.flow,
        "activation": "learned" if has_pools else model.activation,
    }


def check_resumable(model: Any, flow: Flow) -> None:
    """Refuse parameters that contradict the weights from which training is to go on."""
    if flow.n_channels != model.n_channels_ and model.shipped_:
        raise ValueError("Training can go on from the shipped weights for 1 or 3 channels only.")
    defaults = default_parameters(model)
    for name, value in _architecture_of(model, flow).items():
        wanted = getattr(model, name)
        # The shipped weights, which took no updates here, bring their own sizes.
        free = ("auto", defaults[name]) if model.n_iter_ == 0 else ("auto",)
        if np.ndim(wanted):
            agrees = np.array_equal(wanted, value)
        else:
            agrees = wanted in free or all(wanted == entry for entry in np.ravel(value))
        if not agrees:
            raise ValueError(
                f"{name}={wanted!r}, but the weights to go on from have {name}={value!r}. Set it "
                "back, or call fit with warm_start=False."
            )


def count_updates(signals: Signals, flow: Flow, batch_size: int, from_stand_ins: bool) -> int:
    n_planes = min(signals.n_channels // flow.n_channels, JOINT_CHANNELS)
    wanted = _EPOCHS * n_planes * signals.n_positions // (batch_size * pairs.PAIR_POSITIONS)
    if from_stand_ins:  # they are smaller, and a flow must not learn their flaws by heart
        wanted = max(wanted // 4, _STAND_IN_UPDATES)
    return min(max(wanted, _MIN_UPDATES), _MAX_UPDATES)
