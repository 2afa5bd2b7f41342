"""Running flows on signals in their own units, and judging the result without clean data."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ..._ops.arrays import as_floats, compute_dtype
from ..._ops.geometry import Shape, per_channel
from ..._ops.pieces import Piece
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
    """Samples and channels that go through one flow together.

    For a flow of one channel, several channels of one sample count as so many samples.
    """

    flow: Flow
    rows: list[int]
    channels: list[int]
    std: np.ndarray  # (n, C), as the flow counts them
    traits: Traits

    def take(self, signals: np.ndarray) -> np.ndarray:
        own = signals[np.ix_(self.rows, self.channels)]
        return own.reshape(*self.std.shape, *own.shape[2:])

    def put(self, signals: np.ndarray, own: np.ndarray) -> None:
        signals[np.ix_(self.rows, self.channels)] = own.reshape(len(self.rows), -1, *own.shape[2:])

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

    def at_level(self, factor: float) -> Workload:
        return self._replace(jobs=[job._replace(std=job.std * factor) for job in self.jobs])

    def without_maps(self) -> Workload:
        jobs = [job._replace(traits=job.traits._replace(variance=None)) for job in self.jobs]
        return self._replace(jobs=jobs)

    def moved_to(self, piece: Piece, signals: np.ndarray) -> Workload:
        """From the jobs for a mosaic, those for a piece that holds these signals."""
        if not any(job.traits.gauges for job in self.jobs):
            return self
        entered = self.enter(signals)
        traits = (job.traits.moved_to(piece, job.take(entered)[0]) for job in self.jobs)
        jobs = [job._replace(traits=own) for job, own in zip(self.jobs, traits, strict=True)]
        return self._replace(jobs=jobs)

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


class Flows(Protocol):
    """Weights, and the way in which they serve the channels."""

    @property
    def flow(self) -> Flow:
        """One of the flows, which all reach equally far."""

    def assign(self, batch: Prepared, policy: NoisePolicy) -> Workload: ...

    def families(self, sample: np.ndarray) -> list[list[int]]:
        """The channels of a batch of one that are to go through a flow together."""

    def assign_family(self, sample: Prepared, policy: NoisePolicy) -> Workload:
        """`assign` for one of those alone."""

    def finishing(self, workload: Workload) -> Workload | None:
        """The same jobs with the weights that end a deblurring, if there are such."""


class OwnFlow(NamedTuple):
    """A flow that was trained for the data's own channels."""

    flow: Flow

    def assign(self, batch: Prepared, policy: NoisePolicy) -> Workload:
        rows, channels = (list(range(count)) for count in batch.signals.shape[:2])
        return Workload(list(make_jobs(self.flow, policy.assess(batch), rows, channels)))

    def families(self, sample: np.ndarray) -> list[list[int]]:
        return [list(range(sample.shape[1]))]

    def assign_family(self, sample: Prepared, policy: NoisePolicy) -> Workload:
        return self.assign(sample, policy)

    def finishing(self, workload: Workload) -> None:
        return None


def tile_positions(flow: Flow) -> int:
    return _GUIDED_TILE if flow.guide else _TILE_VALUES // flow.n_channels


def tile_spacing(flow: Flow) -> tuple[Shape, int]:
    """The halos of a flow's tiles, and the multiple at which they start."""
    n_steps, coarsest = len(flow.data_weights), 2 ** (len(flow.banks) - 1)
    reach = max(n_steps, min(n_steps, _FELT_STEPS) * coarsest, _GUIDE_REACH * bool(flow.guide))
    return tuple(reach * (size - 1) for size in flow.atom_shape), 2 * coarsest


def _tiles(flow: Flow, shape: Shape) -> list[Tile]:
    sees_all = flow.autoencoder or flow.tied
    limit = int(np.prod(shape)) if sees_all else tile_positions(flow)
    return split_tiles(shape, limit, *tile_spacing(flow))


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


def flow_changes(
    workload: Workload, signals: np.ndarray, strength: float, n_last: int, run: Runner
) -> list[np.ndarray]:
    """``u_t − f`` for the last steps."""
    inputs = workload.enter(signals)
    changes = [np.zeros(signals.shape, compute_dtype(signals.dtype)) for _ in range(n_last)]
    for job in workload.jobs if strength else []:
        _run_job(job, inputs, strength, changes, run)
    return list(map(workload.leave, changes))


def stein_terms(
    change: Callable[[np.ndarray | float], np.ndarray], probe: np.ndarray
) -> np.ndarray:
    """Stein's unbiased estimate of each value's squared error, from ``change(offset of input)``.

    The trace of the Jacobian is measured along a probe, which is drawn like the noise. With one
    probe for all calls, the differences between settings are far more exact than the risks.
    """
    plain = change(0.0)
    return plain**2 + probe * (probe + 2 * (change(_PROBE * probe) - plain) / _PROBE)


class BatchDenoiser(NamedTuple):
    """What a fitted flow does to one batch. Small enough to send to any worker."""

    flows: Flows
    policy: NoisePolicy
    strength: float
    piece: Piece | None = None  # that the batch is, if it knows the workload of its sample

    def for_piece(self, piece: Piece) -> BatchDenoiser:
        policy = self.policy.within(piece.tile.outer)
        return self._replace(policy=policy, piece=None if piece.known is None else piece)

    def _assign(self, prepared: Prepared) -> Workload:
        if self.piece is None:
            return self.flows.assign(prepared, self.policy)
        return self.piece.known.moved_to(self.piece, prepared.signals)

    def at_strength(self, n_channels: int) -> BatchDenoiser:
        return self._replace(policy=self.policy.at_strength(self.strength, n_channels))

    def denoise(self, batch: np.ndarray, run: Runner) -> np.ndarray:
        """Gaps are filled smoothly."""
        denoiser = self.at_strength(batch.shape[1])
        prepared = denoiser.policy.prepare(batch)
        return prepared.put_markers_back(denoiser.last_iterates(prepared, run)[0], batch)

    def last_iterates(self, prepared: Prepared, run: Runner, n_last: int = 1) -> list[np.ndarray]:
        """The states after the flow's last steps. None strays far from the input, or its range."""
        workload, signals = self._assign(prepared), prepared.signals
        dtype = compute_dtype(signals.dtype)
        low, high = value_range(signals)
        margin, largest = np.zeros(low.shape), np.finfo(dtype).max
        # The levels of mixed channels are not known, and so allow no overshoot.
        for job in workload.jobs if workload.basis is None else []:
            job.put(margin, _MAX_OVERSHOOT * self.strength * job.std)
        with np.errstate(over="ignore"):
            bounds = np.clip([low - margin, high + margin], -largest, largest).astype(dtype)
            states = flow_changes(workload, signals, self.strength, n_last, run)
            for state in states:
                state += signals
                np.clip(state, *(per_channel(bound, state) for bound in bounds), out=state)
        return states

    def stein_risks(self, prepared: Prepared, run: Runner) -> np.ndarray:
        """Stein's unbiased estimate of each value's squared error."""
        signals = prepared.signals.astype(float)
        workload, rng = self._assign(prepared), np.random.default_rng(0x5EED)
        probe, entered = np.zeros(signals.shape), workload.enter(signals)
        for job in workload.jobs:
            values = job.take(entered)
            variance = job.traits.stein_variance(values, whole_box(values.shape[2:]))
            drawn = draw_noise(values.shape, job.traits.mixture, rng) * np.sqrt(variance)
            if job.traits.mixture is not None:
                drawn = fit_under(drawn, normalise(values, job.std, probe.dtype))
            job.put(probe, drawn * per_channel(job.std, drawn))

        def change(offset: np.ndarray | float) -> np.ndarray:
            return flow_changes(workload, signals + offset, self.strength, 1, run)[0]

        return stein_terms(change, workload.leave(probe))

    def energies(self, pair: Sequence[np.ndarray], run: Runner, step: int) -> np.ndarray:
        """``σ²·E(u/σ)`` of each sample of ``pair[0]``, once the guide has read ``pair[1]``."""
        pair = list(map(np.asarray, pair))
        sums = np.zeros(len(pair[0]))
        for job, landscape, state in self._landscapes(pair, run)[1]:
            scale = np.square(job.std * self.strength).mean(axis=1)
            own = scale * landscape.energies(state, step, np.arange(len(state)))
            sums[job.rows] += own.reshape(len(job.rows), -1).sum(axis=1)
        return sums

    def gradients(self, pair: Sequence[np.ndarray], run: Runner, step: int) -> np.ndarray:
        """The gradient of `energies`."""
        pair = list(map(np.asarray, pair))
        workload, landscapes = self._landscapes(pair, run)
        fields = np.zeros(pair[0].shape, compute_dtype(pair[0].dtype))
        for job, landscape, state in landscapes:
            field = landscape.gradient(landscape.scales(state), step)
            job.put(fields, field * per_channel(job.std * self.strength, field))
        return workload.leave(fields)

    def _landscapes(self, pair: Sequence[np.ndarray], run: Runner) -> tuple[Workload, Iterator]:
        """The workload; and each of its jobs, with its energies and its part of ``pair[0]``."""
        prepared = [self.policy.prepare(as_floats(batch)) for batch in pair]
        workload = self.flows.assign(prepared[1], self.policy)
        entered = [workload.enter(batch.signals) for batch in prepared]
        box, dtype = whole_box(pair[0].shape[2:]), entered[0].dtype

        def survey(job: Job) -> tuple[Job, Landscape, np.ndarray]:
            state, read = (normalise(job.take(x), job.std * self.strength, dtype) for x in entered)
            conditions = job.conditions(box, self.strength, dtype)
            return job, Landscape(job.flow, read, conditions, run), state

        return workload, map(survey, workload.jobs if self.strength else [])
