"""Telling events from faults: what recurs is an event, and what is outsize and does not is none."""

from typing import Any, NamedTuple

import numpy as np

from ..._ops.blocks import mark_runs
from ..noise.background import Whitener, false_alarm_level, measure_whitener
from .cutouts import Cutouts
from .faults import MIN_RECURRENCES, find_bursts, find_dropouts, find_extents
from .peaks import typical_size
from .recordings import Recording, has_own_background, rough_detail

_PASSES = 3  # a large fault hides smaller ones
_OUTSIZE = 5  # times the typical event
_ABRUPT = 0.97  # the correlation with one wrong value, or with a step
_WILD = 30  # times the other events: an abrupt peak that large is a fault even if it recurs
_FEW = 0.25  # of the peaks within a factor of two in size
_LULLS = 0.03  # of the blocks
_UNMISTAKABLE = 4  # false-alarm levels


class Background(NamedTuple):
    """What a set of recordings has in common."""

    whitener: Whitener
    contrast: float  # the typical event, in the background's standard deviations; 0 if it has none
    span: int  # the atom size that suits the events, which may be more than the atoms have
    reach: float = 0.0  # if the atoms cannot hold an event, how far its other parts lie

    def flatten(self) -> tuple[Any, ...]:
        return (*self.whitener, *self[1:])

    @classmethod
    def from_flat(cls, fields: tuple[Any, ...]) -> Background:
        taps, mixing, freedom, *others = fields
        return cls(Whitener(taps, mixing, freedom), *others)


class Survey(NamedTuple):
    recordings: list[Recording]
    background: Background

    @property
    def size(self) -> int:
        return self.recordings[0].size

    def whitened_details(self) -> list[np.ndarray]:
        return [recording.whitened_detail() for recording in self.recordings]


def _as_seen(atoms: np.ndarray, whitener: Whitener) -> np.ndarray:
    size = atoms.shape[2]
    return whitener.forward(rough_detail(np.pad(atoms, [(0, 0), (0, 0), (size, size)]), size))


def _abrupt_shapes(size: int, whitener: Whitener) -> np.ndarray:
    """How one wrong value and a step look in a channel."""
    lags = np.arange(-size, size + 1)
    shapes = np.array([[lags == 0], [lags >= 0]], float)
    return whitener._replace(mixing=np.eye(1)).forward(rough_detail(shapes, size))


def _judge_peaks(
    recordings: list[Recording], atoms: np.ndarray | None, pooled: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Flag the peaks that look like an atom or like other peaks, and those that are abrupt."""
    size, whitener = recordings[0].size, recordings[0].whitener
    peaks = [recording.peaks for recording in recordings]
    cutouts = Cutouts.around([r.whitened for r in recordings], peaks, size, whitener.freedom)
    recur = cutouts.recur(MIN_RECURRENCES) if pooled else np.zeros(len(cutouts.pieces), bool)
    is_abrupt = cutouts.likeness_by_channel(_abrupt_shapes(size, whitener)) > _ABRUPT
    contrasts = np.concatenate([own.contrasts for own in peaks])
    # Among many bursts of noise a few look alike by chance, but most of their size do not.
    order = np.argsort(contrasts)
    first, last = np.searchsorted(contrasts[order], np.outer([1 / 2, 2], contrasts))
    counts = np.append(0, np.cumsum(recur[order]))
    recur &= counts[last] - counts[first] > _FEW * (last - first)
    if len(others := contrasts[recur & ~is_abrupt]) >= MIN_RECURRENCES:
        recur &= ~is_abrupt | (contrasts < _WILD * typical_size(others))
    if atoms is not None:
        recur |= cutouts.resemble(_as_seen(atoms, whitener))
    return recur, is_abrupt


def _new_faults(recording: Recording, is_abrupt: np.ndarray, typical: float) -> np.ndarray:
    peaks, size = recording.peaks, recording.size
    is_outsize = peaks.contrasts > np.where(is_abrupt, 1, _OUTSIZE) * typical
    outsize = peaks.select(is_outsize & peaks.stand_out & ~peaks.recur)
    detail = recording.whitener.mix(recording.rough)
    spans = [
        *find_extents(recording.whitened, outsize, size),
        *find_bursts(recording.loudness, detail, recording.events, typical, size),
    ]
    return mark_runs(detail[:, 0].shape, *np.array(spans, int).reshape(-1, 3).T)[:, None]


def _has_events(recordings: list[Recording], contrast: float, least: float) -> bool:
    """Events that overlap throughout pass for a background, with lulls and few peaks that recur."""
    recur = np.concatenate([recording.peaks.recur for recording in recordings])
    lulls = np.mean([recording.loudness.lulls for recording in recordings])
    is_steady = lulls < _LULLS and 2 * recur.sum() > len(recur)
    return recur.sum() >= MIN_RECURRENCES and contrast > (1 if is_steady else _UNMISTAKABLE) * least


def examine(
    batches: list[np.ndarray],
    size: int,
    known: Background | None = None,
    atoms: np.ndarray | None = None,
    pooled: bool = True,
    span: int = 0,
) -> Survey:
    """Find the faults and the events of recordings, for atoms of this size.

    Unless they are ``pooled``, each sample is judged alone, and only ``atoms`` tell what recurs.
    """
    faults = [find_dropouts(batch, size) for batch in batches]
    alive = [np.where(f, np.nan, b) if f.any() else b for b, f in zip(batches, faults, strict=True)]
    whitener = known.whitener if known else measure_whitener(alive, max(size, span))
    least = false_alarm_level(max(batch.shape[2] for batch in batches))
    for _ in range(_PASSES):
        read = [Recording.read(*pair, size, whitener) for pair in zip(batches, faults, strict=True)]
        recur, is_abrupt = _judge_peaks(read, atoms, pooled)
        contrasts = np.concatenate([recording.peaks.contrasts for recording in read])
        contrast = known.contrast if known else typical_size(contrasts[recur])
        recordings, found, first = [], [], 0
        for recording in read:
            own = slice(first, first := first + len(recording.peaks.sizes))
            peaks = recording.peaks._replace(recur=recur[own])
            judged = recording._replace(peaks=peaks)
            found.append(_new_faults(judged, is_abrupt[own], max(contrast, least)))
            # In a loud stretch, only what recurs is a peak: the stretch is then a crowd of events.
            recordings.append(judged._replace(peaks=peaks.select(peaks.recur | peaks.stand_out)))
        if not any(flags.any() for flags in found):
            break
        faults = list(map(np.logical_or, faults, found, strict=True))
    contrast *= _has_events(recordings, contrast, least)
    return Survey(recordings, known or Background(whitener, float(contrast), span))


def examine_batch(batch: np.ndarray, atoms: np.ndarray, fitted: Background | None) -> Recording:
    """A long sample has a background of its own, and short ones have that of the fit."""
    size, span = atoms.shape[2], fitted.span if fitted else 0
    is_alone = has_own_background(batch.shape[2], size)
    return examine([batch], size, None if is_alone else fitted, atoms, is_alone, span).recordings[0]
