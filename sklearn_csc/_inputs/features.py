"""From a layered estimator's parameters and its data to what it measures in the maps."""

from typing import Any

import numpy as np

from .._ops.pooling import Pooling
from .layers import RIVALS
from .parameters import per_layer
from .signals import Signals

_BETA, _COMPETING_BETA = 0.2, 0.03
_CUTS = (0.0, 0.5, 1.2)  # of series, in units of a map's spread
_TABULAR = 8  # values; each position of a shorter series is a cell
_CELLS = {2: 4, 3: 2}  # along each axis, by rank
_IMAGE_CUT, _EVENING = 0.4, 0.7
# The mixtures of summaries for each feature of the maps, by rank. A classifier that standardises
# its input weighs each kind of feature by its number.
MIXTURE_SHARES = (0.25, 0.1, 0.1)


def is_rich(model: Any) -> bool:
    """Whether features follow each sample's scale, and come with its summaries."""
    if model.features != "auto":
        return model.features == "rich"
    is_learned = model.dictionaries is None and model.beta_scale == "relative"
    return is_learned and model.pooling is not None


def choose_betas(beta: Any, depth: int, poolings: list[Pooling]) -> np.ndarray:
    """One for each layer. Atoms that compete need a winner at nearly every position."""
    if isinstance(beta, str):
        beta = _COMPETING_BETA if any(pooling.n_rivals > 1 for pooling in poolings) else _BETA
    return np.array(per_layer(beta, depth, "beta"), float)


def choose_poolings(model: Any, signals: Signals, differentiable: bool) -> list[Pooling]:
    """The features for ``"auto"``, or for the cells that ``pooling`` lists."""
    if model.pooling is None:
        return []
    shortest, is_auto = min(signals.largest_shape), isinstance(model.pooling, str)
    whole = shortest if shortest < _TABULAR else 1
    auto = whole if signals.rank == 1 else min(_CELLS[signals.rank], shortest)
    grids = (auto,) if is_auto else tuple(np.ravel(model.pooling).tolist())
    base = Pooling(grids, n_signs=1 if model.threshold == "nonnegative" else 2)
    if signals.rank > 1:
        rich = base._replace(
            cuts=(0.0 if differentiable else _IMAGE_CUT,), is_bell=True, evening=_EVENING
        )
        return [rich if is_rich(model) else base]
    thirds = (1, 3) if is_auto and whole == 1 else grids
    if differentiable:
        return [base._replace(cuts=_CUTS, grids=thirds if is_rich(model) else grids)]
    if not is_rich(model):
        return [base._replace(cuts=_CUTS, statistics=("mean", "active", "peak"))]
    return [
        base._replace(cuts=_CUTS, statistics=("active", "peak")),
        base._replace(n_rivals=RIVALS),
        base._replace(grids=thirds, statistics=("active",), n_rivals=RIVALS),
    ]
