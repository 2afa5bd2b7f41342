"""Patches over all of very many channels would cost the square of their number, or more."""

from typing import NamedTuple

import numpy as np

from ..._ops.geometry import per_channel
from ..._ops.patches import spread_patches
from ..noise.model import Noise, Traits
from ..noise.policy import normalise

_LOOKED_AT = 1 << 22  # values, to find the axes


class Components(NamedTuple):
    """The principal components of a batch in units of its noise, each as a sample of its own."""

    planes: np.ndarray  # (n * C, 1, *spatial)
    noise: Noise
    axes: np.ndarray  # (n, C, C), each a column
    std: np.ndarray  # (n, C), of the channels

    @classmethod
    def of(cls, signals: np.ndarray, noise: Noise, dtype: np.dtype) -> Components:
        n, n_channels, *shape = signals.shape
        even = normalise(signals, noise.std, dtype)
        values = spread_patches(even, (1,) * len(shape), _LOOKED_AT // n_channels)
        values = values.reshape(n, -1, n_channels).astype(float)
        axes = np.linalg.eigh(values.mT @ values)[1].astype(dtype)
        planes = (axes.mT @ even.reshape(n, n_channels, -1)).reshape(-1, 1, *shape)
        variances = (traits.variance for traits in noise.traits)
        means = [Traits(None if v is None else v.mean(axis=0, keepdims=True)) for v in variances]
        levels = np.repeat(noise.std.any(axis=1), n_channels)[:, None].astype(float)
        traits = [own for own in means for _ in range(n_channels)]
        return cls(planes, Noise(levels, traits), axes, noise.std)

    def to_channels(self, planes: np.ndarray) -> np.ndarray:
        """A change to the components, as one to the channels."""
        mixed = self.axes @ planes.reshape(*self.std.shape, -1)
        mixed = mixed.reshape(*self.std.shape, *planes.shape[2:])
        return mixed * per_channel(self.std, mixed)
