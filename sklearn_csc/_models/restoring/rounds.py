"""Restoring one box: an exact step towards the data and a run of the flow take turns."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ..._ops.blocks import repeat_blocks
from ..._ops.geometry import spatial_axes
from ..._ops.pyramid import pair_means
from ..._ops.threads import Runner
from ..._problem.blur import Blur
from ..flow.running import Workload, flow_changes
from .schedule import Schedule

FINISHING_WEIGHT = 0.6  # the finishing flows were trained with it
_UNDERSHOOT = 0.15  # of the range of the values
_BEFORE_LAST = 0.4  # that round's share in the result
_RUNAWAY, _RUNAWAY_HALVINGS = 12.0, 3  # times the noise's variance, over blocks of 8 to a side


class Evidence(NamedTuple):
    """``(1, C, *spatial)`` arrays, in units of the flow's last level."""

    values: np.ndarray  # with the gaps filled smoothly
    observed: np.ndarray
    variances: np.ndarray  # of the noise
    saturated: np.ndarray  # these tell only that the truth is no lower

    def floor(self) -> np.ndarray:
        """A clipped light could be anywhere, if dark ringing were free to cancel its blur."""
        axes = spatial_axes(self.values)
        low, high = self.values.min(axes, keepdims=True), self.values.max(axes, keepdims=True)
        return np.where(
            self.saturated.any(axes, keepdims=True), low - _UNDERSHOOT * (high - low), -np.inf
        )

    def pull(self, blur: Blur, scene: np.ndarray, weight: float) -> np.ndarray:
        """The scene, moved towards the values as far as their noise allows."""
        misfit = self.values - blur.forward(scene)
        observed = self.observed & ~(self.saturated & (misfit < 0))
        return blur.correct(scene, misfit, observed, self.variances * np.float32(weight))


class Priors(NamedTuple):
    """Flows at the last level."""

    rounds: Workload
    finish: Workload | None  # trained on what the rounds leave, which is not white noise


def _first_guess(values: np.ndarray, blur: Blur) -> np.ndarray:
    if blur.block > 1:
        for axis in spatial_axes(values):
            values = ndimage.uniform_filter1d(values.repeat(blur.block, axis), blur.block | 1, axis)
    rims = [(s.start, n - s.stop) for s, n in zip(blur.frame, blur.scene_shape, strict=True)]
    return np.pad(values, [(0, 0), (0, 0), *rims], "edge")


def _undo_runaways(change: np.ndarray, level: float) -> None:
    """A flow that has learned from little data may be unstable at a level that it never met."""
    energies = np.square(change / level)
    for _ in range(_RUNAWAY_HALVINGS):
        energies = pair_means(energies)
    if energies.max() > _RUNAWAY:
        block = (1 << _RUNAWAY_HALVINGS,) * (change.ndim - 2)
        nearby = ndimage.maximum_filter(energies, 5, axes=spatial_axes(change))
        change *= repeat_blocks(nearby <= _RUNAWAY, block, change.shape[2:])


def _mirrored_axes(number: int, rank: int) -> tuple[int, ...]:
    """A flow errs otherwise in a mirror, so its errors do not add up. Time has a direction."""
    return tuple(2 + axis for axis in range(rank) if rank > 1 and number >> axis & 1)


def restore_scene(
    evidence: Evidence, blur: Blur, schedule: Schedule, priors: Priors, n_last: int, run: Runner
) -> list[np.ndarray]:
    """The whole scene after the last steps of the last round's flow."""
    scene = _first_guess(evidence.values, blur)
    removed, levels = np.zeros_like(scene), schedule.levels.tolist()
    floor = evidence.floor()
    for number, (level, weight) in enumerate(zip(levels, schedule.weights, strict=True)):
        removed *= schedule.memory * level / levels[number - 1]
        noisy = evidence.pull(blur, scene - removed, weight / level**2) + removed
        axes = _mirrored_axes(number, scene.ndim - 2)
        mirrored = flow_changes(
            priors.rounds.at_level(level), np.flip(noisy, axes), 1.0, n_last, run
        )
        changes = [np.flip(change, axes) for change in mirrored]
        _undo_runaways(changes[-1], level)
        np.maximum(changes[-1], floor - noisy, out=changes[-1])
        before, scene, removed = scene, noisy + changes[-1], -changes[-1]
    scene += _BEFORE_LAST * (before - scene)
    if priors.finish is not None:
        noisy = evidence.pull(blur, scene, FINISHING_WEIGHT)
        changes = flow_changes(priors.finish, noisy, 1.0, n_last, run)
        scene = noisy + changes[-1]
    if not evidence.variances.any():  # the data are exact, and so have the last word
        scene = evidence.pull(blur, scene, 0)
    return [*(noisy + change for change in changes[:-1]), scene]
