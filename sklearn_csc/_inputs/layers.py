"""From a layered estimator's parameters and its data to the sizes of each layer."""

import math
from typing import Any

import numpy as np

from .._learning.layers.unsupervised import LayerPlan
from .._ops.geometry import Shape, code_shape
from .._ops.pooling import Pooling
from .parameters import check_agrees, is_sequence, per_layer
from .reading import check_atoms_match, choose_atom_shape, read_atoms
from .signals import Signals

_AUTO_ATOM = (9, 5, 3)  # by rank; small, since dilations and pooling give the reach
_PER_DILATION, _MAX_DILATION = 24, 64  # atoms; the limit bounds the features of long signals
_FIRST_LAYER, _PLAIN_LAYER = 16, 32  # atoms; early maps are the largest, and cost most


def _auto_components(model: Any, signals: Signals, scales: bool, widest: int) -> list[int]:
    """Sizes that suit the data. Parameters that list one value for each layer set the depth."""
    listed = model.beta, model.stride, model.fit_beta, model.atom_size
    default_depth = 2 if signals.rank > 1 and scales else 1
    depth = next((len(value) for value in listed if is_sequence(value)), default_depth)
    if depth == 1:
        return [_PER_DILATION if signals.rank == 1 else _PLAIN_LAYER]
    last = int(np.clip(math.sqrt(signals.n_positions) / 16, 2, widest // 8)) * 8
    first = _FIRST_LAYER * min(signals.n_channels, 2)
    return [first, *[_PLAIN_LAYER] * (depth - 2), last if scales else _PLAIN_LAYER]


def _auto_dilations(signals: Signals, atom_shape: Shape) -> Shape:
    """Two to an octave, until an atom spans the signal."""
    widest = min((min(signals.largest_shape) - 1) // max(max(atom_shape) - 1, 1), _MAX_DILATION)
    if max(atom_shape) == 1 or widest < 2:
        return (1,)
    return tuple(sorted({round(2 ** (half / 2)) for half in range(int(2 * math.log2(widest)) + 1)}))


def _layer_sizes(atom_size: Any, depth: int) -> list[Any]:
    """With one layer, a sequence of several ints can only list the axes."""
    lists_axes = is_sequence(atom_size) and len(atom_size) > 1 and np.ndim(atom_size[0]) == 0
    return [atom_size] if depth == 1 and lists_axes else per_layer(atom_size, depth, "atom_size")


def _plan_learned(model: Any, signals: Signals, counts: list[int], pooled: bool) -> list[LayerPlan]:
    depth, plans, extent = len(counts), [], signals.largest_shape
    sizes, strides = _layer_sizes(model.atom_size, depth), per_layer(model.stride, depth, "stride")
    penalties = per_layer(model.fit_beta, depth, "fit_beta")
    for count, size, step, penalty in zip(counts, sizes, strides, penalties, strict=True):
        shape = choose_atom_shape(size, signals, _AUTO_ATOM)
        if isinstance(size, str):  # odd, and up to half of this layer's input
            limit = _AUTO_ATOM[signals.rank - 1]
            shape = tuple(min(limit, max(3, (n + 1) // 2 - 1 | 1)) if n > 2 else 1 for n in extent)
        plans.append(LayerPlan(int(count), shape, int(step), float(penalty)))
        extent = code_shape(extent, int(step) * (2 if pooled else 1))
    return plans


def _plan_given(model: Any, signals: Signals, pooled: bool) -> list[LayerPlan]:
    """Refuses dictionaries that do not take the maps before them, and sizes that disagree."""
    is_one = isinstance(model.dictionaries, np.ndarray)
    stack = [model.dictionaries] if is_one else model.dictionaries
    strides = per_layer(model.stride, len(stack), "stride")
    penalties, plans = per_layer(model.fit_beta, len(stack), "fit_beta"), list[LayerPlan]()
    for given, step, penalty in zip(stack, strides, penalties, strict=True):
        name = f"dictionaries[{len(plans)}]"
        atoms = read_atoms(given, 0 if plans else signals.channel_axis, name)
        n_inputs = plans[-1].n_atoms * (2 if pooled else 1) if plans else signals.n_channels
        if not plans:
            check_atoms_match(signals, atoms.shape, f"each atom of {name}")
            choose_atom_shape(atoms.shape[2:], signals, _AUTO_ATOM, f"the atom_size of {name}")
        elif (atoms.shape[1], atoms.ndim - 2) != (n_inputs, signals.rank):
            raise ValueError(
                f"{name} has shape {atoms.shape}, but must be (n_atoms, {n_inputs}, *atom) with "
                f"{signals.rank} spatial axes, to match the layer before."
            )
        plans.append(LayerPlan(len(atoms), atoms.shape[2:], int(step), float(penalty), atoms=atoms))
    counts = [plan.n_atoms for plan in plans]
    check_agrees("n_components", model.n_components, counts, "dictionaries")
    for plan, size in zip(plans, _layer_sizes(model.atom_size, len(plans)), strict=True):
        check_agrees("atom_size", size, plan.atom_shape, "dictionaries")
    return plans


def plan_layers(model: Any, signals: Signals, widest: int) -> tuple[list[LayerPlan], bool, bool]:
    """The layers, whether they are linked by pooling, and whether learning whitens."""
    whiten = model.pursuit != "basis_pursuit" if model.whiten == "auto" else bool(model.whiten)
    is_auto = isinstance(model.n_components, str) and model.dictionaries is None
    scales = is_auto and model.pursuit == "thresholding"
    pooled = model.link == "pool" or (model.link == "auto" and scales)
    if model.dictionaries is not None:
        plans = _plan_given(model, signals, pooled)
    else:
        counts = _auto_components(model, signals, pooled, widest) if is_auto else model.n_components
        plans = _plan_learned(model, signals, np.ravel(counts).tolist(), pooled)
    if is_sequence(model.dilations):
        plans[0] = plans[0]._replace(dilations=tuple(map(int, model.dilations)))
    elif model.dilations == "auto" and scales and whiten and signals.rank == 1:
        plans[0] = plans[0]._replace(dilations=_auto_dilations(signals, plans[0].atom_shape))
    if model.link == "pool" and len(plans) == 1:
        raise ValueError('link="pool" has no effect on one layer. Give two in n_components.')
    return plans, pooled and len(plans) > 1, whiten


def choose_pooling(pooling: Any, signals: Signals, threshold: str, differentiable: bool) -> Pooling:
    """The features for ``"auto"``, or for the cells that ``pooling`` lists."""
    shortest, n_signs = min(signals.largest_shape), 1 if threshold == "nonnegative" else 2
    if signals.rank == 1:
        auto = Pooling((shortest if shortest < 8 else 1,), (0.0, 0.5, 1.2), differentiable, n_signs)
    else:
        auto = Pooling((min(4 if signals.rank == 2 else 2, shortest),), n_signs=n_signs)
    grids = auto.grids if isinstance(pooling, str) else tuple(np.ravel(pooling).tolist())
    return auto._replace(grids=grids)
