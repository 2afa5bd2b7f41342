"""What a fitted coder does to one piece, to list its events and its artefacts."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage
from scipy.sparse.csgraph import connected_components

from ..._ops.arrays import as_floats
from ..._ops.baseline import block_peaks, find_artefacts, remove_baseline, split_raw, usual_largest
from ..._ops.geometry import Shape, spatial_axes
from ..._ops.pieces import Piece
from ..._ops.sparse import Codes
from ..._ops.threads import Runner
from ..._ops.tiles import Tile, corner, split_tiles
from ..._problem.operators import Dictionary
from ..noise.background import Whitener, false_alarm_level
from .matching import Matching
from .pursuit import Matches, pursue
from .recordings import HALO, TILE_VALUES, has_own_background
from .selection import Corrections, find_crowded, find_ripples
from .shapes import Shapes
from .survey import Background, examine_batch

_TILE_RESPONSES = 1 << 23  # 32 MB, of which a round holds three copies
_HALOS = (HALO, 5, 3)  # atoms, by rank
_LEARNING_ROUNDS = 4  # of the pursuit; later ones find only the crowded and the faint
_OVERFIT = 4  # the squared snr that each learned value of an atom can find in its own noise
_RESOLVED = 1.5  # positions, within which two matches of a known response are one
_ALONE = 0.3  # of a hot pixel's value, which no neighbour of it reaches


class Events(NamedTuple):
    """The columns that ``find_events`` returns."""

    sample: np.ndarray
    atom: np.ndarray
    position: np.ndarray
    amplitude: np.ndarray
    snr: np.ndarray
    misfit: np.ndarray
    location: np.ndarray

    def select(self, index: np.ndarray) -> Events:
        return Events._make(column[index] for column in self)


class Artefacts(NamedTuple):
    """The columns that ``find_artefacts`` returns."""

    sample: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    def mended(self, seams: list[np.ndarray]) -> Artefacts:
        """Join the boxes that touch across the places where each axis was cut."""
        cuts = zip(self.start.T, self.stop.T, seams, strict=True)
        at_seam = np.flatnonzero(np.any([np.isin(a, at) | np.isin(b, at) for a, b, at in cuts], 0))
        sample, start, stop = (column[at_seam] for column in self)
        reaches = (start[:, None] <= stop).all(axis=2) & (sample[:, None] == sample)
        groups = np.arange(len(self.sample))
        labels = connected_components(reaches & reaches.T, directed=False)[1]
        groups[at_seam] = at_seam[np.unique(labels, return_index=True)[1]][labels]
        start, stop, kept = self.start.copy(), self.stop.copy(), np.unique(groups)
        np.minimum.at(start, groups, self.start)
        np.maximum.at(stop, groups, self.stop)
        kept = kept[np.lexsort((*start[kept].T[::-1], self.sample[kept]))]
        return Artefacts(self.sample[kept], start[kept], stop[kept])


class _Detail(NamedTuple):
    values: np.ndarray  # whitened, with NaN for gaps and artefacts
    artefacts: np.ndarray
    whitener: Whitener | None = None


def code_events(dictionary: Dictionary, signals: np.ndarray, positive: bool, run: Runner) -> Codes:
    """One non-zero for each occurrence in whitened recordings, to learn from."""
    atoms, shape = dictionary.atoms, (len(signals), len(dictionary.atoms), *signals.shape[2:])
    surplus = Corrections(Shapes.of(atoms).peaks, atoms.shape[2:]).find
    bar = false_alarm_level(math.prod(shape[1:]))
    found = pursue(Matching(signals, atoms, positive, None), bar, surplus, run, _LEARNING_ROUNDS)
    return Codes(found.samples, found.atoms, found.positions, found.amplitudes, shape)


class EventFinder(NamedTuple):
    """A fitted coder's atoms, and what it knows of their background."""

    dictionary: Dictionary  # as it is seen
    sharp: np.ndarray | None  # the atoms before a blur, whose peaks then time the events
    positive: bool
    baseline: str | None
    background: Background | None
    usual_peak: float  # infinite where nothing counts as an artefact
    n_learned_from: float  # the positions that the lasso learned the atoms from, or infinity
    resolves: bool  # the atoms are a known response, so that events may overlap closely
    min_snr: float | None = None
    min_distance: float | None = None

    @property
    def max_positions(self) -> int:
        n_atoms, n_channels = self.dictionary.atoms.shape[:2]
        return min(_TILE_RESPONSES // n_atoms, TILE_VALUES // n_channels)

    def events(self, piece: Piece, run: Runner) -> Events:
        bar = false_alarm_level(math.prod(piece.shape) * len(self.dictionary.atoms))
        events, (outer, inner) = self._search(as_floats(piece.read()), bar, run), piece.tile
        places, ends = events.position + corner(outer), [span.stop for span in inner]
        is_own = ((places >= corner(inner)) & (places < ends)).all(axis=1)
        location, sample = events.location + corner(outer), events.sample + piece.rows.start
        return events._replace(sample=sample, position=places, location=location).select(is_own)

    def artefacts(self, piece: Piece, run: Runner) -> Artefacts:
        """The box around each connected set of values that are set aside."""
        flags = piece.kept(self._detail(as_floats(piece.read()), run).artefacts).max(axis=1)
        touching = np.zeros((3,) * flags.ndim, bool)
        touching[1] = True
        boxes = ndimage.find_objects(ndimage.label(flags, touching)[0]) if flags.any() else []
        edges = np.array([[(s.start, s.stop) for s in box] for box in boxes], int)
        starts, stops = np.moveaxis(edges.reshape(-1, flags.ndim, 2), 2, 0)
        origin = corner(piece.tile.inner)
        return Artefacts(
            starts[:, 0] + piece.rows.start, starts[:, 1:] + origin, stops[:, 1:] + origin
        )

    def tiles(self, full_shape: Shape) -> list[Tile]:
        """Of a sample of shape ``(C, *spatial)``."""
        shape = full_shape[1:]
        halos = tuple(_HALOS[len(shape) - 1] * size for size in self.dictionary.atom_shape)
        if not self.dictionary.wraps:
            return split_tiles(shape, self.max_positions, halos)
        # An axis that is not cut wraps too, so each box is widened by hand.
        inner = [tile.inner for tile in split_tiles(shape, self.max_positions, halos)]
        margins = np.minimum(halos, shape).tolist()
        return [
            Tile(
                tuple(slice(s.start - m, s.stop + m) for s, m in zip(box, margins, strict=True)),
                box,
            )
            for box in inner
        ]

    def _detail(self, part: np.ndarray, run: Runner) -> _Detail:
        atoms, shape = self.dictionary.atoms, self.dictionary.atom_shape
        is_recording = len(shape) == 1 and self.baseline is not None
        if is_recording and (self.background or has_own_background(part.shape[2], shape[0])):
            recording = examine_batch(part, atoms, self.background)
            detail, _ = recording.split(spare_events=False)
            return _Detail(recording.whiten(detail), recording.faults, recording.whitener)
        detail, _ = split_raw(part, shape, "zero", self.baseline, run)
        usual = np.maximum(self.usual_peak, usual_largest(block_peaks(detail, shape)))
        if (spikes := find_artefacts(detail, usual)) is None:
            spikes = np.zeros(part.shape, bool)
        else:  # a spot, however bright, lights up its neighbours
            heights = np.nan_to_num(np.abs(detail))
            seconds = ndimage.rank_filter(heights, -2, 3, mode="constant", axes=spatial_axes(part))
            spikes &= seconds < _ALONE * heights
        detail = np.where(spikes, np.nan, part)
        if self.baseline is not None:  # with the bright spots in it, as the pursuit expects
            detail, _ = remove_baseline(detail, shape, "zero", run)
        return _Detail(detail, spikes)

    def _search(self, part: np.ndarray, bar: float, run: Runner) -> Events:
        values, _, whitener = self._detail(part, run)
        shapes, size = Shapes.of(self.dictionary.atoms, whitener), self.dictionary.atom_shape
        nearest = _RESOLVED if self.resolves else math.inf
        corrections = Corrections(
            peaks=shapes.peaks,
            atom_shape=size,
            always_within=self.background.reach if self.background else 0,
            never_beyond=nearest if self.min_distance is None else self.min_distance,
            are_rough=math.isfinite(self.n_learned_from),
        )

        def baseline_of(model: np.ndarray) -> np.ndarray:
            return remove_baseline(model, size, "zero", run)[1]

        found = pursue(
            Matching(
                values, shapes.whitened, self.positive, baseline_of if self.baseline else None
            ),
            bar if self.min_snr is None else min(self.min_snr, bar),
            corrections.find,
            run,
            splits=self.resolves,
        )
        found = found.select(self._stand_out(found, bar, part[0, 0].size))
        if len(size) == 1 and len(found.samples):
            found = self._without_ripples(found, shapes)
        places, heights = found.positions + shapes.peaks[found.atoms], np.abs(found.amplitudes)
        if self.min_distance:
            found = found.select(~find_crowded(found.samples, places, heights, self.min_distance))
        last = np.array(part.shape[2:]) - 1
        if self.sharp is not None:
            lag = np.array(shapes.whitened.shape[2:]) // 2 - np.array(size) // 2
            shapes = shapes._replace(summits=Shapes.of(self.sharp).summits - lag)
        return Events(
            sample=found.samples,
            atom=found.atoms,
            position=(found.positions + shapes.peaks[found.atoms]).clip(0, last),
            amplitude=(found.amplitudes / shapes.norms[found.atoms]).astype(part.dtype),
            snr=found.snr.astype(part.dtype),
            misfit=found.misfits.astype(part.dtype),
            location=(found.positions + shapes.summits[found.atoms] + found.offsets).clip(0, last),
        )

    def _stand_out(self, found: Matches, bar: float, n_positions: int) -> np.ndarray:
        """An atom that was learned from noise matches some of that noise, and must do more."""
        if self.min_snr is not None:
            return found.snr > self.min_snr
        atoms, is_high = self.dictionary.atoms, found.snr > found.bars
        groups = found.samples * len(atoms) + found.atoms
        gains = np.bincount(groups, is_high * np.maximum(found.snr**2 - bar**2, 0))[groups]
        share = min(n_positions / self.n_learned_from, 1)
        return is_high & (gains >= _OVERFIT * atoms[0].size * share)

    def _without_ripples(self, found: Matches, shapes: Shapes) -> Matches:
        span = max(self.dictionary.atom_shape[0], self.background.span if self.background else 0)
        times = (found.positions + shapes.peaks[found.atoms])[:, 0]
        # Whitening makes little of a slow waveform, so its size before that counts as well.
        gains = np.sqrt(shapes.plain_norms[found.atoms] / shapes.norms[found.atoms])
        heights, order = np.abs(found.amplitudes) * gains, np.lexsort((times, found.samples))
        kept = [
            own[~find_ripples(found.select(own), times[own], heights[own], span)]
            for own in np.split(order, np.flatnonzero(np.diff(found.samples[order])) + 1)
        ]
        return found.select(np.concatenate(kept))
