"""The three derivatives of ``⟨x, D z⟩``, a strip of positions at a time.

With the patch operand ``P`` of a strip, analysis is ``D @ P``, synthesis is ``P += D.T @ Z`` and
the filter gradient is ``Z @ P.T``. Rank, channels, stride and boundary are all in the `Layout`.
"""

from typing import Any, NamedTuple

import numpy as np

from .jit import inner_kernel, kernel
from .simd import add_pairs, keep_first, lanes_of, load, maximum, store, where_greater
from .tiles import TILE_HEIGHT, TILE_WIDTH, outer_tile, product_tile

STRIP = 8 * TILE_WIDTH  # vectors of positions
LINEAR, SOFT, HARD, NONNEGATIVE = range(4)

Operand = tuple[np.ndarray, np.ndarray, np.ndarray]

_tall, _short, _flat = product_tile(TILE_HEIGHT), product_tile(TILE_HEIGHT // 4), product_tile(1)
_SPAN = TILE_HEIGHT * TILE_WIDTH // 4
_block, _column, _single = outer_tile(4, _SPAN), outer_tile(4, 1), outer_tile(1, 1)


class Layout(NamedTuple):
    """Where patches lie in a flat buffer of padded samples, by vectors of code positions."""

    taps: np.ndarray  # offset of each atom entry from its patch's start
    starts: np.ndarray  # first patch of each vector, in one sample
    counts: np.ndarray  # lanes of each vector that are real positions
    places: np.ndarray  # flat index of each vector in a code map
    sample_size: int
    map_size: int


@inner_kernel
def multiply(out: Operand, matrix: np.ndarray, right: Operand, add: bool) -> None:
    """``out = matrix @ right``, or ``+=``. The columns number a multiple of `TILE_WIDTH`."""
    height = len(matrix)
    for j in range(0, len(right[2]), TILE_WIDTH):
        i = 0
        while i + TILE_HEIGHT <= height:
            _tall(out, matrix, right, i, j, add)
            i += TILE_HEIGHT
        while i + TILE_HEIGHT // 4 <= height:
            _short(out, matrix, right, i, j, add)
            i += TILE_HEIGHT // 4
        if i < height:
            _flat(out, matrix, right, i, j, add)


@inner_kernel
def add_outer(matrix: np.ndarray, left: Operand, right: Operand) -> None:
    """``matrix += left @ right.T``."""
    height, width = matrix.shape
    for i in range(0, height - 3, 4):
        for j in range(0, width - _SPAN + 1, _SPAN):
            _block(matrix, left, right, i, j)
        for j in range(width - width % _SPAN, width):
            _column(matrix, left, right, i, j)
    for i in range(height - height % 4, height):
        for j in range(width):
            _single(matrix, left, right, i, j)


@kernel
def locate_strip(layout: Layout, first: int, stop: int, sample_codes: int) -> Operand:
    """Starts, counts and places of the strip from vector ``first``, counted through all samples.

    Empty vectors round the strip up to whole tiles.
    """
    n_real = min(STRIP, stop - first)
    width = -(-n_real // TILE_WIDTH) * TILE_WIDTH
    table = np.empty((3, width), np.intp)
    for j in range(width):
        sample, vector = divmod(first + min(j, n_real - 1), len(layout.starts))
        table[0, j] = sample * layout.sample_size + layout.starts[vector]
        table[1, j] = layout.counts[vector] if j < n_real else 0
        table[2, j] = sample * sample_codes + layout.places[vector]
    return table[0], table[1], table[2]


@inner_kernel
def shrink(value: Any, beta: Any, kind: int) -> Any:
    """Threshold a vector."""
    if kind == SOFT:
        return maximum(value - beta, 0) - maximum(-value - beta, 0)
    if kind == HARD:
        return where_greater(abs(value), beta, value, 0)
    if kind == NONNEGATIVE:
        return maximum(value - beta, 0)
    return value


@inner_kernel
def _read_strip(
    strip: Operand, maps: np.ndarray, map_size: int, counts: np.ndarray, places: np.ndarray
) -> None:
    values, rows, columns = strip
    lanes = lanes_of(values)
    for k in range(len(rows)):
        for j in range(len(counts)):
            index, cell = k * map_size + places[j], rows[k] + columns[j]
            if index + lanes <= len(maps):
                store(values, cell, keep_first(load(maps, index), counts[j]))
            else:
                for lane in range(lanes):
                    values[cell + lane] = maps[index + lane] if lane < counts[j] else 0


@kernel
def write_strip(
    strip: Operand,
    maps: np.ndarray,
    map_size: int,
    counts: np.ndarray,
    places: np.ndarray,
    betas: np.ndarray,
    kind: int,
) -> None:
    """Threshold a strip into flat maps."""
    values, rows, columns = strip
    lanes = lanes_of(values)
    # A whole vector may be written wherever the rest of this strip overwrites its excess.
    ends = np.empty(len(counts), np.intp)
    for j in range(len(counts) - 1, -1, -1):
        ends[j] = places[j] + counts[j]
        if j + 1 < len(counts) and ends[j] == places[j + 1]:
            ends[j] = ends[j + 1]
    for k in range(len(betas)):
        beta = betas[k]
        for j in range(len(counts)):
            index, cell = k * map_size + places[j], rows[k] + columns[j]
            value = shrink(load(values, cell), beta, kind)
            if places[j] + lanes <= ends[j]:
                store(maps, index, value)
            else:
                store(values, cell, value)
                for lane in range(counts[j]):
                    maps[index + lane] = values[cell + lane]


@kernel
def analyse(
    buffer: np.ndarray,
    layout: Layout,
    filters: np.ndarray,
    edges: np.ndarray,
    betas: np.ndarray,
    kind: int,
    maps: np.ndarray,
    sample_codes: int,
    vectors: tuple[int, int],
    strip: Operand,
) -> None:
    """Write ``shrink(Dᵀx)`` into flat maps whose samples lie ``sample_codes`` apart.

    Each row of ``edges`` says where a group starts among the atoms, the taps and the flat filters.
    """
    for first in range(vectors[0], vectors[1], STRIP):
        starts, counts, places = locate_strip(layout, first, vectors[1], sample_codes)
        for group in range(len(edges) - 1):
            (atom, tap, entry), (atom_stop, tap_stop, entry_stop) = edges[group], edges[group + 1]
            matrix = filters[entry:entry_stop].reshape(atom_stop - atom, tap_stop - tap)
            multiply(strip, matrix, (buffer, layout.taps[tap:tap_stop], starts), np.bool_(False))
            own = maps[atom * layout.map_size :]
            write_strip(strip, own, layout.map_size, counts, places, betas[atom:atom_stop], kind)


@kernel
def add_pair_energies(
    buffer: np.ndarray,
    layout: Layout,
    filters: np.ndarray,
    sums: np.ndarray,
    pairs: Layout,
    vectors: tuple[int, int],
    strip: Operand,
) -> None:
    """Add the squares of ``Dᵀx`` to flat maps of half the resolution, which ``pairs`` lays out."""
    values, rows, columns = strip
    for first in range(vectors[0], vectors[1], STRIP):
        starts, counts, _ = locate_strip(layout, first, vectors[1], np.intp(0))
        places = locate_strip(pairs, first, vectors[1], np.intp(0))[0]
        multiply(strip, filters, (buffer, layout.taps, starts), np.bool_(False))
        for k in range(len(filters)):
            for j in range(len(counts)):
                response = keep_first(load(values, rows[k] + columns[j]), counts[j])
                add_pairs(sums, pairs.taps[k] + places[j], response * response)


@kernel
def synthesise(
    buffer: np.ndarray,
    layout: Layout,
    transposed: np.ndarray,
    maps: np.ndarray,
    sample_codes: int,
    vectors: tuple[int, int],
    strip: Operand,
) -> None:
    """Add ``D z`` to the buffer."""
    values, rows, columns = strip
    for first in range(vectors[0], vectors[1], STRIP):
        starts, counts, places = locate_strip(layout, first, vectors[1], sample_codes)
        _read_strip(strip, maps, layout.map_size, counts, places)
        codes = (values, rows, columns[: len(starts)])
        multiply((buffer, layout.taps, starts), transposed, codes, np.bool_(True))


@kernel
def add_filter_gradient(
    buffer: np.ndarray,
    layout: Layout,
    gradient: np.ndarray,
    maps: np.ndarray,
    sample_codes: int,
    vectors: tuple[int, int],
    strip: Operand,
) -> None:
    """Add the derivative of ``⟨x, D z⟩`` in ``D`` to ``gradient``."""
    values, rows, columns = strip
    for first in range(vectors[0], vectors[1], STRIP):
        starts, counts, places = locate_strip(layout, first, vectors[1], sample_codes)
        _read_strip(strip, maps, layout.map_size, counts, places)
        add_outer(gradient, (values, rows, columns[: len(starts)]), (buffer, layout.taps, starts))


@kernel
def fill_ghosts(buffer: np.ndarray, ghosts: np.ndarray, sources: np.ndarray) -> None:
    """Copy into each sample's padding the cells that it stands for."""
    for sample in range(len(buffer)):
        for i in range(len(ghosts)):
            buffer[sample, ghosts[i]] = buffer[sample, sources[i]]


@kernel
def fold_ghosts(buffer: np.ndarray, ghosts: np.ndarray, sources: np.ndarray) -> None:
    """The adjoint of `fill_ghosts`."""
    for sample in range(len(buffer)):
        for i in range(len(ghosts)):
            buffer[sample, sources[i]] += buffer[sample, ghosts[i]]
            buffer[sample, ghosts[i]] = 0
