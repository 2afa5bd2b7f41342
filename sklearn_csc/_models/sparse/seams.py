"""Coding the tiles of a huge sample so that their codes fit together.

Codes are far from unique, so tiles that were solved apart would disagree along their seams. Tiles
go in waves instead. Those of one wave do not meet, and each takes the earlier codes as given.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from ..._ops.geometry import Shape
from ..._ops.pieces import Piece
from ..._ops.sparse import Codes
from ..._ops.threads import Mapper
from ..._ops.tiles import Box, corner, moved
from ..report import Report


class Settled(NamedTuple):
    """The codes that a tile takes as given and the boxes that they fill, within its outer box."""

    codes: Codes
    boxes: list[Box]

    def flags(self) -> np.ndarray:
        flags = np.zeros(self.codes.shape[2:], bool)
        for box in self.boxes:
            flags[*(slice(max(span.start, 0), span.stop) for span in box)] = True
        return flags


def _neighbours(pieces: list[Piece], wraps: bool) -> list[list[tuple[int, np.ndarray]]]:
    """For each tile of one sample, those in its halo: their numbers, and the laps to add."""
    shape = pieces[0].shape
    laps = np.array(list(itertools.product((-1, 0, 1) if wraps else (0,), repeat=len(shape))))
    boxes = np.array([[[(s.start, s.stop) for s in box] for box in p.tile] for p in pieces])
    inner = boxes[:, 1, None] + (laps * shape)[..., None]  # [tile, lap, axis, end]
    found = []
    for number, outer in enumerate(boxes[:, 0]):
        meets = ((inner[..., 0] < outer[:, 1]) & (outer[:, 0] < inner[..., 1])).all(axis=-1)
        meets[number] = False
        found.append([(other, laps[lap] * shape) for other, lap in np.argwhere(meets).tolist()])
    return found


def _settled(piece: Piece, around: list[tuple[Piece, Codes, np.ndarray]]) -> Settled | None:
    origin, outer = corner(piece.tile.outer), piece.tile.outer
    parts = [codes.inside(moved(outer, -lap)).shifted(lap - origin) for _, codes, lap in around]
    boxes = [moved(other.tile.inner, lap - origin) for other, _, lap in around]
    return Settled(Codes.join(parts, piece.tile.shape), boxes) if around else None


def _join_rows(rows: list[sparse.csr_matrix], n_atoms: int, map_size: int) -> sparse.csr_matrix:
    """The sum of sorted rows that share no column, for their first atoms. It uses the list up."""
    ends = np.array([row.indices.searchsorted(np.arange(n_atoms + 1) * map_size) for row in rows])
    edges = ends.sum(axis=0)
    values, columns = (np.empty(edges[-1], part.dtype) for part in (rows[0], rows[0].indices))
    for own, firsts in zip(ends, edges[:-1] + np.diff(ends.cumsum(axis=0) - ends), strict=True):
        row, places = rows.pop(0), np.repeat(firsts - own[:-1], np.diff(own)) + np.arange(own[-1])
        values[places], columns[places] = row.data[: own[-1]], row.indices[: own[-1]]
    # An atom at a time, so that Ctrl-C is heard.
    for span in itertools.starmap(slice, itertools.pairwise(edges)):
        order = np.argsort(columns[span], kind="stable")
        values[span], columns[span] = values[span][order], columns[span][order]
    return sparse.csr_matrix((values, columns, [0, len(values)]), (1, n_atoms * map_size))


def code_in_waves(
    code_tile: Callable[..., tuple[sparse.csr_matrix, Report]],
    pieces: list[Piece],
    n_atoms: int,
    wraps: bool,
    mapper: Mapper,
) -> Iterator[tuple[sparse.csr_matrix, Report]]:
    """Each sample's row of codes for its first atoms, from the rows that its tiles give."""
    samples = [list(own) for _, own in itertools.groupby(pieces, lambda piece: piece.rows)]
    around: list[list[tuple[int, np.ndarray]]] = []
    for own in samples:
        first = len(around)
        around += [[(first + n, lap) for n, lap in near] for near in _neighbours(own, wraps)]
    waves: list[int] = []
    for number, near in enumerate(around):
        taken = {waves[other] for other, _ in near if other < number}
        waves.append(min(set(range(len(taken) + 1)) - taken))
    done: dict[int, tuple[sparse.csr_matrix, Report]] = {}

    def codes_of(number: int, shape: Shape) -> Codes:
        return Codes.from_rows(row := done[number][0], (1, row.shape[1] // np.prod(shape), *shape))

    def with_settled(number: int) -> Piece:
        piece = pieces[number]
        near = [
            (pieces[n], codes_of(n, piece.shape), lap) for n, lap in around[number] if n in done
        ]
        return replace(piece, known=_settled(piece, near))

    for wave in range(max(waves) + 1):
        numbers = [number for number, own in enumerate(waves) if own == wave]
        results = mapper(code_tile, list(map(with_settled, numbers)))
        done.update(zip(numbers, results, strict=True))
    remaining = iter(range(len(pieces)))
    for own in samples:
        rows, reports = map(list, zip(*(done.pop(next(remaining)) for _ in own), strict=True))
        yield _join_rows(rows, n_atoms, int(np.prod(own[0].shape))), Report.join(reports)
