from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import directional_derivative, psnr, smooth_images
from scipy import ndimage
from skimage import data
from sklearn.model_selection import GridSearchCV

from sklearn_csc import GradientFlowDenoiser, denoise, estimate_noise, load, psnr_scorer

FLOWS = ["skip", "autoencoder"]
PHOTO = data.camera()[60:316, 150:406]


def noisy_copy(clean, level=25, seed=1):
    return clean + np.random.default_rng(seed).normal(0, level, np.shape(clean))


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("activation", ["learned", "huber", "student"])
@pytest.mark.parametrize(("shape", "size"), [((13,), 4), ((6, 5), 3), ((3, 4, 3), (2, 3, 2))])
def test_a_step_is_a_gradient_step_with_a_symmetric_jacobian(flow, activation, shape, size, rng):
    X = rng.standard_normal((1, 2, *shape))
    model = GradientFlowDenoiser(
        5,
        size,
        n_steps=2,
        flow=flow,
        activation=activation,
        noise_std=0.7,
        channel_axis=0,
        random_state=0,
    ).fit(X)
    gradient, impulses = model.energy_gradient(X), np.eye(X.size).reshape(-1, *X.shape[1:])
    assert_allclose(
        gradient.ravel(), directional_derivative(model.energy, X, impulses, 1e-5), atol=1e-6
    )
    assert_allclose(model.trajectory(X)[1], X - gradient, atol=1e-12)
    jacobian = directional_derivative(lambda u: model.trajectory(u)[1], X, impulses).reshape(
        X.size, -1
    )
    assert_allclose(jacobian, jacobian.T, atol=1e-7)
    assert abs(jacobian - np.eye(X.size)).max() > 0.01


@pytest.mark.parametrize("shape", [(37,), (13, 10), (5, 6, 7)])
@pytest.mark.parametrize("uneven", [False, True])
def test_under_a_guide_each_step_is_a_gradient_step(shape, uneven, rng):
    noisy = rng.standard_normal((1, *shape))
    level = rng.uniform(0.4, 1, shape) if uneven else 0.7
    model = GradientFlowDenoiser(
        4, 3, n_steps=3, n_scales=3, guide_width=4, noise_std=level, beta=1.2, random_state=0
    ).fit(noisy)
    for weights in model.guide_:
        weights["head"] = 0.3 * rng.standard_normal(weights["head"].shape)
    states, impulses = model.trajectory(noisy), np.eye(noisy.size).reshape(-1, *shape)
    repeated = np.repeat(noisy, noisy.size, axis=0)
    for step, weight in enumerate(model.data_weights_):
        state, gradient = states[step], model.energy_gradient(states[step], step, noisy)
        energy = partial(model.energy, step=step, noisy=repeated)
        assert_allclose(
            gradient.ravel(), directional_derivative(energy, state, impulses, 1e-5), atol=1e-5
        )
        assert_allclose(states[step + 1], state - gradient - weight * (state - noisy), atol=1e-10)
    assert abs(gradient - model.energy_gradient(state, step, noisy[:, ::-1])).max() > 1e-3


def test_coarse_scales_equal_the_formula_written_with_ndimage(rng):
    X = rng.standard_normal((1, 30, 31))
    model = GradientFlowDenoiser(
        6, 3, n_scales=3, activation="student", noise_std=1, random_state=0
    ).fit(X)
    finest = {
        "filters": model.components_[:, :, None],
        "mixing": model.mixing_,
        "polynomials": model.polynomials_,
    }
    energy, image, binomial = 0, X[0], np.array([0, 1, 3, 3, 1])
    for scale in (finest, *model.coarse_scales_):
        weights = scale["filters"][0, :, 0], scale["mixing"][0].diagonal(), scale["polynomials"][0]
        for atom, width, polynomial in zip(*weights, strict=True):
            responses = ndimage.correlate(image, atom, mode="reflect")
            energy += polynomial.sum() / 2 * np.log1p(width * responses**2).sum()
        image = ndimage.correlate(image, np.outer(binomial, binomial) / 32, mode="reflect")[
            ::2, ::2
        ]
    assert model.energy(X)[0] == pytest.approx(energy)


def test_a_step_equals_the_formula_written_with_ndimage(rng):
    X = rng.standard_normal((1, 30, 31))
    model = GradientFlowDenoiser(6, 3, activation="student", noise_std=1, random_state=0).fit(X)
    energy = 0
    for atom, width, polynomial in zip(
        model.components_[0], model.mixing_[0].diagonal(), model.polynomials_[0], strict=True
    ):
        responses = ndimage.correlate(X[0], atom, mode="reflect")
        energy += polynomial.sum() / 2 * np.log1p(width * responses**2).sum()
    assert model.energy(X)[0] == pytest.approx(energy)


@pytest.mark.parametrize("flow", FLOWS)
@pytest.mark.parametrize("gain", [1, 30])
def test_a_tied_energy_never_rises(flow, gain, rng):
    X = noisy_copy(smooth_images(rng, 3, 40, 40))
    model = GradientFlowDenoiser(tied=True, flow=flow, n_steps=8, noise_std=25, random_state=0).fit(
        X
    )
    model.polynomials_ = gain * model.polynomials_  # a unit step would overshoot
    energies = np.array([model.energy(u) for u in model.trajectory(X)])
    assert (np.diff(energies, axis=0) <= 1e-12 * abs(energies).max()).all()
    assert (energies[-1] < energies[0]).all()


@pytest.mark.parametrize(
    "options", [{}, {"tied": True}, {"activation": "huber"}, {"flow": "autoencoder"}], ids=str
)
@pytest.mark.parametrize("shape", [(3000,), (64, 64), (16, 16, 16)])
def test_learns_from_noisy_data_alone(shape, options, rng):
    clean = smooth_images(rng, 4, *shape)
    noisy = noisy_copy(clean)
    model = GradientFlowDenoiser(max_iter=100, random_state=0, **options).fit(noisy)
    assert model.noise_std_ == pytest.approx(25, rel=0.1)
    assert psnr(clean, model.transform(noisy)) > psnr(clean, noisy) + 3
    assert_allclose(model.trajectory(noisy)[-1], model.transform(noisy))


@pytest.mark.parametrize("teacher", ["clean", "clean at a known level", "pairs", "stream"])
def test_other_teachers_prepare_for_new_noisy_data(teacher, rng):
    clean, unseen = np.split(smooth_images(rng, 8, 64, 64), [6])
    model = GradientFlowDenoiser(max_iter=1, random_state=0)
    untrained = psnr(unseen, model.fit(clean).transform(noisy_copy(unseen)))
    model.set_params(max_iter=150, noise_std=25 if "known" in teacher else "auto")
    if teacher == "stream":
        model.set_params(max_iter=1).fit(noisy_copy(clean[:1])).set_params(max_iter=50)
        for seed, batch in enumerate(np.split(clean, 3)):
            model.partial_fit(noisy_copy(batch, seed=seed))
    else:
        model.fit(noisy_copy(clean, seed=2), clean=clean) if teacher == "pairs" else model.fit(
            clean
        )
    assert psnr(unseen, model.transform(noisy_copy(unseen))) > max(untrained + 0.5, 30)


def test_a_checkpoint_resumes(rng, tmp_path):
    X, path = noisy_copy(smooth_images(rng, 2, 40, 40)), tmp_path / "model.npz"
    model = GradientFlowDenoiser(max_iter=200, checkpoint=path, random_state=0).fit(X)
    resumed = load(path).set_params(warm_start=True, max_iter=1, learning_rate=1e-6).fit(X)
    assert_allclose(resumed.transform(X), model.transform(X), atol=1e-2)


@pytest.mark.parametrize(
    "change",
    [
        {"n_components": 5},
        {"atom_size": (3, 5)},
        {"n_groups": 3},
        {"n_steps": 3},
        {"n_scales": 2},
        {"guide_width": 2},
        {"tied": True},
        {"flow": "autoencoder"},
        {"activation": "huber"},
    ],
    ids=str,
)
def test_training_does_not_go_on_from_weights_of_another_kind(change, rng):
    X = rng.standard_normal((2, 20, 20))
    model = (
        GradientFlowDenoiser(4, 3, max_iter=2, warm_start=True).fit(X).fit(X).set_params(**change)
    )
    for resume in (model.fit, model.partial_fit):
        with pytest.raises(ValueError, match=f"{next(iter(change))}=.*warm_start=False"):
            resume(X)
    model.set_params(warm_start=False).fit(X)


def test_training_goes_on_from_the_shipped_weights():
    noisy = noisy_copy(PHOTO[None])
    model = GradientFlowDenoiser(model="natural").fit(noisy)
    shipped = model.transform(noisy)
    model.set_params(model=None, warm_start=True, max_iter=4, learning_rate=1e-4).fit(noisy)
    assert 0 < abs(model.transform(noisy) - shipped).max() < 1


def test_a_guide_learns_and_threads_do_not_change_it(rng):
    clean = np.array([PHOTO[:128], PHOTO[128:]], float)
    model = GradientFlowDenoiser(
        8, 3, n_steps=2, n_scales=2, noise_std=25, max_iter=150, random_state=0
    )
    scores = [
        psnr(clean, model.set_params(guide_width=width).fit(clean).transform(noisy_copy(clean)))
        for width in (None, 8)
    ]
    assert scores[1] > scores[0] + 0.1
    model.set_params(max_iter=4, batch_size=8)
    results = [model.set_params(n_jobs=n).fit(clean).transform(clean) for n in (1, 2)]
    assert_array_equal(*results)


def test_tiles_and_threads_leave_no_seams(monkeypatch):
    noisy = noisy_copy(np.tile(PHOTO, (3, 1)))
    whole = denoise(noisy)
    assert_array_equal(denoise(noisy, n_jobs=2), whole)
    monkeypatch.setattr("sklearn_csc._models.flow.running._GUIDED_TILE", 1000)
    assert_allclose(denoise(noisy), whole, atol=25e-3)  # a thousandth of the noise


def test_score_estimates_the_error_and_finds_beta():
    clean = np.array([PHOTO, data.coins()[:256, :256]], float)
    noisy, grid = noisy_copy(clean), {"beta": [0.6, 1.0, 1.6]}
    model = GradientFlowDenoiser(model="natural", noise_std=25).fit(noisy)
    assert -model.score(noisy) == pytest.approx(
        np.mean((model.transform(noisy) - clean) ** 2), rel=0.12
    )
    for scoring in (None, psnr_scorer):
        assert GridSearchCV(model, grid, cv=2, scoring=scoring).fit(noisy, clean).best_params_ == {
            "beta": 1.0
        }
    expected = np.mean(
        [10 * np.log10(np.ptp(clean) ** 2 / np.mean(e**2)) for e in model.transform(noisy) - clean]
    )
    assert psnr_scorer(model, list(noisy), list(clean)) == pytest.approx(expected)


@pytest.mark.parametrize(("blur", "gain"), [(0, 7), (0.5, 4), (0.7, 3.5)])
def test_white_and_blurred_noise_is_measured_and_removed(blur, gain, rng):
    noise = ndimage.gaussian_filter(rng.standard_normal(PHOTO.shape), blur)
    noisy = PHOTO + 20 * noise / noise.std()
    assert estimate_noise(noisy) == pytest.approx(20, rel=0.1)
    assert psnr(PHOTO, denoise(noisy)) > 20 * np.log10(255 / 20) + gain


def test_clipped_and_masked_regions_do_not_hide_the_noise():
    noisy = noisy_copy(PHOTO, 15).clip(0, 255)
    noisy[:60], noisy[:, :50] = 255, 0
    assert estimate_noise(noisy) == pytest.approx(15, rel=0.1)


@pytest.mark.parametrize("photo", [PHOTO, data.astronaut()[:200, :300], data.checkerboard()])
def test_a_clean_photo_comes_back_nearly_unchanged(photo):
    result = denoise(photo, channel_axis=-1 if photo.ndim == 3 else None)
    assert result.dtype == np.uint8
    assert np.std(result - photo.astype(float)) < 2.5


def test_colour_keeps_its_dtype_layout_and_alpha():
    clean = data.astronaut()[:128, 150:300]
    noisy = noisy_copy(clean, 20).clip(0, 255).astype(np.uint8)
    result = denoise(noisy, channel_axis=-1)
    assert psnr(clean, result) > psnr(clean, noisy) + 7
    assert_array_equal(denoise(noisy.transpose(2, 0, 1), channel_axis=0), result.transpose(2, 0, 1))
    alpha = np.tile(np.linspace(0, 255, 150), (128, 1)).astype(np.uint8)
    with_alpha = np.dstack([noisy, alpha])
    assert_array_equal(denoise(with_alpha, channel_axis=2), np.dstack([result, alpha]))
    assert_array_equal(denoise(with_alpha, 20, channel_axis=2)[..., 3], alpha)
    wide = denoise(noisy.astype(np.uint16) * 257, channel_axis=-1)
    assert wide.dtype == np.float32
    assert_allclose((wide / 257).clip(0, 255), result, atol=0.6)


def test_edges_are_denoised_without_a_rim():
    ramp = np.add.outer(np.linspace(100, 250, 90), np.zeros(80))
    error = denoise(noisy_copy(ramp, 10)) - ramp
    assert max(abs(edge.mean()) for edge in (error[0], error[-1], error[:, 0], error[:, -1])) < 4


@pytest.mark.parametrize(
    ("image", "options", "cause"),
    [
        (np.ones((9, 9, 3)), {}, "channel_axis"),
        (np.ones(50), {}, "one photo"),
        (np.ones((5, 9, 9)), {}, "one photo"),
        (np.full((9, 9), np.inf), {}, "infinity"),
        (
            np.ones((9, 9)),
            {"noise_std": np.ones((3, 3))},
            r"shaped like a sample of shape \(9, 9\)",
        ),
        (np.ones((9, 9)), {"noise_std": -np.ones((9, 9))}, "at least 0"),
        (np.ones((9, 9)), {"noise_std": np.full((9, 9), np.nan)}, "noise_std contains NaN"),
        (np.ones((9, 9)), {"model": "other"}, "model"),
        (np.ones((9, 9)), {"noise_std": -1}, "noise_std"),
        (np.ones((9, 9)), {"beta": -1}, "beta"),
    ],
)
def test_denoise_names_the_cause(image, options, cause):
    with pytest.raises(ValueError, match=cause):
        denoise(image, **options)


@pytest.mark.parametrize(
    ("shape", "noise_std"), [((400,), "auto"), ((24, 24), 1.0), ((9, 9, 9), "auto")]
)
def test_many_channels_share_one_small_flow(shape, noise_std, rng):
    sources = smooth_images(rng, 9, *shape).reshape(3, 3, *shape) / 50
    clean = np.einsum("cs,ns...->nc...", rng.standard_normal((40, 3)), sources)
    X = clean + rng.standard_normal(clean.shape)
    model = GradientFlowDenoiser(noise_std=noise_std, max_iter=60, channel_axis=0, random_state=0)
    denoised = model.fit(X).partial_fit(X).transform(X)
    assert model.components_.shape[2] == 1
    # Knowing the three sources' subspace, and nothing else, would leave 0.27.
    assert np.std(denoised - clean) < 0.35
    assert_allclose(model.transform(X[1:2])[0], denoised[1], atol=1e-4)
    assert model.energy(X).shape == (3,)


@pytest.mark.parametrize("channel_axis", [None, -1])
def test_the_fast_weights_are_nearly_as_good_as_the_default_ones(channel_axis, rng):
    clean = data.astronaut()[60:188, 160:288] / 1.0
    clean = clean if channel_axis else clean.mean(axis=-1)
    white, blurred = rng.normal(0, 20, clean.shape), rng.normal(0, 30, clean.shape)
    blurred = ndimage.gaussian_filter(blurred, 0.7, axes=(0, 1))
    for noise, level in [(white, 20), (white, "auto"), (blurred, "auto")]:
        options = {"noise_std": level, "channel_axis": channel_axis}
        fast, usual = (
            denoise(clean + noise, model=name, **options) for name in ("fast", "natural")
        )
        assert np.std(fast - clean) < min(1.07 * np.std(usual - clean), 0.9 * np.std(noise))
        assert not np.allclose(fast, usual)
    [same] = GradientFlowDenoiser(model="fast", **options).fit_transform([clean + noise])
    assert_allclose(same, fast, atol=0.5)
