"""Huge samples in pieces, and stores. Pieces are made small, and compared with whole samples."""

import pickle

import dask.array
import h5py
import joblib
import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage
from skimage import data

import sklearn_csc as csc
from sklearn_csc import (
    ConvSparseCoder,
    GradientFlowDenoiser,
    LayeredThresholdingClassifier,
    LayeredThresholdingTransformer,
    PatchDenoiser,
)
from sklearn_csc._inputs.reading import read_signals


@pytest.fixture
def cut_at(monkeypatch):
    def cut(n_values):
        monkeypatch.setattr("sklearn_csc._ops.pieces.PIECE_VALUES", n_values)
        monkeypatch.setattr("sklearn_csc._ops.pieces._OVERVIEW_POSITIONS", n_values)
        monkeypatch.setattr("sklearn_csc._inputs.signals.SAMPLED_VALUES", 4 * n_values)
        monkeypatch.setattr("sklearn_csc._models.events.finder.TILE_VALUES", n_values)

    return cut


@pytest.fixture(params=["h5py", "zarr", "dask", "memmap"])
def store(request, tmp_path):
    """Puts an array in a store of each kind."""
    with h5py.File(tmp_path / "all.h5", "w") as file:
        names = iter(map(str, range(99)))

        def put(array):
            name = next(names)
            if request.param == "h5py":
                return file.create_dataset(name, data=array)
            if request.param == "zarr":
                return zarr.create_array(tmp_path / name, data=array)
            if request.param == "dask":
                return dask.array.from_array(array.copy(), chunks=90)
            np.save(tmp_path / f"{name}.npy", array)
            return np.load(tmp_path / f"{name}.npy", "r+")

        yield put


class Watched:
    """A store that knows nothing but slices, and notes the largest that it gave."""

    def __init__(self, array):
        self._array, self.shape, self.dtype, self.largest = array, array.shape, array.dtype, 0

    def __getitem__(self, box):
        assert all(isinstance(span, slice) and (span.step or 1) > 0 for span in box)
        self.largest = max(self.largest, self._array[box].size)
        return self._array[box].copy()


def scene(rng, *shape):
    smooth = ndimage.gaussian_filter(rng.standard_normal(shape), 2)
    return (smooth / smooth.std() + 0.2 * rng.standard_normal(shape)).astype(np.float32)


def rms(values):
    return np.sqrt(np.mean(np.square(values, dtype=float)))


MODELS = {
    "coder": (lambda **o: ConvSparseCoder(4, 4, max_iter=2, **o), "reconstruct"),
    "flow": (lambda **o: GradientFlowDenoiser(4, 3, n_steps=2, max_iter=5, **o), "transform"),
    "patches": (
        lambda **o: PatchDenoiser(ConvSparseCoder(3, 3, max_iter=1), 5, 4, max_patches=99, **o),
        "transform",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_stores_give_and_take_what_arrays_do(name, store, cut_at, rng):
    cut_at(20_000)
    X, (make, method) = scene(rng, 2, 150, 2, 170), MODELS[name]
    expected = getattr(make(channel_axis=1, random_state=0).fit(X), method)(X)
    model, out = make(channel_axis=1, random_state=0).fit(stored := store(X)), store(0 * X)
    assert getattr(model, method)(stored, out=out) is out
    assert_allclose(out[:], expected, atol=1e-4)
    outs = [store(0 * x) for x in X]
    getattr(model, method)([store(x) for x in X], out=outs)
    assert_allclose([x[:] for x in outs], expected, atol=1e-4)


def test_no_method_reads_a_huge_sample_whole(cut_at, rng, monkeypatch):
    cut_at(20_000)
    monkeypatch.setattr("sklearn_csc._learning.layers.unsupervised.TRAINING_POSITIONS", 20_000)
    X = scene(rng, 1, 420, 400)
    layered = {"n_components": (3, 4), "atom_size": 3, "invariance": "turns", "max_iter": 1}
    for model, methods in [
        (ConvSparseCoder(3, 4, max_iter=1, max_positions=9000), "encode score find_events"),
        (MODELS["flow"][0](), "transform score"),
        (MODELS["patches"][0](), "transform"),
        (LayeredThresholdingTransformer(**layered), "transform reconstruct"),
    ]:
        model.fit(watched := Watched(X))
        for method in methods.split():
            result, expected = (getattr(model, method)(source) for source in (watched, X))
            np.testing.assert_equal(result, expected)
        assert 0 < watched.largest < X.size / 4
    watched = Watched(X[0])
    assert csc.estimate_noise(watched) == pytest.approx(0.2, rel=0.1)
    assert watched.largest < X.size / 4


def test_many_small_samples_in_a_store_are_learned_and_classified(store, rng):
    X, y = scene(rng, 40, 12, 10).reshape(40, -1), np.arange(40) % 2
    options = {"signal_shape": (12, 10), "max_iter": 1, "random_state": 0}
    for model in (
        LayeredThresholdingClassifier(3, 3, **options),
        ConvSparseCoder(3, 3, max_positions=1500, **options),
    ):
        expected = model.fit(X, y).transform(X)
        assert_allclose(model.fit(stored := store(X), y).transform(stored), expected, atol=1e-5)
    assert_allclose(model.reconstruct(stored, out=store(0 * X))[:], model.reconstruct(X))


def test_bad_values_in_a_store_are_refused_when_they_are_read(store, rng):
    X = scene(rng, 2, 40, 40)
    coder = ConvSparseCoder(2, 3, max_iter=1).fit(X)
    X[1, 30, 30] = np.nan
    with pytest.raises(ValueError, match="X contains NaN"):
        coder.encode(store(X))
    X[1] = np.nan
    with pytest.raises(ValueError, match="Nothing is observed in sample 1"):
        coder.set_params(nan_policy="omit").encode(store(X))


def test_out_is_checked_before_any_work_and_integers_are_rounded(store, rng):
    X = 100 * scene(rng, 1, 30, 40) + 100
    model = MODELS["flow"][0]().fit(X)
    for out, cause in [(X[:, 1:], "shaped like X"), (X > 0, "real numbers"), (3, "by slices")]:
        with pytest.raises(ValueError, match=cause):
            model.transform(X, out=out)
    with pytest.raises(ValueError, match="must not be X"):
        model.transform(stored := store(X), out=stored)
    as_bytes = model.transform(X, out=store(np.zeros(X.shape, np.uint8)))
    assert_array_equal(as_bytes[:], model.transform(X).round().clip(0, 255))


def test_a_piece_travels_as_an_address_if_it_can_and_else_as_its_own_values(tmp_path, cut_at, rng):
    X = scene(rng, 1, 900, 800)
    cut_at(20_000)
    tiles = ConvSparseCoder(dictionary=np.ones((1, 3, 3))).fit(X)._coder().tiles
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for source, most in [
            (zarr.create_array(tmp_path / "x", data=X), 3000),
            (zarr.create_array({}, data=X), 90_000),
            (file.create_dataset("x", data=X), 90_000),
            (X, 90_000),
        ]:
            piece = read_signals(source).batches().pieces(tiles)[9]
            sent = pickle.dumps(piece)
            assert len(sent) < most
            assert_array_equal(pickle.loads(sent).read()[0, 0], X[0][piece.tile.outer])


@pytest.mark.parametrize("shape", [(9000,), (6, 3000), (150, 160), (40, 44, 70)])
@pytest.mark.parametrize(
    "options", [{}, {"boundary": "circular"}, {"algorithm": "threshold"}, {"loss": "huber"}]
)
def test_pieces_are_coded_as_the_whole_is(shape, options, cut_at, rng):
    X, atoms = scene(rng, 1, *shape), rng.standard_normal((2, *[3] * len(shape)))
    coder = ConvSparseCoder(dictionary=atoms, beta=0.2, tol=1e-3, **options).fit(X)
    whole, score, model = coder.reconstruct(X), coder.score(X), coder.decode(coder.encode(X))
    pooled = coder.set_params(pooling="mean").transform(X)
    cut_at(X.size // 3)
    assert len(coder._coder().tiles((1, *shape))) > 2
    assert rms(coder.reconstruct(X) - whole) < 0.02 * rms(model)
    assert rms(coder.decode(coder.encode(X)) - model) < 0.02 * rms(model)
    assert coder.score(X) == pytest.approx(score, abs=0.08, rel=0.1)  # other values are hidden
    assert_allclose(coder.transform(X), pooled, atol=0.01 * pooled.max())


@pytest.mark.parametrize("shape", [(6000,), (130, 140)])
def test_omp_keeps_its_limits_across_seams(shape, cut_at, rng):
    X, atoms = scene(rng, 1, *shape), rng.standard_normal((6, *[3] * len(shape)))
    options = {"dictionary": atoms, "algorithm": "omp", "baseline": None}
    sparse = ConvSparseCoder(max_stripe_nonzeros=2, **options).fit(X)
    close = ConvSparseCoder(max_error=(error := 0.6 * np.linalg.norm(X)), **options).fit(X)
    left, count = rms(X - sparse.reconstruct(X)), np.count_nonzero(close.encode(X))
    cut_at(X.size // 3)
    counts = np.count_nonzero(maps := sparse.encode(X), axis=1)[0]
    assert ndimage.convolve(counts, np.ones([5] * len(shape), int), mode="constant").max() == 2
    assert rms(X - sparse.decode(maps)) < 1.01 * left
    maps = close.encode(X)
    assert np.linalg.norm(X - close.decode(maps)) <= error
    assert np.count_nonzero(maps) < 1.1 * count


@pytest.mark.parametrize("pursuit", ["thresholding", "basis_pursuit", "ml_ista", "ml_fista"])
def test_layered_pursuits_in_pieces_agree_with_the_whole(pursuit, monkeypatch, rng):
    X = scene(rng, 1, 40, 900)
    options = {"pursuit": pursuit, "max_iter": 12, "tol": 1e-3}
    model = LayeredThresholdingTransformer((4, 5), 3, random_state=0, **options).fit(X)
    features, whole = model.transform(X), model.reconstruct(X)
    monkeypatch.setattr("sklearn_csc._models.layered.pursuits._PURSUIT_CODES", 9 * 14_000)
    assert len(model._coder().tiles((1, 40, 900))) > 2
    assert rms(model.transform(X) - features) < 0.01 * rms(features)
    assert rms(model.reconstruct(X) - whole) < 0.03 * rms(whole)


@pytest.mark.parametrize("options", [{}, {"stride": 2, "boundary": "circular"}])
def test_a_cut_refit_is_as_near_to_the_sample_as_a_whole_one(options, monkeypatch, rng):
    X = scene(rng, 1, 40, 900)
    model = LayeredThresholdingTransformer((6, 5), 3, random_state=0, **options).fit(X)
    whole = model.reconstruct(X)
    monkeypatch.setattr("sklearn_csc._models.layered.pursuits._PURSUIT_CODES", 20_000)
    assert len(model._coder().tiles((1, 40, 900))) > 2
    assert 0 < rms(model.reconstruct(X) - whole) < 0.3 * rms(whole - X)


def noisy_photo(kind, rng):
    clean = (data.astronaut() if kind == "colour" else data.camera()).astype(np.float32)
    if kind == "photons":
        return clean, rng.poisson(clean / 4).astype(np.float32) * 4
    level = np.linspace(5, 30, 512) if kind == "uneven" else 15
    return clean, clean + (level * rng.standard_normal(clean.shape)).astype(np.float32)


@pytest.mark.parametrize("kind", ["white", "photons", "uneven", "colour"])
def test_a_huge_photo_has_one_model_of_its_noise(kind, cut_at, rng):
    clean, noisy = noisy_photo(kind, rng)
    axis = -1 if kind == "colour" else None
    whole, levels = (f(noisy, channel_axis=axis) for f in (csc.denoise, csc.noise_map))
    cut_at(131_000)
    cut = csc.denoise(noisy, channel_axis=axis)
    assert 0 < rms(cut - whole) < 0.08 * rms(noisy - clean)
    assert rms(cut - clean) < 1.02 * rms(whole - clean)
    assert np.median(abs(csc.noise_map(noisy, channel_axis=axis) / levels - 1)) < 0.08


def test_a_given_level_or_map_gives_the_same_in_pieces(cut_at, rng):
    X = scene(rng, 1, 200, 210)
    for noise_std in (0.2, np.tile(np.linspace(0.1, 0.3, 210), (200, 1))):
        for name in ("flow", "patches"):
            cut_at(1 << 22)
            model = MODELS[name][0](noise_std=noise_std, random_state=0).fit(X)
            whole = model.transform(X)
            cut_at(9000)
            assert rms(model.transform(X) - whole) < 1e-3


def test_deblurring_and_enlarging_go_by_pieces(cut_at):
    clean = data.camera()[:400, 100:260].astype(np.float32)
    psf = np.outer(*[[0.25, 0.5, 0.25]] * 2)
    coarse = ndimage.convolve(clean, psf).reshape(200, 2, 80, 2).mean(axis=(1, 3))
    whole = csc.restore(coarse, psf, 2, 1.0)
    cut_at(25_000)
    assert 0 < rms(csc.restore(coarse, psf, 2, 1.0) - whole) < 0.1 * rms(whole - clean)


@pytest.mark.parametrize("name", MODELS)
def test_a_piece_that_lies_in_a_gap_takes_the_usual_value(name, cut_at, rng):
    cut_at(3000)
    X, (make, method) = scene(rng, 1, 30, 900) + 500, MODELS[name]
    X[:, :, :400] = np.nan
    assert abs(getattr(make(nan_policy="omit").fit(X), method)(X) - 500).max() < 6


def test_an_artefact_across_a_seam_is_listed_once(monkeypatch, rng):
    x = rng.standard_normal(40_000)
    x[::500] += 20
    x[19_900:20_100] = 0
    coder = ConvSparseCoder(1, 16).fit([x])
    whole = coder.find_artefacts([x])
    monkeypatch.setattr("sklearn_csc._models.events.finder.TILE_VALUES", 21_000)
    assert whole.start[0] < 20_000 < whole.stop[0]
    np.testing.assert_equal(dict(coder.find_artefacts([x])), dict(whole))


def test_processes_read_and_code_the_tiles_of_one_sample(tmp_path, cut_at, rng):
    cut_at(9000)
    X = scene(rng, 1, 200, 200)
    coder = ConvSparseCoder(dictionary=rng.standard_normal((2, 3, 3))).fit(X)
    expected = coder.encode(X)
    with h5py.File(tmp_path / "x.h5", "w") as file, joblib.parallel_config("loky", n_jobs=2):
        for source in (file.create_dataset("x", data=X), zarr.create_array(tmp_path / "x", data=X)):
            assert_array_equal(coder.encode(source), expected)


def test_patches_serve_the_principal_components_of_many_channels(rng):
    pytest.importorskip("spams")
    clean = np.einsum(
        "kxy,kc->xyc",
        ndimage.gaussian_filter(scene(rng, 3, 40, 40), (0, 2, 2)),
        rng.random((3, 40)),
    )
    noisy = clean + 0.3 * rng.standard_normal(clean.shape)
    model = PatchDenoiser(stride=2, channel_axis=-1, random_state=0).fit([noisy])
    assert model.components_.shape[-1] == 1
    assert rms(model.transform([noisy])[0] - clean) < 0.2 * 0.3
