"""From the non-zeros of a code to one event for each occurrence of a waveform."""

import numpy as np

from ..._kernels.events import absorb
from ..._ops.convolution import overlaps
from ..._ops.sparse import Codes
from ..._problem.operators import Dictionary

_SAME_WAVEFORM = 0.6  # placed atoms that correlate this well describe one occurrence


def peak_offsets(atoms: np.ndarray) -> np.ndarray:
    """Where each atom is largest, from its origin, as ``(K, rank)``."""
    places = np.square(atoms).sum(axis=1).reshape(len(atoms), -1).argmax(axis=1)
    return (
        np.stack(np.unravel_index(places, atoms.shape[2:]), axis=-1)
        - np.array(atoms.shape[2:]) // 2
    )


def _shares(atoms: np.ndarray, lags: np.ndarray, additive: bool) -> np.ndarray:
    """For each pair of atoms and each lag: their product if they show one waveform, else NaN."""
    reach, likeness = np.array(atoms.shape[2:]) - 1, overlaps(atoms)
    halfway = likeness[:, :, *(lags - np.fix(lags / 2).astype(int) + reach).T]
    likeness = likeness.reshape(halfway.shape)
    # A widened waveform is coded by two copies of its atom, one on each side of it.
    flanks = np.eye(len(atoms), dtype=bool)[..., None] & (halfway > _SAME_WAVEFORM) & (likeness > 0)
    return np.where(flanks | (np.abs(likeness) > _SAME_WAVEFORM), additive * likeness, np.nan)


def merge_events(codes: Codes, dictionary: Dictionary, additive: bool) -> Codes:
    """Merge each entry into a stronger one that explains it, and move positions to the peaks."""
    atoms = dictionary.atoms
    sizes, reach = np.array(codes.shape[2:]), np.array(atoms.shape[2:]) - 1
    lags = np.indices(2 * reach + 1).reshape(len(reach), -1).T - reach
    by_row = (-1, 2 * reach[-1] + 1)
    places = np.ravel_multi_index((codes.samples, *codes.positions.T), (codes.shape[0], *sizes))
    if (np.diff(places) < 0).any():
        order = np.argsort(places, kind="stable")
        places, codes = places[order], codes.select(order)
    amplitudes = absorb(
        (places, codes.atoms.astype(np.int32), codes.values),
        np.argsort(-np.abs(codes.values), kind="stable"),
        sizes,
        lags[:: by_row[1]].copy(),
        np.ascontiguousarray(_shares(atoms, lags, additive), codes.values.dtype).reshape(
            len(atoms), len(atoms), *by_row
        ),
        (2 * np.abs(lags) <= reach).all(axis=1).reshape(by_row),
        dictionary.wraps,
    )
    events = codes._replace(values=amplitudes).select(amplitudes != 0)
    peaks = events.positions + peak_offsets(atoms)[events.atoms]
    peaks = peaks % sizes if dictionary.wraps else np.clip(peaks, 0, sizes - 1)
    return events._replace(positions=peaks).select(np.lexsort((*peaks.T[::-1], events.samples)))
