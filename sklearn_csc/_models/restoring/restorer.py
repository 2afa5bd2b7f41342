"""What a fitted flow does to a batch that is blurred, coarse or has gaps."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._ops.arrays import compute_dtype
from ..._ops.geometry import Shape, per_channel
from ..._ops.pieces import Piece
from ..._ops.threads import Runner
from ..._ops.tiles import Tile, split_tiles
from ..flow.running import BatchDenoiser, Workload, stein_terms, tile_positions, tile_spacing
from ..noise.policy import Prepared, noise_tiles
from .families import Family, find_families
from .optics import Optics
from .rounds import restore_scene

_HALOS = (128, 24, 8)  # positions beyond the blur's own size, by rank
_TILE_SHARES = (0.8, 0.03, 0.001)  # of the flow's own tile; the small ones go round a few gaps


def _cost(tiles: list[Tile]) -> int:
    return sum(math.prod(tile.shape) for tile in tiles)


class BatchRestorer(NamedTuple):
    """With clear optics and no gaps, this is the denoiser. Small enough to send to any worker."""

    denoiser: BatchDenoiser
    optics: Optics
    watch: Callable[[Runner], Runner] | None = None  # adds a progress bar to the run of the tiles

    def tiles(self, shape: Shape) -> list[Tile]:
        """The pieces of a sample of shape ``(C, *spatial)``."""
        flow, block = self.denoiser.flows.flow, self.optics.block
        halos, multiple = tile_spacing(flow)
        if self.optics.is_clear:  # then a piece is one tile of the flow's, and no halo comes twice
            return noise_tiles(shape, halos, multiple, tile_positions(flow))
        return noise_tiles((shape[0] * block ** len(halos), *shape[1:]), self._halos(), 2)

    def survey(self, mosaic: np.ndarray) -> Workload | None:
        """What the pieces of a sample share: its noise, and how its channels are related."""
        flows, policy = self.denoiser.flows, self.denoiser.at_strength(mosaic.shape[1]).policy
        if not (self.optics.is_clear and policy.surveys(mosaic)):
            return None
        return flows.assign(policy.prepare(mosaic), policy).without_maps()

    def denoise_piece(self, piece: Piece, run: Runner) -> np.ndarray:
        """Gaps are filled smoothly."""
        return piece.kept(self.denoiser.for_piece(piece).denoise(piece.read_anchored(), run))

    def restore_piece(self, piece: Piece, run: Runner, n_last: int = 1) -> list[np.ndarray]:
        restorer = self._replace(denoiser=self.denoiser.for_piece(piece))
        return list(map(piece.kept, restorer.last_iterates(piece.read_anchored(), run, n_last)))

    def judge_piece(self, piece: Piece, run: Runner) -> np.ndarray:
        """``(n, 2)``: Stein's estimate of the squared error, and the values that it sums."""
        denoiser = self.denoiser.for_piece(piece)
        prepared = denoiser.policy.prepare(piece.read_anchored())
        judge = denoiser if self.optics.is_clear else self._replace(denoiser=denoiser)
        return prepared.observed_sums(judge.stein_risks(prepared, run), piece.tile.kept)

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

    def stein_risks(self, prepared: Prepared, run: Runner) -> np.ndarray:
        """Stein's estimate of each value's squared error, once it is blurred again."""
        risks = np.zeros(prepared.signals.shape)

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
        return risks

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
                own = scene[:, :, *blur.frame][:, :, *tile.enlarged(block).kept]
                family.put(state, tile.enlarged(block).inner, family.in_data_units(own))

        self._each_tile(restore_tile, denoiser, prepared, run)

    def _each_tile(
        self,
        work: Callable[[Family, Tile, Runner], None],
        denoiser: BatchDenoiser,
        prepared: Prepared,
        run: Runner,
    ) -> None:
        """The threads share out the tiles, or else the work on the only one."""
        families = find_families(denoiser._replace(piece=None), prepared, self.optics, run)
        gaps = prepared.gaps if self.optics.is_clear else None
        jobs = [(family, tile) for family in families for tile in self._tiles(family, gaps)]
        outer = run if self.watch is None else self.watch(run)
        outer(lambda job: work(job[0], job[1], run), jobs)

    def _halos(self) -> Shape:
        psf, block = self.optics.psf, self.optics.block
        return tuple((_HALOS[psf.ndim - 1] + size) // block for size in psf.shape)

    def _tiles(self, family: Family, gaps: np.ndarray | None) -> list[Tile]:
        """All of them, or those that hold the gaps."""
        shape, block = family.values.shape[2:], self.optics.block
        halos = self._halos()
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
