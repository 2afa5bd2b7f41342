"""The coder with a blur, the Huber loss and the elastic net."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import MODES, dense_dictionary, planted, random_atoms, recovery
from scipy import interpolate, ndimage, optimize, spatial, special
from skimage import data
from sklearn.linear_model import ElasticNet, Lasso

from sklearn_csc import ConvSparseCoder

PLAIN = {"beta_scale": "absolute", "baseline": None}
EXACT = {"tol": 1e-12, "channel_axis": 0, **PLAIN}
SIZES = [((5,), (30,)), ((3, 2), (7, 6)), ((2, 2, 3), (4, 4, 5))]


def gaussian(width, rank):
    places = np.indices((6 * round(width) + 1,) * rank) - 3 * round(width)
    weights = np.exp(-np.square(places).sum(axis=0) / 2 / width**2)
    return weights / weights.sum()


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize(("atom", "shape"), [*SIZES, ((130,), (1200,))])
def test_the_elastic_net_is_scikit_learns(atom, shape, positive, rng):
    atoms, X = random_atoms(rng, 2, 1, *atom), rng.standard_normal((1, 1, *shape))
    options = {"l1_ratio": 0.6, "positive": positive}
    codes = ConvSparseCoder(dictionary=atoms, beta=1.2, **options, **EXACT).fit(X).encode(X)
    dense = ElasticNet(1.2 / X.size, fit_intercept=False, tol=1e-13, max_iter=10**5, **options)
    assert codes.any()
    assert_allclose(
        codes.ravel(), dense.fit(dense_dictionary(atoms, shape), X.ravel()).coef_, atol=1e-5
    )


@pytest.mark.parametrize(("l1_ratio", "positive"), [(1, False), (0.7, True)])
@pytest.mark.parametrize(("atom", "shape"), SIZES)
def test_the_huber_loss_reaches_scipys_minimum(atom, shape, l1_ratio, positive, rng):
    atoms, X = random_atoms(rng, 2, 2, *atom), rng.standard_t(2, (1, 2, *shape))
    X[0, 0].flat[3] = np.nan
    options = {"l1_ratio": l1_ratio, "positive": positive, "nan_policy": "omit", **EXACT}
    coder = ConvSparseCoder(dictionary=atoms, beta=0.5, loss="huber", delta=0.7, **options)
    codes, seen = coder.fit(X).encode(X).ravel(), ~np.isnan(X.ravel())
    matrix = dense_dictionary(atoms, shape)[seen]
    matrix = matrix if positive else np.hstack([matrix, -matrix])

    def objective(parts):
        errors = matrix @ parts - X.ravel()[seen]
        penalty = 0.5 * (l1_ratio * parts.sum() + (1 - l1_ratio) * parts @ parts / 2)
        slope = matrix.T @ errors.clip(-0.7, 0.7) + 0.5 * (l1_ratio + (1 - l1_ratio) * parts)
        return special.huber(0.7, errors).sum() + penalty, slope

    start = np.zeros(matrix.shape[1])
    best = optimize.minimize(objective, start, jac=True, bounds=[(0, None)] * len(start), tol=1e-14)
    parts = codes if positive else np.concatenate([codes, -codes]).clip(0)
    assert objective(parts)[0] == pytest.approx(best.fun, rel=1e-7)


@pytest.mark.parametrize("boundary", ["zero", "circular"])
@pytest.mark.parametrize(
    ("atom", "shape"), [((4,), (30,)), ((3, 2), (8, 9)), ((2, 2, 1), (5, 6, 4))]
)
def test_a_blurred_lasso_is_the_dense_one(atom, shape, boundary, rng):
    atoms, X = random_atoms(rng, 2, 1, *atom), rng.standard_normal((1, 1, *shape))
    psf, mode = rng.random((4, 3, 2)[: len(shape)]), MODES[boundary]
    # The scene goes on past the frame, so an atom's overhang is blurred back in.
    rim = 4 * (boundary == "zero")
    columns = []
    for atom_taps in atoms[:, 0]:
        for impulse in np.eye(X.size).reshape(-1, *shape):
            sharp = ndimage.convolve(np.pad(impulse, rim), atom_taps, mode=mode)
            columns.append(
                ndimage.convolve(sharp, psf, mode=mode)[*(slice(rim, rim + n) for n in shape)]
            )
    matrix = np.reshape(columns, (-1, X.size)).T
    dense = Lasso(0.8 / X.size, fit_intercept=False, tol=1e-13, max_iter=10**6).fit(
        matrix, X.ravel()
    )
    coder = ConvSparseCoder(dictionary=atoms, psf=psf, beta=0.8, boundary=boundary, **EXACT).fit(X)
    codes = coder.encode(X)
    assert_allclose(codes.ravel(), dense.coef_, atol=1e-4)
    assert_allclose(coder.reconstruct(X).ravel(), matrix @ dense.coef_, atol=1e-4)
    assert_allclose(
        coder.decode(codes).ravel(), dense_dictionary(atoms, shape, boundary) @ codes.ravel()
    )


def test_the_history_ends_at_the_whole_objective(rng):
    X, psf = (
        planted(rng, random_atoms(rng, 2, 1, 12), 6, (300,), 0.02)[0][:, 0],
        [0.2, 0.5, 0.4, 0.1],
    )
    X.flat[::37] += 3
    options = {"psf": psf, "loss": "huber", "delta": 0.1, "l1_ratio": 0.8, "boundary": "circular"}
    coder = ConvSparseCoder(2, 12, beta=0.2, tol=1e-7, random_state=0, **options, **PLAIN).fit(X)
    codes = coder.encode(X)
    errors = X - ndimage.convolve1d(coder.decode(codes), psf, mode="wrap")
    penalty = 0.2 * (0.8 * abs(codes).sum() + 0.1 * np.square(codes).sum())
    objective = special.huber(0.1, errors).sum() + penalty
    assert coder.objective_history_[-1] == pytest.approx(objective, rel=2e-3)


@pytest.mark.parametrize(("atom", "shape"), [((20,), (1500,)), ((6, 5), (48, 40))])
def test_atoms_are_learned_through_outliers(atom, shape, rng):
    atoms = random_atoms(rng, 2, 1, *atom)
    clean = planted(rng, atoms, 12, shape)[0][:, 0]
    X = 7 + clean + (rng.random(clean.shape) < 0.02) * rng.uniform(2, 10, clean.shape)
    robust, plain = (
        ConvSparseCoder(2, atom, loss=loss, n_init=2, random_state=0).fit(X)
        for loss in ("huber", "squared")
    )
    assert (
        recovery(atoms[:, 0], robust.components_) > 0.95 > recovery(atoms[:, 0], plain.components_)
    )
    assert np.std(robust.reconstruct(X) - clean) < 0.4 * clean.std()


def test_sharp_atoms_are_learned_through_a_blur(rng):
    atoms, psf = random_atoms(rng, 2, 1, 14), np.exp(-np.arange(9) / 2.5)
    X = ndimage.convolve1d(planted(rng, atoms, 20, (1000,), noise=0)[0][:, 0], psf)
    X += 0.01 * rng.standard_normal(X.shape)
    coder = ConvSparseCoder(2, 14, psf=psf, n_init=3, random_state=0)
    assert recovery(atoms[:, 0], coder.fit(X).components_) > 0.93
    assert recovery(atoms[:, 0], coder.partial_fit(X[:5]).components_) > 0.93
    assert recovery(atoms[:, 0], coder.set_params(psf=None).fit(X).components_) < 0.9


@pytest.mark.parametrize(
    "options",
    [
        {"loss": "huber"},
        {"l1_ratio": 0.5},
        {"l1_ratio": 0.5, "algorithm": "threshold"},
        {"psf": gaussian(1, 2)},
        {"psf": gaussian(1, 2), "algorithm": "omp", "max_stripe_nonzeros": 3},
    ],
)
def test_no_variant_depends_on_the_unit_or_on_the_blurs_gain(options):
    X, atoms = (
        data.camera()[None, 90:130, 230:270] / 1.0,
        random_atoms(np.random.default_rng(0), 4, 4, 4),
    )
    results = []
    for unit in (1, 2.0**-20):
        gain = {"psf": options["psf"] / unit} if "psf" in options else {}
        coder = ConvSparseCoder(dictionary=atoms, **options | gain).fit(unit * X)
        results.append(coder.reconstruct(unit * X) / unit)
    assert_allclose(*results, atol=0.5)


@pytest.mark.parametrize("distance", [0, 3, 4.5])
@pytest.mark.parametrize("as_atom", [False, True])
def test_spots_closer_than_their_width_are_told_apart(distance, as_atom, rng):
    first = np.indices((4, 4)).reshape(2, -1).T * 24 + 14 + rng.random((16, 2))
    angles, psf = rng.uniform(0, np.pi, 16), gaussian(2, 2)  # 4.7 wide at half its height
    spots = np.vstack([first, first + distance * np.c_[np.cos(angles), np.sin(angles)]])
    squares = np.square(np.indices((100, 100)).T[:, :, None] - spots).sum(axis=-1).T
    image = rng.poisson(20 + 2000 * np.exp(-squares / 8).sum(axis=0))
    options = {"dictionary": psf[None]} if as_atom else {"dictionary": [[[1]]], "psf": psf}
    found = ConvSparseCoder(positive=True, **options).fit([image]).find_events([image]).location
    assert len(found) == (32 if distance else 16)
    assert np.median(spatial.KDTree(found).query(spots)[0]) < 0.25


def test_decode_parts_two_spots_that_the_image_shows_as_one():
    scene, psf = np.zeros((41, 41)), gaussian(2, 2)
    scene[20, [18, 22]] = 1
    image = ndimage.convolve(scene, psf)
    coder = ConvSparseCoder(1, 1, psf=psf, positive=True, random_state=0).fit([image])
    profile = coder.decode(coder.encode([image]))[0].sum(axis=0)
    assert image[20].argmax() == 20
    assert sorted(np.argsort(-profile)[:2]) == [18, 22]


def test_events_are_timed_before_a_one_sided_blur(rng):
    train, times = np.zeros(6000), np.arange(100, 5900, 190)
    train[times] = 1
    psf = np.exp(-np.arange(61) / 12)
    trace = ndimage.convolve(train, psf) + rng.normal(0, 0.05, 6000)
    coder = ConvSparseCoder(dictionary=[[1]], psf=psf, positive=True).fit([trace])
    events = coder.find_events([trace])
    assert_allclose(events.position[:, 0], times)
    assert np.median(events.amplitude) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("share", [0.1, 0.5, 0.8])
def test_gaps_in_a_photo_are_filled_as_well_as_linearly(share, rng):
    photo = data.astronaut()[40:168, 160:288, 1] / 1.0
    lost = rng.random(photo.shape) < share
    lost[[0, -1]] = lost[:, [0, -1]] = False
    X = [np.where(lost, np.nan, photo)]
    filled = ConvSparseCoder(nan_policy="omit", random_state=0).fit(X).reconstruct(X)[0]
    linear = interpolate.griddata(np.argwhere(~lost), photo[~lost], np.argwhere(lost))
    assert np.std((filled - photo)[lost]) < 1.03 * np.std(linear - photo[lost])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1_ratio": 0}, "l1_ratio must"),
        ({"delta": 1}, "delta has no effect"),
        ({"loss": "huber", "algorithm": "threshold"}, "loss has no effect"),
        ({"psf": [[1.0]]}, "needs 1 axes"),
        ({"psf": [1, -1]}, "sums to zero"),
    ],
)
def test_bad_settings_are_named(options, message, rng):
    with pytest.raises(ValueError, match=message):
        ConvSparseCoder(**options).fit(rng.random((2, 50)))


def test_a_sample_with_nothing_observed_is_refused(rng):
    X = rng.random((3, 50))
    coder = ConvSparseCoder(2, 5, nan_policy="omit", max_iter=2).fit(X)
    X[2] = np.nan
    with pytest.raises(ValueError, match="Nothing is observed in sample 2"):
        coder.reconstruct(X)
