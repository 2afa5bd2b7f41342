"""`restore`, and the flow's own ``psf`` and gaps."""

import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from reference import psnr, smooth_images
from scipy import ndimage
from skimage import data, restoration, transform

from sklearn_csc import GradientFlowDenoiser, denoise, restore
from sklearn_csc._models.flow import running
from sklearn_csc._models.restoring import families

SCENE = data.astronaut()[250:410, 110:270] / 1.0
GREY = SCENE.mean(axis=-1)
FRAME = np.s_[16:-16, 16:-16]
RIM = np.pad(np.zeros((128, 128)), 16, constant_values=1)
SHAKE = np.zeros((8, 11))  # of even size, and off centre
SHAKE[[1, 2, 2, 3, 4, 4, 5, 6, 7], [2, 2, 3, 4, 5, 6, 7, 8, 10]] = (
    np.array([2, 1, 1, 3, 2, 1, 1, 1, 1]) / 13
)
SOFT = np.outer(*[[1, 6, 15, 20, 15, 6, 1]] * 2) / 64**2


def observe(scene, psf, sigma, rng):
    blurred = ndimage.convolve(scene, psf if scene.ndim == 2 else psf[..., None])[FRAME]
    return blurred + rng.normal(0, sigma, blurred.shape)


@pytest.mark.parametrize("sigma", [1, 8])
def test_a_cut_out_frame_is_deblurred_to_its_edges(sigma, rng):
    blurred, inside = observe(GREY, SHAKE, sigma, rng), np.s_[20:-20, 20:-20]
    sharp, truth = restore(blurred, SHAKE), GREY[FRAME]
    periodic = ndimage.convolve(truth, SHAKE, mode="wrap") + rng.normal(0, sigma, truth.shape)
    wieners = [restoration.wiener(periodic, SHAKE, b, clip=False) for b in np.logspace(-4, 0, 12)]
    assert (
        psnr(truth[inside], sharp[inside])
        > max(psnr(truth[inside], w[inside]) for w in wieners) + 2
    )
    larger = restore(
        np.pad(blurred, 16) + observe(np.pad(GREY, 16, "symmetric"), SHAKE, sigma, rng) * RIM, SHAKE
    )
    assert psnr(truth, sharp) > psnr(truth, larger[FRAME]) - 2


def test_the_result_follows_the_unit_the_offset_and_the_blurs_gain(rng):
    blurred = observe(GREY, SHAKE, 3, rng)
    expected = restore(blurred, SHAKE)
    assert_allclose(restore(1e-9 * blurred + 1, SHAKE), 1e-9 * expected + 1, rtol=0, atol=2e-10)
    assert_allclose(restore(blurred, -4 * np.pad(SHAKE, 9)), expected / -4, atol=0.05)


def test_bytes_stay_bytes_unless_the_blur_changes_the_unit(rng):
    blurred = observe(GREY, SOFT, 2, rng).clip(0, 255).astype(np.uint8)
    assert restore(blurred, SOFT).dtype == np.uint8
    assert restore(blurred, 4096 * SOFT).mean() == pytest.approx(blurred.mean() / 4096, rel=0.01)


def test_with_nothing_to_undo_it_is_denoise(rng):
    noisy = (SCENE + rng.normal(0, 10, SCENE.shape)).clip(0, 255).astype(np.uint8)
    expected = denoise(noisy, channel_axis=-1)
    assert_array_equal(restore(noisy, channel_axis=-1), expected)
    assert_array_equal(restore(noisy, np.pad([[1]], 1), channel_axis=-1), expected)


def test_colours_help_each_other_and_stains_do_not_mix(rng):
    blurred = observe(SCENE, SHAKE, 6, rng)
    alone = np.stack([restore(plane, SHAKE) for plane in np.moveaxis(blurred, -1, 0)], axis=-1)
    assert (
        psnr(SCENE[FRAME], restore(blurred, SHAKE, channel_axis=-1))
        > psnr(SCENE[FRAME], alone) + 0.5
    )
    stains = [blurred[..., 0], 1e4 * observe(data.coins()[:160, :160] / 1.0, SHAKE, 2, rng)]
    for found, stain in zip(restore(stains, SHAKE, channel_axis=0), stains, strict=True):
        assert_allclose(found, restore(stain, SHAKE), atol=1e-3 * stain.max())


@pytest.mark.parametrize("holes", ["scattered", "scratches"])
def test_gaps_are_filled_better_than_by_a_thin_plate(holes, rng):
    lost = (
        rng.random(GREY.shape) < 0.5
        if holes == "scattered"
        else np.indices(GREY.shape).sum(0) % 23 < 4
    )
    filled = restore(np.ma.array(GREY, mask=lost), noise_std=0)
    assert_array_equal(filled[~lost], GREY[~lost])
    assert psnr(GREY, filled) > psnr(GREY, restoration.inpaint_biharmonic(GREY, lost)) + 1


def test_a_mosaic_is_filled_from_the_other_colours():
    lost = np.ones(SCENE.shape, bool)
    lost[::2, ::2, 0] = lost[1::2, ::2, 1] = lost[::2, 1::2, 1] = lost[1::2, 1::2, 2] = False
    mosaic = np.where(lost, np.nan, SCENE)
    alone = np.stack([restore(mosaic[..., c], noise_std=0) for c in range(3)], axis=-1)
    assert psnr(SCENE, restore(mosaic, noise_std=0, channel_axis=-1)) > psnr(SCENE, alone) + 1


def test_a_few_gaps_cost_a_noisy_photo_nothing(rng):
    noisy = GREY + ndimage.gaussian_filter(rng.normal(0, 25, GREY.shape), 0.7)
    gappy = noisy.copy()
    gappy[50:53, 60:63] = gappy[0, 0] = np.nan
    assert psnr(GREY, restore(gappy)) > psnr(GREY, denoise(noisy)) - 0.1


@pytest.mark.parametrize("factor", [2, 3])
def test_enlarging_beats_bicubic_and_keeps_the_block_means(factor):
    truth = GREY[:156, :156]
    small = transform.downscale_local_mean(truth, factor)
    large = restore(small, upsample=factor, noise_std=0)
    bicubic = transform.resize(small, truth.shape, order=3, mode="edge")
    assert_allclose(transform.downscale_local_mean(large, factor), small, atol=0.01)
    assert psnr(truth, large) > psnr(truth, bicubic) + 0.4
    assert psnr(truth, restore(small, upsample=factor)) > psnr(truth, bicubic) + 0.2


def test_blur_blocks_noise_and_gaps_are_undone_together(rng):
    small = transform.downscale_local_mean(observe(GREY, SHAKE, 0, rng), 2) + rng.normal(
        0, 2, (64, 64)
    )
    plain = transform.resize(small, (128, 128), order=3)
    small[rng.random(small.shape) < 0.2] = np.nan
    assert psnr(GREY[FRAME], restore(small, SHAKE, 2)) > psnr(GREY[FRAME], plain) + 3


def test_photon_noise_on_bright_objects_is_not_amplified(rng):
    scene = 2 + 8 * GREY * (np.hypot(*(np.indices(GREY.shape) - 80)) < 40)
    counts = rng.poisson(observe(scene, SOFT, 0, rng))
    assert np.std(restore(counts, SOFT) - scene[FRAME]) < 0.7 * np.std(counts - scene[FRAME])


def test_compression_is_taken_for_noise(rng):
    file = io.BytesIO()
    Image.fromarray(observe(GREY, SHAKE, 2, rng).clip(0, 255).astype(np.uint8)).save(
        file, "JPEG", quality=85
    )
    blurred = np.asarray(Image.open(file))
    assert psnr(GREY[FRAME], restore(blurred, SHAKE)) > psnr(GREY[FRAME], blurred) + 6


def test_saturated_lights_ring_far_less_than_if_they_were_believed(rng, monkeypatch):
    scene = GREY / 2
    scene[60:63, 60:63] = scene[100:103, 90:93] = 3000
    blurred, truth = observe(scene, SHAKE, 2, rng).clip(None, 255), scene[FRAME].clip(0, 255)
    doubted = psnr(truth, restore(blurred, SHAKE))
    monkeypatch.setattr(families, "_MIN_SATURATED", np.inf)
    assert doubted > psnr(truth, restore(blurred, SHAKE)) + 3


def test_blurred_noise_is_not_turned_into_structure(rng):
    noise = ndimage.gaussian_filter(rng.standard_normal((160, 160)), 0.9)
    assert np.std(restore(noise, SOFT)) < 0.15 * np.std(noise)


def test_a_crowd_of_faint_stars_is_not_taken_for_noise(rng):
    stars = (rng.random((192, 192)) < 0.06) * (20 + 20 * rng.pareto(1.5, (192, 192)))
    sky = ndimage.gaussian_filter(stars, 0.7)
    frame = observe(sky, SOFT, 0.2, rng)
    errors = [
        np.std(np.arcsinh(x / 3) - np.arcsinh(sky[FRAME] / 3))
        for x in (restore(frame, SOFT), frame)
    ]
    assert errors[0] < errors[1]


@pytest.mark.parametrize("options", [{"psf": SHAKE}, {"upsample": 2}, {}])
def test_tiles_leave_no_seams_and_threads_no_trace(options, rng, monkeypatch):
    blurred = ndimage.convolve(data.camera()[:180, 150:350] / 1.0, SHAKE) + rng.normal(
        0, 3, (180, 200)
    )
    blurred[::9, ::7] = np.nan
    whole = restore(blurred, **options)
    monkeypatch.setattr(running, "_GUIDED_TILE", 30_000)
    tiled = restore(blurred, **options)
    assert 0 < np.std(tiled - whole) < 0.7
    assert_array_equal(restore(blurred, n_jobs=2, **options), tiled)


def test_a_bar_counts_the_tiles(capsys):
    restore(GREY[:32, :32], SOFT, verbose=1)
    assert "1/1" in capsys.readouterr().err


@pytest.mark.parametrize("image", [np.full((9, 9), 7.0), np.zeros((40, 40)), np.ones((1, 1))])
def test_a_constant_stays(image):
    psf = SOFT if len(image) > 1 else None
    assert_allclose(restore(image, psf, 2), np.kron(image, np.ones((2, 2))))


def test_a_marker_stays_and_does_not_spread(rng):
    blurred = observe(GREY, SOFT, 2, rng).astype(np.float32)
    blurred[:30, :30] = -3.4e38
    sharp = restore(blurred, SOFT)
    assert_array_equal(sharp[:30, :30], blurred[:30, :30])
    assert psnr(GREY[FRAME][30:], sharp[30:]) > psnr(GREY[FRAME][30:], blurred[30:]) + 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"psf": [[1, np.nan]]}, "psf contains NaN"),
        ({"psf": [[1, -1]]}, "sums to zero"),
        ({"psf": [1, 2, 1]}, "needs 2 axes"),
        ({"psf": np.ones((3, 161))}, "larger than the image"),
        ({"upsample": 1.5}, "upsample must"),
        ({"upsample": 10**5}, "more memory"),
        ({"image": np.full((9, 9), np.nan)}, "Nothing is observed"),
        ({"image": [GREY, GREY * np.nan], "channel_axis": 0}, "channel 1 of sample 0"),
        ({"image": np.ones((9, 9, 9))}, "GradientFlowDenoiser"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        restore(**{"image": GREY, **options})


def test_the_natural_estimator_is_restore_and_scores_its_beta(rng):
    X = [observe(GREY, SHAKE, 5, rng)]
    model = GradientFlowDenoiser(model="natural", psf=SHAKE).fit(X)
    assert_allclose(model.transform(X)[0], restore(X[0], SHAKE))
    assert_allclose(model.trajectory(X)[-1], model.transform(X))
    assert np.argmax([model.set_params(beta=beta).score(X) for beta in (0.3, 1, 3)]) == 1


@pytest.mark.parametrize("shape", [(6000,), (128, 128), (24, 40, 40)])
@pytest.mark.parametrize("source", ["blurred", "clean"])
def test_an_own_flow_deblurs_photon_counts(shape, source, rng):
    scene = np.where(smooth_images(rng, 1, *shape) > 128, 300.0, 30.0)
    psf = np.prod(np.exp(-((np.indices((7,) * len(shape)) - 3) ** 2) / 4), axis=0)
    psf /= psf.sum()
    X = rng.poisson(ndimage.convolve(scene, psf[None]))
    model = GradientFlowDenoiser(psf=psf, max_iter=120, random_state=0)
    sharp = model.fit(X, clean=scene if source == "clean" else None).transform(X)
    runs = [
        restoration.richardson_lucy(np.pad(X[0], 8, "symmetric") / 1.0, psf, n, clip=False)
        for n in (3, 8, 20)
    ]
    best = min(np.std(run[(slice(8, -8),) * len(shape)] - scene) for run in runs)
    assert np.std(sharp - scene) < 0.95 * best


def test_an_own_flow_fills_a_recordings_gaps(rng):
    t = np.arange(8000)
    clean = np.sin(t / 3 + np.sin(t / 200)) * (1 + np.sin(t / 90) / 2)
    lost = np.convolve(rng.random(8000) < 0.01, np.ones(8), "same") > 0
    X = np.where(lost, np.nan, clean + rng.normal(0, 0.05, 8000))[None]
    filled = GradientFlowDenoiser(nan_policy="omit", random_state=0).fit_transform(X)[0]
    linear = np.interp(t, t[~lost], X[0, ~lost])
    assert np.std((filled - clean)[lost]) < 0.5 * np.std((linear - clean)[lost])
