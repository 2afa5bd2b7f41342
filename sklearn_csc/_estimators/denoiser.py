"""`GradientFlowDenoiser`."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin

from .._inputs import parameters as rules
from .._inputs.memory import allocate
from .._inputs.signals import (
    Signals,
    as_floats,
    channels_back,
    channels_first,
    check_rank,
    choose_atom_shape,
    compute_dtype,
    read_signals,
    refuse_unmarked_colour,
)
from .._learning.flow import ACTIVATIONS, initial_flow, train_flow
from .._learning.noisy_pairs import PAIR_POSITIONS, Source, draw_pairs
from .._models.denoising import flow_changes, regulariser, remove_noise, stein_risks
from .._models.flow import Flow
from .._models.noise import Noise, measure_noise
from .._ops.patches import spread_patches, subsample
from .._ops.threads import Runner, thread_runner
from .._storage.archive import read_archive, write_archive
from .base import SignalEstimator, all_or_nothing
from .jobs import count_threads, map_batches, progress
from .noise_levels import NOISE_BATCH, one_level, pooled_levels, sample_noise

_SHIPPED = {1: "grey.npz", 3: "colour.npz"}
_AUTO_ATOM = (31, 7, 3)
_VIEWED_VALUES, _SAMPLED_VALUES = 1 << 28, 1 << 24  # past the first, the second is drawn
_EPOCHS, _MIN_UPDATES, _MAX_UPDATES = 60, 10, 4500
_CHECKPOINT_SECONDS = 60
_MODEL_PARAMETERS = (
    "n_components",
    "atom_size",
    "n_groups",
    "n_steps",
    "flow",
    "activation",
    "tied",
)
_TRAINING_PARAMETERS = ("batch_size", "learning_rate", "train_noise", "warm_start", "checkpoint")


class GradientFlowDenoiser(OneToOneFeatureMixin, SignalEstimator):
    """Denoise by a few gradient steps on a learned regulariser.

    Each step is ``u ← u − ∇E_t(u) − λ_t(u − f)`` from the noisy input ``f``, where
    ``E(u) = Σψ(Wu)`` and ``u − ∇E(u)`` is an auto-encoder with tied weights. Signals are divided
    by their noise level first, so one model serves any level and unit. Edges are mirrored.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        Filters per step.
    atom_size : int, tuple of int or "auto", default="auto"
        The filters' size. ``"auto"`` is 31, 7×7 or 3×3×3, and less on short signals.
    n_groups : int or "auto", default="auto"
        Learned activations per step. Each acts on a learned pool of squared responses.
    n_steps : int, default=5
        Steps of the flow.
    flow : {"skip", "autoencoder"}, default="skip"
        The energy: ``Σψ(Wu)``, or that plus ``½‖u‖²`` with ``u`` less its mean.
    activation : {"learned", "huber", "student"}, default="learned"
        The fixed ones act on one response each: the smooth Huber potential ``√(1 + t²)`` and
        ``log(1 + t²)``. Only their height and width are learned.
    tied : bool, default=False
        Share one energy across steps, drop the data term, and shorten any step that would raise
        the energy.
    noise_std : float or "auto", default="auto"
        The level of white noise, in the data's units. ``"auto"`` estimates the level and the
        spectrum in each sample.
    beta : float, default=1.0
        The strength, as a multiple of the noise level.
    model : {None, "natural"}, default=None
        ``"natural"`` uses the weights shipped for grey and colour photos, and learns nothing.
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
    channel_axis : {None, 0, -1}, default=None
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
        The unit-norm filters, each laid out like a sample. A tied flow has one set.
    mixing_ : ndarray of shape (n_steps, n_groups, n_components)
        The weight of each squared response in each pool.
    polynomials_ : ndarray of shape (n_steps, n_groups, 7)
        The activations.
    data_weights_ : ndarray of shape (n_steps,)
        The weights λ_t of the data term.
    noise_std_ : float
        The given level, or the typical level of the data given to ``fit``.
    channel_noise_ : ndarray of shape (n_channels,)
        The same for each channel.
    objective_history_ : ndarray of shape (n_iter_,)
        The log of each minibatch's mean squared error, in units of the noise.
    n_iter_ : int
        The updates made.
    """

    _rules: ClassVar = {
        "n_components": rules.AUTO | rules.COUNT,
        "atom_size": rules.AUTO | rules.SIZE,
        "n_groups": rules.AUTO | rules.COUNT,
        "n_steps": rules.COUNT,
        "flow": rules.one_of("skip", "autoencoder"),
        "activation": rules.one_of(*ACTIVATIONS),
        "tied": rules.FLAG,
        "beta": rules.NONNEGATIVE,
        "model": rules.one_of(None, "natural"),
        "batch_size": rules.COUNT,
        "learning_rate": rules.POSITIVE,
        "train_noise": rules.NONE
        | rules.Rule(
            lambda pair: rules.sequence_of(rules.POSITIVE).accepts(pair) and len(pair) == 2,
            "a pair of numbers above 0",
        ),
        "warm_start": rules.FLAG,
        "checkpoint": rules.NONE | rules.PATH,
    }

    def __init__(
        self,
        n_components: int | str = "auto",
        atom_size: int | tuple[int, ...] | str = "auto",
        *,
        n_groups: int | str = "auto",
        n_steps: int = 5,
        flow: str = "skip",
        activation: str = "learned",
        tied: bool = False,
        noise_std: float | str = "auto",
        beta: float = 1.0,
        model: str | None = None,
        max_iter: int | str = "auto",
        batch_size: int = 2,
        learning_rate: float = 1.0,
        train_noise: tuple[float, float] | None = None,
        warm_start: bool = False,
        checkpoint: str | Path | None = None,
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
            self._read(X)
        start = self._flow() if resumes else None
        signals = self._read_first(X)
        self.channel_noise_ = pooled_levels(signals, self.noise_std)
        self.noise_std_ = one_level(self.channel_noise_)
        self.n_iter_, self.objective_history_ = 0, np.empty(0)
        if self.model is None:
            self._train(start, signals, clean)
        elif clean is not None:
            raise ValueError('clean has no effect with model="natural". Use model=None to learn.')
        else:
            self._refuse_ignored(
                (*_MODEL_PARAMETERS, *_TRAINING_PARAMETERS, "max_iter"), 'with model="natural"'
            )
            self._keep(_shipped_flow(signals), np.dtype(np.float32))
        return self

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any = None, clean: Any = None) -> Self:
        """Train on one more batch, for a number of updates that grows with its size."""
        if not hasattr(self, "components_"):
            return self.fit(X, clean=clean)
        signals = self._read(X)
        if self.model is None:
            self._train(self._flow(), signals, clean)
        return self

    def transform(self, X: Any) -> Any:
        """Denoise: floats in the shape, container and units of ``X``, never clipped."""
        signals = self._read(X)
        allocate((signals.n_positions, signals.n_channels), signals.dtype)
        return signals.gather(self._map(self._denoise, signals))

    def score(self, X: Any, y: Any = None) -> float:
        """Minus Stein's unbiased estimate of the mean squared error. Needs no clean data."""
        return -float(np.concatenate(list(self._map(self._risks, self._read(X)))).mean())

    def trajectory(self, X: Any) -> list[Any]:
        """The ``n_steps + 1`` iterates from ``X`` to ``transform(X)``, each shaped like ``X``."""
        signals = self._read(X)
        shape = (len(self.data_weights_) + 1, signals.n_positions, signals.n_channels)
        allocate(shape, signals.dtype, "Use transform, which keeps the last iterate only.")
        return [
            signals.gather(part) for part in zip(*self._map(self._iterates, signals), strict=True)
        ]

    def energy(self, X: Any, step: int = 0) -> np.ndarray:
        """Each sample's regulariser ``σ²·E_step(u/σ)``, where ``σ`` is ``beta * noise_std_``."""
        parts = self._map(partial(self._regulariser, step, False), self._read(X))
        return np.concatenate(list(parts))

    def energy_gradient(self, X: Any, step: int = 0) -> Any:
        """The gradient of `energy`, shaped like ``X``: what that step subtracts from it."""
        signals = self._read(X)
        return signals.gather(self._map(partial(self._regulariser, step, True), signals))

    def _map(self, method: Callable[..., Any], signals: Signals) -> Iterator[Any]:
        rules.check_values({"beta": self.beta, "noise_std": self.noise_std}, self._rules)
        batches = signals.batches(NOISE_BATCH)
        return map_batches(method, batches, self.n_jobs, self.verbose, "Denoising")

    def _noise(self, batch: np.ndarray, strength: float = 1.0) -> Noise:
        noise = sample_noise(batch, self.noise_std, self.channel_noise_)
        return noise._replace(std=noise.std * strength)

    def _denoise(self, batch: np.ndarray, run: Runner) -> np.ndarray:
        noise = self._noise(batch, self.beta)
        return remove_noise(self._flow(), batch, noise, compute_dtype(batch.dtype), run)

    def _risks(self, batch: np.ndarray, run: Runner) -> np.ndarray:
        return stein_risks(self._flow(), batch, self._noise(batch), self.beta, run)

    def _iterates(self, batch: np.ndarray, run: Runner) -> list[np.ndarray]:
        noise, batch = self._noise(batch, self.beta), as_floats(batch)
        changes = flow_changes(self._flow(), batch, noise, batch.dtype, False, run)
        return [batch.copy(), *(batch + change for change in changes)]

    def _regulariser(
        self, step: int, derivative: bool, batch: np.ndarray, run: Runner
    ) -> np.ndarray:
        if step not in range(-len(self.data_weights_), len(self.data_weights_)):
            raise ValueError(f"step must be an int below {len(self.data_weights_)}; got {step!r}.")
        levels = self.channel_noise_ if isinstance(self.noise_std, str) else self.noise_std
        std = self.beta * np.full(batch.shape[:2], levels, float)
        result = regulariser(self._flow(), as_floats(batch), std, step, derivative, run)
        return result.astype(compute_dtype(batch.dtype)) if derivative else result

    def _flow(self) -> Flow:
        filters = np.array([channels_first(bank, self.channel_axis) for bank in self.components_])
        weights = filters, self.mixing_, self.polynomials_, self.data_weights_
        return Flow(*weights, self.flow == "autoencoder", bool(self.tied))

    def _keep(self, flow: Flow, dtype: np.dtype) -> None:
        banks = [channels_back(bank, self.channel_axis) for bank in flow.filters]
        self.components_ = np.array(banks, dtype)
        self.mixing_, self.polynomials_, self.data_weights_ = (
            np.array(weights, dtype) for weights in flow[1:4]
        )

    def _new_flow(self, signals: Signals, rng: np.random.Generator) -> Flow:
        shape = choose_atom_shape(self.atom_size, signals, _AUTO_ATOM)
        if self.atom_size == "auto":
            shape = tuple(max(3, size | 1) for size in shape)  # odd sizes mirror evenly
        elif max(shape) == 1:
            raise ValueError("atom_size must be at least 2: a filter compares neighbours.")
        autoencoder, n_taps = self.flow == "autoencoder", int(np.prod(shape))
        n_filters = self.n_components
        if isinstance(n_filters, str):
            # The auto-encoder rebuilds the signal from its responses, so it needs a whole basis.
            n_filters = signals.n_channels * (n_taps if autoencoder else min(n_taps - 1, 32))
        n_groups = self.n_groups
        if self.activation != "learned":
            self._refuse_ignored(["n_groups"], "with a fixed activation")
            n_groups = n_filters
        elif isinstance(n_groups, str):
            n_groups = min(n_filters, 8 * signals.n_channels, 32)
        elif n_groups > n_filters:
            raise ValueError(f"n_groups={n_groups} exceeds the {n_filters} filters. Lower it.")
        sizes = (self.n_steps, n_groups, n_filters, signals.n_channels, *shape)
        return initial_flow(sizes, self.activation, autoencoder, bool(self.tied), rng)

    def _source(self, batch: np.ndarray, paired: bool) -> Source:
        """Decide what noise a batch holds, and at which levels to train on it."""
        if paired:
            noisy, clean = np.split(batch, 2, axis=1)
            return Source(noisy, self._noise(noisy), clean, np.empty(0))
        shape = batch.shape[:2]
        if self.train_noise is not None:
            levels = np.multiply.outer(self.train_noise, np.ones(shape))
            return Source(batch, Noise(np.zeros(shape), [None] * len(batch)), None, levels)
        noise = self._noise(batch)
        least = noise.std * np.sqrt(1.25)  # the noise added is half of that held
        if isinstance(self.noise_std, str):
            # Nearly clean data must prepare the flow for any noise that comes later.
            values = spread_patches(batch, (1,) * (batch.ndim - 2), NOISE_BATCH)
            spread = values.std(axis=1, dtype=float).reshape(shape)
            levels = np.maximum(least, np.multiply.outer([0.02, 0.8], spread))
            return Source(batch, noise, None, np.where(noise.std < 0.1 * spread, levels, least))
        measured = measure_noise(batch).std
        is_clean = measured < 0.6 * noise.std
        levels = np.array([np.where(is_clean, noise.std, least)] * 2)
        return Source(
            batch, noise._replace(std=np.where(is_clean, measured, noise.std)), None, levels
        )

    def _sources(self, signals: Signals, clean: Any, rng: np.random.Generator) -> list[Source]:
        batches = signals.batches(NOISE_BATCH)
        if clean is not None:
            self._refuse_ignored(["train_noise"], "when clean is given")
            targets = read_signals(clean, self.channel_axis, self.signal_shape, name="clean")
            samples = [[x for stack in s.stacks for x in stack] for s in (signals, targets)]
            if [x.shape for x in samples[0]] != [x.shape for x in samples[1]]:
                raise ValueError(
                    "clean must hold one target of the same shape for each sample of X."
                )
            stacks = [np.concatenate(pair)[None] for pair in zip(*samples, strict=True)]
            batches = Signals(stacks, 0, True, False).batches(NOISE_BATCH)
        if signals.n_positions * signals.n_channels > _VIEWED_VALUES:
            batches = subsample(batches, _SAMPLED_VALUES // signals.n_channels, 1, rng)
        return [self._source(batch, clean is not None) for batch in batches]

    def _train(self, start: Flow | None, signals: Signals, clean: Any) -> None:
        rng = self._new_rng()
        flow = start or self._new_flow(signals, rng)
        sources = self._sources(signals, clean, rng)
        sizes = np.cumsum([source.signals.size for source in sources])
        draw = partial(draw_pairs, sources, sizes, flow.filters.shape[3:], self.batch_size, rng)
        n_updates = self.max_iter
        if isinstance(n_updates, str):
            wanted = _EPOCHS * signals.n_positions // (self.batch_size * PAIR_POSITIONS)
            n_updates = min(max(wanted, _MIN_UPDATES), _MAX_UPDATES)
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
            updates = train_flow(flow, draw, n_updates, rate, self.activation, run)
            for loss, current in progress(updates, n_updates, self.verbose, "Training"):
                losses.append(loss)
                if time.monotonic() > saved_at + _CHECKPOINT_SECONDS:
                    keep(current())
                    saved_at = time.monotonic()
        keep(current())


@cache
def _read_shipped(name: str) -> Flow:
    classes = {GradientFlowDenoiser.__name__: GradientFlowDenoiser}
    return read_archive(Path(__file__).parents[1] / "_weights" / name, classes)._flow()


def _shipped_flow(signals: Signals) -> Flow:
    refuse_unmarked_colour(signals)
    check_rank(signals, 2, 'a photo for model="natural"')
    if signals.n_channels not in _SHIPPED:
        raise ValueError(
            f'model="natural" takes photos of 1 or 3 channels, and X has {signals.n_channels}. '
            "Check channel_axis, or use model=None to learn from your data."
        )
    return _read_shipped(_SHIPPED[signals.n_channels])
