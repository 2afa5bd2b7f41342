"""`LayeredThresholdingTransformer`."""

from typing import Any, Self

import numpy as np

from .._inputs.layers import WIDE
from .._inputs.signals import Signals
from .._learning.layers import unsupervised
from .._learning.layers.banks import Bank, LayerPlan
from .._learning.layers.unsupervised import LearnedLayer
from .base import all_or_nothing
from .layered_learning import LayeredLearner


class LayeredThresholdingTransformer(LayeredLearner):
    """Code by layered thresholding, ``Γ_i = P_β(D_iᵀ Γ_{i−1})``, and pool the maps into features.

    With the non-negative threshold this is the forward pass of a ReLU network. Dictionaries are
    learned without labels, layer by layer, by alternating minimisation. In a Pipeline before a
    classifier it poses the deep learning problem DLP_λ.

    Parameters
    ----------
    n_components : int, sequence of int or "auto", default="auto"
        The atoms of each layer; an int means one layer. ``"auto"`` builds features that classify
        well, sized from the data: one layer of dilated atoms for 1-D signals, and two layers
        linked by pooling otherwise. Explicit sizes give the plain layered model.
    atom_size : int, sequence or "auto", default="auto"
        One size for all layers, or one for each; an entry may list the axes. ``"auto"`` is 7,
        5×5 or 3×3×3, 3 wide after ``link="smooth"``, and less on short signals.
    stride : int or sequence of int, default=1
        For all layers, or for each.
    beta : float, sequence of float or "auto", default="auto"
        The threshold, for all layers or for each. ``"auto"`` is 0.2, and 0.03 for the rich
        features of 1-D signals.
    beta_scale : {"relative", "absolute"}, default="relative"
        ``"relative"`` multiplies ``beta`` by the root mean square of the layer's responses in
        training. Basis pursuit uses the scale of `ConvSparseCoder` instead.
    threshold : {"soft", "hard", "nonnegative"}, default="soft"
        The operator ``P_β``.
    pursuit : {"thresholding", "basis_pursuit", "ml_ista", "ml_fista"}, default="thresholding"
        One pass, a lasso at each layer, or iterations over all layers together.
    dictionaries : list of array-like or None, default=None
        Fixed atoms, used as they are. The first are laid out like a sample, and later ones are
        ``(K_i, K_{i−1}, *atom)``.
    link : {"auto", "smooth", "pool", None}, default="auto"
        What stands between layers. ``"pool"`` splits signs, which doubles the channels, averages
        pairs along each axis, and takes a square root. ``"smooth"`` averages overlapping threes
        instead. ``"auto"`` is ``"smooth"`` if ``n_components`` is ``"auto"``, and else None.
    dilations : sequence of int, "auto" or None, default="auto"
        The first layer learns its number of atoms for each. ``"auto"`` dilates 1-D atoms if
        ``n_components`` is ``"auto"``; some of those read differences, and each a few channels.
    whiten : bool or "auto", default="auto"
        Learn by one-atom coding of whitened patches, which classifies better, rather than as
        `ConvSparseCoder` does. ``"auto"`` whitens except for basis pursuit.
    fit_beta : float or sequence of float, default=0.2
        The relative penalty during learning, which therefore does not depend on ``beta``.
    memory : path, joblib.Memory or None, default=None
        Caches the learning, so that a search over ``beta`` learns once per fold.
    pooling : int, sequence of int, "auto" or None, default="auto"
        `transform` averages each sign of each map over overlapping cells, this many along each
        axis, and takes a square root; a sequence is a pyramid. 1-D signals also give shares of
        active positions, and maxima. None flattens the last layer.
    features : {"auto", "rich", "plain"}, default="auto"
        ``"rich"`` gives all channels one scale, has `transform` bring each sample to the usual
        loudness, and adds level, colour, trend and loudness as features of their own. ``"plain"``
        pools the codes of `encode` and nothing else. ``"auto"`` is rich, except with
        ``dictionaries``, ``beta_scale="absolute"`` or ``pooling=None``.
    invariance : {None, "mirror", "flips", "turns", "flips_and_turns"}, default=None
        Average the features over a flip of the last axis, flips of every axis, quarter turns in
        the last two, or both. Each pose costs one pass.
    tol : float or "auto", default="auto"
        Where basis pursuit stops, as in `ConvSparseCoder`.
    max_iter : int or "auto", default="auto"
        With ML-ISTA or ML-FISTA, their iterations (50). Otherwise the most rounds of learning for
        a layer, or with ``dictionaries`` of each lasso (2,000).
    boundary : {"zero", "circular"}, default="zero"
        Whether atoms overhang the edges or wrap round.
    baseline : {"auto", None}, default="auto"
        ``"auto"`` removes each sample's offset and slow drift.
    channel_axis : int or None, default=None
        The axis of the channels, within one sample.
    signal_shape : tuple of int or None, default=None
        The shape of one sample, when the rows of ``X`` are flattened samples.
    n_jobs : int or None, default=None
        Parallel jobs, as in joblib. The result does not depend on it.
    random_state : int, generator or None, default=None
        Seeds the learning. With ``memory``, None stands for a fixed seed.
    verbose : int, default=0
        Show a progress bar.

    Attributes
    ----------
    components_ : list of ndarray
        The dictionaries, laid out as ``dictionaries`` is. Dilated atoms hold their zeros.
    beta_ : ndarray of shape (n_layers,)
        Each layer's absolute threshold; the median, for dilated atoms.
    thresholds_ : list of ndarray
        Each atom's absolute threshold.
    strides_ : list of int
        Each layer's stride.
    link_ : {"smooth", "pool", None}
        What stands between the layers.
    channel_scales_ : ndarray of shape (n_channels,) or None
        Each channel's usual loudness, for rich features.
    n_iter_ : int
        The most rounds that a layer's learning took.

    References
    ----------
    Papyan, Romano and Elad (2017), Convolutional neural networks analyzed via convolutional sparse
    coding, Journal of Machine Learning Research 18(83).

    Sulam, Aberdam, Beck and Elad (2020), On multi-layer basis pursuit, efficient algorithms and
    convolutional neural networks, IEEE Transactions on Pattern Analysis and Machine Intelligence
    42(8).

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from sklearn_csc import LayeredThresholdingTransformer
    >>> images = load_digits().images[:100]
    >>> layers = LayeredThresholdingTransformer((8, 16), 3, random_state=0).fit(images)
    >>> [maps.shape for maps in layers.encode(images)]
    [(100, 8, 8, 8), (100, 16, 8, 8)]
    """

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
        tol: float | str = "auto",
        max_iter: int | str = "auto",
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
    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the dictionaries, unless they are given, and freeze the scale of ``beta``."""
        signals = self._read_first(X)
        max_rounds = None if self.pursuit.startswith("ml_") else self._given_max_iter
        self._keep_state(self._learn(signals, WIDE, max_rounds, self._new_rng()), 0)
        self.n_positions_seen_ = signals.n_positions
        return self

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Learn from one more batch, weighted by its size. The first fixes sizes and scales."""
        if not hasattr(self, "components_"):
            return self.fit(X)
        signals = self._read(X)
        if self.dictionaries is None:
            self._learn_more(signals, self._new_rng())
        return self

    def _pursuit_limit(self) -> int | None:
        return self._given_max_iter

    def _learn_more(self, signals: Signals, rng: np.random.Generator) -> None:
        self.n_positions_seen_ += signals.n_positions
        share = signals.n_positions / self.n_positions_seen_
        layers = zip(self._network().layers, self.learning_state_, strict=True)
        past = [LearnedLayer(a.dictionary.atoms, a.spreads, *kept, 0) for a, kept in layers]
        plans = [LayerPlan(tuple(Bank(*b) for b in banks), *rest) for banks, *rest in self.plans_]
        settings = self._settings(plans, 1)
        drawn = self._draw(signals, rng)
        sample, seed = [x.astype(past[0].atoms.dtype) for x in drawn], int(rng.integers(2**31))
        jobs = self._learning_mapper(), self._progress("Learning layers")
        learned = unsupervised.learn_layers(settings, sample, seed, *jobs, past, share)
        self._keep_atoms([layer.atoms for layer in learned])
        self._keep_state(learned, self.n_iter_)

    def _keep_state(self, learned: list[LearnedLayer], n_before: int) -> None:
        self.learning_state_ = [(layer.scale, layer.state) for layer in learned]
        self.n_iter_ = n_before + max(layer.n_rounds for layer in learned)
