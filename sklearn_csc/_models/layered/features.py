"""One row of features for each sample, from the maps of all layers."""

import itertools
import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ..._ops.geometry import Shape, code_shape
from ..._ops.pooling import Pooling, pool_tile, to_features
from ..._ops.threads import Runner
from ..._ops.tiles import Tile, corner, map_tiles, moved, split_tiles, whole_box
from .network import Maps, Network

_PREPARED_VALUES = _TILE_CODES = 1 << 22  # 16 MB of float32, beside which a halo costs little
_MIN_BLOCK = 8  # samples; with fewer, the calls cost more than the cache saves


def _pool_layers(network: Network, pooling: Pooling, shape: Shape, codes: Maps, tile: Tile) -> Maps:
    """Each layer's statistics, from the codes of one tile of a signal."""
    pooled = []
    for maps, layer, step in zip(codes, network.layers, network.steps(), strict=True):
        own = Tile(*(tuple(slice(s.start // step, -(-s.stop // step)) for s in b) for b in tile))
        pooled.append(pool_tile(maps, pooling, layer.spreads, code_shape(shape, step), own))
    return pooled


def _join_tiles(network: Network, pooling: Pooling, shape: Shape, tiles: list[Maps]) -> np.ndarray:
    layers = zip(network.layers, network.steps(), *tiles, strict=True)
    rows = [to_features(own, pooling, a.spreads, code_shape(shape, s)) for a, s, *own in layers]
    return np.hstack(rows)


def pool_codes(network: Network, pooling: Pooling, shape: Shape, codes: Maps) -> np.ndarray:
    """The features of whole maps."""
    whole = _pool_layers(network, pooling, shape, codes, Tile(whole_box(shape), whole_box(shape)))
    return _join_tiles(network, pooling, shape, [whole])


def pooled_forward(
    network: Network,
    pooling: Pooling,
    signals: np.ndarray,
    prepare: Callable[[np.ndarray], np.ndarray],
    reach: Shape,
    run: Runner,
) -> np.ndarray:
    """`pool_codes` of the pass over ``prepare(signals)``, which looks ``reach`` to each side.

    Large regions are prepared, and smaller tiles of them are coded, so the maps are never whole.
    """
    shape, rank, halos = signals.shape[2:], signals.ndim - 2, network.reach()
    split = partial(split_tiles, multiple=network.steps()[-1], wraps=network.wraps)
    regions = split(shape, _PREPARED_VALUES // signals.shape[1], tuple(np.add(halos, reach)))

    def pool_part(region: Tile, part: np.ndarray, tile: Tile) -> list[np.ndarray]:
        pairs = zip(tile.inner, region.kept, strict=True)
        own = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        placed = Tile(*(moved(box, corner(region.outer)) for box in (tile.outer, own)))
        return _pool_layers(network, pooling, shape, network.forward(part), placed)

    def pool_region(part: np.ndarray, region: Tile) -> list[list[np.ndarray]]:
        tiles = split(part.shape[2:], network.block_positions(rank, _TILE_CODES), halos)
        return map_tiles(partial(pool_part, region), prepare(part), tiles, run)

    def pool_block(block: np.ndarray) -> np.ndarray:
        parts = itertools.chain(*map_tiles(pool_region, block, regions))
        return _join_tiles(network, pooling, shape, list(parts))

    step = max(_MIN_BLOCK, network.block_positions(rank) // math.prod(shape))
    return np.vstack([pool_block(signals[i : i + step]) for i in range(0, len(signals), step)])
