"""The TensorFlow screen, for GPUs: one XLA program over fixed tiles of queries and training rows.

The program returns each query's lowest scores in a tile (see `candidates` for the score), and the
host measures those rows exactly. The answer is proven when, in every tile, even the last score
returned is past the query's bound. Other queries go round again with a wider return.
"""

from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from shardscore.array_type import Array
from shardscore.models.compute.resources import Resources
from shardscore.models.compute.tensorflow_runtime import run_on_device
from shardscore.models.knn.exact import ScaledRows, query_points
from shardscore.models.knn.nearest import Nearest
from shardscore.models.knn.screens.candidates import (
    ESTIMATE,
    ROW,
    ROW_ERROR,
    SCORE,
    Candidates,
    make_batch,
    refine_candidates,
)
from shardscore.models.knn.screens.centring import SLACK, Centring
from shardscore.models.knn.screens.microkernel import BASE, BOUND, ERROR
from shardscore.models.knn.screens.sketch import Sketch, padded
from shardscore.models.knn.screens.tiles import row_bases

TF32_ROUNDING = 2.0**-10
"""Tensor cores keep 10 bits of each factor. This allows for truncating as well as rounding."""

_GROUP = 16
_WIDENING = (1, 8)
_TILE_SHAPES = {"gpu": (1024, 2**16), "cpu": (256, 2**14)}
_NEVER = 1e38  # The score of the rows that pad the last tile.


def multiply(queries: Any, rows: Any) -> Any:
    return tf.matmul(queries, rows)


def input_rounding(device: str) -> float:
    return TF32_ROUNDING if device == "gpu" else 0.0


@cache
def program(squared: bool, returned: int) -> Any:
    """(queries, slopes, rows, base, error) -> each query's lowest scores, and their columns."""

    def screen(queries: Any, slopes: Any, rows: Any, base: Any, error: Any) -> Any:
        if squared:
            scores = base - slopes[:, None] * error - 2 * multiply(queries, rows)
        else:
            scores = base - error + _l1_distances(queries, rows)
        # The lowest scores all lie in the groups with the lowest minima, so two short selections
        # replace one over the whole tile.
        count = scores.shape[0]
        groups = scores.shape[1] // _GROUP
        minima = tf.reduce_min(tf.reshape(scores, (count, _GROUP, groups)), 1)
        best = tf.math.top_k(-minima, min(returned, groups)).indices
        columns = tf.reshape(best[:, :, None] + tf.range(_GROUP) * groups, (count, -1))
        lowest, places = tf.math.top_k(-tf.gather(scores, columns, batch_dims=1), returned)
        return -lowest, tf.gather(columns, places, batch_dims=1)

    return tf.function(screen, jit_compile=True, autograph=False)


def _l1_distances(queries: Any, rows: Any) -> Any:
    """A loop over groups of features, each fused into one pass over the queries-by-rows sums."""
    step = _l1_step(queries.shape[1])

    def add(first: Any, sums: Any) -> Any:
        ours = tf.slice(queries, (0, first), (-1, step))
        theirs = tf.slice(rows, (first, 0), (step, -1))
        return first + step, sums + tf.add_n(
            [abs(ours[:, i, None] - theirs[i]) for i in range(step)]
        )

    start = 0, tf.zeros((queries.shape[0], rows.shape[1]))
    return tf.while_loop(lambda first, _: first < queries.shape[1], add, start)[1]


def _l1_step(features: int) -> int:
    return min(16, features)


class TensorFlowScreen:
    def __init__(
        self, training: ScaledRows, centring: Centring, rows: Array, resources: Resources
    ) -> None:
        self._training = training
        self._rows = rows
        self._resources = resources
        self._sketch = Sketch.floats(centring, training.squared, input_rounding(resources.device))
        features = training.data.shape[1]
        self._width = padded(features, 8 if training.squared else _l1_step(features))
        self._query_rows, most = _TILE_SHAPES[resources.device]
        room = resources.memory_bytes // 8
        self._tile_rows = min(most, max(256, room // (4 * (self._width + 3 * self._query_rows))))
        self._resident = len(rows) * self._width * 4 <= resources.memory_bytes // 2
        self._tiles: dict[int, tuple[Any, ...]] = {}
        self._device = resources.device

    def search(self, queries: ScaledRows, chosen: Array, nearest: Nearest) -> Array:
        """Fill in `nearest` for the chosen queries, and return those left unproven.

        If the GPU turns out to be full or unusable, all are left to the CPU's screens.
        """

        def search_unless_moved() -> Array:
            if self._resources.device != self._device:
                self._tiles = {}
                return chosen
            return self._widening(queries, chosen, nearest)

        return run_on_device(self._resources, search_unless_moved)

    def _widening(self, queries: ScaledRows, chosen: Array, nearest: Nearest) -> Array:
        for factor in _WIDENING:
            returned = factor * padded(nearest.rows.shape[1] * 5 // 4 + 6, 8)
            most = max(1, 2**22 // (returned * self._query_rows)) * self._query_rows
            most = min(most, max(self._query_rows, 2**23 // self._width))
            parts = [chosen[start : start + most] for start in range(0, len(chosen), most)]
            left = [self._within_memory(queries, part, nearest, returned) for part in parts]
            chosen = np.concatenate([chosen[:0], *left])
        return chosen

    def _within_memory(
        self, queries: ScaledRows, batch: Array, nearest: Nearest, returned: int
    ) -> Array:
        while True:
            try:
                return self._search(queries, batch, nearest, returned)
            except (tf.errors.ResourceExhaustedError, tf.errors.InternalError):
                # A failed copy to the device is reported as an internal error.
                if self._tile_rows <= 256:
                    raise
                self._resident &= self._tile_rows > 2**13
                self._tile_rows = self._tile_rows // 2
                self._tiles = {}

    def _search(self, queries: ScaledRows, batch: Array, nearest: Nearest, returned: int) -> Array:
        count = len(batch)
        k = nearest.rows.shape[1]
        step = self._query_rows
        tiles = -(-len(self._rows) // self._tile_rows)
        size = padded(-(-len(self._rows) // tiles), 8 * _GROUP)
        returned = min(returned, size)
        screen = program(self._training.squared, returned)
        encoded = self._sketch.encode(*self._sketch.centring.coordinates(queries, batch))
        state = make_batch(self._sketch, encoded, np.full(count, np.inf))
        points = query_points(self._training, queries, batch)
        values = self._padded(encoded.codes, padded(count, step))
        lengths = np.sqrt(encoded.terms[:, 0, BASE], dtype=np.float64)
        slopes = np.resize(2 * (1 + SLACK) * state.product_error * lengths, len(values))
        inputs = [
            (tf.constant(values[at : at + step]), tf.constant(slopes[at : at + step], tf.float32))
            for at in range(0, count, step)
        ]
        best = Nearest.empty(count, k)
        unseen = np.full(count, np.inf)
        for start in range(0, len(self._rows), size):
            rows = self._rows[start : start + size]
            tile = self._tile(start, size)
            outputs = [screen(*part, *tile) for part in inputs]
            scores, columns = (np.concatenate(part)[:count] for part in zip(*outputs, strict=True))
            if returned < len(rows):
                unseen = np.minimum(unseen, scores[:, -1])
            found = Candidates.empty(count, returned)
            found.counts[:] = min(returned, len(rows))
            found.fields[:, SCORE] = found.fields[:, ESTIMATE] = scores
            found.fields[:, ROW_ERROR] = 0
            found.bits[:, ROW] = rows.take(columns, mode="clip")
            refine_candidates(self._training, points, state, found, best, len(self._rows))
        nearest.put(batch, best)
        proven = (unseen > state.terms[:, 0, BOUND]) | (unseen == np.inf)
        return np.asarray(batch[~proven])

    def _padded(self, codes: Array, rows: int) -> Array:
        values = codes.view(np.float32)
        return np.pad(values, ((0, rows - len(values)), (0, self._width - values.shape[1])))

    def _tile(self, start: int, size: int) -> tuple[Any, ...]:
        if start in self._tiles:
            return self._tiles[start]
        rows = self._rows[start : start + size]
        values = np.zeros((self._width, size), np.float32)
        bases = np.full(size, _NEVER, np.float32)
        errors = np.zeros(size, np.float32)

        def fill(part: slice) -> None:
            centred = self._sketch.centring.coordinates(self._training, rows[part])
            codes, terms = self._sketch.encode(*centred)
            values[:, part] = self._padded(codes, len(codes)).T
            errors[part] = terms[:, 0, ERROR]
            bases[part] = row_bases(terms[:, 0]) if self._training.squared else 0

        self._resources.map(fill, self._resources.batches(len(rows), max(16, 2**17 // self._width)))
        tile = tuple(tf.identity(part) for part in (values, bases, errors))
        if self._resident:
            self._tiles[start] = tile
        return tile
