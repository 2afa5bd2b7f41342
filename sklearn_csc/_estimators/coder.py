"""`ConvSparseCoder`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn.base import ClassNamePrefixFeaturesOutMixin
from sklearn.utils import Bunch, check_array
from sklearn.utils.validation import check_is_fitted

from .._inputs import parameters as rules
from .._inputs.memory import allocate_batches, check_fits
from .._inputs.parameters import refuse_ignored
from .._inputs.reading import check_atoms_match, choose_atom_shape, read_atoms, read_signals
from .._inputs.signals import Signals
from .._learning.atoms.alternation import AtomProblem, update_online
from .._learning.atoms.starts import TrainingSet, learn_dictionary, prepare_training
from .._models.report import make_report
from .._models.sparse.coding import POOLINGS, BatchCoder, decode_batch
from .._models.sparse.greedy import Limits
from .._models.sparse.lasso import MAX_ROUNDS
from .._models.sparse.statistics import Statistics
from .._ops.arrays import channels_back, channels_first
from .._ops.convolution import unit_norm
from .._ops.geometry import Shape
from .._problem.operators import Dictionary
from .._problem.penalties import lasso_penalty
from .base import SignalEstimator, all_or_nothing
from .solver_warnings import then_warn, warn_about

_AUTO_ATOM = (32, 8, 5)
_AUTO_COMPONENTS = (8, 32, 16)
_LEARNING_PARAMETERS = ("dict_init", "n_init", "rank1")
_CODING_POSITIONS = 1 << 17  # a round has a fixed cost, which small samples share
_WAY_OUT = "Use transform with sparse_output=True or with pooling, or pass fewer samples."


class ConvSparseCoder(ClassNamePrefixFeaturesOutMixin, SignalEstimator):
    """Explain signals, images or volumes as sparse sums of shifted atoms.

    Minimises ``½‖x − D z‖² + beta_·‖z‖₁`` over the codes ``z`` and the unit-norm atoms of ``D``,
    by alternating minimisation.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        The number of atoms. ``"auto"`` is 8, 32 or 16 for 1, 2 or 3 spatial axes.
    atom_size : int, tuple of int or "auto", default="auto"
        ``"auto"`` is 32, 8×8 or 5×5×5, and less on short signals.
    beta : float, default=0.1
        The weight of the ℓ1 penalty. Larger values give fewer non-zeros.
    beta_scale : {"relative", "absolute"}, default="relative"
        ``"relative"`` multiplies ``beta`` by `scale_`.
    dictionary : array-like of shape (n_components, *atom) or None, default=None
        Fixed atoms, each laid out like a sample. They are scaled to unit norm.
    dict_init : {"data", "random", "dct", "spams"} or array-like, default="data"
        Where learning starts: unlike patches of the data, noise, cosines, a patch dictionary
        learned by SPAMS, or given atoms.
    n_init : int, default=1
        Runs of learning, of which the best is kept.
    algorithm : {"lasso", "threshold", "omp"}, default="lasso"
        How to code: the lasso, one soft threshold of ``Dᵀx`` (atoms are still learned with the
        lasso), or orthogonal matching pursuit.
    max_stripe_nonzeros : int or None, default=None
        For ``"omp"``: the most non-zeros in any stripe, the ℓ0,∞ norm.
    max_error : float or None, default=None
        For ``"omp"``: stop once a sample's residual has this ℓ2 norm, in the data's units.
    positive : bool, default=False
        Keep the codes non-negative.
    rank1 : bool, default=False
        Learn atoms that are one channel pattern times one waveform.
    tol : float, default=1e-2
        The relative duality gap at which each sample's lasso stops. The objective itself is
        usually tens of times nearer to its optimum.
    max_iter : int or "auto", default="auto"
        The most rounds of learning (60), or with ``dictionary`` of each lasso (2,000).
    max_positions : int, default=2**19
        Learning draws random samples and crops from data with more positions than this.
    boundary : {"zero", "circular"}, default="zero"
        Whether atoms overhang the edges or wrap round.
    baseline : {"auto", None}, default="auto"
        ``"auto"`` removes each sample's offset and whatever varies more slowly than an atom.
    nan_policy : {"raise", "omit"}, default="raise"
        ``"omit"`` takes NaN as missing, and leaves it out of the data term.
    sparse_output : bool, default=False
        Make `transform` return a CSR matrix, without ever holding dense codes.
    pooling : {None, "mean", "max"}, default=None
        Make `transform` return the mean or the largest magnitude of each atom's map.
    channel_axis : {None, 0, -1}, default=None
        The axis of the channels, within one sample.
    signal_shape : tuple of int or None, default=None
        The shape of one sample, when the rows of ``X`` are flattened samples.
    n_jobs : int or None, default=None
        Parallel jobs, as in joblib. The result does not depend on it.
    random_state : int, generator or None, default=None
        Seeds the learning.
    verbose : int, default=0
        Show a progress bar.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, *atom)
        The unit-norm atoms, each laid out like a sample.
    beta_ : float
        The penalty, in the data's units.
    scale_ : float
        The norm of a strong patch of the training data: the 99th percentile, without artefacts.
    objective_history_ : ndarray of shape (n_iter_,)
        The objective of the best model after each round, or of each batch of `partial_fit`.
    n_iter_ : int
        The rounds of learning.
    """

    _rules: ClassVar = {
        "n_components": rules.AUTO | rules.COUNT,
        "atom_size": rules.AUTO | rules.SIZE,
        "beta": rules.NONNEGATIVE,
        "dictionary": rules.NONE | rules.ARRAY,
        "dict_init": rules.one_of("data", "random", "dct", "spams") | rules.ARRAY,
        "n_init": rules.COUNT,
        "algorithm": rules.one_of("lasso", "threshold", "omp"),
        "max_stripe_nonzeros": rules.NONE | rules.COUNT,
        "max_error": rules.NONE | rules.NONNEGATIVE,
        "positive": rules.FLAG,
        "rank1": rules.FLAG,
        "tol": rules.NONNEGATIVE,
        "max_positions": rules.COUNT,
        "sparse_output": rules.FLAG,
        "pooling": rules.one_of(None, *POOLINGS),
    }

    def __init__(
        self,
        n_components: int | str = "auto",
        atom_size: int | tuple[int, ...] | str = "auto",
        *,
        beta: float = 0.1,
        beta_scale: str = "relative",
        dictionary: Any = None,
        dict_init: Any = "data",
        n_init: int = 1,
        algorithm: str = "lasso",
        max_stripe_nonzeros: int | None = None,
        max_error: float | None = None,
        positive: bool = False,
        rank1: bool = False,
        tol: float = 1e-2,
        max_iter: int | str = "auto",
        max_positions: int = 2**19,
        boundary: str = "zero",
        baseline: str | None = "auto",
        nan_policy: str = "raise",
        sparse_output: bool = False,
        pooling: str | None = None,
        channel_axis: int | None = None,
        signal_shape: tuple[int, ...] | None = None,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self._store_parameters(locals())

    @all_or_nothing
    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the atoms, unless ``dictionary`` gives them, and freeze the scale of ``beta``."""
        self._check_combinations()
        signals = self._read_first(X)
        rng = self._new_rng() if self.dictionary is None else np.random.default_rng(0)
        atoms = self._given_atoms(signals)
        training = self._prepare(signals, atoms.shape[2:], rng)
        self.scale_, self.peak_ = training.scale, training.peak
        self.beta_ = float(self.beta) * (self.scale_ if self.beta_scale == "relative" else 1)
        self.n_iter_, self.objective_history_ = 0, np.empty(0)
        self.n_positions_seen_ = sum(batch[:, 0].size for batch in training.batches)
        self.flat_input_ = signals.is_flat
        if self.dictionary is None:
            best, history = learn_dictionary(
                self._problem(atoms),
                [batch / self._unit for batch in training.batches],
                rng,
                self._mapper(),
                self._given_max_iter,
                self.dict_init if isinstance(self.dict_init, str) else atoms,
                self.n_init,
                self._progress("Learning atoms"),
            )
            atoms = best.atoms
            self._record(best.statistics, history)
            has_codes = bool(best.statistics.usage.any())
            warn_about([make_report(training.batches[0], has_codes)], self.tol, self._named_beta)
        self.components_ = channels_back(atoms, self.channel_axis).copy()
        return self

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Learn from one more batch, in memory that does not grow with the batches seen."""
        if not hasattr(self, "components_"):
            return self.fit(X)
        signals = self._read(X)
        if self.dictionary is None:
            self._learn_more(signals, self._new_rng())
        return self

    def encode(self, X: Any) -> Any:
        """Code maps ``(n_samples, n_components, *spatial)``; a list if samples differ in size."""
        return self._encode(self._read(X))

    def decode(self, codes: Any) -> Any:
        """``D z`` for code maps, without any baseline."""
        check_is_fitted(self)
        maps, dictionary = read_signals(codes, channel_axis=0, name="codes"), self._dictionary()
        if (maps.n_channels, maps.rank) != (len(dictionary.atoms), self.n_spatial_axes_):
            got = (maps.n_channels, *maps.shapes[0])
            raise ValueError(
                f"codes must have shape (n_samples, {len(dictionary.atoms)}, *spatial), with "
                f"{self.n_spatial_axes_} spatial axes; got samples of {got}."
            )
        return self._decode(maps.batches(_CODING_POSITIONS), maps)

    def transform(self, X: Any) -> Any:
        """Each sample's code maps as one row, flattened in C order or pooled."""
        signals = self._read(X)
        if self.pooling is not None:
            return np.concatenate(
                list(self._map(partial(BatchCoder.pool, how=self.pooling), signals))
            )
        if signals.shape is None:
            raise ValueError(
                "Samples of different sizes give rows of different widths. Use encode or pooling."
            )
        if self.sparse_output:
            return sparse.vstack(list(self._map(BatchCoder.rows, signals)), format="csr")
        return self._encode(signals).reshape(len(signals), -1)

    def inverse_transform(self, X: Any, spatial_shape: Shape | None = None) -> Any:
        """`decode` for rows. Give ``spatial_shape`` for images of another size than in ``fit``."""
        check_is_fitted(self)
        if self.pooling is not None:
            raise ValueError("Pooled features cannot be inverted. Use pooling=None.")
        rows = check_array(X, accept_sparse="csr", dtype=[np.float64, np.float32])
        n_atoms = len(self.components_)
        if spatial_shape is None:
            is_line = self.n_spatial_axes_ == 1
            spatial_shape = (rows.shape[1] // n_atoms,) if is_line else self._training_shape()
        shape = (n_atoms, *spatial_shape)
        if math.prod(shape) != rows.shape[1]:
            raise ValueError(
                f"X has {rows.shape[1]} columns, but code maps of shape {shape} have "
                f"{math.prod(shape)}. Pass the signals' spatial_shape."
            )
        step = max(1, _CODING_POSITIONS // math.prod(spatial_shape))
        batches = [(rows[first : first + step], shape) for first in range(0, rows.shape[0], step)]
        like = np.broadcast_to(rows.dtype.type(0), (rows.shape[0], 1, *spatial_shape))
        return self._decode(batches, Signals([like]))

    def reconstruct(self, X: Any) -> Any:
        """The approximation of ``X`` in its shape and units, baseline restored and gaps filled."""
        signals = self._read(X)
        check_fits((signals.n_positions, signals.n_channels), signals.dtype)
        return signals.gather(self._map(BatchCoder.reconstruct, signals))

    def find_events(self, X: Any, min_amplitude: float | None = None) -> Bunch:
        """List the occurrences of the atoms, in order. Artefacts are left out.

        Parameters
        ----------
        X : array-like or list of arrays
            The samples.
        min_amplitude : float or None, default=None
            Leave out weaker events. By default ``2 * beta_``, or 0 for ``"omp"``.

        Returns
        -------
        events : Bunch
            ``sample``, ``atom``, ``position`` (n_events, n_spatial_axes) of the waveform's peak,
            and ``amplitude``, the multiple of the atom, corrected for the lasso's shrinkage.
        """
        rules.check_values(
            {"min_amplitude": min_amplitude}, {"min_amplitude": rules.NONE | rules.NONNEGATIVE}
        )
        find = partial(BatchCoder.events, usual_peak=getattr(self, "peak_", 0), least=min_amplitude)
        parts, first = [], 0
        for events in self._map(find, self._read(X)):
            parts.append((events.samples + first, events.atoms, events.positions, events.values))
            first += events.shape[0]
        columns = map(np.concatenate, zip(*parts, strict=True))
        return Bunch(**dict(zip(("sample", "atom", "position", "amplitude"), columns, strict=True)))

    def score(self, X: Any, y: Any = None) -> float:
        """The share of the energy of hidden values that the codes of the others predict.

        A fixed tenth of the values is hidden. Too small a ``beta`` fits noise and predicts worse,
        so scores compare across ``beta``. The best is 1, and zero codes get 0.
        """
        error, energy = np.sum(list(self._map(BatchCoder.prediction_error, self._read(X))), axis=0)
        return float(1 - error / energy) if energy else 0.0

    @property
    def _n_features_out(self) -> int:
        n_atoms = len(self.components_)
        return n_atoms if self.pooling else n_atoms * math.prod(self._training_shape())

    @property
    def _unit(self) -> float:
        return self.scale_ if self.algorithm == "omp" else self.beta_

    @property
    def _named_beta(self) -> float | None:
        return None if self.algorithm == "omp" else self.beta

    def _check_combinations(self) -> None:
        if self.algorithm == "omp":
            refuse_ignored(self, ["beta", "positive"], 'with algorithm="omp"')
            if self.max_stripe_nonzeros is None and self.max_error is None:
                raise ValueError('algorithm="omp" needs max_stripe_nonzeros or max_error to stop.')
        else:
            refuse_ignored(self, ["max_stripe_nonzeros", "max_error"], 'unless algorithm="omp"')
            if self.beta == 0 and (self.algorithm == "lasso" or self.dictionary is None):
                raise ValueError("beta must be above 0 for the lasso, whose codes it keeps sparse.")
        if self.algorithm != "lasso":
            refuse_ignored(self, ["tol"], 'unless algorithm="lasso"')
        if self.dictionary is not None:
            refuse_ignored(self, _LEARNING_PARAMETERS, "with a fixed dictionary")
        if self.pooling is not None:
            refuse_ignored(self, ["sparse_output"], "with pooling")
        if self.channel_axis is None:
            refuse_ignored(self, ["rank1"], "without channel_axis")

    def _given_atoms(self, signals: Signals) -> np.ndarray:
        """The fixed or starting atoms, or else zeros of the right shape."""
        name = "dict_init" if self.dictionary is None else "dictionary"
        if isinstance(given := getattr(self, name), str):
            shape = choose_atom_shape(self.atom_size, signals, _AUTO_ATOM)
            n_atoms = self.n_components
            if isinstance(n_atoms, str):
                n_atoms = min(
                    _AUTO_COMPONENTS[signals.rank - 1],
                    2 * signals.n_channels * math.prod(shape) - 1,
                )
            lags = (n_atoms, n_atoms, *(2 * size - 1 for size in shape))
            check_fits((6, *lags), signals.dtype, "Lower n_components or atom_size.")
            return np.zeros((n_atoms, signals.n_channels, *shape), signals.dtype)
        atoms = read_atoms(given, self.channel_axis, name)
        check_atoms_match(signals, atoms.shape, f"each atom of {name}")
        choose_atom_shape(atoms.shape[2:], signals, _AUTO_ATOM, f"the atom_size of {name}")
        rules.check_agrees("n_components", self.n_components, len(atoms), name)
        rules.check_agrees("atom_size", self.atom_size, atoms.shape[2:], name)
        return unit_norm(atoms)

    def _prepare(
        self, signals: Signals, atom_shape: Shape, rng: np.random.Generator
    ) -> TrainingSet:
        sample = signals.draw(atom_shape, self.max_positions, rng)
        return prepare_training(sample, atom_shape, self.boundary, self.baseline)

    def _learn_more(self, signals: Signals, rng: np.random.Generator) -> None:
        atoms = self._dictionary().atoms
        training = self._prepare(signals, atoms.shape[2:], rng)
        batches = [(batch / self._unit).astype(atoms.dtype) for batch in training.batches]
        n_positions = sum(batch[:, 0].size for batch in batches)
        self.n_positions_seen_ += n_positions
        past, share = Statistics(*self.statistics_), n_positions / self.n_positions_seen_
        new = update_online(self._problem(atoms), past, share, batches, rng, self._mapper())
        self._record(new.statistics, [new.objective])
        self.components_ = channels_back(new.atoms, self.channel_axis).copy()

    def _record(self, statistics: Statistics, objectives: list[float]) -> None:
        counts_atoms = self.max_error is not None
        scaled = np.multiply(objectives, 1 if counts_atoms else self._unit**2)
        self.statistics_ = tuple(statistics)
        self.objective_history_ = np.concatenate([self.objective_history_, scaled])
        self.n_iter_ = len(self.objective_history_)

    def _dictionary(self, atoms: np.ndarray | None = None) -> Dictionary:
        atoms = channels_first(self.components_, self.channel_axis) if atoms is None else atoms
        return Dictionary(atoms, self.boundary)

    def _problem(self, atoms: np.ndarray) -> AtomProblem:
        error = None if self.max_error is None else self.max_error / self._unit
        limits = Limits(self.max_stripe_nonzeros, error) if self.algorithm == "omp" else None
        return AtomProblem(self._dictionary(atoms), bool(self.positive), bool(self.rank1), limits)

    def _map(self, method: Callable[..., Any], signals: Signals) -> Iterator[Any]:
        """Yield a `BatchCoder` method's result for each batch, then warn once."""
        coder = BatchCoder(
            dictionary=self._dictionary(),
            algorithm=self.algorithm,
            penalty=lasso_penalty(0.0 if self.algorithm == "omp" else self.beta_, self.positive),
            tol=self.tol,
            max_rounds=(self.dictionary is not None and self._given_max_iter) or MAX_ROUNDS,
            limits=Limits(self.max_stripe_nonzeros, self.max_error),
            baseline=self.baseline,
        )
        results = self._mapper("Coding")(partial(method, coder), signals.batches(_CODING_POSITIONS))
        return then_warn(results, self.tol, self._named_beta)

    def _encode(self, signals: Signals) -> Any:
        batches = signals.batches(_CODING_POSITIONS)
        shapes = [(shape[0], len(self.components_), *shape[2:]) for shape in batches.shapes]
        maps, outs = allocate_batches(shapes, signals.dtype, _WAY_OUT)
        for codes, out in zip(self._map(BatchCoder.codes, signals), outs, strict=True):
            codes.to_maps(out)
        return maps

    def _decode(self, batches: Sequence[Any], maps: Signals) -> Any:
        results = self._mapper()(partial(decode_batch, self._dictionary()), batches)
        return replace(maps, channel_axis=self.channel_axis, is_flat=self.flat_input_).gather(
            results
        )
