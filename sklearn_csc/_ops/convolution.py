"""Analysis, synthesis and the filter gradient: the derivatives of ``⟨x, D z⟩`` in z, x and D."""

import math
from collections.abc import Iterator

import numpy as np

from .._kernels import convolution as kernels
from .geometry import Grid, Shape, make_grid

THRESHOLDS = {
    None: kernels.LINEAR,
    "soft": kernels.SOFT,
    "hard": kernels.HARD,
    "nonnegative": kernels.NONNEGATIVE,
}
_BLOCK_CELLS = 1 << 17  # of padded samples: they stay in the cache
_CALL_PRODUCTS = 1 << 32  # per kernel call, between which Ctrl-C is seen


def _blocks(grid: Grid, n_samples: int) -> Iterator[slice]:
    step = max(1, _BLOCK_CELLS // grid.sample_size)
    return (slice(first, min(first + step, n_samples)) for first in range(0, n_samples, step))


def _calls(grid: Grid, buffer: np.ndarray, atoms: np.ndarray) -> Iterator[tuple[int, int]]:
    stop = len(buffer) * len(grid.layout.starts)
    step = max(kernels.STRIP, _CALL_PRODUCTS // (atoms.size * grid.lanes))
    return ((first, min(first + step, stop)) for first in range(0, stop, step))


def as_matrix(atoms: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A fresh C-ordered matrix with one atom to a row."""
    return np.array(atoms.reshape(len(atoms), -1), dtype, order="C")


def unit_norm(atoms: np.ndarray) -> np.ndarray:
    """Atoms scaled to unit norm; a zero atom stays zero."""
    norms = np.linalg.norm(as_matrix(atoms, np.dtype(float)), axis=1)
    return (atoms.T / np.where(norms > 0, norms, 1)).T.astype(atoms.dtype)


def analyse(
    signals: np.ndarray,
    atoms: np.ndarray,
    boundary: str = "zero",
    stride: int | Shape = 1,
    threshold: str | None = None,
    beta: float | np.ndarray = 0.0,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """``P_β(Dᵀx)`` as ``(n, K, *positions)``. ``beta`` may hold one value for each atom."""
    grid = make_grid(signals.shape[1:], atoms.shape[2:], signals.dtype, boundary, stride)
    shape = (len(signals), len(atoms), *grid.code_shape)
    maps = np.empty(shape, grid.dtype) if out is None else out
    filters, strip = as_matrix(atoms, grid.dtype), grid.new_strip(len(atoms))
    betas, kind = np.full(len(atoms), beta, grid.dtype), THRESHOLDS[threshold]
    for block in _blocks(grid, len(signals)):
        buffer, flat = grid.embed(signals[block]), maps[block].reshape(-1)
        for vectors in _calls(grid, buffer, atoms):
            kernels.analyse(
                buffer,
                grid.layout,
                filters,
                betas,
                kind,
                flat,
                math.prod(shape[1:]),
                vectors,
                strip,
            )
    return maps


def synthesise(
    maps: np.ndarray,
    atoms: np.ndarray,
    boundary: str = "zero",
    stride: int | Shape = 1,
    shape: Shape | None = None,
) -> np.ndarray:
    """``D z`` as ``(n, C, *shape)``. By default ``shape`` is the maps' shape times the stride."""
    shape = shape or tuple(np.multiply(maps.shape[2:], stride).tolist())
    grid = make_grid((atoms.shape[1], *shape), atoms.shape[2:], maps.dtype, boundary, stride)
    signals = np.empty((len(maps), atoms.shape[1], *shape), grid.dtype)
    transposed, strip = as_matrix(atoms, grid.dtype).T.copy(), grid.new_strip(len(atoms))
    for block in _blocks(grid, len(maps)):
        buffer, flat = grid.zeros(len(maps[block])), maps[block].ravel()
        for vectors in _calls(grid, buffer, atoms):
            kernels.synthesise(buffer, grid.layout, transposed, flat, maps[0].size, vectors, strip)
        grid.fold_ghosts(buffer)
        signals[block] = grid.extract(buffer)
    return signals


def filter_gradient(
    signals: np.ndarray,
    maps: np.ndarray,
    atom_shape: Shape,
    boundary: str = "zero",
    stride: int | Shape = 1,
) -> np.ndarray:
    """The derivative of ``⟨x, D z⟩`` in ``D``, summed over samples, as ``(K, C, *atom_shape)``."""
    grid = make_grid(signals.shape[1:], atom_shape, signals.dtype, boundary, stride)
    gradient = np.zeros((maps.shape[1], len(grid.layout.taps)), grid.dtype)
    strip = grid.new_strip(len(gradient))
    for block in _blocks(grid, len(signals)):
        buffer, flat = grid.embed(signals[block]), maps[block].ravel()
        for vectors in _calls(grid, buffer, gradient):
            kernels.add_filter_gradient(
                buffer, grid.layout, gradient, flat, maps[0].size, vectors, strip
            )
    return gradient.reshape(len(gradient), grid.n_channels, *atom_shape)


def overlaps(atoms: np.ndarray) -> np.ndarray:
    """``[k, l, lag + size − 1]``: the product of atom k with atom l placed ``lag`` further on."""
    pads = [(0, 0)] * 2 + [((size - 1) - size // 2, size // 2) for size in atoms.shape[2:]]
    return analyse(np.pad(atoms, pads), atoms)
