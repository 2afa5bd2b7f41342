import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from reference import dense_dictionary, random_atoms
from scipy import ndimage
from sklearn.linear_model import Lasso

from sklearn_csc._models.sparse.lasso import converge, solve_lasso
from sklearn_csc._models.sparse.working_set import WorkingSet, synthesise_sparse
from sklearn_csc._ops.convolution import analyse, synthesise, unit_norm
from sklearn_csc._ops.threads import thread_runner
from sklearn_csc._problem.operators import Dictionary
from sklearn_csc._problem.penalties import L1, lasso_penalty

BETA = 0.4


@st.composite
def problems(draw):
    rank = draw(st.integers(1, 3))
    shape = draw(st.tuples(*[st.integers(1, (60, 9, 4)[rank - 1])] * rank))
    atom_shape = draw(st.tuples(*[st.integers(1, (20, 5, 3)[rank - 1])] * rank))
    n_atoms, n_channels, stride = (draw(st.integers(1, high)) for high in (4, 2, 2))
    boundary = draw(st.sampled_from(["zero", "circular"]))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    signals = rng.standard_normal((2, n_channels, *(n + n % stride for n in shape)))
    signals[rng.random(signals.shape) < draw(st.sampled_from([0, 0.3]))] = np.nan
    atoms = 1.3 * random_atoms(rng, n_atoms, n_channels, *atom_shape)
    return Dictionary(atoms, boundary, stride), signals, lasso_penalty(BETA, draw(st.booleans()))


def dense_objectives(dictionary, penalty, signal, maps):
    """The objective of the maps, and that of scikit-learn's Lasso on the dense matrix."""
    seen = ~np.isnan(signal.ravel())
    matrix = dense_dictionary(dictionary.atoms, signal.shape[1:], *dictionary[1:3])[seen]
    target, best = signal.ravel()[seen], np.zeros(maps.size)
    if seen.any():
        options = {"fit_intercept": False, "tol": 1e-11, "max_iter": 10**6}
        lasso = Lasso(BETA / len(target), positive=penalty.positive, **options)
        best = lasso.fit(matrix, target).coef_
    return [
        np.sum((target - matrix @ z) ** 2) / 2 + BETA * abs(z).sum() for z in (maps.ravel(), best)
    ]


@given(problems())
def test_reaches_the_objective_of_the_dense_lasso(problem):
    dictionary, signals, penalty = problem
    solution = solve_lasso(dictionary, signals, penalty, tol=1e-8)
    assert not penalty.positive or (solution.codes.values > 0).all()
    for signal, maps, reported in zip(
        signals, solution.codes.to_maps(), solution.objectives, strict=True
    ):
        reached, best = dense_objectives(dictionary, penalty, signal, maps)
        assert reached == pytest.approx(best, rel=2e-8)
        assert reported == pytest.approx(reached)


@given(problems(), st.integers(0, 3), st.sampled_from([np.float32, np.float64]))
def test_the_gap_bounds_the_distance_to_the_optimum(problem, n_rounds, dtype):
    dictionary, signals, penalty = problem
    solution = solve_lasso(dictionary, signals.astype(dtype), penalty, 0, n_rounds)
    for signal, maps, gap in zip(signals, solution.codes.to_maps(), solution.gaps, strict=True):
        reached, best = dense_objectives(dictionary, penalty, signal, maps)
        assert reached - best <= gap + 1e-6 * best


@given(problems())
def test_sparse_synthesis_equals_dense_synthesis(problem):
    dictionary, signals, penalty = problem
    codes = solve_lasso(dictionary, signals, penalty, 0.1).codes
    dense = synthesise(codes.to_maps(), *dictionary[:3], signals.shape[2:])
    assert_allclose(synthesise_sparse(dictionary, codes, signals.shape[2:]), dense, atol=1e-12)


@pytest.mark.parametrize("boundary", ["zero", "circular"])
@pytest.mark.parametrize(
    ("shape", "atom"),
    [((300, 250), (5, 6)), ((70_000,), (30,)), ((20_000,), (150,)), ((40_000,), (900,))],
)
def test_large_signals_are_optimal_across_bands_and_threads(shape, atom, boundary, rng):
    dictionary = Dictionary(random_atoms(rng, 4, 1, *atom), boundary)
    signals = rng.standard_normal((1, 1, *shape))
    maps = solve_lasso(dictionary, signals, L1(2.0), 1e-6).codes.to_maps()
    correlations = analyse(signals - synthesise(maps, *dictionary[:2]), *dictionary[:2])
    assert abs(correlations).max() < 2.001
    assert_allclose(correlations[maps != 0], 2 * np.sign(maps[maps != 0]), atol=2e-3)
    with thread_runner(2) as run:
        assert_array_equal(
            solve_lasso(dictionary, signals, L1(2.0), 1e-6, run=run).codes.to_maps(), maps
        )


@pytest.mark.parametrize("boundary", ["zero", "circular"])
def test_a_scan_from_overlaps_finds_what_the_residual_holds(boundary, rng):
    dictionary = Dictionary(random_atoms(rng, 3, 2, 70), boundary)
    signals = rng.standard_normal((2, 2, 2999))
    signals[..., :40] *= 4  # so that cut and wrapped atoms are in use
    state = WorkingSet(dictionary, signals / 2.5)
    converge(state, 0, 3)
    assert len(state._first_scan.responses) and state._has_few_entries()
    maps = state.codes().to_maps()
    responses = analyse(signals / 2.5 - synthesise(maps, *dictionary[:2]), *dictionary[:2])
    expected = np.where(maps == 0, abs(responses), 0).max(axis=1)
    assert_allclose(state.by_sample(state.survey.strength)[:, :2999], expected, atol=1e-12)


def test_long_atoms_are_scanned_by_fft(rng):
    atoms, signals = random_atoms(rng, 4, 2, 900), rng.standard_normal((1, 2, 30_000))
    responses, _ = WorkingSet(Dictionary(atoms), signals)._correlate_by_fft(np.arange(3000))
    assert_allclose(responses[:, :9000], analyse(signals, atoms)[0, :, :9000], atol=1e-12)


@pytest.mark.parametrize("beta", [0.3, 0.05, 0.01])
@pytest.mark.parametrize(("shape", "seed"), [((4000,), 0), ((4000,), 2), ((70, 80), 0)])
def test_with_no_tol_it_stops_about_a_thousandth_above_and_sooner_than_at_a_gap(shape, seed, beta):
    rng = np.random.default_rng(seed)

    def smooth(*size):
        widths = [0, 0, *[1] * len(shape)]
        return ndimage.gaussian_filter(rng.standard_normal(size), widths)

    atoms, signals = smooth(12, 1, *[7] * len(shape)), smooth(2, 1, *shape)
    problem = Dictionary(unit_norm(atoms)), signals, L1(beta)
    quick, certain, exact = (solve_lasso(*problem, tol) for tol in (None, 1e-2, 1e-4))
    optimum = exact.objectives - exact.gaps
    assert (quick.objectives < 1.0015 * optimum).all()
    assert (quick.objectives - quick.gaps <= exact.objectives).all()
    assert quick.n_rounds < certain.n_rounds or beta == 0.3
