import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import dense_dictionary, planted, random_atoms, recovery
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_csc import ConvSparseCoder
from sklearn_csc import LayeredThresholdingTransformer as Layered
from sklearn_csc._learning.layers import unsupervised

PLAIN = {"beta_scale": "absolute", "baseline": None, "channel_axis": 0}


@pytest.fixture(scope="module")
def digits():
    X, y = load_digits(return_X_y=True)
    return train_test_split(X.astype(np.float32), y, train_size=600, random_state=0)


@pytest.fixture
def two_layers(rng):
    return [random_atoms(rng, 3, 2, 4, 3), random_atoms(rng, 4, 3, 2, 3)], rng.standard_normal(
        (2, 2, 8, 12)
    )


@pytest.mark.parametrize("boundary", ["zero", "circular"])
@pytest.mark.parametrize(
    ("shape", "strides"), [((23,), (1, 1, 1)), ((9, 8), (2, 1, 2)), ((4, 5, 4), (1, 3, 1))]
)
def test_the_nonnegative_pass_is_a_dense_relu_network(shape, strides, boundary, rng):
    sizes = [(3, 2, 4), (5, 3, 3), (2, 5, 2)]
    dictionaries = [rng.standard_normal((k, c, *[n] * len(shape))) for k, c, n in sizes]
    X, betas = rng.standard_normal((3, 2, *shape)), (0.3, 0.1, 0.2)
    options = {"stride": strides, "beta": betas, "threshold": "nonnegative", "boundary": boundary}
    model = Layered(dictionaries=dictionaries, pooling=None, **options, **PLAIN).fit(X)
    codes, activations, matrices = model.encode(X), X.reshape(3, -1), []
    for maps, atoms, stride, beta in zip(codes, dictionaries, strides, betas, strict=True):
        matrices.append(dense_dictionary(atoms, shape, boundary, stride))
        activations, shape = np.maximum(activations @ matrices[-1] - beta, 0), maps.shape[2:]
        assert_allclose(maps.reshape(3, -1), activations, atol=1e-10)
    assert_allclose(model.transform(X), activations, atol=1e-10)
    expected = (activations @ np.linalg.multi_dot(matrices).T).reshape(X.shape)
    for given in (codes, codes[-1]):
        assert_allclose(model.decode(given), expected, atol=1e-8)


@pytest.mark.parametrize("pursuit", ["ml_ista", "ml_fista"])
def test_the_first_iterate_is_the_forward_pass_and_later_ones_descend(pursuit, two_layers):
    dictionaries, X = two_layers
    options = {"dictionaries": dictionaries, "beta": (0.05, 0.1), **PLAIN}
    objectives = []
    for n_iterations in (1, 5, 100):
        model = Layered(pursuit=pursuit, max_iter=n_iterations, **options).fit(X)
        last = model.encode(X)[-1]
        middle = last.reshape(2, -1) @ dense_dictionary(dictionaries[1], (8, 12)).T
        objectives.append(
            np.sum((X - model.decode(last)) ** 2) / 2
            + 0.05 * abs(middle).sum()
            + 0.1 * abs(last).sum()
        )
        if n_iterations == 1:
            assert_array_equal(last, Layered(**options).fit(X).encode(X)[-1])
    assert objectives[0] > objectives[1] > objectives[2]
    assert objectives[2] < np.sum(X**2) / 3


def test_one_layer_of_ml_fista_converges_to_the_lasso(two_layers):
    (atoms, _), X = two_layers
    lasso = ConvSparseCoder(dictionary=atoms, beta=0.8, tol=1e-10, **PLAIN).fit(X)
    model = Layered(dictionaries=[atoms], beta=0.8, pursuit="ml_fista", max_iter=1500, **PLAIN)
    assert_allclose(model.fit(X).encode(X)[0], lasso.encode(X), atol=1e-3)


def test_layered_basis_pursuit_is_the_coder_layer_by_layer(two_layers):
    dictionaries, X = two_layers
    model = Layered(
        dictionaries=dictionaries, beta=(0.5, 0.2), pursuit="basis_pursuit", tol=1e-10, **PLAIN
    )
    for maps, atoms, beta in zip(model.fit(X).encode(X), dictionaries, (0.5, 0.2), strict=True):
        X = ConvSparseCoder(dictionary=atoms, beta=beta, tol=1e-10, **PLAIN).fit(X).encode(X)
        assert_allclose(maps, X, atol=1e-6)


def test_basis_pursuit_learns_planted_atoms(rng):
    atoms = random_atoms(rng, 2, 1, 12)
    X = planted(rng, atoms, 10, (600,))[0][:, 0]
    model = Layered((2, 3), (12, 3), pursuit="basis_pursuit", random_state=0).fit(X)
    assert recovery(atoms[:, 0], model.components_[0]) > 0.95
    assert model.components_[1].shape == (3, 2, 3)


@pytest.mark.parametrize("n_components", ["auto", (12, 24)])
def test_reconstruct_approximates_the_input(n_components, digits):
    X = digits[0][:50] + 100
    model = Layered(n_components, signal_shape=(8, 8), random_state=0).fit(X)
    assert np.std(model.reconstruct(X) - X) < 0.5 * np.std(X)
    assert model.decode(model.encode(X)).shape == X.shape


@pytest.mark.parametrize("boundary", ["zero", "circular"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2001,), {"features": "plain"}),
        ((2001,), {}),
        ((1004, 21), {"link": "pool"}),
        ((260, 244), {"link": "pool"}),
        ((260, 244), {"link": "smooth"}),
        ((601, 12), {"stride": (2, 3)}),
    ],
)
def test_tiles_do_not_change_the_features(shape, options, boundary, rng, monkeypatch):
    X = rng.standard_normal((2, *shape))
    model = Layered((3, 4), (6, 3), pooling=(1, 3), boundary=boundary, **options).fit(X)
    whole, atol = model.transform(X), 1e-10 if options else 1e-3  # a count may differ by one
    monkeypatch.setattr("sklearn_csc._models.layered.features._TILE_CODES", 100)
    assert_allclose(model.transform(X), whole, atol=atol)
    monkeypatch.setattr("sklearn_csc._ops.pieces.PIECE_VALUES", 100)
    assert_allclose(model.transform(X), whole, atol=atol)


def test_default_features_beat_raw_values(digits, rng):
    X, X_test, y, y_test = digits
    model = make_pipeline(
        Layered(signal_shape=(8, 8), random_state=0), StandardScaler(), RidgeClassifier(100)
    )
    assert (
        model.fit(X, y).score(X_test, y_test)
        > 0.975
        > RidgeClassifier().fit(X, y).score(X_test, y_test)
    )
    y = np.arange(120) % 2
    X = np.sin(np.outer(0.2 + 0.05 * y, np.arange(150)) + 7 * rng.random((120, 1))) + rng.normal(
        0, 0.7, (120, 150)
    )
    model.set_params(layeredthresholdingtransformer__signal_shape=None)
    assert model.fit(X[:60], y[:60]).score(X[60:], y[60:]) > 0.9


def test_memory_learns_once_for_many_betas(digits, tmp_path, monkeypatch):
    X, options = digits[0][:100], {"signal_shape": (8, 8), "random_state": 0}
    betas = [0.1, 0.3, (0.1, 0.5)]
    expected = [Layered(beta=beta, **options).fit_transform(X) for beta in betas]
    Layered(memory=tmp_path, **options).fit(X)
    monkeypatch.delattr(unsupervised, "learn_clusters")
    for beta, features in zip(betas, expected, strict=True):
        assert_array_equal(
            Layered(beta=beta, memory=tmp_path, **options).fit_transform(X), features
        )
    assert not np.allclose(*expected[:2])
