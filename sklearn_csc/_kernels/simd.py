"""A vector of floats as a numba value, which LLVM lowers for any CPU.

Plain loops vectorise at lucky widths only. Vectors support ``+ - * /``, unary minus and ``abs``;
a scalar operand is cast to the vector's dtype, so float32 stays float32. Arrays are C-contiguous
and indexed flat, whatever their shape.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from .jit import VECTOR_BYTES

_INT32 = ir.IntType(32)


class Vector(types.Type):
    """The numba type of ``lanes`` floats."""

    def __init__(self, dtype: Any, n_bytes: int = VECTOR_BYTES) -> None:
        self.dtype = dtype
        self.lanes = 8 * n_bytes // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {self.lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


class Memory:
    """Emits reads and writes of one array, checked under ``NUMBA_BOUNDSCHECK=1``."""

    def __init__(self, context: Any, builder: Any, array_type: Any, array: Any) -> None:
        self.context, self.builder = context, builder
        self.array = context.make_array(array_type)(context, builder, array)

    def _pointer(self, index: Any, lanes: int) -> Any:
        if self.context.enable_boundscheck:
            for end in (index, self.builder.add(index, index.type(lanes - 1))):
                cgutils.do_boundscheck(self.context, self.builder, end, self.array.nitems)
        return self.builder.gep(self.array.data, [index])

    def item(self, index: Any, skip: int = 0) -> Any:
        return self.builder.load(self._pointer(self.builder.add(index, index.type(skip)), 1))

    def set_item(self, index: Any, value: Any) -> None:
        self.builder.store(value, self._pointer(index, 1))

    def load(self, index: Any, vector: Any) -> Any:
        pointer = self.builder.bitcast(self._pointer(index, vector.count), vector.as_pointer())
        return self.builder.load(pointer, align=1)

    def store(self, index: Any, value: Any) -> None:
        pointer = self._pointer(index, value.type.count)
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)


def emit_splat(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _INT32(0))
    return builder.shuffle_vector(single, single, ir.VectorType(_INT32, lanes)(None))


def emit_add(builder: Any, a: Any, b: Any) -> Any:
    return builder.fadd(a, b, flags=["contract"])


def emit_multiply(builder: Any, a: Any, b: Any) -> Any:
    return builder.fmul(a, b, flags=["contract"])


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _pick(builder: Any, vector: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(lanes))(lanes))


def emit_reduce(builder: Any, vector: Any, combine: Callable[..., Any] = emit_add) -> Any:
    while (half := vector.type.count // 2) > 0:
        halves = (_pick(builder, vector, list(range(i, i + half))) for i in (0, half))
        vector = combine(builder, *halves)
    return builder.extract_element(vector, _INT32(0))


def _emit_call(builder: Any, name: str, vector: Any) -> Any:
    bits = 32 if isinstance(vector.type.element, ir.FloatType) else 64
    signature = ir.FunctionType(vector.type, [vector.type])
    name = f"llvm.{name}.v{vector.type.count}f{bits}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), [vector])


def _lanewise(emit: Callable[..., Any], *operands: Any, reduces: bool = False) -> Any:
    """Type an operation on vectors, with its scalar operands spread over the lanes."""
    vector = next((operand for operand in operands if isinstance(operand, Vector)), None)
    if vector is None:
        return None

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vectors = [
            value
            if isinstance(kind, Vector)
            else emit_splat(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return emit(builder, *vectors)

    return (vector.dtype if reduces else vector)(*operands), generate


def _unary(emit: Callable[..., Any], reduces: bool = False) -> Any:
    return intrinsic(lambda typing, a: _lanewise(emit, a, reduces=reduces))


def _binary(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda typing, a, b: _lanewise(emit, a, b))


def _overload_unary(symbol: Any, emit: Callable[..., Any]) -> None:
    operation = _unary(emit)
    overload(symbol)(lambda a: (lambda a: operation(a)) if isinstance(a, Vector) else None)


def _overload_binary(symbols: tuple[Any, ...], emit: Callable[..., Any]) -> None:
    operation = _binary(emit)

    def choose(a, b):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202 (numba compares them)
        if isinstance(a, Vector) or isinstance(b, Vector):
            return lambda a, b: operation(a, b)

    for symbol in symbols:
        overload(symbol)(choose)


_overload_unary(operator.neg, lambda builder, a: builder.fneg(a))
_overload_unary(abs, lambda builder, a: _emit_call(builder, "fabs", a))
_overload_binary((operator.add, operator.iadd), emit_add)
_overload_binary((operator.mul, operator.imul), emit_multiply)
_overload_binary((operator.sub, operator.isub), lambda b, x, y: b.fsub(x, y, flags=["contract"]))
_overload_binary((operator.truediv,), lambda builder, a, b: builder.fdiv(a, b))

sqrt = _unary(lambda builder, a: _emit_call(builder, "sqrt", a))
log = _unary(lambda builder, a: _emit_call(builder, "log", a))
maximum = _binary(_emit_maximum)
total = _unary(emit_reduce, reduces=True)
largest = _unary(lambda builder, a: emit_reduce(builder, a, _emit_maximum), reduces=True)


@intrinsic
def where_greater(typing: Any, a: Any, b: Any, yes: Any, no: Any) -> Any:
    """``yes`` in the lanes where ``a > b``, and ``no`` in the others."""
    return _lanewise(lambda ir, a, b, *c: ir.select(ir.fcmp_ordered(">", a, b), *c), a, b, yes, no)


@intrinsic
def keep_first(typing: Any, vector: Any, count: Any) -> Any:
    """Zero all lanes but the first ``count``."""

    def emit(builder: Any, vector: Any, count: Any) -> Any:
        numbers = vector.type([float(lane) for lane in range(vector.type.count)])
        return builder.select(builder.fcmp_ordered("<", numbers, count), vector, vector.type(None))

    return _lanewise(emit, vector, count)


@intrinsic
def lanes_of(typing: Any, array: Any) -> Any:
    """The number of lanes in a vector of this array's dtype, as a constant."""
    lanes = Vector(array.dtype).lanes
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, lanes)


@intrinsic
def splat(typing: Any, array: Any, scalar: Any) -> Any:
    """A vector of this array's dtype with ``scalar`` in every lane."""
    vector = Vector(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value = context.cast(builder, values[1], signature.args[1], vector.dtype)
        return emit_splat(builder, value, vector.lanes)

    return vector(array, scalar), generate


def _typed_load(signature: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = Memory(context, builder, signature.args[0], values[0])
        return memory.load(values[1], context.get_value_type(signature.return_type))

    return (signature, generate) if signature.args[0].layout == "C" else None


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    """The vector that starts at a flat index."""
    return _typed_load(Vector(array.dtype)(array, types.intp))


@intrinsic
def load_narrow(typing: Any, array: Any, index: Any, width: Any) -> Any:
    """`load`, with as many lanes as the tuple ``width`` has entries."""
    vector = Vector(array.dtype, len(width) * array.dtype.bitwidth // 8)
    return _typed_load(vector(array, types.intp, width))


@intrinsic
def store(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector at a flat index."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        Memory(context, builder, array, values[0]).store(values[1], values[2])

    fits = array.layout == "C" and array.dtype == vector.dtype
    return (types.void(array, types.intp, vector), generate) if fits else None


@intrinsic
def load_doubled(typing: Any, array: Any, index: Any) -> Any:
    """The vector that holds each value twice, from a flat index on."""
    vector = Vector(array.dtype)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        half = ir.VectorType(context.get_value_type(array.dtype), vector.lanes // 2)
        loaded = Memory(context, builder, array, values[0]).load(values[1], half)
        return _pick(builder, loaded, [lane // 2 for lane in range(vector.lanes)])

    return vector(array, types.intp), generate


@intrinsic
def add_pairs(typing: Any, array: Any, index: Any, vector: Any) -> Any:
    """The adjoint of `load_doubled`: add the sum of each pair of lanes to the array."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        memory = Memory(context, builder, array, values[0])
        even, odd = (_pick(builder, values[2], list(range(i, vector.lanes, 2))) for i in (0, 1))
        sums = builder.fadd(even, odd)
        memory.store(values[1], builder.fadd(memory.load(values[1], sums.type), sums))

    return types.void(array, types.intp, vector), generate


def n_lanes(dtype: np.dtype) -> int:
    """The number of lanes in a vector of ``dtype``."""
    return VECTOR_BYTES // dtype.itemsize


def aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that start on a vector boundary, so that no vector straddles two cache lines."""
    size = math.prod(shape)
    memory = np.zeros(size + n_lanes(dtype), dtype)
    skip = -memory.ctypes.data % VECTOR_BYTES // dtype.itemsize
    return memory[skip : skip + size].reshape(shape)
