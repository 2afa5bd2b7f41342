"""Small random changes of position and size, which leave a sample's label as it is."""

import numpy as np
from scipy import ndimage

_BENT = 0.5  # of the samples: interpolation blurs them, and sharp ones must be seen too


def warp(
    batch: np.ndarray, max_shift: float, wraps: bool, shifts_all: bool, rng: np.random.Generator
) -> np.ndarray:
    """Shift, stretch and shear some of these floats, each by up to ``max_shift`` of an axis."""
    sizes, rank, warped = np.array(batch.shape[2:]), batch.ndim - 2, batch.copy()
    reach, centre = (max_shift * sizes).astype(int), (sizes - 1) / 2
    mode, is_bent = "grid-wrap" if wraps else "nearest", rng.random(len(batch)) < _BENT
    for row in np.flatnonzero((is_bent | shifts_all) & reach.any()):
        bend = rng.uniform(-1, 1, (rank, rank)) * np.outer(reach, (reach > 0) * 2 / sizes)
        bend *= is_bent[row]
        offset = rng.integers(-reach, reach + 1) - bend @ centre
        for plane, out in zip(batch[row], warped[row], strict=True):
            ndimage.affine_transform(
                plane, np.eye(rank) + bend, offset, output=out, order=1, mode=mode
            )
    return warped
