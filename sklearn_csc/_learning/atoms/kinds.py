"""Sorting the peaks of recordings into kinds, whose mean waveforms start the atoms."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..._models.events.cutouts import Cutouts, best_matches
from ..._models.events.faults import MIN_RECURRENCES
from ..._models.events.peaks import Peaks, typical_size
from ..._models.events.recordings import Recording
from ..._models.events.survey import Survey
from ..._models.noise.background import Whitener
from ..._ops.blocks import windows_at
from ..._ops.convolution import unit_norm
from .moves import centring_shifts

_MAX_PEAKS = 800  # a kind that is one event in a hundred still has several
_MIN_WHOLE, _MOST_MISSING = 10, 0.15  # peaks, and a share of the values under one
_SPARE, _SPLITS = 4, 8  # clusters beyond those wanted, so that each kind starts with one of its own
_SEPARATE = 1.75  # the members' median margin over its spread; half of one kind gives 1.1 to 1.6
_LEAST_MARGIN = 0.03  # of a peak's energy; shifts of under one position give about as much
_DOUBTFUL = 0.25  # of its loss counts for a cluster that is no kind of its own
_EXPLAINED = 0.7  # of the peaks' energy; with less, they are not a few waveforms
_PARTS, _COMPOSITE = 4, 0.03  # shifted atoms, and the share of a waveform that they leave
_MAX_SHIFT = 0.3  # of an atom, so that the middle of an event stays well inside it


class Kinds(NamedTuple):
    """One row for each peak."""

    labels: np.ndarray
    lags: np.ndarray  # from the peak to the middle of its kind's mean
    signs: np.ndarray
    fits: np.ndarray  # the share of its energy, noise aside, that its kind explains
    margins: np.ndarray  # how much more of its energy that explains than the next best

    def aligned(self, pieces: np.ndarray, size: int) -> np.ndarray:
        starts = self.lags + (pieces.shape[2] - size) // 2
        return windows_at(pieces, np.arange(len(pieces)), starts, size) * self.signs[:, None, None]

    def sums(self, rows: np.ndarray, count: int) -> np.ndarray:
        return np.tensordot((self.labels == np.arange(count)[:, None]).astype(rows.dtype), rows, 1)


def assign(
    cutouts: Cutouts, sums: np.ndarray, positive: bool = False, summed: Kinds | None = None
) -> Kinds:
    """Give each peak to the nearest of these sums of shapes."""
    products, lags = best_matches(cutouts.pieces, unit_norm(sums), positive)
    fits, rows = products.clip(0) if positive else np.abs(products), np.arange(len(products))
    if summed is not None:  # a peak would otherwise agree with its own share of a sum
        norms = np.linalg.norm(sums.reshape(len(sums), -1), axis=1)[summed.labels]
        own = fits[rows, summed.labels] * norms
        others = np.sqrt(np.maximum(norms**2 - 2 * own + 1, 0.01))
        fits[rows, summed.labels] = np.maximum(own - 1, 0) / others
    labels = fits.argmax(axis=1)
    second, best = np.sort(np.pad(fits**2, [(0, 0), (1, 0)]))[:, -2:].T
    lags, signs = lags[rows, labels] - cutouts.slack, np.sign(products[rows, labels])
    return Kinds(labels, lags, signs, best / cutouts.purities**2, best - second)


def _seeds(
    cutouts: Cutouts, weights: np.ndarray, count: int, positive: bool, rng: np.random.Generator
) -> np.ndarray:
    """As in k-means++."""
    shapes, explained, picks = cutouts.shapes(), np.zeros(len(weights)), list[int]()
    for _ in range(min(count, len(weights))):
        chances = weights * (np.maximum(cutouts.purities**2 - explained, 0) + 1e-3) ** 2
        chances[picks] = 0
        picks.append(rng.choice(len(weights), p=chances / chances.sum()))
        products, _ = best_matches(cutouts.pieces, shapes[picks[-1:]], positive)
        explained = np.maximum(explained, products[:, 0] ** 2)
    return shapes[picks]


def _split_largest(cutouts: Cutouts, kinds: Kinds, count: int) -> np.ndarray:
    """Seeds favour odd peaks over a close relative of a common kind, so large clusters are cut.

    Each cut is across the direction in which the members differ most. Returns the clusters' sums.
    """
    shapes, labels = kinds.aligned(cutouts.pieces, cutouts.shapes().shape[2]), kinds.labels.copy()
    for new in range(count, count + _SPLITS):
        members = np.flatnonzero(labels == np.bincount(labels).argmax())
        rows = shapes[members].reshape(len(members), -1)
        rows -= rows.mean(axis=0)
        scores = rows @ rows[0]
        for _ in range(10):  # the power method
            scores = rows @ (scores @ rows) / (np.abs(scores).max() + 1e-30)
        labels[members[scores > 0]] = new
    return kinds._replace(labels=labels).sums(shapes, count + _SPLITS)[np.unique(labels)]


def _is_kind(kinds: Kinds, label: int) -> bool:
    """Whether a cluster's members have one shape, and keep clear of its border with the others."""
    members = np.flatnonzero(kinds.labels == label)
    if len(members) < MIN_RECURRENCES:
        return False
    low, middle, high = np.quantile(kinds.margins[members], [0.16, 0.5, 0.84])
    has_one_shape = np.median(kinds.fits[members]) > _EXPLAINED + 0.5 / len(members)
    return bool(has_one_shape and middle > max(_SEPARATE * (high - low) / 2, _LEAST_MARGIN))


def sort_into_kinds(
    cutouts: Cutouts, weights: np.ndarray, counts: range, positive: bool, rng: np.random.Generator
) -> Kinds:
    """Cluster finely, then give up one cluster at a time until all that are left are kinds."""
    seeds = _seeds(cutouts, weights, counts[-1] + _SPARE, positive, rng)
    sums, n_steps = _split_largest(cutouts, assign(cutouts, seeds, positive), len(seeds)), 3
    while True:
        kinds = assign(cutouts, sums, positive)
        for _ in range(n_steps if len(sums) > counts[0] else 4):
            sums = kinds.sums(kinds.aligned(cutouts.pieces, sums.shape[2]), len(sums))
            kinds = assign(cutouts, sums, positive, kinds)
        is_kind = np.array([_is_kind(kinds, label) for label in range(len(sums))])
        if len(sums) <= counts[0] or (len(sums) in counts and is_kind.all()):
            return kinds
        losses = np.bincount(kinds.labels, weights * kinds.margins, len(sums))
        costs = np.where(is_kind, np.inf if len(sums) in counts else losses, _DOUBTFUL * losses)
        sums, n_steps = np.delete(sums, costs.argmin(), axis=0), 1


class Drawn(NamedTuple):
    """A bounded number of events."""

    peaks: list[Peaks]  # of each recording
    cutouts: Cutouts
    contrasts: np.ndarray

    def waveforms(self, whitened: list[np.ndarray], size: int, whitener: Whitener) -> np.ndarray:
        """Around each event, with slack, and in units of its size.

        They are taken from the whitened details and brought back, which leaves hum behind.
        """
        wide = size + 2 * self.cutouts.slack
        pieces = [
            windows_at(x, p.samples, p.places - wide // 2, wide + whitener.order)
            / p.sizes[:, None, None]
            for x, p in zip(whitened, self.peaks, strict=True)
        ]
        return whitener.unwhiten(np.concatenate(pieces))


def draw_events(recordings: list[Recording], rng: np.random.Generator, least: float = 0) -> Drawn:
    """Events of at least this contrast; whole ones, if there are enough."""
    size, freedom = recordings[0].size, recordings[0].whitener.freedom
    events = [r.events.select(r.events.contrasts >= least) for r in recordings]
    whole = [
        own.select(own.windows(r.missing, size).mean(axis=(1, 2)) < _MOST_MISSING)
        for r, own in zip(recordings, events, strict=True)
    ]
    events = whole if sum(len(own.sizes) for own in whole) >= _MIN_WHOLE else events
    share = _MAX_PEAKS / sum(len(own.sizes) for own in events)
    events = [own.select(rng.random(len(own.sizes)) < share) for own in events]
    cutouts = Cutouts.around([r.whitened for r in recordings], events, size, freedom)
    return Drawn(events, cutouts, np.concatenate([own.contrasts for own in events]))


def _is_composite(waveform: np.ndarray, parts: np.ndarray) -> bool:
    """Whether a few shifted parts, chosen greedily, add up to a unit-norm waveform."""
    size, target = waveform.shape[1], waveform.ravel()
    padded = np.pad(parts, [(0, 0), (0, 0), (size,) * 2])
    shifted = sliding_window_view(padded, size, 2).swapaxes(1, 2).reshape(-1, target.size)
    chosen, left = [], target
    for _ in range(_PARTS):
        chosen.append(shifted[np.abs(shifted @ left).argmax()])
        basis = np.transpose(chosen)
        left = target - basis @ np.linalg.lstsq(basis, target)[0]
    return bool(left @ left < _COMPOSITE)


def _without_overlaps(atoms: np.ndarray, shares: np.ndarray, survey: Survey) -> np.ndarray:
    """Events at random times overlap now and then, and such pairs can look like a rare kind."""
    n_peaks = sum(len(recording.peaks.sizes) for recording in survey.recordings)
    n_positions = sum(recording.signals[:, 0].size for recording in survey.recordings)
    is_rare = shares < min(n_peaks * survey.size / n_positions, shares[0] / 2)
    even = unit_norm(survey.background.whitener.mix(atoms))
    pairs = zip(even, is_rare, strict=True)
    return atoms[[not (rare and _is_composite(atom, even[~is_rare])) for atom, rare in pairs]]


def mean_waveforms(
    survey: Survey,
    whitened: list[np.ndarray],
    counts: range,
    positive: bool,
    is_regular: bool,
    rng: np.random.Generator,
) -> np.ndarray | None:
    """An atom for each kind, the most common first; None if no few kinds explain the peaks."""
    drawn, size, mix = (
        draw_events(survey.recordings, rng),
        survey.size,
        survey.background.whitener.mix,
    )
    weights = np.sqrt(np.minimum(drawn.contrasts / typical_size(drawn.contrasts), 1))
    kinds = sort_into_kinds(drawn.cutouts, weights, counts, positive, rng)
    recur = np.concatenate([recording.peaks.recur for recording in survey.recordings])
    if kinds.fits.mean() * recur.mean() < _EXPLAINED:
        return None

    members, margin = np.bincount(kinds.labels), int(_MAX_SHIFT * size)
    waveforms = drawn.waveforms(whitened, size + 2 * margin, survey.background.whitener)
    pieces = kinds.aligned(waveforms, size + 2 * margin)
    wide = kinds.sums(pieces, len(members))
    wide[np.bincount(kinds.labels, kinds.signs) < 0] *= -1
    # Neighbouring events show in a mean too, but less steadily than its own waveform does.
    scatter = kinds.sums(np.square(mix(pieces)).sum(axis=1, keepdims=True), len(members))
    steady = np.square(mix(wide)).sum(axis=1, keepdims=True) / np.sqrt(scatter + 1e-300)
    starts = margin - centring_shifts(steady, (size,))[:, 0].astype(int)
    order = np.argsort(-members, kind="stable")[: np.count_nonzero(members)]
    atoms = unit_norm(windows_at(wide, order, starts[order], size))
    if not is_regular:
        atoms = _without_overlaps(atoms, members[order] / members.sum(), survey)
    # Atoms beyond the kinds start as copies, a little apart.
    copies = atoms[np.arange(counts[0] - len(atoms)) % len(atoms)]
    return unit_norm(np.concatenate([atoms, copies * rng.uniform(0.9, 1.1, copies.shape)]))
