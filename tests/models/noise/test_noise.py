"""The noise model, against noise whose level is known because it was drawn here."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import smooth_images
from scipy import ndimage
from skimage import data

from sklearn_csc import estimate_noise, noise_map
from sklearn_csc._models.noise.defects import repair
from sklearn_csc._models.noise.model import measure_noise
from sklearn_csc._models.noise.spectrum import BLURS, draw_noise, response_variances
from sklearn_csc._ops.convolution import analyse
from sklearn_csc._ops.pyramid import pyramid

SHAPES = [(40_000,), (200, 210), (40, 44, 72)]
PHOTO = data.camera()[60:316, 150:406].astype(float)


def scene(rng, shape):
    field = ndimage.gaussian_filter(rng.standard_normal(shape), (60, 10, 6)[len(shape) - 1])
    return 5 + 200 * ((field - field.min()) / np.ptp(field)) ** 2


def repaired(image):
    return repair(image[None, None], np.dtype(float))[0, 0]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["even", "photons", "ramp", "both"])
def test_the_map_follows_brightness_and_position(shape, kind, rng):
    clean = scene(rng, shape)
    level = np.sqrt(3 * clean) if kind in ("photons", "both") else np.full(shape, 10.0)
    noise = (
        3 * rng.poisson(clean / 3) - clean if kind in ("photons", "both") else rng.normal(0, level)
    )
    gain = np.linspace(0.5, 2.5, shape[-1]) if kind in ("ramp", "both") else 1
    found = noise_map(clean + gain * noise)
    assert found.shape == shape
    assert np.quantile(abs(np.log(found / (gain * level))), 0.8) < (0.06 if kind == "even" else 0.2)
    assert estimate_noise(clean + gain * noise) == pytest.approx(np.median(found), rel=0.15)


def test_the_map_follows_unit_offset_and_layout(rng):
    noisy = rng.poisson(np.dstack([PHOTO, 9 * PHOTO.T])).astype(float)
    found = noise_map(noisy, -1)
    assert np.median(found[..., 1]) / np.median(found[..., 0]) == pytest.approx(3, rel=0.15)
    assert_allclose(noise_map(1e-20 * (noisy - 1e6), -1), 1e-20 * found, rtol=0.02)
    assert_allclose(noise_map(noisy.transpose(2, 0, 1), 0), found.transpose(2, 0, 1))


def test_masks_gaps_and_quiet_rows_do_not_set_the_level(rng):
    noisy = PHOTO + rng.normal(0, 20, PHOTO.shape)
    noisy[:, :90], noisy[:40], noisy[200:220, 200:] = 0, PHOTO[:40], np.nan
    noisy[rng.random(noisy.shape) < 0.01] = np.nan
    found = noise_map(noisy)
    assert np.median(found[50:, 100:]) == pytest.approx(20, rel=0.12)
    assert np.median(found[50:, :80]) < 1
    assert np.median(found[:30]) < 8


@pytest.mark.parametrize("blur", [0.5, 0.7, 0.9])
def test_the_spectrum_predicts_the_noise_in_a_filter_at_every_scale(blur, rng):
    noise = ndimage.gaussian_filter(rng.standard_normal((400, 400)), blur)[None, None]
    noise *= 10 / noise.std()
    blocks = np.kron(rng.uniform(0, 255, (5, 5)), np.ones((80, 80)))
    std, [traits] = measure_noise(blocks + noise)
    assert std.item() == pytest.approx(10, rel=0.15)
    edge = np.array([[[[1, 1, -1, -1]] * 2]]) / 8**0.5
    white = pyramid(rng.standard_normal(noise.shape), 3)
    for scale, coarse in enumerate(pyramid(noise, 3)):
        true = analyse(coarse, edge, "reflect").var() / analyse(white[scale], edge, "reflect").var()
        predicted = std.item() ** 2 * response_variances(edge[None], traits.mixture, scale).item()
        assert predicted == pytest.approx(true, rel=0.4)


def test_noise_that_the_channels_share_is_seen_and_drawn_again(rng):
    noise = 10 * rng.standard_normal((1, 1, 200, 200)) + 5 * rng.standard_normal((1, 3, 200, 200))
    std, [traits] = measure_noise(noise)
    assert traits.mixture.shape == (3, len(BLURS))
    drawn = std[..., None, None] * draw_noise(noise.shape, traits.mixture, rng)
    assert_allclose(*(np.cov(x.reshape(3, -1)) for x in (drawn, noise)), rtol=0.15)


@pytest.mark.parametrize("shape", SHAPES[1:])
@pytest.mark.parametrize("kind", ["hot", "salt and pepper", "rows", "columns"])
def test_defects_are_repaired(shape, kind, rng):
    noisy, chance = scene(rng, shape) / 2 + 60 + rng.normal(0, 5, shape), rng.random(shape)
    spoilt = {
        "hot": noisy + (chance < 0.005) * rng.uniform(80, 500, shape),
        "salt and pepper": np.where(chance < 0.05, 255 * (chance < 0.025), noisy),
        "rows": noisy + rng.normal(0, 6, (shape[-2], 1)),
        "columns": noisy + rng.normal(0, 6, shape[-1]),
    }[kind]
    left = 0.5 if kind in ("rows", "columns") else 0.2
    assert np.std(repaired(spoilt) - noisy) < left * np.std(spoilt - noisy)


@pytest.mark.parametrize(
    "kind", ["stars", "lines", "grating", "photons", "rare photons", "drawing"]
)
def test_what_belongs_to_the_scene_is_no_defect(kind, rng):
    noise, points = rng.standard_normal((200, 200)), np.zeros((200, 200))
    points[10::20, 10::20] = 10 ** rng.uniform(1, 4, (10, 10))
    lines = np.maximum(np.eye(200), np.arange(200) % 37 == 5)
    image = {
        "stars": ndimage.gaussian_filter(points, 0.7) + noise,
        "lines": 100 * lines + noise,
        "grating": 5 * np.sin(np.arange(200) / 1.5) + noise,
        "photons": rng.poisson(0.3, noise.shape),
        "rare photons": 7.3 * rng.poisson(0.01, noise.shape),
        "drawing": np.maximum(255 * lines, np.minimum(points, 255).round()),
    }[kind].astype(float)
    assert_array_equal(repaired(image), image)


def test_a_smooth_signal_is_not_taken_for_noise(rng):
    for shape in SHAPES:
        clean = smooth_images(rng, 1, *shape)[0]
        assert estimate_noise(clean + rng.normal(0, 5, shape)) == pytest.approx(5, rel=0.15)


def test_a_fine_weave_is_not_taken_for_louder_noise(rng):
    rows, columns = np.indices((256, 256))
    weave = 30 * np.sin(2.1 * columns + 1.3 * rows) * (columns > 128)
    assert noise_map(weave + rng.normal(0, 15, weave.shape)).max() < 17
