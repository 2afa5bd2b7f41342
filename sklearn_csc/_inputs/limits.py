"""The stated limits on sizes, which are far above what users bring."""

import math
from collections.abc import Sequence

from .._ops.geometry import Shape

MAX_CHANNELS = MAX_ATOMS = 1 << 14
MAX_STEPS, MAX_GUIDE_WIDTH = 1 << 10, 1 << 10
JOINT_CHANNELS = 16  # denoising with atoms over all channels costs the square of their number
_MAX_PHASES = 1 << 12  # a stride, to the power of the number of axes
_MAX_WEIGHTS = 1 << 28  # in one layer or flow, with the zeros of dilated atoms
_SHORT = 64  # positions: a stride or dilation up to this is harmless on any sample


def check_channels(count: int) -> None:
    if count > MAX_CHANNELS:
        raise ValueError(
            f"The samples have {count:,} channels, and the limit is {MAX_CHANNELS:,}. "
            "Check channel_axis."
        )


def check_spacing(name: str, value: int, shape: Shape) -> None:
    """Refuse a stride or a dilation that steps over the whole of samples of this shape."""
    limit = max(*shape, _SHORT)
    if name == "stride":
        limit = min(limit, round(_MAX_PHASES ** (1 / len(shape))))
    if value > limit:
        raise ValueError(f"{name} is {value:,}, and the limit for samples of {shape} is {limit:,}.")


def check_weights(shape: Sequence[int], way_out: str) -> None:
    if (count := math.prod(shape)) > _MAX_WEIGHTS:
        raise ValueError(
            f"The model would hold {count:,} weights, and the limit is {_MAX_WEIGHTS:,}. {way_out}"
        )
