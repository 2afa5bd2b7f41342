"""Default features on data as users hold it: nothing is lost, and no unit matters."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage
from sklearn.linear_model import RidgeClassifierCV, RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from sklearn_csc import LayeredThresholdingClassifier
from sklearn_csc import LayeredThresholdingTransformer as Layered

ALPHAS = np.logspace(-3, 3, 10)


def pipeline(head=RidgeClassifierCV, **options):
    return make_pipeline(Layered(random_state=0, **options), StandardScaler(), head(ALPHAS))


def classifier(**options):
    return LayeredThresholdingClassifier(max_iter=3, random_state=0, **options)


def held_out_score(model, X, y):
    return model.fit(X[:60], y[:60]).score(X[60:], y[60:])


def waves(rng, y, length=80):
    phases = 7 * rng.random((len(y), 1))
    return np.sin(np.outer(0.3 + 0.1 * y, np.arange(length)) + phases) + rng.normal(
        0, 0.4, (len(y), length)
    )


DIFFERENCES = {
    "colour": ((3, 12, 12), lambda x: x + np.reshape([0.5, -0.5, 0], (3, 1, 1))),
    "brightness": ((1, 12, 12), lambda x: x + 1),
    "level": ((1, 100), lambda x: x + 1),
    "level of one channel in twelve": ((12, 30), lambda x: x + 2 * (np.arange(12) == 5)[:, None]),
    "trend": ((1, 300), lambda x: x + np.linspace(-1, 1, 300)),
    "loudness": ((1, 100), lambda x: 2 * x),
    "loudness of a volume": ((1, 10, 10, 10), lambda x: 2 * x),
}


@pytest.mark.parametrize("make", [pipeline, classifier])
@pytest.mark.parametrize("name", DIFFERENCES)
def test_what_the_layers_never_see_reaches_the_classifier(name, make, rng):
    shape, change = DIFFERENCES[name]
    X, y = rng.standard_normal((120, *shape)).astype(np.float32), np.arange(120) % 2
    X[y == 1] = change(X[y == 1])
    assert held_out_score(make(channel_axis=0), 100 + X, y) > 0.96


def test_a_level_can_be_regressed(rng):
    y = rng.uniform(0, 10, 120)
    assert held_out_score(pipeline(RidgeCV), rng.standard_normal((120, 100)) + y[:, None], y) > 0.97


@pytest.mark.parametrize("make", [pipeline, classifier])
def test_faint_and_loud_series_of_any_length_are_told_apart_alike(make, rng):
    y = np.arange(120) % 2
    X = [x[: rng.integers(50, 80)] * 10 ** rng.uniform(-3, 2) for x in waves(rng, y)]
    assert held_out_score(make(), X, y) > 0.96


@pytest.mark.parametrize("shape", [(4, 60), (3, 14, 12)])
def test_a_channel_s_unit_and_offset_change_no_feature(shape, rng):
    X = rng.standard_normal((20, *shape)).cumsum(axis=-1)
    other = X.copy()
    other[:, 1] = 1000 * other[:, 1] + 5e4
    models = [Layered(channel_axis=0, random_state=0).fit(x) for x in (X, other)]
    assert_allclose(models[1].transform(other), models[0].transform(X), atol=1e-5)
    errors = (models[1].reconstruct(other) - other).swapaxes(0, 1).reshape(shape[0], -1)
    assert (errors.std(axis=1) < 0.5 * other.swapaxes(0, 1).reshape(shape[0], -1).std(axis=1)).all()


def test_a_sample_s_gain_changes_only_its_summaries(rng):
    X = rng.standard_normal((10, 16, 16))
    model = Layered(random_state=0).fit(X)
    n_pooled = 32 * sum(map(len, model.components_))
    faint, usual = model.transform(X / 1e4), model.transform(X)
    assert_allclose(faint[:, :n_pooled], usual[:, :n_pooled], atol=1e-9)
    assert (faint[:, n_pooled + 1] < usual[:, n_pooled + 1] - 3).all()


def test_silent_samples_and_channels_give_finite_features(rng):
    X = rng.standard_normal((20, 3, 40))
    X[:, 1], X[:12] = 7, 0
    assert np.isfinite(Layered(channel_axis=0).fit(X).transform(X + np.arange(40))).all()


def test_every_channel_of_many_is_read(rng):
    atoms = Layered(channel_axis=0).fit(rng.standard_normal((4, 200, 40))).components_[0]
    assert atoms.any(axis=(0, 2)).all()


def test_cells_count_for_objects_and_not_for_textures(rng):
    noise = rng.standard_normal((30, 48, 48))
    textures = np.array([ndimage.gaussian_filter(x, rng.uniform(0.3, 2, 2)) for x in noise])
    objects = noise * (np.hypot(*np.ogrid[-24:24, -24:24]) < 12)
    found = [
        Layered((8, 8), link="smooth").fit(X)._poolings()[0].locality for X in (textures, objects)
    ]
    assert found[0] < 0.5
    assert found[1] == 1


@pytest.mark.parametrize("make", [Layered, classifier])
@pytest.mark.parametrize(
    ("invariance", "same"),
    [
        (None, ""),
        ("mirror", "m"),
        ("flips", "mu"),
        ("turns", "q"),
        ("flips_and_turns", "muq"),
    ],
)
def test_features_are_invariant_to_what_is_asked_and_no_more(invariance, same, make, rng):
    X = rng.standard_normal((8, 11, 14, 2))
    model = make(invariance=invariance, channel_axis=-1).fit(X, np.arange(8) % 2)
    poses = {"m": X[:, :, ::-1], "u": X[:, ::-1], "q": np.rot90(X, axes=(1, 2))}
    for name, posed in poses.items():
        assert np.allclose(model.transform(posed), model.transform(X), atol=1e-9) == (name in same)


def test_mixed_sizes_keep_their_order(rng):
    X = [rng.standard_normal(length) for length in (30, 20, 30, 25, 20)]
    model = Layered(random_state=0).fit(X)
    assert_allclose(model.transform(X), [model.transform([x])[0] for x in X], atol=1e-6)
