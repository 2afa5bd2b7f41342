"""From a coder's parameters and its data to the atoms' shape, and what they are learned from."""

import math
from functools import partial
from typing import Any

import numpy as np

from .._learning.atoms.training import (
    TrainingSet,
    Wishes,
    prepare_recordings,
    prepare_robustly,
    prepare_training,
    prepare_unweighed,
)
from .._models.events.recordings import is_recording
from .._models.events.survey import examine
from .._models.sparse.variants import blur_atoms
from .._ops.convolution import unit_norm
from .._ops.geometry import Shape
from .memory import check_fits
from .optics import read_odd_psf
from .parameters import check_agrees
from .reading import check_atoms_match, choose_atom_shape, read_atoms
from .signals import Signals

_AUTO_ATOM = (32, 8, 5)
_AUTO_COMPONENTS = (8, 32, 16)


def _blank_atoms(n_atoms: int, shape: Shape, signals: Signals) -> np.ndarray:
    """Zeros, unless the statistics of learning so many atoms cannot fit in memory."""
    lags = (n_atoms, n_atoms, *(2 * size - 1 for size in shape))
    check_fits((6, *lags), signals.dtype, "Lower n_components or atom_size.")
    return np.zeros((n_atoms, signals.n_channels, *shape), signals.dtype)


def is_textbook(coder: Any) -> bool:
    return coder.beta_scale == "absolute" and coder.baseline is None


def _has_background(coder: Any, signals: Signals, atom_shape: Shape) -> bool:
    is_raw = coder.baseline is not None and coder.boundary == "zero"
    is_raw &= coder.psf is None and coder.loss == "squared"  # these state their own model
    return is_raw and is_recording(signals.largest_shape, atom_shape)


def may_weigh(coder: Any, signals: Signals, atom_shape: Shape) -> bool:
    """Whether the error is to be weighed by the background, should there be events."""
    is_relative = coder.beta_scale == "relative" and coder.algorithm != "omp"
    return is_relative and _has_background(coder, signals, atom_shape)


def _given_atoms(coder: Any, signals: Signals) -> np.ndarray:
    """The fixed or starting atoms, or else zeros of the right shape."""
    name = "dict_init" if coder.dictionary is None else "dictionary"
    if isinstance(given := getattr(coder, name), str):
        shape = choose_atom_shape(coder.atom_size, signals, _AUTO_ATOM)
        n_atoms = coder.n_components
        if isinstance(n_atoms, str):
            n_atoms = min(
                _AUTO_COMPONENTS[signals.rank - 1],
                2 * signals.n_channels * math.prod(shape) - 1,
            )
        return _blank_atoms(n_atoms, shape, signals)
    atoms = read_atoms(given, coder.channel_axis, name)
    check_atoms_match(signals, atoms.shape, f"each atom of {name}")
    choose_atom_shape(atoms.shape[2:], signals, _AUTO_ATOM, f"the atom_size of {name}")
    check_agrees("n_components", coder.n_components, len(atoms), name)
    check_agrees("atom_size", coder.atom_size, atoms.shape[2:], name)
    return unit_norm(atoms)


def read_start(
    coder: Any, signals: Signals, rng: np.random.Generator
) -> tuple[np.ndarray, TrainingSet]:
    """The given atoms or zeros of their shape, and the data to learn from."""
    atoms = _given_atoms(coder, signals)
    if not may_weigh(coder, signals, atoms.shape[2:]):
        return atoms, read_unweighed(coder, signals, atoms, rng)
    wishes = Wishes(
        size=isinstance(coder.atom_size, str) and not atoms.any(),
        n_atoms=isinstance(coder.n_components, str),
        kinds=not atoms.any() and coder.dict_init == "data",
        positive=coder.positive,
    )
    draw = partial(signals.draw, max_positions=coder.max_positions, rng=rng)
    training, size = prepare_recordings(draw, atoms, wishes, rng)
    return _blank_atoms(len(atoms), (size,), signals) if wishes.size else atoms, training


def read_unweighed(
    coder: Any, signals: Signals, atoms: np.ndarray, rng: np.random.Generator
) -> TrainingSet:
    shape = blur_atoms(atoms[:1], read_odd_psf(coder.psf, signals)).shape[2:]
    sample = signals.draw(shape, coder.max_positions, rng)
    if _has_background(coder, signals, shape):
        return prepare_unweighed(
            sample, examine(sample, shape[0], atoms=atoms if atoms.any() else None)
        )
    prepare = prepare_training if coder.loss == "squared" else prepare_robustly
    training = prepare(sample, shape, coder.boundary, coder.baseline)
    return training._replace(batches=sample) if is_textbook(coder) else training
