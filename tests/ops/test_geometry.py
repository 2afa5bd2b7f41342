import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import ndimage

from sklearn_csc._ops.geometry import window_peaks


@given(
    st.lists(st.tuples(st.integers(1, 12), st.integers(0, 8)), min_size=1, max_size=3),
    st.booleans(),
)
def test_window_peaks_equal_ndimage(axes, wraps):
    shape, window = zip(*[(length, 2 * radius + 1) for length, radius in axes], strict=True)
    values = np.random.default_rng(0).integers(1000, size=(2, *shape))
    expected = ndimage.maximum_filter(values, (1, *window), mode="wrap" if wraps else "constant")
    assert_array_equal(window_peaks(values, window, wraps), expected)
