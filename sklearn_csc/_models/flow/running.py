"""Running flows on signals in their own units, and judging the result without clean data."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..._ops.arrays import compute_dtype
from ..._ops.geometry import Shape, per_channel
from ..._ops.threads import Runner
from ..._ops.tiles import Tile, map_tiles, split_tiles, whole_box
from ..noise.model import Noise, Traits
from ..noise.policy import (
    NoisePolicy,
    Prepared,
    local_variance,
    normalise,
    pair_variance,
    stein_variance,
    value_range,
)
from ..noise.spectrum import draw_noise, fit_under
from .stages import Landscape
from .weights import Conditions, Flow

_TILE_VALUES = 1 << 22  # 16 MB of float32, of which a step holds about six copies
_GUIDED_TILE = 5 << 17  # positions, each of which has some 70 values in a guide's maps
_FELT_STEPS = 4  # the coarse scales' reach beyond this many steps is lost in rounding
_GUIDE_REACH = 16  # in atoms: a guide's coarsest layers look about this far
_MAX_CHANGE, _MAX_OVERSHOOT = 10.0, 3.0  # noise levels
_PROBE = 0.05  # noise levels


class Job(NamedTuple):
    """Samples and channels that go through one flow together."""

    flow: Flow
    rows: list[int]
    channels: list[int]
    std: np.ndarray  # (rows, channels)
    traits: Traits

    def take(self, signals: np.ndarray) -> np.ndarray:
        return signals[np.ix_(self.rows, self.channels)]

    def put(self, signals: np.ndarray, own: np.ndarray) -> None:
        signals[np.ix_(self.rows, self.channels)] = own

    def conditions(self, box: tuple[slice, ...], strength: float, dtype: np.dtype) -> Conditions:
        """For a box that starts at even positions."""
        variance, cues = pair_variance(self.traits, box), self.traits.cues
        return Conditions(
            None if variance is None else variance.mean(axis=1, dtype=dtype, keepdims=True),
            self.traits.mixture,
            None if cues is None else cues[None].astype(dtype),
            strength,
        )


class Workload(NamedTuple):
    """The jobs for a batch. With a ``basis``, they act on these mixtures of its channels."""

    jobs: list[Job]
    basis: np.ndarray | None = None  # (n, C, C)

    def enter(self, signals: np.ndarray) -> np.ndarray:
        return signals if self.basis is None else _mix(self.basis, signals)

    def leave(self, signals: np.ndarray) -> np.ndarray:
        return signals if self.basis is None else _mix(np.linalg.inv(self.basis), signals)


def _mix(matrices: np.ndarray, signals: np.ndarray) -> np.ndarray:
    matrices = matrices.astype(compute_dtype(signals.dtype))
    return (matrices @ signals.reshape(*signals.shape[:2], -1)).reshape(signals.shape)


def make_jobs(flow: Flow, noise: Noise, rows: list[int], channels: list[int]) -> Iterator[Job]:
    """Samples with the same traits share a job. Those with no noise need none."""
    shared: dict[int, list[int]] = {}
    for index, traits in enumerate(noise.traits):
        is_simple = traits.variance is None and traits.mixture is None
        is_simple &= traits.cues is None or not flow.guide
        if noise.std[index].any():
            shared.setdefault(0 if is_simple else id(traits), []).append(index)
    for members in shared.values():
        own_rows = [rows[member] for member in members]
        yield Job(flow, own_rows, channels, noise.std[members], noise.traits[members[0]])


def _tiles(flow: Flow, shape: Shape) -> list[Tile]:
    n_steps, coarsest = len(flow.data_weights), 2 ** (len(flow.banks) - 1)
    reach = max(n_steps, min(n_steps, _FELT_STEPS) * coarsest, _GUIDE_REACH * bool(flow.guide))
    limit = _GUIDED_TILE if flow.guide else _TILE_VALUES // flow.n_channels
    if flow.autoencoder or flow.tied:  # these see the whole sample
        limit = int(np.prod(shape))
    halos = tuple(reach * (size - 1) for size in flow.atom_shape)
    return split_tiles(shape, limit, halos, 2 * coarsest)


def _run_job(
    job: Job, signals: np.ndarray, strength: float, changes: list[np.ndarray], run: Runner
) -> None:
    """Write ``u_t − f`` for the last steps into ``changes``, a box at a time."""
    # The change is small beside the signal, so the weights' own precision is enough for it.
    dtype, std = min(changes[0].dtype, job.flow.data_weights.dtype), job.std * strength

    def run_tile(part: np.ndarray, tile: Tile) -> None:
        noisy = normalise(job.take(part), std, dtype)
        landscape = Landscape(job.flow, noisy, job.conditions(tile.outer, strength, dtype), run)
        variance, limit = local_variance(job.traits, tile.inner), _MAX_CHANGE
        if variance is not None:
            limit = limit * np.sqrt(np.maximum(variance, 1)) * (variance > 0)
        for change, state in zip(changes, deque(landscape.iterate(), len(changes)), strict=True):
            moved = state[:, :, *tile.kept] - noisy[:, :, *tile.kept]
            moved = np.clip(np.nan_to_num(moved, copy=False), -limit, limit)
            job.put(change[:, :, *tile.inner], moved * per_channel(std, moved))

    map_tiles(run_tile, signals, _tiles(job.flow, signals.shape[2:]))


def _changes(
    workload: Workload,
    signals: np.ndarray,
    strength: float,
    n_last: int,
    dtype: np.dtype,
    run: Runner,
) -> list[np.ndarray]:
    inputs, changes = (
        workload.enter(signals),
        [np.zeros(signals.shape, dtype) for _ in range(n_last)],
    )
    for job in workload.jobs if strength else []:
        _run_job(job, inputs, strength, changes, run)
    return list(map(workload.leave, changes))


def _typical_levels(workload: Workload, shape: Shape) -> np.ndarray:
    """Of each channel. Those of mixed channels are not known, and so allow no overshoot."""
    std = np.zeros(shape[:2])
    for job in workload.jobs if workload.basis is None else []:
        job.put(std, job.std)
    return std


def last_iterates(
    assign: Callable[[Prepared, NoisePolicy], Workload],
    policy: NoisePolicy,
    batch: np.ndarray,
    strength: float,
    n_last: int,
    run: Runner,
) -> list[np.ndarray]:
    """The states after the flow's last steps. None strays far from the input, or its range."""
    policy = policy.at_strength(strength, batch.shape[1])
    prepared, dtype = policy.prepare(batch), compute_dtype(batch.dtype)
    workload, signals = assign(prepared, policy), prepared.signals
    low, high = value_range(signals)
    margin = _MAX_OVERSHOOT * strength * _typical_levels(workload, signals.shape)
    largest = np.finfo(dtype).max
    with np.errstate(over="ignore"):
        bounds = np.clip([low - margin, high + margin], -largest, largest).astype(dtype)
        states = _changes(workload, signals, strength, n_last, dtype, run)
        for state in states:
            state += signals
            np.clip(state, *(per_channel(bound, state) for bound in bounds), out=state)
    return [prepared.put_markers_back(state, batch) for state in states]


def stein_risks(workload: Workload, batch: Prepared, strength: float, run: Runner) -> np.ndarray:
    """Stein's unbiased estimate of each sample's mean squared error.

    The trace of the Jacobian is measured along one random probe. The probe is the same in every
    call, so the differences between two settings are far more exact than the risks themselves.
    """
    signals, entered, dtype = batch.signals, workload.enter(batch.signals), np.dtype(float)
    probe, rng = np.zeros(signals.shape), np.random.default_rng(0x5EED)
    for job in workload.jobs:
        values = job.take(entered)
        variance = stein_variance(job.traits, values, whole_box(values.shape[2:]))
        drawn = draw_noise(values.shape, job.traits.mixture, rng) * np.sqrt(variance)
        if job.traits.mixture is not None:
            drawn = fit_under(drawn, normalise(values, job.std, dtype))
        job.put(probe, drawn * per_channel(job.std, drawn))
    probe = workload.leave(probe)
    change, probed = (
        _changes(workload, inputs, strength, 1, dtype, run)[0]
        for inputs in (signals, signals + _PROBE * probe)
    )
    risk = change**2 + probe * (probe + 2 * (probed - change) / _PROBE)
    observed = np.broadcast_to(True if batch.missing is None else ~batch.missing, risk.shape)
    return risk.mean(tuple(range(1, risk.ndim)), where=observed)


def _landscapes(
    workload: Workload, signals: np.ndarray, noisy: np.ndarray, strength: float, run: Runner
) -> Iterator[tuple[Job, Landscape, np.ndarray]]:
    """Each job's energies under the guide's reading of ``noisy``, and its part of the signals."""
    signals, noisy = workload.enter(signals), workload.enter(noisy)
    box = whole_box(signals.shape[2:])
    for job in workload.jobs if strength else []:
        state, read = (
            normalise(job.take(x), job.std * strength, signals.dtype) for x in (signals, noisy)
        )
        yield job, Landscape(job.flow, read, job.conditions(box, strength, read.dtype), run), state


def energies(
    workload: Workload,
    signals: np.ndarray,
    noisy: np.ndarray,
    strength: float,
    step: int,
    run: Runner,
) -> np.ndarray:
    """``σ²·E(u/σ)`` for each sample."""
    sums = np.zeros(len(signals))
    for job, landscape, state in _landscapes(workload, signals, noisy, strength, run):
        scale = np.square(job.std * strength).mean(axis=1)
        sums[job.rows] += scale * landscape.energies(state, step, np.arange(len(state)))
    return sums


def energy_gradients(
    workload: Workload,
    signals: np.ndarray,
    noisy: np.ndarray,
    strength: float,
    step: int,
    run: Runner,
) -> np.ndarray:
    """The gradient of `energies`."""
    fields = np.zeros_like(signals)
    for job, landscape, state in _landscapes(workload, signals, noisy, strength, run):
        field = landscape.gradient(landscape.scales(state), step)
        job.put(fields, field * per_channel(job.std * strength, field))
    return workload.leave(fields)
