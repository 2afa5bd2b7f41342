"""From a batch to the separate problems that it poses."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._ops.geometry import per_channel
from ..._ops.threads import Runner
from ..._ops.tiles import Box, Tile
from ..flow.running import BatchDenoiser
from ..noise.model import Traits
from ..noise.patches import standardise
from ..noise.policy import NoisePolicy, Prepared
from .levels import as_white
from .optics import Optics
from .rounds import Evidence, Priors
from .schedule import Schedule, plan_rounds

_MILD = 0.25  # a clarity, above which the rounds leave nothing to finish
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
    part, std, variances = as_white(denoiser, part, optics, run)
    missing = np.broadcast_to(False, part.signals.shape) if part.missing is None else part.missing
    # One unit for all, so that the channels' levels can be compared.
    values, origins, spans = standardise(part.signals)
    unit = spans.max() or 1.0
    values *= per_channel(spans / unit, values).astype(np.float32)
    ceilings, noise = _ceilings(values, missing, std), denoiser.strength * std[0] / unit
    is_clipped = bool(np.isfinite(ceilings).any())
    last, schedule = plan_rounds(values[0], missing[0], noise, optics, is_clipped)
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
