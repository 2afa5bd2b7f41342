"""`ConvSparseCoder`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from scipy import sparse
from sklearn import get_config
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted

from .._inputs import parameters as rules
from .._inputs.atoms import may_weigh, read_start, read_unweighed
from .._inputs.memory import allocate_batches
from .._inputs.objective import choose_weights
from .._inputs.optics import read_odd_psf
from .._inputs.parameters import refuse_ignored
from .._inputs.reading import read_signals
from .._inputs.results import check_out, gather_pieces
from .._inputs.signals import Signals
from .._learning.atoms.alternation import AtomProblem, update_online
from .._learning.atoms.starts import learn_dictionary
from .._learning.atoms.training import (
    TrainingSet,
    prepare_weighed,
    shows_new_events,
)
from .._models.events.survey import examine
from .._models.report import make_report
from .._models.sparse.coding import POOLINGS, BatchCoder, decode_batch
from .._models.sparse.greedy import Limits
from .._models.sparse.lasso import MAX_ROUNDS
from .._models.sparse.statistics import Statistics
from .._ops.arrays import channels_back
from .._ops.geometry import Shape
from .._ops.pieces import Piece, with_totals
from .._problem.penalties import lasso_penalty
from .base import all_or_nothing
from .coder_base import CODING_POSITIONS
from .coder_events import EventSearch
from .names import NumberedColumns
from .solver_warnings import then_warn, warn_about

_LEARNING_PARAMETERS = ("dict_init", "n_init", "rank1")
_WAY_OUT = "Use transform with sparse_output=True or with pooling, or pass fewer samples."


class ConvSparseCoder(NumberedColumns, EventSearch):
    """Explain signals, images or volumes as sparse sums of shifted atoms.

    Minimises ``½‖x − D z‖² + beta_·‖z‖₁`` over the codes ``z`` and the unit-norm atoms of ``D``,
    by alternating minimisation. If recordings have events, the error is weighed by their
    background, and the atoms become the mean waveforms of the kinds of event.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        The number of atoms. ``"auto"`` is 8, 32 or 16 for 1, 2 or 3 spatial axes; for
        recordings with events, one for each kind, up to 8.
    atom_size : int, tuple of int or "auto", default="auto"
        ``"auto"`` follows the events of recordings. Otherwise it is 32, 8×8 or 5×5×5, and less on
        short signals.
    beta : float, default=0.1
        The weight of the ℓ1 penalty. Larger values give fewer non-zeros.
    beta_scale : {"relative", "absolute"}, default="relative"
        ``"relative"`` multiplies ``beta`` by `scale_`; in recordings with events, by the size of
        each sample's own. ``"absolute"`` weighs nothing.
    dictionary : array-like of shape (n_components, *atom) or None, default=None
        Fixed atoms, each laid out like a sample. They are scaled to unit norm.
    dict_init : {"data", "random", "dct", "spams"} or array-like, default="data"
        Where learning starts: unlike patches of the data (or the kinds of event), noise, cosines, a
        patch dictionary learned by SPAMS, or given atoms.
    n_init : int, default=1
        Runs of learning, of which the best is kept. Mean waveforms need only one.
    algorithm : {"lasso", "threshold", "omp"}, default="lasso"
        How to code: the lasso, one soft threshold of ``Dᵀx`` (atoms are still learned with the
        lasso), or orthogonal matching pursuit.
    max_stripe_nonzeros : int or None, default=None
        For ``"omp"``: the most non-zeros in any stripe, the ℓ0,∞ norm.
    max_error : float or None, default=None
        For ``"omp"``: stop once a sample's residual has this ℓ2 norm, in the data's units.
    positive : bool, default=False
        Keep the codes non-negative.
    loss : {"squared", "huber"}, default="squared"
        Huber's loss grows only linearly beyond ``delta``, so outliers pull neither codes nor atoms.
    delta : float or "auto", default="auto"
        For ``"huber"``, in the data's units. ``"auto"`` follows the noise and ``beta``.
    l1_ratio : float, default=1.0
        Below 1, the elastic net: this share of ``beta`` weighs ``‖z‖₁``, and the rest ``½‖z‖²``.
        Similar atoms then share their codes.
    psf : array-like or None, default=None
        The data is ``D z`` convolved with this, over the spatial axes and as by
        `scipy.ndimage.convolve`. The atoms and `decode` are then sharp, and `reconstruct` blurred.
    rank1 : bool, default=False
        Learn atoms that are one channel pattern times one waveform.
    tol : float or "auto", default="auto"
        ``"auto"`` stops each sample's lasso about 0.03% above its optimum, judged by its progress.
        A number is the relative duality gap to stop at: a true bound, and a far stricter one.
    max_iter : int or "auto", default="auto"
        The most rounds of learning (60, or 3 for mean waveforms), or with ``dictionary`` of each
        lasso (2,000).
    max_positions : int, default=2**19
        Learning draws random samples and crops from data with more positions than this.
    boundary : {"zero", "circular"}, default="zero"
        Whether atoms overhang the edges or wrap round.
    baseline : {"auto", None}, default="auto"
        ``"auto"`` removes each sample's offset and whatever varies more slowly than an atom. With
        None, recordings have no background either.
    nan_policy : {"raise", "omit"}, default="raise"
        ``"omit"`` takes NaN as missing, and leaves it out of the data term.
    sparse_output : bool, default=False
        Make `transform` return a CSR matrix, without ever holding dense codes.
    pooling : {None, "mean", "max"}, default=None
        Make `transform` return the mean or the largest magnitude of each atom's map.
    channel_axis : int or None, default=None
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
    atom_size_ : int or tuple of int
        Their length, or their shape if they have several axes.
    beta_ : float
        The penalty, in the data's units.
    ridge_ : float
        The weight of ``½‖z‖²``. That of ``‖z‖₁`` is ``beta_ * l1_ratio``.
    delta_ : float or None
        Where Huber's loss turns linear.
    scale_ : float
        The norm of a strong patch of the training data: the 99th percentile, without artefacts.
        In recordings with events, the norm of a typical one.
    objective_history_ : ndarray of shape (n_iter_,)
        The objective of the best model after each round, or of each batch of `partial_fit`.
    n_iter_ : int
        The rounds of learning.
    by_events_ : bool
        Whether the atoms are mean waveforms, rather than learned with the lasso.

    References
    ----------
    Wohlberg (2016), Efficient algorithms for convolutional sparse representations, IEEE
    Transactions on Image Processing 25(1).

    Papyan, Sulam and Elad (2017), Working locally thinking globally: theoretical guarantees for
    convolutional sparse coding, IEEE Transactions on Signal Processing 65(21).

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn_csc import ConvSparseCoder
    >>> x = np.convolve(np.arange(8000) % 400 == 200, np.hanning(25), "same")
    >>> x += np.random.default_rng(0).normal(0, 0.02, len(x))
    >>> coder = ConvSparseCoder(random_state=0).fit([x])
    >>> coder.encode([x]).shape
    (1, 1, 8000)
    >>> len(coder.find_events([x]).position)
    20
    """

    _rules: ClassVar = {
        "n_components": rules.AUTO | rules.ATOM_COUNT,
        "atom_size": rules.AUTO | rules.SIZE,
        "beta": rules.NONNEGATIVE,
        "dictionary": rules.NONE | rules.ARRAY,
        "dict_init": rules.one_of("data", "random", "dct", "spams") | rules.ARRAY,
        "n_init": rules.COUNT,
        "algorithm": rules.one_of("lasso", "threshold", "omp"),
        "max_stripe_nonzeros": rules.NONE | rules.COUNT,
        "max_error": rules.NONE | rules.NONNEGATIVE,
        "positive": rules.FLAG,
        "loss": rules.one_of("squared", "huber"),
        "delta": rules.AUTO | rules.POSITIVE,
        "l1_ratio": rules.SHARE,
        "psf": rules.NONE | rules.ARRAY,
        "rank1": rules.FLAG,
        "tol": rules.AUTO | rules.NONNEGATIVE,
        "max_positions": rules.COUNT,
        "sparse_output": rules.FLAG,
        "pooling": rules.one_of(None, *POOLINGS),
    }

    _built_in = (
        *("n_components", "atom_size", "dictionary", "psf", "boundary", "baseline"),
        *("beta", "beta_scale", "l1_ratio", "loss", "delta"),
    )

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
        loss: str = "squared",
        delta: float | str = "auto",
        l1_ratio: float = 1.0,
        psf: Any = None,
        rank1: bool = False,
        tol: float | str = "auto",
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
        atoms, training = read_start(self, signals, rng)
        self.scale_, self.peak_ = training.scale, training.peak
        self.psf_, self.l1_ratio_ = read_odd_psf(self.psf, signals), float(self.l1_ratio)
        self.beta_, self.ridge_, self.delta_ = choose_weights(self, atoms, self.psf_, training)
        self.background_ = training.background and training.background.flatten()
        self.n_iter_, self.objective_history_ = 0, np.empty(0)
        self.by_events_ = training.kinds is not None
        self.n_positions_seen_ = sum(batch[:, 0].size for batch in training.batches)
        self.flat_input_ = signals.is_flat
        if self.dictionary is None:
            atoms = self._learn(training, atoms, rng)
        self.components_ = channels_back(atoms, self.channel_axis).copy()
        return self

    @all_or_nothing
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Learn from one more batch, in memory that does not grow with the batches seen.

        If the recordings so far had no events, learning starts afresh at the first that have.
        """
        if not hasattr(self, "components_"):
            return self.fit(X)
        signals, rng = self._read(X), self._new_rng()
        if self._brings_first_events(signals, rng):
            return self.fit(X)
        if self.dictionary is None:
            self._learn_more(signals, rng)
        return self

    def encode(self, X: Any) -> Any:
        """Code maps ``(n_samples, n_components, *spatial)``; a list if samples differ in size."""
        return self._encode(self._read(X))

    def decode(self, codes: Any) -> Any:
        """``D z`` for code maps, without any baseline."""
        self._check_fitted()
        maps, dictionary = read_signals(codes, channel_axis=0, name="codes"), self._dictionary()
        if (maps.n_channels, maps.rank) != (len(dictionary.atoms), self.n_spatial_axes_):
            got = (maps.n_channels, *maps.shapes[0])
            raise ValueError(
                f"codes must have shape (n_samples, {len(dictionary.atoms)}, *spatial), with "
                f"{self.n_spatial_axes_} spatial axes; got samples of {got}."
            )
        return self._decode(maps.batches(CODING_POSITIONS).unread, maps)

    def transform(self, X: Any) -> Any:
        """Each sample's code maps as one row, flattened in C order or pooled."""
        signals = self._read(X)
        if self.pooling is not None:
            return self._pool(signals)
        if signals.shape is None:
            raise ValueError(
                "Samples of different sizes give rows of different widths. Use encode or pooling."
            )
        if self.sparse_output:
            parts = list(self._codes(signals, as_rows=True))
            rows = parts[0] if len(parts) == 1 else sparse.vstack(parts, format="csr")
            as_array = get_config()["sparse_interface"] == "sparray"
            return sparse.csr_array(rows) if as_array else rows
        return self._encode(signals).reshape(len(signals), -1)

    def inverse_transform(self, X: Any, spatial_shape: Shape | None = None) -> Any:
        """`decode` for rows. Give ``spatial_shape`` for images of another size than in ``fit``."""
        self._check_fitted()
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
        step = max(1, CODING_POSITIONS // math.prod(spatial_shape))
        batches = [(rows[first : first + step], shape) for first in range(0, rows.shape[0], step)]
        like = np.broadcast_to(rows.dtype.type(0), (rows.shape[0], 1, *spatial_shape))
        return self._decode(batches, Signals([like]))

    def reconstruct(self, X: Any, out: Any = None) -> Any:
        """The approximation of ``X`` in its shape and units, baseline restored and gaps filled.

        ``out``, any array of that shape that can be assigned by slices, receives it in blocks.
        """
        signals = self._read(X)
        check_out(out, signals)
        pieces = self._with_gains(self._pieces(signals))
        pieces = (
            signals.surveyed(pieces, None, self._mapper()) if self.nan_policy == "omit" else pieces
        )
        return gather_pieces(signals, pieces, self._map(BatchCoder.reconstruct, pieces), out)

    @property
    def atom_size_(self) -> int | Shape:
        """The atoms' length, or their shape if they have several axes."""
        check_is_fitted(self)
        shape = self._dictionary().atom_shape
        return shape if len(shape) > 1 else shape[0]

    def score(self, X: Any, y: Any = None) -> float:
        """The share of the energy of hidden values that the codes of the others predict.

        A fixed tenth of the values is hidden. Too small a ``beta`` fits noise and predicts worse,
        so scores compare across ``beta``. The best is 1, and zero codes get 0.
        """
        pieces = self._with_gains(self._pieces(self._read(X)), hides=True)
        error, energy = np.sum(list(self._map(BatchCoder.prediction_error, pieces)), axis=0)
        return float(1 - error / energy) if energy else 0.0

    def _count_columns(self) -> int:
        n_atoms = len(self.components_)
        return n_atoms if self.pooling else n_atoms * math.prod(self._training_shape())

    @property
    def _named_beta(self) -> float | None:
        return None if self.algorithm == "omp" else self.beta

    def _built_in_values(self) -> dict[str, Any]:
        # The lasso and the threshold share their atoms and their beta.
        return super()._built_in_values() | {"algorithm": self.algorithm == "omp"}

    def _check_combinations(self) -> None:
        if self.algorithm == "omp":
            refuse_ignored(self, ["beta", "positive", "l1_ratio"], 'with algorithm="omp"')
            if self.max_stripe_nonzeros is None and self.max_error is None:
                raise ValueError('algorithm="omp" needs max_stripe_nonzeros or max_error to stop.')
        else:
            refuse_ignored(self, ["max_stripe_nonzeros", "max_error"], 'unless algorithm="omp"')
            if self.beta == 0 and (self.algorithm == "lasso" or self.dictionary is None):
                raise ValueError("beta must be above 0 for the lasso, whose codes it keeps sparse.")
        if self.algorithm != "lasso":
            refuse_ignored(self, ["loss"], 'unless algorithm="lasso"')
        if self.loss != "huber":
            refuse_ignored(self, ["delta"], 'unless loss="huber"')
        if self.dictionary is not None:
            refuse_ignored(self, _LEARNING_PARAMETERS, "with a fixed dictionary")
        if self.pooling is not None:
            refuse_ignored(self, ["sparse_output"], "with pooling")
        if self.channel_axis is None:
            refuse_ignored(self, ["rank1"], "without channel_axis")

    def _learn(
        self, training: TrainingSet, atoms: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        problem = self._problem(
            atoms if training.kinds is None else training.kinds.astype(atoms.dtype)
        )
        best, history = learn_dictionary(
            problem,
            [batch / self._unit for batch in training.batches],
            rng,
            self._learning_mapper(),
            self._given_max_iter,
            problem.dictionary.atoms if problem.dictionary.atoms.any() else self.dict_init,
            1 if self.by_events_ else self.n_init,
            self._progress("Learning atoms"),
        )
        self._record(best.statistics, history)
        has_codes = bool(best.statistics.usage.any())
        warn_about([make_report(training.batches[0], has_codes)], self._given_tol, self._named_beta)
        return problem.in_data_units(best.atoms)

    def _brings_first_events(self, signals: Signals, rng: np.random.Generator) -> bool:
        atoms = self._dictionary().atoms
        if (
            not self.background_
            or self._weighing()
            or not may_weigh(self, signals, atoms.shape[2:])
        ):
            return False
        training = read_start(self, signals, rng)[1]
        if self.dictionary is not None:
            return bool(training.background and training.background.contrast)
        return not Statistics(*self.statistics_).usage.any() or shows_new_events(training, atoms)

    def _learn_more(self, signals: Signals, rng: np.random.Generator) -> None:
        atoms, unit = self._dictionary().atoms, self._unit
        if background := self._weighing():
            sample = signals.draw(atoms.shape[2:], self.max_positions, rng)
            survey = examine(sample, atoms.shape[2], background, atoms)
            training = prepare_weighed(survey, survey.whitened_details())
            unit *= training.scale / self.scale_
        else:
            training = read_unweighed(self, signals, atoms, rng)
        batches = [(batch / unit).astype(atoms.dtype) for batch in training.batches]
        n_positions = sum(batch[:, 0].size for batch in batches)
        self.n_positions_seen_ += n_positions
        past, share = Statistics(*self.statistics_), n_positions / self.n_positions_seen_
        problem = self._problem(atoms)
        new = update_online(problem, past, share, batches, rng, self._learning_mapper())
        self._record(new.statistics, [new.objective])
        self.components_ = channels_back(problem.in_data_units(new.atoms), self.channel_axis).copy()

    def _record(self, statistics: Statistics, objectives: list[float]) -> None:
        counts_atoms = self.max_error is not None
        scaled = np.multiply(objectives, 1 if counts_atoms else self._unit**2)
        self.statistics_ = tuple(statistics)
        self.objective_history_ = np.concatenate([self.objective_history_, scaled])
        self.n_iter_ = len(self.objective_history_)

    def _problem(self, atoms: np.ndarray) -> AtomProblem:
        error = None if self.max_error is None else self.max_error / self._unit
        limits = Limits(self.max_stripe_nonzeros, error) if self.algorithm == "omp" else None
        problem = AtomProblem(
            self._dictionary(atoms),
            bool(self.positive),
            bool(self.rank1),
            limits,
            variant=self._variant,
        )
        background = self._weighing()
        return problem.whitened(background.whitener, self.by_events_) if background else problem

    def _coder(self) -> BatchCoder:
        self._check_combinations()
        background, beta = self._weighing(), 0.0 if self.algorithm == "omp" else self._unit
        return BatchCoder(
            dictionary=self._seen(),
            variant=self._variant._replace(psf=None),
            algorithm=self.algorithm,
            penalty=lasso_penalty(beta / (self.scale_ if background else 1), self.positive),
            tol=self._given_tol,
            max_rounds=(self.dictionary is not None and self._given_max_iter) or MAX_ROUNDS,
            limits=Limits(self.max_stripe_nonzeros, self.max_error),
            baseline=self.baseline,
            background=background,
        )

    def _pieces(self, signals: Signals) -> list[Piece]:
        return self._batches(signals).pieces(self._coder().tiles)

    def _with_gains(self, pieces: list[Piece], hides: bool = False) -> list[Piece]:
        if self.algorithm != "threshold":
            return pieces
        return with_totals(
            pieces, partial(self._coder().gain_products, hides=hides), self._mapper()
        )

    def _map(self, method: Callable[..., Any], pieces: list[Piece]) -> Iterator[Any]:
        """Yield a `BatchCoder` method's result for each piece, then warn once."""
        return self._then_warn(self._mapper("Coding")(partial(method, self._coder()), pieces))

    def _codes(self, signals: Signals, as_rows: bool) -> Iterator[Any]:
        results = self._coder().all_codes(self._pieces(signals), self._mapper("Coding"), as_rows)
        return self._then_warn(results)

    def _then_warn(self, results: Iterator[Any]) -> Iterator[Any]:
        return then_warn(results, self._given_tol, self._named_beta, self.dictionary is not None)

    def _pool(self, signals: Signals) -> np.ndarray:
        pooled = np.zeros((len(signals), len(self.components_)), signals.dtype)
        pieces = self._pieces(signals)
        parts = self._map(partial(BatchCoder.pool, how=self.pooling), pieces)
        for piece, part in zip(pieces, parts, strict=True):
            pooled[piece.rows] = POOLINGS[self.pooling](pooled[piece.rows], part)
        return pooled

    def _encode(self, signals: Signals) -> Any:
        batches = self._batches(signals)
        shapes = [(shape[0], len(self.components_), *shape[2:]) for shape in batches.shapes]
        maps, outs = allocate_batches(shapes, signals.dtype, _WAY_OUT)
        for codes, out in zip(self._codes(signals, as_rows=False), outs, strict=True):
            codes.to_maps(out)
        return maps

    def _decode(self, batches: Sequence[Any], maps: Signals) -> Any:
        results = self._mapper()(partial(decode_batch, self._dictionary()), batches)
        return replace(maps, channel_axis=self.channel_axis, is_flat=self.flat_input_).gather(
            results
        )
