"""Pursuits for the multi-layer model that go beyond one pass."""

import itertools

import numpy as np

from ..._ops.threads import Runner
from ..._problem.data_terms import SquaredError
from ..._problem.operators import Chain, Mask
from ..._problem.penalties import lasso_penalty
from ..._problem.solvers import Factor, fit_gain, nearest_image, proximal_descent
from ..sparse.lasso import solve_lasso
from .network import Network

_REFIT_STEPS = 12  # of conjugate gradients, each of which costs two passes


def basis_pursuit(
    network: Network, signals: np.ndarray, tol: float, max_rounds: int, run: Runner
) -> tuple[list[np.ndarray], float]:
    """A lasso at each layer. Also returns the worst relative duality gap."""
    codes, gap = [signals], 0.0
    for layer in network.layers:
        penalty = lasso_penalty(float(layer.penalty.beta[0]), layer.penalty.positive)
        solution = solve_lasso(layer.dictionary, codes[-1], penalty, tol, max_rounds, run)
        codes.append(solution.codes.to_maps())
        gap = max(gap, solution.worst_gap)
    return codes[1:], gap


def multi_layer_ista(
    network: Network, signals: np.ndarray, steps: list[float], n_iterations: int, accelerated: bool
) -> list[np.ndarray]:
    """ML-ISTA or ML-FISTA on ``½‖x − D₁⋯D_K Γ_K‖² + Σ β_i‖Γ_i‖₁``.

    The first iterate takes unit steps from zero, which is the forward pass. Unit steps diverge
    from there, so that iterate is rescaled and the later ones take the safe ``steps``.
    """
    codes, shape = network.forward(signals), signals.shape[2:]
    if n_iterations == 1:
        return codes
    start = fit_gain(codes[-1], network.decode(codes[-1], shape), signals)
    penalties = [layer.penalty for layer in network.layers]
    factors = list(map(Factor, network.dictionaries(shape), penalties, steps))
    return proximal_descent(SquaredError(signals), factors, start, n_iterations - 1, accelerated)


def approximate_on_support(network: Network, signals: np.ndarray) -> np.ndarray:
    """The least-squares approximation by the atoms that the forward pass keeps.

    Overlapping atoms count a feature many times over, so ``D·P_β(Dᵀx)`` itself is none. Only the
    layers before any pooling take part.
    """
    linear = Network(list(itertools.takewhile(lambda a: a.link.stride == 1, network.layers)))
    support = Mask(linear.forward(signals)[-1] != 0)
    operator = Chain([*linear.dictionaries(signals.shape[2:]), support])
    return nearest_image(operator, signals, _REFIT_STEPS)
