import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from sklearn_csc._models.noise.prediction import predict_gaps

T = np.arange(300_000)


def test_tones_go_on_through_gaps_in_every_tile():
    tones = 1e6 + np.sin(T / 3) + np.sin(T / 11)
    missing = (T % 7001 < 30) | (T[::-1] < 5)
    filled = predict_gaps(np.where(missing, np.nan, tones)[None, None], missing[None, None])[0, 0]
    assert_array_equal(filled[~missing], tones[~missing])
    assert_allclose(filled - 1e6, tones - 1e6, atol=0.05)


def test_a_lost_stretch_of_one_lead_comes_from_the_others(rng):
    pair = rng.standard_normal((2, 4000))
    leads, missing = np.vstack([pair, pair[0] - 2 * pair[1]])[None], np.zeros((1, 3, 4000), bool)
    missing[0, 2, 1000:1200] = True
    assert np.std((predict_gaps(leads * ~missing, missing) - leads)[missing]) < 0.3


@pytest.mark.parametrize(
    "line", [np.ones(2000), T[:2000] / 1.0, np.sin(T[:2000] / 400), np.ones(3)]
)
def test_degenerate_lines_stay_in_their_range(line):
    missing = abs(np.arange(len(line)) - len(line) // 2) <= len(line) // 4
    filled = predict_gaps(line[None, None], missing[None, None])
    assert abs(filled - line).max() <= np.ptp(line)
