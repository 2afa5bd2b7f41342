import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import ndimage
from skimage.transform import downscale_local_mean

from sklearn_csc._problem import blur as module
from sklearn_csc._problem.blur import Blur

SHAPES = [(9,), (5, 6), (3, 4, 3)]


@pytest.fixture(params=[(4, 3, 2), (1, 1, 1)], ids=["blurred", "sharp"])
def psf(request, shape, rng):
    return rng.random(request.param[: len(shape)]) + 0.1


@pytest.mark.parametrize("block", [1, 2, 3])
@pytest.mark.parametrize("shape", SHAPES)
class TestBlur:
    def test_it_is_scipys_convolution_then_block_means(self, psf, block, shape, rng):
        blur = Blur(psf, block, shape)
        scene = rng.standard_normal(blur.scene_shape)
        expected = downscale_local_mean(ndimage.convolve(scene, psf)[blur.frame], block)
        assert_allclose(blur.forward(scene[None, None])[0, 0], expected, atol=1e-12)

    def test_the_adjoint_passes_the_dot_test(self, psf, block, shape, rng):
        blur = Blur(psf, block, shape)
        scenes, signals = (rng.standard_normal((2, 3, *s)) for s in (blur.scene_shape, shape))
        assert np.vdot(blur.forward(scenes), signals) == pytest.approx(
            np.vdot(scenes, blur.adjoint(signals))
        )

    def test_the_correction_is_the_dense_minimiser(self, psf, block, shape, rng, monkeypatch):
        monkeypatch.setattr(module, "_TOLERANCE", 1e-10)
        monkeypatch.setattr(module, "_MAX_STEPS", 500)
        blur = Blur(psf, block, shape)
        impulses = np.eye(np.prod(blur.scene_shape))
        matrix = blur.forward(impulses.reshape(-1, 1, *blur.scene_shape)).reshape(len(impulses), -1)
        misfit, slack = rng.standard_normal((1, 1, *shape)), rng.uniform(0.1, 1, (1, 1, *shape))
        observed = rng.random(misfit.shape) < 0.7
        weighted = matrix * (observed / slack).ravel()
        expected = np.linalg.solve(impulses + weighted @ matrix.T, weighted @ misfit.ravel())
        found = blur.correct(np.zeros((1, 1, *blur.scene_shape)), misfit, observed, slack)
        assert_allclose(found.ravel(), expected, atol=1e-7)
