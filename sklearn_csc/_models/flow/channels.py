"""Planning how flows that know one or three channels serve images with any number of them.

Three channels that share their edges are a colour photo. Other close relatives, such as the bands
of a spectrum, become their principal components. All the rest are denoised one at a time, so that
nothing of one shows in another.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from ..._ops.patches import spread_patches
from ..noise.model import Noise, measure_noise
from ..noise.patches import MAD_TO_STD, standardise
from ..noise.policy import NoisePolicy, Prepared, value_range
from .running import Job, Workload, make_jobs
from .weights import Flow

_BLOCK, _MAX_BLOCKS = 16, 1024  # a block holds four scales; the limit bounds the cost
_COLOUR_LINK, _BAND_LINK = 0.65, 0.9  # correlations of the channels' detail; photos exceed 0.8
_MIN_SIGNAL, _CHANCE_ERRORS = 0.3, 5.0  # a share of the detail's variance, and standard errors
_ALIKE_COLOURS = 1.2  # the ratio of their levels
_COPY = 1e-3  # the power of the second principal component, over that of the first
_MIN_BANDS = 8  # from this many on, the other bands predict a band's signal
_NOISE_FREE, _NOISE_FREE_OF_RANGE = 0.1, 0.005  # of channel 0's noise, and of its own range

Groups = tuple[tuple[int, ...], ...]


def _details(signals: np.ndarray) -> list[np.ndarray]:
    """Differences of neighbouring means over 1, 2, 4 and 8 pixels, as ``(n, C, values)``."""
    shape = tuple(min(_BLOCK, length) for length in signals.shape[2:])
    blocks = np.moveaxis(spread_patches(signals, shape, _MAX_BLOCKS, _BLOCK // 2), 2, 1)
    blocks, _, units = standardise(blocks)
    blocks, details = blocks * (units / (units.max() or 1))[..., None, None, None], []
    while min(blocks.shape[3:]) > 1:
        rows, columns = (length // 2 for length in blocks.shape[3:])
        corners = [blocks[..., i::2, j::2][..., :rows, :columns] for i in (0, 1) for j in (0, 1)]
        across = np.stack([corners[0] - corners[3], corners[1] - corners[2]], axis=2)
        details.append(across.reshape(*blocks.shape[:2], -1))
        blocks = np.mean(corners, axis=0)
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
        signal = np.maximum(variances - finest / 4**scale * (scale > 0), least * variances)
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
    values = np.hstack([2**scale * part for scale, part in enumerate(detail)]) * weights[:, None]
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


def _kind(channels: list[int]) -> str:
    return "colour" if len(channels) == 3 else "grey"


def _jobs(
    flows: Mapping[str, Flow], noise: Noise, rows: list[int], channels: list[int]
) -> Iterator[Job]:
    """White Gaussian noise has weights of its own, which do better on it than the blind ones."""
    name = _kind(channels)
    for job in make_jobs(flows[name], noise, rows, channels):
        yield job if job.traits.is_plain else job._replace(flow=flows[f"{name}_blind"])


def _are_copies(details: list[np.ndarray], rows: list[int], channels: list[int]) -> np.ndarray:
    """Flag the samples whose channels are one image, noise and all: grey that was saved as RGB."""
    flags = np.full(len(rows), len(channels) > 1)
    for detail in details if len(channels) > 1 else []:
        values = detail[np.ix_(rows, channels)].astype(float)
        values /= np.linalg.norm(values, axis=-1, keepdims=True) + 1e-300  # units do not count
        powers = np.linalg.eigvalsh(values @ values.mT)
        flags &= powers[:, -2] <= _COPY * powers[:, -1]
    return flags


def _component_policy(policy: NoisePolicy, axis: np.ndarray, are_copies: bool) -> NoisePolicy:
    if policy.given is None:
        return NoisePolicy(None)
    if are_copies:
        return NoisePolicy(np.abs(np.tensordot(axis, policy.given, 1))[None])
    return NoisePolicy(np.sqrt(np.tensordot(axis**2, policy.given**2, 1))[None])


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
    is_direct &= ~are_copies & (len(channels) in (1, 3))
    yield from _jobs(flows, noise._replace(std=noise.std * is_direct[:, None]), rows, channels)
    for index in np.flatnonzero(~is_direct & noise.std.any(axis=1)):
        row, std = rows[index], noise.std[index]
        std = np.where(std > 0, std, std[std > 0].min())
        use_regression = policy.given is None and not are_copies[index]
        axes = _principal_axes([detail[row, channels] for detail in details], std, use_regression)
        basis[row][np.ix_(channels, channels)] = axes
        for channel, axis in zip(channels[: 1 if are_copies[index] else None], axes, strict=False):
            component = Prepared(np.tensordot(axis, part.signals[index], 1)[None, None], None)
            found = _component_policy(policy, axis, are_copies[index]).assess(component)
            yield from _jobs(flows, found, [row], [channel])


def _relations(signals: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The channels' details, and their likeness."""
    n_samples, n_channels = signals.shape[:2]
    details = _details(signals) if n_channels > 1 else []
    return details, _likeness(details) if details else np.zeros((n_samples, n_channels, n_channels))


class ShippedFlows(NamedTuple):
    """The `Flows` for images with any number of channels."""

    flows: Mapping[str, Flow]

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

    def finishing(self, workload: Workload) -> Workload:
        jobs = [
            job._replace(flow=self.flows[f"{_kind(job.channels)}_finishing"])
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
