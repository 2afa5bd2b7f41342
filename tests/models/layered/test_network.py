"""The layered models, against plain NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import baseline, block_sums, correlate, dense_dictionary, random_atoms, soft

from sklearn_csc import LayeredThresholdingTransformer
from sklearn_csc._models.layered.network import Halving
from sklearn_csc._problem.operators import Dictionary
from sklearn_csc._problem.solvers import safe_step


def root(values):
    return np.sqrt(values + 1e-4) - 0.01


def halve(maps, unit):
    signs = np.maximum(np.concatenate([maps, -maps]), 0)
    return unit * root(block_sums(signs) / 2 ** (maps.ndim - 1) / unit)


def cells(length):
    """Four, each of which reaches a quarter of a step into its neighbours."""
    starts = [round(i * length / 4.5) for i in range(4)]
    return [slice(start, length - end) for start, end in zip(starts, starts[::-1], strict=True)]


@pytest.mark.parametrize("shape", [(21,), (6, 9), (3, 4, 5)])
def test_the_pooling_link_is_a_root_of_the_block_means_of_each_sign(shape, rng):
    maps = rng.standard_normal((2, 3, *shape))
    assert_allclose(Halving(0.7).forward([maps]), [halve(z, 0.7) for z in maps], atol=1e-12)


def test_the_default_image_network_equals_its_formula(rng):
    X = rng.standard_normal((3, 51, 28)).cumsum(axis=1)
    model = LayeredThresholdingTransformer(random_state=0).fit(X)
    layers = [model.components_[0][:, None], model.components_[1]]
    assert [atoms.shape[1:] for atoms in layers] == [(1, 5, 5), (32, 5, 5)]
    for image, found in zip(X[:, None], model.transform(X), strict=True):
        inputs, features = image - baseline(image, (15, 15)), []
        for atoms, spreads in zip(layers, model.spreads_, strict=True):
            maps = soft(correlate(inputs, atoms), 0.2 * spreads[:, None, None])
            boxes = list(itertools.product(*map(cells, maps.shape[1:])))
            for (z, spread), sign in itertools.product(zip(maps, spreads, strict=True), (1, -1)):
                features += [np.maximum(sign * z[box], 0).mean() / spread for box in boxes]
            inputs = halve(maps, spreads.mean())
        assert_allclose(found, root(np.array(features)), atol=1e-9)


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
    A, B, C = map(dense_dictionary, layers, shapes, ["zero"] * 3, strides)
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
