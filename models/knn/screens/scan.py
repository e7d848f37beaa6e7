"""The search that needs no index: every query meets every row.

Rows are measured exactly. Where several queries share the cost of converting them, a float32
distance rules out most of them first.
"""

from typing import Any, NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute import simd
from shardscore.models.compute.jit import inline, kernel
from shardscore.models.compute.resources import Resources
from shardscore.models.knn.exact import ScaledRows, distance, query_points
from shardscore.models.knn.nearest import Nearest, kth_distance, offer
from shardscore.models.knn.screens.centring import FLOOR, ROUNDING, SLACK, Centring
from shardscore.models.knn.screens.sketch import padded, sum_error

MOST_SCREENED_FEATURES = 2**20
"""The error bound of a float32 sum holds up to here."""
_VALUES_WORTH_A_THREAD = 2**20
_CHUNK_VALUES = 2**17


class _Rough(NamedTuple):
    """float32 coordinates, padded to whole vectors. With a width of 0, they rule out nothing."""

    rows: Array
    queries: Array
    query_norms: Array
    margin: float


_NO_ROUGH = _Rough(np.empty((0, 0), np.float32), np.empty((0, 0), np.float32), np.empty(0), 1.0)


class Scan:
    def __init__(self, training: ScaledRows, resources: Resources) -> None:
        self._training = training
        self._resources = resources

    def search(self, queries: ScaledRows, chosen: Array, nearest: Nearest) -> Array:
        """Fill in `nearest` for the chosen queries. None is left over."""
        count, width = self._training.data.shape
        k = nearest.rows.shape[1]
        least_rows = 1 + _VALUES_WORTH_A_THREAD // (width + 48)

        def scan(batch: Array, rows: slice) -> Nearest:
            best = Nearest.empty(len(batch), k)
            points = query_points(self._training, queries, batch)
            if len(batch) >= 3 and points.itemsize > 1 and 32 <= width <= MOST_SCREENED_FEATURES:
                self._scan_roughly(queries, batch, rows, points, best)
            else:
                _scan(self._training, rows.start, rows.stop, points, _NO_ROUGH, best)
            best.put_in_order()
            return best

        def scan_all_rows(part: slice) -> None:
            batch = chosen[part]
            nearest.distances[batch], nearest.rows[batch], _ = scan(batch, slice(0, count))

        row_ranges = self._resources.batches(count, count, least=max(least_rows, 16 * k))
        if len(chosen) >= 16 * self._resources.threads or len(row_ranges) == 1:
            most = max(16, 2**17 // width)
            least = 1 + least_rows // count
            self._resources.map(scan_all_rows, self._resources.batches(len(chosen), most, least))
        else:
            parts = self._resources.map(lambda rows: scan(chosen, rows), row_ranges)
            distances, rows, _ = (np.hstack(arrays) for arrays in zip(*parts, strict=True))
            best = np.arange(len(chosen))[:, None], np.lexsort((rows, distances))[:, :k]
            nearest.distances[chosen], nearest.rows[chosen] = distances[best], rows[best]
        return chosen[:0]

    def _scan_roughly(
        self, queries: ScaledRows, batch: Array, rows: slice, points: Array, best: Nearest
    ) -> None:
        centring = Centring(points[0], 1.0)
        width = padded(points.shape[1])
        centred = centring.coordinates(queries, batch, width)
        margin = 1 + sum_error(width) + SLACK
        step = 1 + _CHUNK_VALUES // width
        for start in range(rows.start, rows.stop, step):
            stop = min(start + step, rows.stop)
            chunk = centring.coordinates(
                self._training, np.arange(start, stop, dtype=np.int32), width
            )[0]
            _scan(self._training, start, stop, points, _Rough(chunk, *centred, margin), best)


@inline
def _rough_limit(rough: _Rough, query: int, limit: float, squared: bool) -> Any:
    """A row within the limit is rounded about as coarsely as the query is."""
    if len(rough.queries) == 0:
        return np.inf
    radius = np.sqrt(limit) if squared else limit
    reach = (radius + 4 * ROUNDING * rough.query_norms[query] + FLOOR) * rough.margin
    reach = reach * reach if squared else reach
    return reach if reach < 1e37 else np.inf  # A float32 sum may have overflowed.


@inline
def _rough_distance(rough: _Rough, row: int, query: int, squared: bool) -> Any:
    width = rough.rows.shape[1]
    sums = simd.splat(np.float32(0))
    for column in range(0, width, 16):
        values = simd.load16(rough.rows, row * width + column)
        gaps = values - simd.load16(rough.queries, query * width + column)
        sums = sums + (gaps * gaps if squared else abs(gaps))
    return simd.total(sums)


@kernel
def _scan(
    training: ScaledRows, start: int, stop: int, points: Array, rough: _Rough, nearest: Nearest
) -> None:
    rows_at_once = 1 + 2**12 // training.data.shape[1]  # They stay in the cache for every query.
    for first in range(start, stop, rows_at_once):
        for query in range(len(points)):
            limit = kth_distance(nearest, query)
            rough_limit = _rough_limit(rough, query, limit, training.squared)
            for row in range(first, min(first + rows_at_once, stop)):
                if rough_limit < np.inf:
                    # As a constant, the last argument is not tested in the inner loop.
                    if training.squared:
                        about = _rough_distance(rough, row - start, query, True)
                    else:
                        about = _rough_distance(rough, row - start, query, False)
                    if about > rough_limit:
                        continue
                value = distance(training, row, points, query)
                if value <= limit:
                    offer(nearest, query, row, value)
                    limit = kth_distance(nearest, query)
