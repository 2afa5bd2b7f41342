import io
import json
import pickle
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn.base import clone
from sklearn.decomposition import PCA, MiniBatchDictionaryLearning

import sklearn_csc as csc

RELEASED = Path(__file__).parents[1] / "stored" / "format_1"
LABELS = np.array(["a", "b"] * 3, dtype=object)
ESTIMATORS = {
    "coder": csc.ConvSparseCoder(3, (3, 4), tol=1e-9, random_state=np.random.RandomState(0)),
    "layered": csc.LayeredThresholdingTransformer((2, 3), 3, beta=(0.1, 0.2), link="pool"),
    "classifier": csc.LayeredThresholdingClassifier(3, max_iter=2, class_weight={"a": 2}),
    "denoiser": csc.GradientFlowDenoiser(
        4, 3, noise_std=0.3, random_state=np.random.default_rng(0)
    ),
    "patches": csc.PatchDenoiser(patch_size=3, noise_std=0.3),
    "patches_sklearn": csc.PatchDenoiser(
        MiniBatchDictionaryLearning(4, max_iter=2), patch_size=3, noise_std=0.3
    ),
}


def table():
    values = np.sin(np.arange(6 * 90).reshape(6, 90) ** 1.5)
    return pd.DataFrame(values, columns=[f"pixel{i}" for i in range(90)])


def fitted(name):
    return clone(ESTIMATORS[name]).set_params(signal_shape=(9, 10)).fit(table(), LABELS)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_round_trips(name, tmp_path):
    model = fitted(name).set_output(transform="pandas")
    csc.save(model, tmp_path / "model")
    for copy in (csc.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert vars(copy).keys() == vars(model).keys()
        pd.testing.assert_frame_equal(copy.transform(table()), model.transform(table()))
        if hasattr(model, "partial_fit"):
            copy.partial_fit(table())


def test_parameters_survive_unfitted(tmp_path):
    model = csc.LayeredThresholdingTransformer(
        dictionaries=[np.eye(3)], beta=np.float32(2), stride=(1,)
    )
    csc.save(model, tmp_path / "model.npz")
    assert_equal(csc.load(tmp_path / "model.npz").get_params(), model.get_params())
    csc.save(model.set_params(memory=joblib.Memory(tmp_path)), tmp_path / "model.npz")
    assert Path(csc.load(tmp_path / "model.npz").memory) == tmp_path


@pytest.mark.parametrize("name", ESTIMATORS)
def test_released_files_still_give_their_results(name):
    result = csc.load(RELEASED / f"{name}.npz").transform(table())
    assert_allclose(result, np.load(RELEASED / "expected.npz")[name], atol=1e-3)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.npz"
    csc.save(csc.ConvSparseCoder(7), path)
    with pytest.raises(ValueError, match="PCA cannot be stored"):
        csc.save(csc.PatchDenoiser(PCA()), path)

    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("no space left")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="no space"):
        csc.save(csc.ConvSparseCoder(), path)
    assert csc.load(path).n_components == 7
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "upgrade"),
        ({"format": "other"}, "not written by"),
        ({"root": 3}, "no estimator"),
        ({"root": ["estimator", ["collections.Counter", ["dict", []], ["dict", []]]]}, "unknown"),
        (
            {"root": ["estimator", ["ConvSparseCoder", ["dict", []], ["dict", [["fit", 1]]]]]},
            "method",
        ),
    ],
)
def test_foreign_manifests_are_refused(change, cause, tmp_path):
    manifest = json.dumps({"format": "sklearn_csc", "version": 1, **change})
    np.savez(tmp_path / "model.npz", manifest=np.frombuffer(manifest.encode(), np.uint8))
    with pytest.raises(ValueError, match=cause):
        csc.load(tmp_path / "model.npz")


def test_pickles_and_oversized_arrays_are_refused(tmp_path):
    path, header = tmp_path / "model.npz", io.BytesIO()
    np.savez(path, manifest=np.array([{}], dtype=object))
    with pytest.raises(ValueError, match="pickle"):
        csc.load(path)
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f8", "fortran_order": False, "shape": (10**11,)}
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("array_0.npy", header.getvalue())
    with pytest.raises(ValueError, match=r"800,000,000,000 bytes.*max_bytes"):
        csc.load(path)


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_file_is_refused_or_unharmed(tmp_path_factory, data):
    original = RELEASED / "denoiser.npz"
    content = bytearray(original.read_bytes())
    place = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[place:]
    else:
        content[place] ^= data.draw(st.integers(1, 255))
    path = tmp_path_factory.getbasetemp() / "damaged.npz"
    path.write_bytes(content)
    try:
        model = csc.load(path)
    except ValueError as error:
        assert "Cannot load" in str(error)
    else:
        assert_array_equal(model.transform(table()), csc.load(original).transform(table()))
