"""Taking a gradient back through the layers of a recorded forward pass."""

from typing import NamedTuple

import numpy as np

from .._models.layered.network import Network, Record


class LayerGradient(NamedTuple):
    atoms: np.ndarray
    beta: np.ndarray
    inputs: np.ndarray


def through_layers(
    network: Network, records: list[Record], d_codes: list[np.ndarray], to_signals: bool = False
) -> list[LayerGradient]:
    """Each layer's gradients, from the loss's own in each layer's codes, which are overwritten.

    That in the first layer's input costs a synthesis, and is empty unless it is asked for.
    """
    codes, gradients = [record.codes for record in records], list[LayerGradient]()
    for index, layer in reversed(list(enumerate(network.layers))):
        inputs, d_maps, d_inputs = records[index].inputs, d_codes[index], np.empty(0)
        d_beta = layer.penalty.pull_back(d_maps, codes[index])
        d_atoms = layer.dictionary.atom_gradient(inputs, d_maps)
        if index or to_signals:
            d_inputs = layer.dictionary._replace(shape=inputs.shape[2:]).forward(d_maps)
        if index:
            layer.link.pull_back(d_inputs, inputs, codes[:index], d_codes[:index])
        gradients.insert(0, LayerGradient(d_atoms, d_beta, d_inputs))
    return gradients
