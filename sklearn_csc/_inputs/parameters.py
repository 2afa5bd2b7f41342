"""Rules for parameter values. scikit-learn's own are private."""

import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from typing import Any

import joblib
import numpy as np

from .limits import MAX_ATOMS


@dataclass(frozen=True)
class Rule:
    accepts: Callable[[Any], Any]
    description: str

    def __or__(self, other: Rule) -> Rule:
        return Rule(
            lambda value: self.accepts(value) or other.accepts(value),
            f"{self.description} or {other.description}",
        )


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool) and math.isfinite(value)  # type: ignore[arg-type]


def _is_transformer(value: Any) -> bool:
    has_methods = all(hasattr(value, name) for name in ("get_params", "fit", "transform"))
    return has_methods and not isinstance(value, type)


def is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def one_of(*options: str | None) -> Rule:
    return Rule(
        lambda value: isinstance(value, str | None) and value in options,
        " or ".join(map(repr, options)),
    )


def instance_of(kind: Any, description: str) -> Rule:
    return Rule(lambda value: isinstance(value, kind), description)


def count_up_to(limit: int) -> Rule:
    return Rule(
        lambda value: _is_number(value, Integral) and 1 <= value <= limit,
        f"an int from 1 to {limit:,}",
    )


def sequence_of(rule: Rule) -> Rule:
    return Rule(
        lambda value: is_sequence(value) and len(value) and all(map(rule.accepts, value)),
        f"a sequence of which each entry is ({rule.description})",
    )


AUTO, NONE = one_of("auto"), one_of(None)
COUNT = Rule(lambda value: _is_number(value, Integral) and value >= 1, "an int of at least 1")
ATOM_COUNT = count_up_to(MAX_ATOMS)
NONNEGATIVE = Rule(lambda value: _is_number(value, Real) and value >= 0, "a number of at least 0")
POSITIVE = Rule(lambda value: _is_number(value, Real) and value > 0, "a number above 0")
FRACTION = Rule(lambda value: _is_number(value, Real) and 0 <= value < 1, "a number in [0, 1)")
SHARE = Rule(lambda value: _is_number(value, Real) and 0 < value <= 1, "a number in (0, 1]")
FLAG = instance_of(bool | np.bool_, "True or False")
ARRAY = Rule(is_sequence, "an array")
PATH = instance_of(str | os.PathLike, "a path")
POSITIVE_PAIR = Rule(
    lambda pair: sequence_of(POSITIVE).accepts(pair) and len(pair) == 2, "a pair of numbers above 0"
)
AMPLITUDE_RANGE = Rule(
    lambda pair: POSITIVE_PAIR.accepts(pair) and pair[0] <= pair[1],
    "a pair (smallest, largest) of numbers above 0",
)
TRANSFORMER = Rule(_is_transformer, "an instance of a scikit-learn transformer")
SIZE = COUNT | sequence_of(COUNT)

SHARED_RULES = {
    "channel_axis": Rule(
        lambda value: value is None or (_is_number(value, Integral) and -4 <= value < 4),
        "None or an axis (counted within one sample)",
    ),
    "signal_shape": NONE | sequence_of(COUNT),
    "boundary": one_of("zero", "circular"),
    "baseline": one_of("auto", None),
    "beta_scale": one_of("relative", "absolute"),
    "noise_std": AUTO | NONNEGATIVE | ARRAY,
    "nan_policy": one_of("raise", "omit"),
    "max_iter": AUTO | COUNT,
    "n_jobs": NONE | Rule(lambda value: _is_number(value, Integral) and value, "a non-zero int"),
    "verbose": FLAG | NONNEGATIVE,
    "random_state": NONE
    | Rule(lambda value: _is_number(value, Integral) and value >= 0, "an int of at least 0")
    | instance_of(np.random.RandomState | np.random.Generator, "a NumPy random generator"),
}


def check_values(values: Mapping[str, Any], rules: Mapping[str, Rule] = SHARED_RULES) -> None:
    """Raise for the first value that breaks its rule."""
    for name, value in values.items():
        rule = rules.get(name) or SHARED_RULES[name]
        if not rule.accepts(value):
            raise ValueError(f"{name} must be {rule.description}; got {value!r}.")


def per_layer(value: Any, n_layers: int, name: str) -> list[Any]:
    """One value for each layer."""
    if not is_sequence(value):
        return [value] * n_layers
    if len(value) != n_layers:
        raise ValueError(
            f"{name} has {len(value)} entries, but the model has {n_layers} "
            f"layer{'s' * (n_layers > 1)}. Give one value, or one for each layer."
        )
    return list(value)


def check_agrees(name: str, value: Any, found: Any, source: str) -> None:
    """Refuse a size that contradicts the one found in given atoms."""
    if isinstance(value, str):
        return
    if np.size(value) not in (1, np.size(found)) or np.any(np.not_equal(value, found)):
        raise ValueError(f'{name}={value}, but {source} has {found}. Leave it at "auto".')


def is_same_value(one: Any, other: Any) -> bool:
    """Whatever containers hold them."""
    if one is other:
        return True
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return np.array_equal(one, other)
    if is_sequence(one) and is_sequence(other):
        return len(one) == len(other) and all(map(is_same_value, one, other, strict=True))
    if np.isscalar(one) and np.isscalar(other):
        return bool(one == other)
    return joblib.hash(one) == joblib.hash(other)


def widen_integers(value: Any) -> Any:
    """Sizes are multiplied, which overflows NumPy's narrow integers. Other values stay."""
    if isinstance(value, list | tuple) and any(isinstance(entry, np.integer) for entry in value):
        return type(value)(map(widen_integers, value))
    return int(value) if isinstance(value, np.integer) else value


@cache
def _defaults(kind: type) -> dict[str, Any]:
    return {name: entry.default for name, entry in inspect.signature(kind).parameters.items()}


def default_parameters(model: Any) -> dict[str, Any]:
    """Those of this package's own class, whatever a subclass adds or leaves out."""
    kinds = type(model).__mro__
    return _defaults(next(kind for kind in kinds if kind.__module__.startswith("sklearn_csc.")))


def refuse_ignored(model: Any, names: Iterable[str], reason: str) -> None:
    """Raise if one of these parameters was set, although it would have no effect."""
    defaults = default_parameters(model)
    for name in names:
        value = getattr(model, name)
        if np.ndim(value) or value != defaults[name]:
            raise ValueError(f"{name} has no effect {reason}. Leave it at its default.")
