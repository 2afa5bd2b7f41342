"""The denoisers on the noise and the images that people have, with default settings."""

import io
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageDraw
from reference import psnr
from scipy import ndimage
from skimage import data
from sklearn.decomposition import PCA

from sklearn_csc import GradientFlowDenoiser, PatchDenoiser, denoise, estimate_noise, load, save

PHOTO = data.camera()[60:316, 150:406].astype(float)
COLOUR = data.astronaut()[:256, 100:356].astype(float)
ROWS, COLUMNS = np.indices(PHOTO.shape) / 256
DISC = np.hypot(ROWS - 0.5, COLUMNS - 0.5) ** 2 < 0.14 / np.pi
LEARNERS = {
    "flow": lambda **options: GradientFlowDenoiser(max_iter=120, random_state=0, **options),
    "patches": lambda **options: PatchDenoiser(
        None, "auto", max_iter=20, random_state=0, **options
    ),
}


def jpeg(image, quality=75):
    file = io.BytesIO()
    Image.fromarray(image.clip(0, 255).round().astype(np.uint8)).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def spoil(kind, rng, x=PHOTO):
    """The clean image and the noisy one."""
    white, chance = rng.standard_normal(x.shape), rng.random(x.shape)
    bright = x + 255 - np.quantile(x, 0.22)
    return {
        "photons": lambda: (x, 8.0 * rng.poisson(x / 8)),
        "ramp": lambda: (x, x + (5 + 35 * COLUMNS) * white),
        "jpeg": lambda: (x, jpeg(x + 15 * white).astype(float)),
        "enlarged": lambda: [ndimage.zoom(u[:128, :128], 3) for u in (x, x + 15 * white)],
        "hot": lambda: (x, np.where(chance < 0.005, 255, x + 10 * white)),
        "salt and pepper": lambda: (
            x,
            np.where(chance < 0.05, 255 * (chance < 0.025), x + 10 * white),
        ),
        "stripes": lambda: (x, x + 10 * white + rng.normal(0, 8, (256, 1))),
        "quiet rows": lambda: (x, x + np.where(ROWS < 0.05, 2, 25) * white),
        "quiet border": lambda: (x, x + np.where(abs(COLUMNS - 0.5) < 0.35, 25, 2) * white),
        "disc": lambda: (x * DISC, (x + 25 * white) * DISC),
        "saturated": lambda: (bright.clip(0, 255), (bright + 15 * white).clip(0, 255)),
    }[kind]()


@pytest.mark.parametrize(
    ("kind", "gain"),
    [
        ("photons", 8),
        ("ramp", 8),
        ("jpeg", 5),
        ("enlarged", 4),
        ("hot", 7),
        ("salt and pepper", 12),
        ("stripes", 5),
        ("quiet rows", 8),
        ("quiet border", 8),
        ("disc", 5),
        ("saturated", 3),
    ],
)
def test_every_kind_of_noise_is_removed(kind, gain, rng):
    clean, noisy = spoil(kind, rng)
    assert psnr(clean, denoise(noisy)) > psnr(clean, noisy) + gain


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("kind", ["photons", "ramp", "salt and pepper", "disc"])
def test_the_learners_use_the_same_noise_model(learner, kind, rng):
    clean, noisy = spoil(kind, rng)
    result = LEARNERS[learner]().fit_transform([noisy])[0]
    assert psnr(clean, result) > psnr(clean, noisy) + 4
    assert kind != "disc" or not result[~ndimage.binary_dilation(DISC, iterations=3)].any()


@pytest.mark.parametrize("kind", ["photons", "ramp"])
def test_score_estimates_the_error_under_uneven_noise(kind, rng):
    clean, noisy = spoil(kind, rng)
    model = GradientFlowDenoiser(model="natural").fit([noisy])
    error = np.mean((model.transform([noisy])[0] - clean) ** 2)
    assert abs(-model.score([noisy]) - error) < 0.08 * np.var(noisy - clean)


def test_a_camera_jpeg_comes_out_cleaner(rng):
    clean = ndimage.zoom(COLOUR[:128, 50:178], (3, 3, 1))
    grain = ndimage.gaussian_filter(rng.standard_normal(clean.shape[:2]), 0.7)[..., None]
    blotches = ndimage.gaussian_filter(rng.standard_normal(clean.shape), 2, axes=(0, 1))
    noisy = jpeg(clean + 4 * grain / grain.std() + 4 * blotches / blotches.std(), 90)
    assert psnr(clean, denoise(noisy, channel_axis=-1)) > psnr(clean, noisy) + 2.5


def test_print_is_left_alone_and_noisy_print_is_cleaned(rng):
    page = Image.new("L", (256, 256), 255)
    for top in range(0, 256, 16):
        line = "".join(rng.choice(list("abcdefghijklmnopqrstuvw "), 50))
        ImageDraw.Draw(page).text((0, top), line, fill=0, font_size=16)
    clean = np.asarray(page)
    assert_array_equal(denoise(clean), clean)
    noisy = (clean + rng.normal(0, 15, clean.shape)).clip(0, 255)
    assert psnr(clean, denoise(noisy)) > psnr(clean, denoise(noisy, 15)) - 0.3 > psnr(clean, noisy)


def test_faint_noise_is_not_made_worse(rng):
    assert np.std(denoise(PHOTO + rng.normal(0, 0.1, PHOTO.shape), 0.1) - PHOTO) < 0.102


def test_a_jpeg_whose_flattest_blocks_have_lost_all_fine_detail_still_has_noise(rng):
    scene = np.full((256, 256), 200.0)
    noisy = scene + ndimage.gaussian_filter(rng.normal(0, 8, scene.shape), 1)
    noisy[:96] = 200 + np.cos(np.pi * (np.arange(256) % 8 + 0.5) / 8)  # one cosine to a block
    assert estimate_noise(np.rint(noisy)) > 0.1


def test_no_structure_is_drawn_in_noise(rng):
    assert denoise(rng.standard_normal((200, 200)), 0.8).std() < 0.1


@pytest.mark.parametrize(("peak", "share"), [(3, 0.62), (5, 0.78)])
def test_faint_stars_keep_their_flux(peak, share, rng):
    points = np.zeros((256, 256))
    points[16::32, 16::32] = 1
    stars = ndimage.gaussian_filter(points, 1.5)
    stars *= peak / stars.max()
    result, aperture = denoise(stars + rng.standard_normal(stars.shape)), stars > 0.02 * peak
    assert share < (result[aperture] - np.median(result)).sum() / stars[aperture].sum() < 1.1


@pytest.mark.parametrize("n_channels", [2, 3, 4, 5])
def test_unrelated_channels_come_out_as_they_do_alone(n_channels, rng):
    stains = [PHOTO, data.coins(), data.cell(), data.moon(), data.brick()][:n_channels]
    noisy = np.array([rng.poisson(stain[:200, :200] / 4) for stain in stains], float)
    assert_array_equal(denoise(noisy, channel_axis=0), [denoise(plane) for plane in noisy])


@pytest.mark.parametrize("noise_std", ["auto", 20])
@pytest.mark.parametrize("tint", [(1, 1, 1), (0, 1, 1), (0, 1, 0)])
def test_grey_that_was_saved_as_colour_comes_out_as_grey_does(noise_std, tint, rng):
    noisy = PHOTO + rng.normal(0, 20, PHOTO.shape)
    result = denoise(noisy[..., None] * tint, noise_std, -1)
    assert_allclose(result, denoise(noisy, noise_std)[..., None] * tint, atol=0.05)


@pytest.mark.parametrize("learner", ["natural", *LEARNERS])
@pytest.mark.parametrize("marker", [-9999, -3.4e38, 9.97e36])
def test_a_marker_for_no_data_stays_and_hides_no_noise(learner, marker, rng):
    make = LEARNERS.get(learner, lambda: GradientFlowDenoiser(model="natural"))
    outside = COLUMNS < 0.25
    noisy = np.where(outside, marker, PHOTO + rng.normal(0, 20, PHOTO.shape)).astype(np.float32)
    result = make().fit_transform([noisy])[0]
    assert_array_equal(result[outside], noisy[outside])
    assert np.std((result - PHOTO)[~outside]) < 11


def test_a_step_far_above_the_noise_does_not_ring(rng):
    clean = PHOTO + 1e6 * (COLUMNS < 0.25)
    assert (denoise(clean + rng.normal(0, 15, PHOTO.shape)) - clean).std(axis=0).max() < 18


@pytest.mark.parametrize("noise_std", ["auto", 10])
def test_many_bands_do_as_well_as_their_principal_components(noise_std, rng):
    clean = COLOUR[:96, 80:176] @ abs(np.sin(np.outer([1, 2, 3], np.linspace(0.2, 2, 20)))) / 2
    noisy = clean + rng.normal(0, 10, clean.shape)
    pca = PCA().fit(noisy.reshape(-1, 20))
    planes = [
        denoise(plane.reshape(96, 96), noise_std)
        for plane in pca.transform(noisy.reshape(-1, 20)).T
    ]
    by_hand = pca.inverse_transform(np.reshape(planes, (20, -1)).T).reshape(clean.shape)
    assert psnr(clean, denoise(noisy, noise_std, -1)) > psnr(clean, by_hand) - 0.15


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i4", "u8", "f2", "f4"])
def test_the_mean_of_sparse_counts_is_kept(dtype, rng):
    counts = rng.poisson(0.3, (200, 200)).astype(dtype)
    result = denoise(counts)
    assert result.dtype == {"u2": "f4", "i4": "f8", "u8": "f8"}.get(dtype, dtype)
    assert result.mean(dtype=float) == pytest.approx(counts.mean(dtype=float), rel=0.01)
    assert ndimage.uniform_filter(result.astype(float), 3).std() < 0.1


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_values_near_the_largest_stay_finite(dtype, rng):
    image = (PHOTO / 100 - 1.3 + rng.normal(0, 0.1, PHOTO.shape)).clip(-1, 1)
    largest = np.finfo(dtype).max
    result = denoise((image * float(largest)).astype(dtype))
    assert abs(result / largest - denoise(image).clip(-1, 1)).mean() < 0.02


def test_nan_stays_and_does_not_spread(rng):
    noisy = PHOTO + rng.normal(0, 20, PHOTO.shape)
    missing = (rng.random(PHOTO.shape) < 0.01) | (np.hypot(ROWS - 0.3, COLUMNS - 0.6) < 0.1)
    result = denoise(np.where(missing, np.nan, noisy))
    assert_array_equal(np.isnan(result), missing)
    assert_array_equal(denoise(np.ma.masked_array(noisy, missing)), result)
    assert (
        psnr(PHOTO[~missing], result[~missing])
        > psnr(PHOTO[~missing], denoise(noisy)[~missing]) - 0.3
    )
    assert np.isnan(denoise(np.full((60, 60), np.nan))).all()


@pytest.mark.parametrize("learner", LEARNERS)
@pytest.mark.parametrize("shape", [(6000,), (80, 80), (20, 20, 20)])
def test_omitted_values_are_filled(learner, shape, rng):
    clean = 100 * np.sin(np.indices(shape).sum(axis=0) / 12)
    missing = rng.random(shape) < 0.1
    noisy = np.where(missing, np.nan, clean + rng.normal(0, 10, shape))
    with pytest.raises(ValueError, match='nan_policy="omit"'):
        LEARNERS[learner]().fit([noisy])
    model = LEARNERS[learner](nan_policy="omit").fit([noisy])
    error = model.transform([noisy])[0] - clean
    assert model.noise_std_ == pytest.approx(10, rel=0.15)
    assert max(error[missing].std(), error[~missing].std()) < 6


@pytest.mark.parametrize("learner", ["natural", *LEARNERS])
def test_a_level_may_be_given_for_each_channel_or_position(learner, rng):
    make = LEARNERS.get(learner, lambda **options: GradientFlowDenoiser(model="natural", **options))
    if learner == "flow":  # the default one for colour is slow to train
        make = partial(make, n_components=16, atom_size=3, n_steps=3)
    clean = COLOUR[:128, 50:178]
    for level in (
        np.array([5, 15, 40]),
        np.linspace(2, 40, 128)[:, None, None] * np.ones(clean.shape),
    ):
        noisy = clean + rng.normal(0, level, clean.shape)
        right, flat = (
            psnr(clean, make(noise_std=std, channel_axis=-1).fit_transform([noisy])[0])
            for std in (level, float(np.mean(level)))
        )
        assert right > flat + 0.3


def test_a_constant_map_is_a_number_and_zero_leaves_a_place_alone(rng):
    noisy = PHOTO + rng.normal(0, 20, PHOTO.shape)
    assert_allclose(denoise(noisy, np.full(PHOTO.shape, 20)), denoise(noisy, 20), atol=0.01)
    assert_array_equal(denoise(noisy, 20 * (ROWS >= 0.5))[:128], noisy[:128])
    hot = spoil("hot", rng)[1]
    assert_array_equal(denoise(hot, beta=0), hot)


def test_the_estimator_equals_the_function_and_keeps_its_weights_in_a_file(rng, tmp_path):
    images = [
        rng.poisson(COLOUR[:90, :90]).astype(float),
        COLOUR[90:200, :70] + rng.normal(0, 40, (110, 70, 3)),
    ]
    for image in images:
        save(
            GradientFlowDenoiser(model="natural", channel_axis=-1).fit([image]), tmp_path / "model"
        )
        assert_allclose(
            load(tmp_path / "model").transform([image])[0],
            denoise(image, channel_axis=-1),
            atol=1e-3,
        )


def pinned_results():
    rng, results = np.random.default_rng(0), {}
    for name, clean, axis in (
        ("grey", PHOTO[:64, 64:128], None),
        ("colour", COLOUR[64:128, 64:128], -1),
    ):
        results[name] = denoise(clean + rng.normal(0, 20, clean.shape), 20, axis)
        grain = ndimage.gaussian_filter(rng.normal(0, 30, clean.shape), 0.7, axes=(0, 1))
        results[f"{name}_blind"] = denoise(clean + grain, channel_axis=axis)
    return {name: result[::4, ::4].astype(np.float32) for name, result in results.items()}


def test_the_shipped_weights_give_their_pinned_output():
    expected = np.load(Path(__file__).parents[1] / "stored" / "shipped_output.npz")
    for name, result in pinned_results().items():
        assert_allclose(result, expected[name], atol=0.05, err_msg=name)


@st.composite
def odd_images(draw):
    """Sums of a few patterns, at wildly different sizes."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = (
        *(draw(st.sampled_from([1, 2, 7, 33, 64, 90])) for _ in range(2)),
        draw(st.integers(1, 4)),
    )
    patterns = [
        lambda: rng.standard_normal(shape),
        lambda: rng.standard_cauchy(shape),
        lambda: rng.random(shape) < 0.01,
        lambda: np.indices(shape).sum(axis=0) % 2,
        lambda: np.indices(shape)[1] // 9,
        lambda: rng.standard_normal((shape[0], 1, 1)) * np.ones(shape),
        lambda: ndimage.gaussian_filter(rng.standard_normal(shape), 2),
        lambda: COLOUR[: shape[0], : shape[1], :1] // 16 * np.ones(shape),
        lambda: rng.standard_normal(shape) * (np.indices(shape).sum(axis=0) < 20),
    ]
    parts = draw(
        st.lists(st.tuples(st.sampled_from(patterns), st.integers(-9, 9)), min_size=1, max_size=3)
    )
    image = sum(pattern() * 10.0**power for pattern, power in parts)
    image = image * 10.0 ** rng.choice([0, 0, -8, 3], shape[2])
    return image.astype(draw(st.sampled_from(["f4", "f8"])))


@settings(max_examples=200)
@given(odd_images(), st.none() | st.floats(-12, 1))
def test_no_input_leaves_its_range_by_more_than_a_few_noise_levels(image, log_level):
    noise_std = "auto" if log_level is None else float(np.ptp(image)) * 10**log_level
    result = denoise(image, noise_std, -1)
    level = estimate_noise(image, -1) if log_level is None else noise_std
    margin = 5 * level + 1e-6 * abs(image).max()
    assert image.min() - margin <= result.min() <= result.max() <= image.max() + margin
