"""Solvers that need nothing of an operator but its forward map and its adjoint."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .data_terms import DataTerm
from .operators import Chain, Mask, Operator
from .penalties import Penalty

_SAFETY = 0.95  # a dictionary's norm is read off a grid of frequencies, and may be a little more


class Factor(NamedTuple):
    """One operator of a product, with the penalty on its input."""

    operator: Operator
    penalty: Penalty
    step: float


class Iteration(NamedTuple):
    """What backpropagation needs of one iteration."""

    momentum: float  # with which its starting point was found
    stages: list[np.ndarray]  # of that point, from the estimate on
    slopes: list[np.ndarray]
    codes: list[np.ndarray]


def safe_step(operator: Operator) -> float:
    return _SAFETY / operator.norm() ** 2


def proximal_descent(
    data_term: DataTerm,
    factors: Sequence[Factor],
    start: np.ndarray,
    n_iterations: int,
    accelerated: bool = True,
    records: list[Iteration] | None = None,
) -> list[np.ndarray]:
    """Lower ``data_term(A₁⋯A_K z_K) + Σ penalty_i(z_i)``, and return ``[z₁, …, z_K]``.

    With one factor this is ISTA or FISTA. With more, each factor steps towards the new input of
    the one before, which is ML-ISTA or ML-FISTA (Sulam, Aberdam, Beck and Elad, 2019).
    """
    chain, pace, momentum = Chain([factor.operator for factor in factors]), 1.0, 0.0
    ahead = last = start
    for _ in range(n_iterations):
        estimate, *guesses = stages = chain.stages(ahead)
        slopes, length, codes = [data_term.slope(estimate)], 1.0, []
        for (operator, penalty, step), guess in zip(factors, guesses, strict=True):
            length *= step
            stepped = operator.adjoint(slopes[-1])
            stepped *= -step
            codes.append(penalty.prox(np.add(stepped, guess, out=stepped), length))
            if len(codes) < len(factors):
                slopes.append(guess - codes[-1])
        if records is not None:
            records.append(Iteration(momentum, stages, slopes, codes))
        pace, before = (1 + math.sqrt(1 + 4 * pace**2)) / 2, pace
        momentum = (before - 1) / pace if accelerated else 0.0
        ahead = codes[-1] + momentum * (codes[-1] - last) if momentum else codes[-1]
        last = codes[-1]
    return codes


def conjugate_gradients(
    product: Callable[[np.ndarray], np.ndarray],
    guess: Callable[[np.ndarray], np.ndarray],
    residual: np.ndarray,
    max_steps: int,
    tol: float,
) -> np.ndarray:
    """Solve ``product(x) = residual`` from zero. ``guess`` is roughly its inverse."""
    solution, direction = np.zeros_like(residual), guess(residual)
    size = first = np.vdot(residual, direction)
    for _ in range(max_steps):
        if size <= tol**2 * first:
            break
        image = product(direction)
        length = size / np.vdot(direction, image)
        solution += length * direction
        residual = residual - length * image
        steered = guess(residual)
        size, before = np.vdot(residual, steered), size
        direction = steered + size / before * direction
    return solution


def sample_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Each sample's inner product."""
    return np.einsum("ij,ij->i", a.reshape(len(a), -1), b.reshape(len(b), -1), dtype=float)


def sample_ratios(
    samples: np.ndarray, numerators: np.ndarray, denominators: np.ndarray
) -> np.ndarray:
    """One for each sample, ready to multiply it."""
    ratios = np.divide(numerators, denominators, out=np.zeros(len(samples)), where=denominators > 0)
    return ratios.astype(samples.dtype).reshape(-1, *[1] * (samples.ndim - 1))


def gain_products(approximation: np.ndarray, target: np.ndarray) -> np.ndarray:
    """``(2, n)`` sums, whose ratio brings an approximation as near to its target as it can."""
    return np.array([sample_products(approximation, other) for other in (target, approximation)])


def fit_gain(codes: np.ndarray, approximation: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Scale each sample's codes by the best gain for their approximation."""
    return codes * sample_ratios(codes, *gain_products(approximation, target))


def nearest_image(
    operator: Operator, support: Mask, target: np.ndarray, n_steps: int
) -> np.ndarray:
    """The ``A z`` nearest to each target, for ``z`` on the support, by conjugate gradients."""
    residual = target.copy()
    direction = gradient = support.forward(operator.adjoint(residual))
    size = sample_products(gradient, gradient)
    for _ in range(n_steps):
        image = operator.forward(direction)
        residual -= fit_gain(image, image, residual)
        gradient = support.forward(operator.adjoint(residual))
        size, before = sample_products(gradient, gradient), size
        direction *= sample_ratios(direction, size, before)
        direction += gradient
    return target - residual
