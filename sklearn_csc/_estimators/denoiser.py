"""`GradientFlowDenoiser`."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from .._inputs import parameters as rules
from .._inputs.examples import read_examples
from .._inputs.flows import check_resumable, choose_architecture, count_updates
from .._inputs.limits import MAX_GUIDE_WIDTH, MAX_STEPS
from .._inputs.memory import check_fits
from .._inputs.noise import one_level, pooled_levels, read_noise_std
from .._inputs.optics import read_optics
from .._inputs.parameters import refuse_ignored
from .._inputs.reading import check_rank, refuse_unmarked_colour, refuse_unobserved
from .._inputs.results import check_out, gather_pieces
from .._inputs.signals import Signals
from .._learning.flow.pairs import draw_minibatches
from .._learning.flow.parameters import ACTIVATIONS, initial_flow
from .._learning.flow.training import train_flow
from .._models.flow.channels import ChannelFlows
from .._models.flow.running import BatchDenoiser, Flows, OwnFlow
from .._models.flow.weights import Flow, name_arrays, read_arrays
from .._models.noise.policy import NoisePolicy
from .._models.restoring.restorer import BatchRestorer
from .._ops.arrays import channels_back, channels_first, compute_dtype
from .._ops.pieces import Piece
from .._ops.threads import thread_runner
from .._storage.archive import read_archive, write_archive
from .base import SignalEstimator, all_or_nothing
from .denoising import map_restorer
from .jobs import count_threads
from .names import SameColumns

# For each model, how its files' names start, and the roles that it has weights for.
SHIPPED = {"natural": ("", ("", "_blind", "_finishing")), "fast": ("fast_", ("", "_blind"))}
_CHECKPOINT_SECONDS = 60  # little is lost in a crash, and little time goes into saving
_SIZE_PARAMETERS = ("n_components", "atom_size", "n_groups", "n_steps", "n_scales", "guide_width")
_MODEL_PARAMETERS = (*_SIZE_PARAMETERS, "flow", "activation", "tied")
_TRAINING_PARAMETERS = ("batch_size", "learning_rate", "train_noise", "warm_start", "checkpoint")


class GradientFlowDenoiser(SameColumns, SignalEstimator):
    """Denoise by a few gradient steps on a learned regulariser.

    Each step is ``u ← u − ∇E_t(u) − λ_t(u − f)`` from the noisy input ``f``, where
    ``E(u) = Σψ(Wu)`` and ``u − ∇E(u)`` is an auto-encoder with tied weights. Responses are judged
    against the local noise level, so one model serves any level and unit. Edges are mirrored.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        Filters per step, at the finest scale. Coarser scales have two thirds as many. With over 16
        channels, ``"auto"`` learns filters of one channel, which serve each principal component.
    atom_size : int, tuple of int or "auto", default="auto"
        The filters' size. ``"auto"`` is 31, 7×7 or 3×3×3, and less on short signals.
    n_groups : int or "auto", default="auto"
        Learned activations per step. Each acts on a learned pool of squared responses.
    n_steps : int, default=5
        Steps of the flow.
    n_scales : int or "auto", default="auto"
        Each step adds an energy on the signal at each of this many resolutions, halved from one
        to the next. ``"auto"`` is 1 unless the filters and the kind of flow are left at their
        defaults, and then 3 for images and 2 for volumes, where they are large enough.
    guide_width : int or None, default=None
        The maps in each layer of a guide: a small network that reads the noisy input, and sets
        the flow's thresholds at each position. It pays off with plenty of clean data.
    flow : {"skip", "autoencoder"}, default="skip"
        The energy: ``Σψ(Wu)``, or that plus ``½‖u‖²`` with ``u`` less its mean.
    activation : {"learned", "huber", "student"}, default="learned"
        The fixed ones act on one response each: the smooth Huber potential ``√(1 + t²)`` and
        ``log(1 + t²)``. Only their height and width are learned.
    tied : bool, default=False
        Share one energy across steps, drop the data term, and shorten any step that would raise
        the energy.
    noise_std : float, array-like or "auto", default="auto"
        The level of white noise, in the data's units: one number, one for each channel, or a map
        shaped like a sample. ``"auto"`` measures each sample's noise, as `noise_map` does, with
        its spectrum, and also removes hot pixels and stripes from images and volumes.
    beta : float, default=1.0
        The strength, as a multiple of the noise level.
    psf : array-like or None, default=None
        The blur of the samples, over their spatial axes, as `scipy.ndimage.convolve` takes it.
        ``transform`` undoes it as `restore` does, and ``fit`` learns what the sharp ones look like.
    model : {None, "natural", "fast"}, default=None
        ``"natural"`` uses the weights shipped for images, with any number of channels, and
        learns nothing. ``"fast"`` uses smaller ones, which do a third of the work.
    max_iter : int or "auto", default="auto"
        Minibatch updates. ``"auto"`` grows with the data, up to 4,500.
    batch_size : int, default=2
        Crops of about 4,096 positions in each minibatch.
    learning_rate : float, default=1.0
        Multiplies the step sizes of Adam.
    train_noise : (float, float) or None, default=None
        Declares ``X`` clean, and trains over this range of noise levels, in the data's units.
    warm_start : bool, default=False
        Let ``fit`` start from the weights of the last fit.
    checkpoint : path or None, default=None
        Where ``fit`` saves the model every minute, for `load`.
    nan_policy : {"raise", "omit"}, default="raise"
        With ``"omit"``, NaN and masked entries are missing values, and ``transform`` fills them.
    channel_axis : int or None, default=None
        The axis of the channels, within one sample.
    signal_shape : tuple of int or None, default=None
        The shape of one sample, when the rows of ``X`` are flattened samples.
    n_jobs : int or None, default=None
        Parallel jobs, as in joblib. The result does not depend on it.
    random_state : int, generator or None, default=None
        Seeds the training.
    verbose : int, default=0
        Show a progress bar.

    Attributes
    ----------
    components_ : ndarray of shape (n_steps, n_components, *atom)
        The finest scale's unit-norm filters, each laid out like a sample. A tied flow has one set.
    mixing_ : ndarray of shape (n_steps, n_groups, n_components)
        The weight of each squared response in each pool.
    polynomials_ : ndarray of shape (n_steps, n_groups, 7)
        The activations.
    data_weights_ : ndarray of shape (n_steps,)
        The weights λ_t of the data term.
    coarse_scales_ : list of dict
        The ``filters`` (channels first), ``mixing`` and ``polynomials`` of each coarser scale.
    guide_ : list of dict
        The guide's weights at each scale; empty if there is no guide.
    shipped_ : dict
        With a ``model``, all the shipped flows that the samples may need. The attributes
        above then show the one for white noise, in colour for three channels and else in grey.
    noise_std_ : float
        The given level, or the typical level of the data given to ``fit``.
    channel_noise_ : ndarray of shape (n_channels,)
        The same for each channel.
    objective_history_ : ndarray of shape (n_iter_,)
        The log of each minibatch's mean squared error, in units of the noise.
    n_iter_ : int
        The updates made.

    References
    ----------
    Chen and Pock (2017), Trainable nonlinear reaction diffusion, IEEE Transactions on Pattern
    Analysis and Machine Intelligence 39(6).

    Pang, Zheng, Quan and Ji (2021), Recorrupted-to-recorrupted: unsupervised deep learning for
    image denoising, CVPR.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn_csc import GradientFlowDenoiser
    >>> clean = np.sin(np.arange(5000) / 20)
    >>> noisy = clean + np.random.default_rng(0).normal(0, 0.2, len(clean))
    >>> [result] = GradientFlowDenoiser(random_state=0).fit_transform([noisy])
    >>> print(np.std(result - clean) < 0.1)
    True
    """

    _rules: ClassVar = {
        "n_components": rules.AUTO | rules.ATOM_COUNT,
        "atom_size": rules.AUTO | rules.SIZE,
        "n_groups": rules.AUTO | rules.COUNT,
        "n_steps": rules.count_up_to(MAX_STEPS),
        "n_scales": rules.AUTO | rules.COUNT,
        "guide_width": rules.NONE | rules.count_up_to(MAX_GUIDE_WIDTH),
        "flow": rules.one_of("skip", "autoencoder"),
        "activation": rules.one_of(*ACTIVATIONS),
        "tied": rules.FLAG,
        "beta": rules.NONNEGATIVE,
        "psf": rules.NONE | rules.ARRAY,
        "model": rules.one_of(None, *SHIPPED),
        "batch_size": rules.COUNT,
        "learning_rate": rules.POSITIVE,
        "train_noise": rules.NONE | rules.POSITIVE_PAIR,
        "warm_start": rules.FLAG,
        "checkpoint": rules.NONE | rules.PATH,
    }

    _built_in = (*_MODEL_PARAMETERS, "model")

    def __init__(
        self,
        n_components: int | str = "auto",
        atom_size: int | tuple[int, ...] | str = "auto",
        *,
        n_groups: int | str = "auto",
        n_steps: int = 5,
        n_scales: int | str = "auto",
        guide_width: int | None = None,
        flow: str = "skip",
        activation: str = "learned",
        tied: bool = False,
        noise_std: Any = "auto",
        beta: float = 1.0,
        psf: Any = None,
        model: str | None = None,
        max_iter: int | str = "auto",
        batch_size: int = 2,
        learning_rate: float = 1.0,
        train_noise: tuple[float, float] | None = None,
        warm_start: bool = False,
        checkpoint: str | Path | None = None,
        nan_policy: str = "raise",
        channel_axis: int | None = None,
        signal_shape: tuple[int, ...] | None = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self._store_parameters(locals())

    @all_or_nothing
    def fit(self, X: Any, y: Any = None, clean: Any = None) -> Self:
        """Learn the flow from ``X``, noisy or clean. ``clean`` gives paired targets for ``X``."""
        resumes = self.warm_start and hasattr(self, "components_")
        if resumes:
            self._read(X, may_change=self._built_in)  # `check_resumable` judges those
        start = self._resumed_flow() if resumes and self.model is None else None
        signals = self._read_first(X)
        read_optics(self.psf, signals)
        self.channel_noise_ = pooled_levels(signals, self.noise_std)
        self.noise_std_ = one_level(self.channel_noise_)
        self.n_iter_, self.objective_history_ = 0, np.empty(0)
        if self.model is None:
            self._train(start, signals, clean)
        elif clean is not None:
            raise ValueError(f'clean has no effect with model="{self.model}". Use model=None.')
        else:
            unused = (*_MODEL_PARAMETERS, *_TRAINING_PARAMETERS, "max_iter")
            refuse_ignored(self, unused, f'with model="{self.model}"')
            refuse_unmarked_colour(signals)
            check_rank(signals, 2, f'a photo for model="{self.model}"')
            flows = shipped_flows(self.model, signals.n_channels)
            self._keep(flows["colour" if signals.n_channels == 3 else "grey"], np.dtype(np.float32))
            self.shipped_ = {name: name_arrays(flow, np.float32) for name, flow in flows.items()}
        return self

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any = None, clean: Any = None) -> Self:
        """Train on one more batch, for a number of updates that grows with its size."""
        if not hasattr(self, "components_"):
            return self.fit(X, clean=clean)
        signals = self._read(X, may_change=self._built_in if self.model is None else ())
        if self.model is None:
            self._train(self._resumed_flow(), signals, clean)
        return self

    def transform(self, X: Any, out: Any = None) -> Any:
        """Denoise: floats in the shape, container and units of ``X``.

        ``out``, any array of that shape that can be assigned by slices, receives them in blocks.
        """
        signals = self._read(X)
        check_out(out, signals)
        pieces, results = self._map(BatchRestorer.restore_piece, signals)
        return gather_pieces(signals, pieces, (states[0] for states in results), out)

    def score(self, X: Any, y: Any = None) -> float:
        """Minus Stein's unbiased estimate of the mean squared error. Needs no clean data."""
        signals = self._read(X)
        sums = np.zeros((len(signals), 2))
        for piece, part in zip(*self._map(BatchRestorer.judge_piece, signals), strict=True):
            sums[piece.rows] += part
        return -float(np.mean(sums[:, 0] / sums[:, 1]))

    def trajectory(self, X: Any) -> list[Any]:
        """The ``n_steps + 1`` iterates from ``X`` to ``transform(X)``, each shaped like ``X``."""
        signals, n_steps = self._read(X), len(self.data_weights_)
        shape = (n_steps + 1, signals.n_positions, signals.n_channels)
        check_fits(shape, signals.dtype, "Use transform, which keeps the last iterate only.")
        inputs = (batch.astype(compute_dtype(batch.dtype)) for batch in signals.batches())
        pieces, results = self._map(partial(BatchRestorer.restore_piece, n_last=n_steps), signals)
        steps = [gather_pieces(signals, pieces, states) for states in zip(*results, strict=True)]
        return [signals.gather(inputs), *steps]

    def energy(self, X: Any, step: int = 0, noisy: Any = None) -> np.ndarray:
        """Each sample's regulariser ``σ²·E_step(u/σ)``, where ``σ`` is ``beta * noise_std_``.

        A guide sets the energy from the samples ``noisy``, which by default are ``X`` itself.
        """
        energies = self._regulariser(BatchDenoiser.energies, self._read(X), step, noisy)
        return np.concatenate(list(energies))

    def energy_gradient(self, X: Any, step: int = 0, noisy: Any = None) -> Any:
        """The gradient of `energy` for fixed ``noisy``: what that step subtracts from ``X``."""
        signals = self._read(X)
        return signals.gather(self._regulariser(BatchDenoiser.gradients, signals, step, noisy))

    def _policy(self, signals: Signals) -> NoisePolicy:
        return NoisePolicy(read_noise_std(self.noise_std, signals), self.channel_noise_)

    def _denoiser(self, policy: NoisePolicy) -> BatchDenoiser:
        if self.shipped_:
            flows = {name: read_arrays(arrays) for name, arrays in self.shipped_.items()}
            return BatchDenoiser(ChannelFlows(flows), policy, self.beta)
        return BatchDenoiser(self._own(self._flow()), policy, self.beta)

    def _own(self, flow: Flow) -> Flows:
        return OwnFlow(flow) if flow.n_channels == self.n_channels_ else ChannelFlows.of_one(flow)

    def _map(
        self, method: Callable[..., Any], signals: Signals
    ) -> tuple[list[Piece], Iterator[Any]]:
        if self.nan_policy == "omit":
            refuse_unobserved(signals, or_channel=True)
        optics = read_optics(self.psf, signals)
        restorer = BatchRestorer(self._denoiser(self._policy(signals)), optics)
        return map_restorer(method, restorer, signals, self.n_jobs, self.verbose)

    def _regulariser(
        self, method: Callable[..., np.ndarray], signals: Signals, step: int, noisy: Any
    ) -> Iterator[np.ndarray]:
        if step not in range(-len(self.data_weights_), len(self.data_weights_)):
            raise ValueError(f"step must be an int below {len(self.data_weights_)}; got {step!r}.")
        given = self._policy(signals).given
        policy = NoisePolicy(self.channel_noise_ if given is None else given)
        batches = signals.batches()
        inputs = batches if noisy is None else self._read(noisy).batches_like(signals, "noisy")
        work = partial(method, self._denoiser(policy), step=step)
        return self._mapper("Denoising")(
            work, list(zip(batches.unread, inputs.unread, strict=True))
        )

    def _flow(self) -> Flow:
        filters = np.array([channels_first(bank, self.channel_axis) for bank in self.components_])
        finest = {"filters": filters, "mixing": self.mixing_, "polynomials": self.polynomials_}
        banks = [finest, *self.coarse_scales_]
        arrays = {"banks": banks, "guide": self.guide_, "data_weights": self.data_weights_}
        return read_arrays(arrays, self.flow == "autoencoder", bool(self.tied))

    def _resumed_flow(self) -> Flow:
        check_resumable(self, flow := self._flow())
        return flow

    def _keep(self, flow: Flow, dtype: np.dtype) -> None:
        arrays = name_arrays(flow, dtype)
        finest, *self.coarse_scales_ = arrays["banks"]
        banks = [channels_back(bank, self.channel_axis) for bank in finest["filters"]]
        self.components_ = np.array(banks)
        self.mixing_, self.polynomials_ = finest["mixing"], finest["polynomials"]
        self.guide_, self.data_weights_ = arrays["guide"], arrays["data_weights"]
        self.shipped_ = {}

    def _train(self, start: Flow | None, signals: Signals, clean: Any) -> None:
        rng = self._new_rng()
        flow = start or initial_flow(choose_architecture(self, signals), rng)
        is_blurred = self.psf is not None and clean is None and self.train_noise is None
        n_updates = self._given_max_iter or count_updates(
            signals, flow, self.batch_size, is_blurred
        )
        self.n_positions_seen_ = getattr(self, "n_positions_seen_", 0) + signals.n_positions
        # A batch moves the weights less, the smaller its share of all the data.
        rate = self.learning_rate * (signals.n_positions / self.n_positions_seen_) ** 0.5
        losses, saved_at = list(self.objective_history_), time.monotonic()

        def keep(current: Flow) -> None:
            self._keep(current, signals.dtype)
            self.n_iter_, self.objective_history_ = len(losses), np.array(losses, np.float32)
            if self.checkpoint is not None:
                write_archive(self, self.checkpoint, {type(self).__name__: type(self)})

        with thread_runner(count_threads(self.n_jobs)) as run:
            policy = self._policy(signals)
            sources = read_examples(self, signals, clean, flow, policy, n_updates, rng, run)
            draws = draw_minibatches(sources, flow, self.batch_size, rng)
            updates = train_flow(flow, draws, n_updates, rate, self.activation, run)
            for loss, current in self._progress("Training")(updates, n_updates):
                losses.append(loss)
                if time.monotonic() > saved_at + _CHECKPOINT_SECONDS:
                    keep(current())
                    saved_at = time.monotonic()
        keep(current())


@cache
def _read_shipped(name: str) -> Flow:
    classes = {GradientFlowDenoiser.__name__: GradientFlowDenoiser}
    stored = read_archive(Path(__file__).parents[1] / "_weights" / f"{name}.npz", classes)
    return read_arrays(name_arrays(stored._flow(), np.float32))


def shipped_flows(model: str, n_channels: int) -> dict[str, Flow]:
    """Those that images with this many channels may need."""
    kinds = ("grey", "colour") if n_channels >= 3 else ("grey",)
    prefix, roles = SHIPPED[model]
    return {kind + role: _read_shipped(prefix + kind + role) for kind in kinds for role in roles}
