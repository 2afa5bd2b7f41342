"""The convolutional lasso on a list of non-zeros: no dense code array exists."""

from typing import NamedTuple

import numpy as np

from .convolution import STRIP, Layout, Operand, multiply
from .jit import inner_kernel, kernel
from .simd import (
    keep_first,
    lanes_of,
    largest,
    load,
    load_narrow,
    maximum,
    splat,
    store,
    total,
    where_greater,
)
from .tiles import TILE_WIDTH

_START, _ATOM, _CLEAR, _ENTRY = range(4)  # a working set's members; clear of gaps and edges
_VALUE, _PREVIOUS, _RATE = range(3)  # their state
_SHUFFLE_BLOCK = 512
_RELAXATION = 1.3


class Entries(NamedTuple):
    """Non-zero codes, sorted by where their patches start in the batch's flat buffer."""

    starts: np.ndarray
    atoms: np.ndarray
    values: np.ndarray


class Canvas(NamedTuple):
    """The residual, and all that it takes to lay one atom on it."""

    residual: np.ndarray  # flat; zero where nothing is observed, except in ghosts
    observed: np.ndarray  # 1 or 0, for one sample or for each
    twins: np.ndarray
    packed: np.ndarray  # (K + 1, chunks * lanes): the atoms, then ones over an atom's extent
    offsets: np.ndarray  # of the chunks
    width: tuple[int, ...]  # one entry for each lane of a chunk
    sample_size: int


class Survey(NamedTuple):
    """What the last scan of each vector of positions found."""

    peak: np.ndarray  # the largest correlation
    violation: np.ndarray  # the largest breach of the optimality conditions
    unsettled: np.ndarray  # the same among the non-zeros
    mass: np.ndarray  # Σ|z|
    alignment: np.ndarray  # Σ z·correlation
    strength: np.ndarray  # by position: the largest correlation of an unused atom
    choice: np.ndarray  # by position: that atom


class Plan(NamedTuple):
    """How each sample descends in one round."""

    beta: np.ndarray
    n_sweeps: np.ndarray
    momentum: np.ndarray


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
    residual, observed, twins, packed, offsets, width, sample_size = canvas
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
def _seek(starts: np.ndarray, start: int, low: int) -> int:
    """The first entry from ``low`` on that does not lie before ``start``."""
    high = len(starts)
    while low < high and starts[low] < start:
        middle = (low + high) // 2
        if starts[middle] < start:
            low = middle + 1
        else:
            high = middle
    return low


@inner_kernel
def _vector_start(layout: Layout, vector: int) -> tuple[int, int]:
    sample, own = divmod(vector, len(layout.starts))
    return sample * layout.sample_size + layout.starts[own], layout.counts[own]


@kernel
def scan(
    survey: Survey,
    vectors: np.ndarray,
    residual: np.ndarray,
    layout: Layout,
    filters: np.ndarray,
    entries: Entries,
    beta: float,
    positive: bool,
    strip: Operand,
    known: tuple[np.ndarray, int],
) -> None:
    """Survey the chosen vectors. ``known`` may hold ``Dᵀr`` from a flat index on, by FFT."""
    values, rows, columns = strip
    responses, known_from = known
    lanes, entry = lanes_of(values), np.intp(0)
    starts, counts = np.empty(STRIP, np.intp), np.empty(STRIP, np.intp)
    for first in range(0, len(vectors), STRIP):
        n_real = min(STRIP, len(vectors) - first)
        for j in range(STRIP):
            starts[j], counts[j] = _vector_start(layout, vectors[first + min(j, n_real - 1)])
        if len(responses):
            for k in range(len(filters)):
                for j in range(n_real):
                    cell = k * responses.shape[1] + starts[j] - known_from
                    store(values, rows[k] + columns[j], load(responses, cell))
        else:
            patches = (residual, layout.taps, starts[: -(-n_real // TILE_WIDTH) * TILE_WIDTH])
            multiply(strip, filters, patches, np.bool_(False))
        for j in range(n_real):
            peak = violation = mass = alignment = 0.0
            entry = _seek(entries.starts, starts[j], entry)
            while entry < len(entries.starts) and entries.starts[entry] < starts[j] + counts[j]:
                code = entries.values[entry]
                if code != 0:
                    cell = (
                        rows[entries.atoms[entry]] + columns[j] + entries.starts[entry] - starts[j]
                    )
                    correlation = np.float64(values[cell])
                    peak = max(peak, correlation if positive else abs(correlation))
                    violation = max(violation, abs(correlation - np.copysign(beta, code)))
                    mass += abs(code)
                    alignment += code * correlation
                    values[cell] = 0
                entry += 1
            best = choice = splat(values, 0)
            for k in range(len(filters)):
                strength = load(values, rows[k] + columns[j])
                strength = strength if positive else abs(strength)
                choice = where_greater(strength, best, k, choice)
                best = maximum(strength, best)
            best, vector = keep_first(best, counts[j]), vectors[first + j]
            store(survey.strength, vector * lanes, best)
            store(survey.choice, vector * lanes, choice)
            survey.peak[vector] = max(peak, largest(best))
            survey.unsettled[vector] = violation
            survey.violation[vector] = max(violation, largest(best) - beta)
            survey.mass[vector], survey.alignment[vector] = mass, alignment


@inner_kernel
def _copy_until(
    merged: Entries, new: int, entries: Entries, old: int, last: int
) -> tuple[int, int]:
    while old < len(entries.starts) and entries.starts[old] <= last:
        merged.starts[new], merged.atoms[new] = entries.starts[old], entries.atoms[old]
        merged.values[new] = entries.values[old]
        new += entries.values[old] != 0
        old += 1
    return old, new


@kernel
def admit(
    entries: Entries,
    survey: Survey,
    awake: np.ndarray,
    layout: Layout,
    bars: np.ndarray,
    peaks_only: bool,
) -> Entries:
    """Drop the zeros, and add each position's strongest atom if it is over its sample's bar.

    With ``peaks_only`` it must also beat its neighbours, whose atoms are nearly collinear with it.
    """
    strength, lanes = survey.strength, lanes_of(survey.strength)
    room = len(entries.starts) + 1
    for vector in awake:
        bar = bars[vector // len(layout.starts)]
        room += int(total(where_greater(load(strength, vector * lanes), bar, 1, 0)))
    merged = Entries(
        np.empty(room, np.intp), np.empty(room, np.int32), np.empty(room, strength.dtype)
    )
    old = new = np.intp(0)
    for vector in awake:
        start, count = _vector_start(layout, vector)
        sample, own = divmod(vector, len(layout.starts))
        bar = strength.dtype.type(bars[sample])
        for lane in range(count if survey.peak[vector] > bar else 0):
            cell, place = vector * lanes + lane, layout.places[own] + lane
            if strength[cell] <= bar or (
                peaks_only
                and (
                    (place > 0 and strength[cell - 1] >= strength[cell])
                    or (place < layout.map_size - 1 and strength[cell + 1] > strength[cell])
                )
            ):
                continue
            old, new = _copy_until(merged, new, entries, old, start + lane)
            merged.starts[new], merged.atoms[new] = start + lane, survey.choice[cell]
            merged.values[new] = 0
            new += 1
    new = _copy_until(merged, new, entries, old, np.intp(2**62))[1]
    return Entries(merged.starts[:new], merged.atoms[:new], merged.values[:new])


@inner_kernel
def _move(canvas: Canvas, origin: int, member: np.ndarray, amount: float) -> None:
    start, k = member[_START], member[_ATOM]
    if member[_CLEAR]:
        _subtract(canvas, start, k, amount)
    else:
        _visit_observed(canvas, origin, start - origin, k, amount)


@inner_kernel
def _sweep(
    canvas: Canvas,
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
        if members[i, _CLEAR]:
            product = _inner(canvas, canvas.residual, start, k)
        else:
            product = _visit_observed(canvas, origin, start - origin, k, zero)[0]
        rate = relaxation * state[i, _RATE]
        target, cut = old + rate * product, rate * beta
        new = max(target - cut, zero) + (zero if positive else min(target + cut, zero))
        if new != old:
            state[i, _VALUE] = new
            moved += (new - old) * (new - old)
            _move(canvas, origin, members[i], new - old)
    return moved


@inner_kernel
def _extrapolate(
    canvas: Canvas, origin: int, members: np.ndarray, state: np.ndarray, momentum: float
) -> int:
    """Go on along the last steps, but not across zero. Drop what stays zero; count the rest."""
    kept = 0
    for i in range(len(members)):
        old = state[i, _VALUE]
        new = old + momentum * (old - state[i, _PREVIOUS])
        new = new if new * old > 0 else old - old
        if new != old:
            _move(canvas, origin, members[i], new - old)
        stays = (old != 0) | (state[i, _PREVIOUS] != 0)
        for column in range(4):
            members[kept, column] = members[i, column]
        state[kept, _VALUE], state[kept, _PREVIOUS], state[kept, _RATE] = new, old, state[i, _RATE]
        kept += stays
    return kept


@inner_kernel
def _collect(found: np.ndarray, starts: np.ndarray, vectors: np.ndarray, layout: Layout) -> int:
    """List the entries in some vectors, shuffled within blocks that stay in the cache.

    In raster order neighbours drag each other along, and momentum makes that diverge.
    """
    n, entry, noise = 0, np.intp(0), np.uint64(1)
    for vector in vectors:
        start, count = _vector_start(layout, vector)
        entry = _seek(starts, start, entry)
        while entry < len(starts) and starts[entry] < start + count:
            noise = noise * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            other = n - (np.intp(noise >> np.uint64(32)) * (n % _SHUFFLE_BLOCK + 1) >> 32)
            found[n] = found[other]
            found[other] = entry
            n, entry = n + 1, entry + 1
    return n


@kernel
def descend(
    canvas: Canvas,
    entries: Entries,
    awake: np.ndarray,
    pieces: np.ndarray,
    layout: Layout,
    norms: np.ndarray,
    crowding: int,
    plan: Plan,
    positive: bool,
) -> None:
    """Coordinate descent on the entries in ``awake[a:b]``, for each piece ``(a, b)`` in turn."""
    real = canvas.residual.dtype.type
    for piece in range(len(pieces)):
        vectors = awake[pieces[piece, 0] : pieces[piece, 1]]
        if not len(vectors):
            continue
        sample = vectors[0] // len(layout.starts)
        origin = sample * layout.sample_size
        first = _seek(entries.starts, _vector_start(layout, vectors[0])[0], np.intp(0))
        start, count = _vector_start(layout, vectors[-1])
        found = np.empty(_seek(entries.starts, start + count, first) - first, np.intp)
        n = _collect(found, entries.starts, vectors, layout)
        members, state = np.empty((n, 4), np.intp), np.empty((n, 3), canvas.residual.dtype)
        for i in range(n):
            start, k = entries.starts[found[i]], np.intp(entries.atoms[found[i]])
            mask_start = start if len(canvas.observed) > canvas.sample_size else start - origin
            clear = _inner(canvas, canvas.observed, mask_start, len(norms)) == len(layout.taps)
            norm = norms[k]
            if not clear:
                norm = crowding * _visit_observed(canvas, origin, start - origin, k, real(0))[1]
            members[i, _START], members[i, _ATOM] = start, k
            members[i, _CLEAR], members[i, _ENTRY] = clear, found[i]
            state[i, _VALUE] = state[i, _PREVIOUS] = entries.values[found[i]]
            state[i, _RATE] = 1 / max(norm, 1e-12 * norms[k])
            entries.values[found[i]] = 0

        beta, n_sweeps, before = real(plan.beta[sample]), plan.n_sweeps[sample], real(0)
        for sweep in range(n_sweeps):
            relaxation = real(_RELAXATION if 0 < sweep < n_sweeps - 2 else 1)
            moved = _sweep(canvas, origin, members[:n], state, beta, positive, relaxation)
            if sweep % 2 == 1 and sweep < n_sweeps - 2:
                momentum = real(plan.momentum[sample] if moved < before else 0)
                n, before = _extrapolate(canvas, origin, members[:n], state, momentum), moved
        for i in range(n):
            entries.values[members[i, _ENTRY]] = state[i, _VALUE]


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
