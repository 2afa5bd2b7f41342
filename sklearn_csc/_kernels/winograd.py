"""Analysis with half the products, by Winograd's minimal filtering along the first axis.

A *group* of output rows needs a few mixtures of its input rows, one small analysis of each
mixture, and a mixture of the results. Whole rows are mixed, so no lane is ever shuffled.
"""

from typing import NamedTuple

import numpy as np

from .convolution import STRIP, Layout, multiply, write_strip
from .jit import kernel
from .simd import lanes_of
from .tiles import TILE_WIDTH


class Transform(NamedTuple):
    """The three stages, and the tables of a chunk of groups."""

    mix_in: np.ndarray  # (mixtures, input rows)
    filters: np.ndarray  # (mixtures, K, taps of one row)
    mix_out: np.ndarray  # (output rows, mixtures)
    sources: np.ndarray  # the vectors of one padded row, in all channels
    targets: np.ndarray  # where their mixtures go
    taps: np.ndarray  # among the mixtures
    n_rows: int  # of a code map
    pitch: int  # of a padded row
    mixed_pitch: int  # of a mixed one
    chunk: int  # groups that are mixed at a time


@kernel
def analyse(
    buffer: np.ndarray,
    layout: Layout,
    transform: Transform,
    betas: np.ndarray,
    kind: int,
    maps: np.ndarray,
    sample_codes: int,
    groups: tuple[int, int],
    scratch: tuple[np.ndarray, np.ndarray],
) -> None:
    """`convolution.analyse` for a range of groups, counted through all samples."""
    mix_in, filters, mix_out, sources, targets, taps, n_rows, pitch, mixed_pitch, chunk = transform
    mixed, values = scratch
    height, n_mixtures = mix_out.shape
    lanes, per_sample = lanes_of(buffer), -(-n_rows // height)
    per_row, strip_pitch = len(layout.starts) // n_rows, (STRIP + 1) * lanes
    mixtures = np.arange(n_mixtures) * (len(mixed) // n_mixtures)
    stages, columns = np.arange(n_mixtures) * strip_pitch, np.arange(STRIP) * lanes
    # An atom's output rows overwrite the mixtures of the atom before it, which are done with.
    atoms = np.arange(1, len(betas) + 1) * (n_mixtures * strip_pitch)
    outputs = atoms - atoms[0]
    rows, starts = np.empty(n_mixtures, np.intp), np.empty(STRIP, np.intp)
    table = np.empty((3, height * STRIP), np.intp)
    for first_group in range(groups[0], groups[1], chunk):
        n_groups = min(chunk, groups[1] - first_group)
        for group in range(n_groups):
            sample, own = divmod(first_group + group, per_sample)
            for i in range(n_mixtures):
                row = min(own * height + i, n_rows + n_mixtures - height - 1)
                rows[i] = sample * layout.sample_size + row * pitch
            out = (mixed[group * mixed_pitch :], mixtures, targets)
            multiply(out, mix_in, (buffer, rows, sources), np.bool_(False))

        for first in range(0, n_groups * per_row, STRIP):
            n_real = min(STRIP, n_groups * per_row - first)
            width = -(-n_real // TILE_WIDTH) * TILE_WIDTH
            for j in range(width):
                group, vector = divmod(first + min(j, n_real - 1), per_row)
                starts[j] = group * mixed_pitch + layout.starts[vector]
            for i in range(n_mixtures):
                patches = (mixed[mixtures[i] :], taps, starts[:width])
                multiply(
                    (values[stages[i] :], atoms, columns), filters[i], patches, np.bool_(False)
                )
            for k in range(len(betas)):
                strips = (values[atoms[k] :], stages, columns[:width])
                multiply((values[outputs[k] :], stages, columns), mix_out, strips, np.bool_(False))

            n_written = 0
            for group in range(first // per_row, (first + n_real - 1) // per_row + 1):
                sample, own = divmod(first_group + group, per_sample)
                for i in range(min(height, n_rows - own * height)):
                    row_start = (own * height + i - group) * per_row
                    for j in range(
                        max(first, group * per_row), min(first + n_real, (group + 1) * per_row)
                    ):
                        table[0, n_written] = stages[i] + columns[j - first]
                        table[1, n_written] = layout.counts[row_start + j]
                        table[2, n_written] = sample * sample_codes + layout.places[row_start + j]
                        n_written += 1
            counts, places = table[1, :n_written], table[2, :n_written]
            write_strip(
                (values, outputs, table[0]), maps, layout.map_size, counts, places, betas, kind
            )
