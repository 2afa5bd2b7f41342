"""Sharp samples to learn a regulariser from, when there are only blurred ones."""

import numpy as np

from ..._models.flow.running import BatchDenoiser
from ..._models.restoring.optics import Optics
from ..._models.restoring.restorer import BatchRestorer
from ..._ops.threads import Runner

_MIN_HALVED = 16  # positions along an axis


def _halve(signals: np.ndarray, optics: Optics) -> np.ndarray:
    for axis, size in enumerate(optics.psf.shape, start=2):
        if size > 1 and (length := signals.shape[axis]) >= _MIN_HALVED:
            even, odd = (signals.take(range(first, length // 2 * 2, 2), axis) for first in (0, 1))
            signals = even / 2 + odd / 2
    return signals


def sharp_stand_in(
    batch: np.ndarray, denoiser: BatchDenoiser, optics: Optics, run: Runner
) -> np.ndarray:
    """A rough restoration at half its size, where its edges are as crisp as real ones.

    A flow that learns from the blurred samples keeps its results blurred. A second turn, from the
    learned flow's restoration, teaches it its own ringing.
    """
    return _halve(BatchRestorer(denoiser, optics).last_iterates(batch, run)[0], optics)
