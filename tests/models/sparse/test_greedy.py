import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import dense_dictionary, random_atoms
from scipy import ndimage
from sklearn.linear_model import orthogonal_mp

from sklearn_csc import ConvSparseCoder, datasets, theory
from sklearn_csc._models.sparse import greedy
from sklearn_csc._models.sparse.greedy import Limits, solve_greedily
from sklearn_csc._problem.operators import Dictionary


def omp(atoms, **parameters):
    options = {"boundary": "circular", "baseline": None} | parameters
    return ConvSparseCoder(dictionary=atoms, algorithm="omp", **options)


def fullest_stripe(maps, atom_shape, stride):
    """Count, for each position, the non-zeros whose atoms are less than an atom away from it."""
    sizes = np.array(maps.shape[1:])
    gaps = np.abs(np.argwhere(np.ones(sizes))[:, None] - np.argwhere(maps)[:, 1:])
    return (np.minimum(gaps, sizes - gaps) * stride < atom_shape).all(axis=2).sum(axis=1).max()


@given(st.integers(0, 10**6), st.integers(1, 3), st.sampled_from(["zero", "circular"]))
def test_keeps_the_stripe_limit_and_refits_exactly(seed, rank, boundary):
    rng = np.random.default_rng(seed)
    stride, limit = rng.integers(1, 3, 2).tolist()
    shape = tuple((stride * rng.integers(3, [40, 8, 4][rank - 1], rank)).tolist())
    atoms = random_atoms(rng, 3, 2, *rng.integers(2, 4, rank))
    signals = rng.standard_normal((2, 2, *shape))
    signals[1][rng.random(signals[1].shape) < 0.1] = np.nan
    dictionary = Dictionary(atoms, boundary, stride)
    codes = solve_greedily(dictionary, signals, Limits(limit)).to_maps()
    D = dense_dictionary(atoms, shape, boundary, stride)
    for signal, maps in zip(signals.reshape(2, -1), codes, strict=True):
        assert 0 < fullest_stripe(maps, atoms.shape[2:], stride) <= limit
        seen = ~np.isnan(signal)
        best = np.linalg.lstsq(D[seen][:, maps.ravel() != 0], signal[seen])[0]
        np.testing.assert_allclose(maps[maps != 0], best, atol=1e-8)


@pytest.mark.parametrize(
    ("shape", "atom_size", "stripe_sparsity", "max_coherence"),
    [(2000, 48, 2, 0.33), (1500, 64, 3, 0.195), (2000, 128, 5, 0.11), ((48, 48), 8, 2, 0.3)],
)
def test_recovers_certified_codes(shape, atom_size, stripe_sparsity, max_coherence):
    data = datasets.make_sparse_signals(
        50,
        shape,
        atom_size=atom_size,
        stripe_sparsity=stripe_sparsity,
        max_coherence=max_coherence,
        amplitude_range=(0.01, 1),
        random_state=0,
    )
    assert theory.certify_uniqueness(data.dictionary, data.codes)
    for limit in ({"max_stripe_nonzeros": stripe_sparsity}, {"max_error": 0}):
        codes = omp(data.dictionary, **limit).fit(data.X).encode(data.X)
        np.testing.assert_array_equal(codes != 0, data.codes != 0)
        np.testing.assert_allclose(codes, data.codes, atol=1e-9)


@pytest.mark.parametrize("scale", [1e-13, 1, 1e6])
def test_float32_at_any_scale(scale):
    data = datasets.make_sparse_signals(3, atom_size=64, max_coherence=0.2, random_state=0)
    X = (scale * data.X).astype(np.float32)
    codes = omp(data.dictionary, max_stripe_nonzeros=3).fit(X).encode(X)
    assert codes.dtype == np.float32
    np.testing.assert_array_equal(codes != 0, data.codes != 0)
    np.testing.assert_allclose(codes / scale, data.codes, atol=1e-4)


@pytest.mark.parametrize("share", [0.7, 0.3, 0.05])
def test_meets_the_error_with_about_as_few_atoms_as_serial_omp(rng, share):
    atoms, signal = random_atoms(rng, 4, 1, 9), rng.standard_normal(300)
    error, D = share * np.linalg.norm(signal), dense_dictionary(atoms, (300,), "circular")
    codes = omp(atoms[:, 0], max_error=error).fit([signal]).encode([signal]).ravel()
    assert np.linalg.norm(signal - D @ codes) <= error
    serial = orthogonal_mp(D, signal, tol=error**2)
    assert np.count_nonzero(codes) <= 1.1 * np.count_nonzero(serial)


def test_refit_is_exact_for_coherent_atoms(rng):
    atoms = np.exp(-((np.arange(-15, 16) / [[3], [6]]) ** 2))[:, None]
    atoms /= np.linalg.norm(atoms, axis=2, keepdims=True)
    signal = np.convolve(rng.standard_normal(400), atoms[0, 0], "same")
    limits = Limits(error=0.02 * np.linalg.norm(signal))
    codes = solve_greedily(Dictionary(atoms), signal[None, None], limits).to_maps().ravel()
    best = np.linalg.lstsq(dense_dictionary(atoms, (400,))[:, codes != 0], signal)[0]
    np.testing.assert_allclose(codes[codes != 0], best, atol=1e-6)


@pytest.mark.parametrize(("shape", "atom"), [((1501,), (7,)), ((997,), (2,)), ((211, 12), (4, 3))])
def test_stops_only_when_every_position_lies_in_a_full_stripe(rng, shape, atom):
    """Heavy tails make each round touch only a few places of a long signal."""
    signals = rng.standard_t(2, (2, 1, *shape))
    dictionary = Dictionary(random_atoms(rng, 4, 1, *atom), "circular")
    stripe = np.ones(2 * np.array(atom) - 1, int)
    for maps in solve_greedily(dictionary, signals, Limits(2)).to_maps():
        counts = ndimage.correlate(np.count_nonzero(maps, axis=0), stripe, mode="wrap")
        assert counts.max() == 2
        assert ndimage.maximum_filter(counts, stripe.shape, mode="wrap").min() == 2


def test_a_sample_does_not_depend_on_its_batch(rng):
    X = rng.standard_normal((4, 500)) * [[1], [100], [0], [0.01]]
    coder = omp(random_atoms(rng, 3, 12), max_stripe_nonzeros=3, max_error=0.1).fit(X)
    together = coder.encode(X)
    assert not together[2].any()
    np.testing.assert_allclose(together, [coder.encode(x[None])[0] for x in X], atol=1e-9)


@pytest.mark.parametrize("make", [np.ones, lambda n: np.linspace(1, 2, n)])
def test_plateaus_and_slopes_do_not_take_a_round_for_each_atom(monkeypatch, make):
    rounds, choose = [], greedy._choose
    monkeypatch.setattr(greedy, "_choose", lambda *args: rounds.append(1) or choose(*args))
    dictionary = Dictionary(np.full((1, 1, 4), 0.5), "circular")
    codes = solve_greedily(dictionary, make(20_000)[None, None], Limits(2))
    assert len(codes.values) > 2000
    assert len(rounds) < 100


def test_dictionary_learning_finds_planted_atoms():
    data = datasets.make_sparse_signals(8, atom_size=16, stripe_sparsity=1, random_state=0)
    coder = ConvSparseCoder(
        2, 20, algorithm="omp", max_stripe_nonzeros=2, baseline=None, random_state=0
    ).fit(data.X)
    for atom in data.dictionary:
        assert max(np.abs(np.correlate(a, atom, "full")).max() for a in coder.components_) > 0.98
