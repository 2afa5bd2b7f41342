"""`PatchDenoiser`, and how it hands patches to the estimator that it was given."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn import config_context
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator

from .._inputs import parameters as rules
from .._inputs.limits import JOINT_CHANNELS
from .._inputs.memory import allocate
from .._inputs.noise import one_level, pooled_levels, read_noise_std
from .._inputs.parameters import refuse_ignored
from .._inputs.reading import check_rank, choose_atom_shape, refuse_unmarked_colour
from .._inputs.results import check_out, gather_pieces
from .._inputs.signals import SAMPLED_VALUES, Signals
from .._models.noise.policy import NoisePolicy
from .._models.patches.denoising import (
    PatchPlan,
    draw_noisy_patches,
    tile_noise,
)
from .._models.patches.pursuit import NEEDS_SPAMS, learn_patch_atoms, pursuit_residuals
from .._models.patches.spams import import_spams
from .._ops.arrays import channels_back, channels_first
from .._ops.geometry import Shape
from .base import SignalEstimator, all_or_nothing
from .layered_base import LayeredEstimator
from .names import SameColumns

_DEFAULT_PATCH, _AUTO_PATCH = 8, (32, 8, 4)  # by rank: 32 to 64 values in a patch
_SPAMS_PATCHES, _ESTIMATOR_PATCHES = 1 << 15, 5000  # a given estimator may be slow to fit
_DRAWN_VALUES = 1 << 24  # 64 MB of float32


class PatchDenoiser(SameColumns, SignalEstimator):
    """Denoise every overlapping patch on its own, and average the results.

    Each patch loses its mean and is divided by its noise level before it is approximated, so the
    result follows any unit or offset. Patches are made a tile at a time, in bounded memory.

    Parameters
    ----------
    estimator : estimator or None, default=None
        What approximates the patches: a denoiser or coder of this package, or a transformer of
        flattened patches with ``inverse_transform``, such as scikit-learn's
        ``MiniBatchDictionaryLearning``, ``SparseCoder`` or ``PCA``. It sees noise of level 1, so
        **its penalties and thresholds are multiples of the noise level**. None learns a
        dictionary with SPAMS and codes by error-constrained OMP, which needs the ``spams`` extra.
    patch_size : int, tuple of int or "auto", default=8
        The default shrinks to smaller samples. ``"auto"`` is 32, 8×8 or 4×4×4, which suits
        recordings and volumes better.
    stride : int or tuple of int, default=1
        The step between patches. So that every value is covered, no step is longer than a patch,
        and a last patch lies against the far edge.
    noise_std : float, array-like or "auto", default="auto"
        The level of white noise, in the data's units: one number, one for each channel, or a map
        shaped like a sample. ``"auto"`` takes the ``noise_std`` of ``estimator`` if it has one.
        Otherwise it measures each sample's noise, as `noise_map` does, and also removes hot pixels
        and stripes from images and volumes.
    beta : float, default=1.0
        The strength, as a multiple of the noise level.
    n_components : int or "auto", default="auto"
        The atoms to learn. ``"auto"`` leaves a given ``estimator`` its own number; for SPAMS and
        8×8 patches it is 256 to 512, more on more data.
    max_iter : int or "auto", default="auto"
        The iterations of learning. ``"auto"`` leaves a given ``estimator`` its own number; SPAMS
        takes at most 600 minibatches of 256 patches.
    max_patches : int or "auto", default="auto"
        The most patches drawn for learning. ``"auto"`` is 5,000 for a given ``estimator``, and
        for SPAMS an eighth of all patches or 32,768 if that is more; either up to 64 MB of float32.
    nan_policy : {"raise", "omit"}, default="raise"
        With ``"omit"``, NaN and masked entries are missing values, and ``transform`` fills them.
    channel_axis : int or None, default=None
        The axis of the channels, within one sample. A patch spans all channels; but with
        over 16 and no ``estimator``, atoms of one channel serve each principal component.
    signal_shape : tuple of int or None, default=None
        The shape of one sample, when the rows of ``X`` are flattened samples.
    n_jobs : int or None, default=None
        Parallel jobs, as in joblib. The result does not depend on it.
    random_state : int, generator or None, default=None
        Seeds the learning, and an ``estimator`` that has no seed of its own.
    verbose : int, default=0
        Show a progress bar.

    Attributes
    ----------
    estimator_ : estimator or None
        The fitted clone of ``estimator``.
    components_ : ndarray of shape (n_components, *patch)
        The unit-norm atoms, each laid out like a sample. Only with ``estimator=None``.
    patch_shape_ : tuple of int
        The spatial shape of a patch.
    noise_std_ : float
        The given level, or the typical level of the data given to ``fit``.
    channel_noise_ : ndarray of shape (n_channels,)
        The same for each channel.
    n_iter_ : int
        The minibatches that SPAMS took, or 1 for the one fit of ``estimator``.

    References
    ----------
    Elad and Aharon (2006), Image denoising via sparse and redundant representations over learned
    dictionaries, IEEE Transactions on Image Processing 15(12).

    Mairal, Bach, Ponce and Sapiro (2010), Online learning for matrix factorization and sparse
    coding, Journal of Machine Learning Research 11.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.decomposition import PCA
    >>> from sklearn_csc import PatchDenoiser
    >>> clean = np.outer(*[np.sin(np.arange(80) / 5)] * 2)
    >>> noisy = clean + np.random.default_rng(0).normal(0, 0.2, clean.shape)
    >>> [result] = PatchDenoiser(PCA(5), random_state=0).fit_transform([noisy])
    >>> print(np.std(result - clean) < 0.1)
    True
    """

    _rules: ClassVar = {
        "estimator": rules.NONE | rules.TRANSFORMER,
        "patch_size": rules.AUTO | rules.SIZE,
        "stride": rules.SIZE,
        "beta": rules.NONNEGATIVE,
        "n_components": rules.AUTO | rules.ATOM_COUNT,
        "max_patches": rules.AUTO | rules.COUNT,
    }

    _built_in = ("estimator", "patch_size", "n_components")

    def __init__(
        self,
        estimator: Any = None,
        patch_size: int | tuple[int, ...] | str = _DEFAULT_PATCH,
        stride: int | tuple[int, ...] = 1,
        noise_std: Any = "auto",
        *,
        beta: float = 1.0,
        n_components: int | str = "auto",
        max_iter: int | str = "auto",
        max_patches: int | str = "auto",
        nan_policy: str = "raise",
        channel_axis: int | None = None,
        signal_shape: tuple[int, ...] | None = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self._store_parameters(locals())

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn from patches drawn at random from ``X``."""
        if self.estimator is None:
            import_spams(NEEDS_SPAMS)
        signals, rng = self._read_first(X), self._new_rng()
        self.patch_shape_ = self._choose_patch_shape(signals)
        self._strides(signals)
        self.channel_noise_ = pooled_levels(signals, self._noise_std())
        self.noise_std_ = one_level(self.channel_noise_)
        patches = self._draw_patches(signals, rng)
        self.estimator_, self.n_iter_ = None, 1
        if self.estimator is None:
            atoms, self.n_iter_ = learn_patch_atoms(patches, self.n_components, self.max_iter, rng)
            self.components_ = channels_back(atoms, self.channel_axis).astype(signals.dtype, "C")
        else:
            self.estimator_ = _fit_estimator(self._new_estimator(), patches, self.channel_axis, rng)
        return self

    def transform(self, X: Any, out: Any = None) -> Any:
        """Denoise: floats in the shape, container and units of ``X``, never clipped.

        ``out``, any array of that shape that can be assigned by slices, receives them in blocks.
        """
        signals = self._read(X)
        check_out(out, signals)
        policy = self._policy(signals).at_strength(self.beta, signals.n_channels)
        n_channels = signals.n_channels if self.estimator_ is not None else self._atoms().shape[1]
        shape = (n_channels, *self.patch_shape_)
        plan = PatchPlan(policy, self.beta, shape, self._strides(signals))
        pieces = signals.batches().pieces(plan.tiles)
        pieces = signals.surveyed(pieces, policy.survey, self._mapper())
        work = partial(tile_noise, self._find_noise(), self._patch_dtype(signals))
        find_sums = partial(self._mapper("Denoising"), work)
        results = plan.denoise(pieces, signals.n_channels, find_sums, self._mapper())
        return gather_pieces(signals, pieces, results, out)

    def _atoms(self) -> np.ndarray:
        return channels_first(self.components_, self.channel_axis)

    def _new_estimator(self) -> Any:
        """A clone of ``estimator``, with the settings that were given here."""
        shared = {"n_components", "max_iter"}
        known = shared & set(self.estimator.get_params(deep=False))
        refuse_ignored(self, sorted(shared - known), "with an estimator that lacks it")
        given = {name: getattr(self, name) for name in known if getattr(self, name) != "auto"}
        if isinstance(self.estimator, LayeredEstimator) and self.estimator.features == "auto":
            given["features"] = "plain"  # a faint patch is noise, and must not be scaled up
        estimator = clone(self.estimator)
        estimator.set_params(**given)  # a frozen one returns nothing
        return estimator

    def _choose_patch_shape(self, signals: Signals) -> Shape:
        if np.ndim(self.patch_size) or self.patch_size != _DEFAULT_PATCH:
            return choose_atom_shape(self.patch_size, signals, _AUTO_PATCH, "patch_size")
        refuse_unmarked_colour(signals, "patch_size")
        return tuple(min(_DEFAULT_PATCH, length) for length in signals.largest_shape)

    def _strides(self, signals: Signals) -> Shape:
        if np.ndim(self.stride):
            check_rank(signals, np.size(self.stride), f"stride={self.stride}")
        return tuple(np.minimum(self.stride, self.patch_shape_).tolist())

    def _noise_std(self) -> Any:
        inner = getattr(self.estimator, "noise_std", "auto")
        rules.check_values({"noise_std": inner})
        given = [value for value in (self.noise_std, inner) if not isinstance(value, str)]
        if len(given) == 2 and not np.array_equal(*given):
            raise ValueError(
                f"noise_std={self.noise_std}, but estimator has noise_std={inner}. Set only one."
            )
        return given[0] if given else self.noise_std

    def _policy(self, signals: Signals) -> NoisePolicy:
        return NoisePolicy(read_noise_std(self._noise_std(), signals), self.channel_noise_)

    def _patch_dtype(self, signals: Signals) -> np.dtype:
        # The pursuit only finds the noise, for which single precision is plenty.
        return np.dtype(np.float32) if self.estimator is None else signals.dtype

    def _find_noise(self) -> Callable[[np.ndarray], np.ndarray]:
        if self.estimator_ is None:
            return partial(pursuit_residuals, self._atoms())
        return partial(_estimator_residuals, self.estimator_, self.channel_axis)

    def _draw_patches(self, signals: Signals, rng: np.random.Generator) -> np.ndarray:
        is_shared = self.estimator is None and signals.n_channels > JOINT_CHANNELS
        shape, limit = (
            (1 if is_shared else signals.n_channels, *self.patch_shape_),
            self.max_patches,
        )
        n_patches, policy = (
            signals.n_positions * signals.n_channels // shape[0],
            self._policy(signals),
        )
        if isinstance(limit, str):
            limit = max(n_patches // 8, _SPAMS_PATCHES)
            limit = limit if self.estimator is None else _ESTIMATOR_PATCHES
            limit = min(limit, -(-_DRAWN_VALUES // math.prod(shape)))
        count = min(limit, n_patches)
        out = allocate((count, *shape), self._patch_dtype(signals), "Lower max_patches.")
        if not policy.is_map:  # a map fits whole samples only
            signals = signals.cropped(SAMPLED_VALUES, shape[1:], int(rng.integers(2**63)))
        batches, progress = signals.batches(), self._progress("Drawing patches")
        return draw_noisy_patches(batches, batches.shapes, policy, out, rng, progress)


def _as_input(estimator: Any, patches: np.ndarray, channel_axis: int | None) -> np.ndarray:
    if isinstance(estimator, SignalEstimator):
        return channels_back(patches, estimator.channel_axis)
    return channels_back(patches, channel_axis).reshape(len(patches), -1)


def _fit_estimator(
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
    estimator.set_params(**settings)
    inputs: Any = _as_input(estimator, patches, channel_axis)
    if is_ours and patches.ndim == 5:  # small volumes have the shape of colour photos
        inputs = Signals([patches], estimator.channel_axis, may_be_photos=False)
    with config_context(transform_output="default"):
        if not isinstance(estimator, FrozenEstimator):
            estimator.fit(inputs)
    _estimator_residuals(estimator, channel_axis, patches[:64])  # a misfit shows now, not later
    return estimator


def _approximate(estimator: Any, inputs: np.ndarray) -> Any:
    """The estimator may be anyone's, so it is asked what it can do, and not what it is."""
    if hasattr(estimator, "reconstruct"):
        return estimator.reconstruct(inputs)
    codes = estimator.transform(inputs)
    return estimator.inverse_transform(codes) if hasattr(estimator, "inverse_transform") else codes


def _estimator_residuals(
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
