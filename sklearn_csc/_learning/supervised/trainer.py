"""Training a network and a linear map U on targets, by minibatches, under any loss."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..._models.layered.network import Network
from ..._models.layered.pursuits import LayeredCoder
from ..._ops.patches import patch_view
from ..._ops.threads import Runner, run_serially
from ..adam import Weights, adam_updates, add_up
from .gradients import Head, Loss, Part, step_sizes, through_model, to_network, to_weights

_EPOCHS, _MIN_UPDATES = 12, 300  # small data needs more epochs, for Adam to get anywhere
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


class Model(NamedTuple):
    """A network, and the map from its features to scores."""

    network: Network
    coef: np.ndarray
    intercept: np.ndarray


class Trainer(NamedTuple):
    start: LayeredCoder
    head: Head
    data: Labelled
    loss: Loss
    batch_size: int
    rate: float
    dropout: float
    max_shift: float

    def count_epochs(self, n_rows: int) -> int:
        return max(_EPOCHS, _MIN_UPDATES // math.ceil(n_rows / self.batch_size))

    def epochs(
        self, rows: np.ndarray, n_epochs: int, rng: np.random.Generator, run: Runner
    ) -> Iterator[tuple[float, Model]]:
        """Yield each epoch's mean loss, with the model as it then stands."""
        start, head, dtype = self.start.network, self.head, self.data.weights.dtype
        weights = to_weights(start, len(head.means), self.data.n_outputs, dtype)
        per_epoch = math.ceil(len(rows) / self.batch_size)
        orders = (rng.permutation(rows) for _ in range(n_epochs))
        minibatches = (batch for order in orders for batch in np.array_split(order, per_epoch))

        def differentiate(update: int) -> tuple[float, Weights]:
            parts = self.data.parts(next(minibatches))

            def differentiate_part(job: tuple[np.ndarray, np.random.Generator]) -> Any:
                part = self._draw_part(*job, per_epoch / len(rows))
                return through_model(start, head, weights, self.loss, part)

            return add_up(run(differentiate_part, zip(parts, rng.spawn(len(parts)), strict=True)))

        rates = step_sizes(weights, self.rate)
        updates = adam_updates(weights, differentiate, rates, n_epochs * per_epoch)
        for _ in range(n_epochs):
            loss = float(np.mean([next(updates) for _ in range(per_epoch)]))
            coef = weights["coef"] / head.scales
            intercept = weights["intercept"] - coef @ head.means
            yield loss, Model(to_network(weights, start), coef, intercept)

    def mean_loss(self, model: Model, rows: np.ndarray, run: Runner) -> float:
        """Of samples as they are, with no shifts or dropout."""
        coder = self.start._replace(network=model.network)

        def summed(part: np.ndarray) -> float:
            features, _ = coder.features(self.data.read(part), run_serially)
            scores = features @ model.coef.T + model.intercept
            return self.loss(scores, self.data.targets[part])[0] @ self.data.weights[part]

        return sum(run(summed, self.data.parts(rows))) / len(rows)

    def _draw_part(self, rows: np.ndarray, rng: np.random.Generator, share: float) -> Part:
        batch, dtype = self.data.read(rows), self.data.weights.dtype
        reach = [int(self.max_shift * size) for size in batch.shape[2:]]
        mode: Any = "wrap" if self.start.network.wraps else "edge"
        widths = [(0, 0)] * 2 + [(r, r) for r in reach]
        padded = np.pad(batch.astype(dtype, copy=False), widths, mode)
        corners = [rng.integers(2 * r + 1, size=len(batch)) for r in reach]
        shifted = patch_view(padded, batch.shape[2:])[np.arange(len(batch)), *corners]
        is_kept = rng.random((len(rows), len(self.head.means)), np.float32) >= self.dropout
        targets, weights = self.data.targets[rows], self.data.weights[rows] * share
        kept = is_kept / dtype.type(1 - self.dropout)
        return Part(self.start.detail(shifted), targets, weights, kept)


def stop_early(
    epochs: Iterable[tuple[float, Model]], check: Callable[[Model], float] | None, patience: int
) -> tuple[Model, list[float], list[float]]:
    """The model that does best in the ``check``, or else the last; and both kinds of loss."""
    losses, checks = [], []
    for loss, model in epochs:
        losses.append(loss)
        checks += [check(model)] if check else []
        if not checks or checks[-1] == min(checks):
            best = model
        elif len(checks) - 1 - np.argmin(checks) >= patience:
            break
    return best, losses, checks


def hold_out(classes: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Flag this share of each class, but never all of it."""
    is_held = np.zeros(len(classes), bool)
    for label in np.unique(classes):
        members = rng.permutation(np.flatnonzero(classes == label))
        is_held[members[: min(math.ceil(share * len(members)), len(members) - 1)]] = True
    return is_held
