"""Training a network and a linear map U on targets, by minibatches, under any loss."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._models.layered.pursuits import LayeredCoder
from ..._ops.threads import Runner, run_serially
from ..adam import Moments, Weights, adam_updates, add_up
from .gradients import Head, Loss, Objective, Part, step_sizes, to_coder, to_weights
from .warps import warp

_FEW_SAMPLES = 10_000  # are all shifted; with more, their alignment is worth learning too
_PART_SIZE = 32  # samples that one thread takes


class Labelled(NamedTuple):
    """Samples with their targets."""

    read: Callable[[np.ndarray], np.ndarray]  # from rows of one shape to their batch
    shapes: np.ndarray  # one number for each sample, which those of one shape share
    targets: np.ndarray
    weights: np.ndarray  # of each sample's loss, in the dtype to train in
    n_outputs: int

    def parts(self, rows: np.ndarray) -> list[np.ndarray]:
        groups = (rows[self.shapes[rows] == shape] for shape in np.unique(self.shapes[rows]))
        return [p for g in groups for p in np.array_split(g, math.ceil(len(g) / _PART_SIZE))]

    def features(self, coder: LayeredCoder, rows: np.ndarray, run: Runner) -> np.ndarray:
        """Of samples as they are, with no shifts."""
        order = np.argsort(self.shapes[rows], kind="stable")  # that of the parts
        parts = run(lambda part: coder.features(self.read(part), run_serially)[0], self.parts(rows))
        return np.vstack(parts, dtype=self.weights.dtype)[np.argsort(order)]


class Model(NamedTuple):
    """A network, and the map from its features to scores."""

    coder: LayeredCoder
    coef: np.ndarray
    intercept: np.ndarray

    def scores(self, data: Labelled, rows: np.ndarray, run: Runner) -> np.ndarray:
        return data.features(self.coder, rows, run) @ self.coef.T + self.intercept

    def sharpened(self, factor: float) -> Model:
        return Model(self.coder, self.coef * factor, self.intercept * factor)


class Epoch(NamedTuple):
    rows: np.ndarray
    n_updates: int


class Trainer(NamedTuple):
    start: Model
    head: Head
    data: Labelled
    loss: Loss
    rate: float
    dropout: float
    max_shift: float

    def epochs(
        self,
        epochs: list[Epoch],
        schedule: Iterable[float],
        moments: dict[str, Moments],
        rng: np.random.Generator,
        run: Runner,
    ) -> Iterator[tuple[float, Model]]:
        """Yield the mean loss of each epoch, with the model as it then stands."""
        start, head, dtype = self.start.coder, self.head, self.data.weights.dtype
        weights = to_weights(start.network, len(head.means), self.data.n_outputs, dtype)
        weights["coef"] += self.start.coef * head.scales
        weights["intercept"] += self.start.intercept + self.start.coef @ head.means
        minibatches = (
            rows
            for epoch in epochs
            for rows in np.array_split(rng.permutation(epoch.rows), epoch.n_updates)
        )

        def differentiate(update: int) -> tuple[float, Weights]:
            rows = next(minibatches)
            objective, parts = Objective(start, head, self.loss, weights), self.data.parts(rows)

            def differentiate_part(job: tuple[np.ndarray, np.random.Generator]) -> Any:
                return objective.differentiate(self._draw_part(*job, 1 / len(rows)))

            jobs = zip(parts, rng.spawn(len(parts)), strict=True)
            loss, gradients = add_up(run(differentiate_part, jobs))
            return loss, objective.in_weights(gradients)

        # Principal axes would mix the zeros of dilated atoms with their other entries.
        dense = [name for name in weights if name.startswith("atoms") and weights[name].all()]
        rates = step_sizes(weights, self.rate)
        updates = adam_updates(weights, differentiate, rates, schedule, dense, moments)
        for epoch in epochs:
            loss = float(np.mean([next(updates) for _ in range(epoch.n_updates)]))
            coef = weights["coef"] / head.scales
            intercept = weights["intercept"] - coef @ head.means
            yield loss, Model(to_coder(weights, start), coef, intercept)

    def _draw_part(self, rows: np.ndarray, rng: np.random.Generator, share: float) -> Part:
        coder, dtype = self.start.coder, self.data.weights.dtype
        batch = coder.poses[int(rng.integers(len(coder.poses)))].apply(self.data.read(rows))
        options = self.max_shift, coder.network.wraps, len(self.data.targets) < _FEW_SAMPLES
        shifted = warp(batch.astype(dtype, copy=False), *options, rng)
        details, loudness = coder.intake.prepare(shifted)
        is_kept = rng.random((len(rows), len(self.head.means)), np.float32) >= self.dropout
        targets, weights = self.data.targets[rows], self.data.weights[rows] * share
        kept = is_kept / dtype.type(1 - self.dropout)
        return Part(details, coder.summarise(shifted, loudness), targets, weights, kept)
