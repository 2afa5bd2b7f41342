import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import dense_dictionary, random_atoms
from scipy import optimize
from sklearn.linear_model import ElasticNet, Lasso

from sklearn_csc import LayeredThresholdingTransformer
from sklearn_csc._inputs.parameters import one_of
from sklearn_csc._problem.data_terms import SquaredError
from sklearn_csc._problem.operators import Chain, Dictionary, Mask
from sklearn_csc._problem.penalties import L0, L1, PENALTIES, Penalty, PositiveL1
from sklearn_csc._problem.solvers import Factor, nearest_image, proximal_descent, safe_step

EXACT = {"fit_intercept": False, "tol": 1e-12, "max_iter": 10**5}
BETA = 0.4


class Elastic(Penalty):
    """``β(‖z‖₁ + ½‖z‖²)``, which the package does not have."""

    def prox(self, maps, length=1.0):
        beta = length * np.reshape(self.beta, (-1, *[1] * (maps.ndim - 2)))
        maps[...] = (maps - maps.clip(-beta, beta)) / (1 + beta)
        return maps


class LogCosh:
    """A robust data term, which the package does not have either."""

    def __init__(self, target):
        self.target = target

    def slope(self, estimate):
        return np.tanh(estimate - self.target)


@pytest.fixture(params=[(24,), (6, 4), (4, 2, 4)], ids=str)
def shape(request):
    return request.param


@pytest.fixture(params=["zero", "strided", "masked"])
def problem(request, shape, rng):
    """An operator, its dense matrix, and a target."""
    atoms = random_atoms(rng, 2, 3, *[3 if len(shape) == 1 else 2] * len(shape))
    target = rng.standard_normal((1, 3, *shape))
    layout = ("circular", 2) if request.param == "strided" else ("zero", 1)
    operator, matrix = Dictionary(atoms, *layout), dense_dictionary(atoms, shape, *layout)
    if request.param == "masked":
        kept = rng.random(target.shape) < 0.8
        return Chain([Mask(kept), operator]), matrix * kept.reshape(-1, 1), target
    return operator, matrix, target


def solve(data_term, operator, penalty, n_iterations=400, accelerated=True):
    start = np.zeros_like(operator.adjoint(data_term.target))
    factors = [Factor(operator, penalty, safe_step(operator))]
    return proximal_descent(data_term, factors, start, n_iterations, accelerated)[0].ravel()


@pytest.mark.parametrize("kind", [L1, PositiveL1, Elastic])
def test_squared_error_with_any_penalty_equals_scikit_learn(kind, problem):
    operator, matrix, target = problem
    alpha = BETA / target.size
    reference = Lasso(alpha, positive=kind is PositiveL1, **EXACT)
    if kind is Elastic:
        reference = ElasticNet(2 * alpha, l1_ratio=0.5, **EXACT)
    expected = reference.fit(matrix, target.ravel()).coef_
    assert 0 < np.count_nonzero(expected) < len(expected)
    assert_allclose(solve(SquaredError(target), operator, kind(BETA)), expected, atol=1e-3)


def test_another_data_term_equals_scipy(problem):
    operator, matrix, target = problem

    def objective(codes):
        errors = matrix @ codes - target.ravel()
        return np.log(np.cosh(errors)).sum() + BETA * codes.sum(), np.tanh(errors) @ matrix + BETA

    start = np.zeros(matrix.shape[1])
    bounds, options = optimize.Bounds(0), {"ftol": 1e-15, "gtol": 1e-9}
    expected = optimize.minimize(objective, start, jac=True, bounds=bounds, options=options).x
    assert_allclose(solve(LogCosh(target), operator, PositiveL1(BETA)), expected, atol=1e-3)


def test_the_hard_penalty_takes_the_steps_of_iterative_hard_thresholding(problem):
    operator, matrix, target = problem
    codes, step = np.zeros(matrix.shape[1]), safe_step(operator)
    for _ in range(20):
        codes += step * (target.ravel() - matrix @ codes) @ matrix
        codes[codes**2 <= step * BETA**2] = 0  # keeping it would cost more than it gains
    assert 0 < np.count_nonzero(codes) < len(codes)
    assert_allclose(solve(SquaredError(target), operator, L0(BETA), 20, False), codes, atol=1e-10)


def test_the_nearest_image_is_the_least_squares_fit_on_the_support(problem, rng):
    operator, matrix, target = problem
    support = rng.random(operator.adjoint(target).shape) < 0.5
    columns = matrix[:, support.ravel()]
    expected = columns @ np.linalg.lstsq(columns, target.ravel())[0]
    assert_allclose(nearest_image(operator, Mask(support), target, 80).ravel(), expected, atol=1e-6)


def test_one_line_makes_a_new_penalty_a_threshold_of_the_estimator(rng, monkeypatch):
    monkeypatch.setitem(PENALTIES, "elastic", Elastic)
    # The rule is made on import, when a line in the source would be there already.
    monkeypatch.setitem(LayeredThresholdingTransformer._rules, "threshold", one_of(*PENALTIES))
    atoms, X = random_atoms(rng, 2, 3, 3), rng.standard_normal((1, 3, 24))
    options = {"beta_scale": "absolute", "baseline": None, "channel_axis": 0, "max_iter": 400}
    model = LayeredThresholdingTransformer(
        dictionaries=[atoms], beta=BETA, threshold="elastic", pursuit="ml_fista", **options
    )
    reference = ElasticNet(2 * BETA / X.size, l1_ratio=0.5, **EXACT)
    expected = reference.fit(dense_dictionary(atoms, (24,)), X.ravel()).coef_
    assert_allclose(model.fit(X).encode(X)[0].ravel(), expected, atol=1e-3)
