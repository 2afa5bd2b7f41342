"""Files that earlier releases wrote. In each folder, ``expected.npz`` holds what they gave."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError
from storage.cases import LABELS, result, table

import sklearn_csc as csc
from sklearn_csc._storage import migrations
from sklearn_csc._storage.states import STATES

STORED = Path(__file__).parents[1] / "stored"
OPTIONS = STORED / "format_1_options"
FILES = sorted(path for path in STORED.glob("format_*/*.npz") if path.stem != "expected")


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_released_files_still_give_their_results(path, tmp_path):
    model = csc.load(path)
    if path.stem.endswith("unfitted"):
        with pytest.raises(NotFittedError):
            model.transform(table())
        assert result(model.fit(table(), LABELS)).any()
    else:
        with np.load(path.with_name("expected.npz")) as expected:
            assert_allclose(result(model), expected[path.stem], atol=1e-3)
    assert list(model.feature_names_in_) == list(table())

    csc.save(model, tmp_path / "again.npz")
    again = csc.load(tmp_path / "again.npz")
    assert vars(again).keys() == vars(model).keys() - {"note"}
    assert_array_equal(result(again), result(model))
    if hasattr(model, "partial_fit"):
        for each in (again, model):
            each.set_params(random_state=0).partial_fit(table(), LABELS)
        assert_array_equal(result(again), result(model))


def test_format_1_keeps_the_output_container():
    assert isinstance(csc.load(OPTIONS / "coder_fixed.npz").transform(table()), pd.DataFrame)


def test_format_1_keeps_what_the_user_added():
    assert csc.load(OPTIONS / "annotated.npz").note == "trained on Monday"


def test_new_state_goes_to_fitted_models_only(monkeypatch):
    monkeypatch.setitem(STATES["GradientFlowDenoiser"], "new", "new_")
    monkeypatch.setitem(migrations._NEW_STATE["GradientFlowDenoiser"], "new", 3)
    assert csc.load(OPTIONS / "patches_denoiser.npz").estimator_.new_ == 3
    assert not hasattr(csc.load(OPTIONS / "denoiser_unfitted.npz"), "new_")
