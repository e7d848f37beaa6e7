"""Each query's k best rows so far. Equal distances go to the earlier row.

A short list is kept in order by insertion. That would take time as k squared for a long one, so a
long list is a heap with its worst row first, and `put_in_order` sorts it at the end.
"""

from typing import Any, NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute.jit import inline, kernel

NO_ROW = 2**31 - 1
_MOST_INSERTED = 400


class Nearest(NamedTuple):
    distances: Array
    rows: Array
    filled: Array
    """How many places of each short list are taken, not counting the last."""

    @classmethod
    def empty(cls, queries: int, k: int) -> "Nearest":
        distances = np.full((queries, k), np.inf)
        rows = np.full((queries, k), NO_ROW, np.int32)
        return cls(distances, rows, np.zeros(queries, np.int32))

    def put(self, queries: Array, found: "Nearest") -> None:
        """Take the finished lists of some of the queries."""
        found.put_in_order()
        _copy_lists(found, queries, self)

    def put_in_order(self) -> None:
        if self.rows.shape[1] > _MOST_INSERTED:
            _sort_heaps(self)


@inline
def kth_distance(nearest: Nearest, query: int) -> Any:
    k = nearest.rows.shape[1]
    return nearest.distances[query, 0 if k > _MOST_INSERTED else k - 1]


@inline
def offer(nearest: Nearest, query: int, row: int, value: float) -> None:
    """Put a row among a query's nearest if it belongs there."""
    distances, rows = nearest.distances[query], nearest.rows[query]
    k = len(rows)
    place = np.uint64(0 if k > _MOST_INSERTED else k - 1)
    if not _farther(distances[place], rows[place], value, row):
        return
    if k > _MOST_INSERTED:
        _replace_worst(distances, rows, k, row, value)
        return
    place = np.uint64(nearest.filled[query])
    nearest.filled[query] = min(nearest.filled[query] + 1, k - 1)
    while place > 0:
        before = place - np.uint64(1)
        if distances[before] < value or (distances[before] == value and rows[before] < row):
            break
        distances[place], rows[place] = distances[before], rows[before]
        place = before
    distances[place] = value
    rows[place] = row


@inline
def _farther(distance: float, row: int, other_distance: float, other_row: int) -> bool:
    return (distance > other_distance) | ((distance == other_distance) & (row > other_row))


@inline
def _replace_worst(distances: Array, rows: Array, size: int, row: int, value: float) -> None:
    one = np.uint64(1)
    last = np.uint64(size - 1)
    place = np.uint64(0)
    left = one
    while left <= last:
        right = min(left + one, last)
        child = left + np.uint64(
            _farther(distances[right], rows[right], distances[left], rows[left])
        )
        if not _farther(distances[child], rows[child], value, row):
            break
        distances[place], rows[place] = distances[child], rows[child]
        place = child
        left = child + child + one
    distances[place] = value
    rows[place] = row


@kernel
def _sort_heaps(nearest: Nearest) -> None:
    for query in range(len(nearest.rows)):
        distances, rows = nearest.distances[query], nearest.rows[query]
        for size in range(len(rows) - 1, 0, -1):
            row, value = rows[size], distances[size]
            rows[size], distances[size] = rows[0], distances[0]
            _replace_worst(distances, rows, size, row, value)


@kernel
def _copy_lists(found: Nearest, queries: Array, target: Nearest) -> None:
    """NumPy's indexing would take as long as a search of narrow rows."""
    for index in range(len(queries)):
        query = np.uint64(queries[index])
        for place in range(found.rows.shape[1]):
            target.distances[query, place] = found.distances[index, place]
            target.rows[query, place] = found.rows[index, place]
