"""Backpropagation through the iterations of ML-ISTA and ML-FISTA."""

from collections.abc import Sequence

import numpy as np

from ..._models.layered.network import LayerGradient, Maps, Network
from ..._models.layered.pursuits import Tape
from ..._problem.operators import Chain
from ..._problem.solvers import Iteration, sample_products, sample_ratios


class _Sums:
    """The gradients in each layer's atoms, in its thresholds, and in the logarithm of its step."""

    def __init__(self, network: Network, shape: tuple[int, ...], steps: Sequence[float]) -> None:
        self.dictionaries, self.steps = network.dictionaries(shape), steps
        self.penalties = [layer.penalty for layer in network.layers]
        self.atoms = [np.zeros_like(dictionary.atoms) for dictionary in self.dictionaries]
        self.betas = [np.zeros(len(atoms)) for atoms in self.atoms]
        self.log_steps = np.zeros(len(steps))

    def through_synthesis(self, stages: Maps, d_stages: Maps) -> np.ndarray:
        """From the gradients in ``[D₁⋯D_K z, …, z]`` to that in ``z``."""
        d_stage = d_stages[0]
        for index, dictionary in enumerate(self.dictionaries):
            self.atoms[index] += dictionary.atom_gradient(d_stage, stages[index + 1])
            d_stage = dictionary.adjoint(d_stage) + d_stages[index + 1]
        return d_stage

    def through_iteration(self, iteration: Iteration, d_codes: Maps) -> np.ndarray:
        """From the gradients in its codes, which are used up, to that in its starting point."""
        d_stages, lengths = [np.zeros_like(d_codes[-1])], np.cumprod(self.steps)
        for index in reversed(range(len(d_codes))):
            dictionary, penalty = self.dictionaries[index], self.penalties[index]
            d_stepped, slope = d_codes[index], iteration.slopes[index]
            d_beta = lengths[index] * penalty.pull_back(d_stepped, iteration.codes[index])
            self.betas[index] += d_beta
            self.log_steps[: index + 1] += np.sum(d_beta * penalty.beta)
            self.atoms[index] -= self.steps[index] * dictionary.atom_gradient(slope, d_stepped)
            d_slope = -self.steps[index] * dictionary.forward(d_stepped)
            self.log_steps[index] += np.vdot(d_slope, slope)
            d_stages[0] += d_stepped
            d_stages.insert(0, d_slope)
            if index:
                d_codes[index - 1] -= d_slope
        return self.through_synthesis(iteration.stages, d_stages)

    def through_gain(
        self, last: np.ndarray, signals: np.ndarray, d_start: np.ndarray
    ) -> np.ndarray:
        """Back through `fit_gain`, to the last codes of the forward pass."""
        stages = Chain(self.dictionaries).stages(last)
        image, squares = stages[0], sample_products(stages[0], stages[0])
        gains = sample_ratios(last, sample_products(image, signals), squares)
        d_gains = sample_ratios(last, sample_products(d_start, last), squares)
        between = map(np.zeros_like, stages[1:-1])
        d_image = d_gains * (signals - 2 * gains * image)
        return self.through_synthesis(stages, [d_image, *between, gains * d_start])


def pull_back_pursuit(
    network: Network, steps: Sequence[float], step_slopes: Maps, tape: Tape, d_codes: Maps
) -> list[LayerGradient]:
    """Each layer's gradients, from the loss's own in the final codes, which are used up.

    ``step_slopes`` are the derivatives of the steps' logarithms in the atoms.
    """
    if not tape.iterations:
        return network.pull_back(tape.records, d_codes)
    signals, last = tape.records[0].inputs, tape.records[-1].codes
    sums = _Sums(network, signals.shape[2:], steps)
    d_last, d_earlier = d_codes[-1], np.zeros_like(last)
    for iteration in reversed(tape.iterations):
        d_ahead = sums.through_iteration(iteration, [*d_codes[:-1], d_last])
        # It started from (1 + m)·(the codes before it) − m·(those before them).
        momentum, d_codes = iteration.momentum, list(map(np.zeros_like, d_codes))
        d_last, d_earlier = d_earlier + (1 + momentum) * d_ahead, -momentum * d_ahead
    d_codes[-1] = sums.through_gain(last, signals, d_last)
    parts = sums.atoms, sums.betas, sums.log_steps.tolist(), step_slopes
    pairs = zip(network.pull_back(tape.records, d_codes), *parts, strict=True)
    return [
        first._replace(atoms=first.atoms + atoms + d_step * slope, beta=first.beta + beta)
        for first, atoms, beta, d_step, slope in pairs
    ]
