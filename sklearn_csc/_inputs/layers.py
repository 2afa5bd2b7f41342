"""From a layered estimator's parameters and its data to the sizes of each layer."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._learning.layers.banks import Bank, LayerPlan
from .._ops.geometry import Shape, code_shape
from .limits import check_spacing, check_weights
from .parameters import check_agrees, is_sequence, per_layer
from .reading import check_atoms_match, choose_atom_shape, read_atoms
from .signals import Signals

_AUTO_ATOM = (7, 5, 3)  # by rank; small, since dilations and pooling give the reach
_LINKED_ATOM = 3  # after a link that halves the maps
_PLAIN_LAYER = 32  # atoms
RIVALS = 8  # atoms of a series that compete for each position
_MAX_DILATION, _MAX_ENTRIES = 256, 1 << 23  # dilated atoms hold their zeros
_COMPACT, _COLOUR_FIRST_LAYER = [(24, 96), (24, 48, 64), (24, 48, 64, 96)], 32  # atoms
_DEEPER_FROM = (2000, 10_000)  # samples
_LAST_MAPS = 8  # positions across
_WIDENING_CHANNELS = 3
_FEW_CHANNELS = 4  # that one atom reads, of a series that has not many


class Recipe(NamedTuple):
    """What ``"auto"`` stands for."""

    grey: Shape  # the atoms of each layer, for images
    colour: Shape
    series_atoms: int  # over all dilations, for each of the first few channels
    is_differentiable: bool  # whether the features must be
    follows_data: bool = True  # whether little data gets fewer atoms


WIDE = Recipe((32, 384), (48, 768), 216, is_differentiable=False)


def compact_recipe(signals: Signals, is_stream: bool = False) -> Recipe:
    """A network to train on labels: deeper for more samples, as far as their size allows."""
    n_samples = max(len(signals), _DEEPER_FROM[0] * is_stream)
    most = round(math.log2(max(signals.largest_shape) / _LAST_MAPS)) + 1
    widths = _COMPACT[max(0, min(bisect.bisect(_DEEPER_FROM, n_samples), most - 2))]
    colour = (_COLOUR_FIRST_LAYER, *widths[1:])
    return Recipe(widths, colour, 96, is_differentiable=True, follows_data=not is_stream)


class Design(NamedTuple):
    plans: list[LayerPlan]
    link: str | None
    whiten: bool


def _auto_components(model: Any, signals: Signals, scales: bool, recipe: Recipe) -> list[int]:
    """Sizes that suit the data. Parameters that list one value for each layer set the depth."""
    first, *middle, last = recipe.grey if signals.n_channels == 1 else recipe.colour
    listed = model.beta, model.stride, model.fit_beta, model.atom_size
    default_depth = 2 + len(middle) if signals.rank > 1 and scales else 1
    depth = next((len(value) for value in listed if is_sequence(value)), default_depth)
    if depth == 1 or not scales:
        return [_PLAIN_LAYER] * depth
    most = max(2, int(math.sqrt(signals.n_positions * signals.n_channels) / 16)) * 8
    counts = [first, *(middle + [_PLAIN_LAYER] * depth)[: depth - 2], last]
    return [min(count, most) for count in counts] if recipe.follows_data else counts


def _auto_dilations(signals: Signals, size: int, total: int) -> list[int]:
    """Two to an octave, until an atom spans the signal."""
    longest = min(signals.largest_shape[0], _MAX_ENTRIES // (total * signals.n_channels))
    widest = min((longest - 1) // max(size - 1, 1), _MAX_DILATION) if size > 1 else 1
    halves = range(int(2 * math.log2(max(widest, 1))) + 1)
    return sorted({round(2 ** (half / 2)) for half in halves})


def _series_banks(
    signals: Signals, size: int, total: int, rng: np.random.Generator
) -> Iterator[Bank]:
    """At each dilation, a third of the atoms read differences. Each reads a few channels."""
    dilations, n_channels = _auto_dilations(signals, size, total), signals.n_channels
    n_atoms = min(total / len(dilations), 2 * RIVALS * size * n_channels)
    n_groups = max(3, round(n_atoms / RIVALS))
    kinds = (n_groups - round(n_groups / 3), False), (round(n_groups / 3), True)
    most = min(n_channels, max(_FEW_CHANNELS, n_channels // 8))
    # Shuffled rounds through the channels, so that none is left out.
    turns = itertools.chain.from_iterable(rng.permutation(n_channels) for _ in itertools.count())
    for dilation, (count, is_differenced) in itertools.product(dilations, kinds):
        if n_channels == 1:
            yield Bank(count * RIVALS, dilation, is_differenced)
            continue
        for _ in range(count):
            channels = set(itertools.islice(turns, int((most + 1) ** rng.random())))
            yield Bank(RIVALS, dilation, is_differenced, tuple(sorted(map(int, channels))))


def _layer_sizes(atom_size: Any, depth: int) -> list[Any]:
    """With one layer, a sequence of several ints can only list the axes."""
    lists_axes = is_sequence(atom_size) and len(atom_size) > 1 and np.ndim(atom_size[0]) == 0
    return [atom_size] if depth == 1 and lists_axes else per_layer(atom_size, depth, "atom_size")


def _plan_learned(
    model: Any, signals: Signals, counts: list[int], link: str | None
) -> list[LayerPlan]:
    is_smooth = link == "smooth" and signals.rank > 1
    depth, plans, extent = len(counts), list[LayerPlan](), signals.largest_shape
    sizes, strides = _layer_sizes(model.atom_size, depth), per_layer(model.stride, depth, "stride")
    penalties = per_layer(model.fit_beta, depth, "fit_beta")
    for count, size, step, penalty in zip(counts, sizes, strides, penalties, strict=True):
        shape = choose_atom_shape(size, signals, _AUTO_ATOM)
        if isinstance(size, str):  # odd, and up to half of this layer's input
            limit = _LINKED_ATOM if plans and is_smooth else _AUTO_ATOM[signals.rank - 1]
            shape = tuple(min(limit, max(3, (n + 1) // 2 - 1 | 1)) if n > 2 else 1 for n in extent)
        plans.append(LayerPlan((Bank(int(count)),), shape, int(step), float(penalty)))
        extent = code_shape(extent, int(step) * (2 if link else 1))
    return plans


def _plan_given(model: Any, signals: Signals, link: str | None) -> list[LayerPlan]:
    """Refuses dictionaries that do not take the maps before them, and sizes that disagree."""
    is_one = isinstance(model.dictionaries, np.ndarray)
    stack = [model.dictionaries] if is_one else model.dictionaries
    strides = per_layer(model.stride, len(stack), "stride")
    penalties, plans = per_layer(model.fit_beta, len(stack), "fit_beta"), list[LayerPlan]()
    for given, step, penalty in zip(stack, strides, penalties, strict=True):
        name = f"dictionaries[{len(plans)}]"
        atoms = read_atoms(given, 0 if plans else signals.channel_axis, name)
        n_inputs = plans[-1].n_atoms * (2 if link else 1) if plans else signals.n_channels
        if not plans:
            check_atoms_match(signals, atoms.shape, f"each atom of {name}")
            choose_atom_shape(atoms.shape[2:], signals, _AUTO_ATOM, f"the atom_size of {name}")
        elif (atoms.shape[1], atoms.ndim - 2) != (n_inputs, signals.rank):
            raise ValueError(
                f"{name} has shape {atoms.shape}, but must be (n_atoms, {n_inputs}, *atom) with "
                f"{signals.rank} spatial axes, to match the layer before."
            )
        plans.append(
            LayerPlan((Bank(len(atoms)),), atoms.shape[2:], int(step), float(penalty), atoms)
        )
    counts = [plan.n_atoms for plan in plans]
    check_agrees("n_components", model.n_components, counts, "dictionaries")
    for plan, size in zip(plans, _layer_sizes(model.atom_size, len(plans)), strict=True):
        check_agrees("atom_size", size, plan.atom_shape, "dictionaries")
    return plans


def _check_limits(plans: list[LayerPlan], signals: Signals, link: str | None) -> None:
    n_inputs, way_out = signals.n_channels, "Lower n_components, atom_size or dilations."
    for plan in plans:
        widest = max(bank.dilation for bank in plan.banks)
        check_spacing("stride", plan.stride, signals.largest_shape)
        check_spacing("dilations", widest, signals.largest_shape)
        extents = (widest * (size - 1) + 1 for size in plan.atom_shape)
        check_weights((plan.n_atoms, n_inputs, *extents), way_out)
        n_inputs = plan.n_atoms * (2 if link else 1)


def plan_layers(model: Any, signals: Signals, recipe: Recipe, rng: np.random.Generator) -> Design:
    whiten = model.pursuit != "basis_pursuit" if model.whiten == "auto" else bool(model.whiten)
    is_auto = isinstance(model.n_components, str) and model.dictionaries is None
    scales = is_auto and model.pursuit == "thresholding"
    link = model.link if model.link != "auto" else "smooth" if scales else None
    if model.dictionaries is not None:
        plans = _plan_given(model, signals, link)
    else:
        auto = _auto_components(model, signals, bool(link), recipe)
        counts = np.ravel(auto if is_auto else model.n_components).tolist()
        plans = _plan_learned(model, signals, counts, link)
    first = plans[0]
    if is_sequence(model.dilations):
        banks = [Bank(first.n_atoms, int(dilation)) for dilation in model.dilations]
        plans[0] = first._replace(banks=tuple(banks))
    elif model.dilations == "auto" and scales and whiten and signals.rank == 1:
        total = recipe.series_atoms * min(signals.n_channels, _WIDENING_CHANNELS)
        banks = list(_series_banks(signals, first.atom_shape[0], total, rng))
        plans[0] = first._replace(banks=tuple(banks))
    if model.link not in ("auto", None) and len(plans) == 1:
        raise ValueError(f'link="{link}" has no effect on one layer. Give two in n_components.')
    _check_limits(plans, signals, link)
    return Design(plans, link if len(plans) > 1 else None, whiten)
