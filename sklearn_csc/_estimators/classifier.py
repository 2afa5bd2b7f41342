"""`LayeredThresholdingClassifier`."""

from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d, compute_sample_weight
from sklearn.utils.multiclass import check_classification_targets
from threadpoolctl import threadpool_limits

from .._inputs import parameters as rules
from .._inputs.signals import Signals
from .._learning.supervised.gradients import Head, cross_entropy
from .._learning.supervised.trainer import Labelled, Trainer, hold_out, stop_early
from .._models.layered.pursuits import LayeredCoder
from .._ops.threads import thread_runner
from .base import all_or_nothing
from .jobs import count_threads
from .layered_base import LayeredEstimator

_HEAD_SAMPLES = 1000  # they give the features' means and spreads to a few percent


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
        "class_weight": rules.one_of(None, "balanced") | rules.instance_of(dict, "a dict"),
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
        losses = compute_sample_weight(self.class_weight, y)
        weights = (losses / losses.mean()).astype(signals.dtype)
        data = Labelled(signals.take, signals.shape_numbers, classes, weights, len(self.classes_))
        with threadpool_limits(1):  # the matrices are small, and the jobs bring their own threads
            self._train(signals, data, rng)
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
        parts = self._map(LayeredCoder.features, signals)
        scores = np.vstack([rows @ self.coef_.T + self.intercept_ for rows in parts])
        return np.hstack([np.zeros_like(scores), scores]) if len(self.classes_) == 2 else scores

    def _read_labels(self, y: Any) -> np.ndarray:
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_classification_targets(y)
        return y

    def _train(self, signals: Signals, data: Labelled, rng: np.random.Generator) -> None:
        is_held = np.zeros(len(signals), bool)
        if self.early_stopping:
            is_held = hold_out(data.targets, self.validation_fraction, rng)
            if not is_held.any():
                raise ValueError(
                    "early_stopping has no samples to hold out. Raise validation_fraction."
                )
        rows, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
        features = self._features(signals.select(rng.permutation(rows)[:_HEAD_SAMPLES]))
        trainer = Trainer(
            start=self._coder(),
            head=Head.from_features(self._pooling(), features),
            data=data,
            loss=cross_entropy,
            batch_size=self.batch_size,
            rate=self.learning_rate,
            dropout=self.dropout,
            max_shift=self.max_shift,
        )
        n_epochs = self._given_max_iter or trainer.count_epochs(len(rows))
        with thread_runner(count_threads(self.n_jobs)) as run:
            epochs = self._progress("Training")(trainer.epochs(rows, n_epochs, rng, run), n_epochs)
            check = partial(trainer.mean_loss, rows=held, run=run) if len(held) else None
            model, losses, checks = stop_early(epochs, check, self.n_iter_no_change)
        self._keep_atoms([layer.dictionary.atoms for layer in model.network.layers])
        self._keep_thresholds([layer.penalty.beta for layer in model.network.layers])
        self.coef_, self.intercept_ = model.coef, model.intercept
        if len(self.classes_) == 2:
            self.coef_, self.intercept_ = np.diff(model.coef, axis=0), np.diff(model.intercept)
        self.objective_history_, self.validation_losses_ = np.array(losses), np.array(checks)
        self.n_iter_ = len(losses)
