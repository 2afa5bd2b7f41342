"""From raw batches to what atoms are learned from."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._models.events.peaks import typical_size, typical_sizes
from ..._models.events.recordings import Recording
from ..._models.events.survey import Background, Survey, examine
from ..._models.sparse.variants import despike, split_despiked
from ..._ops.baseline import clean_for_learning, split_raw
from ..._ops.convolution import analyse, atom_norms
from ..._ops.geometry import Shape, window_peaks
from .kinds import mean_waveforms
from .sizes import LONG_TRIAL, measure_extent

_BURST = 100  # times the usual variance, in recordings that have no events
_MOST_FAULTS = 0.4  # of the values; bursts that fill more are the signal, as in music
_PROMINENT = 25  # a contrast; fainter peaks of no few kinds are part of a signal such as EEG
_GIANT = 2  # times the typical event
_KNOWN = 0.95  # a correlation
_CUT = 1.15  # events this much longer than an atom do not fit in it
_REACH = 0.45  # of the size that would fit them, within which matches are then parts of one


class TrainingSet(NamedTuple):
    """Batches without baseline, in which artefacts have become NaN."""

    batches: list[np.ndarray]  # whitened, and in units of the local scale, if there are events
    peak: float  # the usual largest magnitude
    scale: float  # the usual largest norm of a patch, or that of a typical event
    background: Background | None = None
    kinds: np.ndarray | None = None  # mean waveforms, if a few explain the events


class Wishes(NamedTuple):
    """What is left to the data, and whether codes are positive."""

    size: bool
    n_atoms: bool
    kinds: bool
    positive: bool


def prepare_training(
    batches: list[np.ndarray], atom_shape: Shape, boundary: str, baseline: str | None
) -> TrainingSet:
    """For photos, and for whatever else has no background."""
    details = [split_raw(batch, atom_shape, boundary, baseline)[0] for batch in batches]
    return TrainingSet(*clean_for_learning(details, atom_shape))


def prepare_robustly(
    batches: list[np.ndarray], atom_shape: Shape, boundary: str, baseline: str | None
) -> TrainingSet:
    """Outliers stay in, for the loss to deal with, but set neither the baseline nor the scale."""
    details = [split_despiked(batch, atom_shape, boundary, baseline)[0] for batch in batches]
    _, peak, scale = clean_for_learning(list(map(despike, details)), atom_shape)
    return TrainingSet(details, peak, scale)


def _is_burst(recording: Recording, usual: float) -> np.ndarray:
    is_loud = window_peaks(recording.loudness.energies > _BURST * usual, (3,), wraps=False)
    return recording.by_position(is_loud, recording.signals.shape[2])


def prepare_unweighed(batches: list[np.ndarray], survey: Survey) -> TrainingSet:
    """For recordings whose error is not weighed by their background."""
    recordings, background = survey
    variances = np.concatenate([recording.loudness.variances.ravel() for recording in recordings])
    usual = np.inf if background.contrast else float(np.median(variances))
    faults = [recording.faults | _is_burst(recording, usual) for recording in recordings]
    if sum(map(np.count_nonzero, faults)) < _MOST_FAULTS * sum(map(np.size, faults)):
        pairs = zip(recordings, faults, strict=True)
        batches = [np.where(r.missing | flags, np.nan, r.signals + r.hum) for r, flags in pairs]
    training = prepare_training(batches, (survey.size,), "zero", "auto")
    return training._replace(background=background._replace(contrast=0.0))


def _giants(recording: Recording) -> np.ndarray:
    """What to divide by, so that no single event has the last word on an atom."""
    peaks, loudness = recording.peaks, recording.loudness
    typical = typical_sizes(peaks.sizes, peaks.samples, len(loudness.energies))[peaks.samples]
    ratios = np.ones(loudness.energies.shape, recording.signals.dtype)
    blocks = np.minimum(peaks.places // loudness.block, ratios.shape[1] - 1)
    np.maximum.at(ratios, (peaks.samples, blocks), peaks.sizes / typical / _GIANT)
    ratios = window_peaks(ratios, (2 * recording.size // loudness.block | 1,), wraps=False)
    return recording.by_position(ratios, recording.whitened.shape[2])


def prepare_weighed(survey: Survey, whitened: list[np.ndarray]) -> TrainingSet:
    """For recordings with events, from their whitened details."""
    events = np.concatenate([r.peaks.windows(r.rough, survey.size) for r in survey.recordings])
    scale = typical_size(atom_norms(events)) or 1.0
    batches = [
        x / (r.scales() * _giants(r)) for x, r in zip(whitened, survey.recordings, strict=True)
    ]
    return TrainingSet([batch * scale for batch in batches], scale, scale, survey.background)


def prepare_recordings(
    draw: Callable[[Shape], list[np.ndarray]],
    atoms: np.ndarray,
    wishes: Wishes,
    rng: np.random.Generator,
) -> tuple[TrainingSet, int]:
    """Refer recordings to their background if they have events. Also returns the atoms' size.

    ``draw`` gives the data for atoms of some shape. ``atoms`` are zero unless they are given.
    """
    size, known = atoms.shape[2], atoms if atoms.any() else None
    extent = measure_extent(draw((LONG_TRIAL,)), rng)
    # Weak events go unseen at first, and the gaps between the others then seem too long.
    sizes = [extent.size, extent.size // 2] if extent and wishes.size else [size]
    is_regular, length = (extent.is_regular, extent.length) if extent else (False, 0)
    varied = None
    for size in sizes:
        span = extent.size if extent and not wishes.size else size
        batches = draw((size,))
        survey = examine(batches, size, atoms=known, span=span)
        if not survey.background.contrast:
            continue
        if is_regular and known is None and length > _CUT * size and span > size:
            survey = survey._replace(background=survey.background._replace(reach=_REACH * span))
        whitened, kinds = survey.whitened_details(), None
        if wishes.kinds:
            counts = range(1 if wishes.n_atoms else len(atoms), len(atoms) + 1)
            kinds = mean_waveforms(survey, whitened, counts, wishes.positive, is_regular, rng)
        if kinds is not None or not wishes.kinds:
            return prepare_weighed(survey, whitened)._replace(kinds=kinds), size
        if survey.background.contrast > _PROMINENT:
            varied = prepare_weighed(survey, whitened), size
    if varied:
        return varied
    if size != atoms.shape[2]:
        batches = draw(atoms.shape[2:])
        survey = examine(batches, atoms.shape[2])
    return prepare_unweighed(batches, survey), survey.size


def shows_new_events(training: TrainingSet, atoms: np.ndarray) -> bool:
    """Whether it has mean waveforms, and the atoms hold not even the most common one."""
    if training.kinds is None:
        return False
    padded = np.pad(training.kinds[:1].astype(atoms.dtype), [(0, 0), (0, 0), (atoms.shape[2],) * 2])
    return bool(np.abs(analyse(padded, atoms)).max() < _KNOWN)
