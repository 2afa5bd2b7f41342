"""One step of the gradient flow and its derivatives, fused over a strip of positions.

With responses ``r = W u`` and pooled energies ``e = mixing @ r²``, the field is
``Wᵀ(r · (spreading @ h + linear))``, where ``h = b·v·p(2v − 1)`` and ``v = (1 + a·e)^−½``.
The *controls* ``a`` and ``b`` are maps of half the resolution, one of each for each pool.
"""

from typing import Any, NamedTuple

import numpy as np

from .convolution import STRIP, Layout, Operand, add_outer, locate_strip, multiply
from .jit import inner_kernel, kernel
from .simd import (
    add_pairs,
    keep_first,
    lanes_of,
    load,
    load_doubled,
    log,
    splat,
    sqrt,
    store,
    total,
)

N_COEFFICIENTS = 7  # of an activation; stored weights have this many
N_STRIPS = 8  # that `pull_back` holds at once


class StepWeights(NamedTuple):
    """The weights of one step. Each matrix stands beside its transpose."""

    filters: np.ndarray  # (K, taps)
    filters_t: np.ndarray
    mixing: np.ndarray  # (J, K)
    mixing_t: np.ndarray
    spreading: np.ndarray  # (K, J)
    spreading_t: np.ndarray
    polynomials: np.ndarray  # (J, N_COEFFICIENTS), lowest power first
    linear: float


class Controls(NamedTuple):
    """Flat maps. Their layout's taps are the offsets of each pool's ``a``, then of each ``b``."""

    values: np.ndarray
    layout: Layout


@kernel
def _locate(controls: Controls, first: int, stop: int) -> Operand:
    starts = locate_strip(controls.layout, first, stop, np.intp(0))[0]
    return controls.values, controls.layout.taps, starts


@inner_kernel
def _control(controls: Operand, row: int, column: int) -> Any:
    return load_doubled(controls[0], controls[1][row] + controls[2][column])


@kernel
def _operand(scratch: Operand, number: int, height: int, width: int) -> Operand:
    """One of the `N_STRIPS` strips in the scratch space. All share their offsets."""
    values, rows, columns = scratch
    return values[number * (len(values) // N_STRIPS) :], rows[:height], columns[:width]


@kernel
def _pool(
    patches: Operand, counts: np.ndarray, step: StepWeights, controls: Operand, scratch: Operand
) -> tuple[Operand, Operand, Operand]:
    """The responses, their squares and ``v``, in strips 0 to 2."""
    n_groups, n_filters = step.mixing.shape
    responses = _operand(scratch, 0, n_filters, len(counts))
    squares = _operand(scratch, 1, n_filters, len(counts))
    pooled = _operand(scratch, 2, n_groups, len(counts))
    r, rows, columns = responses
    multiply(responses, step.filters, patches, np.bool_(False))
    for k in range(n_filters):
        for j in range(len(counts)):
            cell = rows[k] + columns[j]
            response = keep_first(load(r, cell), counts[j])
            store(r, cell, response)
            store(squares[0], cell, response * response)
    multiply(pooled, step.mixing, squares, np.bool_(False))
    for k in range(n_groups):
        for j in range(len(counts)):
            cell = rows[k] + columns[j]
            store(pooled[0], cell, 1 / sqrt(load(pooled[0], cell) * _control(controls, k, j) + 1))
    return responses, squares, pooled


@inner_kernel
def _horner(v: Any, polynomials: np.ndarray, k: int) -> tuple[Any, Any]:
    """``p`` and ``p′`` at ``2v − 1``."""
    w = v * 2 - 1
    slope = splat(polynomials, polynomials[k, N_COEFFICIENTS - 1])
    value = slope * w + polynomials[k, N_COEFFICIENTS - 2]
    for power in range(N_COEFFICIENTS - 3, -1, -1):
        slope = slope * w + value
        value = value * w + polynomials[k, power]
    return value, slope


@kernel
def _gains(
    pooled: Operand, step: StepWeights, controls: Operand, scratch: Operand
) -> tuple[Operand, Operand]:
    """``h`` and ``spreading @ h``, in strips 3 and 4."""
    values, rows, columns = pooled
    weights = _operand(scratch, 3, len(rows), len(columns))
    gains = _operand(scratch, 4, len(step.filters), len(columns))
    for k in range(len(rows)):
        for j in range(len(columns)):
            v = load(values, rows[k] + columns[j])
            height = _control(controls, len(rows) + k, j)
            store(weights[0], rows[k] + columns[j], height * v * _horner(v, step.polynomials, k)[0])
    multiply(gains, step.spreading, weights, np.bool_(False))
    return weights, gains


@kernel
def add_field(
    field: np.ndarray,
    state: np.ndarray,
    layout: Layout,
    step: StepWeights,
    controls: Controls,
    vectors: tuple[int, int],
    scratch: Operand,
) -> None:
    """Add ``Wᵀψ′(W u)`` to ``field``."""
    for first in range(vectors[0], vectors[1], STRIP):
        starts, counts, _ = locate_strip(layout, first, vectors[1], np.intp(0))
        local = _locate(controls, first, vectors[1])
        responses, _, pooled = _pool((state, layout.taps, starts), counts, step, local, scratch)
        gains = _gains(pooled, step, local, scratch)[1][0]
        r, rows, columns = responses
        for k in range(len(rows)):
            for j in range(len(columns)):
                cell = rows[k] + columns[j]
                store(r, cell, load(r, cell) * (load(gains, cell) + step.linear))
        multiply((field, layout.taps, starts), step.filters_t, responses, np.bool_(True))


@kernel
def sum_potentials(
    state: np.ndarray,
    layout: Layout,
    step: StepWeights,
    controls: Controls,
    vectors: tuple[int, int],
    integrals: np.ndarray,
    scratch: Operand,
) -> float:
    """``Σψ(W u)`` over some vectors. ``integrals`` weighs ``1/v``, ``log v``, ``v``, ``v²``, …"""
    energy = 0.0
    for first in range(vectors[0], vectors[1], STRIP):
        starts, counts, _ = locate_strip(layout, first, vectors[1], np.intp(0))
        local = _locate(controls, first, vectors[1])
        _, squares, pooled = _pool((state, layout.taps, starts), counts, step, local, scratch)
        values, rows, columns = squares
        for k in range(len(rows)):
            for j in range(len(columns) if step.linear else 0):
                energy += step.linear / 2 * total(load(values, rows[k] + columns[j]))
        for k in range(len(integrals)):
            potentials = splat(values, 0)
            for j in range(len(columns)):
                v = power = load(pooled[0], rows[k] + columns[j])
                potential = (1 / v - 1) * integrals[k, 0] + log(v) * integrals[k, 1]
                for term in range(2, N_COEFFICIENTS):
                    potential += (power - 1) * integrals[k, term]
                    power *= v
                height = _control(local, len(integrals) + k, j)
                potentials += potential * height / _control(local, k, j)
            energy += total(potentials)
    return energy


@kernel
def pull_back(
    d_state: np.ndarray,
    d_step: StepWeights,
    d_logs: np.ndarray,
    d_field: np.ndarray,
    state: np.ndarray,
    layout: Layout,
    step: StepWeights,
    controls: Controls,
    n_vectors: int,
    for_filters: bool,
    scratch: Operand,
) -> None:
    """Add the derivatives of ``⟨d_field, field⟩`` in the state, the logarithms of the controls,
    and one half of the weights.

    That half is the filters or the activations. The strip's forward pass is computed again.
    """
    n_groups, n_filters = step.mixing.shape
    lanes = lanes_of(state)
    moments = np.zeros(N_COEFFICIENTS * lanes, state.dtype)
    for first in range(0, n_vectors, STRIP):
        starts, counts, _ = locate_strip(layout, first, n_vectors, np.intp(0))
        patches, d_patches = (state, layout.taps, starts), (d_field, layout.taps, starts)
        local = _locate(controls, first, n_vectors)
        responses, squares, pooled = _pool(patches, counts, step, local, scratch)
        weights, gains = _gains(pooled, step, local, scratch)
        r, rows, columns = responses
        d_responses = _operand(scratch, 5, n_filters, len(columns))
        d_gains = _operand(scratch, 6, n_filters, len(columns))
        d_pooled = _operand(scratch, 7, n_groups, len(columns))

        multiply(d_responses, step.filters, d_patches, np.bool_(False))
        for k in range(n_filters):
            for j in range(len(columns)):
                cell = rows[k] + columns[j]
                incoming = keep_first(load(d_responses[0], cell), counts[j])
                response, gain = load(r, cell), load(gains[0], cell) + step.linear
                store(d_gains[0], cell, incoming * response)
                store(d_responses[0], cell, incoming * gain)
                store(gains[0], cell, response * gain)  # from here on, the activations
        if for_filters:
            add_outer(d_step.filters, gains, d_patches)
        else:
            add_outer(d_step.spreading, d_gains, weights)

        multiply(d_pooled, step.spreading_t, d_gains, np.bool_(False))
        for k in range(n_groups):
            for j in range(len(columns)):
                cell = rows[k] + columns[j]
                v = load(pooled[0], cell)
                term = load(d_pooled[0], cell) * v * _control(local, n_groups + k, j)
                value, slope = _horner(v, step.polynomials, k)
                bend = term * (value * -0.5 - v * slope)
                store(d_pooled[0], cell, bend * v * v * _control(local, k, j))
                add_pairs(d_logs, local[1][k] + local[2][j], bend * (1 - v * v))
                add_pairs(d_logs, local[1][n_groups + k] + local[2][j], term * value)
                if not for_filters:
                    for power in range(N_COEFFICIENTS):
                        store(moments, power * lanes, load(moments, power * lanes) + term)
                        term *= v * 2 - 1
            for power in range(0 if for_filters else N_COEFFICIENTS):
                d_step.polynomials[k, power] += total(load(moments, power * lanes))
                store(moments, power * lanes, splat(moments, 0))
        if not for_filters:
            add_outer(d_step.mixing, d_pooled, squares)

        multiply(squares, step.mixing_t, d_pooled, np.bool_(False))
        for k in range(n_filters):
            for j in range(len(columns)):
                cell = rows[k] + columns[j]
                through_pool = load(squares[0], cell) * load(r, cell) * 2
                store(d_responses[0], cell, load(d_responses[0], cell) + through_pool)
        if for_filters:
            add_outer(d_step.filters, d_responses, patches)
        multiply((d_state, layout.taps, starts), step.filters_t, d_responses, np.bool_(True))
