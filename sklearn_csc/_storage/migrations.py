"""From format 1, which held ``vars(estimator)``, to the named state of format 2.

The old names are spelled out here, and not taken from `states`, because old files never change.
"""

import copy
from collections.abc import Callable

from .states import State, name_fields


def _fitted(names: str) -> dict[str, str]:
    """Public attributes, which lose their trailing underscore."""
    return {f"{name}_": name for name in names.split()}


_TRANSFORMER = {
    "_sklearn_output_config": "output_config",
    **_fitted("n_features_in feature_names_in"),
}
_SIGNALS = _TRANSFORMER | _fitted("n_channels n_spatial_axes spatial_shape components n_iter")
_LAYERS = _SIGNALS | _fitted(
    "beta thresholds spreads strides link whiten baseline baseline_size flat_input plans pooling"
)
_DENOISERS = _SIGNALS | _fitted("noise_std channel_noise")

# For each class, the attributes of format 1 and their stored names.
_NAMES = {
    "ConvSparseCoder": _SIGNALS
    | _fitted("beta scale peak flat_input objective_history n_positions_seen statistics"),
    "LayeredThresholdingTransformer": _LAYERS | _fitted("n_positions_seen learning_state"),
    "LayeredThresholdingClassifier": _LAYERS
    | _fitted("classes coef intercept objective_history validation_losses"),
    "GradientFlowDenoiser": _DENOISERS
    | _fitted("mixing polynomials data_weights objective_history n_positions_seen"),
    "PatchDenoiser": _DENOISERS | _fitted("estimator patch_shape"),
    "SparseCoder": _TRANSFORMER | _fitted("n_components"),
    "DictionaryLearning": _TRANSFORMER | _fitted("components n_iter error"),
    "MiniBatchDictionaryLearning": {
        **_TRANSFORMER,
        **_fitted("components n_iter n_steps"),
        "_n_components": "n_components",
        "_fit_algorithm": "fit_algorithm",
        "_batch_size": "batch_size",
        "_random_state": "random_state",
        "_A": "code_products",
        "_B": "data_products",
        "_ewa_cost": "ewa_cost",
        "_ewa_cost_min": "ewa_cost_min",
        "_no_improvement": "no_improvement",
    },
}

# State that format 1 lacks, with the values under which a fitted model gives its old results.
_PLAIN_LAYERS: State = {
    "poolings": [],
    "invariance": None,
    "channel_scales": None,
    "summaries": None,
}
_NEW_STATE: dict[str, State] = {
    "LayeredThresholdingTransformer": _PLAIN_LAYERS,
    "LayeredThresholdingClassifier": _PLAIN_LAYERS
    | {"kept_start": False, "head": None, "moments": {}, "n_updates": 3000},
    "ConvSparseCoder": {"background": None, "by_events": False}
    | {"psf": None, "l1_ratio": 1.0, "ridge": 0.0, "delta": None},
    "GradientFlowDenoiser": {"coarse_scales": [], "guide": [], "shipped": {}},
}


def _coder(parameters: State, state: State) -> None:
    if "statistics" in state:
        state["statistics"] = name_fields(("gradient", "lags"), state["statistics"])


def _layers(parameters: State, state: State) -> None:
    for index, (n_atoms, atom_shape, stride, penalty, dilations) in enumerate(
        state.get("plans", [])
    ):
        bank = {"n_atoms": n_atoms, "is_differenced": False, "channels": None}
        banks = [{**bank, "dilation": dilation} for dilation in dilations]
        fields = ("banks", "atom_shape", "stride", "penalty")
        state["plans"][index] = name_fields(fields, (banks, atom_shape, stride, penalty))
    if pooling := state.pop("pooling", None):
        grids, cuts, sums_only, n_signs = pooling
        statistics = ("mean",) if sums_only else ("mean", "active", "peak")
        old = {"grids": grids, "cuts": cuts, "statistics": statistics, "n_signs": n_signs}
        state["poolings"] = [
            old | {"n_rivals": 1, "is_bell": False, "locality": 1.0, "evening": 0.0}
        ]


def _layered_transformer(parameters: State, state: State) -> None:
    _layers(parameters, state)
    for index, (scale, past) in enumerate(state.get("learning_state", [])):
        clusters, statistics = (past, None) if isinstance(past, list) else (None, past)
        state["learning_state"][index] = {
            "scale": scale,
            "clusters": name_fields(("whitener", "sums"), clusters),
            "statistics": name_fields(("gradient", "lags"), statistics),
        }


# Each changes the parameters and the renamed state in place, of a fitted or an unfitted model.
_CHANGES: dict[str, Callable[[State, State], None]] = {
    "ConvSparseCoder": _coder,
    "LayeredThresholdingTransformer": _layered_transformer,
    "LayeredThresholdingClassifier": _layers,
}


def from_format_1(name: str, parameters: State, attributes: State) -> tuple[State, State, State]:
    """The parameters and state in format 2, and any attributes that the user had added."""
    names, parameters = _NAMES[name], dict(parameters)
    state = {names[key]: value for key, value in attributes.items() if key in names}
    added = {key: value for key, value in attributes.items() if key not in names}
    if "n_channels" in state:  # every fit sets it
        state |= copy.deepcopy(_NEW_STATE.get(name, {}))
    if name in _CHANGES:
        _CHANGES[name](parameters, state)
    return parameters, state, added
