"""`LayeredThresholdingClassifier`."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d, compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from threadpoolctl import threadpool_limits

from .._inputs import parameters as rules
from .._inputs.signals import Signals
from .._learning.minibatch import Weights, add_up, descend
from .._learning.supervised import (
    Head,
    Labelled,
    backpropagate,
    step_sizes,
    to_network,
    to_weight_gradients,
    to_weights,
)
from .._models.layered import Network
from .._ops.patches import patch_view
from .._ops.threads import thread_runner
from .base import all_or_nothing
from .jobs import count_threads, progress
from .layered_base import LayeredEstimator

_EPOCHS, _MIN_UPDATES = 12, 300
_PART_SIZE = 32  # samples that one thread takes
_HEAD_SAMPLES = 1000


class LayeredThresholdingClassifier(ClassifierMixin, LayeredEstimator):
    """Solve the deep learning problem DLP_λ: train a layered model and its classifier together.

    Starts from the dictionaries of `LayeredThresholdingTransformer`, then minimises the
    cross-entropy of a linear classifier U over the dictionaries, the thresholds and U.

    Parameters
    ----------
    n_components, atom_size, stride, beta, beta_scale, threshold, dictionaries, link, dilations, \
whiten, fit_beta, memory, pooling, boundary, baseline, channel_axis, signal_shape
        The starting model, as in `LayeredThresholdingTransformer`. ``"auto"`` sizes are smaller
        here, and pooling takes means only.
    pursuit : {"thresholding"}, default="thresholding"
        The only pursuit that is trained on labels.
    max_iter : int or "auto", default="auto"
        Epochs. ``"auto"`` is 12, and more on small data.
    batch_size : int, default=64
        Samples in each minibatch.
    learning_rate : float, default=1.0
        Multiplies the step sizes of Adam.
    dropout : float, default=0.2
        The share of features that each training sample loses.
    max_shift : float, default=0.04
        Training samples are moved at random by up to this share of each axis.
    class_weight : dict, "balanced" or None, default=None
        The weight of each class in the loss.
    early_stopping : bool, default=False
        Hold some samples out, stop when their loss stops falling, and keep the best epoch.
    validation_fraction : float, default=0.1
        The share of each class that ``early_stopping`` holds out.
    n_iter_no_change : int, default=5
        The epochs that ``early_stopping`` waits for a better loss.
    n_jobs : int or None, default=None
        Parallel jobs, as in joblib. The result does not depend on it.
    random_state : int, generator or None, default=None
        Seeds the learning.
    verbose : int, default=0
        Show a progress bar.

    Attributes
    ----------
    components_, beta_, thresholds_, strides_, link_
        As in `LayeredThresholdingTransformer`. Each atom learns its own threshold.
    classes_ : ndarray of shape (n_classes,)
        The labels.
    coef_ : ndarray of shape (n_classes, n_features) or (1, n_features)
        The classifier U, which acts on the output of `transform`. Two classes need one row.
    intercept_ : ndarray of shape (n_classes,) or (1,)
        Its offsets.
    objective_history_ : ndarray of shape (n_iter_,)
        The mean training loss of each epoch.
    validation_losses_ : ndarray
        The held-out loss after each epoch, under ``early_stopping``.
    n_iter_ : int
        The epochs run.
    """

    _rules: ClassVar = {
        **LayeredEstimator._rules,
        "pursuit": rules.Rule(
            rules.one_of("thresholding").accepts,
            "'thresholding' (for the others, put LayeredThresholdingTransformer in a Pipeline)",
        ),
        "batch_size": rules.COUNT,
        "learning_rate": rules.POSITIVE,
        "dropout": rules.FRACTION,
        "max_shift": rules.FRACTION,
        "class_weight": rules.one_of(None, "balanced")
        | rules.Rule(lambda value: isinstance(value, dict), "a dict"),
        "early_stopping": rules.FLAG,
        "validation_fraction": rules.FRACTION,
        "n_iter_no_change": rules.COUNT,
    }
    _widest_layer: ClassVar = 96
    _trains_on_labels: ClassVar = True

    def __init__(
        self,
        n_components: Any = "auto",
        atom_size: Any = "auto",
        *,
        stride: Any = 1,
        beta: Any = 0.2,
        beta_scale: str = "relative",
        threshold: str = "soft",
        pursuit: str = "thresholding",
        dictionaries: Any = None,
        link: str | None = "auto",
        dilations: Any = "auto",
        whiten: bool | str = "auto",
        fit_beta: Any = 0.2,
        memory: Any = None,
        pooling: Any = "auto",
        max_iter: int | str = "auto",
        batch_size: int = 64,
        learning_rate: float = 1.0,
        dropout: float = 0.2,
        max_shift: float = 0.04,
        class_weight: Any = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        boundary: str = "zero",
        baseline: str | None = "auto",
        channel_axis: int | None = None,
        signal_shape: tuple[int, ...] | None = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self._store_parameters(locals())

    @all_or_nothing
    def fit(self, X: Any, y: Any) -> Self:
        """Learn the dictionaries without labels, then train everything on the labels."""
        y = self._read_labels(y)
        signals, rng = self._read_first(X), self._new_rng()
        check_consistent_length(np.empty(len(signals)), y)
        self.classes_, classes = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y holds one class only, and a classifier needs at least two.")
        self._learn(signals, None, rng)
        samples = [sample for stack in signals.stacks for sample in stack]
        losses = compute_sample_weight(self.class_weight, y)
        held_out = self._hold_out(classes, rng)
        with threadpool_limits(1):  # the matrices are small, and the jobs bring their own threads
            self._train(
                samples, classes, (losses / losses.mean()).astype(signals.dtype), held_out, rng
            )
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The score of each class; with two classes, that of the second over the first."""
        scores = self._scores(self._read(X))
        return scores[:, 1] if len(self.classes_) == 2 else scores

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, as ``(n_samples, n_classes)``."""
        return softmax(self._scores(self._read(X)), axis=1)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each sample."""
        best = self._scores(self._read(X)).argmax(axis=1)
        return self.classes_[best]

    def _scores(self, signals: Signals) -> np.ndarray:
        if self.pooling is None and signals.shape != self.spatial_shape_:
            raise ValueError("With pooling=None, samples must keep the size that they had in fit.")
        scores = np.vstack(
            [rows @ self.coef_.T + self.intercept_ for rows in self._feature_rows(signals)]
        )
        return np.hstack([np.zeros_like(scores), scores]) if len(self.classes_) == 2 else scores

    def _read_labels(self, y: Any) -> np.ndarray:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(y)
        return y

    def _hold_out(self, classes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        held_out = np.zeros(len(classes), bool)
        if not self.early_stopping:
            return held_out
        for label in range(len(self.classes_)):
            members = rng.permutation(np.flatnonzero(classes == label))
            held_out[
                members[: min(math.ceil(self.validation_fraction * len(members)), len(members) - 1)]
            ] = True
        if not held_out.any():
            raise ValueError(
                "early_stopping has no samples to hold out. Raise validation_fraction."
            )
        return held_out

    def _new_head(self, samples: list[np.ndarray]) -> Head:
        features = self._features(_as_signals(samples))
        spread = features.std(axis=0)
        # Rare features are not blown up, and those that are constant at the start may come alive.
        scales = (
            np.sqrt(spread**2 + np.mean(spread**2, dtype=float).astype(spread.dtype))
            if spread.any()
            else spread + 1
        )
        return Head(self._pooling(), features.mean(axis=0), scales)

    def _augment(self, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        reach = [int(self.max_shift * size) for size in batch.shape[2:]]
        mode: Any = "wrap" if self.boundary == "circular" else "edge"
        padded = np.pad(batch, [(0, 0)] * 2 + [(r, r) for r in reach], mode)
        corners = [rng.integers(2 * r + 1, size=len(batch)) for r in reach]
        return patch_view(padded, batch.shape[2:])[np.arange(len(batch)), *corners]

    def _minibatches(
        self, samples: list[np.ndarray], rows: np.ndarray, rng: np.random.Generator
    ) -> Iterator[list[np.ndarray]]:
        """Endless minibatches, each as parts that hold the rows of samples of one shape."""
        _, shapes = np.unique([sample.shape for sample in samples], axis=0, return_inverse=True)
        shapes, n_batches = shapes.ravel(), math.ceil(len(rows) / self.batch_size)
        while True:
            for batch in np.array_split(rng.permutation(rows), n_batches):
                groups = (batch[shapes[batch] == shape] for shape in np.unique(shapes[batch]))
                yield [p for g in groups for p in np.array_split(g, math.ceil(len(g) / _PART_SIZE))]

    def _train(
        self,
        samples: list[np.ndarray],
        classes: np.ndarray,
        losses: np.ndarray,
        held_out: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        rows, validation = np.flatnonzero(~held_out), np.flatnonzero(held_out)
        head = self._new_head([samples[row] for row in rng.permutation(rows)[:_HEAD_SAMPLES]])
        start, detail, dtype = self._network(), self._coding().detail, losses.dtype
        weights = to_weights(start, len(head.means), len(self.classes_), dtype)
        per_epoch = math.ceil(len(rows) / self.batch_size)
        n_epochs = (
            max(_EPOCHS, _MIN_UPDATES // per_epoch)
            if isinstance(self.max_iter, str)
            else self.max_iter
        )
        minibatches = self._minibatches(samples, rows, rng)

        def differentiate_part(
            network: Network, job: tuple[np.ndarray, np.random.Generator]
        ) -> tuple[float, Weights]:
            part, own = job
            batch = self._augment(np.array([samples[row] for row in part], dtype), own)
            kept = (
                own.random((len(part), len(head.means)), np.float32) >= self.dropout
            ) / dtype.type(1 - self.dropout)
            labelled = Labelled(
                detail(batch), classes[part], losses[part] * (per_epoch / len(rows)), kept
            )
            return backpropagate(network, head, weights, labelled)

        def differentiate(update: int) -> tuple[float, Weights]:
            parts = next(minibatches)
            jobs = zip(parts, rng.spawn(len(parts)), strict=True)
            loss, gradients = add_up(
                run(partial(differentiate_part, to_network(weights, start)), jobs)
            )
            return loss, to_weight_gradients(gradients, weights, start)

        rates = step_sizes(weights, self.learning_rate)
        history, checks, best = [], [], weights
        with thread_runner(count_threads(self.n_jobs)) as run:
            updates = descend(weights, differentiate, rates, n_epochs * per_epoch)
            for _ in progress(range(n_epochs), n_epochs, self.verbose, "Training"):
                history.append(np.mean([next(updates) for _ in range(per_epoch)]))
                if self.early_stopping:
                    self._keep_weights(weights, start, head)
                    scores = self._scores(_as_signals([samples[row] for row in validation]))
                    chosen = log_softmax(scores, axis=1)[range(len(scores)), classes[validation]]
                    checks.append(-np.mean(losses[validation] * chosen))
                    if checks[-1] == min(checks):
                        best = {name: value.copy() for name, value in weights.items()}
                    elif len(checks) - 1 - np.argmin(checks) >= self.n_iter_no_change:
                        break
        self._keep_weights(best, start, head)
        self.objective_history_, self.validation_losses_ = np.array(history), np.array(checks)
        self.n_iter_ = len(history)

    def _keep_weights(self, weights: Weights, start: Network, head: Head) -> None:
        layers = to_network(weights, start).layers
        self._keep_atoms([layer.atoms for layer in layers])
        self.thresholds_ = [layer.thresholds for layer in layers]
        self.beta_ = np.array([np.median(thresholds) for thresholds in self.thresholds_])
        coef = weights["coef"] / head.scales
        intercept = weights["intercept"] - coef @ head.means
        is_binary = len(self.classes_) == 2
        self.coef_, self.intercept_ = (
            np.diff(v, axis=0) if is_binary else v for v in (coef, intercept)
        )


def _as_signals(samples: list[np.ndarray]) -> Signals:
    return Signals([sample[None] for sample in samples], 0, True, False)
