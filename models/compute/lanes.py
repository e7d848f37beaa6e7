"""More SIMD primitives, for walking along rows whose length is no multiple of the lanes.

As in `simd`, results are the same on every processor, and indexes count elements of the flattened
array. A `count` is how many elements are left in the row: lanes past it touch no memory.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from shardscore.array_type import Array
from shardscore.models.compute.jit import inline
from shardscore.models.compute.simd import (
    I32,
    Vector,
    broadcast,
    call,
    count_bits,
    instruction,
    maximum,
    read,
    smallest,
)

VECTOR_BYTES = 64
PREFETCH_BYTES = 4096
"""How far ahead to ask for memory that is read in order."""
I64 = ir.IntType(64)

_FLOATS = {types.float32: ir.FloatType(), types.float64: ir.DoubleType()}
# ln 2 in two parts. The first is short, so its product with any exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = -2.121944400546905827679e-4


def lanes_before(builder: Any, count: Any, lanes: int) -> Any:
    """A mask of the first `count` lanes."""
    numbers = ir.VectorType(I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, broadcast(builder, builder.trunc(count, I32), lanes))


def _masked(builder: Any, verb: str, kind: Any, pointer: Any, index: Any, count: Any) -> Any:
    """The name of a masked load or store, and its address, alignment and mask."""
    element = kind.element
    name = "f16" if isinstance(element, ir.HalfType) else element.intrinsic_name
    address = builder.bitcast(builder.gep(pointer, [index]), kind.as_pointer())
    mask = lanes_before(builder, count, kind.count)
    return f"llvm.masked.{verb}.v{kind.count}{name}.p0", (address, I32(1), mask)


def read_features(builder: Any, dtype: Any, pointer: Any, index: Any, count: Any, into: Any) -> Any:
    """Values of any feature dtype as a vector of the float type `into`, with zeros past `count`."""
    floats = _FLOATS | {types.uint16: ir.HalfType()}  # See `simd.loadable`.
    kind = ir.VectorType(floats.get(dtype) or ir.IntType(dtype.bitwidth), into.count)
    is_whole = builder.icmp_signed(">=", count, count.type(into.count))
    with builder.if_else(is_whole, likely=True) as (if_whole, if_partial):
        with if_whole:
            whole = read(builder, pointer, index, kind)
            whole_block = builder.block
        with if_partial:
            name, place = _masked(builder, "load", kind, pointer, index, count)
            partial = call(builder, name, kind, *place, kind(None))
            partial_block = builder.block
    values = builder.phi(kind)
    values.add_incoming(whole, whole_block)
    values.add_incoming(partial, partial_block)
    if dtype not in floats:
        return (builder.sitofp if dtype.signed else builder.uitofp)(values, into)
    return (builder.fptrunc if dtype == types.float64 else builder.fpext)(values, into)


def vector_type(dtype: Any, lanes: int | None = None) -> Any:
    return ir.VectorType(_FLOATS[dtype], lanes or Vector(dtype).lanes)


def _constant(kind: Any, value: float) -> Any:
    return kind([value] * kind.count)


@instruction(lambda array, index, count, like: Vector(like.dtype))
def load_scores(builder: Any, kinds: Any, array: Any, index: Any, count: Any, like: Any) -> Any:
    """A vector of the dtype of the array `like`, with minus infinity past `count`."""
    kind = vector_type(kinds[3].dtype)
    values = read_features(builder, kinds[0].dtype, array, index, count, kind)
    inside = lanes_before(builder, count, kind.count)
    return builder.select(inside, values, _constant(kind, -math.inf))


@instruction(lambda array, index, count, vector: types.none)
def store_part(builder: Any, kinds: Any, array: Any, index: Any, count: Any, vector: Any) -> None:
    name, place = _masked(builder, "store", vector.type, array, index, count)
    call(builder, name, ir.VoidType(), vector, *place)


@instruction(lambda like, value: Vector(like.dtype))
def filled(builder: Any, kinds: Any, like: Any, value: Any) -> Any:
    """A vector of the dtype of the array `like`, with one float in every lane."""
    kind = vector_type(kinds[0].dtype)
    resize = builder.fptrunc if kinds[1] == types.float64 else builder.fpext
    return broadcast(builder, resize(value, kind.element), kind.count)


@instruction(lambda vector, lane: vector)
def zero_lane(builder: Any, kinds: Any, vector: Any, lane: Any) -> Any:
    """The vector with a zero in one lane, or unchanged if it has no such lane."""
    lanes = vector.type.count
    numbers = ir.VectorType(I32, lanes)(list(range(lanes)))
    chosen = builder.icmp_signed("==", numbers, broadcast(builder, builder.trunc(lane, I32), lanes))
    return builder.select(chosen, vector.type(None), vector)


@instruction(lambda vector, limit: types.int64)
def at_least(builder: Any, kinds: Any, vector: Any, limit: Any) -> Any:
    """A bit for each lane that reaches the limit."""
    lanes = vector.type.count
    passed = builder.fcmp_ordered(">=", vector, broadcast(builder, limit, lanes))
    return builder.zext(builder.bitcast(passed, ir.IntType(lanes)), I64)


@instruction(lambda vector: vector)
def exponential(builder: Any, kinds: Any, vector: Any) -> Any:
    """e^x for x <= 0, as 2^n e^r with Taylor's series for e^r. What nears underflow becomes 0."""
    kind = vector.type
    dtype = kinds[0].dtype
    degree, lowest = (12, -708.0) if dtype == types.float64 else (7, -60.0)
    limits = np.finfo(dtype.name)
    # Adding this rounds to a whole number n, and leaves the exponent field of 2^n in the low bits.
    rounder = _constant(kind, 1.5 * 2.0**limits.nmant + (limits.maxexp - 1))
    rounded = builder.fadd(builder.fmul(vector, _constant(kind, 1 / math.log(2))), rounder)
    whole = builder.fsub(rounded, rounder)
    rest = vector
    for part in (_LN2_HIGH, _LN2_LOW):
        rest = builder.fsub(rest, builder.fmul(whole, _constant(kind, part)))
    terms = [_constant(kind, 1 / math.factorial(term)) for term in range(degree + 1)]
    while len(terms) > 1:  # Estrin's scheme: the pairs do not wait for each other.
        pairs = zip(terms[::2], terms[1::2], strict=False)
        joined = [builder.fadd(low, builder.fmul(high, rest)) for low, high in pairs]
        terms = joined + terms[2 * len(joined) :]
        rest = builder.fmul(rest, rest)
    bits = ir.VectorType(ir.IntType(dtype.bitwidth), kind.count)
    power = builder.shl(builder.bitcast(rounded, bits), _constant(bits, limits.nmant))
    result = builder.fmul(terms[0], builder.bitcast(power, kind))
    vanishes = builder.fcmp_ordered("<", vector, _constant(kind, lowest))
    return builder.select(vanishes, kind(None), result)


@inline
def greatest_score(scores: Array, start: int, count: int, like: Array) -> Any:
    """The greatest of `count` scores from `start` on, in the dtype of `like`."""
    tops = filled(like, -np.inf)
    for at in range(0, count, VECTOR_BYTES // like.itemsize):
        tops = maximum(tops, load_scores(scores, start + at, count - at, like))
    return -smallest(filled(like, 0.0) - tops)


@inline
def count_reaching(scores: Array, start: int, count: int, like: Array, limit: Any) -> int:
    """How many of `count` scores from `start` on are at least `limit`, which has `like`'s dtype."""
    found = 0
    for at in range(0, count, VECTOR_BYTES // like.itemsize):
        found += count_bits(at_least(load_scores(scores, start + at, count - at, like), limit))
    return found
