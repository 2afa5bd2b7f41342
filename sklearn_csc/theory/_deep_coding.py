"""A greedy solver for the deep coding problem, which checks its own answer."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .._inputs import parameters as rules
from .._inputs.parameters import per_layer
from .._inputs.reading import check_atoms_match, read_signals
from .._models.sparse.greedy import Limits, refit_support, solve_greedily
from .._ops.geometry import stripe_shape
from .._ops.sparse import Codes
from .._ops.stripes import stripe_counts
from .._problem.operators import Chain, Dictionary
from ._measures import compose, most_nonzeros
from ._model import Stack, read_plain_model

_RULES = {"max_stripe_nonzeros": rules.COUNT, "max_error": rules.NONNEGATIVE}
_PRUNED_SHARE = 8  # one in this many of the offending non-zeros goes in each round


@dataclass(frozen=True)
class DeepCodes:
    """An answer to the deep coding problem, and the constraints that it was measured to meet.

    Attributes
    ----------
    codes : list of ndarray of shape (n_samples, K_i, *positions)
        ``[Γ₁, …, Γ_K]``.
    stripe_sparsity : ndarray of shape (n_samples, n_layers)
        That of each ``Γ_i``.
    errors : ndarray of shape (n_samples, n_layers)
        ``‖Γ_{i−1} − D_iΓ_i‖₂``, where ``Γ₀`` is the signal.
    meets_sparsity, meets_error : ndarray of bool of shape (n_samples, n_layers)
        Whether each is within its limit; the errors, up to rounding.
    """

    codes: list[np.ndarray] = field(repr=False)
    stripe_sparsity: np.ndarray
    errors: np.ndarray
    meets_sparsity: np.ndarray
    meets_error: np.ndarray

    @property
    def feasible(self) -> np.ndarray:
        """Whether each sample meets every constraint. False does not prove that no answer does."""
        return np.asarray((self.meets_sparsity & self.meets_error).all(axis=1))


class _Problem:
    """One set of constraints. Its methods take one sample, as ``(1, C, *spatial)``."""

    def __init__(self, model: Stack, limits: list[Limits], dtype: np.dtype) -> None:
        self.limits, self.dtype = limits, dtype
        layers = zip(model.atoms, model.strides, strict=True)
        self.dictionaries = [Dictionary(atoms, "circular", stride) for atoms, stride in layers]
        self.stripes = [stripe_shape(d.atom_shape, d.stride) for d in self.dictionaries]
        atoms, stride = compose(model)
        self.effective = Dictionary(atoms, "circular", stride)

    def solve(self, signal: np.ndarray) -> DeepCodes:
        """The first feasible answer, or else the one nearest to the signal."""
        answers = []
        for codes in self._candidates(signal):
            answers.append(self._check(signal, [maps.astype(self.dtype) for maps in codes]))
            if answers[-1].feasible.all():
                return answers[-1]
        consistent = (answer for answer in answers if answer.meets_error[0, 1:].all())
        return min(consistent, key=lambda answer: answer.errors[0, 0])

    def _candidates(self, signal: np.ndarray) -> Iterator[list[np.ndarray]]:
        layered = [signal]
        for i, dictionary in enumerate(self.dictionaries):
            layered.append(self._pursue(dictionary, layered[-1], i, i))
        yield self._project(signal, layered[-1])
        if len(self.limits) > 1:
            yield self._project(signal, self._pursue(self.effective, signal, -1, 0))
            yield layered[1:]  # of use where the deeper errors may be above zero

    def _allowed(self, target: np.ndarray, layer: int) -> float:
        rounding = float(np.finfo(self.dtype).eps) ** 0.7 * np.linalg.norm(target.astype(float))
        return float((self.limits[layer].error or 0) + rounding)

    def _pursue(
        self, dictionary: Dictionary, target: np.ndarray, layer: int, first_layer: int
    ) -> np.ndarray:
        """OMP for the codes of ``layer``, from the input of ``first_layer``."""
        norms = np.linalg.norm(dictionary.atoms.reshape(len(dictionary.atoms), -1), axis=1)
        norms[norms == 0] = 1
        unit = dictionary._replace(atoms=(dictionary.atoms.T / norms).T)
        limits = self.limits[layer]._replace(error=self._allowed(target, first_layer))
        codes = solve_greedily(unit, target, limits, self.stripes[layer])
        return codes._replace(values=codes.values / norms[codes.atoms]).to_maps()

    def _project(self, signal: np.ndarray, last: np.ndarray) -> list[np.ndarray]:
        """Fit the last layer to the signal, and thin it until all that it synthesises is sparse."""
        while True:
            last = refit_support(self.effective, signal, Codes.from_maps(last)).to_maps()
            codes = Chain(self.dictionaries).stages(last)[1:]
            offenders = np.flatnonzero(self._crowded(codes) & (last != 0))
            if not len(offenders):
                return codes
            weakest = offenders[np.argsort(np.abs(last.flat[offenders]))]
            last.flat[weakest[: 1 + len(weakest) // _PRUNED_SHARE]] = 0

    def _crowded(self, codes: list[np.ndarray]) -> np.ndarray:
        """Flag the last layer's entries that feed an overfull stripe of any layer."""
        blame = np.zeros(codes[0].shape)
        for i, (maps, stripe) in enumerate(zip(codes, self.stripes, strict=True)):
            if i:
                support = (self.dictionaries[i].atoms != 0).astype(float)
                blame = self.dictionaries[i]._replace(atoms=support).adjoint(blame)
            counts = stripe_counts(np.count_nonzero(maps, axis=1), stripe)
            blame += stripe_counts(counts > self.limits[i].stripe_nonzeros, stripe)[:, None]
        return blame > 0

    def _check(self, signal: np.ndarray, codes: list[np.ndarray]) -> DeepCodes:
        rows = []
        for i, (above, maps) in enumerate(zip([signal, *codes], codes, strict=False)):
            made = self.dictionaries[i].forward(maps.astype(float))
            error, sparsity = np.linalg.norm(above - made), most_nonzeros(maps, self.stripes[i])
            is_sparse = np.less_equal(sparsity, self.limits[i].stripe_nonzeros or 0)
            rows.append((sparsity, error, is_sparse, error <= self._allowed(above, i)))
        return DeepCodes(codes, *(np.array([column]) for column in zip(*rows, strict=True)))


def solve_dcp(
    model: Any,
    X: Any,
    max_stripe_nonzeros: Any,
    max_error: Any = 0.0,
    *,
    channel_axis: int | None = None,
    stride: Any = 1,
) -> DeepCodes:
    """Seek codes with ``‖Γ_{i−1} − D_iΓ_i‖₂ ≤ ε_{i−1}`` and stripe sparsity at most ``λ_i``.

    The last layer's support comes from OMP, layer by layer or else on the effective dictionary.
    Its values are fitted to the signal, and it synthesises the other layers. The problem is
    NP-hard, so the answer may miss ``ε₀``: look at ``feasible``. The boundary is circular.

    Parameters
    ----------
    model : array, list of arrays, or a fitted estimator
        One dictionary laid out like a sample, or a list whose later ones are (K_i, K_{i-1}, *atom).
    X : array-like of shape (n_samples, *sample)
        The signals. Their size must be a multiple of the product of the strides.
    max_stripe_nonzeros : int or sequence of int
        ``λ``: one value for all layers, or one for each.
    max_error : float or sequence of float, default=0.0
        ``ε₀`` for each sample, with the others 0; or ``[ε₀, …, ε_{K−1}]``.
    channel_axis : int or None, default=None
        The axis of the channels, within one sample. An estimator has its own.
    stride : int or sequence, default=1
        One value for all layers, or one entry for each. An estimator has its own.

    Returns
    -------
    answer : DeepCodes
        The codes of every layer, and which constraints they meet.
    """
    stack = read_plain_model(model, channel_axis, stride)
    n_layers = len(stack.atoms)
    errors = max_error if rules.is_sequence(max_error) else [max_error] + [0] * (n_layers - 1)
    sparsities = per_layer(max_stripe_nonzeros, n_layers, "max_stripe_nonzeros")
    limits = list(map(Limits, sparsities, per_layer(errors, n_layers, "max_error"), strict=True))
    for layer in limits:
        rules.check_values(
            dict(zip(_RULES, (layer.stripe_nonzeros, layer.error), strict=True)), _RULES
        )
    signals = read_signals(X, stack.channel_axis, stack.setting("signal_shape"))
    check_atoms_match(signals, stack.atoms[0].shape, "the first dictionary")
    problem = _Problem(stack, limits, signals.dtype)
    if signals.shape is None or np.mod(signals.shape, problem.effective.stride).any():
        raise ValueError(
            "The samples of X must share one shape, a multiple of the product of the strides, "
            f"{problem.effective.stride}. Crop them, or solve each alone."
        )
    answers = [problem.solve(sample.astype(float)) for sample in signals.batches(1)]
    codes = zip(*(answer.codes for answer in answers), strict=True)
    rows = [(a.stripe_sparsity, a.errors, a.meets_sparsity, a.meets_error) for a in answers]
    checks = zip(*rows, strict=True)
    return DeepCodes(list(map(np.concatenate, codes)), *map(np.concatenate, checks))
