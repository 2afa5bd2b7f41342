"""Data as users hold it, and sizes past the limits."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from skimage import data

from sklearn_csc import (
    ConvSparseCoder,
    GradientFlowDenoiser,
    LayeredThresholdingClassifier,
    LayeredThresholdingTransformer,
    denoise,
)
from sklearn_csc._inputs import memory

RNG = np.random.default_rng(0)
IMAGES, WALKS = RNG.random((4, 12, 12)), RNG.standard_normal((3000, 32)).cumsum(axis=0)


def coder(**options):
    return ConvSparseCoder(2, 3, max_iter=2, random_state=0, **options)


@pytest.mark.parametrize(
    ("X", "options"),
    [
        (pd.DataFrame(RNG.random((3000, 2))), {}),
        (pd.DataFrame(WALKS), {}),
        (data.camera(), {}),
        (data.astronaut(), {}),
        (data.astronaut(), {"channel_axis": -1}),
        (WALKS[:, 0], {}),
    ],
)
def test_one_bare_sample_is_not_taken_for_many(X, options):
    with pytest.raises(ValueError, match=r"\[x\]"):
        coder(**options).fit(X)


@pytest.mark.parametrize(
    "X", [WALKS[:300].T, sliding_window_view(WALKS[:300, 0], 100), list(data.camera()[:99, :99])]
)
def test_rows_that_are_samples_stay_samples(X):
    assert coder().fit(X).components_.shape == (2, 3)


def test_generators_and_pictures_of_mixed_sizes_are_samples():
    arrays = [data.camera()[:20, :30], data.camera()[90:130, 200:220]]
    expected = coder().fit(arrays).components_
    assert_array_equal(coder().fit(iter(arrays)).components_, expected)
    assert_array_equal(coder().fit(list(map(Image.fromarray, arrays))).components_, expected)


def test_a_recording_object_is_told_what_to_pass():
    class Raw:
        def get_data(self):
            return WALKS.T

    with pytest.raises(ValueError, match=r"\[raw.get_data\(\)\]"):
        coder().fit(Raw())


def test_a_palette_stands_for_its_colours():
    picture = Image.fromarray(data.astronaut()[:60, 200:260]).quantize(32)
    expected = denoise(np.asarray(picture.convert("RGB")), 5, -1)
    assert_array_equal(denoise(picture, 5, -1), expected)


@pytest.mark.parametrize(
    "wrap", [lambda X: list(map(list, X)), lambda X: da.from_array(X, asarray=False)]
)
def test_masks_survive_their_containers(wrap):
    model, masked = coder(nan_policy="omit").fit(IMAGES), np.ma.masked_greater(IMAGES, 0.9)
    assert_array_equal(model.encode(wrap(masked)), model.encode(masked.filled(np.nan)))


def test_swapped_channels_of_a_table_are_noticed():
    table = pd.DataFrame(WALKS[:200, :2], columns=["left", "right"])
    model = coder(channel_axis=-1).fit([table])
    assert_array_equal(model.encode([table]), model.encode([table.to_numpy()]))
    with pytest.raises(ValueError, match="feature names should match"):
        model.find_events([table[["right", "left"]]])


@pytest.mark.parametrize("axis", [1, -2])
def test_the_channels_may_lie_along_any_axis(axis):
    X = RNG.random((3, 2, 10, 12))
    first, middle = coder(channel_axis=0).fit(X), coder(channel_axis=axis).fit(X.swapaxes(1, 2))
    assert_allclose(middle.components_.swapaxes(1, 2), first.components_)
    assert_allclose(middle.reconstruct(X.swapaxes(1, 2)).swapaxes(1, 2), first.reconstruct(X))
    with pytest.raises(ValueError, match="a sample has 3 axes"):
        coder(channel_axis=3).fit(X)


def test_a_signal_shape_that_contradicts_the_images_is_refused():
    with pytest.raises(ValueError, match="sample of shape"):
        coder(signal_shape=(5, 5)).fit(IMAGES)


@pytest.mark.parametrize(
    "model",
    [
        LayeredThresholdingTransformer(4, stride=1000),
        LayeredThresholdingTransformer(4, dilations=[10**8]),
        LayeredThresholdingTransformer((4, 10**6)),
        LayeredThresholdingClassifier((16_000, 16_000)),
        ConvSparseCoder(10**6),
        GradientFlowDenoiser(10**6),
        GradientFlowDenoiser(n_steps=10**7),
        GradientFlowDenoiser(n_scales=10**10),
        GradientFlowDenoiser(guide_width=10**5),
    ],
    ids=repr,
)
def test_sizes_past_the_limits_are_refused(model):
    with pytest.raises(ValueError, match=r"limit|from 1 to|to nothing"):
        model.fit(RNG.random((4, 48, 48)), [0, 1, 0, 1])


def test_too_many_channels_are_refused():
    with pytest.raises(ValueError, match="Check channel_axis"):
        coder(channel_axis=0).fit([np.zeros((20_000, 6))])


@pytest.mark.parametrize("name", ["memory.max", "memory/memory.limit_in_bytes"])
def test_the_memory_guard_sees_a_containers_limit(name, tmp_path, monkeypatch):
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text("1000000\n")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_memory_limit", memory._memory_limit.__wrapped__)
    with pytest.raises(ValueError, match="more memory"):
        memory.check_fits((200_000,), np.dtype(float))
