"""The four guarantees, each as a step from one layer's error to the next one's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ._premises import Premises
from ._records import Certificate, LayerCertificate

_ROUNDING = 1e-9  # a strict inequality must hold by more than this
_SOFT_SHARE = 0.01  # of the interval: soft thresholding's error grows with β
_NOISELESS_BETA = 1e-4  # of the smallest amplitude: the lasso needs a penalty above 0

Betas = tuple[float, float] | None  # the least and the greatest over a layer's atoms
Guarantee = Callable[[Premises, float, float | None], LayerCertificate]


def _record(layer: Premises, sparsity_bound: float, *rest: Any) -> LayerCertificate:
    return LayerCertificate(layer.number, layer.coherence, layer.stripe, sparsity_bound, *rest)


def _sparsity_bound(coherence: float, divisor: int, headroom: float = 1.0) -> float:
    """``(1 + headroom/μ) / divisor``."""
    ratio = headroom / coherence if coherence else math.inf if headroom > 0 else -math.inf
    return (1 + ratio) / divisor


def _holds(layer: Premises, bound: float) -> bool:
    return layer.stripe < bound - _ROUNDING


def _outside(beta: float, low: float, high: float) -> str:
    return (
        f"beta={beta:.3g} lies outside the admissible interval ({low:.3g}, {high:.3g}); "
        'beta="auto" chooses within it'
    )


def stability(layer: Premises, error: float, beta: float | None) -> LayerCertificate:
    """Two codes that are this sparse differ by no more than their signals do, times a gain."""
    if not _holds(layer, bound := _sparsity_bound(layer.coherence, 2)):
        return _record(layer, bound)
    error /= math.sqrt(1 - (2 * layer.stripe - 1) * layer.coherence)
    record = _record(layer, bound)
    return replace(record, error_bound=error, entry_bound=error, exact_support=not error)


def thresholding(
    layer: Premises, error: float, beta: float | None, shrinks: bool
) -> LayerCertificate:
    """β must part the largest response off the support from the smallest on it."""
    leak = layer.coherence * layer.largest  # from one neighbour
    bound = _sparsity_bound(layer.coherence, 2, (layer.smallest - 2 * error) / layer.largest)
    if not _holds(layer, bound):
        return _record(layer, bound)
    deviation = error + (layer.stripe - 1) * leak
    low, high = deviation + leak, layer.smallest - deviation
    if beta is None:
        beta = low + (high - low) * (_SOFT_SHARE if shrinks else 0.5)
    entry = deviation + shrinks * beta
    objection = "" if low < beta < high else _outside(beta, low, high)
    error = math.sqrt(layer.patch) * entry
    return _record(layer, bound, objection, (low, high), beta, error, entry, True)


def basis_pursuit(
    layer: Premises, error: float, beta: float | None, is_noisy: bool, nonnegative: bool
) -> LayerCertificate:
    """The lasso on the true support is the lasso, if no other atom's correlation reaches β.

    On that support entries move by at most ``gain·(ε + β)``, with ``gain = 1/(1 − (s − 1)μ)``, so
    other atoms see at most ``ε + sμ·gain·(ε + β)``. Below ``⅓(1 + 1/μ)`` the gain is under 1.5,
    which at ``β = 4ε`` gives the bound ``7.5ε``.
    """
    if not _holds(layer, bound := _sparsity_bound(layer.coherence, 3 if is_noisy else 2)):
        return _record(layer, bound)
    if is_noisy:
        gain, low = 1.5, 4 * error
        beta = low if beta is None else beta
        is_admissible = beta >= low
    else:  # the only error is the shrinkage of the layers before
        gain = 1 / (1 - (layer.stripe - 1) * layer.coherence)
        share = layer.stripe * layer.coherence * gain
        low = error * (1 + share) / (1 - share)
        if beta is None:
            beta = max(1.25 * low, _NOISELESS_BETA * layer.smallest)
        is_admissible = beta > low
    entry = gain * (error + beta)
    is_exact = entry < layer.smallest
    objection = "" if is_admissible else _outside(beta, low, math.inf)
    if nonnegative and not is_exact:  # otherwise the constraint is idle, and the proof stands
        objection = f"an error of {entry:.3g} could push a non-negative code against zero"
    error = math.sqrt(layer.patch) * entry
    return _record(layer, bound, objection, (low, math.inf), beta, error, entry, is_exact)


def chain(
    name: str, rule: Guarantee, layers: list[Premises], error: float, betas: Sequence[Betas] = ()
) -> Certificate:
    """Apply a guarantee to each layer in turn. What follows a failed layer is not certified."""
    records: list[LayerCertificate] = []
    for i, layer in enumerate(layers):
        reasons = list(layer.objections)
        if all(records):
            extremes = (betas[i] if betas else None) or (None, None)
            least, record = (rule(layer, error, b) for b in extremes)  # errors grow with β
            if not _holds(layer, record.sparsity_bound):
                noise = f" and an input error of {error:.3g}" if error and betas else ""
                reasons.append(
                    f"its stripe sparsity {layer.stripe} is not below {record.sparsity_bound:.3g},"
                    f" the bound for a coherence of {layer.coherence:.3g}{noise}"
                )
            reasons.append(record.reason or least.reason)
        else:
            record = _record(layer, math.nan)
            reasons.append(f"it builds on layer {i}")
        if reason := ", and ".join(filter(None, reasons)):
            record = _record(layer, record.sparsity_bound, reason, record.beta_interval)
        records.append(record)
        error = record.error_bound or 0.0
    return Certificate(name, tuple(records))
