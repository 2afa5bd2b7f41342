"""Layered thresholding, ``Γ_i = P_β(D_iᵀ Γ_{i−1})``: a convolutional network's forward pass."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..._ops.geometry import Shape, code_shape
from ..._ops.threads import Runner, run_serially
from ..._problem.operators import Dictionary
from ..._problem.penalties import Penalty
from .links import Link

_BLOCK_CODES = 1 << 18  # the maps of a block stay in the cache


class Layer(NamedTuple):
    dictionary: Dictionary
    penalty: Penalty
    link: Link = Link()
    spreads: np.ndarray = np.ones(1)  # (K,): the usual size of each atom's response


class Record(NamedTuple):
    """What backpropagation needs of one layer's pass."""

    inputs: np.ndarray
    codes: np.ndarray


class Network(NamedTuple):
    layers: Sequence[Layer]

    def forward(
        self,
        signals: np.ndarray,
        out: Sequence[np.ndarray] = (),
        run: Runner = run_serially,
        records: list[Record] | None = None,
    ) -> list[np.ndarray]:
        """``[Γ₁, …, Γ_K]``. A list of ``records`` receives one for each layer."""
        codes = [signals]
        for layer, target in itertools.zip_longest(self.layers, out):
            inputs = layer.link.forward(codes)
            codes.append(layer.dictionary.respond(inputs, layer.penalty, target, run))
            if records is not None:
                records.append(Record(inputs, codes[-1]))
        return codes[1:]

    def decode(self, last: np.ndarray, shape: Shape) -> np.ndarray:
        """``D₁⋯D_K Γ_K``, for a signal's spatial shape."""
        below = [shape, *(code_shape(shape, step) for step in self.steps()[:-1])]
        parts = zip(self.layers, self.dictionaries(shape), below, strict=True)
        for layer, dictionary, size in reversed(list(parts)):
            last = layer.link.picture(dictionary.forward(last), size)
        return last

    def dictionaries(self, shape: Shape) -> list[Dictionary]:
        """Each with the shape of its input, for a signal's spatial shape."""
        pairs = zip(self.layers, self._input_steps(), strict=True)
        return [layer.dictionary._replace(shape=code_shape(shape, step)) for layer, step in pairs]

    def steps(self) -> list[int]:
        """The distance between each layer's code positions, in the signal."""
        return np.cumprod([a.link.stride * a.dictionary.stride for a in self.layers]).tolist()

    def _input_steps(self) -> list[int]:
        pairs = zip(self.layers, [1, *self.steps()], strict=False)
        return [step * layer.link.stride for layer, step in pairs]

    def map_shapes(self, shape: Shape) -> list[Shape]:
        """``(K, *positions)`` of each layer, for a signal's spatial shape."""
        pairs = zip(self.layers, self.steps(), strict=True)
        return [(len(layer.dictionary.atoms), *code_shape(shape, step)) for layer, step in pairs]

    def reach(self) -> Shape:
        """How far one code of the last layer looks in the signal, and a little more."""
        sizes = [layer.dictionary.atom_shape for layer in self.layers]
        return tuple((np.dot(self._input_steps(), sizes) // 2 + self.steps()[-1]).tolist())

    def block_positions(self, rank: int, n_codes: int = _BLOCK_CODES) -> int:
        """The positions of a signal that give about ``n_codes`` codes."""
        pairs = zip(self.layers, self.steps(), strict=True)
        return math.ceil(n_codes / sum(len(a.dictionary.atoms) / step**rank for a, step in pairs))
