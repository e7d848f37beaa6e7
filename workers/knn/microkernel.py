"""The register-tiled inner loop of the flat screens, emitted as LLVM IR for the processor at hand.

One call compares QUERIES sketches with a tile of TILE training sketches. A tile is stored word by
word (word 0 of all its rows, then word 1, ...), so that each vector lane belongs to one row and no
horizontal sum is needed. For each pair it writes

    score = base[row] - slope[query] * error[row] - step[query] * step[row] * product

and it returns a bit for each query that has a score at or under its bound.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from shardscore.workers.vectors import (
    I32,
    broadcast,
    call,
    call_lanewise,
    instruction,
    lanes_at_most,
    processor_features,
    read,
    shuffle,
    write,
)

TILE = 64
QUERIES = 4
BYTE_DOT, BYTE_L1, FLOAT_DOT, FLOAT_L1 = range(4)
WORD_BYTES = {BYTE_DOT: 4, BYTE_L1: 8, FLOAT_DOT: 4, FLOAT_L1: 4}

_FEATURES = processor_features()
_AVX512 = "avx512bw" in _FEATURES
_AVX2 = "avx2" in _FEATURES
_VNNI = ("avx512vnni" if _AVX512 else "avxvnni") in _FEATURES
_BYTES = 64 if _AVX512 else 32
_VECTORS = 4 if _AVX512 else 2  # QUERIES times this many accumulators must fit the registers.

FORM = "avx512" if _AVX512 else "avx2" if _AVX2 else "portable"
QUERY_LEVELS = 63 if _AVX2 and not _VNNI else 127
"""The largest query code. `pmaddubsw` saturates at 16 bits, which 2 * 255 * 63 stays under."""

_I8, _I16, _I64, _F32 = ir.IntType(8), ir.IntType(16), ir.IntType(64), ir.FloatType()


def _vector(element: Any, bits: int) -> Any:
    return ir.VectorType(element, _BYTES * 8 // bits)


def _add_adjacent(builder: Any, values: Any, group: int) -> Any:
    while group > 1:
        lanes = values.type.count
        even, odd = (shuffle(builder, values, values, range(at, lanes, 2)) for at in (0, 1))
        values, group = builder.add(even, odd), group // 2
    return values


def _byte_dot(builder: Any, sums: Any, rows: Any, query: Any) -> Any:
    """Unsigned row bytes times signed query bytes, four to a lane."""
    if _VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{_BYTES * 8}"
        words = (builder.bitcast(value, sums.type) for value in (rows, query))
        return call(builder, name, sums.type, sums, *words)
    if _AVX2:
        first, second = (
            ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
            if _AVX512
            else ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
        )
        pairs = call(builder, f"llvm.x86.{first}", _vector(_I16, 16), rows, query)
        ones = pairs.type([1] * pairs.type.count)
        return builder.add(sums, call(builder, f"llvm.x86.{second}", sums.type, pairs, ones))
    # Even and odd bytes as 16-bit lanes: a form that both SSE2 and NEON multiply and widen well.
    shorts, wide = _vector(_I16, 16), _vector(I32, 16)
    eight = shorts([8] * shorts.count)
    rows, query = builder.bitcast(rows, shorts), builder.bitcast(query, shorts)
    for row, code in ((builder.shl(rows, eight), builder.shl(query, eight)), (rows, query)):
        products = builder.mul(
            builder.sext(builder.lshr(row, eight), wide),
            builder.sext(builder.ashr(code, eight), wide),
        )
        sums = builder.add(sums, _add_adjacent(builder, products, 2))
    return sums


def _byte_l1(builder: Any, sums: Any, rows: Any, query: Any) -> Any:
    """Absolute differences of unsigned bytes, eight to a lane."""
    if _AVX2:
        name = "llvm.x86.avx512.psad.bw.512" if _AVX512 else "llvm.x86.avx2.psad.bw"
        return builder.add(sums, call(builder, name, sums.type, rows, query))
    gaps = builder.sub(*(call_lanewise(builder, name, rows, query) for name in ("umax", "umin")))
    for bits in (16, 32, 64):
        kind = _vector(ir.IntType(bits), bits)
        pairs = builder.bitcast(gaps, kind)
        low = builder.and_(pairs, kind([2 ** (bits // 2) - 1] * kind.count))
        gaps = builder.add(low, builder.lshr(pairs, kind([bits // 2] * kind.count)))
    return builder.add(sums, gaps)


def _float_dot(builder: Any, sums: Any, rows: Any, query: Any) -> Any:
    floats = (builder.bitcast(value, sums.type) for value in (rows, query))
    return call_lanewise(builder, "fmuladd", *floats, sums)


def _float_l1(builder: Any, sums: Any, rows: Any, query: Any) -> Any:
    gaps = builder.fsub(*(builder.bitcast(value, sums.type) for value in (rows, query)))
    return builder.fadd(sums, call_lanewise(builder, "fabs", gaps))


def _join(builder: Any, vectors: list[Any]) -> Any:
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [shuffle(builder, a, b, range(2 * a.type.count)) for a, b in pairs]
    return vectors[0]


def _generate(accumulate: Callable[..., Any], sum_type: Any, word_bytes: int) -> Any:
    word_type, all_bytes = ir.IntType(8 * word_bytes), _vector(_I8, 8)
    lanes = _BYTES // word_bytes
    rows_at_once = lanes * _VECTORS
    floats = ir.VectorType(_F32, rows_at_once)

    def compare(
        builder: Any,
        kinds: Any,
        tile: Any,
        terms: Any,
        width: Any,
        queries: Any,
        query_terms: Any,
        scores: Any,
    ) -> Any:
        def at(base: Any, offset: int) -> Any:
            return builder.add(base, _I64(offset))

        def query_term(query: int, term: int, kind: Any = _F32) -> Any:
            return read(builder, query_terms, _I64(4 * query + term), kind)

        hits = cgutils.alloca_once_value(builder, _I64(0))
        sums = [
            [cgutils.alloca_once(builder, sum_type) for _ in range(_VECTORS)]
            for _ in range(QUERIES)
        ]
        with cgutils.for_range(builder, _I64(TILE // rows_at_once)) as part:
            first_row = builder.mul(part.index, _I64(rows_at_once))
            first_byte = builder.mul(first_row, _I64(word_bytes))
            for query in range(QUERIES):
                start = sum_type(None)
                if accumulate is _byte_dot:
                    start = broadcast(builder, query_term(query, 3, I32), lanes)
                for slot in sums[query]:
                    builder.store(start, slot)
            with cgutils.for_range(builder, builder.udiv(width, _I64(word_bytes))) as word:
                offset = builder.mul(word.index, _I64(word_bytes))
                base = builder.add(builder.mul(offset, _I64(TILE)), first_byte)
                rows = [
                    read(builder, tile, at(base, index * _BYTES), all_bytes)
                    for index in range(_VECTORS)
                ]
                for query in range(QUERIES):
                    place = builder.add(builder.mul(width, _I64(query)), offset)
                    code = broadcast(builder, read(builder, queries, place, word_type), lanes)
                    code = builder.bitcast(code, all_bytes)
                    for slot, row in zip(sums[query], rows, strict=True):
                        builder.store(accumulate(builder, builder.load(slot), row, code), slot)
            for query in range(QUERIES):
                step, base, error = (
                    read(builder, terms, at(first_row, term * TILE), floats) for term in range(3)
                )
                product = _join(builder, [builder.load(slot) for slot in sums[query]])
                if sum_type.element == _I64:
                    product = builder.trunc(product, ir.VectorType(I32, rows_at_once))
                if sum_type.element != _F32:
                    product = builder.sitofp(product, floats)
                score = base
                for term, factor in ((1, error), (0, builder.fmul(step, product))):
                    weight = broadcast(builder, builder.fneg(query_term(query, term)), rows_at_once)
                    score = call_lanewise(builder, "fmuladd", weight, factor, score)
                write(builder, scores, at(first_row, query * TILE), score)
                while (half := score.type.count // 2) >= _BYTES // 4:
                    low, high = (
                        shuffle(builder, score, score, range(start, start + half))
                        for start in (0, half)
                    )
                    score = builder.select(builder.fcmp_ordered("<", low, high), low, high)
                passed = lanes_at_most(builder, score, query_term(query, 2))
                hit = builder.zext(builder.icmp_unsigned("!=", passed, _I64(0)), _I64)
                builder.store(builder.or_(builder.load(hits), builder.shl(hit, _I64(query))), hits)
        return builder.load(hits)

    return instruction(lambda *kinds: types.int64)(compare)


compare_byte_dot = _generate(_byte_dot, _vector(I32, 32), WORD_BYTES[BYTE_DOT])
compare_byte_l1 = _generate(_byte_l1, _vector(_I64, 64), WORD_BYTES[BYTE_L1])
compare_float_dot = _generate(_float_dot, _vector(_F32, 32), WORD_BYTES[FLOAT_DOT])
compare_float_l1 = _generate(_float_l1, _vector(_F32, 32), WORD_BYTES[FLOAT_L1])
