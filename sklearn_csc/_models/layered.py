"""Layered thresholding, ``Γ_i = P_β(D_iᵀ Γ_{i−1})``: a convolutional network's forward pass."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .._ops.convolution import analyse, synthesise
from .._ops.geometry import Shape, Tile, code_shape, split_tiles
from .._ops.pooling import Pooling, halve, pool_slab, to_features, unhalve
from .._ops.threads import Runner, run_serially

_SLAB_VALUES = 1 << 22  # of a signal, prepared at a time
_TILE_CODES = 1 << 22
_BLOCK_CODES = 1 << 18  # the maps of a block stay in the cache


class Layer(NamedTuple):
    atoms: np.ndarray  # (K, C, *atom)
    stride: int
    thresholds: np.ndarray  # (K,)
    spreads: np.ndarray  # (K,): the usual size of each atom's response


class Network(NamedTuple):
    layers: Sequence[Layer]
    threshold: str
    boundary: str
    pooled: bool  # whether `halve` stands between the layers

    def link(self, index: int, maps: np.ndarray) -> np.ndarray:
        """The input of layer ``index``, from the output of the one before."""
        return halve(maps, self.link_unit(index)) if self.pooled and index else maps

    def link_unit(self, index: int) -> float:
        return float(self.layers[index - 1].spreads.mean())

    def steps(self) -> list[int]:
        """The distance between each layer's code positions, in the signal."""
        factors = [
            layer.stride * (2 if self.pooled and i else 1) for i, layer in enumerate(self.layers)
        ]
        return np.cumprod(factors).tolist()

    def map_shapes(self, shape: Shape) -> list[Shape]:
        """``(K, *positions)`` of each layer, for a signal's spatial shape."""
        pairs = zip(self.layers, self.steps(), strict=True)
        return [(len(layer.atoms), *code_shape(shape, step)) for layer, step in pairs]

    def field(self) -> Shape:
        """The size of the part of the signal that one code of the last layer sees."""
        pairs = zip(self.layers, self.steps(), strict=True)
        sizes = sum(
            np.array(layer.atoms.shape[2:]) * (step // layer.stride) for layer, step in pairs
        )
        return tuple(np.asarray(sizes).tolist())

    def block_positions(self, rank: int, n_codes: int = _BLOCK_CODES) -> int:
        """The positions of a signal that give about ``n_codes`` codes."""
        pairs = zip(self.layers, self.steps(), strict=True)
        return math.ceil(n_codes / sum(len(layer.atoms) / step**rank for layer, step in pairs))


def forward(
    network: Network,
    signals: np.ndarray,
    out: Sequence[np.ndarray] | None = None,
    run: Runner = run_serially,
) -> list[np.ndarray]:
    """``[Γ₁, …, Γ_K]``."""
    codes = [signals]
    for index, (atoms, stride, thresholds, _) in enumerate(network.layers):
        inputs, target = network.link(index, codes[-1]), None if out is None else out[index]
        codes.append(
            analyse(
                inputs, atoms, network.boundary, stride, network.threshold, thresholds, target, run
            )
        )
    return codes[1:]


def backward(network: Network, last: np.ndarray, shape: Shape) -> list[np.ndarray]:
    """``[D₁⋯D_K Γ_K, D₂⋯D_K Γ_K, …, Γ_K]``, for a signal's spatial shape."""
    shapes = [shape, *(sizes[1:] for sizes in network.map_shapes(shape))]
    codes = [last]
    for index, layer in reversed(list(enumerate(network.layers))):
        halved = network.pooled and index > 0
        size = code_shape(shapes[index], 2 if halved else 1)
        below = synthesise(codes[0], layer.atoms, network.boundary, layer.stride, size)
        codes.insert(0, unhalve(below, shapes[index]) if halved else below)
    return codes


def _pool_rows(
    network: Network, pooling: Pooling, shape: Shape, rows: list[int], codes: list[np.ndarray]
) -> list[np.ndarray]:
    """Pool the signal's rows ``rows[0]`` to ``rows[1]``, from codes that start at ``rows[2]``."""
    pooled = []
    for maps, layer, step in zip(codes, network.layers, network.steps(), strict=True):
        slab = rows[0] // step, -(-rows[1] // step), rows[2] // step
        pooled.append(pool_slab(maps, pooling, layer.spreads, code_shape(shape, step), slab))
    return pooled


def _join_tiles(
    network: Network, pooling: Pooling, shape: Shape, tiles: list[list[np.ndarray]]
) -> np.ndarray:
    layers = zip(zip(*tiles, strict=True), network.layers, network.map_shapes(shape), strict=True)
    return np.hstack(
        [
            to_features(list(slabs), pooling, layer.spreads, sizes[1:])
            for slabs, layer, sizes in layers
        ]
    )


def pool_codes(
    network: Network, pooling: Pooling, shape: Shape, codes: list[np.ndarray]
) -> np.ndarray:
    """One row of features for each sample, from the maps of all layers."""
    whole = _pool_rows(network, pooling, shape, [0, shape[0], 0], codes)
    return _join_tiles(network, pooling, shape, [whole])


def pooled_forward(
    network: Network,
    pooling: Pooling,
    signals: np.ndarray,
    prepare: Callable[[np.ndarray], np.ndarray],
    reach: int,
    run: Runner,
) -> np.ndarray:
    """`pool_codes` of `forward` of ``prepare(signals)``, which looks ``reach`` rows to each side.

    It takes a few samples or one tile at a time, so the maps are never whole.
    """
    shape, rank, stride = signals.shape[2:], signals.ndim - 2, network.steps()[-1]
    halo, wraps = network.field()[0] // 2 + stride, network.boundary == "circular"
    step = max(8, network.block_positions(rank) // math.prod(shape))
    limit = network.block_positions(rank, _TILE_CODES)

    def pool_tile(detail: np.ndarray, slab: Tile, tile: Tile) -> list[np.ndarray]:
        own = max(tile.inner.start, slab.kept.start), min(tile.inner.stop, slab.kept.stop)
        rows = [slab.outer.start + row for row in (*own, tile.outer.start)]
        return _pool_rows(network, pooling, shape, rows, forward(network, tile.take(detail)))

    def pool_block(block: np.ndarray) -> np.ndarray:
        parts = []
        for slab in split_tiles(shape, _SLAB_VALUES // block.shape[1], halo + reach, stride, wraps):
            detail = prepare(slab.take(block))
            tiles = split_tiles(detail.shape[2:], limit, halo, stride, wraps)
            parts += run(partial(pool_tile, detail, slab), tiles)
        return _join_tiles(network, pooling, shape, parts)

    return np.vstack([pool_block(signals[i : i + step]) for i in range(0, len(signals), step)])
