import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sklearn_csc._ops.tiles import map_tiles, split_tiles


@pytest.mark.parametrize("wraps", [False, True])
@pytest.mark.parametrize("shape", [(5000,), (3, 2000), (300, 203), (72, 9, 88)])
def test_tiles_cover_each_position_once_with_their_halos(shape, wraps):
    numbers = np.arange(np.prod(shape)).reshape(shape)
    counts, padded = np.zeros(shape, int), np.pad(numbers, 4, "wrap")

    def check(part, tile):
        counts[tile.inner] += 1
        assert_array_equal(part[0, 0][tile.kept], numbers[tile.inner])
        assert_array_equal(
            part[0, 0], padded[*(slice(s.start + 4, s.stop + 4) for s in tile.outer)]
        )
        for outer, inner, length in zip(*tile, shape, strict=True):
            assert outer.start % 4 == 0
            if inner != slice(0, length):
                assert outer.start <= inner.start - 3 or (outer.start == 0 and not wraps)
                assert outer.stop >= inner.stop + 3 or (outer.stop == length and not wraps)
        return part.size

    sizes = map_tiles(check, numbers[None, None], split_tiles(shape, 4000, 3, 4, wraps))
    assert max(sizes) <= 1.5 * 4000
    assert (counts == 1).all()
