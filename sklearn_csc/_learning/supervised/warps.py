"""Small random changes of position and size, which leave a sample's label as it is."""

import numpy as np
from scipy import ndimage

_MOVED = 0.5  # of the samples; where data is aligned, the alignment is worth learning too


def warp(batch: np.ndarray, max_shift: float, wraps: bool, rng: np.random.Generator) -> np.ndarray:
    """Shift, stretch and shear some of these floats, each by up to ``max_shift`` of an axis."""
    sizes, rank, warped = np.array(batch.shape[2:]), batch.ndim - 2, batch.copy()
    reach, centre = (max_shift * sizes).astype(int), (sizes - 1) / 2
    mode = "grid-wrap" if wraps else "nearest"
    for row in np.flatnonzero(rng.random(len(batch)) < _MOVED * reach.any()):
        bend = rng.uniform(-1, 1, (rank, rank)) * np.outer(reach, (reach > 0) * 2 / sizes)
        offset = rng.integers(-reach, reach + 1) - bend @ centre
        for plane, out in zip(batch[row], warped[row], strict=True):
            ndimage.affine_transform(
                plane, np.eye(rank) + bend, offset, output=out, order=1, mode=mode
            )
    return warped
