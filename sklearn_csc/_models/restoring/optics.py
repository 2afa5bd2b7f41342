"""A known blur and block means, and what they mean for the noise."""

import math
from typing import NamedTuple

import numpy as np
from scipy import fft, signal

from ..._ops.geometry import Shape
from ..._problem.blur import Blur

_FAINT = 1e-6  # of a point-spread function's weight


class Optics(NamedTuple):
    """The signals are ``gain`` times the scene, blurred by ``psf`` and averaged over blocks."""

    psf: np.ndarray  # sums to 1
    block: int = 1
    gain: float = 1.0

    @classmethod
    def of(cls, psf: np.ndarray, block: int = 1) -> Optics:
        """Leaves out empty margins, on both sides alike so that the centre stays."""
        for axis, size in enumerate(psf.shape):
            weights = np.abs(np.moveaxis(psf, axis, 0)).reshape(size, -1).sum(axis=1)
            margin = np.count_nonzero(np.cumsum(weights + weights[::-1]) <= _FAINT * weights.sum())
            psf = psf.take(range(margin, size - margin), axis)
        return cls(psf / psf.sum(), block, float(psf.sum()))

    @property
    def is_clear(self) -> bool:
        return self.psf.size == 1 and self.block == 1

    def blur(self, shape: Shape) -> Blur:
        return Blur(self.psf.astype(np.float32), self.block, shape)

    @property
    def coarse_psf(self) -> np.ndarray:
        """About the same blur, on the signals' grid."""
        sums = self.psf
        for axis, size in enumerate(sums.shape):
            sums = np.add.reduceat(sums, np.arange(0, size, self.block), axis)
        return sums

    @property
    def widths(self) -> np.ndarray:
        """The blur's standard deviation along each axis, in positions of the signals."""
        places, weights = (
            np.indices(self.psf.shape).reshape(self.psf.ndim, -1),
            abs(self.psf.flat[:]),
        )
        centres = np.average(places, 1, weights, keepdims=True)
        return np.sqrt(np.average((places - centres) ** 2, 1, weights)) / self.block

    @property
    def clarity(self) -> float:
        """The mean power gain over the signals' frequencies, as a share of the greatest."""
        kernel = signal.convolve(self.psf, np.ones((self.block,) * self.psf.ndim))
        return float(np.square(kernel).sum() / self.block**self.psf.ndim / self._gains().max() ** 2)

    @property
    def least_gain(self) -> float:
        return float(self._gains().min()) * (self.block == 1)

    def _gains(self) -> np.ndarray:
        return np.abs(fft.rfftn(self.psf, [2 * math.ceil(0.75 * n) for n in self.psf.shape]))
