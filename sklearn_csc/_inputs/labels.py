"""Labels and weights, and one order for labelled samples however they came."""

from typing import Any

import numpy as np
from sklearn.utils import check_array, column_or_1d, compute_class_weight
from sklearn.utils.multiclass import check_classification_targets

from .signals import Signals


def read_labels(y: Any, owner: str) -> np.ndarray:
    if y is None:
        raise ValueError(f"{owner} requires y to be passed, but the target y is None.")
    y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
    check_classification_targets(y)
    return y


def read_weights(sample_weight: Any, n_samples: int) -> np.ndarray:
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(n_samples, 1 if sample_weight is None else sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (n_samples,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {n_samples} samples.")
    if (weights < 0).any():
        raise ValueError("Negative values in sample_weight are not allowed.")
    return weights


def number_labels(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Each label's place among the classes."""
    places = {label: place for place, label in enumerate(classes.tolist())}
    if unknown := {label for label in y.tolist() if label not in places}:
        raise ValueError(
            f"y holds labels that are not among the classes {classes.tolist()}: {sorted(unknown)}. "
            "Name all classes in the first call to partial_fit."
        )
    return np.array([places[label] for label in y.tolist()])


def weigh_classes(
    class_weight: Any, classes: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Each class's factor. Balance is by weight, not by count."""
    if class_weight != "balanced":
        return compute_class_weight(class_weight, classes=classes, y=classes)
    totals = np.bincount(labels, weights)
    return 1 / np.where(totals > 0, totals, 1)


def _fingerprints(batch: np.ndarray) -> np.ndarray:
    """Two numbers for each sample. The first does not depend on any channel's unit or offset."""
    values = np.array(batch, float, order="C").reshape(*batch.shape[:2], -1)
    probe = np.cos(np.arange(1, values[0].size + 1) ** 1.5).reshape(values.shape[1:])
    exact = (values * probe).reshape(len(values), -1).sum(axis=1)
    values -= values.min(axis=2, keepdims=True)
    values *= probe / np.maximum(values.max(axis=2, keepdims=True), np.finfo(float).tiny)
    return np.stack([values.reshape(len(values), -1).sum(axis=1), exact], axis=1)


def merge_repeats(
    signals: Signals, labels: np.ndarray, weights: np.ndarray
) -> tuple[Signals, np.ndarray, np.ndarray]:
    """Samples of some weight, each once and in an order that their values alone decide.

    So a weight of two is a repeated sample, and no copy of a held-out sample is trained on.
    """
    if not weights.any():
        raise ValueError("All weights are zero: at least one sample needs a non-zero weight.")
    prints = np.vstack([_fingerprints(batch) for batch in signals.batches().overviews()])
    keys, rows = np.column_stack([signals.shape_numbers, prints, labels]), np.flatnonzero(weights)
    _, firsts, groups = np.unique(keys[rows], axis=0, return_index=True, return_inverse=True)
    merged = np.bincount(groups.ravel(), weights[rows])
    return signals.select(rows[firsts]), labels[rows[firsts]], merged
