"""Planted signals, with their dictionaries and true codes. Atoms wrap round at the edges."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import Bunch, check_random_state

from ._inputs import parameters as rules
from ._ops.arrays import channels_back
from ._ops.convolution import synthesise, unit_norm
from ._ops.geometry import Shape, code_shape, per_axis, stripe_shape
from ._ops.stripes import cross_talk, stripe_counts
from ._problem.operators import Chain, Dictionary

__all__ = ["make_layered_signals", "make_sparse_signals"]

_MAX_STEPS = 1000  # towards max_coherence
_TRIES = 8  # places drawn for each non-zero that could fit

_RULES = {
    "n_samples": rules.COUNT,
    "shape": rules.SIZE,
    "amplitude_range": rules.AMPLITUDE_RANGE,
    "noise_std": rules.NONNEGATIVE,
    "positive": rules.FLAG,
    "n_channels": rules.COUNT,
}
_LAYER_RULES = {
    "n_components": rules.COUNT,
    "atom_size": rules.SIZE,
    "stride": rules.SIZE,
    "stripe_sparsity": rules.NONE | rules.COUNT,
    "atom_nonzeros": rules.NONE | rules.COUNT,
    "max_coherence": rules.NONE | rules.FRACTION,
}
_Setting = dict[str, Any]  # one layer's value for each of those


class _Layer(NamedTuple):
    atoms: np.ndarray  # (K, C, *atom)
    stride: Shape
    stripe_sparsity: int | None
    is_exclusive: bool  # no two atoms may share an entry of the layer above


def make_sparse_signals(
    n_samples: int = 10,
    shape: int | Sequence[int] = 1024,
    *,
    n_components: int = 2,
    atom_size: int | Sequence[int] = 32,
    stride: int | Sequence[int] = 1,
    stripe_sparsity: int = 2,
    max_coherence: float | None = None,
    amplitude_range: tuple[float, float] = (1.0, 1.5),
    noise_std: float = 0.0,
    positive: bool = False,
    n_channels: int = 1,
    channel_axis: int | None = None,
    random_state: Any = None,
) -> Bunch:
    """Plant ``X = D Γ + E``, with random atoms and codes of a chosen stripe sparsity.

    Parameters
    ----------
    n_samples : int, default=10
        The number of signals.
    shape : int or tuple of int, default=1024
        The sizes of a signal's 1 to 3 spatial axes.
    n_components : int, default=2
        The number of atoms.
    atom_size : int or tuple of int, default=32
        An atom's size along every axis, or along each.
    stride : int or tuple of int, default=1
        The step between code positions. It must divide ``shape``.
    stripe_sparsity : int, default=2
        Non-zeros are added at random places for as long as no stripe holds more than this.
    max_coherence : float or None, default=None
        Adjust the Gaussian atoms until their mutual coherence is at most this.
    amplitude_range : tuple of float, default=(1.0, 1.5)
        The magnitudes of the non-zeros are uniform between these.
    noise_std : float, default=0.0
        The standard deviation of the Gaussian noise ``E``.
    positive : bool, default=False
        Make the codes non-negative. Otherwise their signs are random.
    n_channels : int, default=1
        More than one needs ``channel_axis``.
    channel_axis : int or None, default=None
        The axis of the channels, within one sample.
    random_state : int, generator or None, default=None
        Seeds everything. Calls that differ only in ``noise_std`` share their clean signals.

    Returns
    -------
    data : Bunch
        ``X``, ``clean`` and ``noise``, each of shape (n_samples, *sample); ``dictionary``, the
        unit-norm atoms laid out like a sample; ``codes`` of shape
        (n_samples, n_components, *positions); and ``stride``.
    """
    given: dict[str, Any] = dict(locals(), atom_nonzeros=None)
    given.update({name: [given[name]] for name in _LAYER_RULES})  # of one layer
    data = make_layered_signals(**given)
    data.dictionary, data.codes = data.pop("dictionaries")[0], data.codes[0]
    data.stride = stride
    return data


def make_layered_signals(
    n_samples: int = 10,
    shape: int | Sequence[int] = 2048,
    *,
    n_components: int | Sequence[int] = (8, 4),
    atom_size: Any = (32, 8),
    stride: Any = (16, 4),
    stripe_sparsity: int | Sequence[int | None] = (4, 1),
    atom_nonzeros: int | Sequence[int | None] | None = (None, 4),
    max_coherence: float | Sequence[float | None] | None = (0.02, 0.25),
    amplitude_range: tuple[float, float] = (1.0, 1.5),
    noise_std: float = 0.0,
    positive: bool = False,
    n_channels: int = 1,
    channel_axis: int | None = None,
    random_state: Any = None,
) -> Bunch:
    """Plant ``X = D₁Γ₁ + E``, ``Γ₁ = D₂Γ₂`` and so on, with every ``Γ_i`` sparse.

    The defaults give two layers that all four certificates of `theory` accept, for ``noise_std``
    up to 0.001: the stride leaves room for a low coherence, and sparse atoms keep ``Γ₁`` sparse.
    ``atom_size`` to ``max_coherence`` take one value for all layers, or one entry for each.

    Parameters
    ----------
    n_samples : int, default=10
        The number of signals.
    shape : int or tuple of int, default=2048
        The sizes of a signal's 1 to 3 spatial axes.
    n_components : int or sequence of int, default=(8, 4)
        The number of atoms in each layer; an int means one layer.
    atom_size : int or sequence, default=(32, 8)
        A layer's entry is an int, or a tuple with one int for each axis.
    stride : int or sequence, default=(16, 4)
        Likewise. It must divide the size of the layer's input.
    stripe_sparsity : int or sequence of int or None, default=(4, 1)
        Non-zeros are added to the last layer at random places for as long as no stripe of any
        layer holds more than this. None, for any layer but the last, sets no limit.
    atom_nonzeros : int, None or sequence, default=(None, 4)
        Give each atom this many non-zeros, all of one magnitude. Such atoms are never planted on
        top of each other. None gives dense Gaussian atoms.
    max_coherence : float, None or sequence, default=(0.02, 0.25)
        Adjust the atoms until their mutual coherence is at most this.
    amplitude_range : tuple of float, default=(1.0, 1.5)
        The magnitudes of the last layer's non-zeros are uniform between these.
    noise_std : float, default=0.0
        The standard deviation of the Gaussian noise ``E``.
    positive : bool, default=False
        Make the codes of every layer non-negative, and to that end the deeper atoms.
    n_channels : int, default=1
        More than one needs ``channel_axis``.
    channel_axis : int or None, default=None
        The axis of the channels, within one sample.
    random_state : int, generator or None, default=None
        Seeds everything. Calls that differ only in ``noise_std`` share their clean signals.

    Returns
    -------
    data : Bunch
        ``X``, ``clean`` and ``noise``, each of shape (n_samples, *sample); ``dictionaries``, the
        first laid out like a sample and the others (K_i, K_{i-1}, *atom); ``codes``, each of
        shape (n_samples, K_i, *positions); and ``stride``, one entry for each layer.
    """
    given = dict(locals())
    by_layer = {name: given.pop(name) for name in _LAYER_RULES}
    rules.check_values(given, _RULES)
    if channel_axis is None and n_channels > 1:
        raise ValueError(f"n_channels={n_channels} needs channel_axis=0 or channel_axis=-1.")
    settings = _read_settings(by_layer)
    rng = random_state
    if not isinstance(rng, np.random.Generator):
        rng = np.random.default_rng(check_random_state(random_state).randint(2**31))
    sizes = tuple(np.atleast_1d(shape).tolist())
    layers, last_shape = _draw_layers(settings, n_channels, sizes, positive, rng)

    last = _plant(layers, n_samples, last_shape, rng) * 1.0
    count = int(last.sum())
    signs = 1 if positive else rng.choice([-1, 1], count)
    last[last > 0] = signs * rng.uniform(*amplitude_range, count)
    atoms = [layer.atoms for layer in layers]
    clean, *codes = _chain(layers).stages(last)
    clean = np.ascontiguousarray(channels_back(clean, channel_axis))
    noise = noise_std * rng.standard_normal(clean.shape)
    return Bunch(
        X=clean + noise,
        clean=clean,
        noise=noise,
        dictionaries=[channels_back(atoms[0], channel_axis), *atoms[1:]],
        codes=codes,
        stride=[setting["stride"] for setting in settings],
    )


def _chain(layers: list[_Layer]) -> Chain:
    return Chain([Dictionary(layer.atoms, "circular", layer.stride) for layer in layers])


def _read_settings(given: dict[str, Any]) -> list[_Setting]:
    """One checked dict of parameters for each layer."""
    rules.check_values({"n_components": given["n_components"]}, {"n_components": rules.SIZE})
    n_layers = np.size(given["n_components"])
    columns = [rules.per_layer(value, n_layers, name) for name, value in given.items()]
    settings = [dict(zip(given, row, strict=True)) for row in zip(*columns, strict=True)]
    for setting in settings:
        rules.check_values(setting, _LAYER_RULES)
    if settings[-1]["stripe_sparsity"] is None:
        raise ValueError("stripe_sparsity must be an int of at least 1 for the last layer.")
    return settings


def _draw_layers(
    settings: list[_Setting], n_inputs: int, shape: Shape, positive: bool, rng: np.random.Generator
) -> tuple[list[_Layer], Shape]:
    """The layers, and the shape of the last one's code maps."""
    if len(shape) > 3:
        raise ValueError(f"shape must have 1 to 3 axes; got {shape}.")
    layers: list[_Layer] = []
    for setting in settings:
        for name in ("atom_size", "stride"):
            if np.size(setting[name]) not in (1, len(shape)):
                raise ValueError(f"{name}={setting[name]} does not suit {len(shape)} spatial axes.")
        size, stride = (per_axis(setting[name], len(shape)) for name in ("atom_size", "stride"))
        if np.any(np.greater(size, shape) | (np.mod(shape, stride) > 0)):
            raise ValueError(
                f"The input of layer {len(layers) + 1} has shape {shape}, which must hold "
                f"atom_size={size} and be a multiple of stride={stride}. Change shape."
            )
        atoms_shape = (setting["n_components"], n_inputs, *size)
        atoms = _draw_dictionary(atoms_shape, stride, setting, positive and bool(layers), rng)
        is_exclusive = setting["atom_nonzeros"] is not None and bool(layers)
        layers.append(_Layer(atoms, stride, setting["stripe_sparsity"], is_exclusive))
        n_inputs, shape = len(atoms), code_shape(shape, stride)
    return layers, shape


def _draw_atoms(
    shape: Shape, nonzeros: int | None, positive: bool, rng: np.random.Generator
) -> np.ndarray:
    rows = rng.standard_normal((shape[0], math.prod(shape[1:])))
    if nonzeros is not None:
        if nonzeros > rows.shape[1]:
            raise ValueError(f"atom_nonzeros={nonzeros}, but an atom has {rows.shape[1]} entries.")
        rows = np.sign(rows) * (rng.random(rows.shape).argsort(axis=1) < nonzeros)
    return unit_norm((np.abs(rows) if positive else rows).reshape(shape))


def _draw_dictionary(
    shape: Shape, stride: Shape, setting: _Setting, positive: bool, rng: np.random.Generator
) -> np.ndarray:
    """Random atoms. Dense ones descend to ``max_coherence``; sparse ones are drawn again."""
    nonzeros, max_coherence = setting["atom_nonzeros"], setting["max_coherence"]
    atoms, lowest = _draw_atoms(shape, nonzeros, positive, rng), 1.0
    if max_coherence is None:
        return atoms
    middle = [slice((n - 1) // 2, (n - 1) // 2 + n) for n in shape[2:]]
    for _ in range(_MAX_STEPS):
        products = cross_talk(atoms, stride)
        peaks = np.abs(products).reshape(len(atoms), -1).max(axis=1)
        if (lowest := min(lowest, peaks.max())) <= max_coherence + 1e-12:
            return atoms
        if nonzeros is None:
            # Aiming below the limit reaches it in finitely many steps.
            excess = products - np.clip(products, -0.9 * max_coherence, 0.9 * max_coherence)
            gradient = synthesise(excess, atoms)[:, :, *middle]
            atoms = atoms - gradient * (0.5 * np.square(excess).sum() / np.square(gradient).sum())
            atoms = unit_norm(np.abs(atoms) if positive else atoms)
        else:
            worst = rng.choice(np.flatnonzero(peaks > max_coherence + 1e-12))
            atoms[worst] = _draw_atoms((1, *shape[1:]), nonzeros, positive, rng)[0]
    raise ValueError(
        f"Atoms of shape {shape} reached a coherence of {lowest:.3g}, not max_coherence="
        f"{max_coherence}. Raise it, atom_size or stride, or lower n_components."
    )


class _Budget(NamedTuple):
    """A limit on a count that is kept for each row and position of one layer."""

    limit: int
    shape: Shape  # (rows, *positions)
    step: np.ndarray  # positions for each position of the last layer
    costs: list[tuple[np.ndarray, np.ndarray]]  # for each last atom at the origin: where, how much


def _budgets(layers: list[_Layer], last_shape: Shape) -> list[_Budget]:
    n_atoms = len(layers[-1].atoms)
    impulses = np.zeros((n_atoms, n_atoms, *last_shape))
    impulses.reshape(n_atoms, n_atoms, -1)[..., 0] = np.eye(n_atoms)
    # With magnitudes nothing cancels, so the counts are upper bounds for any values.
    supports = _chain([a._replace(atoms=np.abs(a.atoms)) for a in layers]).stages(impulses)[1:]
    is_exclusive = [layer.is_exclusive for layer in layers[1:]] + [True]
    counted = []
    for layer, support, exclusive in zip(layers, supports, is_exclusive, strict=True):
        if layer.stripe_sparsity is not None:
            stripe = stripe_shape(layer.atoms.shape[2:], layer.stride)
            counts = stripe_counts(np.count_nonzero(support, axis=1), stripe)
            counted.append((layer.stripe_sparsity, counts[:, None]))
        if exclusive:
            counted.append((1, (support > 0).astype(np.int32)))
    budgets = []
    for limit, counts in counted:
        step = np.floor_divide(counts.shape[1:], (math.inf, *last_shape)).astype(int)
        costs = [(np.argwhere(count), count[count > 0]) for count in counts]
        budgets.append(_Budget(limit, counts.shape[1:], step, costs))
    return budgets


def _plant(
    layers: list[_Layer], n_samples: int, shape: Shape, rng: np.random.Generator
) -> np.ndarray:
    """The last layer's support: random places, each kept if it breaks no layer's budget."""
    last, budgets = layers[-1], _budgets(layers, shape)
    support = np.zeros((n_samples, len(last.atoms), *shape), bool)
    n_stripes = np.ceil(np.divide(shape, stripe_shape(last.atoms.shape[2:], last.stride))).prod()
    n_tries = min(support[0].size, _TRIES * int(n_stripes) * (last.stripe_sparsity or 1))
    for sample in support:
        used = [np.zeros(math.prod(budget.shape), np.int32) for budget in budgets]
        drawn = rng.choice(sample.size, n_tries, replace=False)
        places = np.transpose(np.unravel_index(drawn, sample.shape))
        # Most tries fail, and most of those at their own cell, which is far cheaper to look at.
        first = budgets[0]
        own_cells = np.ravel_multi_index((places * first.step).T, first.shape, "wrap").tolist()
        own_costs = np.array([cost[~where.any(axis=1)].sum() for where, cost in first.costs])
        rooms = (first.limit - own_costs[places[:, 0]]).tolist()
        for number, (cell, room) in enumerate(zip(own_cells, rooms, strict=True)):
            if used[0][cell] > room:
                continue
            place, charges = places[number], []
            for budget, total in zip(budgets, used, strict=True):
                where, cost = budget.costs[place[0]]
                cells = np.ravel_multi_index((where + place * budget.step).T, budget.shape, "wrap")
                if (total[cells] + cost).max() > budget.limit:
                    break
                charges.append((total, cells, cost))
            else:
                sample[*place] = True
                for total, cells, cost in charges:
                    total[cells] += cost
    if not support.any():
        raise ValueError(
            "One atom of the last layer already exceeds the stripe_sparsity of an earlier layer. "
            "Raise that, or lower atom_nonzeros."
        )
    return support
