"""Planning how flows that know one or three channels serve samples with any number of them.

Three channels that share their edges are a colour photo. Other close relatives, such as the bands
of a spectrum, become their principal components. All the rest are denoised one at a time, so that
nothing of one shows in another.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from ..._ops.geometry import per_channel
from ..._ops.patches import spread_patches
from ..noise.model import Noise, measure_noise
from ..noise.patches import MAD_TO_STD, standardise
from ..noise.policy import NoisePolicy, Prepared, value_range
from .running import Job, Workload, make_jobs
from .weights import Flow

_BLOCK = 16  # positions across, which hold four scales
_MAX_POSITIONS, _MAX_VALUES = 1 << 18, 1 << 23  # that are looked at
_COLOUR_LINK, _BAND_LINK = 0.65, 0.9  # correlations of the channels' detail; photos exceed 0.8
_MIN_SIGNAL, _CHANCE_ERRORS = 0.3, 5.0  # a share of the detail's variance, and standard errors
_ALIKE_COLOURS = 1.2  # the ratio of their levels
_JOB_POSITIONS = 1 << 16  # small components share a job
_COPY = 1e-3  # the power of the second principal component, over that of the first
_MIN_BANDS = 8  # from this many on, the other bands predict a band's signal
_NOISE_FREE, _NOISE_FREE_OF_RANGE = 0.1, 0.005  # of channel 0's noise, and of its own range

Groups = tuple[tuple[int, ...], ...]


def _details(signals: np.ndarray) -> list[np.ndarray]:
    """Diagonal differences of means over 1, 2, 4 and 8 positions, as ``(n, C, values)``.

    White noise has the same level in all of them.
    """
    shape = tuple(min(_BLOCK, length) for length in signals.shape[2:])
    n_blocks = min(_MAX_POSITIONS, _MAX_VALUES // signals.shape[1]) // math.prod(shape)
    blocks = np.moveaxis(spread_patches(signals, shape, max(n_blocks, 1), _BLOCK // 2), 2, 1)
    blocks, _, units = standardise(blocks)
    blocks, details = blocks * per_channel(units / (units.max() or 1), blocks), []
    while min(blocks.shape[3:]) > 1:
        halves = [[slice(first, n // 2 * 2, 2) for first in (0, 1)] for n in blocks.shape[3:]]
        corners = [blocks[..., *corner] for corner in itertools.product(*halves)]
        across = np.stack([corners[i] - corners[-1 - i] for i in range(len(corners) // 2)], axis=2)
        details.append(across.reshape(*blocks.shape[:2], -1))
        blocks = np.sum(corners, axis=0) / len(corners) ** 0.5
    return details


def _likeness(details: list[np.ndarray]) -> np.ndarray:
    """The channels' greatest correlation at any scale, were there no white noise."""
    finest = (MAD_TO_STD * np.median(np.abs(details[0]), axis=-1)) ** 2
    correlations = []
    for scale, detail in enumerate(details):
        products = detail @ detail.mT / detail.shape[-1]
        variances = products.diagonal(axis1=1, axis2=2)
        # Few values correlate by chance, and then the correction must not magnify that.
        least = max(_MIN_SIGNAL, _CHANCE_ERRORS / detail.shape[-1] ** 0.5)
        signal = np.maximum(variances - finest * (scale > 0), least * variances)
        norms = np.sqrt(np.where(signal > 0, signal, np.inf))
        correlations.append(products / norms[:, None] / norms[..., None])
    return np.max(correlations, axis=0)


def _components(linked: np.ndarray) -> list[list[int]]:
    count, labels = connected_components(linked, directed=False)
    return [np.flatnonzero(labels == label).tolist() for label in range(count)]


def _group(likeness: np.ndarray) -> Groups:
    groups = []
    for family in _components(likeness > _COLOUR_LINK):
        if len(family) == 3 or len(family) >= _MIN_BANDS:
            groups.append(tuple(family))
        else:
            close = _components(likeness[np.ix_(family, family)] > _BAND_LINK)
            groups += [tuple(family[index] for index in members) for members in close]
    return tuple(groups)


def _principal_axes(detail: list[np.ndarray], std: np.ndarray, use_regression: bool) -> np.ndarray:
    """The matrix that evens out the noise of a sample's channels, then decorrelates them."""
    weights = std.max() / std
    if use_regression and len(std) >= _MIN_BANDS and detail[0].shape[1] > 4 * len(std):
        # What the other bands cannot predict is a band's noise, however rough the scene is.
        scatter = detail[0] @ detail[0].T
        ridge = 1e-9 * np.diag(scatter.diagonal())
        weights = np.sqrt(np.linalg.inv(scatter + ridge).diagonal())
        weights /= weights.min()
    values = np.hstack(detail) * weights[:, None]
    return np.linalg.eigh(values @ values.T)[1].T[::-1] * weights


def _is_noise_free(batch: Prepared, policy: NoisePolicy) -> np.ndarray:
    """Flag the samples whose last channel is far cleaner than the first, as alpha is."""
    if batch.signals.shape[1] not in (2, 4) or (policy.given is not None and np.ptp(policy.given)):
        return np.zeros(len(batch.signals), bool)
    every = range(len(batch.signals))
    first, last = (batch.select(every, [channel]) for channel in (0, batch.signals.shape[1] - 1))
    level = measure_noise(last.signals, last.missing).std[:, 0]
    low, high = value_range(last.signals)
    is_faint = level <= _NOISE_FREE_OF_RANGE * (high[:, 0] - low[:, 0])
    return is_faint & (level < _NOISE_FREE * policy.select([0]).assess(first).std[:, 0])


def _kind(n_channels: int) -> str:
    return "colour" if n_channels == 3 else "grey"


def _jobs(
    flows: Mapping[str, Flow], noise: Noise, rows: list[int], channels: list[int]
) -> Iterator[Job]:
    """White Gaussian noise has weights of its own, which do better on it than the blind ones."""
    name = _kind(len(channels))
    for job in make_jobs(flows[name], noise, rows, channels):
        yield job if job.traits.is_plain else job._replace(flow=flows[f"{name}_blind"])


def _are_copies(details: list[np.ndarray], rows: list[int], channels: list[int]) -> np.ndarray:
    """Flag the samples whose channels are one image, noise and all: grey that was saved as RGB."""
    flags = np.full(len(rows), len(channels) > 1)
    for some, detail in itertools.product((channels[:2], channels), details):
        if not flags.any():  # two channels nearly always tell, and many cost their cube
            break
        values = detail[np.ix_(rows, some)].astype(float)
        values /= np.linalg.norm(values, axis=-1, keepdims=True) + 1e-300  # units do not count
        powers = np.linalg.eigvalsh(values @ values.mT)
        flags &= powers[:, -2] <= _COPY * powers[:, -1]
    return flags


def _component_noise(
    components: np.ndarray, axes: np.ndarray, given: np.ndarray | None, are_copies: bool
) -> Noise:
    """Of ``(m, 1, *spatial)`` mixtures of channels whose levels may be given."""
    if given is None:
        return NoisePolicy(None).assess(Prepared(components, None))
    levels = (
        np.abs(np.tensordot(axes, given, 1))
        if are_copies
        else np.tensordot(axes**2, given**2, 1) ** 0.5
    )
    pairs = zip(levels[:, None], components[:, None], strict=True)
    std, traits = zip(
        *(NoisePolicy(own).assess(Prepared(x, None)) for own, x in pairs), strict=True
    )
    return Noise(np.concatenate(std), [own for [own] in traits])


def _group_jobs(
    flows: Mapping[str, Flow],
    batch: Prepared,
    policy: NoisePolicy,
    details: list[np.ndarray],
    group: tuple[list[int], list[int]],
    basis: np.ndarray,
) -> Iterator[Job]:
    """The jobs for some related channels of some samples. Writes their axes into ``basis``."""
    rows, channels = group
    part, policy = batch.select(rows, channels), policy.select(channels)
    noise, are_copies = policy.assess(part), _are_copies(details, rows, channels)
    # Dividing colours by unlike levels would show the flow a photo in false colours.
    is_direct = noise.std.max(axis=1) <= _ALIKE_COLOURS * noise.std.min(axis=1)
    is_direct &= ~are_copies & (len(channels) == 1 or (len(channels) == 3 and "colour" in flows))
    if is_direct.any():
        yield from _jobs(flows, noise._replace(std=noise.std * is_direct[:, None]), rows, channels)
    for index in np.flatnonzero(~is_direct & noise.std.any(axis=1)):
        row, std = rows[index], noise.std[index]
        std = np.where(std > 0, std, std[std > 0].min())
        use_regression = policy.given is None and not are_copies[index]
        axes = _principal_axes([detail[row, channels] for detail in details], std, use_regression)
        basis[row][np.ix_(channels, channels)] = axes
        step = max(1, _JOB_POSITIONS // part.signals[0, 0].size)
        noisy = range(1 if are_copies[index] else len(channels))
        for some in (list(noisy[first : first + step]) for first in noisy[::step]):
            components = np.tensordot(axes[some], part.signals[index], 1)[:, None]
            found = _component_noise(components, axes[some], policy.given, are_copies[index])
            for job in _jobs(flows, found, [channels[number] for number in some], [0]):
                yield job._replace(rows=[row], channels=job.rows)


def _relations(signals: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The channels' details, and their likeness."""
    n_samples, n_channels = signals.shape[:2]
    details = _details(signals) if n_channels > 1 else []
    return details, _likeness(details) if details else np.zeros((n_samples, n_channels, n_channels))


class ChannelFlows(NamedTuple):
    """The `Flows` for samples with any number of channels."""

    flows: Mapping[str, Flow]  # by the names of the shipped ones

    @property
    def flow(self) -> Flow:
        return self.flows["grey"]

    @classmethod
    def of_one(cls, flow: Flow) -> ChannelFlows:
        return cls({"grey": flow, "grey_blind": flow})

    def assign(self, batch: Prepared, policy: NoisePolicy) -> Workload:
        details, likeness = _relations(batch.signals)
        alike: dict[Groups, list[int]] = {}
        for row, is_spared in enumerate(_is_noise_free(batch, policy).tolist()):
            n_noisy = batch.signals.shape[1] - is_spared
            alike.setdefault(_group(likeness[row, :n_noisy, :n_noisy]), []).append(row)
        return self._workload(batch, policy, details, alike)

    def families(self, sample: np.ndarray) -> list[list[int]]:
        return list(map(list, _group(_relations(sample)[1][0])))

    def assign_family(self, sample: Prepared, policy: NoisePolicy) -> Workload:
        together = (tuple(range(sample.signals.shape[1])),)
        return self._workload(sample, policy, _relations(sample.signals)[0], {together: [0]})

    def finishing(self, workload: Workload) -> Workload | None:
        if "grey_finishing" not in self.flows:
            return None
        jobs = [
            job._replace(flow=self.flows[f"{_kind(job.flow.n_channels)}_finishing"])
            for job in workload.jobs
        ]
        return workload._replace(jobs=jobs)

    def _workload(
        self,
        batch: Prepared,
        policy: NoisePolicy,
        details: list[np.ndarray],
        rows_by_groups: dict[Groups, list[int]],
    ) -> Workload:
        jobs: list[Job] = []
        identity = np.eye(batch.signals.shape[1])
        basis = np.tile(identity, (len(batch.signals), 1, 1))
        for groups, rows in rows_by_groups.items():
            for channels in map(list, groups):
                jobs += _group_jobs(self.flows, batch, policy, details, (rows, channels), basis)
        return Workload(jobs, None if (basis == identity).all() else basis)
