"""The search that needs no index: every row is measured exactly."""

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.jit import kernel
from shardscore.workers.compute.resources import Resources
from shardscore.workers.models.knn.exact import ScaledRows, distance, query_points
from shardscore.workers.models.knn.nearest import Nearest, kth_distance, offer

_VALUES_WORTH_A_THREAD = 2**20


class Scan:
    def __init__(self, training: ScaledRows, resources: Resources) -> None:
        self._training, self._resources = training, resources

    def search(self, queries: ScaledRows, chosen: Array, nearest: Nearest) -> Array:
        """Fill in `nearest` for the chosen queries. None is left over."""
        count, width = self._training.data.shape
        k, least_rows = nearest.rows.shape[1], 1 + _VALUES_WORTH_A_THREAD // (width + 48)

        def scan(batch: Array, rows: slice) -> Nearest:
            best, points = (
                Nearest.empty(len(batch), k),
                query_points(self._training, queries, batch),
            )
            _scan(self._training, rows.start, rows.stop, points, best)
            best.put_in_order()
            return best

        def scan_all_rows(part: slice) -> None:
            batch = chosen[part]
            nearest.distances[batch], nearest.rows[batch], _ = scan(batch, slice(0, count))

        row_ranges = self._resources.batches(count, count, least=max(least_rows, 16 * k))
        if len(chosen) >= 4 * self._resources.threads or len(row_ranges) == 1:
            most, least = max(4, 2**16 // width), 1 + least_rows // count
            self._resources.map(scan_all_rows, self._resources.batches(len(chosen), most, least))
        else:
            parts = self._resources.map(lambda rows: scan(chosen, rows), row_ranges)
            distances, rows, _ = (np.hstack(arrays) for arrays in zip(*parts, strict=True))
            best = np.arange(len(chosen))[:, None], np.lexsort((rows, distances))[:, :k]
            nearest.distances[chosen], nearest.rows[chosen] = distances[best], rows[best]
        return chosen[:0]


@kernel
def _scan(training: ScaledRows, start: int, stop: int, points: Array, nearest: Nearest) -> None:
    rows_at_once = 1 + 2**12 // training.data.shape[1]  # They stay in the cache for every query.
    for first in range(start, stop, rows_at_once):
        for query in range(len(points)):
            limit = kth_distance(nearest, query)
            for row in range(first, min(first + rows_at_once, stop)):
                value = distance(training, row, points, query)
                if value <= limit:
                    offer(nearest, query, row, value)
                    limit = kth_distance(nearest, query)
