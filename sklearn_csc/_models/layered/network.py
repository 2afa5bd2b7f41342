"""Layered thresholding, ``Γ_i = P_β(D_iᵀ Γ_{i−1})``: a convolutional network's forward pass."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ..._ops.geometry import Shape, code_shape
from ..._ops.halving import add_halve_gradient, halve, unhalve
from ..._ops.threads import Runner, run_serially
from ..._problem.operators import Dictionary
from ..._problem.penalties import Penalty

Maps = list[np.ndarray]  # one array for each layer


class Record(NamedTuple):
    """What backpropagation needs of one layer's pass."""

    inputs: np.ndarray
    codes: np.ndarray


class LayerGradient(NamedTuple):
    atoms: np.ndarray
    beta: np.ndarray
    inputs: np.ndarray


class Link:
    """Passes the last maps on as they are. A subclass may read any of the earlier ones."""

    stride = 1

    def forward(self, codes: Maps) -> np.ndarray:
        return codes[-1]

    def pull_back(self, d_inputs: np.ndarray, records: list[Record], d_codes: Maps) -> None:
        """Add to the gradients in the maps that `forward` read. The last record is this layer's."""
        d_codes[-1] += d_inputs

    def picture(self, inputs: np.ndarray, shape: Shape) -> np.ndarray:
        """Maps of this spatial shape that stand for the inputs."""
        return inputs


@dataclass(frozen=True)
class Halving(Link):
    """Splits signs, averages a window at every second position, and takes a square root."""

    unit: float  # the usual size of a response
    window: int = 2
    wraps: bool = False
    stride = 2

    def forward(self, codes: Maps) -> np.ndarray:
        return halve(codes[-1], self.unit, self.window, self.wraps)

    def pull_back(self, d_inputs: np.ndarray, records: list[Record], d_codes: Maps) -> None:
        arrays = d_codes[-1], d_inputs, records[-1].inputs, records[-2].codes
        add_halve_gradient(*arrays, self.unit, self.window, self.wraps)

    def picture(self, inputs: np.ndarray, shape: Shape) -> np.ndarray:
        return unhalve(inputs, shape)


def link_after(spreads: np.ndarray, link: str | None, boundary: str) -> Link:
    """The link that follows a layer whose responses have these spreads."""
    if link == "smooth":
        return Halving(float(spreads.mean()), 3, boundary == "circular")
    return Halving(float(spreads.mean())) if link == "pool" else Link()


class Layer(NamedTuple):
    dictionary: Dictionary
    penalty: Penalty
    link: Link = Link()
    spreads: np.ndarray = np.ones(1)  # (K,): the usual size of each atom's response


class Network(NamedTuple):
    layers: Sequence[Layer]

    def forward(
        self,
        signals: np.ndarray,
        out: Sequence[np.ndarray] = (),
        run: Runner = run_serially,
        records: list[Record] | None = None,
    ) -> Maps:
        """``[Γ₁, …, Γ_K]``. A list of ``records`` receives one for each layer."""
        codes = [signals]
        for layer, target in itertools.zip_longest(self.layers, out):
            inputs = layer.link.forward(codes)
            codes.append(layer.dictionary.respond(inputs, layer.penalty, target, run))
            if records is not None:
                records.append(Record(inputs, codes[-1]))
        return codes[1:]

    def pull_back(
        self, records: list[Record], d_codes: Maps, to_signals: bool = False
    ) -> list[LayerGradient]:
        """Each layer's gradients, from the loss's own in each layer's codes, which are used up.

        That in the first layer's input costs a synthesis, and is empty unless it is asked for.
        """
        gradients: list[LayerGradient] = []
        for index, layer in reversed(list(enumerate(self.layers))):
            (inputs, codes), d_maps, d_inputs = records[index], d_codes.pop(), np.empty(0)
            d_beta = layer.penalty.pull_back(d_maps, codes)
            d_atoms = layer.dictionary.atom_gradient(inputs, d_maps)
            if index or to_signals:
                d_inputs = layer.dictionary._replace(shape=inputs.shape[2:]).forward(d_maps)
            if index:
                layer.link.pull_back(d_inputs, records[: index + 1], d_codes)
            gradients.insert(0, LayerGradient(d_atoms, d_beta, d_inputs))
        return gradients

    def packed(self) -> Network:
        """For many passes, during which the atoms stay as they are."""
        return Network([a._replace(dictionary=a.dictionary.pack()) for a in self.layers])

    def in_unit(self, unit: float) -> Network:
        """For signals that have been divided by ``unit``."""
        layers = []
        for dictionary, penalty, link, spreads in self.layers:
            link = replace(link, unit=link.unit / unit) if isinstance(link, Halving) else link
            penalty = replace(penalty, beta=penalty.beta / unit)
            layers.append(Layer(dictionary, penalty, link, spreads / unit))
        return Network(layers)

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

    @property
    def wraps(self) -> bool:
        return self.layers[0].dictionary.wraps

    def steps(self) -> list[int]:
        """The distance between each layer's code positions, in the signal."""
        strides: list[Any] = [layer.link.stride * layer.dictionary.stride for layer in self.layers]
        return list(itertools.accumulate(strides, operator.mul))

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

    def block_positions(self, rank: int, n_codes: int) -> int:
        """The positions of a signal that give about ``n_codes`` codes."""
        pairs = zip(self.layers, self.steps(), strict=True)
        return math.ceil(n_codes / sum(len(a.dictionary.atoms) / step**rank for a, step in pairs))
