import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import baseline

from sklearn_csc._ops.baseline import baseline_reach, split_raw


@pytest.mark.parametrize("boundary", ["zero", "circular"])
@pytest.mark.parametrize(
    ("shape", "atom"),
    [
        ((200,), (7,)),
        ((30,), (7,)),
        ((40, 33), (4, 3)),
        ((40, 9), (5, 4)),
        ((14, 15, 16), (3, 2, 4)),
    ],
)
def test_the_baseline_equals_running_means_by_ndimage(shape, atom, boundary, rng):
    signals = 50 + rng.standard_normal((2, 2, *shape)).cumsum(axis=2)
    detail, slow = split_raw(signals, atom, boundary, "auto")
    assert_allclose(slow, [baseline(sample, atom, boundary) for sample in signals], atol=1e-10)
    assert_allclose(detail + slow, signals)


def test_a_ramp_is_all_baseline():
    ramp = np.add.outer(3.0 * np.arange(40), -np.arange(50))[None, None]
    assert_allclose(split_raw(ramp, (4, 5), "zero", "auto")[0], 0, atol=1e-10)


def test_a_value_moves_the_baseline_within_its_reach_only(rng):
    signals = rng.standard_normal((1, 1, 400))
    nudged = signals + (np.arange(400) == 200)
    before, after = (split_raw(x, (8,), "zero", "auto")[1] for x in (signals, nudged))
    distances = abs(np.flatnonzero(abs(after - before) > 1e-12) - 200)
    assert 8 < distances.max() <= baseline_reach((8,))[0]
