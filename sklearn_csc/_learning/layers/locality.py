"""How much of their own the cells of an image's features should keep."""

import numpy as np

from ..._models.layered.network import Network
from ..._models.layered.pursuits import LayeredCoder
from ..._ops.threads import run_serially

_LEAST = 0.25  # so that no place is lost altogether
_POSITIONS = 1 << 17
_MIN_SAMPLES = 8


def measure_locality(coder: LayeredCoder, batches: list[np.ndarray]) -> float:
    """The spread of a sample's cells beside that of the samples, in the first layer, up to 1.

    The cells of a texture differ by chance alone, and would drown what they have in common.
    """
    n_samples, n_positions = sum(map(len, batches)), sum(batch[:, 0].size for batch in batches)
    if n_samples < _MIN_SAMPLES:
        return 1.0
    count = max(_MIN_SAMPLES, _POSITIONS * n_samples // n_positions)
    [pooling], layer = coder.poolings, coder.network.layers[0]
    first = coder._replace(network=Network([layer]), summaries=None, poses=coder.poses[:1])
    first = first._replace(pursuit="thresholding", poolings=[pooling._replace(evening=0.0)])
    step = max(1, n_samples // count)
    parts = [batch[::step] for batch in batches[:: step if len(batches) > count else 1]]
    rows = np.vstack([first.features(part, run_serially)[0] for part in parts])
    cells = rows.reshape(len(rows), -1, pooling.grids[0] ** (batches[0].ndim - 2))
    within, between = cells.var(axis=2).mean(), cells.mean(axis=2).var(axis=0).mean()
    return 1.0 if within >= between else max(_LEAST, round(float(within / between) ** 0.5, 2))
