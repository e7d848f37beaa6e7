"""From a screen's candidates to exact neighbours, and from those to a tighter screen.

With t = the query's threshold in sketch units plus its error, a row can be within the threshold
only if its sketch distance is at most t + the row's error. For L2, squaring and expanding gives

    (|row|² - error²) - 2t * error - 2 * query · row  <=  t² - |query|²

which is the microkernel's `score <= bound` with slope 2t. For L1 the slope is 1 and the bound is t.
"""

from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.jit import inline, kernel
from shardscore.workers.compute.simd import prefetch
from shardscore.workers.models.knn.exact import Nearest, Space, distance, offer
from shardscore.workers.models.knn.screens.frame import FLOOR, SLACK
from shardscore.workers.models.knn.screens.microkernel import BYTE_DOT, QUERIES, starts
from shardscore.workers.models.knn.screens.sketch import Codes, Sketch, padded

STEP, SLOPE, BOUND, START = range(4)
_BUCKETS = 64


class Probes(NamedTuple):
    """A batch of queries on its way through a screen."""

    points: Array
    codes: Array
    terms: Array
    """float32, a row for each query: what the microkernel reads. From START on, int32 bits."""
    square: Array
    error: Array
    threshold: Array
    """Every row seen so far whose exact distance is at most this has been offered."""
    filled: Array
    measured: Array
    """How many exact distances each query has cost."""
    stretch: float
    lean: float
    squared: bool


class Candidates(NamedTuple):
    """For each query, the rows that passed the screen and await their exact distance."""

    counts: Array
    scores: Array
    errors: Array
    rows: Array

    @classmethod
    def empty(cls, queries: int, capacity: int) -> "Candidates":
        scores, errors, rows = np.empty((3, queries, capacity), np.float32)
        return cls(np.zeros(queries, np.int32), scores, errors, rows.view(np.int32))


def row_terms(codes: Codes, squared: bool) -> Array:
    """float32 (3, rows): the step, base and error that the microkernel reads for training rows."""
    base = codes.square * (1 - SLACK) - np.square(codes.error) if squared else codes.square
    return np.array([codes.step, base, codes.error * (1 + SLACK)], np.float32)


def make_probes(sketch: Sketch, points: Array, threshold: Array) -> Probes:
    encoded, count, squared = sketch.encode(points, queries=True), len(points), sketch.frame.squared
    codes = np.zeros((padded(count, QUERIES), sketch.row_bytes), np.uint8)
    codes[:count] = encoded.codes
    first = starts(codes) if sketch.operation == BYTE_DOT else np.zeros((len(codes), 1), np.int32)
    terms = np.zeros((len(codes), START + first.shape[1]), np.float32)
    terms.view(np.int32)[:, START:] = first
    terms[:count, STEP] = 2 * encoded.step if squared else -1
    terms[count:, BOUND] = -np.inf
    filled, measured = np.zeros((2, count), np.int64)
    probes = Probes(
        *(points, codes, terms, encoded.square, encoded.error, threshold, filled, measured),
        *(sketch.stretch, sketch.lean, squared),
    )
    _aim_all(probes)
    return probes


@inline
def _aim(probes: Probes, query: int) -> None:
    """Set the microkernel's slope and bound from the query's threshold."""
    threshold, square = probes.threshold[query], probes.square[query]
    if probes.squared:
        threshold = np.sqrt(threshold + 1e-300)  # Squares that underflow are ties at zero.
    reach = (threshold * probes.stretch + probes.error[query] + FLOOR) * (1 + SLACK)
    slope, bound = 1.0, reach
    if reach > 1e18:
        slope, bound = 0.0, np.inf
    elif probes.squared:
        slope = 2 * (reach + probes.lean * np.sqrt(square))
        bound = reach * reach - square * (1 - SLACK)
    probes.terms[query, SLOPE], probes.terms[query, BOUND] = slope, bound


@kernel
def _aim_all(probes: Probes) -> None:
    for query in range(len(probes.points)):
        _aim(probes, query)


def settle(
    space: Space, probes: Probes, found: Candidates, nearest: Nearest, rank: int, budget: int
) -> None:
    """Measure the candidates that still matter, and lower each threshold to its `rank`-th nearest.

    A query that has cost more than `budget` exact distances is given up, and its threshold becomes
    -1, unless the batch's other queries have been cheap enough to pay for it.
    """
    order, ends = np.empty(found.rows.shape[1], np.int32), np.empty(_BUCKETS + 1, np.int32)
    if probes.measured.mean() < budget / 2:
        budget *= len(probes.measured) // 4 + 1
    _settle(space, probes, found, nearest, rank, budget, order, ends)


@inline
def _order_roughly(scores: Array, count: int, order: Array, ends: Array) -> None:
    """A counting sort. Likely neighbours come first, so that most others need no measuring."""
    low = high = scores[0]
    for index in range(count):
        low, high = min(low, scores[index]), max(high, scores[index])
    gain = (_BUCKETS - 1) / (np.float64(high) - low + 1e-300)
    for bucket in range(_BUCKETS + 1):
        ends[bucket] = 0
    for index in range(count):
        ends[np.uint64((np.float64(scores[index]) - low) * gain) + np.uint64(1)] += 1
    for bucket in range(_BUCKETS):
        ends[bucket + 1] += ends[bucket]
    for index in range(count):
        home = np.uint64((np.float64(scores[index]) - low) * gain)
        order[np.uint32(ends[home])] = index
        ends[home] += 1


@kernel
def _settle(
    space: Space,
    probes: Probes,
    found: Candidates,
    nearest: Nearest,
    rank: int,
    budget: int,
    order: Array,
    ends: Array,
) -> None:
    width, per_line = space.data.shape[1], 64 // space.data.itemsize
    for query in range(len(probes.points)):
        count, found.counts[query] = found.counts[query], 0
        if count == 0:
            continue
        scores, errors, rows = found.scores[query], found.errors[query], found.rows[query]
        _order_roughly(scores, count, order, ends)
        terms = probes.terms[query]
        screened_slope = terms[SLOPE] * (1 - SLACK)
        waiting = -1  # A row is measured one turn late, while the next one is being fetched.
        for turn in range(count + 1):
            row = -1
            if turn < count:
                index = np.uint32(order[turn])
                if scores[index] + (screened_slope - terms[SLOPE]) * errors[index] > terms[BOUND]:
                    continue
                row = rows[index]
                for column in range(0, min(width, 32 * per_line), per_line):
                    prefetch(space.data, row * width + column)
            if waiting >= 0:
                value = distance(space, waiting, probes.points, query)
                probes.measured[query] += 1
                if value <= probes.threshold[query]:
                    filled = offer(nearest, query, probes.filled[query], waiting, value)
                    probes.filled[query] = filled
                    if nearest.distances[query, rank - 1] < probes.threshold[query]:
                        probes.threshold[query] = nearest.distances[query, rank - 1]
                        _aim(probes, query)
            waiting = row
        if probes.measured[query] > budget:
            probes.threshold[query], terms[BOUND] = -1.0, -np.inf
