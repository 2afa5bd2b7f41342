"""Starting atoms, and the jumps that gradient steps cannot make: new atoms and recentred ones."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from ..._ops.convolution import analyse, overlaps, unit_norm
from ..._ops.geometry import Shape, spatial_axes
from ..._ops.patches import draw_corners, patch_view
from ..._ops.sparse import Codes

_POOL_SIZE = 256  # patches: enough to hold a rare waveform, and cheap to compare with atoms
_TRIES = 6  # random patches for each one that is kept
_DUPLICATE = 0.95  # atoms that correlate this well share their codes at random
_QUIET = 0.004  # of an atom's energy
_EXTENSION_CODES = 100  # their mean has a tenth of the noise


def candidate_patches(
    batches: list[np.ndarray], shape: Shape, n_atoms: int, rng: np.random.Generator
) -> np.ndarray:
    """Energetic patches of the data, each centred on its energy."""
    count, size = max(_POOL_SIZE, 2 * n_atoms), np.array(shape)
    sizes = np.array([batch.size for batch in batches])
    found = []
    for batch, share in zip(
        batches, rng.multinomial(_TRIES * count, sizes / sizes.sum()), strict=True
    ):
        if not share:
            continue
        padded = np.pad(batch, [(0, 0)] * 2 + [(n, n) for n in shape])
        view = patch_view(np.nan_to_num(padded, copy=False), shape)
        samples, *centres = draw_corners(batch, (1,) * len(shape), share, rng)
        corners = np.array(centres).T + size - size // 2
        for _ in range(2):
            profiles = _profiles(view[samples, *corners.T])
            offsets = [
                np.rint(p @ (np.arange(p.shape[1]) - (p.shape[1] - 1) / 2)) for p in profiles
            ]
            corners = np.clip(corners + np.array(offsets, int).T, 0, batch.shape[2:] + size)
        found.append(view[samples, *corners.T])
    patches = np.concatenate(found)
    return patches[np.argsort(-_energies(patches), kind="stable")[: 2 * count : 2]]


def _energies(patches: np.ndarray) -> np.ndarray:
    return np.square(patches, dtype=float).reshape(len(patches), -1).sum(axis=1)


def _profiles(patches: np.ndarray) -> list[np.ndarray]:
    """For each axis, the share of each patch's energy at each index."""
    shares, axes = np.square(unit_norm(patches)), (1, *spatial_axes(patches))
    return [shares.sum(tuple(a for a in axes if a != axis)) for axis in axes[1:]]


def pick_atoms(
    pool: np.ndarray, existing: np.ndarray, count: int, positive: bool, rng: np.random.Generator
) -> np.ndarray:
    """Draw patches that no shift of an existing or earlier atom explains well."""
    energies, explained = _energies(pool), np.zeros(len(pool))
    picked, fresh = [], existing
    for _ in range(count):
        if len(fresh):
            responses = analyse(pool, fresh).reshape(len(pool), -1)
            best = responses.max(axis=1) if positive else np.abs(responses).max(axis=1)
            explained = np.maximum(explained, best)
        weights = np.maximum(energies - explained**2 - 1e-3 * energies, 0) ** 2
        atom = unit_norm(rng.standard_normal(pool[:1].shape).astype(pool.dtype))
        if weights.any():
            atom = unit_norm(pool[[rng.choice(len(pool), p=weights / weights.sum())]]) + atom / 20
        picked.append(fresh := unit_norm(atom))
    return np.concatenate(picked)


def duplicates(atoms: np.ndarray, usage: np.ndarray, positive: bool) -> np.ndarray:
    """Flag each atom that is a shifted copy of a more used one."""
    products = overlaps(atoms).reshape(len(atoms), len(atoms), -1)
    likeness = (products if positive else np.abs(products)).max(axis=2)
    ranks = np.argsort(np.argsort(usage))
    return ((likeness > _DUPLICATE) & (ranks[:, None] < ranks)).any(axis=1)


def extend_atoms(
    atoms: np.ndarray, residuals: np.ndarray, codes: Codes, stride: int | Shape
) -> np.ndarray:
    """Widen the atoms on each side by what the residual holds, on average, around their codes."""
    size = np.array(atoms.shape[2:])
    margin = size // 3
    wide = tuple(size + 2 * margin)
    pads = [(0, 0)] * 2 + list(zip(size // 2 + margin, size + margin, strict=True))
    view = patch_view(np.nan_to_num(np.pad(residuals, pads), copy=False), wide)
    extended = np.zeros((*atoms.shape[:2], *wide), atoms.dtype)
    for k in np.unique(codes.atoms):
        own = np.flatnonzero(codes.atoms == k)
        some = codes.select(own[np.argsort(-np.abs(codes.values[own]))[:_EXTENSION_CODES]])
        patches = view[some.samples, *(some.positions * stride).T]
        extended[k] = np.tensordot(some.values, patches, 1) / np.square(some.values).sum()
    extended[:, :, *map(slice, margin, margin + size, strict=True)] = atoms
    return extended


def centring_shifts(extended: np.ndarray, atom_shape: Shape) -> np.ndarray:
    """``(K, rank)`` shifts to the middle one of the windows that hold nearly the most energy."""
    shifts = []
    for profile, size in zip(_profiles(extended), atom_shape, strict=True):
        held = sliding_window_view(profile, size, axis=1).sum(axis=2)
        good, margin = held >= held.max(axis=1, keepdims=True) - _QUIET, held.shape[1] // 2
        middles = np.rint((good * np.arange(-margin, margin + 1)).sum(axis=1) / good.sum(axis=1))
        shifts.append(-middles * (~good[:, margin] | (np.abs(middles) > size / 10)))
    return np.stack(shifts, axis=-1)


def shift_atoms(atoms: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Move each waveform within its atom, and fill with zeros."""
    pairs = zip(atoms, shifts, strict=True)
    return np.array([ndimage.shift(atom, (0, *shift), order=0) for atom, shift in pairs])
