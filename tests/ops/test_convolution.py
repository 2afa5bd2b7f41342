import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import convolve, correlate, random_atoms

from sklearn_csc._ops.convolution import analyse, filter_gradient, synthesise


@st.composite
def problems(draw, boundaries=("zero", "circular"), max_stride=3):
    rank = draw(st.integers(1, 3))

    def sizes(high):
        return draw(st.tuples(*[st.integers(1, high)] * rank))

    rng = np.random.default_rng(draw(st.integers(0, 99)))
    dtype = draw(st.sampled_from([np.float32, np.float64]))
    n, n_atoms, n_channels = (draw(st.integers(1, high)) for high in (3, 13, 3))
    signals = rng.standard_normal((n, n_channels, *sizes((500, 37, 9)[rank - 1]))).astype(dtype)
    atoms = rng.standard_normal((n_atoms, n_channels, *sizes((20, 7, 4)[rank - 1]))).astype(dtype)
    if draw(st.booleans()):  # mostly zero atoms take another path
        atoms *= np.repeat(rng.random(atoms.shape) < 0.15, 2, axis=0)[:n_atoms]
    return signals, atoms, draw(st.sampled_from(boundaries)), sizes(max_stride)


def tolerance(array):
    return 2e3 * np.finfo(array.dtype).eps


@settings(max_examples=150)
@given(problems())
def test_analysis_equals_ndimage(problem):
    signals, atoms, boundary, stride = problem
    maps = analyse(*problem)
    assert maps.dtype == signals.dtype
    expected = [correlate(x, atoms, boundary, stride) for x in signals]
    assert_allclose(maps, expected, atol=tolerance(maps))


@settings(max_examples=150)
@given(problems())
def test_synthesis_equals_ndimage(problem):
    signals, atoms, boundary, stride = problem
    kept = (..., *(slice(None, None, step) for step in stride))
    full = np.zeros((len(signals), len(atoms), *signals.shape[2:]), signals.dtype)
    full[kept] = np.random.default_rng(0).standard_normal(full[kept].shape)
    result = synthesise(full[kept], atoms, boundary, stride, signals.shape[2:])
    assert_allclose(result, [convolve(z, atoms, boundary) for z in full], atol=tolerance(result))


@pytest.mark.parametrize("boundary", ["zero", "circular"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "atom"),
    [
        ((14, 14), (5, 5)),
        ((9, 5), (3, 3)),
        ((11, 530), (4, 2)),
        ((29, 33), (7, 1)),
        ((8, 3, 18), (3, 3, 3)),
    ],
)
def test_wide_layers_equal_ndimage(shape, atom, dtype, boundary, rng):
    signals = rng.standard_normal((3, 11, *shape)).astype(dtype)
    atoms = random_atoms(rng, 19, 11, *atom)
    maps = analyse(signals, atoms, boundary)
    assert_allclose(
        maps, [correlate(x, atoms, boundary) for x in signals], atol=tolerance(maps) / 8
    )
    expected = [convolve(z, atoms, boundary) for z in maps]
    assert_allclose(synthesise(maps, atoms, boundary), expected, atol=tolerance(maps) / 4)


@given(problems(boundaries=("zero", "circular", "reflect")))
def test_the_three_derivatives_share_one_inner_product(problem):
    signals, atoms, boundary, stride = problem
    signals, atoms = signals.astype(float), atoms.astype(float)
    responses = analyse(signals, atoms, boundary, stride)
    maps = np.random.default_rng(1).standard_normal(responses.shape)
    product = pytest.approx(np.vdot(responses, maps))
    assert np.vdot(signals, synthesise(maps, atoms, boundary, stride, signals.shape[2:])) == product
    gradient = filter_gradient(signals, maps, atoms != 0, boundary, stride)
    assert np.vdot(atoms, gradient) == product


@pytest.mark.parametrize(
    ("threshold", "penalty"),
    [
        ("soft", lambda code: 0.7 * abs(code)),
        ("hard", lambda code: 0.7**2 / 2 * (code != 0)),
        ("nonnegative", lambda code: np.where(code < 0, np.inf, 0.7 * code)),
    ],
)
def test_thresholds_minimise_their_penalties(threshold, penalty, rng):
    values, candidates = rng.uniform(-2, 2, 50), np.arange(-2000, 2001) / 1000
    costs = (candidates - values[:, None]) ** 2 / 2 + penalty(candidates)
    result = analyse(values[None, None], np.ones((1, 1, 1)), threshold=threshold, beta=0.7)
    assert_allclose(result.ravel(), candidates[costs.argmin(axis=1)], atol=1e-3)


def test_large_samples_of_many_shapes_leave_few_tables_behind():
    atoms = np.ones((1, 1, 3, 3), np.float32)
    analyse(np.ones((1, 1, 9, 9), np.float32), atoms)
    tracemalloc.start()
    held = []
    for width in range(600, 630):
        analyse(np.ones((1, 1, 600, width), np.float32), atoms)
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[-1] < 1.5 * held[9]
