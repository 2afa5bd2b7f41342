"""What scikit-learn, joblib and numba do around the estimators."""

import os
import subprocess
import sys
import threading

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import config_context
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_html_repr
from threadpoolctl import threadpool_info, threadpool_limits

import sklearn_csc as csc
from sklearn_csc._estimators.jobs import map_batches, serial_blas
from sklearn_csc._ops.threads import thread_runner

X, Y = np.random.default_rng(0).random((6, 20, 20)), np.arange(6) % 2


def small_models(size=int):
    seeded = {"max_iter": size(1), "random_state": 0}
    return [
        csc.ConvSparseCoder(size(12), (size(12), size(12)), **seeded),
        csc.LayeredThresholdingTransformer((size(20), size(20)), size(5), stride=size(2), **seeded),
        csc.LayeredThresholdingClassifier(size(8), batch_size=size(100), **seeded),
        csc.GradientFlowDenoiser(size(20), size(5), batch_size=size(2), **seeded),
        csc.PatchDenoiser(PCA(3), size(12), size(2), random_state=0),
    ]


def test_narrow_integers_are_sizes_like_any_other():
    for plain, narrow in zip(small_models(), small_models(np.int8), strict=True):
        assert_array_equal(narrow.fit_transform(X, Y), plain.fit_transform(X, Y))


@pytest.mark.parametrize("model", small_models(), ids=lambda model: type(model).__name__)
def test_a_parameter_that_is_set_after_fit_is_checked(model):
    with pytest.raises(ValueError, match="beta must be"):
        clone(model).fit(X, Y).set_params(beta=-1).transform(X)


@pytest.mark.parametrize("model", small_models(), ids=lambda model: type(model).__name__)
def test_a_notebook_shows_a_model_of_mixed_sizes(model):
    fitted = clone(model).fit([*X[:3], *X[3:, :16]], Y)
    assert type(model).__name__ in estimator_html_repr(fitted)


def test_a_photos_columns_are_too_many_to_name():
    coder = csc.ConvSparseCoder(dictionary=X[:, :3, :3]).fit([np.tile(X[0], (25, 25))])
    with pytest.raises(ValueError, match="too many to name"):
        coder.get_feature_names_out()


def test_a_subclass_may_have_other_parameters():
    class Tagged(csc.ConvSparseCoder):
        def __init__(self, tag="mine"):
            super().__init__(2, 3, max_iter=1, random_state=0)
            self.tag = tag

    expected = csc.ConvSparseCoder(2, 3, max_iter=1, random_state=0).fit_transform(X)
    assert_array_equal(clone(Tagged()).fit_transform(X), expected)


def test_a_frozen_estimator_denoises_patches():
    basis = PCA(16).fit(np.random.default_rng(0).random((50, 16)))
    assert_allclose(csc.PatchDenoiser(FrozenEstimator(basis), 4).fit_transform(X), X, atol=1e-6)


def test_images_pass_through_a_pipeline_that_gives_tables():
    model = make_pipeline(*(small_models()[index] for index in (3, 4, 1)))
    with config_context(transform_output="pandas"):
        table = clone(model).fit_transform(X)
    assert table.columns[0] == "layeredthresholdingtransformer0"
    assert_array_equal(table, model.fit_transform(X))


def test_sparse_output_follows_the_configured_interface():
    coder = csc.ConvSparseCoder(2, 3, max_iter=1, sparse_output=True).fit(X)
    assert isinstance(coder.transform(X), sparse.csr_matrix)
    with config_context(sparse_interface="sparray"):
        assert isinstance(coder.transform(X), sparse.csr_array)


def test_a_grid_may_cross_the_algorithm_with_tol():
    grid = {"algorithm": ["lasso", "threshold"], "tol": [0.01, 0.1]}
    search = GridSearchCV(csc.ConvSparseCoder(2, 3, max_iter=1), grid, cv=2, error_score="raise")
    assert np.isfinite(search.fit(X).cv_results_["mean_test_score"]).all()


def test_a_checkpoint_is_saved_inside_a_pipeline(tmp_path):
    model = make_pipeline(small_models()[3].set_params(checkpoint=tmp_path / "flow.npz")).fit(X)
    assert_array_equal(csc.load(tmp_path / "flow.npz").transform(X), model.transform(X))


def test_a_configured_number_of_jobs_needs_no_backend():
    both = threading.Barrier(2, timeout=30)
    with joblib.parallel_config(n_jobs=2):
        assert sorted(map_batches(lambda batch, run: both.wait(), range(2), None)) == [0, 1]


@pytest.mark.parametrize("across_batches", [False, True])
def test_ctrl_c_stops_the_other_threads(across_batches):
    started, stopped = threading.Event(), threading.Event()

    def work(is_interrupted, run):
        if is_interrupted:
            started.wait(30)
            raise KeyboardInterrupt
        started.set()
        try:
            run(stopped.wait, [0.01] * 6000)
        except Exception:
            stopped.set()
            raise

    with pytest.raises(KeyboardInterrupt):
        if across_batches:
            list(map_batches(work, [True, False], 2))
        else:
            with thread_runner(2) as run:
                run(lambda flag: work(flag, run), [True, False])
    assert stopped.wait(30)


def test_blas_is_left_as_it_was_by_calls_that_overlap():
    def counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        before = counts()
        serial_blas.__enter__()
        with serial_blas:
            serial_blas.__exit__()  # the first call ends first
            assert counts() == {1}
        assert counts() == before


def run_python(code, **settings):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | settings, text=True).strip()


def test_the_vector_width_is_that_of_numbas_target_and_names_the_cache():
    code = "from sklearn_csc._kernels import convolution as c; print(c.analyse.__qualname__)"
    for features, width in (("+avx2", "_32_"), ("+avx2,+avx512f", "_64_")):
        assert width in run_python(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES=features)


def test_it_imports_without_the_compiler_and_says_what_is_missing():
    code = """
import numpy, sklearn_csc
try:
    sklearn_csc.denoise(numpy.eye(9), 1)
except RuntimeError as error:
    print(error)
"""
    assert "NUMBA_DISABLE_JIT" in run_python(code, NUMBA_DISABLE_JIT="1")


@pytest.mark.parametrize("model", small_models(), ids=lambda model: type(model).__name__)
def test_a_parameter_applies_at_once_or_asks_for_a_new_fit(model, tmp_path):
    model = clone(model).fit(X, Y)
    before, size = model.transform(X), "patch_size" if hasattr(model, "estimator") else "atom_size"
    assert_array_equal(model.set_params(n_jobs=2, random_state=0).transform(X), before)
    fitted_with = getattr(model, size)
    for call in (lambda: model.transform(X), lambda: csc.save(model, tmp_path / "model")):
        model.set_params(**{size: 3})
        with pytest.raises(ValueError, match=f"{size} has changed since fit"):
            call()
    assert_array_equal(model.set_params(**{size: fitted_with}).transform(X), before)
    assert not np.array_equal(model.set_params(**{size: 3}).fit(X, Y).transform(X), before)


def test_a_loaded_coder_does_not_ignore_a_new_beta(tmp_path):
    csc.save(small_models()[0].fit(X), tmp_path / "coder")
    with pytest.raises(ValueError, match="beta has changed since fit"):
        csc.load(tmp_path / "coder").set_params(beta=0.5).encode(X)


def test_max_iter_counts_the_iterations_of_ml_ista_and_leaves_learning_alone():
    options = {"n_components": (4, 4), "pursuit": "ml_ista", "random_state": 0}
    one, many = (csc.LayeredThresholdingTransformer(max_iter=n, **options).fit(X) for n in (1, 9))
    assert_array_equal(one.components_[1], many.components_[1])
    assert not np.allclose(one.transform(X), many.transform(X))
