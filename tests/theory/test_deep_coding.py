import numpy as np
import pytest
from reference import dense_dictionary

from sklearn_csc import theory
from sklearn_csc.datasets import make_layered_signals


@pytest.fixture(scope="module")
def data():
    return make_layered_signals(3, 512, noise_std=0.05, random_state=0)


@pytest.mark.parametrize(
    ("limits", "errors", "feasible"),
    [
        ((4, 1), [1.3, 0], True),
        ((4, 1), [0.1, 0], False),
        ((2, 3), [0, 0], False),
        ((12, 2), [1.0, 2.0], True),
    ],
)
def test_the_report_matches_dense_matrices(data, limits, errors, feasible):
    answer = theory.solve_dcp(data.dictionaries, data.X, limits, errors, stride=data.stride)
    above, layers = data.X[:, None], [data.dictionaries[0][:, None], data.dictionaries[1]]
    for i, (atoms, stride, codes) in enumerate(zip(layers, data.stride, answer.codes, strict=True)):
        D = dense_dictionary(atoms, above.shape[2:], "circular", stride)
        measured = np.linalg.norm(above.reshape(3, -1) - codes.reshape(3, -1) @ D.T, axis=1)
        np.testing.assert_allclose(answer.errors[:, i], measured, atol=1e-12)
        np.testing.assert_array_equal(answer.meets_error[:, i], measured <= errors[i] + 1e-12)
        counts = [theory.stripe_sparsity(maps, atoms.shape[2], stride) for maps in codes]
        np.testing.assert_array_equal(answer.stripe_sparsity[:, i], counts)
        assert max(counts) <= limits[i]
        above = codes
    assert answer.meets_error[:, 1].all()
    assert answer.feasible.tolist() == [feasible] * 3


def test_float32_stays_float32(data):
    X = data.clean.astype(np.float32)
    answer = theory.solve_dcp(data.dictionaries, X, (4, 1), stride=data.stride)
    assert answer.feasible.all()
    assert answer.codes[0].dtype == np.float32
    np.testing.assert_allclose(answer.codes[1], data.codes[1], atol=1e-5)


def test_three_layers_with_atoms_of_any_norm():
    data = make_layered_signals(
        3,
        n_components=(8, 4, 2),
        atom_size=(32, 4, 4),
        stride=(16, 4, 4),
        stripe_sparsity=(6, 2, 1),
        atom_nonzeros=(None, 3, 2),
        max_coherence=(0.02, 0.1, 0.1),
        random_state=0,
    )
    doubled = [2 * atoms for atoms in data.dictionaries]
    answer = theory.solve_dcp(doubled, data.X, (6, 2, 1), stride=data.stride)
    np.testing.assert_allclose(8 * answer.codes[2], data.codes[2], atol=1e-9)


def test_silence_has_zero_codes(data):
    answer = theory.solve_dcp(data.dictionaries, np.zeros((1, 512)), 1, stride=data.stride)
    assert answer.feasible.all()
    assert not answer.codes[0].any()


@pytest.mark.parametrize(
    ("length", "limits", "error", "message"),
    [(500, 1, 0, "multiple"), (512, 0, 0, "max_stripe_nonzeros"), (512, 1, -1, "max_error")],
)
def test_bad_input_names_the_cause(data, length, limits, error, message):
    with pytest.raises(ValueError, match=message):
        theory.solve_dcp(data.dictionaries, data.X[:, :length], limits, error, stride=data.stride)
