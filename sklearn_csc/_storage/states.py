"""What is stored of each estimator besides its parameters, and under which names.

The names on the left are the format. The attributes on the right may be renamed freely.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from sklearn import config_context
from sklearn.base import BaseEstimator

State = dict[str, Any]


class Converted(NamedTuple):
    """An attribute that is stored in another form than it is held in."""

    attribute: str
    store: Callable[[Any], Any]
    restore: Callable[[Any], Any]


def name_fields(fields: tuple[str, ...], value: Any) -> Any:
    """A tuple, or each in a list, as a dict, so that its order is no part of the format."""
    if isinstance(value, list):
        return [name_fields(fields, part) for part in value]
    return None if value is None else dict(zip(fields, value, strict=True))


def _order_fields(fields: tuple[str, ...], value: Any) -> Any:
    if isinstance(value, list):
        return [_order_fields(fields, part) for part in value]
    if value is None:
        return None
    if set(value) != set(fields):
        raise ValueError(f"it holds a record of {sorted(value)} in place of {sorted(fields)}")
    return tuple(value[field] for field in fields)


def _records(attribute: str, fields: tuple[str, ...]) -> Converted:
    return Converted(attribute, partial(name_fields, fields), partial(_order_fields, fields))


# The fields of the tuples that estimators hold, in the order in which they hold them.
_STATISTICS = ("gradient", "lags")
_BACKGROUND = ("taps", "mixing", "freedom", "contrast", "span", "reach")
_CLUSTERS = ("whitener", "sums")
_BANK = ("n_atoms", "dilation", "is_differenced", "channels")
_PLAN = ("banks", "atom_shape", "stride", "penalty")
_POOLING = ("grids", "cuts", "statistics", "n_signs", "n_rivals", "is_bell", "locality", "evening")
_SUMMARIES = ("knots", "picks", "weights", "thresholds")
_HEAD = ("means", "scales")


def _store_plans(plans: list[tuple[Any, ...]]) -> list[State]:
    return name_fields(_PLAN, [(name_fields(_BANK, banks), *rest) for banks, *rest in plans])


def _restore_plans(plans: list[State]) -> list[tuple[Any, ...]]:
    return [(_order_fields(_BANK, banks), *rest) for banks, *rest in _order_fields(_PLAN, plans)]


def _store_learning(layers: list[tuple[float, Any]]) -> list[State]:
    """A layer learns a list of clusters, or by the lasso, or not at all if its atoms are given."""
    return [
        {
            "scale": scale,
            "clusters": name_fields(_CLUSTERS, past) if isinstance(past, list) else None,
            "statistics": name_fields(_STATISTICS, past) if isinstance(past, tuple) else None,
        }
        for scale, past in layers
    ]


def _restore_learning(layers: list[State]) -> list[tuple[float, Any]]:
    return [
        (scale, _order_fields(_CLUSTERS, clusters) or _order_fields(_STATISTICS, statistics))
        for scale, clusters, statistics in _order_fields(
            ("scale", "clusters", "statistics"), layers
        )
    ]


Declaration = dict[str, str | Converted]

_TRANSFORMER: Declaration = {
    "output_config": "_sklearn_output_config",
    "n_features_in": "n_features_in_",
    "feature_names_in": "feature_names_in_",
}
_SIGNALS: Declaration = {
    **_TRANSFORMER,
    "n_channels": "n_channels_",
    "n_spatial_axes": "n_spatial_axes_",
    "spatial_shape": "spatial_shape_",
    "components": "components_",
    "n_iter": "n_iter_",
}
_LAYERS: Declaration = {
    **_SIGNALS,
    "beta": "beta_",
    "thresholds": "thresholds_",
    "spreads": "spreads_",
    "strides": "strides_",
    "link": "link_",
    "whiten": "whiten_",
    "baseline": "baseline_",
    "baseline_size": "baseline_size_",
    "flat_input": "flat_input_",
    "plans": Converted("plans_", _store_plans, _restore_plans),
    "poolings": _records("poolings_", _POOLING),
    "invariance": "invariance_",
    "channel_scales": "channel_scales_",
    "summaries": _records("summaries_", _SUMMARIES),
}

STATES: dict[str, Declaration] = {
    "ConvSparseCoder": {
        **_SIGNALS,
        "beta": "beta_",
        "scale": "scale_",
        "peak": "peak_",
        "flat_input": "flat_input_",
        "objective_history": "objective_history_",
        "n_positions_seen": "n_positions_seen_",
        "statistics": _records("statistics_", _STATISTICS),
        "background": _records("background_", _BACKGROUND),
        "by_events": "by_events_",
        "psf": "psf_",
        "l1_ratio": "l1_ratio_",
        "ridge": "ridge_",
        "delta": "delta_",
    },
    "LayeredThresholdingTransformer": {
        **_LAYERS,
        "n_positions_seen": "n_positions_seen_",
        "learning_state": Converted("learning_state_", _store_learning, _restore_learning),
    },
    "LayeredThresholdingClassifier": {
        **_LAYERS,
        "classes": "classes_",
        "coef": "coef_",
        "intercept": "intercept_",
        "objective_history": "objective_history_",
        "validation_losses": "validation_losses_",
        "kept_start": "kept_start_",
        "head": _records("head_", _HEAD),
        "moments": "moments_",
        "n_updates": "n_updates_",
    },
    "GradientFlowDenoiser": {
        **_SIGNALS,
        "mixing": "mixing_",
        "polynomials": "polynomials_",
        "data_weights": "data_weights_",
        "coarse_scales": "coarse_scales_",
        "guide": "guide_",
        "shipped": "shipped_",
        "noise_std": "noise_std_",
        "channel_noise": "channel_noise_",
        "objective_history": "objective_history_",
        "n_positions_seen": "n_positions_seen_",
    },
    "PatchDenoiser": {
        **_SIGNALS,
        "estimator": "estimator_",
        "patch_shape": "patch_shape_",
        "noise_std": "noise_std_",
        "channel_noise": "channel_noise_",
    },
    # scikit-learn's own. The tests notice a release that gives them another attribute.
    "SparseCoder": {**_TRANSFORMER, "n_components": "n_components_"},
    "DictionaryLearning": {
        **_TRANSFORMER,
        "components": "components_",
        "n_iter": "n_iter_",
        "error": "error_",
    },
    "MiniBatchDictionaryLearning": {
        **_TRANSFORMER,
        "components": "components_",
        "n_iter": "n_iter_",
        "n_steps": "n_steps_",
        "n_components": "_n_components",
        "fit_algorithm": "_fit_algorithm",
        "batch_size": "_batch_size",
        "random_state": "_random_state",
        "code_products": "_A",
        "data_products": "_B",
        "ewa_cost": "_ewa_cost",
        "ewa_cost_min": "_ewa_cost_min",
        "no_improvement": "_no_improvement",
    },
}

# Any estimator may hold what `set_fit_request` and its like were told. scikit-learn keeps that in
# a private class, so it is read and set through the public methods.
_REQUESTS = "metadata_requests"
_ROUTED_METHODS = (
    "fit",
    "partial_fit",
    "transform",
    "inverse_transform",
    "predict",
    "predict_proba",
    "decision_function",
    "score",
)


def declared_name(kind: type) -> str:
    """The name under which a class's state is declared: a subclass has that of its parent."""
    for parent in kind.__mro__:
        if parent.__name__ in STATES:
            return parent.__name__
    raise ValueError(f"No stored state is declared for {kind.__name__}")


def _entries(estimator: BaseEstimator) -> dict[str, Converted]:
    return {
        name: Converted(entry, _as_it_is, _as_it_is) if isinstance(entry, str) else entry
        for name, entry in STATES[declared_name(type(estimator))].items()
    }


def _as_it_is(value: Any) -> Any:
    return value


def get_state(estimator: BaseEstimator) -> State:
    """The declared attributes that the estimator has, under their stored names."""
    held = vars(estimator)
    state = {
        name: entry.store(held[entry.attribute])
        for name, entry in _entries(estimator).items()
        if entry.attribute in held
    }
    if requests := _get_requests(estimator):
        state[_REQUESTS] = requests
    return state


def set_state(estimator: BaseEstimator, state: State) -> None:
    """Give a new estimator what `get_state` took."""
    entries = _entries(estimator)
    if unknown := [name for name in state if name not in entries and name != _REQUESTS]:
        raise ValueError(
            f"it gives {type(estimator).__name__} unknown state, {', '.join(map(repr, unknown))}"
        )
    for name, entry in entries.items():
        if name in state:
            # Not setattr: in older scikit-learn, some of these are read-only properties.
            vars(estimator)[entry.attribute] = entry.restore(state[name])
    _set_requests(estimator, state.get(_REQUESTS, {}))


def _get_requests(estimator: BaseEstimator) -> dict[str, State]:
    routing, chosen = estimator.get_metadata_routing(), {}
    for method in _ROUTED_METHODS:
        requests = getattr(routing, method).requests
        if aliases := {name: alias for name, alias in requests.items() if alias is not None}:
            chosen[method] = aliases
    return chosen


def _set_requests(estimator: BaseEstimator, requests: dict[str, State]) -> None:
    for method, aliases in requests.items():
        if method not in _ROUTED_METHODS:
            raise ValueError(f"it requests metadata for an unknown method, {method!r}")
        with config_context(enable_metadata_routing=True):
            getattr(estimator, f"set_{method}_request")(**aliases)
