"""Analysis, synthesis and the filter gradient: the derivatives of ``⟨x, D z⟩`` in z, x and D."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from .._kernels import convolution as kernels
from .._kernels.thresholds import shrink_rows
from .._kernels.winograd import analyse as analyse_by_mixing
from . import winograd
from .geometry import Grid, Shape, code_shape, make_grid, spatial_axes
from .threads import Runner, run_serially

THRESHOLDS = {
    None: kernels.LINEAR,
    "soft": kernels.SOFT,
    "hard": kernels.HARD,
    "nonnegative": kernels.NONNEGATIVE,
}
_Analyser = Callable[[np.ndarray, np.ndarray], None]  # from a buffer into maps
_BLOCK_CELLS = 1 << 18  # of padded samples: they stay in the cache
_CALL_PRODUCTS = 1 << 28  # per kernel call: the unit of work for a thread, and for Ctrl-C


class _AtomGroup(NamedTuple):
    """Consecutive atoms, and the taps that they use."""

    rows: slice
    taps: np.ndarray

    def layout(self, grid: Grid) -> kernels.Layout:
        return grid.layout._replace(taps=grid.layout.taps[self.taps])

    def own_maps(self, maps: np.ndarray) -> tuple[np.ndarray, int]:
        """Contiguous maps, flat and from this group's first on; and a sample's size in them."""
        return maps.reshape(-1)[self.rows.start * maps[0, 0].size :], maps[0].size


def _groups(matrix: np.ndarray) -> list[_AtomGroup]:
    """Group mostly zero atoms, such as dilated ones, by support, so that zeros cost nothing."""
    used = matrix != 0
    if 4 * np.count_nonzero(used) > used.size:
        return [_AtomGroup(slice(0, len(matrix)), np.arange(matrix.shape[1]))]
    edges = [0, *(np.flatnonzero((used[1:] != used[:-1]).any(axis=1)) + 1).tolist(), len(used)]
    return [_AtomGroup(slice(a, b), used[a].nonzero()[0]) for a, b in itertools.pairwise(edges)]


class PackedAtoms(NamedTuple):
    """All groups of atoms, without their zeros."""

    filters: np.ndarray  # flat
    taps: np.ndarray
    edges: np.ndarray  # [group, 3]: where it starts among the atoms, the taps and the filters
    height: int  # of the largest group


def pack_atoms(atoms: np.ndarray) -> PackedAtoms:
    matrix = atoms.reshape(len(atoms), math.prod(atoms.shape[1:]))
    groups = _groups(matrix)
    filters = [matrix[group.rows].take(group.taps, 1) for group in groups]
    edges = np.cumsum([(0, 0, 0), *((*own.shape, own.size) for own in filters)], axis=0)
    flat = np.concatenate(filters, axis=None)
    return PackedAtoms(
        flat, np.concatenate([g.taps for g in groups]), edges, max(map(len, filters))
    )


def _blocks(grid: Grid, n_samples: int) -> Iterator[slice]:
    step = max(1, _BLOCK_CELLS // grid.sample_size)
    return (slice(first, min(first + step, n_samples)) for first in range(0, n_samples, step))


def _calls(grid: Grid, buffer: np.ndarray, matrix: np.ndarray) -> list[tuple[int, int]]:
    stop = len(buffer) * len(grid.layout.starts)
    strip_products = max(matrix.size, 256) * grid.lanes * kernels.STRIP
    step = max(1, _CALL_PRODUCTS // strip_products) * kernels.STRIP
    return [(first, min(first + step, stop)) for first in range(0, stop, step)]


def as_matrix(atoms: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A fresh C-ordered matrix with one atom to a row."""
    return np.array(atoms.reshape(len(atoms), math.prod(atoms.shape[1:])), dtype, order="C")


def atom_norms(atoms: np.ndarray) -> np.ndarray:
    """In double precision, so that no square leaves the range of float32."""
    return np.linalg.norm(as_matrix(atoms, np.dtype(float)), axis=1)


def unit_norm(atoms: np.ndarray) -> np.ndarray:
    """Atoms scaled to unit norm; a zero atom stays zero."""
    norms = atom_norms(atoms)
    return (atoms.T / np.where(norms > 0, norms, 1)).T.astype(atoms.dtype)


def analyse(
    signals: np.ndarray,
    atoms: np.ndarray,
    boundary: str = "zero",
    stride: int | Shape = 1,
    threshold: str | None = None,
    beta: float | np.ndarray = 0.0,
    out: np.ndarray | None = None,
    run: Runner = run_serially,
    packed: PackedAtoms | None = None,
) -> np.ndarray:
    """``P_β(Dᵀx)`` as ``(n, K, *positions)``. ``beta`` may hold one value for each atom.

    A caller that comes back with the same atoms may keep them ``packed``.
    """
    grid = make_grid(signals.shape[1:], atoms.shape[2:], signals.dtype, boundary, stride)
    shape = (len(signals), len(atoms), *grid.code_shape)
    maps = np.empty(shape, grid.dtype) if out is None else out
    betas, kind = np.full(len(atoms), beta, grid.dtype), THRESHOLDS[threshold]
    if winograd.pays_off(grid, len(atoms)):
        analyse_block = _by_mixing(grid, atoms, betas, kind, run)
    else:
        analyse_block = _by_groups(grid, packed or pack_atoms(atoms), betas, kind, run)
    for block in _blocks(grid, len(signals)):
        analyse_block(grid.embed(signals[block]), maps[block])
    return maps


def _by_groups(
    grid: Grid, packed: PackedAtoms, betas: np.ndarray, kind: int, run: Runner
) -> _Analyser:
    layout, height = grid.layout._replace(taps=grid.layout.taps[packed.taps]), packed.height
    filters = packed.filters.astype(grid.dtype, copy=False)

    def analyse_block(buffer: np.ndarray, maps: np.ndarray) -> None:
        def analyse_strips(span: tuple[int, int]) -> None:
            settings, strip = (filters, packed.edges, betas, kind), grid.new_strip(height)
            kernels.analyse(buffer, layout, *settings, maps.reshape(-1), maps[0].size, span, strip)

        run(analyse_strips, _calls(grid, buffer, filters))

    return analyse_block


def _by_mixing(
    grid: Grid, atoms: np.ndarray, betas: np.ndarray, kind: int, run: Runner
) -> _Analyser:
    transform = winograd.plan_transform(grid, atoms)
    spare: list[tuple[np.ndarray, np.ndarray]] = []  # scratch that no thread is using
    per_sample = -(-grid.shape[0] // len(transform.mix_out))
    sample_products = atoms.size * grid.layout.map_size
    step = max(1, 2 * _CALL_PRODUCTS * per_sample // (sample_products * transform.chunk))
    settings = grid.layout, transform, betas, kind

    def analyse_groups(buffer: np.ndarray, maps: np.ndarray, first: int) -> None:
        groups = first, min(first + step * transform.chunk, len(buffer) * per_sample)
        try:
            scratch = spare.pop()
        except IndexError:
            scratch = winograd.new_scratch(grid, transform)
        flat, out = buffer.reshape(-1), maps.reshape(-1)
        analyse_by_mixing(flat, *settings, out, maps[0].size, groups, scratch)
        spare.append(scratch)

    def analyse_block(buffer: np.ndarray, maps: np.ndarray) -> None:
        firsts = range(0, len(buffer) * per_sample, step * transform.chunk)
        run(partial(analyse_groups, buffer, maps), firsts)

    return analyse_block


def pair_energies(signals: np.ndarray, atoms: np.ndarray, boundary: str) -> np.ndarray:
    """The squares of ``Dᵀx``, summed over pairs along every axis. ``Dᵀx`` is never held."""
    grid = make_grid(signals.shape[1:], atoms.shape[2:], signals.dtype, boundary)
    shape = (len(signals), len(atoms), *code_shape(grid.shape, 2))
    sums = np.zeros(math.prod(shape) + grid.lanes, grid.dtype)  # a vector may overrun
    sample, plane, *pitches = (math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    pairs = grid.pair_layout(np.arange(len(atoms)) * plane, pitches, sample)
    buffer, matrix = grid.embed(signals), as_matrix(atoms, grid.dtype)
    strip = grid.new_strip(len(atoms))
    for vectors in _calls(grid, buffer, matrix):
        kernels.add_pair_energies(buffer, grid.layout, matrix, sums, pairs, vectors, strip)
    return sums[: math.prod(shape)].reshape(shape)


def shrink(maps: np.ndarray, threshold: str | None, beta: float | np.ndarray) -> np.ndarray:
    """``P_β`` alone, in place on contiguous values. ``beta`` may hold one value for each map."""
    betas = np.array(beta, maps.dtype, ndmin=1)
    rows = maps.reshape(len(maps) * len(betas) if len(betas) > 1 else 1, -1)
    shrink_rows(rows, betas, THRESHOLDS[threshold])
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
    # With several channels it is faster to gather through mirrored atoms than to scatter.
    mirrors = all(size % 2 for size in grid.atom_shape) and set(grid.stride) == {1}
    if mirrors and boundary != "reflect" and grid.n_channels >= 4:
        return analyse(maps, np.flip(atoms, spatial_axes(atoms)).swapaxes(0, 1), boundary)
    signals = np.empty((len(maps), atoms.shape[1], *shape), grid.dtype)
    matrix = as_matrix(atoms, grid.dtype)
    groups = [(group, matrix[group.rows].T.take(group.taps, 0)) for group in _groups(matrix)]
    for block in _blocks(grid, len(maps)):
        buffer, codes = grid.zeros(len(maps[block])), np.ascontiguousarray(maps[block])
        for group, transposed in groups:
            own, strip = group.own_maps(codes), grid.new_strip(transposed.shape[1])
            for vectors in _calls(grid, buffer, transposed):
                kernels.synthesise(buffer, group.layout(grid), transposed, *own, vectors, strip)
        grid.fold_ghosts(buffer)
        grid.extract(buffer, signals[block])
    return signals


def filter_gradient(
    signals: np.ndarray,
    maps: np.ndarray,
    support: np.ndarray,
    boundary: str = "zero",
    stride: int | Shape = 1,
) -> np.ndarray:
    """The derivative of ``⟨x, D z⟩`` in the entries of ``D`` that ``support`` flags."""
    grid = make_grid(signals.shape[1:], support.shape[2:], signals.dtype, boundary, stride)
    gradient = np.zeros((len(support), support[0].size), grid.dtype)
    groups = _groups(support.reshape(gradient.shape))
    sums = [gradient[group.rows].take(group.taps, 1) for group in groups]
    for block in _blocks(grid, len(signals)):
        buffer, codes = grid.embed(signals[block]), np.ascontiguousarray(maps[block])
        for group, part in zip(groups, sums, strict=True):
            own, strip = group.own_maps(codes), grid.new_strip(len(part))
            for vectors in _calls(grid, buffer, part):
                kernels.add_filter_gradient(buffer, group.layout(grid), part, *own, vectors, strip)
    for group, part in zip(groups, sums, strict=True):
        gradient[group.rows, group.taps] = part
    return gradient.reshape(support.shape) * support


def overlaps(atoms: np.ndarray) -> np.ndarray:
    """``[k, l, lag + size − 1]``: the product of atom k with atom l placed ``lag`` further on."""
    pads = [(0, 0)] * 2 + [((size - 1) - size // 2, size // 2) for size in atoms.shape[2:]]
    return analyse(np.pad(atoms, pads), atoms)
