"""What a fitted `ConvSparseCoder` holds, in the forms that the lower layers take."""

import math

import numpy as np

from .._inputs.signals import Batches, Signals
from .._models.events.recordings import batch_positions
from .._models.events.survey import Background
from .._models.sparse.variants import Variant
from .._ops.arrays import channels_first
from .._problem.operators import Dictionary
from .base import SignalEstimator

CODING_POSITIONS = 1 << 17  # a round has a fixed cost, which small samples share


class FittedCoder(SignalEstimator):
    """Shared by coding, learning and the search for events."""

    @property
    def _unit(self) -> float:
        return self.scale_ if self.algorithm == "omp" else self.beta_ * self.l1_ratio_

    @property
    def _variant(self) -> Variant:
        cutoff = math.inf if self.delta_ is None else self.delta_ / self._unit
        return Variant(self.psf_, self.ridge_, cutoff)

    def _dictionary(self, atoms: np.ndarray | None = None) -> Dictionary:
        atoms = channels_first(self.components_, self.channel_axis) if atoms is None else atoms
        return Dictionary(atoms, self.boundary)

    def _seen(self) -> Dictionary:
        return self._variant.seen(self._dictionary())

    def _background(self) -> Background | None:
        return Background.from_flat(self.background_) if self.background_ else None

    def _weighing(self) -> Background | None:
        """The background, if the error is weighed by it."""
        background = self._background()
        return background if background and background.contrast else None

    def _batches(self, signals: Signals, limit: int = CODING_POSITIONS) -> Batches:
        return signals.batches(batch_positions(signals.shapes, self._seen().atom_shape[0], limit))
