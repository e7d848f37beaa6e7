"""The flat screen: every query's sketch meets every training row's, in stages of growing size.

Rows are dealt to the stages at random. After a stage that has seen a fraction f of them, about
k * f of the true neighbours have been seen, so the threshold can drop to a rank well under k. That
is a bet, not a proof: the few queries that end with fewer than k rows inside their threshold are
searched again without it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.jit import kernel
from shardscore.workers.compute.resources import Resources
from shardscore.workers.compute.simd import at_most, load16, lowest_bit
from shardscore.workers.models.knn.exact import Nearest, Space, points_of
from shardscore.workers.models.knn.screens import microkernel as micro
from shardscore.workers.models.knn.screens.candidates import (
    BOUND,
    Candidates,
    Probes,
    make_probes,
    row_terms,
    settle,
)
from shardscore.workers.models.knn.screens.microkernel import QUERIES, TILE
from shardscore.workers.models.knn.screens.sketch import Sketch, padded

_GROWTH = 4
_LOST_BETS = 0.003  # The chance, at each stage, that a query has to be searched again.
_CAPACITY = 1000  # Candidates for each query. Not a power of two, which would alias in the cache.
_CHUNK_VALUES = 2**17  # Coordinates that are encoded at once, to stay in the core's own cache.


class Block(NamedTuple):
    """Training sketches in the microkernel's layout."""

    codes: Array
    """uint8 (tiles, bytes of a tile)."""
    terms: Array
    """float32 (tiles, 3, TILE)."""
    rows: Array


def aligned(shape: tuple[int, ...], dtype: type) -> Array:
    """An empty array that starts on a cache line; a load across two lines costs double."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


def pack(space: Space, sketch: Sketch, rows: Array, resources: Resources) -> Block:
    tiles = -(-len(rows) // TILE)
    codes = aligned((tiles, TILE * sketch.row_bytes), np.uint8)
    block = Block(codes, aligned((tiles, 3, TILE), np.float32), rows)
    word = f"u{micro.WORD_BYTES[sketch.operation]}"

    def fill(part: slice) -> None:
        count = part.stop - part.start
        chosen = np.resize(rows[part.start * TILE : part.stop * TILE], count * TILE)
        encoded = sketch.encode(points_of(space, chosen))
        words = encoded.codes.view(word).reshape(count, TILE, -1)
        codes[part].view(word).reshape(count, -1, TILE)[:] = words.transpose(0, 2, 1)
        terms = row_terms(encoded, space.squared)
        block.terms[part] = terms.reshape(3, count, TILE).transpose(1, 0, 2)

    tiles_at_once = max(4, _CHUNK_VALUES // (TILE * space.data.shape[1]))
    resources.map(fill, resources.batches(tiles, tiles_at_once))
    return block


class FlatScreen:
    def __init__(
        self,
        space: Space,
        sketch: Sketch,
        rows: Array,
        resources: Resources,
        *,
        room_bytes: int,
        last_resort: bool,
    ) -> None:
        """Sketches that need more than `room_bytes` are made anew for each batch of queries."""
        self._space, self._sketch, self._resources = space, sketch, resources
        self._last_resort = last_resort
        self._ends = [len(rows)]
        while self._ends[0] >= TILE * _GROWTH * 1.5:
            self._ends.insert(0, padded(self._ends[0] // _GROWTH, TILE))
        # Within a stage rows keep their order, so a mapped training set is read front to back.
        stages = np.split(np.random.default_rng(0).permutation(rows), self._ends[:-1])
        self._rows = np.concatenate([np.sort(stage) for stage in stages])
        resident = len(rows) * sketch.row_bytes <= room_bytes
        self._block = pack(space, sketch, self._rows, resources) if resident else None

    def search(self, queries: Space, chosen: Array, nearest: Nearest) -> Array:
        """Fill in `nearest` for the chosen queries, and return those that cost too much here."""
        limits = np.full(len(queries.data), np.inf)
        lost, given_up = self._pass(queries, chosen, nearest, limits, bet=True)
        limits[lost] = nearest.distances[lost, -1]
        return np.concatenate([given_up, self._pass(queries, lost, nearest, limits, bet=False)[1]])

    def _pass(
        self, queries: Space, chosen: Array, nearest: Nearest, limits: Array, *, bet: bool
    ) -> tuple[Array, Array]:
        k, total = nearest.rows.shape[1], len(self._rows)
        ranks = [_safe_rank(k, end / total) if bet else k for end in self._ends]

        def search_batch(part: slice) -> None:
            batch = chosen[part]
            probes = make_probes(self._sketch, points_of(queries, batch), limits[batch])
            found, best = Candidates.empty(len(batch), _CAPACITY), Nearest.empty(len(batch), k)
            for start, end, rank in zip([0, *self._ends], self._ends, ranks, strict=False):
                # An exact distance costs about as much as 20 rows of the float screen.
                budget = total if self._last_resort else 400 + 8 * k + end // 20
                for block in self._blocks(start, end):
                    tile = 0
                    while tile < len(block.codes):
                        tile = scan(self._sketch, block, tile, probes, found)
                        settle(self._space, probes, found, best, rank, budget)
                if (probes.threshold < 0).all():
                    break
            nearest.distances[batch], nearest.rows[batch] = best
            limits[batch] = probes.threshold

        most = 256 if self._block is not None else 2048
        most = max(QUERIES, min(most, 2**22 // queries.data.shape[1]))
        self._resources.map(search_batch, self._resources.batches(len(chosen), most, least=16))
        reached = limits[chosen]
        lost = (reached >= 0) & (nearest.distances[chosen, -1] > reached)
        return chosen[lost], chosen[reached < 0]

    def _blocks(self, start: int, end: int) -> Iterator[Block]:
        if self._block is not None:
            tiles = slice(start // TILE, -(-end // TILE))
            yield Block(self._block.codes[tiles], self._block.terms[tiles], self._rows[start:end])
            return
        size = padded(max(1, 2**22 // self._sketch.row_bytes), TILE)
        for first in range(start, end, size):
            rows = self._rows[first : min(first + size, end)]
            yield pack(self._space, self._sketch, rows, Resources(threads=1))


def _safe_rank(k: int, seen: float) -> int:
    """The least rank that the k - 1 nearest rows are unlikely to fill with a share `seen` seen."""
    if seen >= 1:
        return k
    others, tail = k - 1, 1.0
    for count in range(k):
        ways = math.lgamma(k) - math.lgamma(count + 1) - math.lgamma(k - count)
        tail -= math.exp(ways + count * math.log(seen) + (others - count) * math.log1p(-seen))
        if tail <= _LOST_BETS:
            return count + 1
    return k


def scan(sketch: Sketch, block: Block, first_tile: int, probes: Probes, found: Candidates) -> int:
    """Collect candidates until the block ends or a query's room runs out; return the next tile."""
    scores = aligned((QUERIES, TILE), np.float32)
    return _scan(sketch.operation, block, first_tile, probes.codes, probes.terms, found, scores)


@kernel
def _scan(
    operation: int,
    block: Block,
    first_tile: int,
    codes: Array,
    terms: Array,
    found: Candidates,
    scores: Array,
) -> int:
    width, room = codes.shape[1], found.rows.shape[1] - TILE
    for tile in range(first_tile, len(block.codes)):
        rows, row_terms = block.codes[tile], block.terms[tile]
        real_rows = np.int64(
            ~np.uint64(0) >> np.uint64(max(0, (tile + 1) * TILE - len(block.rows)))
        )
        full = False
        for first in range(0, len(codes), QUERIES):
            these, their = codes[first], terms[first]
            if operation == micro.BYTE_DOT:
                hits = micro.compare_byte_dot(rows, row_terms, width, these, their, scores)
            elif operation == micro.BYTE_L1:
                hits = micro.compare_byte_l1(rows, row_terms, width, these, their, scores)
            elif operation == micro.FLOAT_DOT:
                hits = micro.compare_float_dot(rows, row_terms, width, these, their, scores)
            else:
                hits = micro.compare_float_l1(rows, row_terms, width, these, their, scores)
            while hits:
                slot = lowest_bit(hits)
                hits &= hits - 1
                query, passed = np.uint64(first + slot), 0
                for lane in range(0, TILE, 16):
                    lanes = load16(scores, slot * TILE + lane)
                    passed |= at_most(lanes, terms[query, BOUND]) << lane
                passed &= int(real_rows)
                count = np.uint64(found.counts[query])
                while passed:
                    place = np.uint64(lowest_bit(passed))
                    passed &= passed - 1
                    found.scores[query, count] = scores[np.uint64(slot), place]
                    found.errors[query, count] = row_terms[2, place]
                    found.rows[query, count] = block.rows[np.uint64(tile * TILE) + place]
                    count += np.uint64(1)
                found.counts[query] = count
                full |= found.counts[query] > room
        if full:
            return tile + 1
    return len(block.codes)
