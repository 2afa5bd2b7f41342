"""The state that the sparse solvers share: a residual, a list of non-zeros, and the last scan."""

import math
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from ..._kernels import descent, survey
from ..._kernels.descent import Effort, Residual
from ..._kernels.simd import aligned_zeros
from ..._kernels.survey import Entries, FirstScan, Survey
from ..._ops.convolution import as_matrix, overlaps
from ..._ops.geometry import Shape, make_grid
from ..._ops.sparse import Codes
from ..._ops.threads import Runner, heed_brake, run_serially
from ..._problem.operators import Dictionary

_SCAN_VECTORS = _ADMIT_VECTORS = 1 << 12  # in one call: enough to repay it, few enough to share out
_BAND_POSITIONS = 1 << 14  # a band's residual stays in the cache through its sweeps
_GRAM_BAND, _GRAM_TAPS = 1 << 12, 128  # one masked entry takes a whole band off the Gram path
_FIRST_SCAN_VALUES, _NEAR_ENTRIES = 1 << 25, 48  # the most to keep, and to correct a vector for
_GOLDEN = 0.618  # of a band, so that no cut comes back to the same place
# Measured costs for one position, in units of one vectorised multiply-add.
_TRANSFORM_COST, _PRODUCT_COST = 1000, 150


class WorkingSet:
    """Sparse codes for a batch of signals, in which NaN marks missing values.

    Signals are divided by ``unit``, so that no square leaves the range of float32. Only vectors
    of positions near a change are scanned again. A stride must divide a circular signal's size.
    """

    def __init__(
        self,
        dictionary: Dictionary,
        signals: np.ndarray,
        unit: float = 1.0,
        positive: bool = False,
        start: Codes | None = None,
        run: Runner = run_serially,
        dtype: np.dtype | None = None,
        ridges: np.ndarray | float = 0.0,
    ) -> None:
        self.dictionary, self.unit, self.positive = dictionary, float(unit), positive
        self._run, self._dtype = run, signals.dtype
        dtype = signals.dtype if dtype is None else dtype
        placing = dictionary.boundary, dictionary.stride, dictionary.wraps
        self.grid = grid = make_grid(signals.shape[1:], dictionary.atom_shape, dtype, *placing)
        self.buffer = grid.embed(signals, ghosts=False, unit=self.unit)
        if has_gaps := np.isnan(self.buffer.max()):
            observed = grid.embed(~np.isnan(signals), ghosts=False)
            self.buffer[np.isnan(self.buffer)] = 0
        else:
            observed = grid.embed(np.broadcast_to(dtype.type(1), signals[:1].shape), ghosts=False)
        self._filters = as_matrix(dictionary.atoms, dtype)
        offsets, places, lanes = grid.chunks
        packed = aligned_zeros((len(self._filters) + 1, len(offsets) * lanes), dtype)
        packed[:-1, places], packed[-1, places] = self._filters, 1
        laps = math.prod(-(-a // n) for a, n in zip(grid.atom_shape, grid.shape, strict=True))
        self.residual = Residual(
            values=self.buffer.reshape(-1),
            observed=observed.reshape(-1),
            twins=grid.twins,
            packed=packed,
            offsets=offsets,
            width=(0,) * lanes,
            sample_size=grid.sample_size,
            n_taps=len(places),
            last_tap=-1 if has_gaps else int(grid.layout.taps[-1]),
            norms=np.square(self._filters).sum(axis=1),
            ridges=np.full(len(self._filters), ridges, dtype),
            crowding=laps if dictionary.wraps else 1,
        )
        self.entries = Entries(np.empty(0, np.intp), np.empty(0, np.int32), np.empty(0, dtype))
        if start is not None:
            self.entries = self._subtract(start)
        self.stale = np.ones((len(signals), len(grid.layout.starts)), bool)
        by_position = (aligned_zeros((self.stale.size * grid.lanes,), dtype) for _ in range(2))
        self.survey = Survey(*np.zeros((5, self.stale.size)), *by_position)
        self._squares, self._n_descents = np.zeros(len(signals)), 0
        self._is_free = np.ones(len(grid.layout.starts), bool)
        self._first_scan: FirstScan | None = None

    def _subtract(self, codes: Codes) -> Entries:
        """Take codes out of the residual, and return them as the kernels hold them."""
        starts = self.grid.patch_starts(codes.positions.T).astype(np.intp, copy=False)
        starts += codes.samples.astype(np.intp) * self.grid.sample_size
        heed_brake()
        order: Any = np.argsort(starts, kind="stable") if (starts[1:] < starts[:-1]).any() else ...
        heed_brake()
        values = (codes.values[order] / self.unit).astype(self.grid.dtype, copy=False)
        atoms = codes.atoms[order].astype(np.int32)
        heed_brake()
        descent.subtract_entries(self.residual, entries := Entries(starts[order], atoms, values))
        return entries

    def settle(self, codes: Codes, is_settled: np.ndarray) -> None:
        """Take codes as given, and look for no others in vectors of flagged positions."""
        self._subtract(codes)
        layout = self.grid.layout
        firsts, lasts = (is_settled.flat[layout.places + n] for n in (0, layout.counts - 1))
        self._is_free = ~(firsts & lasts)

    def by_sample(self, by_vector: np.ndarray) -> np.ndarray:
        return by_vector.reshape(len(self.stale), -1)

    def squared_residuals(self) -> np.ndarray:
        """``‖r‖² + ridge·‖z‖²`` of each sample. Call it before `scan` forgets the changes."""
        descent.squared_norms(self.residual, np.flatnonzero(self.stale.any(axis=1)), self._squares)
        if not self.residual.ridges.any():
            return self._squares
        starts, atoms, values = self.entries
        costs = self.residual.ridges[atoms] * np.square(values, dtype=float)
        return self._squares + np.bincount(starts // self.grid.sample_size, costs, len(self.stale))

    def scan(self, beta: float) -> None:
        """Bring the survey up to date."""
        self.grid.fill_ghosts(self.buffer)
        self.stale &= self._is_free
        plain = FirstScan(*[np.empty((0, 0, 0), self.grid.dtype)] * 2)
        if self._first_scan is None:
            self._first_scan = self._new_first_scan() or plain
            plain = plain._replace(responses=self._first_scan.responses)
        elif len(self._first_scan.responses) and self._has_few_entries():
            self._scan_vectors(beta, self._first_scan, self.stale & self._is_inner)
            self.stale &= ~self._is_inner
        self._scan_vectors(beta, plain, self.stale)
        self.stale[:] = False

    def _new_first_scan(self) -> FirstScan | None:
        """For long atoms in one axis, if the solve starts from zero and there are no gaps."""
        shape = self.stale.size, len(self._filters), self.grid.lanes
        if len(self.entries.starts) or self.residual.last_tap < 0:
            return None
        if math.prod(shape) > _FIRST_SCAN_VALUES or not len(self._gram):
            return None
        padded = np.pad(self._gram, [(0, 0), (0, 0), (self.grid.lanes,) * 2])
        return FirstScan(np.empty(shape, self.grid.dtype), padded)

    def _has_few_entries(self) -> bool:
        n_positions = self.stale.size * self.grid.lanes
        return len(self.entries.starts) * self.grid.lag_shape[0] < _NEAR_ENTRIES * n_positions

    @cached_property
    def _is_inner(self) -> np.ndarray:
        """The vectors that no atom at an end can overlap."""
        places, margin = self.grid.layout.places, self.grid.lag_shape[0]
        return (places >= margin) & (places + self.grid.lanes + margin <= self.grid.shape[0])

    def _scan_vectors(self, beta: float, first_scan: FirstScan, flags: np.ndarray) -> None:
        vectors = np.flatnonzero(flags)
        n_parts = -(-len(vectors) // _SCAN_VECTORS)
        n_parts += n_parts % 2 if len(vectors) > _SCAN_VECTORS // 4 else 0
        if n_parts:
            self._run(partial(self._scan_part, beta, first_scan), np.array_split(vectors, n_parts))

    def _scan_part(self, beta: float, first_scan: FirstScan, vectors: np.ndarray) -> None:
        problem = self.residual.values, self.grid.layout, self._filters, self.entries
        strip, known = self.grid.new_strip(len(self._filters)), np.empty((0, 0), self.grid.dtype)
        by_fft = (known, 0) if len(first_scan.overlaps) else self._correlate_by_fft(vectors)
        penalty = self.residual.ridges, beta, self.positive
        survey.scan(self.survey, vectors, *problem, *penalty, strip, by_fft, first_scan)

    def _correlate_by_fft(self, vectors: np.ndarray) -> tuple[np.ndarray, int]:
        """``Dᵀr`` over the vectors' span by overlap-save, or nothing if direct sums are faster."""
        grid, (n_atoms, n_taps) = self.grid, self._filters.shape
        sample, own = np.divmod(vectors[[0, -1]], len(grid.layout.starts))
        first, last = grid.layout.starts[own].tolist()
        n_planes, span = grid.sample_size // grid.plane_size, last + grid.lanes - first
        direct = len(vectors) * grid.lanes * max(n_atoms, 3) * n_taps * grid.dtype.itemsize / 4
        per_position = (n_planes + n_atoms) * _TRANSFORM_COST + n_planes * n_atoms * _PRODUCT_COST
        if sample[0] != sample[1] or direct < (span + 4 * grid.reach) * per_position / 4:
            return np.empty((0, 0), grid.dtype), 0
        length = self._fft_length
        step = length - grid.reach
        planes = self.buffer[sample[0]].reshape(n_planes, -1)[:, first : last + grid.reach]
        padded = np.zeros((n_planes, (-(-span // step) - 1) * step + length), grid.dtype)
        padded[:, : planes.shape[1]] = planes
        blocks = fft.rfft(sliding_window_view(padded, length, axis=1)[:, ::step])
        spectra = np.empty((n_atoms, *blocks.shape[1:]), blocks.dtype)
        survey.mix_spectra(spectra, self._spectra, blocks)
        responses = fft.irfft(spectra, length)[..., :step].reshape(n_atoms, -1)
        return np.ascontiguousarray(responses), int(sample[0]) * grid.sample_size + first

    @property
    def _fft_length(self) -> int:
        return 1 << (4 * self.grid.reach).bit_length()

    @cached_property
    def _spectra(self) -> np.ndarray:
        grid = self.grid
        shape = len(self._filters), grid.sample_size // grid.plane_size, self._fft_length
        filters = np.zeros(shape, grid.dtype)
        filters[:, *np.divmod(grid.layout.taps, grid.plane_size)] = self._filters
        return fft.rfft(filters).conj()

    def admit(self, awake: np.ndarray, bars: np.ndarray) -> None:
        """Add the atoms that the last scan found over each sample's bar, in flagged vectors."""
        layout, in_one_axis = self.grid.layout, len(self.grid.shape) == 1
        vectors = np.flatnonzero(awake)
        parts = np.array_split(vectors, len(vectors) // _ADMIT_VECTORS // 2 * 2 or 1)
        samples, own = np.divmod(np.array([part[0] for part in parts[1:]], int), len(layout.starts))
        cuts = self.entries.starts.searchsorted(samples * layout.sample_size + layout.starts[own])
        pieces = map(Entries, *(np.split(column, cuts) for column in self.entries), strict=True)

        def admit_part(job: tuple[Entries, np.ndarray]) -> Entries:
            return survey.admit(job[0], self.survey, job[1], layout, bars, in_one_axis)

        merged = self._run(admit_part, zip(pieces, parts, strict=True))
        self.entries = Entries(*map(np.concatenate, zip(*merged, strict=True)))

    @cached_property
    def _gram(self) -> np.ndarray:
        """The overlaps of the atoms, if they are long and the signal repays computing them."""
        grid, (n_atoms, n_taps) = self.grid, self._filters.shape
        repays = grid.shape[0] > 2 * n_atoms * grid.lag_shape[0]
        if grid.stride == (1,) and n_taps >= _GRAM_TAPS and repays:
            return overlaps(self._filters.reshape(self.dictionary.atoms.shape))
        return np.empty((0, 0, 0), grid.dtype)

    def _bands(self, awake: np.ndarray, n_positions: int) -> tuple[np.ndarray, np.ndarray]:
        """The flagged vectors, and the ``[sample, band, end]`` of their runs.

        Codes settle slowly across a cut, so the cuts move in every round. What they leave at a
        sample's end joins its first band, since the two meet under a circular boundary.
        """
        edges, vectors = self.grid.split_vectors(n_positions), np.flatnonzero(awake)
        bands, n_bands = vectors // edges[-1], len(edges) - 1
        if n_bands > 1:
            moved = (vectors + int(self._n_descents * _GOLDEN % 1 * edges[1])) % edges[-1]
            bands = bands * n_bands + np.searchsorted(edges, moved, "right") - 1
            order = np.argsort(bands, kind="stable")
            vectors, bands = vectors[order], bands[order]
        ends = np.searchsorted(bands, np.arange(len(awake) * n_bands + 1))
        return vectors, np.stack([ends[:-1], ends[1:]], axis=-1).reshape(-1, n_bands, 2)

    def descend(self, awake: np.ndarray, effort: Effort) -> None:
        """Run coordinate descent on the entries in flagged vectors, every second band at once."""
        gram = self._gram
        vectors, pieces = self._bands(awake, _GRAM_BAND if len(gram) else _BAND_POSITIONS)
        settings = self.grid.layout, gram, effort, self.positive

        def descend_pieces(pieces: np.ndarray) -> None:
            descent.descend(self.residual, self.entries, vectors, pieces, *settings)

        if pieces.shape[1] == 1:
            descend_pieces(pieces[:, 0].copy())
        else:
            for parity in (0, 1):
                some = pieces[:, parity::2].reshape(-1, 2)
                some = some[some[:, 0] < some[:, 1]]
                step = min(1 + len(some) // 12, 8) if len(awake) == 1 else 4
                self._run(descend_pieces, [some[i : i + step] for i in range(0, len(some), step)])
        self.stale |= self.grid.widen(awake)
        self._n_descents += 1

    def drop_below(self, floors: np.ndarray) -> None:
        """Give the entries that are under their sample's floor back to the residual."""
        faint = np.abs(self.entries.values) < floors[self.entries.starts // self.grid.sample_size]
        starts, atoms, values = (part[faint] for part in self.entries)
        descent.subtract_entries(self.residual, Entries(starts, atoms, -values))
        self.entries.values[faint] = 0

    def nonzeros(self) -> Entries:
        kept = np.flatnonzero(self.entries.values != 0)
        return Entries(*(part.take(kept) for part in self.entries))

    def codes(self) -> Codes:
        """The non-zeros, in the signals' units."""
        starts, atoms, values = self.nonzeros()
        samples = starts // self.grid.sample_size
        places = starts - samples * self.grid.sample_size
        shape = (len(self.stale), len(self._filters), *self.grid.code_shape)
        values = values.astype(self._dtype) * self.unit
        return Codes(samples, atoms, self.grid.positions(places), values, shape)


def synthesise_sparse(dictionary: Dictionary, codes: Codes, shape: Shape) -> np.ndarray:
    """``D z`` as ``(n, C, *shape)``, at a cost for each non-zero."""
    zero = codes.values.dtype.type(0)
    nothing = np.broadcast_to(zero, (codes.shape[0], dictionary.atoms.shape[1], *shape))
    state = WorkingSet(dictionary, nothing, start=codes._replace(values=-codes.values))
    return state.grid.extract(state.buffer)
