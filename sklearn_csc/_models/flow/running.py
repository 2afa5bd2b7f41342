"""Running flows on signals in their own units, and judging the result without clean data."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._ops.arrays import as_floats, compute_dtype
from ..._ops.geometry import Shape, per_channel
from ..._ops.threads import Runner
from ..._ops.tiles import Tile, map_tiles, split_tiles, whole_box
from ..noise.model import Noise, Traits
from ..noise.policy import NoisePolicy, Prepared, normalise, value_range
from ..noise.spectrum import draw_noise, fit_under
from .stages import Landscape
from .weights import Conditions, Flow

_TILE_VALUES = 1 << 22  # 16 MB of float32, of which a step holds several copies
_GUIDED_TILE = 5 << 17  # positions, each of which has some 70 values in a guide's maps
_FELT_STEPS = 4  # a halo covers the coarse scales' reach over this many steps, since it fades
_GUIDE_REACH = 16  # atoms: the least halo under a guide, whose coarse layers look far
_MAX_CHANGE, _MAX_OVERSHOOT = 10.0, 3.0  # noise levels: Gaussian noise is seldom further off
_PROBE = 0.05  # noise levels: small beside the noise, and large beside rounding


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
        variance, cues = self.traits.pair_variance(box), self.traits.cues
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


def assign_together(flow: Flow, batch: Prepared, policy: NoisePolicy) -> Workload:
    """The jobs of a flow that was trained for the batch's own channels."""
    rows, channels = (list(range(count)) for count in batch.signals.shape[:2])
    return Workload(list(make_jobs(flow, policy.assess(batch), rows, channels)))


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
        variance, limit = job.traits.local_variance(tile.inner), _MAX_CHANGE
        if variance is not None:
            limit = limit * np.sqrt(np.maximum(variance, 1)) * (variance > 0)
        for change, state in zip(changes, deque(landscape.iterate(), len(changes)), strict=True):
            moved = state[:, :, *tile.kept] - noisy[:, :, *tile.kept]
            moved = np.clip(np.nan_to_num(moved, copy=False), -limit, limit)
            job.put(change[:, :, *tile.inner], moved * per_channel(std, moved))

    map_tiles(run_tile, signals, _tiles(job.flow, signals.shape[2:]))


def _changes(
    workload: Workload, signals: np.ndarray, strength: float, n_last: int, run: Runner
) -> list[np.ndarray]:
    inputs = workload.enter(signals)
    changes = [np.zeros(signals.shape, compute_dtype(signals.dtype)) for _ in range(n_last)]
    for job in workload.jobs if strength else []:
        _run_job(job, inputs, strength, changes, run)
    return list(map(workload.leave, changes))


class BatchDenoiser(NamedTuple):
    """What a fitted flow does to one batch. Small enough to send to any worker."""

    assign: Callable[[Prepared, NoisePolicy], Workload]
    policy: NoisePolicy
    strength: float

    def last_iterates(self, batch: np.ndarray, run: Runner, n_last: int = 1) -> list[np.ndarray]:
        """The states after the flow's last steps. None strays far from the input, or its range."""
        policy = self.policy.at_strength(self.strength, batch.shape[1])
        prepared, dtype = policy.prepare(batch), compute_dtype(batch.dtype)
        workload, signals = self.assign(prepared, policy), prepared.signals
        low, high = value_range(signals)
        margin, largest = np.zeros(low.shape), np.finfo(dtype).max
        # The levels of mixed channels are not known, and so allow no overshoot.
        for job in workload.jobs if workload.basis is None else []:
            job.put(margin, _MAX_OVERSHOOT * self.strength * job.std)
        with np.errstate(over="ignore"):
            bounds = np.clip([low - margin, high + margin], -largest, largest).astype(dtype)
            states = _changes(workload, signals, self.strength, n_last, run)
            for state in states:
                state += signals
                np.clip(state, *(per_channel(bound, state) for bound in bounds), out=state)
        return [prepared.put_markers_back(state, batch) for state in states]

    def stein_risks(self, batch: np.ndarray, run: Runner) -> np.ndarray:
        """Stein's unbiased estimate of each sample's mean squared error.

        The trace of the Jacobian is measured along one random probe. The probe is the same in every
        call, so the differences between two settings are far more exact than the risks themselves.
        """
        signals, missing, _ = prepared = self.policy.prepare(batch)
        workload, rng = self.assign(prepared, self.policy), np.random.default_rng(0x5EED)
        probe, entered = np.zeros(signals.shape), workload.enter(signals)
        for job in workload.jobs:
            values = job.take(entered)
            variance = job.traits.stein_variance(values, whole_box(values.shape[2:]))
            drawn = draw_noise(values.shape, job.traits.mixture, rng) * np.sqrt(variance)
            if job.traits.mixture is not None:
                drawn = fit_under(drawn, normalise(values, job.std, probe.dtype))
            job.put(probe, drawn * per_channel(job.std, drawn))
        probe = workload.leave(probe)
        [change] = _changes(workload, signals.astype(float), self.strength, 1, run)
        [probed] = _changes(workload, signals + _PROBE * probe, self.strength, 1, run)
        risk = change**2 + probe * (probe + 2 * (probed - change) / _PROBE)
        observed = np.broadcast_to(True if missing is None else ~missing, risk.shape)
        return risk.mean(tuple(range(1, risk.ndim)), where=observed)

    def energies(self, pair: Sequence[np.ndarray], run: Runner, step: int) -> np.ndarray:
        """``σ²·E(u/σ)`` of each sample of ``pair[0]``, once the guide has read ``pair[1]``."""
        sums = np.zeros(len(pair[0]))
        for job, landscape, state in self._landscapes(pair, run)[1]:
            scale = np.square(job.std * self.strength).mean(axis=1)
            sums[job.rows] += scale * landscape.energies(state, step, np.arange(len(state)))
        return sums

    def gradients(self, pair: Sequence[np.ndarray], run: Runner, step: int) -> np.ndarray:
        """The gradient of `energies`."""
        workload, landscapes = self._landscapes(pair, run)
        fields = np.zeros(pair[0].shape, compute_dtype(pair[0].dtype))
        for job, landscape, state in landscapes:
            field = landscape.gradient(landscape.scales(state), step)
            job.put(fields, field * per_channel(job.std * self.strength, field))
        return workload.leave(fields)

    def _landscapes(self, pair: Sequence[np.ndarray], run: Runner) -> tuple[Workload, Iterator]:
        """The workload; and each of its jobs, with its energies and its part of ``pair[0]``."""
        prepared = [self.policy.prepare(as_floats(batch)) for batch in pair]
        workload = self.assign(prepared[1], self.policy)
        entered = [workload.enter(batch.signals) for batch in prepared]
        box, dtype = whole_box(pair[0].shape[2:]), entered[0].dtype

        def survey(job: Job) -> tuple[Job, Landscape, np.ndarray]:
            state, read = (normalise(job.take(x), job.std * self.strength, dtype) for x in entered)
            conditions = job.conditions(box, self.strength, dtype)
            return job, Landscape(job.flow, read, conditions, run), state

        return workload, map(survey, workload.jobs if self.strength else [])
