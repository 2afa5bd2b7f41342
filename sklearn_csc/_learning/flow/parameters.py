"""A flow's starting weights, and the unconstrained matrices that the optimiser moves."""

import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import chebyshev, polynomial

from ..._kernels.flow import N_COEFFICIENTS
from ..._models.flow.weights import Bank, Flow, GuideLevel
from ..._models.noise.model import CUES_PER_CHANNEL
from ..._ops.cosines import cosine_atoms, to_cosines
from ..._ops.geometry import Shape
from ..adam import Weights, through_unit_norm


def _vanishing_basis() -> np.ndarray:
    """Polynomials ``v·q(v)``, by the values of ``q`` at nodes: powers are ill conditioned."""
    nodes = chebyshev.chebpts1(N_COEFFICIENTS - 1)
    lagrange = np.linalg.inv(polynomial.polyvander(nodes, N_COEFFICIENTS - 2)).T
    return np.array([np.convolve(row, [0.5, 0.5]) for row in lagrange])


# An activation is ``t·v·p`` with ``v = (1 + t²/knee²)^−½``. These rows span its ``p``, in powers of
# ``2v − 1``. The learned one vanishes for responses far stronger than any seen in training.
ACTIVATIONS = {
    "learned": _vanishing_basis(),
    "student": _vanishing_basis().sum(axis=0, keepdims=True),
    "huber": np.eye(1, N_COEFFICIENTS),
}
_KNEE = 2.0  # noise levels
_COUPLING = 0.03  # the root of a weight outside its pool; at zero it would have no gradient
_COARSE_START = 0.25  # of the finest scale's shrinkage, which already acts on low frequencies
_GUIDE_ATOM = 3  # the scales, not the atoms, give a guide its reach


class Architecture(NamedTuple):
    """The sizes of a flow, and its kind."""

    n_steps: int
    n_scales: int
    n_filters: int  # at the finest scale
    n_groups: int
    atom_shape: Shape  # channels first
    guide_width: int
    activation: str
    autoencoder: bool
    tied: bool

    def bank_sizes(self, scale: int) -> tuple[int, int]:
        """The filters and pools of a scale. Coarse ones have fewer, at no loss."""
        if not scale:
            return self.n_filters, self.n_groups
        n_filters = math.ceil(2 * self.n_filters / 3)
        is_pooled = self.activation == "learned"
        return n_filters, math.ceil(self.n_groups / 2) if is_pooled else n_filters


def _unit_gain(bank: Bank, n_steps: int) -> float:
    """The size of polynomial with which all steps together shrink small responses to little."""
    _, n_groups, n_filters = bank.mixing.shape
    n_frames = max(n_filters, bank.filters[0, 0].size) / bank.filters.shape[2]
    return min(1, 2 / n_steps) * _KNEE**2 / n_frames * n_filters / n_groups


def _initial_bank(design: Architecture, scale: int, rng: np.random.Generator) -> Bank:
    n_sets, (n_filters, n_groups) = 1 if design.tied else design.n_steps, design.bank_sizes(scale)
    zero_mean = scale > 0 or not design.autoencoder
    filters = [cosine_atoms(n_filters, design.atom_shape, zero_mean, rng) for _ in range(n_sets)]
    members = np.arange(n_filters) * n_groups // n_filters == np.arange(n_groups)[:, None]
    mixing = members * n_groups / (n_filters * _KNEE**2)
    if design.activation == "learned":
        mixing += _COUPLING**2
    shapes = np.tile(ACTIVATIONS[design.activation].sum(axis=0), (n_sets, n_groups, 1))
    bank = Bank(np.array(filters), np.array([mixing] * n_sets), shapes)
    gain = _unit_gain(bank, design.n_steps) * (_COARSE_START if scale else 1)
    return bank._replace(polynomials=shapes * gain)


def _initial_level(
    design: Architecture, scale: int, bank: Bank, rng: np.random.Generator
) -> GuideLevel:
    width, (n_sets, n_groups, n_filters) = design.guide_width, bank.mixing.shape
    n_channels, rank = design.atom_shape[0], len(design.atom_shape) - 1

    def random_layer(n_inputs: int) -> np.ndarray:
        atoms = rng.standard_normal((width, n_inputs, *[_GUIDE_ATOM] * rank))
        return atoms / math.sqrt(atoms[0].size)

    return GuideLevel(
        probes=cosine_atoms(n_filters, design.atom_shape, True, rng),
        cue_weights=np.zeros((n_filters, n_channels * CUES_PER_CHANNEL + 1)),
        down=random_layer(n_filters + width * (scale > 0)),
        down_thresholds=np.zeros(width),
        up=random_layer(width),
        up_thresholds=np.zeros(width),
        # Nearly zero, so that the flow starts as it would with no guide.
        head=1e-3 * rng.standard_normal((n_sets * 2 * n_groups, width, *[1] * rank)),
        head_offsets=np.zeros(n_sets * 2 * n_groups),
    )


def initial_flow(design: Architecture, rng: np.random.Generator) -> Flow:
    """Cosine filters with mild shrinkage."""
    banks = [_initial_bank(design, scale, rng) for scale in range(design.n_scales)]
    guide = [_initial_level(design, *pair, rng) for pair in enumerate(banks) if design.guide_width]
    return Flow(banks, guide, np.zeros(design.n_steps), design.autoencoder, design.tied)


class Parameters:
    """Maps between flows like ``start`` and weights named by their kind and scale.

    Filters and probes are held as cosine coefficients of any norm, and mixing weights as roots.
    """

    def __init__(self, start: Flow, activation: str) -> None:
        self.start, self.basis = start, ACTIVATIONS[activation]
        self.atom_shape = (start.n_channels, *start.atom_shape)
        identity = np.eye(math.prod(start.atom_shape)).reshape(-1, *start.atom_shape)
        self._cosines = to_cosines(identity, len(start.atom_shape)).reshape(len(identity), -1)
        self._gains = [_unit_gain(bank, len(start.data_weights)) for bank in start.banks]

    def _to_rows(self, atoms: np.ndarray, zero_mean: bool) -> np.ndarray:
        """Cosine coefficients, one row for each atom."""
        leading = atoms.shape[: -len(self.atom_shape)]
        rows = atoms.reshape(*leading, self.start.n_channels, -1) @ self._cosines
        rows[..., 0] *= not zero_mean
        return rows.reshape(*leading, -1)

    def _to_atoms(self, rows: np.ndarray, zero_mean: bool) -> np.ndarray:
        coefficients = rows.reshape(*rows.shape[:-1], self.start.n_channels, -1)
        coefficients[..., 0] *= not zero_mean  # in place: the optimiser's axes mix the means in
        atoms = (coefficients @ self._cosines.T).reshape(rows.shape)
        atoms /= np.linalg.norm(atoms, axis=-1, keepdims=True)
        return atoms.reshape(*rows.shape[:-1], *self.atom_shape).astype(rows.dtype)

    def _has_zero_mean(self, scale: int) -> bool:
        return scale > 0 or not self.start.autoencoder

    def _guide_weights(self, guide: list[GuideLevel]) -> Weights:
        weights = {}
        for scale, level in enumerate(guide):
            arrays = level._replace(probes=self._to_rows(level.probes, True))._asdict()
            for kind, array in arrays.items():
                rows = array.reshape(len(array), -1) if array.ndim > 2 else array
                weights[f"{kind}{scale}"] = rows
        return weights

    def to_weights(self, dtype: type[np.floating]) -> Weights:
        """The weights that stand for ``start``."""
        weights = {"data_weights": self.start.data_weights, **self._guide_weights(self.start.guide)}
        for scale, (bank, gain) in enumerate(zip(self.start.banks, self._gains, strict=True)):
            weights[f"filters{scale}"] = self._to_rows(bank.filters, self._has_zero_mean(scale))
            weights[f"roots{scale}"] = np.sqrt(bank.mixing)
            weights[f"values{scale}"] = bank.polynomials @ np.linalg.pinv(self.basis) / gain
        return {name: np.array(array, dtype, order="C") for name, array in weights.items()}

    def to_flow(self, weights: Weights) -> Flow:
        """The flow that the weights stand for. It shares no memory with them."""
        banks, guide = [], []
        for scale, gain in enumerate(self._gains):
            filters = self._to_atoms(weights[f"filters{scale}"], self._has_zero_mean(scale))
            polynomials = weights[f"values{scale}"] @ self.basis * gain
            banks.append(Bank(filters, weights[f"roots{scale}"] ** 2, polynomials))
        for scale, level in enumerate(self.start.guide):
            probes = self._to_atoms(weights[f"probes{scale}"], True)
            own = [weights[f"{kind}{scale}"].copy() for kind in level._fields]
            shaped = GuideLevel._make(map(np.reshape, own, map(np.shape, level), strict=True))
            guide.append(shaped._replace(probes=probes))
        data_weights = weights["data_weights"].copy()
        return self.start._replace(banks=banks, guide=guide, data_weights=data_weights)

    def pull_back(self, weights: Weights, d_flow: Flow, for_filters: bool) -> Weights:
        """The gradients in the guide, and in the filters or in all the rest."""
        gradients = self._guide_weights(d_flow.guide)
        for scale, (d_bank, gain) in enumerate(zip(d_flow.banks, self._gains, strict=True)):
            if for_filters:
                zero_mean = self._has_zero_mean(scale)
                gradients[f"filters{scale}"] = self._to_rows(d_bank.filters, zero_mean)
            else:
                gradients[f"roots{scale}"] = 2 * weights[f"roots{scale}"] * d_bank.mixing
                gradients[f"values{scale}"] = d_bank.polynomials @ self.basis.T * gain
        if not (for_filters or self.start.tied):
            gradients["data_weights"] = d_flow.data_weights
        for name, gradient in gradients.items():
            if name.startswith(("filters", "probes")):
                gradient = through_unit_norm(weights[name], gradient)
            gradients[name] = gradient.astype(weights[name].dtype, copy=False)
        return gradients
