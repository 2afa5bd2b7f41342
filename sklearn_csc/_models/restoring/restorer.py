"""What a fitted flow does to a batch that is blurred, coarse or has gaps."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._ops.arrays import compute_dtype
from ..._ops.geometry import per_channel
from ..._ops.threads import Runner
from ..._ops.tiles import Box, Tile, split_tiles
from ..flow.running import BatchDenoiser, stein_terms, tile_positions
from ..noise.policy import Prepared
from .families import Family, find_families
from .optics import Optics
from .rounds import restore_scene

_HALOS = (128, 24, 8)  # positions beyond the blur's own size, by rank
_TILE_SHARES = (0.8, 0.03, 0.001)  # of the flow's own tile; the small ones go round a few gaps


def _enlarged(box: Box, factor: int) -> Box:
    return tuple(slice(span.start * factor, span.stop * factor) for span in box)


def _cost(tiles: list[Tile]) -> int:
    return sum(math.prod(span.stop - span.start for span in tile.outer) for tile in tiles)


class BatchRestorer(NamedTuple):
    """With clear optics and no gaps, this is the denoiser. Small enough to send to any worker."""

    denoiser: BatchDenoiser
    optics: Optics
    watch: Callable[[Runner], Runner] | None = None  # adds a progress bar to the run of the tiles

    def last_iterates(self, batch: np.ndarray, run: Runner, n_last: int = 1) -> list[np.ndarray]:
        """The scenes after the last steps of the last flow."""
        denoiser, block = self.denoiser.at_strength(batch.shape[1]), self.optics.block
        prepared, shape = denoiser.policy.prepare(batch), tuple(block * n for n in batch.shape[2:])
        if self.optics.is_clear:
            # Real noise needs the whole denoiser, so the rounds serve the gaps alone.
            states = denoiser.last_iterates(self._filled(denoiser, prepared, run), run, n_last)
        else:
            dtype = compute_dtype(batch.dtype)
            states = [np.empty((*batch.shape[:2], *shape), dtype) for _ in range(n_last)]
            self._restore(denoiser, prepared, states, run)
        for state in states:
            state /= self.optics.gain
        return [prepared.put_markers_back(state, batch) for state in states]

    def stein_risks(self, batch: np.ndarray, run: Runner) -> np.ndarray:
        """Stein's estimate of each sample's mean squared error, once it is blurred again."""
        if self.optics.is_clear:
            return self.denoiser.stein_risks(batch, run)
        prepared, risks = self.denoiser.policy.prepare(batch), np.zeros(batch.shape)

        def judge(family: Family, tile: Tile, run: Runner) -> None:
            evidence = family.evidence(tile, self.denoiser.strength)
            blur = self.optics.blur(evidence.values.shape[2:])

            def change(offset: np.ndarray | float) -> np.ndarray:
                moved = evidence._replace(values=(evidence.values + offset).astype(np.float32))
                [scene] = restore_scene(moved, blur, family.schedule, family.priors, 1, run)
                return blur.forward(scene) - moved.values

            probe = np.random.default_rng(0x5EED).standard_normal(evidence.values.shape)
            terms = stein_terms(change, probe * np.sqrt(family.variances(tile)))
            terms *= per_channel(family.units**2, terms)
            family.put(risks, tile.inner, terms[:, :, *tile.kept])

        self._each_tile(judge, self.denoiser, prepared, run)
        return prepared.observed_means(risks)

    def _filled(self, denoiser: BatchDenoiser, prepared: Prepared, run: Runner) -> Prepared:
        if (gaps := prepared.gaps) is None or gaps.ndim == 3:  # a recording's are predicted
            return prepared
        self._restore(denoiser, prepared, [filled := prepared.signals.copy()], run)
        np.copyto(filled, prepared.signals, where=~gaps)
        return prepared._replace(signals=filled)

    def _restore(
        self, denoiser: BatchDenoiser, prepared: Prepared, states: list[np.ndarray], run: Runner
    ) -> None:
        block = self.optics.block

        def restore_tile(family: Family, tile: Tile, run: Runner) -> None:
            evidence = family.evidence(tile, denoiser.strength)
            blur = self.optics.blur(evidence.values.shape[2:])
            scenes = restore_scene(evidence, blur, family.schedule, family.priors, len(states), run)
            for state, scene in zip(states, scenes, strict=True):
                own = scene[:, :, *blur.frame][:, :, *_enlarged(tile.kept, block)]
                family.put(state, _enlarged(tile.inner, block), family.in_data_units(own))

        self._each_tile(restore_tile, denoiser, prepared, run)

    def _each_tile(
        self,
        work: Callable[[Family, Tile, Runner], None],
        denoiser: BatchDenoiser,
        prepared: Prepared,
        run: Runner,
    ) -> None:
        """The threads share out the tiles, or else the work on the only one."""
        families = find_families(denoiser, prepared, self.optics, run)
        gaps = prepared.gaps if self.optics.is_clear else None
        jobs = [(family, tile) for family in families for tile in self._tiles(family, gaps)]
        outer = run if self.watch is None else self.watch(run)
        outer(lambda job: work(job[0], job[1], run), jobs)

    def _tiles(self, family: Family, gaps: np.ndarray | None) -> list[Tile]:
        """All of them, or those that hold the gaps."""
        shape, block = family.values.shape[2:], self.optics.block
        halos = tuple((_HALOS[len(shape) - 1] + size) // block for size in self.optics.psf.shape)
        whole = min(
            (tile_positions(job.flow) for job in family.priors.rounds.jobs),
            default=math.prod(shape),
        )
        limits = [int(share * whole) // block ** len(shape) for share in _TILE_SHARES]
        if gaps is None:
            return split_tiles(shape, limits[0], halos, 2)
        gaps = gaps[family.row, family.channels]
        cuts = (split_tiles(shape, limit, halos, 2) for limit in limits)
        return min(([t for t in tiles if gaps[:, *t.inner].any()] for tiles in cuts), key=_cost)
