"""`LayeredThresholdingClassifier`."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import ClassifierMixin
from sklearn.utils import check_consistent_length

from .._inputs import parameters as rules
from .._inputs.labels import merge_repeats, number_labels, read_labels, read_weights, weigh_classes
from .._inputs.layers import WIDE, compact_recipe
from .._inputs.parameters import refuse_ignored
from .._inputs.signals import Signals
from .._learning.adam import Moments
from .._learning.supervised.course import Course, stream_schedule
from .._learning.supervised.gradients import Head, cross_entropy
from .._learning.supervised.trainer import Epoch, Labelled, Model, Trainer
from .._ops.threads import Runner, thread_runner
from .base import all_or_nothing
from .jobs import count_threads, serial_blas
from .layered_learning import LayeredLearner

_HEAD_SAMPLES = 500  # they give the features' means and spreads to a few percent
_FEW_IMAGES = 600  # with fewer, the transformer's wide network is hard to beat
_BATCH_SIZES, _MANY_SAMPLES = (64, 128), 20_000
_LABEL_DOUBT = 0.05
_START_ROUNDS = 3  # of learning without labels, for atoms that are then trained
_SETTLED = 10  # after `fit`, a stream goes on as if it had taken this many times its updates


class LayeredThresholdingClassifier(ClassifierMixin, LayeredLearner):
    """Solve the deep learning problem DLP_λ: train a layered model and its classifier together.

    Learns a network as `LayeredThresholdingTransformer` does, then minimises the cross-entropy of
    a linear classifier U over the dictionaries, the thresholds and U. If held-out samples favour
    the start, which is an untrained network with ridge regression, that is kept instead.

    Parameters
    ----------
    n_components, atom_size, stride, beta, beta_scale, threshold, dictionaries, link, dilations, \
whiten, fit_beta, memory, pooling, features, boundary, baseline, channel_axis, signal_shape
        As in `LayeredThresholdingTransformer`. ``"auto"`` networks are narrower here, and get
        deeper with more and larger images.
    invariance : {None, "mirror", "flips", "turns", "flips_and_turns"}, default=None
        As there. Training samples are also flipped or turned at random.
    pursuit : {"thresholding", "ml_ista", "ml_fista"}, default="thresholding"
        The labels' gradient goes back through every iteration.
    n_pursuit_iter : int, default=4
        The iterations of ML-ISTA and ML-FISTA, of which the first is the forward pass.
    max_iter : int or "auto", default="auto"
        Epochs. ``"auto"`` is 12, and more on small data.
    batch_size : int or "auto", default="auto"
        Samples in each minibatch. ``"auto"`` is 64, and 128 on large data.
    learning_rate : float, default=1.0
        Multiplies the step sizes of Adam.
    dropout : float, default=0.2
        The share of features that each training sample loses.
    max_shift : float, default=0.1
        Training samples are shifted, stretched and sheared at random, each by up to
        this share of an axis.
    class_weight : dict, "balanced" or None, default=None
        The weight of each class in the loss.
    early_stopping : bool, default=False
        Stop when the held-out loss stops falling, and keep the best epoch.
    validation_fraction : float, default=0.1
        The share of each class that is held out. Without ``early_stopping`` that is about 1,000
        samples at most, and the last fifth of the epochs trains on them too. 0 always keeps the
        trained model.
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
    components_, beta_, thresholds_, strides_, link_, channel_scales_
        As in `LayeredThresholdingTransformer`. Each atom learns its own threshold.
    classes_ : ndarray of shape (n_classes,)
        The labels.
    coef_ : ndarray of shape (n_classes, n_features) or (1, n_features)
        The classifier U, which acts on the output of `transform`. Two classes need one row.
    intercept_ : ndarray of shape (n_classes,) or (1,)
        Its offsets.
    kept_start_ : bool
        Whether the held-out samples favoured the start.
    objective_history_ : ndarray of shape (n_iter_,)
        The mean training loss of each epoch.
    validation_losses_ : ndarray
        The held-out loss after each epoch, under ``early_stopping``.
    n_iter_ : int
        The epochs run.

    References
    ----------
    Papyan, Romano and Elad (2017), Convolutional neural networks analyzed via convolutional sparse
    coding, Journal of Machine Learning Research 18(83).

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_csc import LayeredThresholdingClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> model = LayeredThresholdingClassifier(signal_shape=(8, 8), max_iter=2, random_state=0)
    >>> model.fit(X[:500], y[:500]).score(X[500:], y[500:]) > 0.9
    True
    """

    _rules: ClassVar = {
        **LayeredLearner._rules,
        "pursuit": rules.Rule(
            rules.one_of("thresholding", "ml_ista", "ml_fista").accepts,
            "'thresholding', 'ml_ista' or 'ml_fista' (for basis pursuit, put "
            "LayeredThresholdingTransformer in a Pipeline)",
        ),
        "n_pursuit_iter": rules.COUNT,
        "batch_size": rules.AUTO | rules.COUNT,
        "learning_rate": rules.POSITIVE,
        "dropout": rules.FRACTION,
        "max_shift": rules.FRACTION,
        "class_weight": rules.one_of(None, "balanced") | rules.instance_of(dict, "a dict"),
        "early_stopping": rules.FLAG,
        "validation_fraction": rules.FRACTION,
        "n_iter_no_change": rules.COUNT,
    }
    head_: tuple[np.ndarray, ...] | None
    moments_: dict[str, dict[str, Any]]

    def __init__(
        self,
        n_components: Any = "auto",
        atom_size: Any = "auto",
        *,
        stride: Any = 1,
        beta: Any = "auto",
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
        features: str = "auto",
        invariance: str | None = None,
        n_pursuit_iter: int = 4,
        max_iter: int | str = "auto",
        batch_size: int | str = "auto",
        learning_rate: float = 1.0,
        dropout: float = 0.2,
        max_shift: float = 0.1,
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
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the dictionaries without labels, then train everything on the labels.

        A weight of two is a repeated sample. The order of the samples does not matter.
        """
        y, rng = read_labels(y, type(self).__name__), self._new_rng()
        signals = self._read_first(X)
        self._keep_classes(y)
        signals, data = self._label(signals, y, sample_weight)
        # Counts describe series best, and have no slope to train by.
        is_auto = isinstance(self.n_components, str) and self.dictionaries is None
        is_few = is_auto and len(signals) < _FEW_IMAGES and self.pursuit == "thresholding"
        start = copy.copy(self) if signals.rank == 1 or is_few else self
        if start is not self:
            start._learn(signals, WIDE, None, rng)
        self._learn(signals, compact_recipe(signals), self._start_rounds(), rng)
        with self._runner() as run:
            course = Course(
                trainer=self._trainer(data, rng, run),
                start=start._coder(),
                is_start_strong=start is not self,
                held_share=self.validation_fraction,
                n_epochs=self._given_max_iter,
                batch_size=self._batch_size(len(signals)),
                patience=self.n_iter_no_change if self.early_stopping else None,
            )
            is_held = course.choose_held(rng)
            if self.early_stopping and not is_held.any():
                raise ValueError(
                    "early_stopping has no samples to hold out. Raise validation_fraction."
                )
            outcome = course.run(is_held, rng, run, self._progress("Training"))
            if outcome.is_start:
                self.__dict__ = dict(vars(start))
                self.head_ = tuple(self._measure_head(data, rng, run))
        self._keep_model(outcome.model, outcome.losses, _SETTLED * outcome.n_updates, {})
        self.kept_start_, self.validation_losses_ = outcome.is_start, np.array(outcome.checks)
        return self

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Train for one pass over one more batch. Nothing is held out.

        The first batch gives the starting network, so it should hold a fair mix of samples.
        ``classes`` names the labels of all batches; by default they are those of the first.
        """
        if self.class_weight == "balanced":
            raise ValueError('partial_fit cannot know class_weight="balanced". Pass a dict.')
        y, rng = read_labels(y, type(self).__name__), self._new_rng()
        is_first = not hasattr(self, "coef_")
        signals = self._read_first(X) if is_first else self._read(X)
        if is_first:
            self._keep_classes(y if classes is None else classes)
        elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
            raise ValueError(f"classes must stay {self.classes_.tolist()}, as in the first call.")
        signals, data = self._label(signals, y, sample_weight, is_stream=True)
        if is_first:
            self._learn(signals, compact_recipe(signals, True), self._start_rounds(), rng)
            self.objective_history_, self.validation_losses_ = np.empty(0), np.empty(0)
            self.moments_, self.n_updates_, self.kept_start_ = {}, 0, False
        moments = {name: Moments(**own) for name, own in copy.deepcopy(self.moments_).items()}
        n_updates = math.ceil(len(signals) / self._batch_size(0))
        epoch = Epoch(np.arange(len(signals)), n_updates)
        schedule = stream_schedule(self.n_updates_, moments["coef"].count if moments else 0)
        # One seed would give every batch the same shifts and dropout.
        rng = np.random.default_rng([int(rng.integers(2**31)), self.n_updates_])
        with self._runner() as run:
            [(loss, model)] = self._trainer(data, rng, run).epochs(
                [epoch], schedule, moments, rng, run
            )
        losses = [*self.objective_history_, loss]
        self._keep_model(model, losses, self.n_updates_ + n_updates, moments)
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
        self._check_size(signals)
        scores = np.empty(
            (len(signals), len(self.coef_)), np.result_type(signals.dtype, self.coef_)
        )
        for numbers, rows in self._feature_batches(signals):
            scores[numbers] = rows @ self.coef_.T + self.intercept_
        return np.hstack([np.zeros_like(scores), scores]) if len(self.classes_) == 2 else scores

    def _check_size(self, signals: Signals) -> None:
        if self.pooling is None and (signals.shape is None or signals.shape != self.spatial_shape_):
            raise ValueError("With pooling=None, all samples need one size, in fit and after it.")

    def _keep_classes(self, labels: Any) -> None:
        if self.pursuit == "thresholding":
            refuse_ignored(self, ["n_pursuit_iter"], 'with pursuit="thresholding"')
        self.classes_, self.head_ = np.unique(labels), None
        if len(self.classes_) < 2:
            raise ValueError("y holds one class only, and a classifier needs at least two.")

    def _label(
        self, signals: Signals, y: np.ndarray, sample_weight: Any, is_stream: bool = False
    ) -> tuple[Signals, Labelled]:
        check_consistent_length(np.empty(len(signals)), y)
        self._check_size(signals)
        labels, weights = number_labels(y, self.classes_), read_weights(sample_weight, len(y))
        weights = weights * weigh_classes(self.class_weight, self.classes_, labels, weights)[labels]
        signals, labels, weights = merge_repeats(signals, labels, weights)
        # In a stream, weights also say how one batch compares with another.
        weights = weights if is_stream else weights / weights.mean()
        dtype = self.coef_.dtype if hasattr(self, "coef_") else signals.dtype
        arrays = signals.shape_numbers, labels, weights.astype(dtype)
        return signals, Labelled(signals.take, *arrays, len(self.classes_))

    def _start_rounds(self) -> int | None:
        return _START_ROUNDS if self.whiten == "auto" or self.whiten else None

    def _batch_size(self, n_samples: int) -> int:
        is_auto = isinstance(self.batch_size, str)
        return _BATCH_SIZES[n_samples >= _MANY_SAMPLES] if is_auto else self.batch_size

    def _pursuit_limit(self) -> int | None:
        return self.n_pursuit_iter

    @contextmanager
    def _runner(self) -> Iterator[Runner]:
        # The matrices are small, and the jobs bring their own threads.
        with serial_blas, thread_runner(count_threads(self.n_jobs)) as run:
            yield run

    def _measure_head(self, data: Labelled, rng: np.random.Generator, run: Runner) -> Head:
        rows = rng.permutation(len(data.targets))[:_HEAD_SAMPLES]
        return Head.from_features(data.features(self._coder(), rows, run))

    def _trainer(self, data: Labelled, rng: np.random.Generator, run: Runner) -> Trainer:
        """One that goes on from the model as it stands."""
        head = self._measure_head(data, rng, run) if self.head_ is None else Head(*self.head_)
        self.head_ = head.means, head.scales
        coef, intercept = np.zeros((data.n_outputs, len(head.means))), np.zeros(data.n_outputs)
        if hasattr(self, "coef_"):  # with two classes, the first one's row is zero
            coef[-len(self.coef_) :], intercept[-len(self.coef_) :] = self.coef_, self.intercept_
        loss = partial(cross_entropy, doubt=_LABEL_DOUBT)
        start = Model(self._coder(), coef, intercept)
        return Trainer(start, head, data, loss, self.learning_rate, self.dropout, self.max_shift)

    def _keep_model(
        self, model: Model, losses: list[float], n_updates: int, moments: dict[str, Moments]
    ) -> None:
        self._keep_atoms([layer.dictionary.atoms for layer in model.coder.network.layers])
        self._keep_thresholds([layer.penalty.beta for layer in model.coder.network.layers])
        self.coef_, self.intercept_ = model.coef, model.intercept
        if len(self.classes_) == 2:
            self.coef_, self.intercept_ = np.diff(model.coef, axis=0), np.diff(model.intercept)
        self.objective_history_, self.n_iter_ = np.array(losses), len(losses)
        self.n_updates_, self.moments_ = n_updates, {n: asdict(own) for n, own in moments.items()}
