"""Reading dictionaries, or a fitted estimator, into one form."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from .._estimators.coder import ConvSparseCoder
from .._estimators.layered_base import LayeredEstimator
from .._inputs import parameters as rules
from .._inputs.parameters import per_layer
from .._inputs.reading import read_atoms
from .._ops.geometry import Shape, per_axis


class Stack(NamedTuple):
    """A stack of layers. ``atoms`` holds float64 arrays of shape ``(K_i, K_{i-1}, *atom)``."""

    atoms: list[np.ndarray]
    strides: list[Shape]
    channel_axis: int | None
    dtype: np.dtype  # of the dictionaries as they came
    estimator: Any = None

    def setting(self, name: str, default: Any = None) -> Any:
        """The estimator's attribute, if there is an estimator and it has one."""
        return getattr(self.estimator, name, default)


def read_size(size: Any, rank: int, name: str) -> Shape:
    """One positive int for each spatial axis."""
    rules.check_values({name: size}, {name: rules.SIZE})
    if np.size(size) not in (1, rank):
        raise ValueError(f"{name}={size} must be an int, or one for each of {rank} spatial axes.")
    return per_axis(size, rank)


def _is_stack(dictionaries: Any) -> bool:
    """Whether this holds one dictionary for each layer, as opposed to the atoms of one."""
    if not isinstance(dictionaries, list | tuple) or not dictionaries:
        return False
    shapes = [np.shape(entry) for entry in dictionaries]
    are_arrays = all(hasattr(entry, "shape") for entry in dictionaries)
    return len(shapes[0]) > 1 and (are_arrays or len(set(shapes)) > 1)


def read_model(model: Any, channel_axis: int | None, stride: Any) -> Stack:
    """Validate one dictionary, a list of them, or a fitted estimator."""
    estimator = model if isinstance(model, BaseEstimator) else None
    if estimator is not None:
        if not isinstance(estimator, ConvSparseCoder | LayeredEstimator):
            raise ValueError(
                f"{type(estimator).__name__} is no convolutional sparse model. Pass dictionaries, "
                "a ConvSparseCoder or a layered estimator."
            )
        check_is_fitted(estimator)
        if channel_axis is not None or not np.array_equal(stride, 1):
            raise ValueError("An estimator brings its own channel_axis and stride. Leave them out.")
        model, channel_axis = estimator.components_, estimator.channel_axis
        stride = getattr(estimator, "strides_", 1)
    rules.check_values({"channel_axis": channel_axis})
    if not _is_stack(model):
        model, stride = [model], [stride]
    atoms = [
        read_atoms(layer, 0 if i else channel_axis, f"dictionary {i + 1}")
        for i, layer in enumerate(model)
    ]
    rank = atoms[0].ndim - 2
    strides = [read_size(step, rank, "stride") for step in per_layer(stride, len(atoms), "stride")]
    dtype = np.result_type(*atoms)
    result = Stack([a.astype(float) for a in atoms], strides, channel_axis, dtype, estimator)
    for i in range(1, len(atoms) if result.setting("link_") is None else 0):
        if (atoms[i].ndim - 2, atoms[i].shape[1]) != (rank, len(atoms[i - 1])):
            raise ValueError(
                f"Dictionary {i + 1} has shape {atoms[i].shape}, but must be (n_atoms, "
                f"{len(atoms[i - 1])}, *atom) with {rank} spatial axes. Check channel_axis."
            )
    return result


def read_plain_model(model: Any, channel_axis: int | None, stride: Any) -> Stack:
    """`read_model`, for what is only defined when ``Γ_{i−1} = D_i Γ_i``."""
    result = read_model(model, channel_axis, stride)
    if len(result.atoms) > 1 and result.setting("link_") is not None:
        raise ValueError(
            "This estimator splits signs and pools between its layers, so they do not multiply to "
            "one dictionary. Use the plain layered model."
        )
    return result
