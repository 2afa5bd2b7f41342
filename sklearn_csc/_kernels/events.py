"""Fitting each event again, with its neighbours taken out."""

from typing import NamedTuple

import numpy as np

from .jit import inner_kernel, kernel


class Templates(NamedTuple):
    """Unit-norm atoms, as offsets in a flat, padded residual."""

    filters: np.ndarray  # (K, n_taps)
    taps: np.ndarray
    search: np.ndarray  # the moves that an event may make
    near: np.ndarray  # the 3^rank positions between which an atom is interpolated
    corners: np.ndarray  # (3^rank, rank): the same, as −1, 0 or 1 along each axis
    grams: np.ndarray  # (K, 3^rank, 3^rank): the products of an atom at these positions


class Fits(NamedTuple):
    cells: np.ndarray
    atoms: np.ndarray
    offsets: np.ndarray  # (n, rank), below half a position
    amplitudes: np.ndarray


@inner_kernel
def _interpolation(corners: np.ndarray, offset: np.ndarray, weights: np.ndarray) -> None:
    """The weights of a parabola through three positions, along each axis."""
    for j in range(len(weights)):
        weights[j] = 1
        for axis in range(len(offset)):
            t, side = offset[axis], corners[j, axis]
            weights[j] *= t * (t + side) / 2 if side else 1 - t * t


@inner_kernel
def _gather(residual: np.ndarray, cell: int, taps: np.ndarray, patch: np.ndarray) -> None:
    for tap in range(len(taps)):
        patch[tap] = residual[np.uintp(cell + taps[tap])]


@kernel
def add_events(
    residual: np.ndarray, templates: Templates, fits: Fits, which: np.ndarray, sign: float
) -> None:
    weights = np.empty(len(templates.near), residual.dtype)
    for e in which:
        _interpolation(templates.corners, fits.offsets[e], weights)
        atom = templates.filters[fits.atoms[e]]
        for j in range(len(weights) if fits.amplitudes[e] else 0):
            origin = fits.cells[e] + templates.near[j]
            factor = sign * fits.amplitudes[e] * weights[j]
            for tap in range(len(atom)):
                residual[np.uintp(origin + templates.taps[tap])] += factor * atom[tap]


@kernel
def refit(
    residual: np.ndarray,
    is_inside: np.ndarray,
    templates: Templates,
    fits: Fits,
    order: np.ndarray,
    positive: bool,
) -> None:
    """Give each event in turn the atom, position and amplitude that leave the least."""
    filters, taps, search, near, corners, grams = templates
    patches, middle = np.empty((len(search), len(taps)), residual.dtype), len(near) // 2
    products, patch = np.empty((len(search), len(filters)), residual.dtype), patches[0]
    responses, weights = np.empty(len(near), residual.dtype), np.empty(len(near), residual.dtype)
    for turn, e in enumerate(order):
        add_events(residual, templates, fits, order[turn : turn + 1], 1.0)
        best, origin = -np.inf, fits.cells[e]
        for j in range(len(search)):
            _gather(residual, origin + search[j], taps, patches[j])
        np.dot(patches, filters.T, products)
        for j in range(len(search)):
            for k in range(len(filters) if is_inside[origin + search[j]] else 0):
                strength = products[j, k] if positive else abs(products[j, k])
                if strength > best:
                    best, fits.cells[e], fits.atoms[e] = strength, origin + search[j], k
        first = (len(search) - len(near)) // 2
        for j in range(len(near)):
            if fits.cells[e] == origin:  # most stay, and their neighbours were searched
                responses[j] = products[first + j, fits.atoms[e]]
            else:
                _gather(residual, fits.cells[e] + near[j], taps, patch)
                responses[j] = np.dot(patch, filters[fits.atoms[e]])
        for axis in range(corners.shape[1]):
            step = 3 ** (corners.shape[1] - 1 - axis)
            before, after = responses[middle - step], responses[middle + step]
            bend = 2 * responses[middle] - before - after
            vertex = (after - before) / (2 * bend) if bend * responses[middle] > 0 else 0.0
            fits.offsets[e, axis] = min(max(vertex, -0.5), 0.5)
        _interpolation(corners, fits.offsets[e], weights)
        energy = np.dot(weights, np.dot(grams[fits.atoms[e]], weights))
        amplitude = np.dot(weights, responses) / max(energy, 1e-6)
        fits.amplitudes[e] = max(amplitude, 0) if positive else amplitude
        add_events(residual, templates, fits, order[turn : turn + 1], -1.0)
