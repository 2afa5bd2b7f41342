"""How long the events of recordings are, and how far apart."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..._models.events.recordings import Recording, is_recording
from ..._models.events.survey import Survey, examine
from ..._ops.pyramid import pair_means
from .kinds import Drawn, assign, draw_events

_TRIAL, _STEPS = 64, (1, 4, 16, 64)  # the atom size that is tried, on signals so many times shorter
LONG_TRIAL = _TRIAL * _STEPS[-2]
_JUST_SEEN = 6  # a contrast
_FINER = 0.2  # the power of its step that counts against a trial, since it blurs the waveform
_NOTABLE = 0.3  # of the typical event
_PAIRED, _TIGHT = 0.3, 1.3  # a share of the gaps that lie within that ratio of each other
_SHORT = 0.7  # of the other gaps
_MOST_ALIKE, _ONE_SHAPE = 0.3, 0.75  # a share of the events, and of their energy that must agree
_FAINT = (0.05, 0.08)  # of the mean waveform's peak; more where neighbours come at random
_SURE = 4  # standard errors of that mean
_STEADY = 0.5  # the mean's square over the events' own variance; neighbours come and go
_ROOM, _CROWDING = 2, 0.8  # times the events' length, and times a short gap between them
_REGULAR = 0.45  # a short gap over a usual one; events at random give 0.32
_MIN_SIZE = 16


class Extent(NamedTuple):
    """In positions."""

    length: int  # of the typical event
    size: int  # of an atom that suits it
    is_regular: bool  # as a heart or a machine is, whose events never overlap


def _evidence(trial: tuple[int, Survey]) -> float:
    step, survey = trial
    contrasts = np.concatenate([recording.events.contrasts for recording in survey.recordings])
    return float(np.log(np.maximum(contrasts / _JUST_SEEN, 1)).sum() / step**_FINER)


def _try_scales(batches: list[np.ndarray]) -> Iterator[tuple[int, Survey]]:
    """Each step at which there are events."""
    for step in _STEPS:
        if not any(is_recording(batch.shape[2:], (_TRIAL,)) for batch in batches):
            return
        survey = examine(batches, _TRIAL)
        if survey.background.contrast:
            yield step, survey
        mended = (np.where(r.missing, np.nan, r.signals) for r in survey.recordings)
        batches = [pair_means(pair_means(signals)) for signals in mended]


def _gaps(recording: Recording, least: float) -> np.ndarray:
    """Between events of this contrast, and from them to the ends of their samples."""
    events, (n, _, length) = recording.events, recording.signals.shape
    times = events.samples * length + events.places.clip(0, length)
    return np.diff(np.union1d(times[events.contrasts >= least], np.arange(n + 1) * length))


def _between_events(gaps: np.ndarray) -> np.ndarray:
    """Peaks that keep coming as a pair are one event, so the gap within the pair is closed."""
    for _ in range(3):
        ordered = np.sort(gaps)
        counts = np.searchsorted(ordered, _TIGHT * ordered, "right") - np.arange(len(gaps))
        if not (is_common := counts > _PAIRED * len(gaps)).any():
            break
        is_first_mode = ordered <= _TIGHT**0.5 * ordered[is_common.argmax()]
        shortest = ordered[(counts * is_first_mode).argmax()]
        is_inner = (shortest <= gaps) & (gaps <= _TIGHT * shortest)
        is_rhythm = np.sum(is_inner[1:] & is_inner[:-1]) > is_inner.sum() / 10 or is_inner.all()
        if is_rhythm or np.median(gaps[is_inner]) > _SHORT * np.median(gaps[~is_inner]):
            break
        gaps = np.add.reduceat(gaps, np.flatnonzero(np.append(True, ~is_inner[:-1])))
    return gaps


def _length(survey: Survey, drawn: Drawn, size: int, faint: float) -> int:
    """Of what the most alike events have in common, within ``size``; 0 if they are not alike."""
    cutouts, larger = drawn.cutouts, np.argsort(drawn.contrasts)[3 * len(drawn.contrasts) // 4]
    kinds = assign(cutouts, cutouts.shapes()[[larger]])
    for _ in range(3):
        is_alike = kinds.fits >= np.quantile(kinds.fits, 1 - _MOST_ALIKE)
        mean = kinds.aligned(cutouts.pieces, _TRIAL)[is_alike].sum(axis=0)
        kinds = assign(cutouts, mean[None])
    if np.median(kinds.fits[is_alike]) < _ONE_SHAPE:
        return 0
    whitener = survey.background.whitener
    whitened = [r._replace(size=size).whitened_detail() for r in survey.recordings]
    wide = whitener.mix(kinds.aligned(drawn.waveforms(whitened, size, whitener), size)[is_alike])
    wide -= np.median(wide, axis=2, keepdims=True)
    energies, variances = np.square(wide.mean(axis=0)).sum(axis=0), wide.var(axis=0).sum(axis=0)
    noise, top = np.quantile(variances, 0.25), energies.max()
    floor = max(faint**2 * top, _SURE**2 * noise / len(wide))
    bars = np.minimum(np.maximum(floor, _STEADY * (variances - noise)), top / 4)
    return int(np.ptp(np.flatnonzero(energies >= bars))) + 1


def measure_extent(batches: list[np.ndarray], rng: np.random.Generator) -> Extent | None:
    """None if no waveform recurs at any scale."""
    if not (trials := list(_try_scales(batches))):
        return None
    step, survey = max(trials, key=_evidence)
    least = _NOTABLE * survey.background.contrast
    gaps = _between_events(np.concatenate([_gaps(r, least) for r in survey.recordings]))
    # Weighted by their lengths, so that the many short gaps within events count for little.
    short, gap, usual = np.quantile(gaps, [0.1, 0.25, 0.5], weights=gaps, method="inverted_cdf")
    drawn, is_regular = draw_events(survey.recordings, rng, least), bool(short > _REGULAR * usual)
    window = int(np.clip(gap, _MIN_SIZE, 8 * _TRIAL))
    if not (length := _length(survey, drawn, window, _FAINT[not is_regular])):
        return None
    size = min(_ROOM * length, _CROWDING * gap) * step
    most = max(batch.shape[2] for batch in batches) // 8
    return Extent(length * step, int(np.clip(size, _MIN_SIZE, most)), is_regular)
