"""From a batch to the separate problems that it poses."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ..._ops.geometry import per_channel, spatial_axes
from ..._ops.pyramid import pair_means
from ..._ops.threads import Runner
from ..._ops.tiles import Box, Tile
from ..flow.running import BatchDenoiser
from ..noise.blurred import shown_variance
from ..noise.model import Traits
from ..noise.patches import standardise
from ..noise.policy import NoisePolicy, Prepared
from .optics import Optics
from .rounds import Evidence, Priors
from .schedule import Schedule, plan_rounds

_QUIETEST = 0.1  # of the typical variance; trusting a place more than that gains nothing
_CLEARLY_MORE = 1.3  # a smaller excess of variance is chance, or a little of the scene
_UNREMOVED, _LEFT = 1.25, 0.3  # of what the denoiser removes: the noise before it, and after
_MILD = 0.25  # a clarity, above which the rounds leave nothing to finish
_QUIET_SHARE, _UNEVEN = 0.1, 2.5  # of the places; and how much more power noise may have elsewhere
_MIN_SATURATED = 8  # pairs of neighbours; fewer are the tips of the noise


class Family(NamedTuple):
    """Channels of one sample that go through the flow together, in units of its last level."""

    row: int
    channels: list[int]
    values: np.ndarray  # (1, C, *spatial), with the gaps filled smoothly
    missing: np.ndarray
    noise: np.ndarray  # (1, C): the typical level
    traits: Traits
    ceilings: np.ndarray  # (1, C): where the sensor saturates, or infinity
    origins: np.ndarray  # (1, C), in the data's units
    units: np.ndarray
    schedule: Schedule
    priors: Priors

    def variances(self, tile: Tile) -> np.ndarray:
        typical = per_channel(np.square(self.noise), self.values)
        local = self.traits.local_variance(tile.outer)
        return typical * (1 if local is None else local)

    def evidence(self, tile: Tile, strength: float) -> Evidence:
        values = tile.take(self.values)
        least = per_channel(self.schedule.least_noise[None] ** 2, values)
        variances = np.maximum(self.variances(tile) * strength**2, least, dtype=np.float32)
        saturated = values >= per_channel(self.ceilings, values)
        return Evidence(values, ~tile.take(self.missing), variances, saturated)

    def put(self, signals: np.ndarray, box: Box, own: np.ndarray) -> None:
        signals[self.row][:, *box][self.channels] = own[0]

    def in_data_units(self, values: np.ndarray) -> np.ndarray:
        return values * per_channel(self.units, values) + per_channel(self.origins, values)


def _noise_shares(removed: np.ndarray) -> np.ndarray:
    """Noise is everywhere, so what a denoiser takes only from some places is texture."""
    powers = np.square(removed).mean(axis=1, keepdims=True)
    powers = ndimage.uniform_filter(powers, 9, axes=spatial_axes(powers))
    sampled = powers.flat[:: powers.size >> 16 | 1]
    if not len(sampled := sampled[sampled > 1e-6 * sampled.max()]):
        return powers
    limit = _UNEVEN * np.quantile(sampled, _QUIET_SHARE)
    return limit / np.maximum(powers, limit)


def _as_white(
    denoiser: BatchDenoiser, part: Prepared, optics: Optics, run: Runner
) -> tuple[Prepared, np.ndarray, np.ndarray | None]:
    """Signals with the ``(1, C)`` level of white noise that stands for theirs, and its map."""
    std, [traits] = denoiser.policy.assess(part)
    variances = traits.variance
    if variances is not None:
        variances = np.where(variances > 0, np.maximum(variances, _QUIETEST), np.float32(1))
    if traits.mixture is not None and not optics.is_clear:
        # Blurred noise and a soft scene look alike, and the denoiser is the better judge.
        [denoised] = denoiser._replace(strength=1.0).last_iterates(part, run)
        removed = (part.signals - denoised) / per_channel(np.where(std > 0, std, 1), denoised)
        if optics.psf.size == 1:
            removed *= _noise_shares(removed)
            part = part._replace(signals=part.signals - removed * per_channel(std, removed))
        squares = pair_means(np.square(removed)) / (1 if variances is None else variances)
        std = std * np.sqrt(squares.reshape(*std.shape, -1).mean(axis=-1))
        std *= _LEFT if optics.psf.size == 1 else _UNREMOVED
    for channel in np.flatnonzero(std).tolist() if denoiser.policy.given is None else []:
        plane = part.select([0], [channel])
        shown = shown_variance(plane.signals, plane.missing, optics.psf, std[0, channel])
        if shown is not None:
            if variances is None:
                variances = np.ones((std.size, *shown.shape), np.float32)
            np.copyto(variances[channel], shown, where=shown > _CLEARLY_MORE * variances[channel])
    return part, std, variances


def _ceilings(values: np.ndarray, missing: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Noise would part values that are all the greatest, unless the sensor has cut them off."""
    tops = values.reshape(*noise.shape, -1).max(axis=-1)
    at_top = (values == per_channel(tops, values)) & ~missing
    at_top = (at_top[..., 1:] & at_top[..., :-1]).reshape(*noise.shape, -1)
    return np.where((at_top.sum(axis=-1) >= _MIN_SATURATED) & (noise > 0), tops, np.inf)


def _pose(
    denoiser: BatchDenoiser,
    part: Prepared,
    place: tuple[int, list[int]],
    optics: Optics,
    run: Runner,
) -> Family:
    part, std, variances = _as_white(denoiser, part, optics, run)
    missing = np.broadcast_to(False, part.signals.shape) if part.missing is None else part.missing
    # One unit for all, so that the channels' levels can be compared.
    values, origins, spans = standardise(part.signals)
    unit = spans.max() or 1.0
    values *= per_channel(spans / unit, values).astype(np.float32)
    ceilings, noise = _ceilings(values, missing, std), denoiser.strength * std[0] / unit
    last, schedule = plan_rounds(values[0], missing[0], noise, optics, np.isfinite(ceilings).any())
    values /= per_channel(last[None], values).astype(np.float32)
    rounds = denoiser.flows.assign_family(Prepared(values, None), NoisePolicy(np.ones(len(last))))
    return Family(
        *place,
        values=values,
        missing=missing,
        noise=std / unit / last,
        traits=Traits(variances),
        ceilings=ceilings / last.astype(np.float32),
        origins=origins,
        units=unit * last[None],
        schedule=schedule,
        priors=Priors(rounds, denoiser.flows.finishing(rounds) if optics.clarity < _MILD else None),
    )


def find_families(
    denoiser: BatchDenoiser, batch: Prepared, optics: Optics, run: Runner
) -> Iterator[Family]:
    """Under clear optics, only those with gaps."""
    for row in range(len(batch.signals)):
        sample = batch.select([row], range(batch.signals.shape[1]))
        for channels in denoiser.flows.families(sample.signals):
            part = sample.select([0], channels)
            if not optics.is_clear or (part.missing is not None and part.missing.any()):
                own = denoiser._replace(policy=denoiser.policy.select(channels))
                yield _pose(own, part, (row, channels), optics, run)
