from functools import partial

import numpy as np
import pytest
from reference import directional_derivative, random_atoms

from sklearn_csc._learning.atoms.step import curvature
from sklearn_csc._learning.flow.gradients import Pair
from sklearn_csc._learning.flow.parameters import Architecture, Parameters, initial_flow
from sklearn_csc._learning.flow.training import differentiate
from sklearn_csc._learning.supervised.gradients import (
    Head,
    Objective,
    Part,
    cross_entropy,
    to_weights,
)
from sklearn_csc._models.flow.weights import Conditions
from sklearn_csc._models.layered.features import pool_codes, to_rows
from sklearn_csc._models.layered.network import Layer, Link, Network, link_after
from sklearn_csc._models.layered.pursuits import LayeredCoder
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


def layered_coder(rng, atom, threshold, link, stride, boundary, poolings, **pursuit):
    layers = []
    for k, c in ((3, 2), (4, 6 if link else 3), (3, 8 if link else 4))[: 3 if pursuit else 2]:
        dictionary = Dictionary(1.5 * random_atoms(rng, k, c, *atom), boundary, stride)
        penalty = PENALTIES[threshold](rng.uniform(0.1, 0.3, k))
        before = link_after(layers[-1].spreads, link, boundary) if layers else Link()
        layers.append(Layer(dictionary, penalty, before, rng.uniform(1, 2, k)))
        stride = 1 if pursuit else stride
    options = {"pursuit": "thresholding", "n_iterations": 1, "steps": [], **pursuit}
    unused = dict.fromkeys(["tol", "intake", "summaries", "poses"])
    return LayeredCoder(Network(layers), poolings, **options, **unused)


def check_classifier(start, shape, rng):
    signals = rng.standard_normal((3, 2, *shape))
    codes = start.network.forward(signals)
    pooled = pool_codes(start.network, start.poolings, shape, codes)
    n = to_rows(pooled).shape[1] + 2 if pooled else codes[-1][0].size
    head, summaries = Head(rng.random(n), rng.uniform(1, 2, n)), rng.random((3, 2 * bool(pooled)))
    kept = 2.0 * rng.integers(2, size=(3, n))
    part = Part(signals, summaries, np.array([0, 2, 1]), rng.random(3), kept)
    weights = to_weights(start.network, n, 3, signals.dtype)
    weights["coef"] = rng.standard_normal((3, n)) / n**0.5

    def objective(values):
        return Objective(start, head, partial(cross_entropy, doubt=0.1), values)

    gradients = objective(weights).in_weights(objective(weights).differentiate(part)[1])
    assert gradients.keys() == weights.keys()
    assert gradients["atoms0"].any()
    directions = {name: rng.standard_normal(value.shape) for name, value in weights.items()}
    check_gradients(lambda w: objective(w).differentiate(part)[0], weights, gradients, directions)


BELLS = Pooling((3,), (0.2,), is_bell=True, locality=0.4, evening=0.7)


@pytest.mark.parametrize(("shape", "atom"), SHAPES)
@pytest.mark.parametrize("threshold", ["soft", "hard", "nonnegative"])
@pytest.mark.parametrize(
    ("link", "stride", "boundary", "poolings"),
    [
        ("pool", 1, "zero", []),
        ("pool", 1, "zero", [Pooling((1, 2), (0.0, 0.5))]),
        ("smooth", 1, "zero", [BELLS]),
        ("smooth", 1, "circular", [BELLS]),
        (None, 2, "circular", []),
        (None, 2, "circular", [Pooling((1, 2), (0.0, 0.5), n_signs=1)]),
    ],
)
def test_classifier_gradients_match_finite_differences(
    shape, atom, threshold, link, stride, boundary, poolings, rng
):
    start = layered_coder(rng, atom, threshold, link, stride, boundary, poolings)
    check_classifier(start, shape, rng)


@pytest.mark.parametrize(("shape", "atom"), SHAPES)
@pytest.mark.parametrize("threshold", ["soft", "hard", "nonnegative"])
@pytest.mark.parametrize(("pursuit", "n_iterations"), [("ml_ista", 3), ("ml_fista", 5)])
@pytest.mark.parametrize(
    ("stride", "boundary", "poolings"), [(1, "zero", [BELLS]), (2, "circular", [])]
)
def test_gradients_through_the_pursuit_match_finite_differences(
    shape, atom, threshold, pursuit, n_iterations, stride, boundary, poolings, rng
):
    options = {"pursuit": pursuit, "n_iterations": n_iterations, "steps": [1.0] * 3}
    start = layered_coder(rng, atom, threshold, None, stride, boundary, poolings, **options)
    check_classifier(start, shape, rng)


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
