"""Each guarantee on 300 planted cases that meet its condition: 100 of one layer, 200 of two."""

from functools import cache, partial

import numpy as np
import pytest
from reference import dense_dictionary, random_atoms
from scipy.optimize import linprog
from sklearn.exceptions import NotFittedError

from sklearn_csc import ConvSparseCoder, LayeredThresholdingTransformer, theory
from sklearn_csc.datasets import make_layered_signals, make_sparse_signals
from sklearn_csc.theory import CodeProfile

ONE_LAYER = {"n_components": 2, "stride": 1, "atom_nonzeros": None, "stripe_sparsity": 2}
SETTINGS = {
    "line": ONE_LAYER | {"shape": 384, "atom_size": 64, "max_coherence": 0.17},
    "colour": ONE_LAYER
    | {"shape": (24, 24), "atom_size": 6, "stride": 2, "max_coherence": 0.12}
    | {"n_channels": 3, "channel_axis": -1},
    "two layers": {"shape": 512},
    "two crowded layers": {
        "shape": 384,
        "n_components": (12, 2),
        "atom_size": (32, 12),
        "stride": (16, 6),
        "stripe_sparsity": (8, 2),
        "atom_nonzeros": (None, 8),
        "max_coherence": (0.001, 0.125),
    },
    "two layers of images": {
        "shape": (32, 32),
        "atom_size": (8, 2),
        "stride": (4, 2),
        "max_coherence": (0.01, 0.25),
        "stripe_sparsity": (6, 1),
    },
    "two layers, loud": {"shape": 512, "amplitude_range": (10, 11)},
}
settings = pytest.mark.parametrize("name", SETTINGS)


@cache
def planted(name, positive=False):
    """Five dictionaries with ten signals each, and noise of unit deviation."""
    first = 5 * list(SETTINGS).index(name)
    options = SETTINGS[name] | {"positive": positive, "noise_std": 1}
    cases = [make_layered_signals(**options, random_state=first + i) for i in range(5)]
    for data in cases:
        data.layout = {"stride": data.stride, "channel_axis": options.get("channel_axis")}
    return cases


def layered(data, beta, **parameters):
    options = {"beta_scale": "absolute", "baseline": None, "boundary": "circular"} | parameters
    model = LayeredThresholdingTransformer(
        dictionaries=data.dictionaries, beta=beta, **data.layout, **options
    )
    return model.fit(data.clean)


def loudest_certified(certify, data, **options):
    """Noise within a factor of 1.5 of the most that is certified, and its certificate."""
    for level in 0.3 / 1.5 ** np.arange(20):
        noise = level * data.noise
        if certificate := certify(data.dictionaries, data.codes, noise, **data.layout, **options):
            return noise, certificate
    pytest.fail(str(certificate))


def assert_within_bounds(certificate, data, found):
    patches = [atoms.shape[2:] for atoms in data.dictionaries[1:]] + [1]
    for record, true, codes, patch in zip(certificate, data.codes, found, patches, strict=True):
        assert not codes[true == 0].any()
        assert not record.exact_support or codes[true != 0].all()
        assert np.abs(codes - true).max() <= record.entry_bound * (1 + 1e-6)
        worst = max(theory.patch_norm(error, patch) for error in codes - true)
        assert worst <= record.error_bound * (1 + 1e-6)


@settings
@pytest.mark.parametrize("threshold", ["hard", "soft", "nonnegative"])
def test_thresholding_guarantee(name, threshold):
    for data in planted(name, positive=threshold == "nonnegative"):
        noise, chosen = loudest_certified(theory.certify_thresholding, data, threshold=threshold)
        low, high = chosen[-1].beta_interval
        for last in (chosen.beta[-1], low + 1e-9, high - 1e-9):
            model = layered(data, [*chosen.beta[:-1], last], threshold=threshold)
            certificate = theory.certify_thresholding(model, data.codes, noise)
            assert certificate
            assert_within_bounds(certificate, data, model.encode(data.clean + noise))


@settings
@pytest.mark.parametrize("level", [0, 0.9, 1.5])
def test_basis_pursuit_guarantee(name, level):
    """The noise is such that the last bound is ``level`` times the smallest amplitude."""
    for data in planted(name):
        certify = partial(
            theory.certify_basis_pursuit, data.dictionaries, data.codes, **data.layout
        )
        smallest = np.abs(data.codes[-1][data.codes[-1] != 0]).min()
        noise = data.noise * level * smallest / certify(data.noise)[-1].entry_bound
        chosen = certify(noise)
        assert chosen[-1].exact_support == (level < 1)
        model = layered(data, chosen.beta, pursuit="basis_pursuit", tol=1e-9)
        certificate = theory.certify_basis_pursuit(model, data.codes, noise)
        assert certificate
        assert level > 0 or certificate[-1].error_bound < 0.01 * np.abs(data.codes[-1]).max()
        assert_within_bounds(certificate, data, model.encode(data.clean + noise))


@settings
def test_uniqueness_guarantee(name):
    """Started from the signal alone, the solver meets the constraints only at the true codes."""
    for data in planted(name):
        limits = SETTINGS[name].get("stripe_sparsity", (4, 1))
        assert theory.certify_uniqueness(data.dictionaries, limits, **data.layout)
        answer = theory.solve_dcp(data.dictionaries, data.clean, limits, **data.layout)
        assert answer.feasible.all()
        for codes, true in zip(answer.codes, data.codes, strict=True):
            np.testing.assert_array_equal(codes != 0, true != 0)
            np.testing.assert_allclose(codes, true, atol=1e-8)


@settings
def test_stability_guarantee(name):
    for data, level in zip(planted(name), [0.001, 0.003, 0.01, 0.02, 0.03], strict=True):
        limits = SETTINGS[name].get("stripe_sparsity", (4, 1))
        norms = np.linalg.norm(data.noise.reshape(10, -1), axis=1)
        error = level * norms.mean()
        X = data.clean + (data.noise.T * error / norms).T
        certificate = theory.certify_stability(data.dictionaries, limits, error, **data.layout)
        answer = theory.solve_dcp(data.dictionaries, X, limits, error, **data.layout)
        assert answer.feasible.all()
        for record, codes, true in zip(certificate, answer.codes, data.codes, strict=True):
            assert (
                np.linalg.norm((codes - true).reshape(10, -1), axis=1).max() <= record.error_bound
            )


def test_a_unique_code_is_also_the_least_in_l1():
    data = make_sparse_signals(3, 128, atom_size=32, max_coherence=0.3, random_state=0)
    assert theory.certify_uniqueness(data.dictionary, data.codes)
    D = dense_dictionary(data.dictionary[:, None], (128,), "circular")
    for x, true in zip(data.X, data.codes, strict=True):
        parts = linprog(np.ones(512), A_eq=np.hstack([D, -D]), b_eq=x).x
        np.testing.assert_allclose(parts[:256] - parts[256:], true.ravel(), atol=1e-6)


def test_two_codes_of_one_signal_are_not_certified():
    block = np.kron([[1, 1], [1, -1]], [[1, 1], [1, -1]])
    atoms = np.vstack([np.eye(4), block / 2])  # two spikes are two Hadamard atoms
    np.testing.assert_allclose(atoms[0] + atoms[2], atoms[4] + atoms[5])
    assert theory.certify_uniqueness(atoms, 1, stride=4)
    assert not theory.certify_uniqueness(atoms, 2, stride=4)


def test_figures_follow_the_formulas():
    pair = np.array([[1, 0], [0.1, 0.99**0.5]])
    layers, options = [pair, pair[:, :, None]], {"stride": [2, 1]}
    codes, mu = CodeProfile(2, (1, 1.2)), 0.1
    hard = theory.certify_thresholding(layers, codes, 0.01, threshold="hard", **options)
    first = 2**0.5 * (0.01 + mu * 1.2)
    assert hard[0].error_bound == pytest.approx(first)
    assert hard[1].beta_interval == pytest.approx((0.24 + first, 1 - 0.12 - first))
    assert hard[1].margin == pytest.approx((1 + 1 / 0.12) / 2 - first / 0.12 - 2)
    soft = theory.certify_thresholding(layers, codes, 0.01, beta=[0.3, "auto"], **options)
    assert soft[0].error_bound == pytest.approx(first + 2**0.5 * 0.3)
    assert "layer 2: not certified, because its stripe sparsity" in str(soft)
    pursuit = theory.certify_basis_pursuit(layers, 2, 0.01, **options)
    assert pursuit.beta == pytest.approx([0.04, 4 * 0.075 * 2**0.5])
    assert pursuit[1].margin == pytest.approx(11 / 3 - 2)
    stable = theory.certify_stability(layers, 2, 0.5, **options)
    assert stable[1].error_bound ** 2 == pytest.approx(4 * 0.25 / (1 - 3 * mu) ** 2)


def assert_refused(certificate, words):
    assert not certificate
    assert "not certified, because" in str(certificate)
    assert words in str(certificate)
    assert certificate[-1].error_bound is None
    with pytest.raises(ValueError, match="not certified"):
        _ = certificate.beta


@pytest.mark.parametrize(
    "certify",
    [
        theory.certify_uniqueness,
        theory.certify_stability,
        theory.certify_thresholding,
        theory.certify_basis_pursuit,
    ],
)
def test_broken_conditions_are_not_certified(certify):
    crowded = make_sparse_signals(2, 256, stripe_sparsity=6, random_state=0)
    assert_refused(certify(crowded.dictionary, crowded.codes), "stripe sparsity 6")
    data = planted("two layers")[0]
    (first, second), layout = data.dictionaries, data.layout
    assert_refused(certify([2 * first, second], data.codes, **layout), "unit norm")
    assert_refused(certify([first, -second], data.codes, **layout), "synthesise")
    assert_refused(certify(layered(data, 0.1, boundary="zero"), CodeProfile(1, (1, 1))), "edges")
    pooled = LayeredThresholdingTransformer((2, 2), 4, link="pool", max_iter=1, random_state=0).fit(
        data.X
    )
    assert_refused(certify(pooled, CodeProfile(1, (1, 1))), "pools")


def test_noise_beta_signs_and_baseline_can_break_a_pursuit():
    data = planted("two layers")[0]
    case, layout = (data.dictionaries, data.codes), data.layout
    assert_refused(theory.certify_thresholding(*case, 0.3, **layout), "input error of 0.3")
    assert_refused(
        theory.certify_thresholding(*case, threshold="nonnegative", **layout), "negative"
    )
    assert_refused(theory.certify_basis_pursuit(*case, 0.01, beta=0.03, **layout), "outside")
    assert_refused(theory.certify_thresholding(layered(data, 0.9), data.codes), "outside")
    assert theory.certify_thresholding(layered(data, 0.9), data.codes, beta="auto")
    drifting = layered(data, 0.1, baseline="auto")
    assert_refused(theory.certify_thresholding(drifting, data.codes), "baseline")


@pytest.mark.parametrize("stray", [1e-3, 5.0])
def test_every_atom_s_own_threshold_is_checked(stray):
    data = planted("two layers")[0]
    chosen = theory.certify_thresholding(data.dictionaries, data.codes, **data.layout)
    model = layered(data, chosen.beta)
    model.thresholds_[0][0] = stray  # as training on labels may leave it
    assert not np.array_equal(model.encode(data.clean)[0] != 0, data.codes[0] != 0)
    assert_refused(theory.certify_thresholding(model, data.codes), "outside")


def test_relu_over_mirrored_atoms_is_certified_through_the_plain_ones():
    data = make_sparse_signals(atom_size=64, max_coherence=0.17, random_state=0)
    atoms = np.vstack([data.dictionary, -data.dictionary])
    codes = np.maximum(np.hstack([data.codes, -data.codes]), 0)
    assert_refused(theory.certify_thresholding(atoms, codes), "coherence of 1")
    (beta,) = theory.certify_thresholding(atoms, codes, threshold="nonnegative").beta
    coder = ConvSparseCoder(
        dictionary=atoms, algorithm="threshold", positive=True, beta=beta, beta_scale="absolute"
    )
    coder.set_params(boundary="circular", baseline=None).fit(data.X)
    assert theory.certify_thresholding(coder, codes)
    np.testing.assert_array_equal(coder.encode(data.X) > 0, codes > 0)


def test_a_zero_boundary_is_certified_for_codes_clear_of_the_edges(rng):
    atoms, codes = random_atoms(rng, 1, 20), np.zeros((1, 1, 100))
    coder = ConvSparseCoder(dictionary=atoms, algorithm="threshold", baseline=None)
    coder.fit(rng.standard_normal((1, 100)))
    codes[..., [10, 90]] = 1
    assert theory.certify_thresholding(coder, codes, beta="auto")
    for shift in (-1, 1):
        moved = np.roll(codes, shift)
        assert_refused(theory.certify_thresholding(coder, moved, beta="auto"), "edges")


def test_bad_input_names_the_cause(rng):
    atoms = random_atoms(rng, 2, 9)
    with pytest.raises(NotFittedError):
        theory.certify_uniqueness(ConvSparseCoder(), 1)
    for arguments, message in [
        ((1,), "amplitudes"),
        (([1, 1],), "one for each layer"),
        ((np.ones((3, 30)),), "3 maps"),
        ((np.zeros((2, 30)),), "all zero"),
        ((CodeProfile(1, (2, 1)),), "amplitude_range"),
        ((CodeProfile(1, (1, 1)), -1), "noise"),
    ]:
        with pytest.raises(ValueError, match=message):
            theory.certify_thresholding(atoms, *arguments)
