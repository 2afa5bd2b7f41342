import itertools
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import fft, ndimage
from skimage import data, restoration
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.decomposition import PCA, DictionaryLearning, MiniBatchDictionaryLearning, SparseCoder
from sklearn.linear_model import orthogonal_mp
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures
from sklearn.utils import estimator_checks as checks
from threadpoolctl import threadpool_info

from sklearn_csc import ConvSparseCoder, GradientFlowDenoiser, PatchDenoiser, load, save
from sklearn_csc._models.patches import denoising

CLEAN = data.camera()[80:208, 180:308].astype(float)
NOISY = CLEAN + 20 * np.random.default_rng(0).standard_normal(CLEAN.shape)
SMALL = NOISY[30:78, 30:83]
COSINES = np.kron(*[fft.dct(np.eye(8), norm="ortho", axis=0)] * 2)


def gain(result, noisy=NOISY, clean=CLEAN):
    return 10 * np.log10(np.mean((noisy - clean) ** 2) / np.mean((result - clean) ** 2))


def quick(**parameters):
    return PatchDenoiser(**{"n_components": 80, "max_iter": 5, "random_state": 0, **parameters})


def by_loops(sample, shape, stride, approximate):
    """Average ``approximate`` over the centred patches of a ``(C, *spatial)`` sample."""
    starts = [
        sorted({*range(0, n - size + 1, min(step, size)), n - size})
        for n, size, step in zip(sample.shape[1:], shape, stride, strict=True)
    ]
    total, count = np.zeros(sample.shape), np.zeros(sample.shape)
    for corner in itertools.product(*starts):
        box = (slice(None), *(slice(a, a + size) for a, size in zip(corner, shape, strict=True)))
        mean = sample[box].mean(tuple(range(1, sample.ndim)), keepdims=True)
        total[box] += mean + approximate(sample[box] - mean)
        count[box] += 1
    return total / count


class Squash(BaseEstimator):
    """Treats each value by its place in the patch, so a misplaced one shows."""

    def fit(self, X):
        return self

    def transform(self, X):
        return np.tanh(X) * np.linspace(0, 1, X.shape[1])


@pytest.fixture(scope="module")
def fitted():
    return quick().fit([NOISY])


@checks.parametrize_with_checks([PatchDenoiser(), PatchDenoiser(PCA(1))])
@pytest.mark.filterwarnings("ignore::RuntimeWarning:sklearn.decomposition")
def test_common_checks(estimator, check):
    check(estimator)


@given(st.data())
def test_patches_are_averaged_as_plain_loops_do(data):
    sizes = data.draw(st.lists(st.integers(1, 11), min_size=1, max_size=3))
    shape = tuple(data.draw(st.integers(1, n)) for n in sizes)
    stride = tuple(data.draw(st.integers(1, n + 1)) for n in shape)
    X = np.random.default_rng(0).normal(5, 3, (3, data.draw(st.integers(1, 2)), *sizes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(denoising, "_TILE_VALUES", data.draw(st.sampled_from([60, 500, 10**6])))
        result = PatchDenoiser(Squash(), shape, stride, 2.0, channel_axis=0).fit_transform(X)

    def squash(patch):
        return 2 * Squash().transform(patch.reshape(1, -1) / 2).reshape(patch.shape)

    np.testing.assert_allclose(result, [by_loops(x, shape, stride, squash) for x in X])


def test_default_agrees_with_scikit_learns_omp():
    model = quick(noise_std=20, stride=5).fit([NOISY])
    atoms, error = model.components_.reshape(80, -1).T, 20**2 * (63 + 1.3 * np.sqrt(126))
    np.testing.assert_allclose(np.linalg.norm(atoms, axis=0), 1, rtol=1e-5)

    def pursue(patch):
        if np.sum(patch**2) <= error:
            return 0
        return (atoms @ orthogonal_mp(atoms, patch.ravel(), tol=error)).reshape(patch.shape)

    # SPAMS ranks atoms by the error that they leave, so a few supports differ.
    expected = by_loops(SMALL[None], (8, 8), (5, 5), pursue)[0]
    assert np.median(np.abs(model.transform([SMALL])[0] - expected)) < 0.1


def test_default_beats_total_variation_and_its_own_start():
    result = PatchDenoiser(random_state=0).fit_transform([NOISY])[0]
    unlearned = PatchDenoiser(max_patches=1, random_state=0).fit_transform([NOISY])[0]
    peer = max(gain(restoration.denoise_tv_chambolle(NOISY, weight=w)) for w in (10, 15, 20, 30))
    assert gain(result) > max(peer, gain(unlearned)) + 0.1


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore:Orthogonal matching pursuit ended prematurely")
@pytest.mark.parametrize(
    "estimator",
    [
        SparseCoder(COSINES, transform_algorithm="threshold", transform_alpha=1.5, split_sign=True),
        MiniBatchDictionaryLearning(32, alpha=3, max_iter=2, transform_n_nonzero_coefs=3),
        DictionaryLearning(32, alpha=3, max_iter=2, transform_n_nonzero_coefs=3),
        ConvSparseCoder(8, 4, beta=1.5, beta_scale="absolute", baseline=None, max_iter=5),
        GradientFlowDenoiser(atom_size=3, n_steps=2, max_iter=20, noise_std=20),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_other_estimators_denoise_are_left_alone_and_can_be_stored(estimator, tmp_path):
    before = pickle.dumps(estimator)
    model = PatchDenoiser(estimator, stride=3, max_patches=300, random_state=0)
    with config_context(transform_output="pandas"):
        result = model.set_output(transform="default").fit_transform([NOISY])[0]
    assert gain(result) > 2
    assert pickle.dumps(estimator) == before
    save(model, tmp_path / "model.npz")
    np.testing.assert_array_equal(load(tmp_path / "model.npz").transform([NOISY])[0], result)


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.parametrize("atom_size", [2, "auto"])
def test_patches_of_a_volume_are_not_taken_for_colour_photos(size, atom_size, rng):
    X = rng.standard_normal((1, 7, 8, 9))
    results = [
        PatchDenoiser(ConvSparseCoder(2, own, max_iter=2), size, random_state=0).fit_transform(X)
        for own in (atom_size, (2, 2, 2))
    ]
    np.testing.assert_array_equal(*results)
    with pytest.raises(ValueError, match="look like colour images"):
        PatchDenoiser(ConvSparseCoder(2, atom_size), size).fit(X[..., :size])


def test_n_components_reaches_the_estimator():
    model = PatchDenoiser(PCA(9), n_components=3).fit([SMALL])
    assert (model.estimator_.components_.shape, model.estimator.n_components) == ((3, 64), 9)


@pytest.mark.parametrize("shape", [(4000,), (20, 21, 22)])
def test_recordings_and_volumes(shape, rng):
    clean = ndimage.gaussian_filter(rng.standard_normal(shape), 3)
    noisy = clean + 0.5 * clean.std() * rng.standard_normal(shape)
    assert gain(quick(patch_size="auto").fit_transform(noisy[None])[0], noisy, clean) > 5


def test_channel_layouts_agree_and_a_constant_channel_is_kept(rng):
    clean = data.astronaut()[100:148, 200:248].astype(float)
    noisy = clean + 20 * rng.standard_normal(clean.shape)
    noisy[..., 2] = clean[..., 2] = 7.3
    last = quick(channel_axis=-1, patch_size=5).fit([noisy])
    result = last.transform([noisy])[0]
    first = quick(channel_axis=0, patch_size=5).fit_transform([np.moveaxis(noisy, -1, 0)])[0]
    assert last.components_.shape == (80, 5, 5, 3)
    assert gain(result, noisy, clean) > 4
    np.testing.assert_array_equal(result[..., 2], 7.3)
    np.testing.assert_allclose(np.moveaxis(first, 0, -1), result, atol=1e-3)


def test_flat_rows_equal_their_images():
    X = NOISY.reshape(4, 32, 128)
    flat = quick(signal_shape=(32, 128)).fit_transform(X.reshape(4, -1))
    np.testing.assert_array_equal(flat, quick().fit_transform(X).reshape(4, -1))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int64", "bool", "float16", ">f4"])
def test_any_dtype_is_its_float_cast(fitted, dtype):
    X = (SMALL > 100 if dtype == "bool" else SMALL.clip(0, 255))[None].astype(dtype)
    result = fitted.transform(X)
    assert result.dtype == (np.float64 if dtype == "int64" else np.float32)
    np.testing.assert_allclose(result, fitted.transform(X.astype(result.dtype)), atol=1e-3)


def test_memory_maps_and_fortran_order(fitted, tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(SMALL[None]))
    result = fitted.transform(np.load(tmp_path / "x.npy", mmap_mode="r"))
    np.testing.assert_allclose(result, fitted.transform(SMALL[None]), atol=1e-3)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("scale", "offset"), [(1e-13, 0), (1e6, 0), (1, 1000)])
def test_any_unit_and_offset(fitted, dtype, scale, offset):
    model = quick()
    result = model.fit_transform([(NOISY * scale + offset).astype(dtype)])[0]
    np.testing.assert_allclose(model.components_, fitted.components_, atol=0.01)
    assert np.abs((result - offset) / scale - fitted.transform([NOISY])[0]).mean() < 0.02


def test_each_sample_of_a_list_is_denoised_as_if_alone(fitted):
    samples = [SMALL, SMALL * 3, NOISY[:5, :30], NOISY[:1, :1], np.full((9, 9), 0.1), NOISY[:8, :8]]
    results = fitted.transform(samples)
    for sample, result in zip(samples, results, strict=True):
        assert result.shape == sample.shape
        np.testing.assert_allclose(result, fitted.transform([sample])[0], atol=1e-3)
    assert gain(results[1] / 3, SMALL, CLEAN[30:78, 30:83]) > 4  # it has a level of its own
    assert gain(results[2], NOISY[:5, :30], CLEAN[:5, :30]) > 1


@pytest.mark.parametrize("noise_std", ["auto", 3])
def test_constant_samples_are_unchanged(noise_std):
    X = np.multiply.outer([0, 0.1, 1e9], np.ones((12, 12)))
    model = PatchDenoiser(noise_std=noise_std)
    np.testing.assert_array_equal(model.fit_transform(X), X)
    np.testing.assert_allclose(np.linalg.norm(model.components_, axis=(1, 2)), 1, rtol=1e-5)


def test_clean_data_is_nearly_unchanged():
    ramp = np.add.outer(np.arange(40.0), np.arange(50) / 3)
    pulse = np.exp(-((np.arange(200.0) - 100) ** 2) / 40)
    np.testing.assert_allclose(quick().fit_transform([ramp])[0], ramp, atol=1e-3)
    np.testing.assert_allclose(quick().fit_transform([pulse])[0], pulse, atol=1e-3)
    assert np.std(quick().fit_transform([CLEAN])[0] - CLEAN) < 2


def test_a_spike_harms_only_its_own_patches():
    spiked = NOISY.copy()
    spiked[0, 0] = 25_000
    results = [quick().fit_transform([x])[0][8:] for x in (NOISY, spiked)]
    assert np.ptp([gain(result, NOISY[8:], CLEAN[8:]) for result in results]) < 0.1


def test_beta_multiplies_the_noise_level():
    model = quick(noise_std=20).fit([SMALL])
    results = [model.set_params(beta=beta).transform([SMALL])[0] for beta in (0, 0.5, 1, 2)]
    changes = [np.std(result - SMALL) for result in results]
    assert 0 == changes[0] < changes[1] < changes[2] < changes[3]


def test_jobs_threads_and_processes_give_the_serial_result(fitted, monkeypatch):
    monkeypatch.setattr(denoising, "_TILE_VALUES", 1 << 16)
    pools, serial = threadpool_info(), fitted.transform([NOISY, SMALL])
    model = quick(n_jobs=2).fit([NOISY])
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(model.transform, [[NOISY, SMALL]] * 2))
    with joblib.parallel_config(backend="loky"):
        runs.append(model.transform([NOISY, SMALL]))
    for run in runs:
        np.testing.assert_equal(run, serial)
    assert threadpool_info() == pools


def test_verbose_shows_a_bar_that_ends(capsys):
    quick(verbose=1).fit_transform([SMALL])
    assert "Denoising: 100%" in capsys.readouterr().err


def test_patches_are_never_all_held(rng):
    X = rng.standard_normal((1, 1000, 1000), np.float32)
    model = PatchDenoiser(FunctionTransformer(), noise_std=1)
    tracemalloc.start()
    result = model.fit_transform(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(result, X)
    assert peak < 8 * X.nbytes  # all the patches would take 64 times


@pytest.mark.parametrize(
    ("parameters", "X", "message"),
    [
        ({}, np.full((1, 9, 9), np.nan), "NaN"),
        ({}, np.ones((1, 9, 9, 3)), "channel_axis"),
        ({"patch_size": (8, 8)}, SMALL, r"\[image\]"),
        ({"patch_size": 60}, [SMALL], "patch_size=60 is larger"),
        ({"stride": (1, 2, 3)}, [SMALL], "stride"),
        ({"stride": 0}, [SMALL], "stride must be"),
        ({"beta": -1}, [SMALL], "beta must be"),
        ({"estimator": PCA}, [SMALL], "estimator must be"),
        ({"estimator": PCA(), "max_iter": 3}, [SMALL], "max_iter has no effect"),
        ({"estimator": PolynomialFeatures(1)}, [SMALL], "must give them back"),
        ({"estimator": GradientFlowDenoiser(noise_std=2), "noise_std": 3}, [SMALL], "only one"),
    ],
)
def test_bad_input_is_named_and_leaves_no_fit(parameters, X, message):
    model = PatchDenoiser(**parameters)
    with pytest.raises(ValueError, match=message):
        model.fit(X)
    assert not [name for name in vars(model) if name.endswith("_")]


def test_long_learning_returns_to_python_often_and_carries_its_model_on(monkeypatch):
    import spams

    calls, train = [], spams.trainDL

    def watched(patches, **options):
        calls.append((options["iter"], options["model"]))
        return train(patches, **options)

    monkeypatch.setattr(spams, "trainDL", watched)
    PatchDenoiser(n_components=16, max_iter=70, random_state=0).fit([NOISY])
    assert [count for count, _ in calls] == [32, 32, 6]
    assert [model and model["iter"] for _, model in calls] == [None, 32, 64]


def test_only_the_default_needs_spams(monkeypatch):
    monkeypatch.setitem(sys.modules, "spams", None)
    with pytest.raises(ImportError, match='"spams" extra'):
        PatchDenoiser().fit([SMALL])
    PatchDenoiser(PCA(4)).fit_transform([SMALL])
