"""The numbers that the guarantees start from, and the assumptions that a case breaks."""

import math
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .._inputs import parameters as rules
from .._inputs.containers import as_numbers
from .._inputs.reading import check_finite
from .._ops.arrays import channels_first
from .._ops.convolution import synthesise, unit_norm
from .._ops.geometry import Shape, stripe_shape
from .._ops.stripes import cross_talk
from ._measures import coherence, largest_norm, most_nonzeros
from ._model import Stack
from ._records import CodeProfile

_TOLERANCE = 1e-5  # relative; it lets float32 atoms and codes pass
_PROFILE_RULES = {
    "stripe_sparsity": rules.COUNT,
    "amplitude_range": rules.NONE | rules.AMPLITUDE_RANGE,
    "patch_sparsity": rules.NONE | rules.COUNT,
    "positive": rules.FLAG,
}


class Premises(NamedTuple):
    """One layer's μ, s, p, a and A. The amplitudes are NaN if unknown."""

    number: int  # counted from 1
    coherence: float
    stripe: int
    patch: int
    smallest: float
    largest: float
    objections: list[str]


def _read_batch(data: Any, ndim: int, name: str) -> np.ndarray:
    """A batch with ``ndim`` axes, from a batch or from one sample."""
    array = as_numbers(data, name)
    check_finite(array, name)
    if array.ndim not in (ndim - 1, ndim):
        raise ValueError(
            f"{name} has shape {array.shape}, but needs {ndim - 1} axes for one sample or {ndim} "
            "for several."
        )
    return (array if array.ndim == ndim else array[None]).astype(float)


def read_noise(noise: Any, model: Stack, is_local: bool) -> float:
    """A bound on the noise's ℓ2,∞ or ℓ2 norm, from that bound or from the noise itself."""
    if not np.ndim(noise):
        rules.check_values({"noise": noise}, {"noise": rules.NONNEGATIVE | rules.ARRAY})
        return float(noise)
    atoms = model.atoms[0]
    batch = _read_batch(noise, atoms.ndim - (model.channel_axis is None), "noise")
    batch = channels_first(batch, model.channel_axis)
    if batch.shape[1] != atoms.shape[1]:
        raise ValueError(f"noise has {batch.shape[1]} channels, but the atoms {atoms.shape[1]}.")
    return largest_norm(batch, atoms.shape[2:] if is_local else batch.shape[2:])


def _read_codes(codes: Any, atoms: np.ndarray) -> np.ndarray | CodeProfile:
    if isinstance(codes, Integral | CodeProfile):
        profile = codes if isinstance(codes, CodeProfile) else CodeProfile(int(codes))
        rules.check_values(profile._asdict(), _PROFILE_RULES)
        return profile
    maps = _read_batch(codes, atoms.ndim, "codes")
    if maps.shape[1] != len(atoms):
        raise ValueError(f"codes has {maps.shape[1]} maps for a layer of {len(atoms)} atoms.")
    return maps


def _profile(maps: np.ndarray, stripe: Shape, patch: Shape) -> CodeProfile:
    if not len(magnitudes := np.abs(maps[maps != 0])):
        raise ValueError("A layer's codes are all zero, so there is nothing to recover.")
    amplitudes = float(magnitudes.min()), float(magnitudes.max())
    in_stripe, in_patch = most_nonzeros(maps, stripe), most_nonzeros(maps, patch)
    return CodeProfile(in_stripe, amplitudes, in_patch, maps.min() >= 0)


def _overhangs(maps: np.ndarray, atom_shape: Shape, stride: Shape) -> bool:
    """Whether an atom in use may cross an edge, for any signal size that has these maps."""
    origins, size = np.argwhere(maps.any(axis=(0, 1))) * stride, np.array(atom_shape)
    last = np.subtract(maps.shape[2:], 1) * stride
    return bool(np.any((origins < size // 2) | (origins + (size - 1) // 2 > last)))


def _may_be_synthesis(above: Any, maps: np.ndarray, atoms: np.ndarray, stride: Shape) -> bool:
    if isinstance(above, CodeProfile):
        return True
    made = synthesise(maps, atoms, "circular", stride)
    return made.shape == above.shape and abs(made - above).max() <= _TOLERANCE * abs(above).max()


def _objections(model: Stack, codes: list[Any], i: int, is_pursuit: bool) -> list[str]:
    """The assumptions of the theorems that layer ``i`` breaks."""
    atoms, stride, maps, found = model.atoms[i], model.strides[i], codes[i], []
    has_maps = isinstance(maps, np.ndarray)
    if np.abs(atoms - unit_norm(atoms)).max() > _TOLERANCE * np.abs(atoms).max():
        found.append("the atoms do not have unit norm")
    if has_maps and np.any(np.multiply(maps.shape[2:], stride) < atoms.shape[2:]):
        found.append("the atoms are longer than their input")
    # A pursuit's proof only needs the atoms in use to be whole.
    are_whole = is_pursuit and has_maps and not _overhangs(maps, atoms.shape[2:], stride)
    if model.setting("boundary", "circular") != "circular" and not are_whole:
        found.append('atoms are cut off at the edges (use boundary="circular")')
    if is_pursuit and i == 0 and model.setting("baseline") is not None:
        found.append("the estimator removes a baseline first (use baseline=None)")
    if i and model.setting("link_") is not None:
        found.append("the estimator splits signs and pools between layers, unlike the theorems")
    elif i and has_maps and not _may_be_synthesis(codes[i - 1], maps, atoms, stride):
        found.append(f"the codes of layer {i} are not those that this layer's codes synthesise")
    return found


def _forgive_mirrors(products: np.ndarray, maps: Any) -> list[str]:
    """A non-negative code over ``[D, −D]`` is a signed code over ``D``, so it has μ(D)."""
    aligned = products[:, :, *(n // 2 for n in products.shape[2:])]
    first, second = np.nonzero(aligned < -1 + 1e-12)
    aligned[first, second] = 0
    if isinstance(maps, np.ndarray) and np.logical_and(maps[:, first], maps[:, second]).any():
        return ["an atom and its negative are in use at one position"]
    return []


def read_premises(
    model: Stack, codes: Any, is_pursuit: bool = False, nonnegative: bool = False
) -> list[Premises]:
    """Measure each layer. ``codes`` holds maps, a `CodeProfile` or a stripe sparsity for each."""
    if isinstance(codes, Integral | CodeProfile):
        codes = [codes] * len(model.atoms)
    elif not isinstance(codes, list | tuple):
        codes = [codes]
    if len(codes) != len(model.atoms):
        raise ValueError(f"codes has {len(codes)} entries, but needs one for each layer.")
    codes = list(map(_read_codes, codes, model.atoms, strict=True))
    patches = [atoms.shape[2:] for atoms in model.atoms[1:]] + [(1,) * len(model.strides[0])]
    layers = []
    for i, patch in enumerate(patches):
        atoms, stride = model.atoms[i], model.strides[i]
        profile, shape, stripe = codes[i], None, stripe_shape(atoms.shape[2:], stride)
        if isinstance(profile, np.ndarray):
            shape = tuple(np.multiply(profile.shape[2:], stride).tolist())
            profile = _profile(profile, stripe, patch)
        objections = _objections(model, codes, i, is_pursuit)
        products = cross_talk(unit_norm(atoms), stride)
        if nonnegative:
            objections += _forgive_mirrors(products, codes[i])
            if not profile.positive:
                objections.append("the pursuit is non-negative, and the codes may not be")
        smallest, largest = profile.amplitude_range or (math.nan, math.nan)
        stripes_in_patch = int(np.ceil(np.divide(patch, stripe)).prod())
        mu, in_stripe = coherence(products, shape), profile.stripe_sparsity
        in_patch = profile.patch_sparsity or in_stripe * stripes_in_patch
        layers.append(Premises(i + 1, mu, in_stripe, in_patch, smallest, largest, objections))
    return layers
