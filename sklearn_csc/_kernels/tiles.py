"""Register-sized tiles of a matrix product whose operands are addressed by tables of offsets.

An operand is ``(array, rows, columns)``: its vector ``(i, j)`` starts at the flat index
``rows[i] + columns[j]``. With taps as rows and positions as columns, a signal is its own patch
matrix, so a convolution needs no gathered copy of the patches, as BLAS would.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .jit import VECTOR_BYTES
from .simd import Memory, Vector, emit_add, emit_multiply, emit_reduce, emit_splat

# The accumulators fill three quarters of the registers: 32 with AVX-512, else 16.
TILE_HEIGHT = 8 if VECTOR_BYTES == 64 else 4
TILE_WIDTH = 3


def _unpack(context: Any, builder: Any, operand_type: Any, operand: Any) -> list[Memory]:
    parts = zip(operand_type, cgutils.unpack_tuple(builder, operand), strict=True)
    return [Memory(context, builder, kind, part) for kind, part in parts]


def _accumulate(builder: Any, sums: list[list[Any]], lefts: Any, rights: list[Any]) -> None:
    for row, left in zip(sums, lefts, strict=True):
        for cell, right in zip(row, rights, strict=True):
            product = emit_multiply(builder, left, right)
            builder.store(emit_add(builder, builder.load(cell), product), cell)


def _zero_sums(builder: Any, vector: Any, height: int, width: int) -> list[list[Any]]:
    return [
        [cgutils.alloca_once_value(builder, vector(None)) for _ in range(width)]
        for _ in range(height)
    ]


def product_tile(height: int) -> Any:
    """Make ``tile(out, matrix, right, i, j, add)``: ``out (+)= matrix @ right`` from ``(i, j)``."""

    def tile(typing: Any, out: Any, matrix: Any, right: Any, i: Any, j: Any, add: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            target, target_rows, target_columns = _unpack(context, builder, out, values[0])
            weights = Memory(context, builder, matrix, values[1])
            source, source_rows, source_columns = _unpack(context, builder, right, values[2])
            i, j, add = values[3:]
            vector = context.get_value_type(Vector(matrix.dtype))
            depth = source_rows.array.nitems
            sums = _zero_sums(builder, vector, height, TILE_WIDTH)
            columns = [source_columns.item(j, step) for step in range(TILE_WIDTH)]
            rows = [builder.mul(builder.add(i, i.type(step)), depth) for step in range(height)]
            with cgutils.for_range(builder, depth) as loop:
                offset = source_rows.item(loop.index)
                rights = [source.load(builder.add(offset, column), vector) for column in columns]
                scalars = (weights.item(builder.add(row, loop.index)) for row in rows)
                lefts = (emit_splat(builder, scalar, vector.count) for scalar in scalars)
                _accumulate(builder, sums, lefts, rights)
            columns = [target_columns.item(j, step) for step in range(TILE_WIDTH)]
            cells = [
                (builder.add(target_rows.item(i, step), column), builder.load(sums[step][place]))
                for step in range(height)
                for place, column in enumerate(columns)
            ]
            with builder.if_else(add) as (adding, setting):
                with adding:
                    for index, value in cells:
                        target.store(index, builder.fadd(target.load(index, vector), value))
                with setting:
                    for index, value in cells:
                        target.store(index, value)

        return types.void(out, matrix, right, types.intp, types.intp, types.boolean), generate

    return intrinsic(tile)


def outer_tile(height: int, width: int) -> Any:
    """Make ``tile(matrix, left, right, i, j)``: ``matrix += left @ right.T`` from ``(i, j)``."""

    def tile(typing: Any, matrix: Any, left: Any, right: Any, i: Any, j: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            target = Memory(context, builder, matrix, values[0])
            first, first_rows, first_columns = _unpack(context, builder, left, values[1])
            second, second_rows, second_columns = _unpack(context, builder, right, values[2])
            i, j = values[3:]
            vector = context.get_value_type(Vector(matrix.dtype))
            sums = _zero_sums(builder, vector, height, width)
            tops = [first_rows.item(i, step) for step in range(height)]
            sides = [second_rows.item(j, step) for step in range(width)]
            with cgutils.for_range(builder, first_columns.array.nitems) as loop:
                a, b = first_columns.item(loop.index), second_columns.item(loop.index)
                rights = [second.load(builder.add(row, b), vector) for row in sides]
                lefts = (first.load(builder.add(row, a), vector) for row in tops)
                _accumulate(builder, sums, lefts, rights)
            for step, row in enumerate(sums):
                start = builder.mul(builder.add(i, i.type(step)), second_rows.array.nitems)
                for place, cell in enumerate(row):
                    index = builder.add(builder.add(start, j), j.type(place))
                    value = emit_reduce(builder, builder.load(cell))
                    target.set_item(index, builder.fadd(target.item(index), value))

        return types.void(matrix, left, right, types.intp, types.intp), generate

    return intrinsic(tile)
