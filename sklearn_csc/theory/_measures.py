"""Coherence, local norms and the effective dictionary, none of which forms a dense matrix."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._inputs import parameters as rules
from .._inputs.containers import as_numbers
from .._inputs.reading import check_finite, read_atoms
from .._ops.arrays import channels_back
from .._ops.convolution import synthesise, unit_norm
from .._ops.geometry import Shape, stripe_shape
from .._ops.stripes import cross_talk, stripe_counts, window_sums
from ._model import Stack, read_plain_model, read_size

Size = int | Sequence[int]


def coherence(products: np.ndarray, shape: Shape | None = None) -> float:
    """The largest of `cross_talk`'s products, once lags that meet on a circle are added up."""
    for axis, length in enumerate(shape or (), start=2):
        if products.shape[axis] > length:
            lags = np.moveaxis(products, axis, 0)
            folded = np.zeros_like(lags[:length])
            np.add.at(folded, np.arange(len(lags)) % length, lags)
            products = np.moveaxis(folded, 0, axis)
    return float(np.abs(products).max())


def most_nonzeros(maps: np.ndarray, window: Shape) -> int:
    """The most non-zeros in a window of any of ``(n, K, *positions)`` maps."""
    return int(stripe_counts(np.count_nonzero(maps, axis=1), window).max())


def largest_norm(maps: np.ndarray, window: Shape) -> float:
    """The largest ℓ2 norm of a window of any of ``(n, K, *positions)`` maps."""
    values = maps.astype(float)
    peak = float(np.abs(values).max()) or 1.0  # keeps the squares in range
    return peak * math.sqrt(window_sums(np.square(values / peak).sum(axis=1), window).max())


def compose(model: Stack) -> tuple[np.ndarray, Shape]:
    """The atoms of ``D₁⋯D_K`` as ``(K, C, *atom)``, and their stride."""
    atoms, step = model.atoms[0], np.array(model.strides[0])
    for deeper, stride in zip(model.atoms[1:], model.strides[1:], strict=True):
        size, extent = np.array(atoms.shape[2:]), np.array(deeper.shape[2:])
        margin = size // step + 1
        maps = np.pad(deeper, [(0, 0)] * 2 + [(m, m) for m in margin])
        laid = synthesise(maps, atoms, "zero", tuple(step.tolist()))
        origin, before = (margin + extent // 2) * step, extent // 2 * step + size // 2
        # An origin at size // 2 leaves at most one entry fewer after it than before.
        after = np.maximum((extent - 1) // 2 * step + (size - 1) // 2, before - 1)
        atoms = laid[:, :, *map(slice, origin - before, origin + after + 1, strict=True)]
        step = step * stride
    return atoms, tuple(step.tolist())


def _read_maps(maps: Any, name: str) -> np.ndarray:
    array = as_numbers(maps, name)
    check_finite(array, name)
    if not 2 <= array.ndim <= 4:
        raise ValueError(
            f"{name} has shape {array.shape}, but must be one sample's (K, *spatial) with 1 to 3 "
            f"spatial axes. For a single map pass {name}[None]."
        )
    return array[None]


def mutual_coherence(
    dictionary: Any, channel_axis: int | None = None, stride: Size = 1, *, shape: Size | None = None
) -> float:
    """The largest absolute inner product of two different unit-norm columns of ``D``.

    That covers all pairs of atoms and all lags that the stride allows, an atom's own included.

    Parameters
    ----------
    dictionary : array-like of shape (n_components, *atom)
        Atoms laid out like a sample. They are scaled to unit norm.
    channel_axis : int or None, default=None
        The axis of the channels within one atom: 0 for the deeper layers of a model.
    stride : int or tuple of int, default=1
        The step between code positions.
    shape : int, tuple of int or None, default=None
        The spatial shape of a circular signal. It only matters below twice an atom's size, where
        two atoms can overlap at both ends.

    Returns
    -------
    coherence : float
        Between 0 and 1.
    """
    rules.check_values({"channel_axis": channel_axis})
    atoms = unit_norm(read_atoms(dictionary, channel_axis, "dictionary").astype(float))
    steps = read_size(stride, atoms.ndim - 2, "stride")
    sizes = None if shape is None else read_size(shape, atoms.ndim - 2, "shape")
    if sizes and np.any(np.less(sizes, atoms.shape[2:]) | (np.mod(sizes, steps) > 0)):
        raise ValueError(f"shape={shape} must hold an atom, and be a multiple of stride={stride}.")
    return min(coherence(cross_talk(atoms, steps), sizes), 1.0)


def stripe_sparsity(codes: Any, atom_size: Size, stride: Size = 1) -> int:
    """The ℓ0,∞ norm: the most non-zeros whose atoms touch the patch under one atom.

    A stripe spans ``2·ceil(atom_size / stride) − 1`` positions of each axis, and wraps round.

    Parameters
    ----------
    codes : array-like of shape (n_components, *positions)
        One sample's code maps.
    atom_size : int or tuple of int
        The spatial size of the atoms that these codes weigh.
    stride : int or tuple of int, default=1
        The step between code positions.

    Returns
    -------
    sparsity : int
        The count in the fullest stripe.
    """
    maps = _read_maps(codes, "codes")
    size = read_size(atom_size, maps.ndim - 2, "atom_size")
    return most_nonzeros(maps, stripe_shape(size, read_size(stride, len(size), "stride")))


def patch_sparsity(codes: Any, patch_size: Size) -> int:
    """The most non-zeros in a patch of the code maps. Patches start anywhere, and wrap round.

    Parameters
    ----------
    codes : array-like of shape (n_components, *positions)
        One sample's code maps.
    patch_size : int or tuple of int
        In code positions: the size of the next layer's atoms.

    Returns
    -------
    sparsity : int
        The count in the fullest patch.
    """
    maps = _read_maps(codes, "codes")
    return most_nonzeros(maps, read_size(patch_size, maps.ndim - 2, "patch_size"))


def patch_norm(maps: Any, patch_size: Size) -> float:
    """The ℓ2,∞ norm: the largest ℓ2 norm of a patch. Patches start anywhere, and wrap round.

    Parameters
    ----------
    maps : array-like of shape (n_maps, *spatial)
        One sample's code maps, or its channels. Pass ``signal[None]`` if it has no channel axis.
    patch_size : int or tuple of int
        The size of the atoms that read these maps.

    Returns
    -------
    norm : float
        The norm of the strongest patch, over all maps together.
    """
    values = _read_maps(maps, "maps")
    return largest_norm(values, read_size(patch_size, values.ndim - 2, "patch_size"))


def effective_dictionary(
    dictionaries: Any, channel_axis: int | None = None, stride: Any = 1
) -> np.ndarray:
    """The atoms of ``D₁⋯D_i``: what each atom of the last layer adds to the signal.

    Parameters
    ----------
    dictionaries : list of arrays, or a fitted estimator
        The first is laid out like a sample, and later ones are (K_i, K_{i-1}, *atom). Pass the
        first ``i`` for layer ``i``.
    channel_axis : int or None, default=None
        The axis of the channels, within one atom of the first layer.
    stride : int or sequence, default=1
        One value for all layers, or one entry for each.

    Returns
    -------
    atoms : ndarray of shape (K_i, *atom)
        Laid out like a sample, and not normalised. Their stride is the product of the strides.
        Zeros at the end keep the origin at index ``size // 2``.
    """
    model = read_plain_model(dictionaries, channel_axis, stride)
    return np.array(channels_back(compose(model)[0], model.channel_axis), model.dtype, order="C")
