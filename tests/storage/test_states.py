import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from storage.cases import CASES, LABELS, denoiser, fitted, result, table

import sklearn_csc as csc
from sklearn_csc._estimators.storage import _CLASSES
from sklearn_csc._storage.archive import read_archive
from sklearn_csc._storage.states import STATES


def assert_same(copy, original, where="model"):
    """Equal in type and value all the way down, through every attribute of an estimator."""
    assert type(copy) is type(original), where
    if isinstance(original, BaseEstimator):
        assert_same(vars(copy), vars(original), where)
    elif isinstance(original, np.random.RandomState):
        assert_same(copy.get_state(), original.get_state(), where)
    elif isinstance(original, np.random.Generator):
        assert_same(copy.bit_generator.state, original.bit_generator.state, where)
    elif isinstance(original, dict):
        assert not (lost := original.keys() - copy.keys()), f"Declare {lost} of {where} in STATES."
        assert copy.keys() == original.keys(), where
        for key in original:
            assert_same(copy[key], original[key], f"{where}.{key}")
    elif isinstance(original, list | tuple):
        for pair in zip(copy, original, strict=True):
            assert_same(*pair, where)
    else:
        assert_array_equal(copy, original, where, strict=True)


@pytest.fixture
def reloaded(tmp_path):
    def save_and_load(model):
        csc.save(model, tmp_path / "model")
        return csc.load(tmp_path / "model")

    return save_and_load


def test_every_class_has_a_state_and_a_case():
    public = {name for name in csc.__all__ if hasattr(getattr(csc, name), "fit")}
    models = [*CASES.values(), *(getattr(model, "estimator", None) for model in CASES.values())]
    assert public <= STATES.keys() == _CLASSES.keys() <= {type(model).__name__ for model in models}


@pytest.mark.parametrize("name", CASES)
def test_no_attribute_is_lost(name, reloaded):
    assert_same(reloaded(CASES[name]), CASES[name])
    model = fitted(name)
    expected = result(model)  # first, in case using a model leaves something on it
    if not getattr(model, "sparse_output", False):
        model.set_output(transform="pandas")
    for copy in (reloaded(model), pickle.loads(pickle.dumps(model))):
        assert_same(copy, model)
        assert_array_equal(result(copy), expected)


@pytest.mark.parametrize("name", [name for name in CASES if hasattr(CASES[name], "partial_fit")])
def test_partial_fit_goes_on_as_if_never_saved(name, reloaded):
    model = clone(CASES[name]).partial_fit(table(), LABELS)
    copy = reloaded(model)
    for each in (model, copy):
        each.partial_fit(2 * table()[::-1], LABELS)
    assert_same(reloaded(copy), model)


def test_an_undeclared_attribute_is_not_written(reloaded):
    model = fitted("coder_fixed")
    model.cache_ = object()
    with pytest.raises(AssertionError, match=r"Declare \{'cache_'\}"):
        assert_same(reloaded(model), model)


def test_renaming_an_attribute_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    def manifest(model):
        csc.save(model, tmp_path / "model.npz")
        with np.load(tmp_path / "model.npz") as arrays:
            return json.loads(arrays["manifest"].tobytes())

    model = fitted("coder_fixed")
    before = manifest(model)
    monkeypatch.setitem(STATES["ConvSparseCoder"], "peak", "_usual_peak")
    model._usual_peak = vars(model).pop("peak_")
    assert_same(csc.load(tmp_path / "model.npz"), model)
    assert manifest(model) == before


def test_metadata_requests_survive(reloaded):
    with config_context(enable_metadata_routing=True):
        model = denoiser().set_fit_request(clean="target").set_partial_fit_request(clean=False)
        classifier = clone(CASES["classifier"]).set_score_request(sample_weight=True)
    routing = reloaded(csc.PatchDenoiser(model)).estimator.get_metadata_routing()
    assert routing.fit.requests == {"clean": "target"}
    assert routing.partial_fit.requests == {"clean": False}
    routing = reloaded(classifier.fit(table(), LABELS)).get_metadata_routing()
    assert routing.score.requests == {"sample_weight": True}


@pytest.mark.parametrize("is_last", [False, True])
def test_a_checkpoint_is_written_inside_a_pipeline(is_last, tmp_path):
    model = denoiser(noise_std=0.3, checkpoint=tmp_path / "model.npz")
    steps = [FunctionTransformer(), model] if is_last else [model, FunctionTransformer()]
    with config_context(enable_metadata_routing=True):
        model.set_fit_request(clean=True)
        make_pipeline(*steps).fit(table(), clean=table() / 2)
    assert_array_equal(result(csc.load(tmp_path / "model.npz")), result(model))


def test_a_subclass_writes_checkpoints_with_the_state_of_its_parent(tmp_path):
    class Mine(csc.GradientFlowDenoiser):
        pass

    model = Mine(**denoiser(checkpoint=tmp_path / "model.npz").get_params()).fit(table())
    assert_same(read_archive(model.checkpoint, {"Mine": Mine}), model)
