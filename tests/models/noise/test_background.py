import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import signal

from sklearn_csc._models.noise.background import measure_whitener


@pytest.fixture
def background(rng):
    """Two correlated channels in other units, with hum and more power at low frequencies."""
    sources = signal.lfilter([1], [1, -0.9], rng.standard_normal((2, 30_000)))
    return ([[1, 0], [800, 600]] @ (sources + 20 * np.sin(np.arange(30_000) + np.c_[0:2])))[None]


def test_a_whitened_background_is_even(background):
    whitener = measure_whitener([background], 200)
    whitened = whitener.whiten(background, np.zeros(background.shape, bool))[0, :, :30_000]
    assert_allclose(np.cov(whitened), np.eye(2), atol=0.2)
    frequencies, powers = signal.welch(whitened[0], nperseg=128)
    assert powers.max() < 2.5 * np.median(powers[frequencies < 0.06])


def test_gaps_and_ends_give_no_jolt(background):
    whitener, missing = measure_whitener([background], 200), np.zeros(background.shape, bool)
    missing[..., 5000:5300] = missing[..., 9000::97] = True
    whitened = whitener.whiten(np.where(missing, 0, background), missing)
    assert_allclose(np.isnan(whitened[..., :30_000]), missing)
    assert np.nanmax(abs(whitened)) < 6


def test_atoms_are_whitened_by_a_full_convolution_and_come_back(background, rng):
    whitener, atoms = measure_whitener([background], 60), rng.standard_normal((3, 2, 60))
    expected = signal.convolve(whitener.mixing @ atoms, whitener.taps[None, None])
    assert_allclose(whitener.forward(atoms), expected, atol=1e-9)
    assert_allclose(whitener.unwhiten(expected), atoms, atol=1e-6)
