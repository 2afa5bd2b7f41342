"""Scanning a residual for atoms that should join the working set."""

from typing import NamedTuple

import numpy as np

from .convolution import STRIP, Layout, Operand, multiply
from .jit import inner_kernel, kernel
from .simd import keep_first, lanes_of, largest, load, maximum, splat, store, total, where_greater
from .tiles import TILE_WIDTH

_NEARBY = 2  # entries, within which most searches end


class Entries(NamedTuple):
    """Non-zero codes, sorted by where their patches start in the batch's flat buffer."""

    starts: np.ndarray
    atoms: np.ndarray
    values: np.ndarray


class Survey(NamedTuple):
    """What the last scan of each vector of positions found."""

    peak: np.ndarray  # the largest correlation
    violation: np.ndarray  # the largest breach of the optimality conditions
    unsettled: np.ndarray  # the same among the non-zeros
    mass: np.ndarray  # Σ|z|
    alignment: np.ndarray  # Σ z·correlation
    strength: np.ndarray  # by position: the largest correlation of an unused atom
    choice: np.ndarray  # by position: that atom


class FirstScan(NamedTuple):
    """``Dᵀr`` before there were codes. In one axis, the atoms' overlaps bring it up to date."""

    responses: np.ndarray  # (vectors, K, lanes), or empty
    overlaps: np.ndarray  # with a vector of zeros at each end; if empty, a scan fills ``responses``


@inner_kernel
def seek(starts: np.ndarray, start: int, low: int) -> int:
    """The first entry from ``low`` on that does not lie before ``start``."""
    high = len(starts)
    if low + _NEARBY < high and starts[low + _NEARBY] >= start:
        high = low + _NEARBY
    while low < high and starts[low] < start:
        middle = (low + high) // 2
        if starts[middle] < start:
            low = middle + 1
        else:
            high = middle
    return low


@inner_kernel
def vector_start(layout: Layout, vector: int) -> tuple[int, int]:
    sample, own = divmod(vector, len(layout.starts))
    return sample * layout.sample_size + layout.starts[own], layout.counts[own]


@inner_kernel
def _recall(
    strip: Operand, first_scan: FirstScan, vectors: np.ndarray, starts: np.ndarray, entries: Entries
) -> None:
    """Fill a strip with the first responses, less those to the entries within reach."""
    (values, rows, columns), (responses, overlaps) = strip, first_scan
    lanes, n_atoms, n_lags = lanes_of(values), len(overlaps), overlaps.shape[2]
    low = np.intp(0)
    for j in range(len(vectors)):
        for k in range(n_atoms):
            store(values, rows[k] + columns[j], load(responses, (vectors[j] * n_atoms + k) * lanes))
        low = seek(entries.starts, starts[j] - n_lags // 2 + lanes, low)
        for entry in range(low, len(entries.starts)):
            lag = n_lags // 2 + starts[j] - entries.starts[entry]
            if lag <= 0:
                break
            first, code = entries.atoms[entry] * n_atoms * n_lags + lag, entries.values[entry]
            for k in range(n_atoms if code != 0 else 0):
                cell = rows[k] + columns[j]
                store(values, cell, load(values, cell) - load(overlaps, first + k * n_lags) * code)


@kernel
def scan(
    survey: Survey,
    vectors: np.ndarray,
    residual: np.ndarray,
    layout: Layout,
    filters: np.ndarray,
    entries: Entries,
    ridges: np.ndarray,
    beta: float,
    positive: bool,
    strip: Operand,
    known: tuple[np.ndarray, int],
    first_scan: FirstScan,
) -> None:
    """Survey the chosen vectors. ``known`` may hold ``Dᵀr`` from a flat index on, by FFT."""
    values, rows, columns = strip
    responses, known_from = known
    lanes, entry = lanes_of(values), np.intp(0)
    starts, counts = np.empty(STRIP, np.intp), np.empty(STRIP, np.intp)
    for first in range(0, len(vectors), STRIP):
        n_real = min(STRIP, len(vectors) - first)
        for j in range(STRIP):
            starts[j], counts[j] = vector_start(layout, vectors[first + min(j, n_real - 1)])
        if len(first_scan.overlaps):
            _recall(strip, first_scan, vectors[first : first + n_real], starts, entries)
        elif len(responses):
            for k in range(len(filters)):
                for j in range(n_real):
                    cell = k * responses.shape[1] + starts[j] - known_from
                    store(values, rows[k] + columns[j], load(responses, cell))
        else:
            patches = (residual, layout.taps, starts[: -(-n_real // TILE_WIDTH) * TILE_WIDTH])
            multiply(strip, filters, patches, np.bool_(False))
        is_first = len(first_scan.responses) and not len(first_scan.overlaps)
        for j in range(n_real):
            for k in range(len(filters) if is_first else 0):
                cell = (vectors[first + j] * len(filters) + k) * lanes
                store(first_scan.responses, cell, load(values, rows[k] + columns[j]))
            peak = violation = mass = alignment = 0.0
            entry = seek(entries.starts, starts[j], entry)
            while entry < len(entries.starts) and entries.starts[entry] < starts[j] + counts[j]:
                code = entries.values[entry]
                if code != 0:
                    cell = (
                        rows[entries.atoms[entry]] + columns[j] + entries.starts[entry] - starts[j]
                    )
                    correlation = np.float64(values[cell] - ridges[entries.atoms[entry]] * code)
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
        start, count = vector_start(layout, vector)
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


@kernel
def mix_spectra(out: np.ndarray, filters: np.ndarray, blocks: np.ndarray) -> None:
    """``einsum("kpf,pbf->kbf", filters, blocks)``, which NumPy does several times slower."""
    for block in range(blocks.shape[1]):
        for k in range(len(filters)):
            sums = out[k, block]
            for f in range(len(sums)):
                sums[f] = 0
            for plane in range(len(blocks)):
                weights, values = filters[k, plane], blocks[plane, block]
                for f in range(len(sums)):
                    sums[f] += weights[f] * values[f]
