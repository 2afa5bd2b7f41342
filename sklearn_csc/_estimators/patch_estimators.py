"""How `PatchDenoiser` hands ``(n, C, *shape)`` patches to the estimator that it was given."""

from typing import Any

import numpy as np
from sklearn import config_context

from .._inputs.signals import Signals
from .._ops.arrays import channels_back, channels_first
from .base import SignalEstimator


def _as_input(estimator: Any, patches: np.ndarray, channel_axis: int | None) -> np.ndarray:
    if isinstance(estimator, SignalEstimator):
        return channels_back(patches, estimator.channel_axis)
    return channels_back(patches, channel_axis).reshape(len(patches), -1)


def fit_estimator(
    estimator: Any, patches: np.ndarray, channel_axis: int | None, rng: np.random.Generator
) -> Any:
    """Tell the estimator the patches' layout and noise, and fit it to them."""
    settings: dict[str, Any] = {
        name: int(rng.integers(2**31))
        for name, value in estimator.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    }
    is_ours = isinstance(estimator, SignalEstimator)
    if is_ours and estimator.channel_axis is None:
        settings["channel_axis"] = channel_axis
    if "noise_std" in estimator.get_params(deep=False):
        settings["noise_std"] = 1.0
    inputs: Any = _as_input(estimator.set_params(**settings), patches, channel_axis)
    if is_ours and patches.ndim == 5:  # small volumes have the shape of colour photos
        inputs = Signals([patches], estimator.channel_axis, may_be_photos=False)
    with config_context(transform_output="default"):
        estimator.fit(inputs)
    estimator_residuals(estimator, channel_axis, patches[:64])  # a misfit shows now, not later
    return estimator


def _approximate(estimator: Any, inputs: np.ndarray) -> Any:
    """The estimator may be anyone's, so it is asked what it can do, and not what it is."""
    if hasattr(estimator, "reconstruct"):
        return estimator.reconstruct(inputs)
    codes = estimator.transform(inputs)
    if hasattr(estimator, "inverse_transform"):
        return estimator.inverse_transform(codes)
    # Before scikit-learn 1.7, its dictionary learners could not invert.
    atoms = getattr(estimator, "dictionary", getattr(estimator, "components_", None))
    if atoms is None or isinstance(estimator, SignalEstimator):
        return codes
    if getattr(estimator, "split_sign", False):
        codes = np.subtract(*np.hsplit(np.asarray(codes), 2))
    return codes @ atoms


def estimator_residuals(
    estimator: Any, channel_axis: int | None, patches: np.ndarray
) -> np.ndarray:
    """What a fitted estimator's approximation leaves of each patch."""
    inputs = _as_input(estimator, patches, channel_axis)
    with config_context(transform_output="default"):
        outputs = np.asarray(_approximate(estimator, inputs.copy()))  # some work in place
    if outputs.shape != inputs.shape:
        raise ValueError(
            f"estimator turns patches of shape {inputs.shape[1:]} into {outputs.shape[1:]}. It "
            "must give them back, through reconstruct, inverse_transform or transform alone."
        )
    layout = estimator.channel_axis if isinstance(estimator, SignalEstimator) else channel_axis
    return patches - channels_first(outputs.reshape(channels_back(patches, layout).shape), layout)
