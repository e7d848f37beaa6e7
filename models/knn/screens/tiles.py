"""Training sketches in the microkernel's layout, and the kernel that compares queries with them.

A query meets a tile's box first, then its coarsest sketches, and each finer level only while some
row of the tile is still within its bound. Tiles are the outer loop, so a tile stays in the
first-level cache while up to a thousand queries meet it.
"""

from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute import simd
from shardscore.models.compute.jit import inline, kernel
from shardscore.models.compute.resources import Resources
from shardscore.models.compute.simd_bytes import count_from, matching_bytes, store_chosen
from shardscore.models.knn.exact import ScaledRows
from shardscore.models.knn.screens import microkernel as micro
from shardscore.models.knn.screens.candidates import (
    ESTIMATE,
    GIVEN_UP,
    ROW,
    ROW_ERROR,
    SCORE,
    Candidates,
    QueryBatch,
    bet_on_estimates,
    radius,
)
from shardscore.models.knn.screens.centring import FLOOR, SLACK, aligned
from shardscore.models.knn.screens.microkernel import (
    BASE,
    BOUND,
    ERROR,
    QUERIES,
    RESIDUAL,
    SLOPE,
    TILE,
)
from shardscore.models.knn.screens.sketch import Codes, Sketch, padded

CHUNK_VALUES = 2**18
"""Coordinates that are encoded at once, so that they stay in the cache."""
SPARE_CANDIDATES = TILE + 16
"""The room that a query needs for one more tile."""
_RESIDUAL_WEIGHT = 1.25  # What two sketches leave out is about at right angles. This errs high.


class Tiles(NamedTuple):
    codes: Array
    """uint8 (tiles, bytes of a tile)."""
    terms: Array
    """float32 (tiles, levels, 4, TILE)."""
    rows: Array
    boxes: Array
    """float32 (tiles, 2, axes): the least and greatest values along the leading axes, if any."""


class Visits(NamedTuple):
    """Which queries are to meet which tiles, and when."""

    turns: Array
    """uint8 (tiles, queries padded to 16): the turn in which each pair meets."""
    leading: Array
    """float32 (axes, padded queries): the queries along the axes of the tiles' boxes."""
    leading_error: Array
    leading_stretch: float

    @classmethod
    def all_at_once(cls, tiles: int, queries: int) -> "Visits":
        lanes = padded(queries)
        turns = np.zeros((tiles, lanes), np.uint8)
        leading = np.empty((0, lanes), np.float32)
        return cls(turns, leading, np.zeros(queries), 0.0)


def row_bases(terms: Array) -> Array:
    """The BASE that the microkernel reads for training rows under L2."""
    squares = terms[..., BASE].astype(np.float64)
    errors = terms[..., ERROR].astype(np.float64)
    return np.asarray(squares * (1 - SLACK) - errors * errors)


def empty_tiles(sketch: Sketch, rows: Array) -> Tiles:
    count = -(-len(rows) // TILE)
    codes = aligned((count, TILE * sketch.row_bytes), np.uint8)
    terms = aligned((count, len(sketch.levels), 4, TILE), np.float32)
    return Tiles(codes, terms, rows, np.empty((count, 2, 0), np.float32))


def fill_tiles(sketch: Sketch, encoded: Codes, tiles: Tiles, first_tile: int) -> None:
    if sketch.squared:
        encoded.terms[..., BASE] = row_bases(encoded.terms)
    word = f"u{micro.WORD_BYTES[sketch.operation]}"
    _interleave(encoded.codes.view(word), tiles.codes[first_tile:].view(word))
    terms = encoded.terms.view(np.uint32).reshape(len(encoded.terms), -1)
    _interleave(terms, tiles.terms.view(np.uint32).reshape(len(tiles.terms), -1)[first_tile:])


def pack(training: ScaledRows, sketch: Sketch, rows: Array, resources: Resources) -> Tiles:
    tiles = empty_tiles(sketch, rows)

    def fill(part: slice) -> None:
        chosen = rows[part.start * TILE : part.stop * TILE]
        centred = sketch.centring.coordinates(training, chosen, sketch.input_width)
        fill_tiles(sketch, sketch.encode(*centred), tiles, part.start)

    tiles_at_once = max(1, CHUNK_VALUES // (TILE * (sketch.input_width + 16)))
    resources.map(fill, resources.batches(len(tiles.codes), tiles_at_once, tiles_at_once // 4 + 1))
    return tiles


@kernel
def _interleave(words: Array, tiles: Array) -> None:
    """Store each tile word by word. The last row also fills the rest of the last tile."""
    count, width = words.shape
    for first in range(0, (count + TILE - 1) // TILE * TILE, 8):
        for word in range(width):
            for row in range(first, first + 8):
                value = words[np.uint64(min(row, count - 1)), word]
                tiles[np.uint64(first // TILE), np.uint64(word * TILE + (row & (TILE - 1)))] = value


class TileScan:
    """A batch's passage through tiles, which pauses whenever a query's candidates fill its room."""

    def __init__(self, sketch: Sketch, batch: QueryBatch, found: Candidates, bet_on: int) -> None:
        """With `bet_on` = k, thresholds fall to the k-th least estimate. With 0 they stay."""
        lanes = padded(len(batch.threshold))
        self._state = _State(
            operation=sketch.operation,
            offsets=sketch.offsets,
            bet_on=bet_on,
            next_bet=np.full(lanes, bet_on or 2**62),
            live=np.empty(lanes + 16, np.int32),
            survivors=np.empty(lanes + 16, np.int32),
            box_bounds=np.full(lanes, -np.inf, np.float32),
            scores=aligned((QUERIES, TILE), np.float32),
            met=np.zeros(len(sketch.levels), np.int64),
        )
        self._batch = batch
        self._found = found

    @property
    def met(self) -> Array:
        """How many pairs of a query and a tile have been compared at each level."""
        return self._state.met

    @property
    def is_full(self) -> bool:
        return bool(self._found.counts.max() > self._found.fields.shape[2] - SPARE_CANDIDATES)

    def run(self, tiles: Tiles, order: Array, visits: Visits, turn: int) -> Array:
        """Visit the tiles in the given order, and return those that the pause left."""
        done = _scan(self._state, tiles, order, visits, turn, self._batch, self._found)
        return order[done:]


class _State(NamedTuple):
    operation: int
    offsets: Array
    bet_on: int
    next_bet: Array
    """The count of candidates at which each query's threshold is next lowered."""
    live: Array
    survivors: Array
    box_bounds: Array
    scores: Array
    met: Array


@inline
def _set_box_bound(state: _State, visits: Visits, batch: QueryBatch, query: int) -> None:
    bound = np.inf
    if batch.threshold[query] == GIVEN_UP:
        bound = -np.inf
    elif len(visits.leading):
        reach = radius(batch, query) * visits.leading_stretch + visits.leading_error[query] + FLOOR
        bound = (reach * reach if batch.squared else reach) * (1 + 16 * SLACK)
    state.box_bounds[query] = bound


@inline
def _near_box(
    state: _State, box: Array, turns: Array, visits: Visits, turn: int, squared: bool
) -> int:
    """List the queries whose turn it is and that are within reach of a box, and count them."""
    count = 0
    lanes = len(turns)
    for first in range(0, lanes, 16):
        due = matching_bytes(turns, first, turn)
        if due == 0:
            continue
        sums = simd.splat(np.float32(0))
        for axis in range(box.shape[1]):
            values = simd.load16(visits.leading, axis * lanes + first)
            inside = simd.minimum(
                simd.maximum(values, simd.splat(box[0, axis])), simd.splat(box[1, axis])
            )
            gaps = values - inside
            sums = sums + (gaps * gaps if squared else abs(gaps))
        near = due & simd.at_most(sums, simd.load16(state.box_bounds, first))
        count += store_chosen(state.live, count, count_from(first), near)
    return count


@inline
def _prefetch(state: _State, tiles: Tiles, tile: int, level: int) -> None:
    """Start fetching a tile's terms and first codes. The processor then follows on by itself."""
    codes = tiles.codes[tile, state.offsets[level] * TILE :]
    terms = tiles.terms[tile, level]
    for at in range(0, min(len(codes), 2048), 64):
        simd.prefetch(codes, at)
    for at in range(0, terms.size, 16):
        simd.prefetch(terms, at)


@inline
def _collect(
    state: _State,
    slot: int,
    terms: Array,
    rows: Array,
    batch: QueryBatch,
    query: int,
    found: Candidates,
) -> None:
    """Add the rows of a tile that passed the finest level to a query's candidates."""
    own = batch.terms[query, -1]
    passed = 0
    for lane in range(0, TILE, 16):
        passed |= simd.at_most(simd.load16(state.scores, slot * TILE + lane), own[BOUND]) << lane
    passed &= int(np.int64(~np.uint64(0) >> np.uint64(TILE - len(rows))))
    count = np.uint64(found.counts[query])
    fields = found.fields[query]
    while passed:
        place = np.uint64(simd.lowest_bit(passed))
        passed &= passed - 1
        error = terms[ERROR, place]
        score = state.scores[np.uint64(slot), place] - own[SLOPE] * (1 - SLACK) * error
        estimate = max(score, 0.0)
        if batch.squared:
            left_out = _RESIDUAL_WEIGHT * (own[RESIDUAL] + terms[RESIDUAL, place])
            estimate = np.sqrt(max(score + own[BASE] + error * error + left_out, 0.0))
        fields[SCORE, count] = score
        fields[ROW_ERROR, count] = error
        fields[ESTIMATE, count] = estimate + (error + own[ERROR]) / 2
        found.bits[query, ROW, count] = rows[place]
        count += np.uint64(1)
    found.counts[query] = count


@kernel
def _scan(
    state: _State,
    tiles: Tiles,
    order: Array,
    visits: Visits,
    turn: int,
    batch: QueryBatch,
    found: Candidates,
) -> int:
    levels = len(state.met)
    room = found.fields.shape[2] - SPARE_CANDIDATES
    code_stride = batch.codes.shape[1]
    term_stride = levels * batch.terms.shape[2]
    for query in range(len(batch.threshold)):
        _set_box_bound(state, visits, batch, query)
    # The tiles of the early turns are a query's nearest, where coarse levels rule out little.
    first_level = levels - 1 if turn else 0
    for visit in range(len(order)):
        tile = order[visit]
        full = False
        live = state.live
        survivors = state.survivors
        box, turns = tiles.boxes[tile], visits.turns[tile]
        if batch.squared:  # As a constant, it is not tested in the inner loop.
            count = _near_box(state, box, turns, visits, turn, True)
        else:
            count = _near_box(state, box, turns, visits, turn, False)
        if count:
            _prefetch(state, tiles, order[min(visit + 1, len(order) - 1)], first_level)
        for level in range(first_level, levels):
            if count == 0:
                break
            state.met[level] += count
            if level + 1 < levels and count >= 16:
                _prefetch(state, tiles, tile, level + 1)
            for spare in range(count, count + QUERIES - 1):
                live[spare] = live[count - 1]
            start = state.offsets[level]
            width = state.offsets[level + 1] - state.offsets[level]
            codes = tiles.codes[tile, start * TILE :]
            terms = tiles.terms[tile, level]
            query_codes = batch.codes[0, start:]
            query_terms = batch.terms[0, level]
            finest = level + 1 == levels
            kept = 0
            passed = 0
            for first in range(0, count, QUERIES):
                hits = micro.compare(
                    state.operation, codes, terms, width, live, first,
                    query_codes, code_stride, query_terms, term_stride, state.scores, finest,
                )  # fmt: skip
                hits &= (1 << min(QUERIES, count - first)) - 1
                if not finest:
                    passed |= hits << (first & 15)
                    if first & 15 == 16 - QUERIES or first + QUERIES >= count:
                        kept += store_chosen(
                            survivors, kept, simd.load16(live, first & -16), passed
                        )
                        passed = 0
                    continue
                while hits:
                    slot = simd.lowest_bit(hits)
                    hits &= hits - 1
                    query = live[first + slot]
                    rows = tiles.rows[tile * TILE : (tile + 1) * TILE]
                    _collect(state, slot, terms, rows, batch, query, found)
                    if found.counts[query] >= state.next_bet[query]:
                        bet_on_estimates(batch, query, found, state.bet_on)
                        _set_box_bound(state, visits, batch, query)
                        state.next_bet[query] = max(found.counts[query], state.bet_on) * 3 // 2 + 2
                    full |= found.counts[query] > room
            count, live, survivors = kept, survivors, live
        if full:
            return visit + 1
    return len(order)
