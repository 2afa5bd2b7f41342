"""Pursuits for the multi-layer model that go beyond one pass."""

import math

import numpy as np
from scipy import fft

from .._ops.convolution import analyse, apply_threshold
from .._ops.geometry import spatial_axes
from .._ops.threads import Runner
from .lasso import solve_lasso
from .layered import Network, backward, forward
from .working_set import Dictionary

_REFIT_STEPS = 12


def _products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Each sample's inner product."""
    return np.einsum("ij,ij->i", a.reshape(len(a), -1), b.reshape(len(b), -1), dtype=float)


def _scale(samples: np.ndarray, numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    ratios = np.divide(numerators, denominators, out=np.zeros(len(samples)), where=denominators > 0)
    return samples * ratios.astype(samples.dtype).reshape(-1, *[1] * (samples.ndim - 1))


def fit_gain(codes: np.ndarray, approximation: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Scale each sample's codes so that their approximation is as near to its target as it can."""
    return _scale(codes, _products(approximation, target), _products(approximation, approximation))


def basis_pursuit(
    network: Network, signals: np.ndarray, tol: float, max_rounds: int, run: Runner
) -> tuple[list[np.ndarray], float]:
    """A lasso at each layer. Also returns the worst relative duality gap."""
    codes, gap = [signals], 0.0
    for layer in network.layers:
        dictionary = Dictionary(
            layer.atoms, network.boundary, layer.stride, network.threshold == "nonnegative"
        )
        solution = solve_lasso(
            dictionary, codes[-1], float(layer.thresholds[0]), tol, max_rounds, run
        )
        codes.append(solution.codes.to_maps())
        gap = max(gap, solution.worst_gap)
    return codes[1:], gap


def safe_step(atoms: np.ndarray) -> float:
    """Just under ``1/‖D‖²``, from the largest singular value at any frequency."""
    spectra = fft.rfftn(atoms, [4 * size for size in atoms.shape[2:]], spatial_axes(atoms))
    matrices = np.moveaxis(spectra.reshape(*atoms.shape[:2], -1), 2, 0)
    return 0.95 / float(np.linalg.norm(matrices, 2, axis=(1, 2)).max()) ** 2


def multi_layer_ista(
    network: Network, signals: np.ndarray, steps: list[float], n_iterations: int, accelerated: bool
) -> list[np.ndarray]:
    """ML-ISTA or ML-FISTA on ``½‖x − D₁⋯D_K Γ_K‖² + Σ β_i‖Γ_i‖₁``.

    The first iterate takes unit steps from zero, which is the forward pass. Unit steps diverge
    from there, so that iterate is rescaled and the later ones take the safe ``steps``.
    """
    codes, shape = forward(network, signals), signals.shape[2:]
    if n_iterations > 1:
        ahead = last = fit_gain(codes[-1], backward(network, codes[-1], shape)[0], signals)
    pace = 1.0
    for _ in range(n_iterations - 1):
        estimates, codes, shrinkage = backward(network, ahead, shape), [signals], 1.0
        for index, (layer, step) in enumerate(zip(network.layers, steps, strict=True)):
            shrinkage *= math.sqrt(step) if network.threshold == "hard" else step
            moved = analyse(
                codes[-1] - estimates[index], step * layer.atoms, network.boundary, layer.stride
            )
            moved += estimates[index + 1]
            codes.append(apply_threshold(moved, network.threshold, shrinkage * layer.thresholds[0]))
        codes = codes[1:]
        pace, before = (1 + math.sqrt(1 + 4 * pace**2)) / 2, pace
        ahead = codes[-1] + (before - 1) / pace * (codes[-1] - last) if accelerated else codes[-1]
        last = codes[-1]
    return codes


def refit_support(network: Network, signals: np.ndarray) -> np.ndarray:
    """The least-squares approximation by the atoms that the forward pass keeps.

    Overlapping atoms count a feature many times over, so ``D·P_β(Dᵀx)`` itself is none.
    """
    network = network._replace(layers=network.layers[:1]) if network.pooled else network
    support = forward(network, signals)[-1] != 0

    def correlate(residual: np.ndarray) -> np.ndarray:
        for layer in network.layers:
            residual = analyse(residual, layer.atoms, network.boundary, layer.stride)
        return residual * support

    residual = signals.copy()
    direction = gradient = correlate(residual)
    size = _products(gradient, gradient)
    for _ in range(_REFIT_STEPS):  # conjugate gradients
        image = backward(network, direction, signals.shape[2:])[0]
        residual -= fit_gain(image, image, residual)
        gradient = correlate(residual)
        size, before = _products(gradient, gradient), size
        direction = gradient + _scale(direction, size, before)
    return signals - residual
