import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from sklearn_csc import LayeredThresholdingClassifier as Classifier
from sklearn_csc._inputs.layers import compact_recipe
from sklearn_csc._inputs.reading import read_signals

SMALL = {"n_components": (6, 12), "link": "smooth", "signal_shape": (8, 8), "random_state": 0}


@pytest.fixture(scope="module")
def digits():
    X, y = load_digits(return_X_y=True)
    return train_test_split(X.astype(np.float32), y, train_size=600, random_state=0)


def test_training_on_labels_moves_the_whole_model_and_gains_on_its_start(digits):
    X, X_test, y, y_test = digits
    names = np.array(list("abcdefghij"))
    model = Classifier(**SMALL).fit(X, names[y])
    start = Classifier(max_iter=1, learning_rate=1e-9, **SMALL).fit(X, y)
    assert (start.kept_start_, model.kept_start_) == (True, False)
    assert model.score(X_test, names[y_test]) > max(0.97, start.score(X_test, y_test))
    assert log_loss(y_test, model.predict_proba(X_test)) < 0.12
    for new, old in zip(
        model.components_ + model.thresholds_, start.components_ + start.thresholds_, strict=True
    ):
        assert not np.allclose(new, old, rtol=0.01)
    scores = model.transform(X_test) @ model.coef_.T + model.intercept_
    assert_allclose(model.decision_function(X_test), scores, atol=1e-3)


@pytest.mark.parametrize("options", [{"learning_rate": 1e4}, {"dropout": 0.999}])
@pytest.mark.parametrize("early_stopping", [False, True])
def test_training_that_goes_wrong_leaves_the_start(options, early_stopping, digits):
    X, X_test, y, y_test = digits
    model = Classifier(max_iter=2, early_stopping=early_stopping, **options, **SMALL).fit(X, y)
    assert model.kept_start_
    assert model.score(X_test, y_test) > 0.95


@pytest.mark.parametrize("pursuit", ["ml_ista", "ml_fista"])
def test_training_goes_through_the_pursuit(pursuit, digits):
    X, X_test, y, y_test = digits
    options = SMALL | {
        "link": None,
        "atom_size": 3,
        "pooling": 2,
        "pursuit": pursuit,
        "n_pursuit_iter": 3,
    }
    model = Classifier(max_iter=12, batch_size=32, **options).fit(X, y)
    assert not model.kept_start_
    assert model.score(X_test, y_test) > 0.95
    codes = model.encode(X_test[:5])
    assert not np.allclose(codes[1], model.set_params(n_pursuit_iter=1).encode(X_test[:5])[1])


def test_early_stopping_stops_on_labels_that_mean_nothing(digits, rng):
    model = Classifier(8, signal_shape=(8, 8), max_iter=300, early_stopping=True, random_state=0)
    model.fit(digits[0][:200], rng.integers(2, size=200))
    assert model.n_iter_ == np.argmin(model.validation_losses_) + 6 < 300


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_weights_are_repeats_in_any_order(class_weight, digits, rng):
    X, y, counts = digits[0][:150], digits[2][:150], rng.integers(3, size=150)
    options = SMALL | {"max_iter": 3, "class_weight": class_weight}
    order = rng.permutation(np.repeat(np.arange(150), counts))
    weighted = Classifier(**options).fit(X, y, sample_weight=counts)
    assert_allclose(weighted.coef_, Classifier(**options).fit(X[order], y[order]).coef_, atol=1e-5)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_weights_settle_labels_that_disagree(method, digits):
    X, y = np.tile(digits[0][:300], (2, 1)), digits[2][:300] % 2
    for favoured, weights in ((y, (1.8, 0.2)), (1 - y, (0.2, 1.8))):
        model = Classifier(max_iter=3, batch_size=16, **SMALL)
        getattr(model, method)(X, np.r_[y, 1 - y], sample_weight=np.repeat(weights, 300))
        assert model.score(X[:300], favoured) > 0.8


@pytest.mark.parametrize("weights", [[1, -1, 1, 1], [1, np.nan, 1, 1], [1, 1], [0, 0, 0, 0]])
def test_bad_weights_are_refused(weights, rng):
    with pytest.raises(ValueError, match="weight"):
        Classifier().fit(rng.random((4, 20)), [0, 1, 0, 1], sample_weight=weights)


@pytest.mark.parametrize("size", [10, 200])
def test_a_stream_of_batches_learns(size, digits):
    X, X_test, y, y_test = digits
    model = Classifier(**SMALL)
    for rows in np.arange(600 * (2 if size == 10 else 8)).reshape(-1, size) % 600:
        model.partial_fit(X[rows], y[rows], classes=range(10))
    assert model.score(X_test, y_test) > 0.94


@pytest.mark.parametrize("signal_shape", [(8, 8), None])
def test_partial_fit_goes_on_from_fit_without_forgetting(signal_shape, digits):
    X, X_test, y, y_test = digits
    model = Classifier(max_iter=4, signal_shape=signal_shape, random_state=0).fit(X[:300], y[:300])
    before, coef = model.score(X_test, y_test), model.coef_
    for rows in np.split(np.arange(300, 600), 6):
        model.partial_fit(X[rows], y[rows])
    assert not np.array_equal(model.coef_, coef)
    assert model.score(X_test, y_test) > before - 0.005


def test_a_label_that_was_not_announced_is_refused_and_changes_nothing(digits):
    X, y = digits[0][:50], digits[2][:50]
    model = Classifier(**SMALL).partial_fit(X, y % 2)
    before = model.predict_proba(X)
    with pytest.raises(ValueError, match="Name all classes"):
        model.partial_fit(X, y % 3)
    assert_array_equal(model.predict_proba(X), before)


@pytest.mark.parametrize(
    ("n_samples", "side", "depth"), [(500, 28, 2), (5000, 28, 3), (50_000, 8, 2), (50_000, 64, 4)]
)
def test_networks_get_deeper_with_the_data(n_samples, side, depth):
    X = np.broadcast_to(np.uint8(0), (n_samples, side, side))
    assert len(compact_recipe(read_signals(X)).grey) == depth
