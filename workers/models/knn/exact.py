"""The exact distance and the order of neighbours, which every screen and engine defers to.

A distance is the sum of squared (or absolute) float64 differences, added in the order of NumPy's
pairwise sum, so it equals `np.square(a - b).sum()` bit for bit. No root is taken before ranking.
"""

from typing import Any, NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.jit import inline, kernel
from shardscore.workers.compute.resources import Resources
from shardscore.workers.compute.simd import load1, load8, loadable, scratch32, splat, store, total

NO_ROW = 2**31 - 1


class Space(NamedTuple):
    """Rows in their own dtype, with all that turns them into points and compares those."""

    data: Array
    shift: Array
    scale: Array
    lengths: Array
    """Each scaled row's length, by which it is divided if `unit`."""
    runs: Array
    """The order of summation: (start, stop, pending sums to add afterwards) for each run."""
    scaled: bool
    unit: bool
    squared: bool


class Nearest(NamedTuple):
    """Each query's best rows so far, in order."""

    distances: Array
    rows: Array

    @classmethod
    def empty(cls, queries: int, k: int) -> "Nearest":
        return cls(np.full((queries, k), np.inf), np.full((queries, k), NO_ROW, np.int32))


def make_space(
    features: Array, metric: str, shift: Array, scale: Array, resources: Resources
) -> Space:
    rows, width = features.shape
    space = Space(
        data=loadable(features),
        shift=shift,
        scale=scale,
        lengths=np.empty(rows if metric == "cosine" else 0),
        runs=np.array(_runs(0, width), np.int64),
        scaled=bool(shift.any() or (scale != 1).any()),
        unit=False,
        squared=metric != "l1",
    )
    if metric != "cosine":
        return space
    origin = np.zeros(width)
    resources.map(
        lambda part: _measure(space, origin, part.start, part.stop),
        resources.batches(rows, 2**16, least=256),
    )
    return space._replace(unit=True)


def directionless(space: Space) -> Array:
    """The rows that have no unit vector, if the metric needs one."""
    return np.flatnonzero((space.lengths == 0) | (space.lengths == np.inf))


def points_of(space: Space, rows: Array) -> Array:
    """The given rows as float64 points: scaled, and of unit length for cosine."""
    points = np.empty((len(rows), space.data.shape[1]))
    _place(space, rows.astype(np.int32, copy=False), points)
    return points


def _runs(start: int, stop: int) -> list[list[int]]:
    if stop - start <= 128:
        return [[start, stop, 0]]
    middle = start + (stop - start) // 16 * 8
    runs = _runs(start, middle) + _runs(middle, stop)
    runs[-1][2] += 1
    return runs


@inline
def _coordinates(space: Space, first: int, column: int, length: float) -> Any:
    values = load8(space.data, first + column)
    if space.scaled:
        values = (values - load8(space.shift, column)) / load8(space.scale, column)
    return values / splat(length) if space.unit else values


@inline
def _coordinate(space: Space, first: int, column: int, length: float) -> Any:
    value = load1(space.data, first + column)
    if space.scaled:
        value = (value - load1(space.shift, column)) / load1(space.scale, column)
    return value / length if space.unit else value


@inline
def distance(space: Space, row: int, points: Array, point: int) -> Any:
    """The distance from a row to `points[point]`."""
    width = space.data.shape[1]
    first, other = row * width, point * width
    length = load1(space.lengths, row) if space.unit else 1.0
    pending, depth = scratch32(), 0
    for run in range(len(space.runs)):
        start, stop = space.runs[run, 0], space.runs[run, 1]
        tail = stop - ((stop - start) & 7)
        subtotal = 0.0
        if tail > start:
            lanes = splat(0.0)
            for column in range(start, tail, 8):
                gaps = _coordinates(space, first, column, length) - load8(points, other + column)
                lanes = lanes + (gaps * gaps if space.squared else abs(gaps))
            subtotal = total(lanes)
        for column in range(tail, stop):
            gap = _coordinate(space, first, column, length) - load1(points, other + column)
            subtotal += gap * gap if space.squared else abs(gap)
        for _ in range(space.runs[run, 2]):
            depth -= 1
            subtotal += pending[depth]
        pending[depth] = subtotal
        depth += 1
    return pending[0]


@inline
def offer(nearest: Nearest, query: int, filled: int, row: int, value: float) -> int:
    """Put a row among a query's `filled` nearest if it belongs there, and return the new count.

    Equal distances go to the earlier row.
    """
    distances, rows = nearest.distances[query], nearest.rows[query]
    k = len(rows)
    place = filled
    while place > 0:
        before = np.uint64(place - 1)
        if distances[before] < value or (distances[before] == value and rows[before] < row):
            break
        if place < k:
            distances[np.uint64(place)], rows[np.uint64(place)] = distances[before], rows[before]
        place -= 1
    if place < k:
        distances[place], rows[place] = value, row
    return min(filled + 1, k)


@kernel
def _measure(space: Space, origin: Array, start: int, stop: int) -> None:
    for row in range(start, stop):
        space.lengths[row] = np.sqrt(distance(space, row, origin, 0))


@kernel
def _place(space: Space, rows: Array, points: Array) -> None:
    width = space.data.shape[1]
    for index in range(len(rows)):
        first = rows[index] * width
        length = space.lengths[rows[index]] if space.unit else 1.0
        for column in range(0, width & -8, 8):
            store(points, index * width + column, _coordinates(space, first, column, length))
        for column in range(width & -8, width):
            points[index, column] = _coordinate(space, first, column, length)
