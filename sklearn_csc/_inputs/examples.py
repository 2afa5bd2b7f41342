"""From `GradientFlowDenoiser`'s data to the examples that it trains on."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .._learning.flow import pairs
from .._learning.flow.sharpening import sharp_stand_in
from .._models.flow.channels import ChannelFlows
from .._models.flow.running import BatchDenoiser, OwnFlow
from .._models.flow.weights import Flow
from .._models.noise.policy import NoisePolicy
from .._ops.geometry import per_channel
from .._ops.threads import Runner
from .optics import read_optics
from .parameters import refuse_ignored
from .reading import read_signals
from .signals import SAMPLED_VALUES, Signals

_MOST_VALUES = 1 << 28
_SHARPENED_VALUES, _PSFS_ACROSS = 1 << 22, 4  # that are restored to learn from; in a crop of them


def _components(
    flow: Flow, policy: NoisePolicy, noisy: np.ndarray, *others: np.ndarray
) -> Iterator[list[np.ndarray]]:
    """What a flow of one channel will meet, in units of its noise. Many are nothing but noise."""
    prepared = policy.prepare(noisy)
    workload = ChannelFlows.of_one(flow).assign(prepared, policy)
    entered = [workload.enter(side) for side in (prepared.signals, *others)]
    for job in workload.jobs:
        yield [job.take(side) / per_channel(job.std, side).astype(np.float32) for side in entered]


def read_examples(
    model: Any,
    signals: Signals,
    clean: Any,
    flow: Flow,
    policy: NoisePolicy,
    n_updates: int,
    rng: np.random.Generator,
    run: Runner,
) -> list[pairs.Examples]:
    """The batches to draw crops from, each with its noise. Huge data is cut down first."""
    optics, sides = read_optics(model.psf, signals), [signals]
    if clean is not None:
        refuse_ignored(model, ["train_noise"], "when clean is given")
        targets = read_signals(clean, model.channel_axis, model.signal_shape, name="clean")
        targets.batches_like(signals, "clean")
        sides.append(targets)
    needs_stand_ins = not optics.is_clear and clean is None and model.train_noise is None
    seed = int(rng.integers(2**63))  # the same crops of both sides
    if not policy.is_map:  # a map fits whole samples only
        visited = n_updates * model.batch_size * pairs.PAIR_POSITIONS * flow.n_channels
        n_values = min(max(visited // 2, SAMPLED_VALUES), _MOST_VALUES)
        at_least = tuple(_PSFS_ACROSS * n * needs_stand_ins for n in optics.psf.shape)
        n_values = _SHARPENED_VALUES if needs_stand_ins else n_values
        sides = [side.cropped(n_values, at_least, seed) for side in sides]
    cut = [list(sides[0].batches()), *(side.batches_like(sides[0], "clean") for side in sides[1:])]

    def examples(
        own: NoisePolicy, batch: np.ndarray, goal: np.ndarray | None = None
    ) -> pairs.Examples:
        if needs_stand_ins:
            goal = sharp_stand_in(batch, BatchDenoiser(OwnFlow(flow), own, 1.0), optics, run)
        if goal is not None:
            return (
                pairs.paired_examples(batch, goal, own)
                if optics.is_clear
                else pairs.prior_examples(goal)
            )
        if model.train_noise is not None:
            return pairs.clean_examples(batch, model.train_noise)
        return pairs.lone_examples(batch, own)

    if flow.n_channels == signals.n_channels:
        return [examples(policy, *pair) for pair in zip(*cut, strict=True)]
    sources = [
        examples(policy.select([channel]), *(x[:, channel : channel + 1] for x in pair))
        for pair in zip(*cut, strict=True)
        for channel in range(signals.n_channels)
    ]
    if optics.is_clear and model.train_noise is None:
        own = NoisePolicy(None if policy.given is None else np.ones(1))
        for pair in zip(*cut, strict=True):
            sources += [examples(own, *parts) for parts in _components(flow, policy, *pair)]
    return sources
