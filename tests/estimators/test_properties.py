"""Any mix of shapes, dtypes and options gives finite results that ignore their batch."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import sklearn_csc as csc

pytestmark = pytest.mark.filterwarnings("ignore:beta=.*every code zero")
BOUNDARY, BASELINE = st.sampled_from(["zero", "circular"]), st.sampled_from(["auto", None])


@st.composite
def data_sets(draw):
    rank = draw(st.integers(1, 3))
    shape = draw(st.tuples(*[st.integers(2, (90, 20, 7)[rank - 1])] * rank))
    atom = tuple(draw(st.integers(2, min(n, 18 // rank))) for n in shape)
    size = (4, draw(st.integers(1, 3)), *shape)
    X = np.random.default_rng(draw(st.integers(0, 99))).standard_normal(size).cumsum(axis=-1)
    return X.astype(draw(st.sampled_from([np.float32, np.float64]))), atom


def check(model, X, *methods):
    model.set_params(channel_axis=0, random_state=0).fit(X, [0, 1, 0, 1])
    for method in (getattr(model, name) for name in methods):
        result = method(X)
        assert result.dtype == X.dtype
        assert np.isfinite(result).all()
        assert_allclose(method(X[2:3]), result[2:3], atol=1e-3 * abs(result).max())


@given(
    data_sets(),
    BOUNDARY,
    BASELINE,
    st.sampled_from(["lasso", "threshold", "omp"]),
    st.booleans(),
    st.booleans(),
)
def test_coder(data, boundary, baseline, algorithm, flag, gaps):
    X, atom = data
    X[:, 0, 1::5] *= np.nan if gaps else 1
    options = {"max_stripe_nonzeros": 2} if algorithm == "omp" else {"positive": flag}
    model = csc.ConvSparseCoder(
        3,
        atom,
        algorithm=algorithm,
        boundary=boundary,
        baseline=baseline,
        rank1=not flag,
        nan_policy="omit",
        max_iter=13,
        **options,
    )
    check(model, X, "transform", "reconstruct")
    assert (model.partial_fit(X).find_events(X).position < X.shape[2:]).all()
    assert np.isfinite(model.score(X))


@given(
    data_sets(),
    BOUNDARY,
    st.sampled_from(["thresholding", "basis_pursuit", "ml_ista", "ml_fista"]),
    st.sampled_from(["soft", "nonnegative"]),
    st.integers(1, 3),
)
def test_layered(data, boundary, pursuit, threshold, stride):
    X, atom = data
    stride = 1 if (pursuit, boundary) == ("basis_pursuit", "circular") else stride
    model = csc.LayeredThresholdingTransformer(
        (3, 2),
        (atom, 2),
        stride=stride,
        pursuit=pursuit,
        threshold=threshold,
        boundary=boundary,
        max_iter=3,
    )
    check(model, X, "transform")
    assert (
        model.partial_fit(X).decode(model.encode(X)).shape == model.reconstruct(X).shape == X.shape
    )


@given(
    data_sets(), BOUNDARY, st.sampled_from(["pool", None]), st.sampled_from(["auto", None, (1, 5)])
)
def test_classifier(data, boundary, link, pooling):
    X, atom = data
    model = csc.LayeredThresholdingClassifier(
        (3, 2), (atom, 2), link=link, pooling=pooling, boundary=boundary, max_iter=2
    )
    check(model, X, "predict_proba")


@given(data_sets(), st.sampled_from(["skip", "autoencoder"]), st.booleans(), st.integers(1, 11))
def test_denoiser(data, flow, tied, n_filters):
    X, atom = data
    model = csc.GradientFlowDenoiser(n_filters, atom, flow=flow, tied=tied, n_steps=2, max_iter=2)
    check(model, X, "transform", "energy_gradient")
    assert np.isfinite(model.score(X))
