import numpy as np
import pytest
from reference import directional_derivative, random_atoms

from sklearn_csc._learning.atoms.step import curvature
from sklearn_csc._learning.flow.gradients import Pair
from sklearn_csc._learning.flow.parameters import Architecture, Parameters, initial_flow
from sklearn_csc._learning.flow.training import differentiate
from sklearn_csc._learning.supervised.gradients import (
    Head,
    Part,
    cross_entropy,
    through_model,
    to_weights,
)
from sklearn_csc._models.flow.weights import Conditions
from sklearn_csc._models.layered.features import pool_codes
from sklearn_csc._models.layered.network import Layer, Link, Network, link_after
from sklearn_csc._models.noise.model import CUES_PER_CHANNEL
from sklearn_csc._models.sparse.lasso import converge
from sklearn_csc._models.sparse.statistics import collect_statistics
from sklearn_csc._models.sparse.working_set import WorkingSet
from sklearn_csc._ops.convolution import synthesise
from sklearn_csc._ops.geometry import code_shape
from sklearn_csc._ops.pooling import Pooling
from sklearn_csc._ops.threads import run_serially
from sklearn_csc._problem.operators import Dictionary
from sklearn_csc._problem.penalties import PENALTIES

SHAPES = [((41,), (4,)), ((9, 11), (3, 2)), ((5, 4, 6), (2, 3, 3))]


def check_gradients(loss, weights, gradients, directions):
    for name, gradient in gradients.items():
        slope = directional_derivative(
            lambda value, name=name: loss({**weights, name: value}),
            weights[name],
            directions[name],
            1e-7,
        )
        assert np.vdot(gradient, directions[name]) == pytest.approx(slope, rel=1e-4, abs=1e-7), name


@pytest.mark.parametrize(("shape", "atom"), SHAPES)
@pytest.mark.parametrize(
    ("n_scales", "guide_width", "autoencoder", "tied"),
    [
        (1, 0, False, False),
        (1, 0, True, True),
        (3, 0, False, True),
        (2, 0, True, False),
        (1, 3, False, True),
        (3, 4, False, False),
    ],
)
@pytest.mark.parametrize("for_filters", [False, True])
@pytest.mark.parametrize("uneven", [False, True])
def test_flow_gradients_match_finite_differences(
    shape, atom, n_scales, guide_width, autoencoder, tied, for_filters, uneven, rng
):
    design = Architecture(3, n_scales, 5, 3, (2, *atom), guide_width, "learned", autoencoder, tied)
    parameters = Parameters(initial_flow(design, rng), "learned")
    weights = parameters.to_weights(np.float64)
    weights = {
        name: value + 0.1 * rng.standard_normal(value.shape) for name, value in weights.items()
    }
    if guide_width:
        weights["head_offsets0"][0] = -40  # a control that is clipped
    directions = {name: rng.standard_normal(value.shape) for name, value in weights.items()}
    conditions = Conditions()
    if uneven:
        variance = rng.uniform(0.2, 3, (2, 1, *code_shape(shape, 2)))
        conditions = Conditions(variance, cues=rng.standard_normal((2, 2 * CUES_PER_CHANNEL)))
    observed = rng.random((2, 2, *shape)) > 0.2 * uneven
    pairs = [Pair(*3 * rng.standard_normal((2, 2, 2, *shape)), conditions, observed)]

    def loss_and_gradients(values):
        return differentiate(parameters, values, pairs, for_filters, run_serially)

    gradients = loss_and_gradients(weights)[1]
    assert f"{'filters' if for_filters else 'values'}{n_scales - 1}" in gradients
    assert (f"probes{n_scales - 1}" in gradients) == bool(guide_width)
    check_gradients(lambda w: loss_and_gradients(w)[0], weights, gradients, directions)


@pytest.mark.parametrize(("shape", "atom"), SHAPES)
@pytest.mark.parametrize("threshold", ["soft", "hard", "nonnegative"])
@pytest.mark.parametrize(
    ("pooled", "stride", "boundary"), [(True, 1, "zero"), (False, 2, "circular")]
)
@pytest.mark.parametrize("pooling", [None, Pooling((1, 2), (0.0, 0.5))])
def test_classifier_gradients_match_finite_differences(
    shape, atom, threshold, pooled, stride, boundary, pooling, rng
):
    layers = []
    for k, c in ((3, 2), (4, 6 if pooled else 3)):
        dictionary = Dictionary(1.5 * random_atoms(rng, k, c, *atom), boundary, stride)
        penalty = PENALTIES[threshold](rng.uniform(0.1, 0.3, k))
        link = link_after(layers[-1].spreads, pooled) if layers else Link()
        layers.append(Layer(dictionary, penalty, link, rng.uniform(1, 2, k)))
    start, signals = Network(layers), rng.standard_normal((3, 2, *shape))
    codes = start.forward(signals)
    n = codes[-1][0].size if pooling is None else pool_codes(start, pooling, shape, codes).shape[1]
    head = Head(pooling, rng.random(n), rng.uniform(1, 2, n))
    part = Part(signals, np.array([0, 2, 1]), rng.random(3), 2.0 * rng.integers(2, size=(3, n)))
    weights = to_weights(start, n, 3, signals.dtype)
    weights["coef"] = rng.standard_normal((3, n)) / n**0.5

    def backpropagate(values):
        return through_model(start, head, values, cross_entropy, part)

    gradients = backpropagate(weights)[1]
    directions = {name: rng.standard_normal(value.shape) for name, value in weights.items()}
    check_gradients(lambda w: backpropagate(w)[0], weights, gradients, directions)


@pytest.mark.parametrize(
    ("shape", "atom"), [((60,), (7,)), ((20, 24), (3, 4)), ((14, 14, 14), (2, 3, 3))]
)
@pytest.mark.parametrize("boundary", ["zero", "circular"])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("near_edges", [False, True])
def test_statistics_bound_the_error_and_are_exact_away_from_edges(
    shape, atom, boundary, stride, near_edges, rng
):
    signals = rng.standard_normal((2, 2, *shape))
    if not near_edges:
        inside = (..., *(slice(n + 2, -n - 2) for n in atom))
        signals, kept = np.zeros_like(signals), signals[inside]
        signals[inside] = kept
    atoms, change = rng.standard_normal((2, 3, 2, *atom)) / 3
    state = WorkingSet(Dictionary(atoms, boundary, stride), 3 * signals)
    converge(state, 0.1, 1)
    statistics, maps = collect_statistics(state), state.codes().to_maps()
    before, after = (
        np.sum((3 * signals - synthesise(maps, d, boundary, stride)) ** 2) / 2
        for d in (atoms, atoms + change)
    )
    bound = np.vdot(change, curvature(statistics, change) / 2 - statistics.gradient)
    assert after - before <= bound + 1e-9
    assert near_edges or after - before == pytest.approx(bound, rel=1e-3)
