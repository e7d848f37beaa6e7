"""From a screen's candidates to exact neighbours, and from those to a tighter screen.

With t = the query's threshold in sketch units plus its error, a row can be within the threshold
only if its sketch distance is at most t + the row's error. For L2, squaring and expanding gives

    (|row|² - error²) - 2t * error - 2 * query · row  <=  t² - |query|²

which is the microkernel's `score <= bound`, with slope -2t. For L1, the slope is -1 and the
bound is t.
"""

from typing import Any, NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute import simd
from shardscore.models.compute.jit import inline, kernel
from shardscore.models.compute.simd_bytes import store_chosen
from shardscore.models.knn.exact import ScaledRows, distance
from shardscore.models.knn.nearest import Nearest, kth_distance, offer
from shardscore.models.knn.screens.centring import FLOOR, SLACK
from shardscore.models.knn.screens.microkernel import (
    BASE,
    BOUND,
    BYTE_DOT,
    ERROR,
    SLOPE,
    START,
    STEP,
    starts,
)
from shardscore.models.knn.screens.sketch import Codes, Sketch

GIVEN_UP = -1.0
"""The threshold of a query that has cost too much, and is left to another screen."""
SCORE, ROW_ERROR, ESTIMATE, ROW = range(4)
_MOST_BUCKETS = 1024
_FETCHED_BYTES = 8192  # About so much is on its way from memory while a row is measured.


class QueryBatch(NamedTuple):
    """Queries on their way through a screen."""

    codes: Array
    terms: Array
    """float32 (queries, levels, terms): what the microkernel reads."""
    threshold: Array
    """No row whose exact distance is at most this has been ruled out."""
    measured: Array
    """How many exact distances each query has cost."""
    stretch: float
    product_error: float
    squared: bool


class Candidates(NamedTuple):
    """For each query, the rows that passed the screen and await their exact distance."""

    counts: Array
    fields: Array
    """float32 (queries, 4, capacity): SCORE at slope 0, ROW_ERROR, an ESTIMATE of the distance."""
    bits: Array
    """The same memory as int32, for ROW."""

    @classmethod
    def empty(cls, queries: int, capacity: int) -> "Candidates":
        fields = np.empty((queries, 4, capacity), np.float32)
        return cls(np.zeros(queries, np.int64), fields, fields.view(np.int32))


def make_batch(sketch: Sketch, encoded: Codes, threshold: Array) -> QueryBatch:
    count, levels = encoded.terms.shape[:2]
    first_sums = []
    if sketch.operation == BYTE_DOT:
        first_sums = [starts(codes) for codes in np.hsplit(encoded.codes, sketch.offsets[1:-1])]
    words = max((sums.shape[1] for sums in first_sums), default=0)
    terms = np.empty((count, levels, START + words), np.float32)
    terms[:, :, :SLOPE] = encoded.terms
    terms[:, :, STEP] = -2 * terms[:, :, STEP] if sketch.squared else 1
    for level, sums in enumerate(first_sums):
        terms.view(np.int32)[:, level, START : START + sums.shape[1]] = sums
    measured = np.zeros(count, np.int64)
    constants = sketch.stretch, sketch.product_error, sketch.squared
    batch = QueryBatch(encoded.codes, terms, threshold, measured, *constants)
    _set_all_bounds(batch)
    return batch


@inline
def radius(batch: QueryBatch, query: int) -> Any:
    """The query's threshold as a distance, not squared."""
    threshold = batch.threshold[query]
    return np.sqrt(threshold + 1e-300) if batch.squared else threshold  # Squares may underflow.


@inline
def set_bounds(batch: QueryBatch, query: int, first_level: int) -> None:
    """Set the microkernel's slopes and bounds from the query's threshold."""
    stretched = radius(batch, query) * batch.stretch + FLOOR
    for level in range(first_level, batch.terms.shape[1]):
        terms = batch.terms[query, level]
        reach = (stretched + terms[ERROR]) * (1 + SLACK)
        slope = -1.0
        bound = reach
        if batch.threshold[query] == GIVEN_UP:
            bound = -np.inf
        elif reach > 1e18:
            slope = 0.0
            bound = np.inf
        elif batch.squared:
            slope = -2 * (reach + batch.product_error * np.sqrt(terms[BASE]))
            bound = reach * reach - terms[BASE] * (1 - SLACK)
        terms[SLOPE] = slope
        terms[BOUND] = bound


@kernel
def _set_all_bounds(batch: QueryBatch) -> None:
    for query in range(len(batch.threshold)):
        set_bounds(batch, query, 0)


@inline
def _within_bound(fields: Array, index: Any, terms: Array) -> Any:
    score = np.float64(fields[SCORE, index]) + np.float64(terms[SLOPE]) * fields[ROW_ERROR, index]
    return score <= terms[BOUND]


@inline
def bet_on_estimates(batch: QueryBatch, query: int, found: Candidates, k: int) -> None:
    """Lower the threshold to about the k-th least estimate, and drop the candidates beyond it.

    Nothing is measured, so the caller must check in the end that k rows lie within it.
    """
    count = found.counts[query]
    fields = found.fields[query]
    bits = found.bits[query]
    estimates = fields[ESTIMATE]
    negated_peaks = simd.splat(np.float32(0))
    low = np.float32(0)
    for index in range(count, count + 16):
        estimates[np.uint64(index)] = np.nan  # No comparison counts the rest of the last vector.
    for index in range(0, count, 16):
        negated = simd.splat(low) - simd.load16(estimates, index)
        negated_peaks = simd.minimum(negated, negated_peaks)
    high = -simd.smallest(negated_peaks)
    for _ in range(24):
        middle = (low + high) * np.float32(0.5)
        within = 0
        for index in range(0, count, 16):
            within += simd.count_bits(simd.at_most(simd.load16(estimates, index), middle))
        low, high = (middle, high) if within < k else (low, middle)
        if k <= within <= k + k // 32:
            break
    reach = high / batch.stretch
    batch.threshold[query] = min(batch.threshold[query], reach * reach if batch.squared else reach)
    set_bounds(batch, query, 0)
    terms = batch.terms[query, -1]
    kept = 0
    capacity = fields.shape[1]
    for index in range(0, count, 16):
        errors = simd.load16(fields, ROW_ERROR * capacity + index)
        scores = simd.load16(fields, SCORE * capacity + index) + simd.splat(terms[SLOPE]) * errors
        staying = simd.at_most(scores, terms[BOUND]) & ((1 << min(16, count - index)) - 1)
        for first in range(0, 4 * capacity, capacity):
            store_chosen(bits, first + kept, simd.load16(bits, first + index), staying)
        kept += simd.count_bits(staying)
    found.counts[query] = kept


def refine_candidates(
    training: ScaledRows,
    points: Array,
    batch: QueryBatch,
    found: Candidates,
    nearest: Nearest,
    budget: int,
) -> None:
    """Measure the candidates that still matter, and lower each threshold to the k-th distance.

    A query that has cost more than `budget` exact distances is given up, unless the batch's other
    queries have been cheap enough to pay for it.
    """
    order = np.empty(found.fields.shape[2], np.int32)
    ends = np.empty(_MOST_BUCKETS + 1, np.int32)
    if batch.measured.sum() < budget * len(points) / 2:
        budget *= len(points) // 4 + 1
    _refine(training, points, batch, found, nearest, budget, order, ends)


@inline
def _order_roughly(values: Array, count: int, order: Array, ends: Array) -> None:
    """A counting sort. Likely neighbours come first, so that most others need no measuring."""
    low = high = values[0]
    for index in range(count):
        low = min(low, values[index])
        high = max(high, values[index])
    buckets = min(count + 1, _MOST_BUCKETS)
    gain = (buckets - 1) / (np.float64(high) - low + 1e-300)
    for bucket in range(buckets + 1):
        ends[bucket] = 0
    for index in range(count):
        ends[np.uint64((np.float64(values[index]) - low) * gain) + np.uint64(1)] += 1
    for bucket in range(buckets):
        ends[bucket + 1] += ends[bucket]
    for index in range(count):
        home = np.uint64((np.float64(values[index]) - low) * gain)
        order[np.uint32(ends[home])] = index
        ends[home] += 1


@kernel
def _refine(
    training: ScaledRows,
    points: Array,
    batch: QueryBatch,
    found: Candidates,
    nearest: Nearest,
    budget: int,
    order: Array,
    ends: Array,
) -> None:
    width = training.data.shape[1]
    per_line = 64 // training.data.itemsize
    ahead = min(8, 1 + _FETCHED_BYTES // (width * training.data.itemsize))
    finest = batch.terms.shape[1] - 1
    for query in range(len(points)):
        count = found.counts[query]
        found.counts[query] = 0
        if count == 0:
            continue
        fields = found.fields[query]
        rows = found.bits[query, ROW]
        terms = batch.terms[query, finest]
        _order_roughly(fields[ESTIMATE], count, order, ends)
        for turn in range(-ahead, count):
            if turn + ahead < count:
                coming = np.uint32(order[turn + ahead])
                if _within_bound(fields, coming, terms):
                    for column in range(0, min(width, 64 * per_line) + per_line - 1, per_line):
                        simd.prefetch(training.data, rows[coming] * width + column)
            if turn < 0 or not _within_bound(fields, np.uint32(order[turn]), terms):
                continue
            row = rows[np.uint32(order[turn])]
            offer(nearest, query, row, distance(training, row, points, query))
            batch.measured[query] += 1
            if kth_distance(nearest, query) < batch.threshold[query]:
                batch.threshold[query] = kth_distance(nearest, query)
                set_bounds(batch, query, finest)
        if batch.measured[query] > budget:
            batch.threshold[query] = GIVEN_UP
        set_bounds(batch, query, 0)
