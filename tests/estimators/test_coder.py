import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import convolve, correlate, dense_dictionary, planted, random_atoms, recovery
from scipy import optimize
from skimage import data
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso

from sklearn_csc import ConvSparseCoder

PLAIN = {"beta_scale": "absolute", "baseline": None}


@pytest.fixture
def recording(rng):
    """Forty beats of one waveform in noise, and where each peaks."""
    t = np.arange(-30, 31)
    wave = np.exp(-(t**2) / 8) - 0.3 * np.exp(-((t - 10) ** 2) / 30)
    peaks = 100 + 190 * np.arange(40) + rng.integers(-30, 30, 40)
    train = np.zeros(7800)
    train[peaks] = rng.uniform(0.8, 1.2, 40)
    return np.convolve(train, wave, "same") + 0.02 * rng.standard_normal(7800), peaks


@pytest.mark.parametrize("init", ["data", "random", "dct", "spams"])
@pytest.mark.parametrize(("atom", "shape"), [((20,), (1000,)), ((6, 5), (48, 40))])
def test_learning_recovers_planted_atoms(atom, shape, init, rng):
    atoms = random_atoms(rng, 3, 1, *atom)
    X = planted(rng, atoms, 12, shape)[0][:, 0]
    coder = ConvSparseCoder(3, atom, dict_init=init, n_init=2, random_state=0).fit(X)
    assert recovery(atoms[:, 0], coder.components_) >= 0.95
    assert_allclose(np.linalg.norm(coder.components_.reshape(3, -1), axis=1), 1)
    assert coder.objective_history_[-1] < coder.objective_history_[0]


@pytest.mark.parametrize("boundary", ["zero", "circular"])
def test_the_history_ends_at_the_objective_of_the_atoms(boundary, rng):
    X = planted(rng, random_atoms(rng, 2, 1, 12), 6, (300,), 0.02)[0][:, 0]
    coder = ConvSparseCoder(2, 12, beta=0.2, boundary=boundary, tol=1e-6, random_state=0, **PLAIN)
    codes = coder.fit(X).encode(X)
    objective = np.sum((X - coder.decode(codes)) ** 2) / 2 + 0.2 * abs(codes).sum()
    assert coder.objective_history_[-1] == pytest.approx(objective, rel=1e-3)


def test_learning_gets_as_low_as_a_dense_lasso_on_the_planted_atoms(rng):
    atoms = random_atoms(rng, 2, 1, 8)
    X, matrix = planted(rng, atoms, 12, (150,), 0.02)[0][:, 0], dense_dictionary(atoms, (150,))
    codes = Lasso(0.2 / 150, fit_intercept=False, tol=1e-10).fit(matrix, X.T).coef_
    planted_objective = np.sum((X - codes @ matrix.T) ** 2) / 2 + 0.2 * abs(codes).sum()
    coder = ConvSparseCoder(2, 8, beta=0.2, n_init=2, random_state=0, **PLAIN).fit(X)
    assert coder.objective_history_[-1] == pytest.approx(planted_objective, rel=0.01)


def test_a_waveform_at_the_edge_is_centred_and_a_duplicate_replaced(rng):
    atoms = np.pad(random_atoms(rng, 2, 1, 10), [(0, 0), (0, 0), (10, 10)])
    X = planted(rng, atoms, 10, (1000,))[0][:, 0]
    start = np.pad(atoms[[0, 0], 0, 13:], [(0, 0), (0, 13)])
    found = ConvSparseCoder(dict_init=start, random_state=0).fit(X).components_
    assert recovery(atoms[:, 0], found) > 0.98
    assert (np.sum(found[:, 2:-2] ** 2, axis=1) > 0.98).all()


def test_rank1_atoms_solve_the_dense_rank1_problem(rng):
    atom = np.outer([0.6, -0.8, 0.0], random_atoms(rng, 1, 6))[None]
    X = planted(rng, atom, 1, (150,), 0.05, noise=0.1)[0]
    options = {"rank1": True, "channel_axis": 0, "tol": 1e-8, "max_iter": 300, "random_state": 0}
    coder = ConvSparseCoder(1, 6, beta=0.3, **options, **PLAIN).fit(X)
    assert np.linalg.matrix_rank(coder.components_[0], tol=1e-9) == 1
    codes = coder.encode(X)[0]

    def build(factors):
        outer = np.outer(factors[:3], factors[3:])
        return outer[None] / np.linalg.norm(outer)

    def error(factors):
        return np.sum((X.ravel() - dense_dictionary(build(factors), (150,)) @ codes.ravel()) ** 2)

    left, _, right = np.linalg.svd(coder.components_[0])
    start = np.r_[left[:, 0], right[0]] + 0.1 * rng.standard_normal(9)
    best = optimize.minimize(error, start, options={"maxiter": 15}).x
    assert_allclose(coder.components_, build(best), atol=0.01)


@pytest.mark.parametrize("positive", [False, True])
def test_masked_codes_equal_the_dense_solution(positive, rng):
    atoms, X = random_atoms(rng, 3, 2, 4, 3), rng.standard_normal((1, 2, 7, 9))
    X[rng.random(X.shape) < 0.3] = np.nan
    options = {"positive": positive, "nan_policy": "omit", "channel_axis": -1, "tol": 1e-12}
    coder = ConvSparseCoder(dictionary=np.moveaxis(atoms, 1, -1), beta=0.5, **options, **PLAIN)
    seen, matrix = ~np.isnan(X.ravel()), dense_dictionary(atoms, (7, 9))
    lasso = Lasso(
        0.5 / seen.sum(), fit_intercept=False, positive=positive, tol=1e-13, max_iter=10**6
    )
    expected = lasso.fit(matrix[seen], X.ravel()[seen]).coef_
    assert_allclose(coder.fit_transform(np.moveaxis(X, 1, -1))[0], expected, atol=1e-4)
    filled = np.moveaxis(coder.reconstruct(np.moveaxis(X, 1, -1)), -1, 1)
    assert_allclose(filled.ravel(), matrix @ expected, atol=1e-4)


@pytest.mark.parametrize("boundary", ["zero", "circular"])
def test_the_threshold_algorithm_is_one_soft_threshold_across_tiles(boundary, rng, monkeypatch):
    monkeypatch.setattr("sklearn_csc._models.sparse.coding._TILE_CODES", 100)
    atoms, X = random_atoms(rng, 3, 1, 4, 5), rng.standard_normal((2, 70, 29))
    coder = ConvSparseCoder(
        dictionary=atoms[:, 0], beta=1, algorithm="threshold", boundary=boundary, **PLAIN
    )
    responses = np.array([correlate(x[None], atoms, boundary) for x in X])
    assert_allclose(coder.fit(X).encode(X), responses - responses.clip(-1, 1), atol=1e-12)
    assert np.std(coder.reconstruct(X) - X) < np.std(X)


@pytest.mark.parametrize(
    ("shape", "atom"), [((5000,), (17,)), ((700, 30), (4, 5)), ((200, 210), (4, 3))]
)
@pytest.mark.parametrize("boundary", ["zero", "circular"])
def test_tiles_of_a_huge_sample_leave_no_seams(shape, atom, boundary, rng, monkeypatch):
    X = rng.standard_normal((1, *shape))
    atoms = random_atoms(rng, 3, *atom)
    coder = ConvSparseCoder(dictionary=atoms, beta=0.7, tol=1e-7, boundary=boundary, **PLAIN).fit(X)

    def objective():
        maps = coder.encode(X)
        return np.sum((X - coder.decode(maps)) ** 2) / 2 + coder.beta_ * abs(maps).sum()

    whole = objective()
    monkeypatch.setattr("sklearn_csc._ops.pieces.PIECE_VALUES", 100)
    assert objective() == pytest.approx(whole, rel=1e-5)


def test_rows_maps_and_pools_agree(rng):
    atoms, X = random_atoms(rng, 3, 1, 4, 5), rng.standard_normal((4, 11, 13))
    coder = ConvSparseCoder(dictionary=atoms[:, 0], beta=1, **PLAIN).fit(X)
    maps = coder.encode(X)
    expected = np.array([convolve(z, atoms)[0] for z in maps])
    assert_array_equal(coder.transform(X), maps.reshape(4, -1))
    rows = coder.set_params(sparse_output=True).transform(X)
    assert_array_equal(rows.toarray(), maps.reshape(4, -1))
    for signals in (
        coder.decode(maps),
        coder.inverse_transform(rows),
        coder.inverse_transform(rows.toarray()),
        coder.reconstruct(X),
    ):
        assert_allclose(signals, expected, atol=1e-12)
    for name, pool in (("mean", np.mean), ("max", np.max)):
        pooled = coder.set_params(sparse_output=False, pooling=name).transform(X)
        assert_allclose(pooled, pool(abs(maps), axis=(2, 3)))
    with pytest.raises(ValueError, match="spatial_shape"):
        coder.set_params(pooling=None).inverse_transform(rows[:, :30])


@pytest.mark.parametrize("spoil", ["nothing", "offset", "drift", "gaps", "spike", "unit"])
def test_events_survive_raw_data(recording, spoil):
    x, peaks = recording
    t = np.arange(len(x))
    spoilt = {
        "nothing": x,
        "offset": x + 1000,
        "drift": x + 5 * np.sin(t / 700) + t / 200,
        "gaps": np.where((t % 190 > 170) | (t % 41 == 0), np.nan, x),
        "spike": x + 100 * (t == peaks[7] + 70),
        "unit": (x * 1e-13).astype(np.float32),
    }[spoil]
    clean, coder = (
        ConvSparseCoder(1, 60, nan_policy="omit", random_state=0).fit([s]) for s in (x, spoilt)
    )
    assert_allclose(coder.find_events([spoilt]).position[:, 0], peaks, atol=1)
    assert recovery(clean.components_, coder.components_) > 0.995
    assert coder.beta_ == pytest.approx(clean.beta_ * (1e-13 if spoil == "unit" else 1), rel=0.05)


def test_events_give_the_sample_atom_peak_and_amplitude(rng):
    atoms, codes = random_atoms(rng, 2, 1, 7, 8), np.zeros((3, 2, 40, 50))
    codes[0, 1, 10, 12], codes[2, 0, 20, 30], codes[2, 1, 24, 35] = 2, -3, 2.5
    X = np.array([convolve(z, atoms)[0] for z in codes])
    events = ConvSparseCoder(dictionary=atoms[:, 0], beta=0.05, **PLAIN).fit(X).find_events(X)
    order = np.argsort(events.amplitude)
    assert_array_equal(events.sample[order], [2, 0, 2])
    assert_array_equal(events.atom[order], [0, 1, 1])
    assert_allclose(events.amplitude[order], [-3, 2, 2.5], atol=0.02)
    assert tuple(events.position[0]) == np.unravel_index(abs(X[0]).argmax(), (40, 50))


@pytest.mark.parametrize("algorithm", ["lasso", "threshold"])
@pytest.mark.parametrize("shift", [0, 1, 15])
def test_a_wide_blob_is_one_event_even_where_it_wraps(algorithm, shift):
    def blob(size, width):
        bump = np.exp(-((np.arange(size) - size // 2) ** 2) / width)
        return np.outer(bump, bump)

    X = np.roll(blob(30, 8), 15 + shift, (0, 1))[None]
    options = {"algorithm": algorithm, "boundary": "circular", "baseline": None}
    events = ConvSparseCoder(dictionary=[blob(11, 6)], beta=0.2, **options).fit(X).find_events(X)
    assert_allclose((events.position - shift + 15) % 30, [[15, 15]], atol=1)


def test_gaps_are_filled(recording):
    x, peaks = recording
    gappy = x + 50
    gappy[peaks[::4]] = gappy[peaks[::4] + 1] = gappy[20:50] = gappy[::7] = np.nan
    filled = (
        ConvSparseCoder(1, 60, beta=0.03, nan_policy="omit", random_state=0)
        .fit([gappy])
        .reconstruct([gappy])[0]
    )
    seen = np.flatnonzero(~np.isnan(gappy))
    joined = np.interp(peaks[::4], seen, x[seen])
    assert np.std(filled - 50 - x) < 0.04
    assert np.mean(abs(filled[peaks[::4]] - 50 - x[peaks[::4]])) < np.mean(
        abs(joined - x[peaks[::4]])
    )


def test_score_is_the_share_of_hidden_energy_that_a_dense_lasso_predicts(rng):
    atoms = random_atoms(rng, 2, 1, 8)
    X = planted(rng, atoms, 3, (90,), 0.05, noise=0.05)[0][:, 0]
    hidden, matrix = np.random.default_rng(0).permutation(90) < 9, dense_dictionary(atoms, (90,))
    lasso = Lasso(0.1 / 81, fit_intercept=False, tol=1e-12, max_iter=10**6)
    predicted = lasso.fit(matrix[~hidden], X[:, ~hidden].T).predict(matrix[hidden]).T
    expected = 1 - np.sum((X[:, hidden] - predicted) ** 2) / np.sum(X[:, hidden] ** 2)
    coder = ConvSparseCoder(dictionary=atoms[:, 0], beta=0.1, tol=1e-10, **PLAIN)
    assert coder.fit(X).score(X) == pytest.approx(expected, abs=1e-5)


def test_score_prefers_a_middling_beta(rng):
    atoms = random_atoms(rng, 3, 1, 16)
    X = planted(rng, atoms, 8, (800,), noise=0.15)[0][:, 0]
    scores = [
        ConvSparseCoder(dictionary=atoms[:, 0], beta=b).fit(X).score(X) for b in (0.005, 0.12, 0.7)
    ]
    assert np.argmax(scores) == 1


def test_partial_fit_learns_from_a_stream_with_a_frozen_scale(rng):
    atoms = random_atoms(rng, 2, 1, 12)
    X = planted(rng, atoms, 200, (400,), 0.01)[0][:, 0]
    start = atoms[:, 0] + 0.25 * rng.standard_normal((2, 12))
    coder = ConvSparseCoder(dict_init=start, max_iter=1, random_state=0).partial_fit(X[:2])
    beta, before = coder.beta_, recovery(atoms[:, 0], coder.components_)
    for batch in np.split(X[2:], 33):
        coder.partial_fit(batch)
    assert coder.beta_ == beta
    assert recovery(atoms[:, 0], coder.components_) > max(0.98, before)


def test_defaults_learn_oriented_atoms_from_a_raw_photo():
    atoms = ConvSparseCoder(random_state=0).fit([data.camera()[60:316, 150:406]]).components_
    slopes = np.stack(np.gradient(atoms, axis=(1, 2)), axis=-1).reshape(32, -1, 2)
    low, high = np.linalg.eigvalsh(slopes.swapaxes(1, 2) @ slopes).T
    assert np.median(high / low) > 2.5


def test_warnings_carry_numbers_and_names(rng):
    atoms, X = random_atoms(rng, 6, 9), rng.standard_normal((2, 200))
    with pytest.warns(ConvergenceWarning, match=r"gap of \d.*tol=1.00e-09"):
        ConvSparseCoder(dictionary=atoms, tol=1e-9, max_iter=1).fit_transform(X)
    with pytest.warns(UserWarning, match="beta=50 leaves every code zero"):
        ConvSparseCoder(2, beta=50).fit(X)


def test_spams_start_names_the_extra(rng, monkeypatch):
    monkeypatch.setitem(sys.modules, "spams", None)
    with pytest.raises(ImportError, match=r"\[spams\]"):
        ConvSparseCoder(dict_init="spams").fit(rng.random((3, 50)))
