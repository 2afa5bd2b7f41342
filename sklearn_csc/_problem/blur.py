"""What a lens and a sensor do to a scene, and the nearest scene that fits what they gave."""

from functools import cached_property

import numpy as np
from scipy import fft, signal

from .._ops.geometry import Shape
from .._ops.tiles import Box, whole_box
from .solvers import conjugate_gradients

_MAX_STEPS, _TOLERANCE = 30, 0.1  # of conjugate gradients; the next round corrects the rest
_LEAST_SLACK = 1e-6  # of the greatest power gain, which is near what float32 can resolve


def _fast_shape(shape: Shape) -> Shape:
    return tuple(fft.next_fast_len(length, real=True) for length in shape)


def _filter(signals: np.ndarray, spectrum: np.ndarray, shape: Shape) -> np.ndarray:
    """A circular convolution of the signals, padded with zeros to this shape."""
    if spectrum.size == 1:
        return signals * spectrum.real
    spectra = fft.rfftn(signals, shape)
    spectra *= spectrum
    return fft.irfftn(spectra, shape, overwrite_x=True)


class Blur:
    """`scipy.ndimage.convolve` with ``psf``, then means over blocks, to signals of ``shape``.

    Its input is the whole scene that those signals saw, which goes on past their frame.
    """

    def __init__(self, psf: np.ndarray, block: int, shape: Shape) -> None:
        self.block, self.shape = block, shape
        box = np.full((block,) * psf.ndim, block**-psf.ndim, psf.dtype)
        self._kernel = signal.convolve(psf, box, method="direct")
        sizes = list(zip(psf.shape, shape, strict=True))
        self.scene_shape = tuple(block * n + size - 1 for size, n in sizes)
        self.frame: Box = tuple(slice((k - 1) // 2, (k - 1) // 2 + block * n) for k, n in sizes)
        ends = zip(self._kernel.shape, self.scene_shape, strict=True)
        self._seen = tuple(slice(size - 1, length, block) for size, length in ends)
        self._padded = _fast_shape(self.scene_shape) if self._kernel.size > 1 else self.scene_shape
        self._spectrum = fft.rfftn(self._kernel, self._padded if self._kernel.size > 1 else None)

    def forward(self, scenes: np.ndarray) -> np.ndarray:
        return _filter(scenes, self._spectrum, self._padded)[:, :, *self._seen]

    def adjoint(self, signals: np.ndarray) -> np.ndarray:
        spread = np.zeros((*signals.shape[:2], *self._padded), signals.dtype)
        spread[:, :, *self._seen] = signals
        scenes = _filter(spread, self._spectrum.conj(), self._padded)
        return scenes[:, :, *whole_box(self.scene_shape)]

    @cached_property
    def _gram(self) -> tuple[np.ndarray, Shape]:
        """The spectrum of ``A Aᵀ``, which is a convolution, and a shape in which none wraps."""
        lags = signal.correlate(self._kernel.astype(float), self._kernel)
        lags = lags[
            tuple(slice((n - 1) % self.block, None, self.block) for n in self._kernel.shape)
        ]
        pairs = zip(self.shape, lags.shape, strict=True)
        shape = _fast_shape(tuple(max(n + size // 2, size) for n, size in pairs))
        powers = np.abs(fft.rfftn(lags, shape if lags.size > 1 else None))
        return powers.astype(self._kernel.dtype), shape

    def correct(
        self, scenes: np.ndarray, misfit: np.ndarray, observed: np.ndarray, slack: np.ndarray
    ) -> np.ndarray:
        """Add the ``Δ`` that minimises ``‖Δ‖² + Σ (A Δ − misfit)² / slack``, over the observed."""
        (powers, shape), own = self._gram, whole_box(self.shape)
        slack = np.maximum(slack, _LEAST_SLACK * powers.max())
        if powers.size == 1:
            return scenes + self.adjoint(observed * misfit / (powers + slack))

        def through(spectrum: np.ndarray, signals: np.ndarray) -> np.ndarray:
            return observed * _filter(signals, spectrum, shape)[:, :, *own]

        inverse = 1 / (powers + np.median(slack.flat[:: slack.size // 1000 | 1]))
        multipliers = conjugate_gradients(
            lambda signals: through(powers, signals) + slack * signals,
            lambda signals: through(inverse, signals),
            observed * misfit,
            _MAX_STEPS,
            _TOLERANCE,
        )
        return scenes + self.adjoint(multipliers)
