import numpy as np
import pytest
from reference import convolve, dense_dictionary

from sklearn_csc import theory
from sklearn_csc.datasets import make_layered_signals, make_sparse_signals


@pytest.mark.parametrize("shape", [(200,), (24, 30), (12, 10, 9)])
@pytest.mark.parametrize("sparsity", [1, 3])
def test_one_layer_is_what_was_asked_for(shape, sparsity):
    data = make_sparse_signals(
        3,
        shape,
        atom_size=4,
        stripe_sparsity=sparsity,
        amplitude_range=(2, 3),
        noise_std=0.1,
        n_channels=2,
        channel_axis=-1,
        random_state=0,
    )
    atoms = np.moveaxis(data.dictionary, -1, 1)
    np.testing.assert_allclose(np.linalg.norm(atoms.reshape(2, -1), axis=1), 1)
    for clean, maps in zip(data.clean, data.codes, strict=True):
        expected = convolve(maps, atoms, "circular")
        np.testing.assert_allclose(np.moveaxis(clean, -1, 0), expected, atol=1e-12)
        assert theory.stripe_sparsity(maps, 4) == sparsity
    values = data.codes[data.codes != 0]
    assert np.all((np.abs(values) >= 2) & (np.abs(values) <= 3))
    assert values.min() < 0 < values.max()
    assert np.std(data.X - data.clean) == pytest.approx(0.1, rel=0.1)


def test_layers_synthesise_each_other_within_their_limits():
    data = make_layered_signals(4, 512, random_state=0)
    above = data.X[:, None]
    atoms = [data.dictionaries[0][:, None], data.dictionaries[1]]
    for layer, codes, stride, sparsity, coherence in zip(
        atoms, data.codes, data.stride, (4, 1), (0.02, 0.25), strict=True
    ):
        D = dense_dictionary(layer, above.shape[2:], "circular", stride)
        np.testing.assert_allclose(codes.reshape(4, -1) @ D.T, above.reshape(4, -1), atol=1e-12)
        assert np.abs(D.T @ D - np.eye(D.shape[1])).max() <= coherence + 1e-9
        assert all(0 < theory.stripe_sparsity(z, layer.shape[2], stride) <= sparsity for z in codes)
        above = codes


@pytest.mark.parametrize("seed", range(10))
def test_the_default_two_layers_are_certified(seed):
    data = make_layered_signals(noise_std=0.001, random_state=seed)
    case, stride = (data.dictionaries, data.codes), data.stride
    assert theory.certify_uniqueness(*case, stride=stride)
    for certify in (
        theory.certify_stability,
        theory.certify_thresholding,
        theory.certify_basis_pursuit,
    ):
        assert certify(*case, data.noise, stride=stride)


def test_positive_codes_at_every_layer():
    data = make_layered_signals(2, positive=True, random_state=0)
    assert all(codes.min() == 0 < codes.max() for codes in data.codes)


def test_the_seed_fixes_the_clean_signals():
    quiet, noisy = (make_sparse_signals(noise_std=std, random_state=3) for std in (0, 1))
    np.testing.assert_array_equal(quiet.X, noisy.clean)
    assert not np.array_equal(quiet.X, make_sparse_signals(random_state=4).X)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"shape": 1000}, "multiple of stride"),
        ({"shape": (64,) * 4}, "1 to 3 axes"),
        ({"stride": (16, 4, 2)}, "stride"),
        ({"atom_size": [(3, 3), 8]}, "spatial axes"),
        ({"amplitude_range": (2, 1)}, "amplitude_range"),
        ({"noise_std": -1}, "noise_std"),
        ({"n_channels": 3}, "channel_axis"),
        ({"stripe_sparsity": (4, None)}, "last layer"),
        ({"stripe_sparsity": 1, "atom_nonzeros": None, "max_coherence": None}, "already exceeds"),
        ({"atom_nonzeros": 1000}, "atom_nonzeros"),
        ({"stride": 1}, "max_coherence"),
    ],
)
def test_impossible_requests_name_the_cause(parameters, message):
    with pytest.raises(ValueError, match=message):
        make_layered_signals(1, **parameters, random_state=0)
