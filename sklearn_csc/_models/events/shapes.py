"""How atoms look in a whitened detail, and where each has its peak."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ..._ops.convolution import atom_norms, unit_norm
from ..noise.background import Whitener


class Shapes(NamedTuple):
    """The atoms, as they look in a detail."""

    whitened: np.ndarray  # of unit norm
    norms: np.ndarray  # that they had
    plain_norms: np.ndarray  # that they have with even channels, but no filter
    summits: np.ndarray  # (K, rank): from a whitened atom's origin to its waveform's peak

    @classmethod
    def of(cls, atoms: np.ndarray, whitener: Whitener | None = None) -> Shapes:
        plain = whitened = atoms.astype(float)
        weights, size = np.ones(1), atoms.shape[2]
        if whitener is not None:
            plain, whitened = whitener.mix(plain), whitener.forward(plain)
            # A slow wave may be the larger, but does not time the event.
            cores = ndimage.gaussian_filter1d(np.square(unit_norm(whitened)).sum(axis=1), size / 16)
            weights = np.minimum(cores, cores.max(axis=1, keepdims=True) / 4)[:, :size]
        summits = _summits(np.linalg.norm(unit_norm(plain), axis=1), weights)
        summits -= np.array(whitened.shape[2:]) // 2
        return cls(unit_norm(whitened), atom_norms(whitened), atom_norms(plain), summits)

    @property
    def peaks(self) -> np.ndarray:
        return np.rint(self.summits).astype(int)


def _summits(heights: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The vertex of a parabola along each axis, where each map's weighted height is greatest."""
    shape, every = heights.shape[1:], np.arange(len(heights))
    highest = (heights * weights).reshape(len(heights), -1).argmax(axis=1)
    places = np.stack(np.unravel_index(highest, shape), axis=-1)
    padded, steps = np.pad(heights, [(0, 0)] + [(1, 1)] * len(shape)), np.eye(len(shape), dtype=int)
    before, here, after = (
        np.stack([padded[every, *(places + 1 + side * step).T] for step in steps], axis=-1)
        for side in (-1, 0, 1)
    )
    vertices = (after - before) / np.maximum(2 * (2 * here - before - after), 1e-30)
    return places + vertices.clip(-0.499, 0.499)
