"""Linear maps of ``(n, C, *spatial)`` arrays."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import fft

from .._ops.convolution import PackedAtoms, analyse, filter_gradient, pack_atoms, synthesise
from .._ops.geometry import Shape, spatial_axes
from .._ops.threads import Runner, run_serially
from .penalties import Penalty


class Operator(Protocol):
    @property
    def stride(self) -> int | Shape:
        """The output positions for each input position."""

    @property
    def reach(self) -> int | Shape:
        """How far from its own place an input entry is felt, in output positions."""

    def forward(self, inputs: np.ndarray, /) -> np.ndarray: ...

    def adjoint(self, outputs: np.ndarray, /) -> np.ndarray: ...

    def norm(self) -> float:
        """About the greatest gain, or more."""


class Dictionary(NamedTuple):
    """Atoms of any norm, and how they are laid on a signal: ``D z``."""

    atoms: np.ndarray  # (K, C, *atom)
    boundary: str = "zero"
    stride: int | Shape = 1
    shape: Shape | None = None  # of the signals, if it is not that of the maps times the stride
    packed: PackedAtoms | None = None  # these same atoms, for many passes

    @property
    def atom_shape(self) -> Shape:
        return self.atoms.shape[2:]

    @property
    def reach(self) -> Shape:
        return tuple(size // 2 for size in self.atom_shape)

    @property
    def wraps(self) -> bool:
        return self.boundary == "circular"

    def pack(self) -> Dictionary:
        return self._replace(packed=pack_atoms(self.atoms))

    def forward(self, maps: np.ndarray) -> np.ndarray:
        return synthesise(maps, self.atoms, self.boundary, self.stride, self.shape)

    def adjoint(self, signals: np.ndarray) -> np.ndarray:
        return analyse(signals, self.atoms, self.boundary, self.stride, packed=self.packed)

    def norm(self) -> float:
        """The largest singular value at any frequency of a fine grid."""
        return float(np.linalg.norm(self._spectra(), 2, axis=(-2, -1)).max())

    def log_norm_gradient(self) -> np.ndarray:
        """The derivative of the logarithm of `norm` in the atoms. Their zeros stay."""
        spectra = self._spectra()
        gains = np.linalg.norm(spectra, 2, axis=(-2, -1))
        frequency = np.unravel_index(gains.argmax(), gains.shape)
        left, values, right = np.linalg.svd(spectra[frequency], full_matrices=False)
        cycles = np.tensordot(np.divide(frequency, self._grid()), np.indices(self.atom_shape), 1)
        slopes = np.multiply.outer(np.outer(left[:, 0], right[0]), np.exp(2j * np.pi * cycles))
        return (slopes.real * (self.atoms != 0) / values[0]).astype(self.atoms.dtype)

    def _grid(self) -> list[int]:
        return [4 * size for size in self.atom_shape]

    def _spectra(self) -> np.ndarray:
        """``(*frequencies, K, C)``."""
        spectra = fft.rfftn(self.atoms, self._grid(), spatial_axes(self.atoms))
        return np.moveaxis(spectra, (0, 1), (-2, -1))

    def respond(
        self,
        signals: np.ndarray,
        penalty: Penalty,
        out: np.ndarray | None = None,
        run: Runner = run_serially,
    ) -> np.ndarray:
        """``penalty.prox(Dᵀx)``, in one pass if the kernels know the threshold."""
        fused, beta = penalty.threshold, penalty.beta
        geometry = self.atoms, self.boundary, self.stride
        maps = analyse(signals, *geometry, fused, beta, out, run, self.packed)
        return maps if fused else penalty.prox(maps)

    def atom_gradient(self, signals: np.ndarray, maps: np.ndarray) -> np.ndarray:
        """The derivative of ``⟨x, D z⟩`` in the atoms. Their zeros, as in dilated ones, stay."""
        return filter_gradient(signals, maps, self.atoms != 0, self.boundary, self.stride)


class Mask(NamedTuple):
    """Zeroes all but the flagged entries."""

    kept: np.ndarray
    stride: int = 1
    reach: int = 0

    def forward(self, values: np.ndarray) -> np.ndarray:
        return values * self.kept

    def adjoint(self, values: np.ndarray) -> np.ndarray:
        return self.forward(values)

    def norm(self) -> float:
        return 1.0


class Chain(NamedTuple):
    """The product ``A₁A₂⋯A_K``, in which the last operator acts first."""

    operators: Sequence[Operator]

    @property
    def stride(self) -> Any:
        return math.prod(np.array(operator.stride) for operator in self.operators)

    @property
    def reach(self) -> Any:
        far = np.array(0)
        for operator in reversed(self.operators):
            far = far * operator.stride + operator.reach
        return far

    def stages(self, last: np.ndarray) -> list[np.ndarray]:
        """``[A₁⋯A_K z, A₂⋯A_K z, …, z]``."""
        stages = [last]
        for operator in reversed(self.operators):
            stages.insert(0, operator.forward(stages[0]))
        return stages

    def forward(self, last: np.ndarray) -> np.ndarray:
        return self.stages(last)[0]

    def adjoint(self, outputs: np.ndarray) -> np.ndarray:
        return reduce(lambda values, operator: operator.adjoint(values), self.operators, outputs)

    def norm(self) -> float:
        return math.prod(operator.norm() for operator in self.operators)
