"""From the non-zeros of a code to one event for each occurrence of a waveform."""

import numpy as np
from scipy.spatial import KDTree

from .._ops.convolution import overlaps
from .._ops.sparse import Codes

_SAME_WAVEFORM = 0.6  # placed atoms that correlate this well describe one occurrence
_CORRECTION = 0.3  # an entry this much weaker than a neighbour only adjusts its shape


def peak_offsets(atoms: np.ndarray) -> np.ndarray:
    """Where each atom is largest, from its origin, as ``(K, rank)``."""
    places = np.square(atoms).sum(axis=1).reshape(len(atoms), -1).argmax(axis=1)
    return (
        np.stack(np.unravel_index(places, atoms.shape[2:]), axis=-1)
        - np.array(atoms.shape[2:]) // 2
    )


def _neighbours(
    codes: Codes, reach: np.ndarray, wraps: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Pairs of entries whose atoms overlap, with the second one's lag behind the first."""
    sizes = np.array(codes.shape[2:])
    points = np.column_stack([2.0 * codes.samples, codes.positions / (reach + 0.5)])
    box = np.r_[2.0 * codes.shape[0] + 2, sizes / (reach + 0.5)] if wraps else None
    first, second = KDTree(points, boxsize=box).query_pairs(1, np.inf, output_type="ndarray").T
    lags = codes.positions[second] - codes.positions[first]
    return first, second, (lags + sizes // 2) % sizes - sizes // 2 if wraps else lags


def merge_events(codes: Codes, atoms: np.ndarray, boundary: str, additive: bool) -> Codes:
    """Merge each entry into a stronger one that explains it, and move positions to the peaks."""
    if not len(codes.values):
        return codes
    codes = codes.select(np.argsort(-np.abs(codes.values), kind="stable"))
    reach, wraps = np.array(atoms.shape[2:]) - 1, boundary == "circular"
    strong, weak, lags = _neighbours(codes, reach, wraps)
    table, pair = overlaps(atoms), (codes.atoms[strong], codes.atoms[weak])
    likeness = table[*pair, *(lags + reach).T]
    halfway = table[*pair, *(lags - np.fix(lags / 2).astype(int) + reach).T]
    shares = additive * likeness * codes.values[weak]

    # An entry's share goes to the strongest entry that looks like it, and on from there.
    # A widened waveform is coded by two copies of its atom, one on each side of it.
    flanks = np.equal(*pair) & (halfway > _SAME_WAVEFORM) & (likeness > 0)
    alike = flanks | (np.abs(likeness) > _SAME_WAVEFORM)
    parents = np.arange(len(codes.values))
    np.minimum.at(parents, weak[alike], strong[alike])
    while (parents[parents] != parents).any():
        parents = parents[parents]
    amplitudes = codes.values.copy()
    np.add.at(amplitudes, strong, np.where(parents[weak] == strong, shares, 0))

    is_event = parents == np.arange(len(parents))
    faint = np.abs(amplitudes[weak]) < _CORRECTION * np.abs(amplitudes[strong])
    close = (2 * np.abs(lags) <= reach).all(axis=1)
    is_event[weak[is_event[strong] & faint & close]] = False
    positions, sizes = codes.positions + peak_offsets(atoms)[codes.atoms], np.array(codes.shape[2:])
    positions = positions % sizes if wraps else np.clip(positions, 0, sizes - 1)
    events = codes._replace(positions=positions, values=amplitudes).select(is_event)
    return events.select(np.lexsort((*events.positions.T[::-1], events.samples)))
