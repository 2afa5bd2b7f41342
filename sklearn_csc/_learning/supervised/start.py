"""The best U for a network as it stands, and judging a trained model against it."""

import math
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler

from ..._models.layered.pursuits import LayeredCoder
from ..._ops.threads import Runner
from .gradients import cross_entropy
from .trainer import Labelled, Model

_PENALTIES = np.logspace(-4, 1, 11)  # for each feature
_TUNING_ROWS = 1000  # the best penalty hardly depends on the number of samples


def sharpness(scores: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> float:
    """The factor that turns unseen samples' scores into honest probabilities."""
    doubt = 1 / (len(classes) + 2)  # a few samples without an error prove no certainty

    def loss(power: float) -> float:
        return float(cross_entropy(scores * math.exp(power), classes, doubt)[0] @ weights)

    return math.exp(minimize_scalar(loss, bounds=(-4, 4), options={"xatol": 0.01}).x)


def _tune(
    features: np.ndarray, wanted: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """The ridge penalty with the least leave-one-out error, and the scores that it leaves out."""
    roots, width = np.sqrt(weights)[:, None], features.shape[1]
    # A strong constant feature stands for the intercept.
    products = (features @ features.T).astype(float) / width + 10
    values, vectors = np.linalg.eigh(products * roots * roots.T)
    turned, gains = vectors.T @ (wanted * roots), 1 / np.add.outer(_PENALTIES, values.clip(0))
    errors = [(vectors * gain) @ turned / (vectors**2 @ gain)[:, None] for gain in gains]
    best = np.argmin([np.square(error).sum() for error in errors])
    return _PENALTIES[best] * width, wanted - errors[best] / roots


def fit_start(coder: LayeredCoder, data: Labelled, rows: np.ndarray, run: Runner) -> Model:
    """Ridge regression on the standardised features of rows that come in random order."""
    classes, weights = data.targets[rows], data.weights[rows]
    scaler = StandardScaler(copy=False).set_output(transform="default")
    features = scaler.fit_transform(data.features(coder, rows, run))
    wanted, few = np.eye(data.n_outputs, dtype=features.dtype)[classes], slice(_TUNING_ROWS)
    penalty, left_out = _tune(features[few], wanted[few], weights[few])
    ridge = Ridge(penalty, copy_X=False).fit(features, wanted, weights)
    coef = (ridge.coef_ / scaler.scale_).astype(features.dtype)
    model = Model(coder, coef, (ridge.intercept_ - coef @ scaler.mean_).astype(features.dtype))
    return model.sharpened(sharpness(left_out, classes[few], weights[few]))


class Verdict(NamedTuple):
    """How a trained model does on held-out samples."""

    sharpness: float
    lead: float  # over the start, in standard errors of the loss


def judge(trained: Model, start: Model, data: Labelled, rows: np.ndarray, run: Runner) -> Verdict:
    classes, weights = data.targets[rows], data.weights[rows]
    scores, before = trained.scores(data, rows, run), start.scores(data, rows, run)
    if not np.isfinite(scores).all():
        return Verdict(1.0, -math.inf)
    factor, own = (sharpness(each, classes, weights) for each in (scores, before))
    losses = [cross_entropy(each, classes)[0] for each in (before * own, scores * factor)]
    gains = np.subtract(*losses) * weights
    return Verdict(factor, float(gains.mean() * math.sqrt(len(rows) - 1) / (gains.std() + 1e-12)))
