"""From a layered estimator's parameters and its data to the sizes of each layer."""

import math
from typing import Any

import numpy as np

from .._inputs.parameters import check_agrees, is_sequence, per_layer
from .._inputs.signals import Signals
from .._learning.layers.unsupervised import LayerPlan
from .._ops.geometry import Shape, code_shape
from .._ops.pooling import Pooling
from .reading import check_atoms_match, choose_atom_shape, read_atoms

_AUTO_ATOM = (9, 5, 3)
_PER_DILATION, _MAX_DILATION = 24, 64
_FIRST_LAYER, _PLAIN_LAYER = 16, 32


def auto_components(signals: Signals, listed: list[Any], scales: bool, widest: int) -> list[int]:
    """Sizes that suit the data. Parameters that list one value for each layer set the depth."""
    default_depth = 2 if signals.rank > 1 and scales else 1
    depth = next((len(value) for value in listed if is_sequence(value)), default_depth)
    if depth == 1:
        return [_PER_DILATION if signals.rank == 1 else _PLAIN_LAYER]
    last = int(np.clip(math.sqrt(signals.n_positions) / 16, 2, widest // 8)) * 8
    first = _FIRST_LAYER * min(signals.n_channels, 2)
    return [first, *[_PLAIN_LAYER] * (depth - 2), last if scales else _PLAIN_LAYER]


def auto_dilations(signals: Signals, atom_shape: Shape) -> Shape:
    """Two to an octave, until an atom spans the signal."""
    widest = min((min(signals.largest_shape) - 1) // max(max(atom_shape) - 1, 1), _MAX_DILATION)
    if max(atom_shape) == 1 or widest < 2:
        return (1,)
    return tuple(sorted({round(2 ** (half / 2)) for half in range(int(2 * math.log2(widest)) + 1)}))


def _layer_sizes(atom_size: Any, depth: int) -> list[Any]:
    """With one layer, a sequence of several ints can only list the axes."""
    lists_axes = is_sequence(atom_size) and len(atom_size) > 1 and np.ndim(atom_size[0]) == 0
    return [atom_size] if depth == 1 and lists_axes else per_layer(atom_size, depth, "atom_size")


def plan_learned(
    signals: Signals, counts: list[int], atom_size: Any, stride: Any, fit_beta: Any, pooled: bool
) -> list[LayerPlan]:
    """The layers that are to be learned."""
    depth = len(counts)
    sizes, strides = _layer_sizes(atom_size, depth), per_layer(stride, depth, "stride")
    penalties = per_layer(fit_beta, depth, "fit_beta")
    plans, extent = [], signals.largest_shape
    for count, size, step, penalty in zip(counts, sizes, strides, penalties, strict=True):
        shape = choose_atom_shape(size, signals, _AUTO_ATOM)
        if isinstance(size, str):  # odd, and up to half of this layer's input
            limit = _AUTO_ATOM[signals.rank - 1]
            shape = tuple(min(limit, max(3, (n + 1) // 2 - 1 | 1)) if n > 2 else 1 for n in extent)
        plans.append(LayerPlan(int(count), shape, int(step), float(penalty)))
        extent = code_shape(extent, int(step) * (2 if pooled else 1))
    return plans


def plan_given(signals: Signals, dictionaries: Any, stride: Any, fit_beta: Any) -> list[LayerPlan]:
    """The layers of fixed dictionaries."""
    if isinstance(dictionaries, np.ndarray):
        dictionaries = [dictionaries]
    depth, plans = len(dictionaries), list[LayerPlan]()
    columns = (
        dictionaries,
        per_layer(stride, depth, "stride"),
        per_layer(fit_beta, depth, "fit_beta"),
    )
    for index, (given, step, penalty) in enumerate(zip(*columns, strict=True)):
        name = f"dictionaries[{index}]"
        atoms = read_atoms(given, 0 if plans else signals.channel_axis, name)
        if not plans:
            check_atoms_match(signals, atoms.shape, f"each atom of {name}")
            choose_atom_shape(atoms.shape[2:], signals, _AUTO_ATOM, f"the atom_size of {name}")
        plans.append(LayerPlan(len(atoms), atoms.shape[2:], int(step), float(penalty), atoms=atoms))
    return plans


def check_chain(plans: list[LayerPlan], pooled: bool) -> None:
    """Refuse given dictionaries that do not take the maps of the layer before."""
    for index, plan in enumerate(plans[1:], start=1):
        before = plans[index - 1]
        wanted = before.n_atoms * (2 if pooled else 1), len(before.atom_shape)
        if plan.atoms is not None and (plan.atoms.shape[1], len(plan.atom_shape)) != wanted:
            raise ValueError(
                f"dictionaries[{index}] has shape {plan.atoms.shape}, but must be (n_atoms, "
                f"{wanted[0]}, *atom) with {wanted[1]} spatial axes, to match the layer before."
            )


def check_sizes_agree(plans: list[LayerPlan], n_components: Any, atom_size: Any) -> None:
    """Refuse sizes that contradict given dictionaries."""
    if not isinstance(n_components, str):
        check_agrees("n_components", n_components, [plan.n_atoms for plan in plans], "dictionaries")
    if not isinstance(atom_size, str):
        for plan, size in zip(plans, _layer_sizes(atom_size, len(plans)), strict=True):
            check_agrees("atom_size", size, plan.atom_shape, "dictionaries")


def choose_pooling(pooling: Any, signals: Signals, threshold: str, differentiable: bool) -> Pooling:
    """The features for ``"auto"``, or for the cells that ``pooling`` lists."""
    shortest, n_signs = min(signals.largest_shape), 1 if threshold == "nonnegative" else 2
    if signals.rank == 1:
        auto = Pooling((shortest if shortest < 8 else 1,), (0.0, 0.5, 1.2), differentiable, n_signs)
    else:
        auto = Pooling((min(4 if signals.rank == 2 else 2, shortest),), n_signs=n_signs)
    return (
        auto if isinstance(pooling, str) else auto._replace(grids=tuple(np.ravel(pooling).tolist()))
    )
