"""One row of features for each sample, from the maps of all layers."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._ops.geometry import Shape, code_shape
from ..._ops.pooling import Pooled, Pooling, keep_winners, pool_tile
from ..._ops.threads import Runner
from ..._ops.tiles import Tile, corner, map_tiles, moved, split_tiles, whole_tile
from .intake import Regions, scale_down
from .network import Maps, Network

_TILE_CODES = 1 << 22  # 16 MB of float32, beside which a halo costs little
_BLOCK_CODES = 1 << 19  # the maps of a block stay in the cache
_MIN_BLOCK = 8  # samples; with fewer, the calls cost more than the cache saves


class Pursuit(NamedTuple):
    """What codes a tile, and how tiles are to be cut for it."""

    code: Callable[[np.ndarray], Maps]
    halos: Shape
    max_positions: int


def _pool_layers(
    network: Network, poolings: Sequence[Pooling], shape: Shape, codes: Maps, tile: Tile
) -> Iterator[np.ndarray]:
    """The statistics of each layer under each pooling, from the codes of one tile of a signal."""
    for maps, layer, step in zip(codes, network.layers, network.steps(), strict=True):
        own = Tile(*(tuple(slice(s.start // step, -(-s.stop // step)) for s in b) for b in tile))
        kept = {n: keep_winners(maps, layer.spreads, n) for n in {p.n_rivals for p in poolings}}
        for pooling in poolings:
            yield pool_tile(
                kept[pooling.n_rivals], pooling, layer.spreads, code_shape(shape, step), own
            )


def _join_tiles(
    network: Network, poolings: Sequence[Pooling], shape: Shape, tiles: list[Maps]
) -> list[Pooled]:
    layers = zip(network.layers, network.steps(), strict=True)
    kinds = [
        (p, layer.spreads, code_shape(shape, step)) for layer, step in layers for p in poolings
    ]
    return [Pooled.join(own, *kind) for kind, *own in zip(kinds, *tiles, strict=True)]


def pool_codes(
    network: Network, poolings: Sequence[Pooling], shape: Shape, codes: Maps
) -> list[Pooled]:
    """Each layer's whole maps under each pooling."""
    whole = _pool_layers(network, poolings, shape, codes, whole_tile(shape))
    return _join_tiles(network, poolings, shape, [list(whole)])


def to_rows(pooled: list[Pooled]) -> np.ndarray:
    return np.hstack([part.features() for part in pooled])


def pooled_forward(
    network: Network,
    poolings: Sequence[Pooling],
    regions: Regions,
    divisors: np.ndarray,
    shape: Shape,
    dtype: np.dtype,
    run: Runner,
    pursuit: Pursuit | None = None,
) -> np.ndarray:
    """The features of the pass, or of a pursuit, over samples that each have a divisor.

    Tiles of each region are coded, so the maps are never whole.
    """
    rank = len(shape)
    tile_positions = network.block_positions(rank, _TILE_CODES)
    code, halos, limit = pursuit or Pursuit(network.forward, network.reach(), tile_positions)
    split = partial(split_tiles, multiple=network.steps()[-1], wraps=network.wraps)

    def pool_part(region: Tile, part: np.ndarray, tile: Tile) -> Maps:
        pairs = zip(tile.inner, region.kept, strict=True)
        own = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        placed = Tile(*(moved(box, corner(region.outer)) for box in (tile.outer, own)))
        return list(_pool_layers(network, poolings, shape, code(part), placed))

    def pool_block(block: slice) -> np.ndarray:
        parts = []
        for number, region in enumerate(regions.tiles):
            detail = scale_down(regions.read(number)[block], divisors[block]).astype(
                dtype, copy=False
            )
            tiles = split(detail.shape[2:], limit, halos)
            parts += map_tiles(partial(pool_part, region), detail, tiles, run)
        return to_rows(_join_tiles(network, poolings, shape, parts))

    step = max(_MIN_BLOCK, network.block_positions(rank, _BLOCK_CODES) // math.prod(shape))
    return np.vstack([pool_block(slice(i, i + step)) for i in range(0, len(divisors), step)])
