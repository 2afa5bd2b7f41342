"""Planning Winograd's minimal filtering, for layers with many channels and small atoms."""

import math
from functools import lru_cache

import numpy as np

from .._kernels.convolution import STRIP
from .._kernels.simd import aligned_zeros
from .._kernels.tiles import TILE_WIDTH
from .._kernels.winograd import Transform
from .geometry import Grid, box_offsets

_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)  # with infinity; more would round too coarsely in float32
_HEIGHT = 4  # output rows in a group; more would need more points
_MIN_PRODUCTS = 200  # atoms times channels; below this the mixing costs more than it saves


def pays_off(grid: Grid, n_atoms: int) -> bool:
    is_dense = len(grid.shape) > 1 and set(grid.stride) == {1} and grid.shape[0] >= 2 * _HEIGHT
    is_wide = min(n_atoms, grid.n_channels) >= 8 and n_atoms * grid.n_channels >= _MIN_PRODUCTS
    return is_dense and is_wide and 3 <= grid.atom_shape[0] <= len(_POINTS)


def _evaluate(n_points: int, n_coefficients: int) -> np.ndarray:
    """The matrix that evaluates a polynomial at the points, infinity last."""
    finite = np.vander(_POINTS[: n_points - 1], n_coefficients, increasing=True)
    return np.vstack([finite, np.eye(n_coefficients)[-1]])


@lru_cache(maxsize=64)
def _plan_rows(grid: Grid) -> Transform:
    """All that does not depend on the atoms. Its ``filters`` only mixes their rows."""
    size = grid.atom_shape[0]
    height = min(_HEIGHT, len(_POINTS) + 2 - size)
    n_mixtures, pitch = height + size - 1, math.prod(grid.plane_shape[1:])
    along, channels = np.arange(0, pitch, grid.lanes), np.arange(grid.n_channels)
    chunk = max(1, STRIP * grid.shape[0] // len(grid.layout.starts))
    mixed_plane = (chunk * len(along) + 1 | 1) * grid.lanes

    def row_vectors(plane_size: int) -> np.ndarray:
        cells = box_offsets([channels * plane_size, along])
        return np.pad(cells, (0, -len(cells) % TILE_WIDTH), "edge")

    in_row = grid.layout.taps.reshape(grid.n_channels, size, -1)[0, 0]
    return Transform(
        mix_in=np.linalg.inv(_evaluate(n_mixtures, n_mixtures)).T.astype(grid.dtype, order="C"),
        filters=_evaluate(n_mixtures, size),
        mix_out=_evaluate(n_mixtures, height).T.astype(grid.dtype, order="C"),
        sources=row_vectors(grid.plane_size),
        targets=row_vectors(mixed_plane),
        taps=box_offsets([channels * mixed_plane, in_row]),
        n_rows=grid.shape[0],
        pitch=pitch,
        mixed_pitch=len(along) * grid.lanes,
        chunk=chunk,
    )


def plan_transform(grid: Grid, atoms: np.ndarray) -> Transform:
    plan, rows = _plan_rows(grid), np.moveaxis(atoms, 2, 0).reshape(atoms.shape[2], len(atoms), -1)
    return plan._replace(filters=np.tensordot(plan.filters, rows, 1).astype(grid.dtype, order="C"))


def new_scratch(grid: Grid, transform: Transform) -> tuple[np.ndarray, np.ndarray]:
    """Room for the mixed rows of one chunk, and for the strips of all atoms."""
    n_mixtures, n_atoms, _ = transform.filters.shape
    size = transform.targets[-1] + transform.chunk * transform.mixed_pitch + grid.lanes
    strips = grid.new_strip(n_mixtures * (n_atoms + 1))[0]
    return aligned_zeros((n_mixtures * size,), grid.dtype), strips
