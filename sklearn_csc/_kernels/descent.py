"""Coordinate descent on a working set of non-zero codes."""

from typing import NamedTuple

import numpy as np

from .convolution import Layout
from .jit import inner_kernel, kernel
from .simd import keep_first, lanes_of, load, load_narrow, splat, store, total
from .survey import Entries, seek, vector_start

_START, _ATOM, _PATH, _ENTRY = range(4)  # the columns of the working set's members
_VALUE, _PREVIOUS, _RATE = range(3)  # and of their state
_MASKED, _CLEAR, _GRAM = range(3)  # paths: near a gap or an edge; elsewhere; through `Band`
_SHUFFLE_BLOCK = 512
_RELAXATION = 1.3
_GRAM_EFFORT = 3  # sweeps for each planned one, since they cost so little


class Canvas(NamedTuple):
    """The residual, and all that it takes to lay one atom on it."""

    residual: np.ndarray  # flat; zero where nothing is observed, except in ghosts
    observed: np.ndarray  # 1 or 0, for one sample or for each
    twins: np.ndarray
    packed: np.ndarray  # (K + 1, chunks * lanes): the atoms, then ones over an atom's extent
    offsets: np.ndarray  # of the chunks
    width: tuple[int, ...]  # one entry for each lane of a chunk
    sample_size: int
    norms: np.ndarray  # of the atoms, squared
    crowding: int  # how often an atom longer than a circular signal can land on itself


class Plan(NamedTuple):
    """How each sample descends in one round."""

    beta: np.ndarray
    n_sweeps: np.ndarray
    momentum: np.ndarray


class Band(NamedTuple):
    """The products of each member's atom with its neighbours', and of all with the residual.

    For long atoms in one axis, a member has far fewer neighbours than taps.
    """

    correlations: np.ndarray
    rows: np.ndarray  # (n, 3): first neighbour, number of neighbours, place in ``products``
    products: np.ndarray


@inner_kernel
def _inner(canvas: Canvas, values: np.ndarray, start: int, k: int) -> float:
    packed, offsets, width = canvas.packed, canvas.offsets, canvas.width
    first = k * packed.shape[1]
    even = load_narrow(values, start + offsets[0], width) * load_narrow(packed, first, width)
    odd = keep_first(even, 0)
    for c in range(1, len(offsets) - 1, 2):
        cell = first + c * len(width)
        odd += load_narrow(values, start + offsets[c], width) * load_narrow(packed, cell, width)
        cell += len(width)
        even += load_narrow(values, start + offsets[c + 1], width) * load_narrow(
            packed, cell, width
        )
    if len(offsets) % 2 == 0:
        c = len(offsets) - 1
        atom = load_narrow(packed, first + c * len(width), width)
        odd += load_narrow(values, start + offsets[c], width) * atom
    return total(even + odd)


@inner_kernel
def _subtract(canvas: Canvas, start: int, k: int, amount: float) -> None:
    values, packed, offsets, width = canvas.residual, canvas.packed, canvas.offsets, canvas.width
    first = k * packed.shape[1]
    for c in range(len(offsets)):
        cell, atom = start + offsets[c], load_narrow(packed, first + c * len(width), width)
        store(values, cell, load_narrow(values, cell, width) - atom * amount)


@inner_kernel
def _visit_observed(
    canvas: Canvas, origin: int, place: int, k: int, amount: float
) -> tuple[float, float]:
    """Subtract an atom from the observed cells, in each place that it wraps round to.

    Returns its product with the residual as that was, and its squared norm, over those cells.
    """
    residual, observed, twins, packed, offsets, width, sample_size, _, _ = canvas
    mask_origin = origin if len(observed) > sample_size else 0
    product = norm = keep_first(load_narrow(packed, 0, width), 0)
    while place >= 0:
        for c in range(len(offsets)):
            cell = place + offsets[c]
            atom = load_narrow(packed, k * packed.shape[1] + c * len(width), width)
            atom *= load_narrow(observed, mask_origin + cell, width)
            values = load_narrow(residual, origin + cell, width)
            product += atom * values
            norm += atom * atom
            if amount != 0:
                store(residual, origin + cell, values - atom * amount)
        place = twins[place] if len(twins) else -1
    return total(product), total(norm)


@kernel
def subtract_entries(canvas: Canvas, entries: Entries) -> None:
    """Subtract ``D z`` from the observed cells of the residual."""
    for i in range(len(entries.starts)):
        place = entries.starts[i] % canvas.sample_size
        origin = entries.starts[i] - place
        _visit_observed(canvas, origin, place, np.intp(entries.atoms[i]), entries.values[i])


@kernel
def squared_norms(canvas: Canvas, samples: np.ndarray, norms: np.ndarray) -> None:
    """``‖r‖²`` of the chosen samples, summed in double precision."""
    residual, observed, size = canvas.residual, canvas.observed, canvas.sample_size
    lanes = lanes_of(residual)
    for sample in samples:
        mask_origin = sample * size if len(observed) > size else 0
        norms[sample] = 0
        for block in range(0, size, 16 * lanes):
            sums = splat(residual, 0)
            for cell in range(block, min(block + 16 * lanes, size), lanes):
                values = load(residual, sample * size + cell)
                sums += values * values * load(observed, mask_origin + cell)
            norms[sample] += total(sums)


@inner_kernel
def _move(canvas: Canvas, band: Band, origin: int, member: np.ndarray, amount: float) -> None:
    start, k = member[_START], member[_ATOM]
    if member[_PATH] == _CLEAR:
        _subtract(canvas, start, k, amount)
    elif member[_PATH] == _MASKED:
        _visit_observed(canvas, origin, start - origin, k, amount)
    else:
        row = band.rows[member[_ENTRY]]
        for j in range(0, row[1], lanes_of(band.products)):
            change = load(band.products, row[2] + j) * amount
            store(band.correlations, row[0] + j, load(band.correlations, row[0] + j) - change)


@inner_kernel
def _sweep(
    canvas: Canvas,
    band: Band,
    origin: int,
    members: np.ndarray,
    state: np.ndarray,
    beta: float,
    positive: bool,
    relaxation: float,
) -> float:
    """Minimise along each member in turn; return the squared length of the step."""
    zero = moved = state.dtype.type(0)
    for i in range(len(members)):
        start, k, old = members[i, _START], members[i, _ATOM], state[i, _VALUE]
        if members[i, _PATH] == _CLEAR:
            product = _inner(canvas, canvas.residual, start, k)
        elif members[i, _PATH] == _MASKED:
            product = _visit_observed(canvas, origin, start - origin, k, zero)[0]
        else:
            product = band.correlations[members[i, _ENTRY]]
        rate = relaxation * state[i, _RATE]
        target, cut = old + rate * product, rate * beta
        new = max(target - cut, zero) + (zero if positive else min(target + cut, zero))
        if new != old:
            state[i, _VALUE] = new
            moved += (new - old) * (new - old)
            _move(canvas, band, origin, members[i], new - old)
    return moved


@inner_kernel
def _extrapolate(
    canvas: Canvas, band: Band, origin: int, members: np.ndarray, state: np.ndarray, momentum: float
) -> int:
    """Go on along the last steps, but not across zero. Drop what stays zero; count the rest."""
    kept = 0
    for i in range(len(members)):
        old = state[i, _VALUE]
        new = old + momentum * (old - state[i, _PREVIOUS])
        new = new if new * old > 0 else old - old
        if new != old:
            _move(canvas, band, origin, members[i], new - old)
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
    canvas: Canvas,
    origin: int,
    n_taps: int,
) -> int:
    """Fill the working set, and count its masked members.

    It is shuffled, within blocks that stay in the cache: in raster order neighbours drag each
    other along, and momentum makes that diverge.
    """
    noise, n_masked = np.uint64(1), 0
    for i in range(len(found)):
        noise = noise * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
        other = i - (np.intp(noise >> np.uint64(32)) * (i % _SHUFFLE_BLOCK + 1) >> 32)
        members[i, _ENTRY] = members[other, _ENTRY]
        members[other, _ENTRY] = i
    for i in range(len(found)):
        entry = found[members[i, _ENTRY]]
        start, k = entries.starts[entry], np.intp(entries.atoms[entry])
        mask_start = start if len(canvas.observed) > canvas.sample_size else start - origin
        path, norm = _CLEAR, canvas.norms[k]
        if _inner(canvas, canvas.observed, mask_start, len(canvas.norms)) != n_taps:
            seen = _visit_observed(canvas, origin, start - origin, k, state.dtype.type(0))[1]
            path, norm = _MASKED, max(canvas.crowding * seen, 1e-12 * norm)
            n_masked += 1
        members[i, _START], members[i, _ATOM], members[i, _PATH] = start, k, path
        state[i, _VALUE] = state[i, _PREVIOUS] = entries.values[entry]
        state[i, _RATE] = 1 / norm
    return n_masked


@kernel
def _new_band(canvas: Canvas, entries: Entries, found: np.ndarray, gram: np.ndarray) -> Band:
    """The band of some entries; an empty one if it would be no cheaper than the residual."""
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
    n = len(found) if 3 * size < len(found) * canvas.packed.shape[1] else 0
    band = Band(np.zeros(n + lanes, gram.dtype), rows[:n], np.zeros(size if n else 0, gram.dtype))
    for i in range(n):
        start, k = starts[found[i]], np.intp(atoms[found[i]])
        band.correlations[i] = _inner(canvas, canvas.residual, start, k)
        for j in range(rows[i, 1]):
            other = found[rows[i, 0] + j]
            band.products[rows[i, 2] + j] = gram[k, atoms[other], reach + starts[other] - start]
    return band


@kernel
def descend(
    canvas: Canvas,
    entries: Entries,
    awake: np.ndarray,
    pieces: np.ndarray,
    layout: Layout,
    gram: np.ndarray,
    plan: Plan,
    positive: bool,
) -> None:
    """Coordinate descent on the entries in ``awake[a:b]``, for each piece ``(a, b)`` in turn.

    ``gram`` holds the overlaps of 1-D atoms, or nothing.
    """
    real = canvas.residual.dtype.type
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
        members, state = np.empty((n, 4), np.intp), np.empty((n, 3), canvas.residual.dtype)
        n_masked = _enlist(members, state, found, entries, canvas, origin, len(layout.taps))
        band = _new_band(canvas, entries, found[: n if len(gram) and not n_masked else 0], gram)
        for i in range(len(band.rows)):
            members[i, _PATH] = _GRAM

        n_sweeps = plan.n_sweeps[sample] * (_GRAM_EFFORT if len(band.rows) else 1)
        beta, before = real(plan.beta[sample]), real(0)
        for sweep in range(n_sweeps):
            relaxation = real(_RELAXATION if 0 < sweep < n_sweeps - 2 else 1)
            moved = _sweep(canvas, band, origin, members[:n], state, beta, positive, relaxation)
            if sweep % 2 == 1 and sweep < n_sweeps - 2:
                momentum = real(plan.momentum[sample] if moved < before else 0)
                n, before = _extrapolate(canvas, band, origin, members[:n], state, momentum), moved

        values = np.zeros(len(found), canvas.residual.dtype)
        for i in range(n):
            values[members[i, _ENTRY]] = state[i, _VALUE]
        for i, entry in enumerate(found):
            change = values[i] - entries.values[entry]
            if len(band.rows) and change != 0:
                _subtract(canvas, entries.starts[entry], np.intp(entries.atoms[entry]), change)
            entries.values[entry] = values[i]


@kernel
def add_patches(gradient: np.ndarray, canvas: Canvas, entries: Entries) -> None:
    """The filter gradient of sparse codes, packed like the atoms: ``Σ z·(the patch under z)``."""
    width = canvas.width
    for i in range(len(entries.starts)):
        for c in range(len(canvas.offsets)):
            cell = entries.atoms[i] * gradient.shape[1] + c * len(width)
            patch = load_narrow(canvas.residual, entries.starts[i] + canvas.offsets[c], width)
            store(gradient, cell, load_narrow(gradient, cell, width) + patch * entries.values[i])


@kernel
def add_pairs(products: np.ndarray, entries: Entries, lag_rows: np.ndarray) -> None:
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
