"""Asking whether a recovery is guaranteed, and for which β. The conditions are only sufficient."""

import math
from functools import partial
from typing import Any

import numpy as np

from .._inputs import parameters as rules
from .._inputs.parameters import per_layer
from . import _guarantees as guarantees
from ._model import Stack, read_model
from ._premises import Premises, read_noise, read_premises
from ._records import Certificate

_CODER_PURSUITS = {"threshold": "thresholding", "lasso": "basis_pursuit"}
_RULES = {
    "beta": rules.NONE | rules.AUTO | rules.NONNEGATIVE,
    "threshold": rules.one_of("soft", "hard", "nonnegative"),
}


def _own_threshold(model: Stack) -> str:
    return model.setting("threshold", "nonnegative" if model.setting("positive") else "soft")


def _read_betas(beta: Any, model: Stack, pursuit: str) -> list[guarantees.Betas]:
    """Each layer's least and greatest β, or None where the guarantee is to choose."""
    own = model.setting("pursuit") or _CODER_PURSUITS.get(model.setting("algorithm"))
    if beta is None and own == pursuit:
        if np.size(model.setting("channel_scales_")) > 1:
            raise ValueError(
                "This estimator rescales its channels, so its thresholds do not act on these "
                'atoms as they stand. Fit it with features="plain", or pass beta.'
            )
        # Where each atom has its own threshold, beta_ is only their median.
        used = model.setting("thresholds_") or np.ravel(model.setting("beta_"))
        return [(float(np.min(values)), float(np.max(values))) for values in used]
    values = per_layer(beta, len(model.atoms), "beta")
    for value in values:
        rules.check_values({"beta": value}, _RULES)
    return [None if isinstance(b, str | None) else (float(b), float(b)) for b in values]


def _require_amplitudes(layers: list[Premises], purpose: str) -> None:
    if any(math.isnan(layer.smallest) for layer in layers):
        raise ValueError(
            f"The amplitudes of the codes are needed {purpose}. Pass the code maps, or "
            "CodeProfile(stripe_sparsity, amplitude_range)."
        )


def certify_uniqueness(
    model: Any, codes: Any, *, channel_axis: int | None = None, stride: Any = 1
) -> Certificate:
    """Certify that no other representation of the same signal is as sparse.

    That holds if ``s_i < ½(1 + 1/μ_i)`` at every layer.

    Parameters
    ----------
    model : array, list of arrays, or a fitted estimator
        One dictionary laid out like a sample, or a list whose later ones are (K_i, K_{i-1}, *atom).
    codes : array, CodeProfile, int, or a list with one for each layer
        The true code maps of one sample or of several, bounds on them, or a stripe sparsity λ.
        Bounds assume an input at least twice as large as the atoms.
    channel_axis : int or None, default=None
        The axis of the channels, within one atom of the first layer. An estimator has its own.
    stride : int or sequence, default=1
        One value for all layers, or one entry for each. An estimator has its own.

    Returns
    -------
    certificate : Certificate
        One record for each layer.
    """
    layers = read_premises(read_model(model, channel_axis, stride), codes)
    return guarantees.chain("Uniqueness", guarantees.stability, layers, 0.0)


def certify_stability(
    model: Any, codes: Any, noise: Any = 0.0, *, channel_axis: int | None = None, stride: Any = 1
) -> Certificate:
    """Bound the error of any answer that meets the constraints of the deep coding problem.

    With ``λ_i < ½(1 + 1/μ_i)``, ``ε₀ = ‖E‖₂`` and the other ``ε_i = 0``,
    ``‖Γ_i − Γ̂_i‖₂² ≤ 4‖E‖₂² · Π_{j≤i} 1/(1 − (2λ_j − 1)μ_j)``. Code maps stand for their own
    stripe sparsity, so pass the λ themselves if `solve_dcp` was given larger ones.

    Parameters
    ----------
    model : array, list of arrays, or a fitted estimator
        One dictionary laid out like a sample, or a list whose later ones are (K_i, K_{i-1}, *atom).
    codes : array, CodeProfile, int, or a list with one for each layer
        The true code maps of one sample or of several, bounds on them, or a stripe sparsity λ.
        Bounds assume an input at least twice as large as the atoms.
    noise : float or array, default=0.0
        A bound on ``‖E‖₂``, or the noise ``E`` itself, laid out like one sample or several.
    channel_axis : int or None, default=None
        The axis of the channels, within one atom of the first layer. An estimator has its own.
    stride : int or sequence, default=1
        One value for all layers, or one entry for each. An estimator has its own.

    Returns
    -------
    certificate : Certificate
        One record for each layer.
    """
    stack = read_model(model, channel_axis, stride)
    error = 2 * read_noise(noise, stack, is_local=False)
    layers = read_premises(stack, codes)
    return guarantees.chain("Stability of DCP", guarantees.stability, layers, error)


def certify_thresholding(
    model: Any,
    codes: Any,
    noise: Any = 0.0,
    *,
    threshold: str | None = None,
    beta: Any = None,
    channel_axis: int | None = None,
    stride: Any = 1,
) -> Certificate:
    """Certify that layered thresholding, the forward pass, finds every layer's exact support.

    Layer ``i`` needs ``s·μ·A + ε < β < a − (s − 1)·μ·A − ε``, where ``ε`` bounds the ℓ2,∞ error
    of its input. Its own is ``√p·(ε + (s − 1)·μ·A)``, plus ``√p·β`` unless the threshold is hard.

    Parameters
    ----------
    model : array, list of arrays, or a fitted estimator
        One dictionary laid out like a sample, or a list whose later ones are (K_i, K_{i-1}, *atom).
    codes : array, CodeProfile, or a list with one for each layer
        The true code maps of one sample or of several, or bounds on them with amplitudes.
        Bounds assume an input at least twice as large as the atoms.
    noise : float or array, default=0.0
        A bound on ``‖E‖₂,∞``, or the noise ``E`` itself, laid out like one sample or several.
    threshold : {"soft", "hard", "nonnegative"} or None, default=None
        By default the estimator's, or else ``"soft"``. ``"nonnegative"`` needs non-negative codes,
        and certifies ``[D, −D]`` through the coherence of ``D``.
    beta : float, sequence of float, "auto" or None, default=None
        The absolute values to check. ``"auto"`` chooses admissible ones. None is the estimator's
        own if it runs this pursuit, and otherwise ``"auto"``.
    channel_axis : int or None, default=None
        The axis of the channels, within one atom of the first layer. An estimator has its own.
    stride : int or sequence, default=1
        One value for all layers, or one entry for each. An estimator has its own.

    Returns
    -------
    certificate : Certificate
        One record for each layer.
    """
    stack = read_model(model, channel_axis, stride)
    threshold = _own_threshold(stack) if threshold is None else threshold
    rules.check_values({"threshold": threshold}, _RULES)
    layers = read_premises(stack, codes, is_pursuit=True, nonnegative=threshold == "nonnegative")
    _require_amplitudes(layers, "to place a threshold")
    error, betas = read_noise(noise, stack, is_local=True), _read_betas(beta, stack, "thresholding")
    rule = partial(guarantees.thresholding, shrinks=threshold != "hard")
    return guarantees.chain(f"Layered {threshold} thresholding", rule, layers, error, betas)


def certify_basis_pursuit(
    model: Any,
    codes: Any,
    noise: Any = 0.0,
    *,
    beta: Any = None,
    channel_axis: int | None = None,
    stride: Any = 1,
) -> Certificate:
    """Certify that a lasso at each layer finds no false non-zero, and bound its error.

    Under noise, layer ``i`` needs ``s < ⅓(1 + 1/μ)`` and ``β ≥ 4ε``, where ``ε`` bounds the ℓ2,∞
    error of its input. Each entry is then within ``1.5(ε + β)``, which is ``7.5ε`` at the least β.
    Without noise ``s < ½(1 + 1/μ)`` is enough, and the error vanishes with β. The bounds are for
    the exact minimiser, so give the estimator a small ``tol``.

    Parameters
    ----------
    model : array, list of arrays, or a fitted estimator
        One dictionary laid out like a sample, or a list whose later ones are (K_i, K_{i-1}, *atom).
    codes : array, CodeProfile, int, or a list with one for each layer
        The true code maps of one sample or of several, bounds on them, or a stripe sparsity λ.
        Bounds assume an input at least twice as large as the atoms. Without noise, choosing β needs
        amplitudes.
    noise : float or array, default=0.0
        A bound on ``‖E‖₂,∞``, or the noise ``E`` itself, laid out like one sample or several.
    beta : float, sequence of float, "auto" or None, default=None
        The absolute values to check. ``"auto"`` chooses admissible ones. None is the estimator's
        own if it runs this pursuit, and otherwise ``"auto"``.
    channel_axis : int or None, default=None
        The axis of the channels, within one atom of the first layer. An estimator has its own.
    stride : int or sequence, default=1
        One value for all layers, or one entry for each. An estimator has its own.

    Returns
    -------
    certificate : Certificate
        One record for each layer.
    """
    stack = read_model(model, channel_axis, stride)
    nonnegative = _own_threshold(stack) == "nonnegative"
    layers = read_premises(stack, codes, is_pursuit=True, nonnegative=nonnegative)
    error = read_noise(noise, stack, is_local=True)
    betas = _read_betas(beta, stack, "basis_pursuit")
    if nonnegative:
        _require_amplitudes(layers, "for a non-negative lasso")
    if not error and None in betas:
        _require_amplitudes(layers, "to choose beta without noise")
    rule = partial(guarantees.basis_pursuit, is_noisy=error > 0, nonnegative=nonnegative)
    return guarantees.chain("Layered basis pursuit", rule, layers, error, betas)
