"""From `GradientFlowDenoiser`'s parameters and data to what its training needs."""

import inspect
import math
from typing import Any

import numpy as np

from .._learning.flow import pairs
from .._learning.flow.parameters import Architecture
from .._learning.flow.sharpening import sharp_stand_in
from .._models.flow.running import BatchDenoiser
from .._models.flow.weights import Flow
from .._ops.patches import subsample
from .._ops.threads import Runner
from .optics import read_optics
from .parameters import refuse_ignored
from .reading import choose_atom_shape, read_signals
from .signals import Signals

_AUTO_ATOM, _AUTO_SCALES = (31, 7, 3), (1, 3, 2)  # by rank
_MAX_AUTO_FILTERS, _AUTO_GROUPS = 32, 8  # for each channel
_MAX_AUTO_GROUPS = 32  # in all, since each costs a root and a polynomial at every position
_MIN_ATOMS_ACROSS = 3  # the coarsest scale of an automatic choice
_VIEWED_VALUES, _SAMPLED_VALUES = 1 << 28, 1 << 24  # past the first, the second is drawn
_STAND_IN_UPDATES = 300  # at least
_SHARPENED_VALUES, _PSFS_ACROSS = 1 << 22, 4  # that are restored to learn from; in a crop of them
_EPOCHS, _MIN_UPDATES, _MAX_UPDATES = 60, 10, 4500  # the most bounds the time of a default fit


def _choose_scales(model: Any, signals: Signals, atom_shape: tuple[int, ...]) -> int:
    if not isinstance(model.n_scales, str):
        if 2 ** (model.n_scales - 1) > max(signals.largest_shape):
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
    if isinstance(n_filters, str):
        # The auto-encoder rebuilds the signal from its responses, so it needs a whole basis.
        per_channel = n_taps if autoencoder else min(n_taps - 1, _MAX_AUTO_FILTERS)
        n_filters = signals.n_channels * per_channel
    if model.activation != "learned":
        refuse_ignored(model, ["n_groups"], "with a fixed activation")
        n_groups = n_filters
    elif isinstance(n_groups, str):
        n_groups = min(n_filters, _AUTO_GROUPS * signals.n_channels, _MAX_AUTO_GROUPS)
    elif n_groups > n_filters:
        raise ValueError(f"n_groups={n_groups} exceeds the {n_filters} filters. Lower it.")
    return Architecture(
        n_steps=model.n_steps,
        n_scales=_choose_scales(model, signals, shape),
        n_filters=n_filters,
        n_groups=n_groups,
        atom_shape=(signals.n_channels, *shape),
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
    if flow.n_channels != model.n_channels_:
        raise ValueError("Training can go on from the shipped weights for 1 or 3 channels only.")
    defaults = inspect.signature(type(model)).parameters
    for name, value in _architecture_of(model, flow).items():
        wanted = getattr(model, name)
        # The shipped weights, which took no updates here, bring their own sizes.
        free = ("auto", defaults[name].default) if model.n_iter_ == 0 else ("auto",)
        if np.ndim(wanted):
            agrees = np.array_equal(wanted, value)
        else:
            agrees = wanted in free or all(wanted == entry for entry in np.ravel(value))
        if not agrees:
            raise ValueError(
                f"{name}={wanted!r}, but the weights to go on from have {name}={value!r}. Set it "
                "back, or call fit with warm_start=False."
            )


def count_updates(signals: Signals, batch_size: int, from_stand_ins: bool) -> int:
    wanted = _EPOCHS * signals.n_positions // (batch_size * pairs.PAIR_POSITIONS)
    if from_stand_ins:  # they are smaller, and a flow must not learn their flaws by heart
        wanted = max(wanted // 4, _STAND_IN_UPDATES)
    return min(max(wanted, _MIN_UPDATES), _MAX_UPDATES)


def read_examples(
    model: Any,
    signals: Signals,
    clean: Any,
    start: BatchDenoiser,
    rng: np.random.Generator,
    run: Runner,
) -> list[pairs.Examples]:
    """The batches to draw crops from, each with its noise. Huge data is cut down first."""
    policy, optics = start.policy, read_optics(model.psf, signals)
    is_huge = signals.n_positions * signals.n_channels > _VIEWED_VALUES
    is_huge &= policy.given is None or policy.given.ndim == 1  # a map fits whole samples only
    limit = _SAMPLED_VALUES // signals.n_channels if is_huge else signals.n_positions
    if clean is None:
        batches = subsample(list(signals.batches()), limit, 1, rng)
        if model.train_noise is not None:
            return [pairs.clean_examples(batch, model.train_noise) for batch in batches]
        if optics.is_clear:
            return [pairs.lone_examples(batch, policy) for batch in batches]
        if policy.given is None or policy.given.ndim == 1:
            at_least = tuple(_PSFS_ACROSS * size for size in optics.psf.shape)
            batches = subsample(batches, _SHARPENED_VALUES // signals.n_channels, at_least, rng)
        sharp = (sharp_stand_in(batch, start, optics, run) for batch in batches)
        return list(map(pairs.prior_examples, sharp))
    refuse_ignored(model, ["train_noise"], "when clean is given")
    targets = read_signals(clean, model.channel_axis, model.signal_shape, name="clean")
    sides = signals.batches(), targets.batches_like(signals, "clean")
    if not optics.is_clear:
        return list(map(pairs.prior_examples, subsample(list(sides[1]), limit, 1, rng)))
    seed = rng.integers(2**63)  # the same crops of both sides
    cut = (subsample(list(side), limit, 1, np.random.default_rng(seed)) for side in sides)
    return [pairs.paired_examples(noisy, goal, policy) for noisy, goal in zip(*cut, strict=True)]
