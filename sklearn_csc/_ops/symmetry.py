"""The flips and quarter turns that leave a sample's label as it is."""

import itertools
from typing import NamedTuple

import numpy as np


class Pose(NamedTuple):
    flipped: tuple[int, ...] = ()  # axes, counted from the end
    is_transposed: bool = False  # in the last two axes

    def apply(self, signals: np.ndarray) -> np.ndarray:
        """A view."""
        turned = np.moveaxis(signals, -1, -2) if self.is_transposed else signals
        return np.flip(turned, self.flipped)


def poses(invariance: str | None, rank: int) -> list[Pose]:
    """The group that the ``invariance`` parameter names, from the identity on."""
    axes = range(-rank, 0)
    flips = [Pose(some) for n in range(rank + 1) for some in itertools.combinations(axes, n)]
    groups = {
        None: [Pose()],
        "mirror": [Pose(), Pose((-1,))],
        "flips": flips,
        "turns": [Pose(), Pose((-1,), True), Pose((-2, -1)), Pose((-2,), True)],
        "flips_and_turns": flips + [Pose(pose.flipped, True) for pose in flips],
    }
    return groups[invariance]
