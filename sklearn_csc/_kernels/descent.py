"""Coordinate descent on a working set of non-zero codes."""

from typing import NamedTuple

import numpy as np

from .convolution import Layout
from .jit import inner_kernel, kernel
from .simd import keep_first, lanes_of, load, load_narrow, splat, store, total
from .survey import Entries, seek, vector_start

_START, _ATOM, _PATH, _ENTRY = range(4)  # the columns of the working set's members
_VALUE, _PREVIOUS, _RATE = range(3)  # and of their state
_CLEAR, _GRAM, _CUT = range(3)  # a member's path: its whole atom, `Neighbours` or `Cutouts`
_SHUFFLE_BLOCK = 512  # members, whose cells stay in the cache
_RELAXATION = 1.3  # overshooting a little makes up for the neighbours that have yet to move
_WIDE, _SMALL_STEP = 20, 0.7  # chunks from which steps below this share of the usual do not pay
_GRAM_EFFORT = 3  # sweeps for each planned one, since they cost so little

# Weights and the flat index of the first; offsets and the index of the first; the number of chunks.
Stamp = tuple[np.ndarray, int, np.ndarray, int | np.intp, int]


class Residual(NamedTuple):
    """The residual, and all that it takes to lay one atom on it."""

    values: np.ndarray  # flat; zero where nothing is observed, except in ghosts
    observed: np.ndarray  # 1 or 0, for one sample or for each
    twins: np.ndarray
    packed: np.ndarray  # (K + 1, chunks * lanes): the atoms, then ones over an atom's extent
    offsets: np.ndarray  # of the chunks
    width: tuple[int, ...]  # one entry for each lane of a chunk
    sample_size: int
    n_taps: int
    last_tap: int  # its offset, if there are no gaps and two corners tell all; else -1
    norms: np.ndarray  # of the atoms, squared
    ridges: np.ndarray  # the weight of each atom's squared codes
    crowding: int  # how often an atom longer than a circular signal can land on itself


class Effort(NamedTuple):
    """How each sample descends in one round."""

    beta: np.ndarray
    n_sweeps: np.ndarray
    momentum: np.ndarray


class Neighbours(NamedTuple):
    """The products of each member's atom with its neighbours', and of all with the residual.

    For long atoms in one axis, a member has far fewer neighbours than taps.
    """

    correlations: np.ndarray
    rows: np.ndarray  # (n, 3): first neighbour, number of neighbours, place in ``products``
    products: np.ndarray


class Cutouts(NamedTuple):
    """For each masked member, the chunks of its atom that meet observed cells, cut to those."""

    weights: np.ndarray
    offsets: np.ndarray
    spans: np.ndarray  # (n, 2): each entry's first chunk, and its number of chunks


Paths = tuple[Cutouts, Neighbours]


@inner_kernel
def _dot(values: np.ndarray, start: int, stamp: Stamp, width: tuple[int, ...]) -> float:
    weights, first_weight, offsets, first, count = stamp
    even = odd = keep_first(load_narrow(values, start, width), 0)
    for pair in range(count // 2):
        c, cell = np.uintp(first + 2 * pair), first_weight + 2 * pair * len(width)
        even += load_narrow(values, start + offsets[c], width) * load_narrow(weights, cell, width)
        c, cell = c + np.uintp(1), cell + len(width)
        odd += load_narrow(values, start + offsets[c], width) * load_narrow(weights, cell, width)
    if count % 2:
        atom = load_narrow(weights, first_weight + (count - 1) * len(width), width)
        even += load_narrow(values, start + offsets[first + count - 1], width) * atom
    return total(even + odd)


@inner_kernel
def _subtract(residual: Residual, start: int, stamp: Stamp, amount: float) -> None:
    weights, first_weight, offsets, first, count = stamp
    values, width = residual.values, residual.width
    for c in range(count):
        cell = start + offsets[np.uintp(first + c)]
        atom = load_narrow(weights, first_weight + c * len(width), width)
        store(values, cell, load_narrow(values, cell, width) - atom * amount)


@inner_kernel
def _whole(residual: Residual, k: int) -> Stamp:
    packed, offsets = residual.packed, residual.offsets
    return packed, np.intp(k) * packed.shape[1], offsets, np.intp(0), len(offsets)


@inner_kernel
def _cutout(residual: Residual, cutouts: Cutouts, first: int, count: int) -> Stamp:
    return cutouts.weights, first * len(residual.width), cutouts.offsets, first, count


@inner_kernel
def _dot_whole(residual: Residual, start: int, k: int) -> float:
    return _dot(residual.values, start, _whole(residual, k), residual.width)


@inner_kernel
def _subtract_whole(residual: Residual, start: int, k: int, amount: float) -> None:
    _subtract(residual, start, _whole(residual, k), amount)


@inner_kernel
def _subtract_cutout(
    residual: Residual, start: int, cutouts: Cutouts, first: int, count: int, amount: float
) -> None:
    _subtract(residual, start, _cutout(residual, cutouts, first, count), amount)


@inner_kernel
def _is_clear(residual: Residual, start: int, origin: int) -> bool:
    """Whether every cell under a patch is observed."""
    mask_start = start if len(residual.observed) > residual.sample_size else start - origin
    if residual.last_tap >= 0:
        return residual.observed[mask_start] * residual.observed[mask_start + residual.last_tap] > 0
    extent = _whole(residual, len(residual.norms))
    return _dot(residual.observed, mask_start, extent, residual.width) == residual.n_taps


@inner_kernel
def _count_places(residual: Residual, place: int) -> int:
    count = 0
    while place >= 0:
        count, place = count + 1, residual.twins[place] if len(residual.twins) else -1
    return count


@inner_kernel
def _cut(
    residual: Residual, cutouts: Cutouts, first: int, start: int, origin: int, k: int
) -> tuple[int, float]:
    """Cut out an atom in each place that it wraps round to. Returns the chunks, and its norm²."""
    packed, offsets, width = residual.packed, residual.offsets, residual.width
    mask_origin = origin if len(residual.observed) > residual.sample_size else 0
    place, chunk, norm = start - origin, first, 0.0
    while place >= 0:
        for c in range(len(offsets)):
            atom = load_narrow(packed, k * packed.shape[1] + c * len(width), width)
            atom *= load_narrow(residual.observed, mask_origin + place + offsets[c], width)
            store(cutouts.weights, chunk * len(width), atom)
            cutouts.offsets[chunk], square = origin + place + offsets[c] - start, total(atom * atom)
            chunk, norm = chunk + (square > 0), norm + square
        place = residual.twins[place] if len(residual.twins) else -1
    return chunk - first, norm


@kernel
def _new_cutouts(residual: Residual, n_places: int, n_entries: int) -> Cutouts:
    n_chunks = n_places * len(residual.offsets)
    weights = np.empty((n_chunks, len(residual.width)), residual.packed.dtype)
    return Cutouts(weights, np.empty(n_chunks, np.intp), np.empty((n_entries, 2), np.intp))


@kernel
def subtract_entries(residual: Residual, entries: Entries) -> None:
    """Subtract ``D z`` from the observed cells of the residual."""
    cutouts = _new_cutouts(residual, np.intp(1), np.intp(0))
    for i in range(len(entries.starts)):
        start, k = entries.starts[i], np.intp(entries.atoms[i])
        origin = start - start % residual.sample_size
        if _is_clear(residual, start, origin):
            _subtract_whole(residual, start, k, entries.values[i])
            continue
        n_places = _count_places(residual, start - origin)
        if n_places * len(residual.offsets) > len(cutouts.offsets):
            cutouts = _new_cutouts(residual, n_places, np.intp(0))
        count = _cut(residual, cutouts, np.intp(0), start, origin, k)[0]
        _subtract_cutout(residual, start, cutouts, np.intp(0), count, entries.values[i])


@kernel
def squared_norms(residual: Residual, samples: np.ndarray, norms: np.ndarray) -> None:
    """``‖r‖²`` of the chosen samples, summed in double precision."""
    observed, size, lanes = residual.observed, residual.sample_size, lanes_of(residual.values)
    for sample in samples:
        mask_origin = sample * size if len(observed) > size else 0
        norms[sample] = 0
        for block in range(0, size, 16 * lanes):
            sums = splat(observed, 0)
            for cell in range(block, min(block + 16 * lanes, size), lanes):
                values = load(residual.values, sample * size + cell)
                sums += values * values * load(observed, mask_origin + cell)
            norms[sample] += total(sums)


@inner_kernel
def _move(residual: Residual, paths: Paths, member: np.ndarray, amount: float) -> None:
    cutouts, near = paths
    if member[_PATH] == _CLEAR:
        _subtract_whole(residual, member[_START], member[_ATOM], amount)
    elif member[_PATH] == _CUT:
        span = cutouts.spans[member[_ENTRY]]
        _subtract_cutout(residual, member[_START], cutouts, span[0], span[1], amount)
    else:
        row = near.rows[member[_ENTRY]]
        for j in range(0, row[1], lanes_of(near.products)):
            change = load(near.products, row[2] + j) * amount
            store(near.correlations, row[0] + j, load(near.correlations, row[0] + j) - change)


@inner_kernel
def _sweep(
    residual: Residual,
    paths: Paths,
    members: np.ndarray,
    state: np.ndarray,
    beta: float,
    positive: bool,
    relaxation: float,
    least: float,
) -> float:
    """Minimise along each member in turn; return the squared length of the step.

    Steps under ``least`` are counted, but not taken.
    """
    zero = moved = state.dtype.type(0)
    for i in range(len(members)):
        start, k, old = members[i, _START], members[i, _ATOM], state[i, _VALUE]
        if members[i, _PATH] == _CLEAR:
            product = _dot_whole(residual, start, k)
        elif members[i, _PATH] == _CUT:
            span = paths[0].spans[members[i, _ENTRY]]
            stamp = _cutout(residual, paths[0], span[0], span[1])
            product = _dot(residual.values, start, stamp, residual.width)
        else:
            product = paths[1].correlations[members[i, _ENTRY]]
        rate = relaxation * state[i, _RATE]
        target, cut = old + rate * (product - residual.ridges[k] * old), rate * beta
        new = max(target - cut, zero) + (zero if positive else min(target + cut, zero))
        moved += (new - old) * (new - old)
        if new != old and (abs(new - old) >= least or new == 0):
            state[i, _VALUE] = new
            _move(residual, paths, members[i], new - old)
    return moved


@inner_kernel
def _extrapolate(
    residual: Residual, paths: Paths, members: np.ndarray, state: np.ndarray, momentum: float
) -> int:
    """Go on along the last steps, but not across zero. Drop what stays zero; count the rest."""
    kept = 0
    for i in range(len(members)):
        old = state[i, _VALUE]
        new = old + momentum * (old - state[i, _PREVIOUS])
        new = new if new * old > 0 else old - old
        if new != old:
            _move(residual, paths, members[i], new - old)
        stays = (old != 0) | (state[i, _PREVIOUS] != 0)
        for column in range(4):
            members[kept, column] = members[i, column]
        state[kept, _VALUE], state[kept, _PREVIOUS], state[kept, _RATE] = new, old, state[i, _RATE]
        kept += stays
    return kept


@inner_kernel
def _collect(found: np.ndarray, starts: np.ndarray, vectors: np.ndarray, layout: Layout) -> int:
    """List the entries in some vectors."""
    n, entry = 0, np.intp(0)
    for vector in vectors:
        start, count = vector_start(layout, vector)
        entry = seek(starts, start, entry)
        while entry < len(starts) and starts[entry] < start + count:
            found[n] = entry
            n, entry = n + 1, entry + 1
    return n


@inner_kernel
def _enlist(
    members: np.ndarray,
    state: np.ndarray,
    found: np.ndarray,
    entries: Entries,
    residual: Residual,
    origin: int,
) -> int:
    """Fill the working set, and count the places of its masked members.

    It is shuffled, within blocks that stay in the cache: in raster order neighbours drag each
    other along, and momentum makes that diverge.
    """
    noise, n_places = np.uint64(1), 0
    for i in range(len(found)):
        noise = noise * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        other = i - (np.intp(noise >> np.uint64(32)) * (i % _SHUFFLE_BLOCK + 1) >> 32)
        members[i, _ENTRY] = members[other, _ENTRY]
        members[other, _ENTRY] = i
    for i in range(len(found)):
        entry = found[members[i, _ENTRY]]
        start, k = entries.starts[entry], entries.atoms[entry]
        members[i, _START], members[i, _ATOM], members[i, _PATH] = start, k, _CLEAR
        state[i, _VALUE] = state[i, _PREVIOUS] = entries.values[entry]
        state[i, _RATE] = 1 / (residual.norms[k] + residual.ridges[k])
        if not _is_clear(residual, start, origin):
            members[i, _PATH] = _CUT
            n_places += _count_places(residual, start - origin)
    return n_places


@inner_kernel
def _cut_members(
    members: np.ndarray, state: np.ndarray, residual: Residual, cutouts: Cutouts, origin: int
) -> None:
    first = np.intp(0)
    for i in range(len(members)):
        if members[i, _PATH] == _CUT:
            k, span = members[i, _ATOM], cutouts.spans[members[i, _ENTRY]]
            count, norm = _cut(residual, cutouts, first, members[i, _START], origin, k)
            span[0], span[1], first = first, count, first + count
            curvature = residual.crowding * norm + residual.ridges[k]
            state[i, _RATE] = 1 / max(curvature, 1e-12 * residual.norms[k])


@kernel
def _find_neighbours(
    residual: Residual, entries: Entries, found: np.ndarray, gram: np.ndarray
) -> Neighbours:
    """The neighbours of some entries; none if they would be no cheaper than the residual."""
    starts, atoms, reach, lanes = entries.starts, entries.atoms, gram.shape[2] // 2, lanes_of(gram)
    rows = np.empty((len(found), 3), np.intp)
    low = high = size = 0
    for i in range(len(found)):
        while starts[found[low]] < starts[found[i]] - reach:
            low += 1
        while high < len(found) and starts[found[high]] <= starts[found[i]] + reach:
            high += 1
        rows[i, 0], rows[i, 1], rows[i, 2] = low, high - low, size
        size += -((low - high) // lanes) * lanes
    n = len(found) if 3 * size < len(found) * residual.packed.shape[1] else 0
    products = np.zeros(size if n else 0, gram.dtype)
    near = Neighbours(np.zeros(n + lanes, gram.dtype), rows[:n], products)
    for i in range(n):
        start, k = starts[found[i]], np.intp(atoms[found[i]])
        near.correlations[i] = _dot_whole(residual, start, k)
        for j in range(rows[i, 1]):
            other = found[rows[i, 0] + j]
            near.products[rows[i, 2] + j] = gram[k, atoms[other], reach + starts[other] - start]
    return near


@kernel
def descend(
    residual: Residual,
    entries: Entries,
    awake: np.ndarray,
    pieces: np.ndarray,
    layout: Layout,
    gram: np.ndarray,
    effort: Effort,
    positive: bool,
) -> None:
    """Coordinate descent on the entries in ``awake[a:b]``, for each piece ``(a, b)`` in turn.

    ``gram`` holds the overlaps of 1-D atoms, or nothing.
    """
    real = residual.values.dtype.type
    for piece in range(len(pieces)):
        vectors = awake[pieces[piece, 0] : pieces[piece, 1]]
        if not len(vectors):
            continue
        sample = vectors[0] // len(layout.starts)
        origin = sample * layout.sample_size
        first = seek(entries.starts, vector_start(layout, vectors[0])[0], np.intp(0))
        start, count = vector_start(layout, vectors[-1])
        found = np.empty(seek(entries.starts, start + count, first) - first, np.intp)
        n = _collect(found, entries.starts, vectors, layout)
        found = found[:n]
        members, state = np.empty((n, 4), np.intp), np.empty((n, 3), residual.values.dtype)
        n_places = _enlist(members, state, found, entries, residual, origin)
        cutouts = _new_cutouts(residual, n_places, n)
        _cut_members(members, state, residual, cutouts, origin)
        n_by_gram = n if len(gram) and not n_places else 0
        near = _find_neighbours(residual, entries, found[:n_by_gram], gram)
        for i in range(len(near.rows)):
            members[i, _PATH] = _GRAM

        paths = cutouts, near
        n_sweeps = effort.n_sweeps[sample] * (_GRAM_EFFORT if len(near.rows) else 1)
        beta, before, least = real(effort.beta[sample]), real(0), real(0)
        is_wide = len(residual.offsets) >= _WIDE and not len(near.rows)
        for sweep in range(n_sweeps):
            relaxation = real(_RELAXATION if 0 < sweep < n_sweeps - 2 else 1)
            moved = _sweep(residual, paths, members[:n], state, beta, positive, relaxation, least)
            least = real(_SMALL_STEP * np.sqrt(moved / max(n, 1)) * is_wide)
            if sweep % 2 == 1 and sweep < n_sweeps - 2:
                momentum = real(effort.momentum[sample] if moved < before else 0)
                n, before = _extrapolate(residual, paths, members[:n], state, momentum), moved

        values = np.zeros(len(found), residual.values.dtype)
        for i in range(n):
            values[members[i, _ENTRY]] = state[i, _VALUE]
        for i, entry in enumerate(found):
            change = values[i] - entries.values[entry]
            if len(near.rows) and change != 0:
                k = np.intp(entries.atoms[entry])
                _subtract_whole(residual, entries.starts[entry], k, change)
            entries.values[entry] = values[i]


@kernel
def add_patches(gradient: np.ndarray, residual: Residual, entries: Entries) -> None:
    """The filter gradient of sparse codes, packed like the atoms: ``Σ z·(the patch under z)``."""
    width = residual.width
    for i in range(len(entries.starts)):
        for c in range(len(residual.offsets)):
            cell = entries.atoms[i] * gradient.shape[1] + c * len(width)
            patch = load_narrow(residual.values, entries.starts[i] + residual.offsets[c], width)
            store(gradient, cell, load_narrow(gradient, cell, width) + patch * entries.values[i])


@kernel
def add_lag_products(products: np.ndarray, entries: Entries, lag_rows: np.ndarray) -> None:
    """Add ``z_i·z_j`` at ``[atom i, row, column, atom j]`` for overlapping entries with i < j."""
    starts, atoms, values = entries
    n, row_length = len(starts), products.shape[2]
    for row in range(len(lag_rows) // 2, len(lag_rows)):
        low = 0
        for i in range(n):
            corner = starts[i] + lag_rows[row]
            while low < n and (low <= i or starts[low] < corner):
                low += 1
            j = low
            while j < n and starts[j] < corner + row_length:
                products[atoms[i], row, starts[j] - corner, atoms[j]] += values[i] * values[j]
                j += 1
