"""What all the estimators share."""

from collections.abc import Callable, Container
from functools import partial, wraps
from typing import Any, ClassVar, cast

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from .._inputs.containers import refuse_bare_sample
from .._inputs.parameters import (
    Rule,
    check_values,
    default_parameters,
    is_same_value,
    widen_integers,
)
from .._inputs.reading import check_atoms_match, check_signal_shape, read_signals, refuse_unobserved
from .._inputs.signals import Signals
from .._ops.geometry import Shape
from .._ops.threads import Mapper, Progress
from .jobs import map_batches, progress


def all_or_nothing[Method: Callable[..., Any]](fit: Method) -> Method:
    """Check the parameters, and undo a fit that fails or is interrupted.

    The fit must bind new attributes, never write into old arrays.
    """

    @wraps(fit)
    def guarded(self: SignalEstimator, *args: Any, **kwargs: Any) -> Any:
        self._check_parameters()
        before = dict(vars(self))
        try:
            fitted = fit(self, *args, **kwargs)
        except BaseException:
            self.__dict__ = before
            raise
        self._remember_parameters()
        return fitted

    return cast(Method, guarded)


class SignalEstimator(TransformerMixin, BaseEstimator):
    """Reads samples of 1 to 3 spatial axes, and remembers what ``fit`` saw."""

    _rules: ClassVar[dict[str, Rule]]
    _built_in: ClassVar[tuple[str, ...]]  # the parameters that `fit` builds into the model
    channel_axis: int | None
    signal_shape: Shape | None
    random_state: Any
    nan_policy: str | None = None  # a parameter only where NaN can be left out

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = self.nan_policy == "omit"
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def _store_parameters(self, arguments: dict[str, Any]) -> None:
        """Keep the arguments of ``__init__`` under their own names, as scikit-learn asks."""
        self.__dict__.update({name: value for name, value in arguments.items() if name != "self"})

    def _check_parameters(self) -> None:
        values = {name: getattr(self, name) for name in default_parameters(self)}
        check_values(values, self._rules)
        self.__dict__.update({name: widen_integers(value) for name, value in values.items()})

    def _built_in_values(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in ("channel_axis", *self._built_in)}
        if inner := getattr(values.get("estimator"), "get_params", None):
            values |= {f"estimator__{name}": value for name, value in inner().items()}
        return values

    def _remember_parameters(self) -> None:
        self._fitted_with = self._built_in_values()

    def _refuse_changes(self, allowed: Container[str] = ()) -> None:
        """A parameter applies from the next call on, or else that call asks for a new fit."""
        now = self._built_in_values()
        for name, old in getattr(self, "_fitted_with", {}).items():
            if name not in allowed and not is_same_value(old, now.get(name)):
                raise ValueError(
                    f"{name} has changed since fit, which built it into the model. Call fit "
                    "again, or set it back."
                )

    def _check_fitted(self, allowed: Container[str] = ()) -> None:
        check_is_fitted(self)
        self._check_parameters()
        self._refuse_changes(allowed)

    def _read_first(self, X: Any) -> Signals:
        """Validate the data of a new fit, and forget the old fit."""
        signals = self._read_unfitted(X)
        if self.signal_shape is not None:
            check_signal_shape(signals, self.signal_shape)
        elif not signals.is_list and signals is not X:
            refuse_bare_sample(X, signals.stacks[0])
        for name in [name for name in vars(self) if name.endswith(("_", "_fitted_with"))]:
            delattr(self, name)
        if signals.is_flat:
            validate_data(self, self._as_table(X, signals), skip_check_array=True)
        for number, table in enumerate(self._channel_tables(X)):
            validate_data(self, table, reset=number == 0, skip_check_array=True)
            self.__dict__.pop("n_features_in_", None)  # which is the width of flat samples
        self.n_channels_, self.n_spatial_axes_ = signals.n_channels, signals.rank
        self.spatial_shape_ = signals.shape
        return signals

    def _read(self, X: Any, may_change: Container[str] = ()) -> Signals:
        """Validate data against the fit."""
        self._check_fitted(may_change)
        for table in self._channel_tables(X) if hasattr(self, "feature_names_in_") else []:
            validate_data(self, table, reset=False, skip_check_array=True)
        if hasattr(self, "n_features_in_") and hasattr(X, "columns"):
            validate_data(self, X, reset=False, skip_check_array=True)  # names before values
        signals = self._read_unfitted(X)
        if hasattr(self, "n_features_in_") and signals.is_flat and not hasattr(X, "columns"):
            validate_data(self, self._as_table(X, signals), reset=False, skip_check_array=True)
        fitted_shape = (0, self.n_channels_, *[0] * self.n_spatial_axes_)
        check_atoms_match(signals, fitted_shape, "the data given to fit")
        return signals

    def _read_unfitted(self, X: Any) -> Signals:
        if isinstance(X, Signals):  # from `PatchDenoiser`
            return X
        signals = read_signals(X, self.channel_axis, self.signal_shape, self.nan_policy)
        if self.nan_policy == "omit":
            refuse_unobserved(signals)
        return signals

    def _channel_tables(self, X: Any) -> list[Any]:
        """The samples that are tables with a named column for each channel."""
        has_columns = isinstance(X, list | tuple) and self.channel_axis in (1, -1)
        return [sample for sample in X if hasattr(sample, "columns")] if has_columns else []

    @staticmethod
    def _as_table(X: Any, signals: Signals) -> Any:
        stack = signals.stacks[0]
        return X if hasattr(X, "columns") else np.broadcast_to(0, (len(stack), stack[0].size))

    def _new_rng(self) -> np.random.Generator:
        if isinstance(self.random_state, np.random.RandomState):
            return np.random.default_rng(self.random_state.randint(2**31))
        return np.random.default_rng(self.random_state)

    @property
    def _given_max_iter(self) -> int | None:
        """None for ``"auto"``, which each estimator resolves in its own way."""
        return None if isinstance(self.max_iter, str) else self.max_iter

    @property
    def _given_tol(self) -> float | None:
        return None if isinstance(self.tol, str) else self.tol

    def _mapper(self, label: str | None = None) -> Mapper:
        """Maps over ``n_jobs``; with a label, under a progress bar if ``verbose``."""
        return partial(map_batches, n_jobs=self.n_jobs, label=label if self.verbose else None)

    def _learning_mapper(self) -> Mapper:
        """For rounds over the same batches, which a cluster is then sent only once."""
        return partial(map_batches, n_jobs=self.n_jobs, sent={})

    def _progress(self, label: str) -> Progress:
        return partial(progress, label=label if self.verbose else None)

    def _training_shape(self) -> Shape:
        check_is_fitted(self)
        if self.spatial_shape_ is None:
            raise ValueError(
                "The samples given to fit differ in size, so the output has no fixed width. "
                "Fit on samples of one size."
            )
        return self.spatial_shape_
