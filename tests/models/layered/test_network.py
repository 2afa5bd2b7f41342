"""The layered models, against plain NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import baseline, block_sums, correlate, dense_dictionary, random_atoms, soft
from scipy import ndimage
from scipy.stats import norm, zscore

from sklearn_csc import LayeredThresholdingTransformer
from sklearn_csc._learning.layers.banks import Bank
from sklearn_csc._models.layered.network import Halving
from sklearn_csc._problem.operators import Dictionary
from sklearn_csc._problem.solvers import safe_step


def root(values):
    return np.sqrt(values + 1e-4) - 0.01


def halve(maps, unit):
    signs = np.maximum(np.concatenate([maps, -maps]), 0)
    return unit * root(block_sums(signs) / 2 ** (maps.ndim - 1) / unit)


def smooth(maps, unit, mode):
    signs, rank = np.maximum(np.concatenate([maps, -maps]), 0), maps.ndim - 1
    means = ndimage.uniform_filter(signs, (1, *[3] * rank), mode=mode)
    return unit * root(means[:, *[slice(None, None, 2)] * rank] / unit)


def cells(length):
    """Four, each of which reaches a quarter of a step into its neighbours."""
    starts = [round(i * length / 4.5) for i in range(4)]
    return [slice(start, length - end) for start, end in zip(starts, starts[::-1], strict=True)]


@pytest.mark.parametrize("shape", [(21,), (6, 9), (3, 4, 5)])
def test_the_pooling_link_is_a_root_of_the_block_means_of_each_sign(shape, rng):
    maps = rng.standard_normal((2, 3, *shape))
    assert_allclose(Halving(0.7).forward([maps]), [halve(z, 0.7) for z in maps], atol=1e-12)


@pytest.mark.parametrize("shape", [(21,), (6, 9), (3, 4, 5)])
@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_the_smooth_link_takes_means_of_three_at_every_second_position(shape, mode, rng):
    maps = rng.standard_normal((2, 3, *shape))
    found = Halving(0.7, 3, mode == "wrap").forward([maps])
    assert_allclose(found, [smooth(z, 0.7, mode) for z in maps], atol=1e-12)


def test_the_plain_image_features_equal_their_formula(rng):
    X = rng.standard_normal((3, 51, 28)).cumsum(axis=1)
    model = LayeredThresholdingTransformer((4, 6), link="pool", features="plain").fit(X)
    layers = [model.components_[0][:, None], model.components_[1]]
    for image, found in zip(X[:, None], model.transform(X), strict=True):
        inputs, features = image - baseline(image, (15, 15)), []
        for atoms, spreads in zip(layers, model.spreads_, strict=True):
            maps = soft(correlate(inputs, atoms), 0.2 * spreads[:, None, None])
            boxes = list(itertools.product(*map(cells, maps.shape[1:])))
            for (z, spread), sign in itertools.product(zip(maps, spreads, strict=True), (1, -1)):
                features += [np.maximum(sign * z[box], 0).mean() / spread for box in boxes]
            inputs = halve(maps, spreads.mean())
        assert_allclose(found, root(np.array(features)), atol=1e-9)


def bells(length):
    """Four Gaussians, half a cell wide, that end 1.25 cells from their centres."""
    step, places = length / 4, np.arange(length)
    starts = [max(0, round((i - 0.75) * step)) for i in range(4)]
    weights = norm.pdf(places + 0.5, (np.arange(4)[:, None] + 0.5) * step, step / 2)
    weights *= [
        (places >= a) & (places < length - b) for a, b in zip(starts, starts[::-1], strict=True)
    ]
    return weights / weights.sum(axis=1, keepdims=True)


def test_the_default_image_features_equal_their_formula(rng):
    X = rng.standard_normal((9, 51, 28)) * rng.uniform(1, 5, (9, 1, 1))
    X[::2] = X[::2].cumsum(axis=1)
    model = LayeredThresholdingTransformer(random_state=0).fit(X)
    layers = [model.components_[0][:, None], model.components_[1]]
    assert [atoms.shape[1:] for atoms in layers] == [(1, 5, 5), (64, 3, 3)]
    details = [image - baseline(image, (15, 15)) for image in X[:, None]]
    loudness, locality = (
        np.sqrt(np.mean(np.square(details), (1, 2, 3))),
        model._poolings()[0].locality,
    )
    assert locality < 1
    for detail, own, found in list(zip(details, loudness, model.transform(X), strict=True))[:2]:
        inputs, features = detail * np.median(loudness) / own, []
        for atoms, spreads in zip(layers, model.spreads_, strict=True):
            maps = soft(correlate(inputs, atoms), 0.2 * spreads[:, None, None])
            excess = np.maximum(np.stack([maps, -maps], 1) / spreads[0] - 0.4, 0)
            means = bells(maps.shape[1]) @ excess @ bells(maps.shape[2]).T
            means = locality * means + (1 - locality) * means.mean((2, 3), keepdims=True)
            features += list(root(means / (means.mean((0, 1)) + 0.02) ** 0.7).ravel())
            inputs = smooth(maps, spreads.mean(), "constant")
        assert_allclose(found[: len(features)], features, atol=1e-9)


def test_the_plain_series_features_equal_their_formula(rng):
    X = rng.standard_normal((3, 100))
    model = LayeredThresholdingTransformer(features="plain", random_state=0).fit(X)
    maps = model.encode(X)[0] / model.spreads_[0][:, None]
    excess = np.maximum(np.stack([maps, -maps], 2)[:, :, None] - [[[0]], [[0.5]], [[1.2]]], 0)
    expected = np.concatenate([excess.mean(-1), (excess > 0).mean(-1), excess.max(-1)[:, :, :1]], 2)
    assert_allclose(model.transform(X), root(expected.reshape(3, -1)), atol=1e-10)


@pytest.mark.parametrize("length", [11, 100])
def test_the_default_series_features_equal_their_formula(length, rng):
    X = zscore(rng.standard_normal((3, length)), axis=1)
    model = LayeredThresholdingTransformer(random_state=0).fit(X)
    maps = model.encode(X)[0] / model.spreads_[0][:, None]
    signs = np.maximum(np.stack([maps, -maps], 2), 0)
    shares = [(signs > cut).mean(-1) for cut in (0, 0.5, 1.2)]
    rivals = abs(maps).reshape(3, -1, 8, length)
    won = signs * (rivals == rivals.max(axis=2, keepdims=True)).reshape(3, -1, 1, length)
    starts = [round(i * length / 3.5) for i in range(3)]
    spans = [(0, 0), *zip(starts, starts[::-1], strict=True)]
    wins = np.stack([(won[..., a : length - b] > 0).mean(-1) for a, b in spans], axis=-1)
    parts = np.stack([*shares, signs.max(-1)], axis=2), won.mean(-1), wins
    expected = root(np.hstack([part.reshape(3, -1) for part in parts]))
    assert np.mean(abs(model.transform(X)[:, : expected.shape[1]] - expected) > 1e-5) < 1e-3


def test_a_differenced_bank_acts_as_its_filters_do_on_differences(rng):
    bank, filters, x = Bank(2, 3, True, (0, 2)), rng.random((2, 2 * 5)), rng.random((3, 60))
    atoms = np.zeros((2, 3, 21))
    bank.lay_out(filters, (5,), atoms)
    spread = np.zeros((2, 2, 13))
    spread[..., ::3] = filters.reshape(2, 2, 5)
    expected = correlate(np.diff(x[[0, 2]], prepend=0), spread)
    assert_allclose(correlate(x, atoms)[:, :50], expected[:, :50], atol=1e-12)


@pytest.mark.parametrize("pursuit", ["ml_ista", "ml_fista"])
@pytest.mark.parametrize(("shape", "strides"), [((30,), (1, 2, 1)), ((6, 7), (1, 1, 2))])
def test_multi_layer_ista_equals_the_iteration_on_dense_matrices(pursuit, shape, strides, rng):
    layers = [random_atoms(rng, k, c, *[3] * len(shape)) for k, c in ((3, 2), (4, 3), (3, 4))]
    X, betas = rng.standard_normal((1, 2, *shape)), (0.2, 0.1, 0.3)
    options = {"beta_scale": "absolute", "baseline": None, "channel_axis": 0, "max_iter": 9}
    model = LayeredThresholdingTransformer(
        dictionaries=layers, stride=strides, beta=betas, pursuit=pursuit, **options
    )
    found, x = model.fit(X).encode(X), X.ravel()
    shapes = [shape, *(maps.shape[2:] for maps in found[:-1])]
    A, B, C = map(dense_dictionary, layers, shapes, ["zero"] * 3, strides, strict=True)
    a, b, c = (safe_step(Dictionary(atoms)) for atoms in layers)

    last = soft(soft(soft(x @ A, betas[0]) @ B, betas[1]) @ C, betas[2])
    image = A @ B @ C @ last
    ahead = last = last * (image @ x) / (image @ image)
    pace = 1
    for _ in range(8):
        first = soft(B @ C @ ahead - a * (A @ B @ C @ ahead - x) @ A, a * betas[0])
        second = soft(C @ ahead - b * (B @ C @ ahead - first) @ B, a * b * betas[1])
        third = soft(ahead - c * (C @ ahead - second) @ C, a * b * c * betas[2])
        pace, before = (1 + np.sqrt(1 + 4 * pace**2)) / 2, pace
        ahead = third + (pursuit == "ml_fista") * (before - 1) / pace * (third - last)
        last = third
    for maps, expected in zip(found, (first, second, third), strict=True):
        assert expected.any()
        assert_allclose(maps.ravel(), expected, atol=1e-10)
