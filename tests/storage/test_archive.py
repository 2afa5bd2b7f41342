import io
import json
import os
import stat
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal, assert_equal
from sklearn.decomposition import PCA
from storage.cases import table

import sklearn_csc as csc

RELEASED = Path(__file__).parents[1] / "stored" / "format_1"


def test_parameters_survive_unfitted(tmp_path):
    model = csc.LayeredThresholdingTransformer(
        dictionaries=[np.eye(3)], beta=np.float32(2), stride=(1,)
    )
    csc.save(model, tmp_path / "model.npz")
    assert_equal(csc.load(tmp_path / "model.npz").get_params(), model.get_params())
    csc.save(model.set_params(memory=joblib.Memory(tmp_path)), tmp_path / "model.npz")
    assert Path(csc.load(tmp_path / "model.npz").memory) == tmp_path


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_saving_over_a_file_keeps_its_mode(mode, tmp_path):
    path, plain = tmp_path / "model.npz", tmp_path / "plain"
    csc.save(csc.ConvSparseCoder(), path)
    plain.touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(mode)
    csc.save(csc.ConvSparseCoder(7), path)
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert csc.load(path).n_components == 7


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


def coder_with(name, value, version=2):
    root = ["estimator", ["ConvSparseCoder", ["dict", []], ["dict", [[name, value]]]]]
    return {"version": version, "root": root}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "upgrade"),
        ({"format": "other"}, "not written by"),
        ({"root": 3}, "no estimator"),
        ({"root": ["estimator", ["collections.Counter", ["dict", []], ["dict", []]]]}, "unknown"),
        (coder_with("fit", 1, version=1), "method"),
        (coder_with("fit", 1), "ConvSparseCoder unknown state, 'fit'"),
        (coder_with("components_", 1), "unknown state, 'components_'"),
        (coder_with("mixing", 1), "unknown state, 'mixing'"),
        (coder_with("statistics", ["dict", [["lags", 1]]]), "in place of"),
        (coder_with("metadata_requests", ["dict", [["other", 1]]]), "unknown method"),
    ],
)
def test_foreign_manifests_are_refused(change, cause, tmp_path):
    manifest = json.dumps({"format": "sklearn_csc", "version": 2, **change})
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
