"""Running a flow on signals in their own units, and judging the result without clean data."""

from collections import deque
from collections.abc import Iterator

import numpy as np

from .._ops.geometry import spatial_axes, split_tiles
from .._ops.threads import Runner, run_serially
from .flow import Flow, energies, flow_grid, gradient, iterate, make_steps
from .noise import Noise, draw_noise

_TILE_VALUES = 1 << 22
_PROBE = 0.05  # noise levels


def per_channel(values: np.ndarray, signals: np.ndarray) -> np.ndarray:
    """``(n, C)`` values, shaped to broadcast against signals."""
    return values.reshape(*values.shape, *[1] * (signals.ndim - 2))


def normalise(signals: np.ndarray, std: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Centred signals in units of their noise; zero where there is no noise."""
    wide = np.result_type(signals.dtype, dtype)
    centred = signals - signals.mean(spatial_axes(signals), float, keepdims=True).astype(wide)
    centred *= per_channel(np.divide(1, std, out=np.zeros(std.shape), where=std > 0), signals)
    return centred.astype(dtype, copy=False)


def flow_changes(
    flow: Flow,
    signals: np.ndarray,
    noise: Noise,
    dtype: np.dtype,
    last_only: bool,
    run: Runner = run_serially,
) -> list[np.ndarray]:
    """``u_t − f`` after each step, computed in ``dtype``."""
    grid = flow_grid(flow, signals.shape, dtype)
    changes = [np.empty(signals.shape, dtype) for _ in range(last_only or len(flow.data_weights))]
    for rows, mixture in _groups(noise):
        noisy = grid.embed(normalise(signals[rows], noise.std[rows], dtype))
        steps = make_steps(flow, dtype, mixture)
        states = iterate(grid, noisy, steps, flow.data_weights, flow.tied, run)
        for change, state in zip(changes, deque(states, 1) if last_only else states, strict=True):
            change[rows] = grid.extract(state - noisy)
    for change in changes:
        change *= per_channel(noise.std, signals).astype(dtype)
    return changes


def _groups(noise: Noise) -> Iterator[tuple[list[int], np.ndarray | None]]:
    """The samples that can share their weights: all those with white noise, and each other one."""
    if white := [row for row, mixture in enumerate(noise.mixtures) if mixture is None]:
        yield white, None
    yield from (([row], mix) for row, mix in enumerate(noise.mixtures) if mix is not None)


def remove_noise(
    flow: Flow, signals: np.ndarray, noise: Noise, dtype: np.dtype, run: Runner = run_serially
) -> np.ndarray:
    """The flow's last iterate in ``dtype``, a tile at a time."""
    denoised = np.empty_like(signals, dtype)
    # The change is small beside the signal, so the weights' own precision is enough for it.
    precision = min(dtype, flow.filters.dtype)
    limit = signals.size if flow.halo is None else _TILE_VALUES // signals.shape[1]
    for tile in split_tiles(signals.shape[2:], limit, flow.halo or 0):
        part = tile.take(signals)
        change = flow_changes(flow, part, noise, precision, True, run)[0]
        np.add(part[:, :, tile.kept], change[:, :, tile.kept], out=denoised[:, :, tile.inner])
    return denoised


def stein_risks(
    flow: Flow,
    signals: np.ndarray,
    noise: Noise,
    strength: float,
    run: Runner = run_serially,
) -> np.ndarray:
    """Stein's unbiased estimate of each sample's mean squared error.

    The trace of the Jacobian is measured along one random probe. The probe is the same in every
    call, so the differences between two settings are far more exact than the risks themselves.
    """
    scale, assumed = per_channel(noise.std, signals), noise._replace(std=noise.std * strength)
    probe = np.empty(signals.shape)
    for rows, mixture in _groups(noise):
        probe[rows] = draw_noise(probe[rows].shape, mixture, np.random.default_rng(0x5EED))
    probe *= scale
    change, probed = (
        remove_noise(flow, inputs, assumed, probe.dtype, run) - inputs
        for inputs in (signals, signals + _PROBE * probe)
    )
    risk = change**2 - scale**2 + 2 * probe * (probe + (probed - change) / _PROBE)
    return risk.reshape(len(signals), -1).mean(axis=1)


def regulariser(
    flow: Flow, signals: np.ndarray, std: np.ndarray, step: int, derivative: bool, run: Runner
) -> np.ndarray:
    """``σ²·E(u/σ)`` for each sample, or its gradient."""
    grid = flow_grid(flow, signals.shape, signals.dtype)
    state = grid.embed(normalise(signals, std, signals.dtype))
    weights = make_steps(flow, signals.dtype)[step]
    if derivative:
        return grid.extract(gradient(grid, state, weights, run)) * per_channel(std, signals)
    return energies(grid, state, weights) * np.square(std).mean(axis=1)
