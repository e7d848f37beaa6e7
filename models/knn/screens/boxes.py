"""Tiles as places: their boxes and centres along a few leading axes of the data."""

from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute import simd
from shardscore.models.compute.jit import kernel
from shardscore.models.compute.resources import Resources
from shardscore.models.knn.exact import ScaledRows
from shardscore.models.knn.screens.centring import ROUNDING, Centring
from shardscore.models.knn.screens.microkernel import TILE
from shardscore.models.knn.screens.sketch import padded, projection_bounds
from shardscore.models.knn.screens.splits import split_rows
from shardscore.models.knn.screens.tiles import CHUNK_VALUES


class Placed(NamedTuple):
    values: Array
    """float32 (rows, axes)."""
    error: Array
    """A bound on each row's distance from its exact place."""


class LeadingAxes:
    def __init__(self, centring: Centring, projection: Array, squared: bool) -> None:
        """`projection` is float32 (features, axes), and cannot lengthen a difference by much."""
        self._centring = centring
        self.projection = projection
        growth, rounding = projection_bounds(projection, squared)
        self._error = 2 * growth * (rounding + 2 * ROUNDING)
        self.stretch = centring.gain * growth

    def place(self, rows: ScaledRows, chosen: Array, resources: Resources) -> Placed:
        features, axes = self.projection.shape
        placed = Placed(np.empty((len(chosen), axes), np.float32), np.empty(len(chosen)))

        def project(part: slice) -> None:
            coordinates, norms = self._centring.coordinates(rows, chosen[part])
            np.matmul(coordinates, self.projection, out=placed.values[part])
            placed.error[part] = norms * self._error

        most = max(1, CHUNK_VALUES // features)
        resources.map(project, resources.batches(len(chosen), most, least=most // 2 + 1))
        return placed


def group_into_tiles(placed: Placed, resources: Resources) -> tuple[Array, Array, Array]:
    """An order of the rows that makes tiles compact, with the tiles' boxes and centres."""
    order = split_rows(placed.values, TILE, resources).order
    axes = placed.values.shape[1]
    members = np.pad(order, (0, -len(order) % TILE), "edge").reshape(-1, TILE)
    boxes = np.empty((len(members), 2, axes), np.float32)
    centres = np.full((padded(len(members)), axes), np.inf, np.float32)

    def enclose(part: slice) -> None:
        rows = members[part].T
        values = placed.values.take(rows, axis=0)
        error = placed.error[rows].max(axis=0)[:, None]
        boxes[part, 0] = values.min(axis=0) - error
        boxes[part, 1] = values.max(axis=0) + error
        centres[part] = values.mean(axis=0)

    resources.map(enclose, resources.batches(len(members), 256, least=64))
    return order, boxes, centres.reshape(-1, 16, axes).transpose(0, 2, 1).copy()


def near_tiles(centres: Array, tiles: int, values: Array, resources: Resources) -> Array:
    """Sixteen tiles for each query, nearest first: the nearest of every sixteenth tile."""
    near = np.empty((len(values), 16), np.int32)

    def find(part: slice) -> None:
        distances, groups = np.empty((2, part.stop - part.start, 16), np.float32)
        _nearest_in_each_lane(centres, values[part], distances, groups)
        lanes = distances.argsort(axis=1)
        near[part] = np.minimum(np.take_along_axis(groups, lanes, 1) * 16 + lanes, tiles - 1)

    resources.map(find, resources.batches(len(values), 4096, least=256))
    return near


@kernel
def _nearest_in_each_lane(centres: Array, values: Array, distances: Array, groups: Array) -> None:
    zero = simd.splat(np.float32(0))
    axes = values.shape[1]
    for query in range(len(values)):
        least = simd.splat(np.float32(np.inf))
        best = zero
        for group in range(len(centres)):
            sums = zero
            for axis in range(axes):
                gaps = simd.load16(centres, (group * axes + axis) * 16)
                gaps = gaps - simd.splat(values[query, axis])
                sums = sums + gaps * gaps
            best = simd.where_less(sums, least, simd.splat(np.float32(group)), best)
            least = simd.minimum(sums, least)
        simd.store(distances, query * 16, least)
        simd.store(groups, query * 16, best)
