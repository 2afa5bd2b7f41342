import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage

from sklearn_csc._ops.convolution import pair_energies
from sklearn_csc._ops.pyramid import collapse, pair_means, pair_sums, pyramid, repeat_pairs

SHAPES = [(1,), (11,), (6, 9), (1, 4), (5, 2, 7)]


@pytest.mark.parametrize("shape", SHAPES)
def test_pair_means_are_those_of_the_blocks(shape, rng):
    maps = rng.standard_normal((2, 3, *shape))
    means = pair_means(maps)
    for index in np.ndindex(means.shape[2:]):
        block = maps[..., *(slice(2 * i, 2 * i + 2) for i in index)]
        assert_allclose(means[..., *index], block.reshape(2, 3, -1).mean(axis=-1))


@pytest.mark.parametrize("shape", SHAPES)
def test_pair_energies_are_sums_of_squared_correlations(shape, rng):
    x, atoms = rng.standard_normal((2, 1, *shape)), rng.standard_normal((5, 1, *[3] * len(shape)))
    responses = [[ndimage.correlate(u[0], atom[0], mode="reflect") for atom in atoms] for u in x]
    assert_allclose(pair_energies(x, atoms, "reflect"), pair_sums(np.square(responses)))


@pytest.mark.parametrize("shape", SHAPES)
def test_adjoints_pass_the_dot_test(shape, rng):
    x = rng.standard_normal((2, 3, *shape))
    duals = [rng.standard_normal(scale.shape) for scale in pyramid(x, 3)]
    assert np.vdot(pair_sums(x), duals[1]) == pytest.approx(
        np.vdot(x, repeat_pairs(duals[1], shape))
    )
    forward = sum(map(np.vdot, pyramid(x, 3), duals, strict=True))
    assert forward == pytest.approx(np.vdot(x, collapse(duals)))
