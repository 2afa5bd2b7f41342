"""A classifier's training: what is held out, for how long, and which model is kept."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._models.layered.pursuits import LayeredCoder
from ..._ops.threads import Progress, Runner
from ..adam import cosine_schedule
from .gradients import cross_entropy
from .start import fit_start, judge
from .trainer import Epoch, Model, Trainer

_EPOCHS = 12
_UPDATES, _MAX_EPOCHS, _MIN_UPDATES = 1500, 30, 300  # small data needs more epochs
_HELD_SHARE = 0.8  # of the epochs; then the held-out samples are trained on too
_MAX_HELD = 1000
_TRIAL_ROWS = 3000, 10_000  # on which a weak or a strong start is fitted, to judge by
_START_VALUES = 1 << 28  # features on which it is fitted, if it is kept
_RISE, _FALL = 10, 100  # updates of a stream


class Outcome(NamedTuple):
    model: Model
    is_start: bool
    losses: list[float]  # in training, for each epoch
    checks: list[float]  # held out, under early stopping
    n_updates: int


def hold_out(classes: np.ndarray, share: float, rng: np.random.Generator) -> np.ndarray:
    """Flag this share of each class, but never all of it."""
    is_held = np.zeros(len(classes), bool)
    for label in np.unique(classes):
        members = rng.permutation(np.flatnonzero(classes == label))
        is_held[members[: min(math.ceil(share * len(members)), len(members) - 1)]] = True
    return is_held


def stream_schedule(n_before: int, n_remembered: int) -> Iterator[float]:
    """Rates for data with no end in sight. They rise while Adam knows little, and fall slowly."""
    for update in itertools.count():
        rise = min((n_remembered + update + 1) / _RISE, 1)
        yield rise / math.sqrt(1 + (n_before + update) / _FALL)


class Course(NamedTuple):
    trainer: Trainer
    start: LayeredCoder
    is_start_strong: bool  # if so it gets the benefit of the doubt, and if not the trained model
    held_share: float
    n_epochs: int | None
    batch_size: int
    patience: int | None  # epochs, under early stopping

    def choose_held(self, rng: np.random.Generator) -> np.ndarray:
        classes = self.trainer.data.targets
        most = 1 if self.patience else _MAX_HELD / len(classes)
        return hold_out(classes, min(self.held_share, most), rng)

    def run(
        self, is_held: np.ndarray, rng: np.random.Generator, run: Runner, progress: Progress
    ) -> Outcome:
        """Train, and fall back on the start unless the held-out samples favour the result."""
        data, everything = self.trainer.data, rng.permutation(len(is_held))
        rows, held = everything[~is_held[everything]], np.flatnonzero(is_held)
        plan, n_first = self._plan(rows, everything)
        n_updates = sum(epoch.n_updates for epoch in plan)
        epochs = self.trainer.epochs(plan, cosine_schedule(n_updates), {}, rng, run)
        steps = iter(progress(epochs, len(plan)))
        model, losses, checks = self._first_part(itertools.islice(steps, n_first), held, run)
        factor, lead = 1.0, math.inf if self.held_share == 0 else 0.0
        if len(held):
            start = fit_start(self.start, data, rows[: _TRIAL_ROWS[self.is_start_strong]], run)
            factor, lead = judge(model, start, data, held, run)
        # Few samples can mislead by more than their standard error says.
        if lead > (1 + 10 / max(len(held), 1) if self.is_start_strong else -1):
            for loss, model in () if self.patience else steps:  # noqa: B007 (the last one is kept)
                losses.append(loss)
            return Outcome(model.sharpened(factor), False, losses, checks, n_updates)
        n_rows = _START_VALUES // data.features(self.start, rows[:1], run).size
        start = fit_start(self.start, data, everything[: max(n_rows, *_TRIAL_ROWS)], run)
        return Outcome(start, True, losses, checks, n_updates)

    def _plan(self, rows: np.ndarray, everything: np.ndarray) -> tuple[list[Epoch], int]:
        """The epochs, and how many of them leave the held-out samples out."""
        first, later = (
            Epoch(own, math.ceil(len(own) / self.batch_size)) for own in (rows, everything)
        )
        # On so little data a strong start is seldom beaten, and is not worth a long try.
        least = 0 if self.is_start_strong else _MIN_UPDATES // first.n_updates
        n_epochs = self.n_epochs or max(
            _EPOCHS, least, min(_UPDATES // first.n_updates, _MAX_EPOCHS)
        )
        n_first = n_epochs if self.patience else math.ceil(_HELD_SHARE * n_epochs)
        return [first] * n_first + [later] * (n_epochs - n_first), n_first

    def _first_part(
        self, epochs: Iterator[tuple[float, Model]], held: np.ndarray, run: Runner
    ) -> tuple[Model, list[float], list[float]]:
        """The last model, or under early stopping the best; and both kinds of loss."""
        data, losses, checks = self.trainer.data, [], list[float]()
        for loss, model in epochs:
            losses.append(loss)
            if self.patience:
                own = cross_entropy(model.scores(data, held, run), data.targets[held])[0]
                checks.append(float(own @ data.weights[held]) / len(held))
            if len(losses) == 1 or not checks or checks[-1] == min(checks):
                best = model
            elif len(checks) - 1 - np.argmin(checks) >= (self.patience or 0):
                break
        return best, losses, checks
