"""Whatever users bring gives the result of clean data, or an error that names the cause."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import smooth_images
from scipy import sparse
from sklearn.base import clone

import sklearn_csc as csc
from sklearn_csc import ConvSparseCoder, GradientFlowDenoiser, LayeredThresholdingTransformer
from sklearn_csc._inputs.reading import read_signals

MAKERS = {
    "coder": lambda **o: ConvSparseCoder(**{"n_components": 4, "max_iter": 4, **o}),
    "layered": LayeredThresholdingTransformer,
    "classifier": lambda **o: csc.LayeredThresholdingClassifier(**{"max_iter": 2, **o}),
    "denoiser": lambda **o: GradientFlowDenoiser(**{"max_iter": 4, **o}),
    "patches": lambda **o: csc.PatchDenoiser(**{"max_iter": 2, **o}),
}
DENOISERS = (GradientFlowDenoiser, csc.PatchDenoiser)


@pytest.fixture(params=MAKERS)
def make(request):
    return lambda **options: MAKERS[request.param](**{"random_state": 0, **options})


@pytest.fixture
def images(rng):
    return (smooth_images(rng, 4, 24, 29) + rng.normal(0, 10, (4, 24, 29))).round().clip(0, 255)


def fit(model, X):
    return model.fit(X, np.arange(len(X)) % 2)


def output(model, X):
    """The approximation or the denoised signal, which has the shape and units of ``X``."""
    return model.transform(X) if isinstance(model, DENOISERS) else model.reconstruct(X)


def atoms_of(model):
    return model.components_[0] if isinstance(model.components_, list) else model.components_


@pytest.mark.parametrize(
    ("dtype", "computed"),
    [
        ("u1", "f4"),
        ("u2", "f4"),
        ("i8", "f8"),
        ("?", "f4"),
        ("f2", "f4"),
        (">f4", "f4"),
        (">f8", "f8"),
        ("O", "f8"),
    ],
)
def test_any_dtype_acts_as_its_float_cast(make, images, dtype, computed):
    X = (images > 128 if dtype == "?" else images).astype(dtype)
    result, expected = (fit(make(), x).transform(x) for x in (X, X.astype(computed)))
    assert result.dtype == computed
    assert_allclose(result, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "form", ["mapped", "fortran", "strided", "nested", "arrays", "objects", "frame", "masked"]
)
def test_any_container_acts_as_a_c_array(make, images, form, tmp_path):
    rows = images.reshape(4, -1)
    np.save(tmp_path / "x.npy", rows)
    X = {
        "mapped": lambda: np.load(tmp_path / "x.npy", mmap_mode="r"),
        "fortran": lambda: np.asfortranarray(rows),
        "strided": lambda: np.repeat(rows, 2, axis=1)[:, ::2],
        "nested": rows.tolist,
        "arrays": lambda: list(images),
        "objects": lambda: pd.Series(list(images)),
        "frame": lambda: pd.DataFrame(rows).convert_dtypes(),
        "masked": lambda: np.ma.array(rows),
    }[form]()
    before = images.copy()
    result = fit(make(signal_shape=(24, 29)), X).transform(X)
    assert_allclose(
        np.reshape(result, (4, -1)),
        fit(make(), images).transform(images).reshape(4, -1),
        rtol=1e-6,
        atol=1e-6,
    )
    assert_array_equal(images, before)


@pytest.mark.parametrize(("scale", "offset"), [(1e-13, 0), (1e6, 0), (1, 1000)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_units_and_offsets_carry_through(make, images, scale, offset, dtype):
    X, moved = images.astype(dtype), (images * scale + offset).astype(dtype)
    model, other = fit(make(), X), fit(make(), moved)
    assert np.std(atoms_of(other) - atoms_of(model)) < 0.05 * np.std(atoms_of(model))
    assert np.std((output(other, moved) - offset) / scale - output(model, X)) < 0.5


def test_each_sample_of_a_mixed_list_gets_its_own_result(make, images):
    X = [
        images[0],
        images[1, :17],
        images[2, :17],
        images[3, :, :13].astype(np.uint8),
        images[0, :2, :1],
    ]
    model = fit(make(), X)
    for sample, result in zip(X, output(model, X), strict=True):
        assert result.shape == sample.shape
        assert_allclose(result, output(model, [sample])[0], rtol=1e-5, atol=1e-3)


def test_one_channel_equals_none(make, images):
    X = images.reshape(8, -1)
    with_axis = fit(make(channel_axis=0), X[:, None]).transform(X[:, None])
    assert_allclose(with_axis.reshape(8, -1), fit(make(), X).transform(X))


def test_channels_first_equals_channels_last(make, images):
    X = np.stack([images, images[::-1]], axis=1)
    first, last = (
        output(fit(make(channel_axis=a), x), x) for a, x in ((0, X), (-1, np.moveaxis(X, 1, -1)))
    )
    assert_allclose(np.moveaxis(first, 1, -1), last, atol=1e-3)


@pytest.mark.parametrize("size", [4, 5])
def test_an_impulse_gives_the_atom_in_its_place(size, rng):
    atom, codes = rng.standard_normal((1, size)), np.zeros((1, 1, 31))
    codes[0, 0, 11] = 1
    atom /= np.linalg.norm(atom)
    for model in (
        ConvSparseCoder(dictionary=atom),
        LayeredThresholdingTransformer(dictionaries=[atom]),
    ):
        signal = model.fit(rng.random((2, 31))).decode(codes)[0]
        assert_allclose(signal[11 - size // 2 :][:size], atom[0])
        assert not np.shares_memory(atoms_of(model), atom)


def test_a_ramp_has_no_rim(make, images):
    ramp = np.add.outer(np.linspace(0, 255, 90), np.linspace(0, 100, 80))[None]
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # no code is needed
        assert abs(output(fit(make(), images), ramp) - ramp).max() < 3


@pytest.mark.parametrize("name", ["coder", "layered", "denoiser", "patches"])
def test_one_poor_sample_gives_a_usable_model(name):
    X = np.tile([0.0, 0, 1, 0], (1, 10))
    model = MAKERS[name](max_iter=1, random_state=0).fit(X)
    atoms = atoms_of(model)
    assert np.isfinite(model.transform(X)).all()
    assert (abs(atoms).reshape(len(atoms), -1).max(axis=1) > 0).all()


@pytest.mark.parametrize("value", [0.0, 7.1])
@pytest.mark.parametrize(
    "where", [np.s_[:], np.s_[1], np.s_[:, 1]], ids=["all", "sample", "channel"]
)
def test_constants_stay_finite_and_unchanged(make, images, value, where):
    X = np.stack([images, images[::-1]], axis=1)
    X[where] = value
    model = fit(make(channel_axis=0), X)
    assert np.isfinite(model.transform(X)).all()
    if isinstance(model, DENOISERS):
        assert_allclose(model.transform(X)[where], value, atol=1e-12)


@pytest.mark.parametrize("name", ["coder", "layered", "denoiser"])
def test_partial_fit_weighs_batches_by_their_size(name, rng):
    X = smooth_images(rng, 100, 64) + rng.normal(0, 10, (100, 64))
    moves = []
    for size in (1, 7, 100):
        model = MAKERS[name](random_state=0).partial_fit(X)
        before, scale = atoms_of(model), getattr(model, "beta_", None) or model.noise_std_
        model.partial_fit(rng.normal(0, 40, (size, 64)))
        assert (getattr(model, "beta_", None) or model.noise_std_) == scale
        moves.append(np.linalg.norm(atoms_of(model) - before))
    assert 0 < moves[0] < moves[1] < moves[2]


@pytest.mark.parametrize(
    ("spoil", "options", "cause"),
    [
        (lambda X: np.where(X > 200, np.nan, X), {}, "NaN"),
        (lambda X: np.ma.masked_greater(X, 200), {}, "NaN"),
        (lambda X: np.where(X > 200, np.inf, X), {}, "infinity"),
        (lambda X: X * 1j, {}, "Complex"),
        (lambda X: sparse.csr_array(X[0]), {}, "sparse"),
        (lambda X: X[:0], {}, "0 sample"),
        (lambda X: X[:, :0], {}, "empty"),
        (lambda X: X.astype(str), {}, "string"),
        (lambda X: [X[0], X[0, 0]], {}, "number of axes"),
        (lambda X: np.stack([X] * 3, -1), {}, "channel_axis"),
        (lambda X: X[..., None, None], {}, "channel_axis"),
        (lambda X: X, {"channel_axis": 3}, "channel_axis"),
        (lambda X: X.reshape(4, -1), {"signal_shape": (24, 28)}, "signal_shape"),
        (lambda X: X, {"beta": -1}, "beta"),
        (lambda X: X, {"n_jobs": 0}, "n_jobs"),
    ],
)
def test_bad_data_is_refused_and_the_fit_is_kept(make, images, spoil, options, cause):
    model = fit(make(), images)
    if not options.keys() <= model.get_params().keys():
        pytest.skip("not a parameter of this estimator")
    X, before = spoil(images), pickle.dumps(model.set_params(**options))
    with pytest.raises(ValueError, match=cause):
        model.fit(
            X,
            np.arange(X.shape[0] if hasattr(X, "shape") else 2) % 2 if cause != "0 sample" else [0],
        )
    assert pickle.dumps(model) == before


def test_data_must_match_the_fit(make, images):
    model = fit(make(), images)
    with pytest.raises(ValueError, match=r"\[image\].*signal_shape"):
        model.transform(images[0])
    with pytest.raises(ValueError, match="2 channels"):
        fit(make(channel_axis=0), images[:, None]).transform(np.stack([images] * 2, 1))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        *[
            (name, {"atom_size": 99}, "larger than every")
            for name in ("coder", "layered", "denoiser")
        ],
        *[(name, {"atom_size": (3, 3)}, r"\[image\]") for name in ("coder", "denoiser")],
        ("layered", {"n_components": 4, "atom_size": (3, 3)}, r"\[image\]"),
        ("coder", {"dictionary": np.ones((4, 3, 3))}, r"\[image\]"),
        ("coder", {"dictionary": np.eye(4)[:, :3]}, "Atom 3 .* zero"),
        ("coder", {"dictionary": np.eye(3)}, "n_components"),
        ("coder", {"dictionary": np.eye(4), "n_init": 3}, "n_init has no effect"),
        ("coder", {"max_error": 1.0}, "max_error has no effect"),
        ("coder", {"algorithm": "omp"}, "max_stripe_nonzeros"),
        ("coder", {"algorithm": "lars"}, "algorithm must be"),
        ("coder", {"pooling": "max", "sparse_output": True}, "sparse_output"),
        ("layered", {"n_components": (3, 4), "beta": (1, 2, 3)}, "beta has 3 entries"),
        ("layered", {"dictionaries": [np.eye(3), np.ones((2, 4, 3))]}, r"dictionaries\[1\]"),
        ("layered", {"pursuit": "basis_pursuit", "threshold": "hard"}, "hard"),
        (
            "layered",
            {"n_components": 2, "stride": 2, "whiten": False, "boundary": "circular"},
            "multiples of 2",
        ),
        ("layered", {"n_components": 2, "link": "pool"}, "one layer"),
        ("layered", {"invariance": "turns"}, "two spatial axes"),
        ("layered", {"invariance": "mirror", "pooling": None}, "set pooling"),
        ("classifier", {"pursuit": "basis_pursuit"}, "Pipeline"),
        ("classifier", {"n_pursuit_iter": 9}, "no effect"),
        ("denoiser", {"model": "natural"}, "max_iter has no effect"),
        ("denoiser", {"model": "natural", "max_iter": "auto"}, r"\[image\]"),
    ],
)
def test_bad_parameters_are_refused_in_fit(name, options, cause, images):
    with pytest.raises(ValueError, match=cause):
        fit(MAKERS[name](**options), images[0])


def test_a_thin_volume_passes_three_sizes(rng):
    X = rng.random((2, 10, 10, 3))
    assert ConvSparseCoder(2, (3, 3, 2), max_iter=1).fit(X).components_.shape == (2, 3, 3, 2)


def test_a_result_too_large_for_memory_is_refused(images):
    huge = np.broadcast_to(np.uint8(1), (1000, 40_000, 40_000))
    for model in (MAKERS["coder"](), LayeredThresholdingTransformer(4, pooling=None)):
        model.fit(images)
        for method in (model.encode, model.transform):
            with pytest.raises(ValueError, match=r"[\d,.]+ GiB(?=.*sparse_output)(?=.*pooling)"):
                method(huge)


def test_an_interrupted_fit_leaves_the_estimator_as_it_was(make, images, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    fresh, model = make(), fit(make(), images)
    before = model.transform(images)
    with monkeypatch.context() as patch:
        patch.setattr(np.random, "default_rng", interrupt)
        for estimator in (fresh, model):
            with pytest.raises(KeyboardInterrupt):
                fit(estimator, images[:, 0])
    assert vars(fresh) == vars(clone(fresh))
    assert_array_equal(model.transform(images), before)


def test_verbose_shows_a_progress_bar(make, images, capsys):
    fit(make(), images)
    assert not capsys.readouterr().err
    fit(make(verbose=1), images)
    assert "%|" in capsys.readouterr().err


def test_learning_draws_as_much_from_a_list_of_small_samples_as_from_an_array(rng):
    drawn = read_signals(list(rng.random((3000, 10, 10)))).draw((3, 3), 50_000, rng)
    assert 40_000 < sum(batch.size for batch in drawn) <= 50_000
