"""The tree screen, for data with few effective dimensions.

Rows are ordered by median splits, as in a k-d tree. Sixteen rows make a leaf and sixteen nodes make
a parent, so one vector operation handles one feature of a whole leaf or of all a node's children.
"""

from typing import Any, NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute import simd
from shardscore.models.compute.jit import inline, kernel
from shardscore.models.compute.resources import Resources
from shardscore.models.knn.exact import ScaledRows, distance, query_points
from shardscore.models.knn.nearest import Nearest, kth_distance, offer
from shardscore.models.knn.screens.centring import FLOOR, ROUNDING, Centring, aligned
from shardscore.models.knn.screens.splits import split_rows

MOST_FEATURES = 64
_FAN = 16
_TRIAL_QUERIES = 32
_MARGIN = 1 + 2.0**-10  # Covers float32 sums over MOST_FEATURES, with room to spare.


class Tree(NamedTuple):
    leaves: Array
    """float32 (leaves, features, 16); infinity where the last leaf has no row."""
    rows: Array
    boxes: Array
    """float32 (nodes, features, 2, 16): the least and greatest values under each child."""
    levels: Array
    """Where each level's nodes start in `boxes`, from the root down."""
    axes: Array
    planes: Array
    """With `axes`, the split just before each leaf."""


class TreeScreen:
    def __init__(
        self, training: ScaledRows, arrays: dict[str, Array], resources: Resources
    ) -> None:
        """`arrays` come from `build_tree`."""
        self._training = training
        self._resources = resources
        self._centring = Centring.from_arrays(arrays)
        self._tree = Tree(*(arrays[name] for name in Tree._fields))
        features = training.data.shape[1]
        # The visits that take as long as comparing one query with every row's sketch.
        self._budget = 64 + len(self._tree.rows) * (24 + features) // (160 * (20 + 2 * features))
        self._tried = self._given_up = 0

    def search(self, queries: ScaledRows, chosen: Array, nearest: Nearest) -> Array:
        """Fill in `nearest` for the chosen queries, and return those that cost too much here."""
        trial_size = max(0, _TRIAL_QUERIES - self._tried)
        trial = chosen[:trial_size]
        rest = chosen[trial_size:]
        missed = []
        if len(trial):
            missed.append(self._search(queries, trial, nearest))
            self._tried += len(trial)
            self._given_up += len(missed[0])
        if self._given_up * 3 >= _TRIAL_QUERIES:  # The tree does not suit this data.
            return np.concatenate([*missed, rest])
        parts = self._resources.batches(
            len(rest), max(256, 2**17 // nearest.rows.shape[1]), least=128
        )
        missed += self._resources.map(lambda at: self._search(queries, rest[at], nearest), parts)
        return np.concatenate(missed)

    def _search(self, queries: ScaledRows, batch: Array, nearest: Nearest) -> Array:
        k = nearest.rows.shape[1]
        points = query_points(self._training, queries, batch)
        coordinates, norms = self._centring.coordinates(queries, batch)
        order = np.empty(len(batch), np.uint64)
        _locate(self._tree, coordinates, order)
        order.sort()  # Neighbouring queries then find their leaves in the cache.
        located = _Queries(points, coordinates, norms, order, np.empty(len(batch), np.bool_))
        best = Nearest.empty(len(batch), k)
        gaps = aligned((16, _FAN), np.int32)
        budget = 2 * self._budget + 8 * k
        _descend(self._training, self._tree, self._centring.gain, located, best, budget, gaps)
        nearest.put(batch, best)
        return np.asarray(batch[~located.done])


class _Queries(NamedTuple):
    points: Array
    coordinates: Array
    norms: Array
    order: Array
    done: Array


def build_tree(
    training: ScaledRows, centring: Centring, rows: Array, resources: Resources
) -> dict[str, Array]:
    count = len(rows)
    features = training.data.shape[1]
    coordinates = np.empty((count, features), np.float32)

    def convert(part: slice) -> None:
        coordinates[part] = centring.coordinates(training, rows[part])[0]

    resources.map(convert, resources.batches(count, 2**17 // features, least=1024))
    order, axes, planes = split_rows(coordinates, _FAN, resources)
    leaves = aligned((len(axes), features, _FAN), np.float32)
    bounds = np.empty((len(axes), features, 2), np.float32)

    def fill(part: slice) -> None:
        members = coordinates.take(order[part.start * _FAN : part.stop * _FAN], axis=0)
        _fill_leaves(members, leaves[part], bounds[part])

    resources.map(fill, resources.batches(len(leaves), 1024, least=256))
    tree = Tree(leaves, rows[order], *_stack_boxes(bounds), axes, planes)
    return centring.arrays() | tree._asdict()


def _stack_boxes(bounds: Array) -> tuple[Array, Array]:
    levels: list[Array] = []
    while not levels or len(bounds) > 1:
        empty = np.broadcast_to([np.inf, -np.inf], (-len(bounds) % _FAN, *bounds.shape[1:]))
        nodes = np.concatenate([bounds, empty], dtype=np.float32)
        nodes = nodes.reshape(-1, _FAN, *bounds.shape[1:])
        bounds = np.stack([nodes[..., 0].min(axis=1), nodes[..., 1].max(axis=1)], axis=-1)
        levels.insert(0, nodes.transpose(0, 2, 3, 1))
    starts = np.cumsum([0, *map(len, levels)])
    boxes = aligned((starts[-1], *levels[0].shape[1:]), np.float32)
    return np.concatenate(levels, out=boxes), starts[:-1]


@kernel
def _fill_leaves(coordinates: Array, leaves: Array, bounds: Array) -> None:
    for leaf in range(len(leaves)):
        for column in range(coordinates.shape[1]):
            low = np.float32(np.inf)
            high = np.float32(-np.inf)
            for lane in range(_FAN):
                value = np.float32(np.inf)
                if leaf * _FAN + lane < len(coordinates):
                    value = coordinates[leaf * _FAN + lane, column]
                    low = min(low, value)
                    high = max(high, value)
                leaves[leaf, column, lane] = value
            bounds[leaf, column, 0] = low
            bounds[leaf, column, 1] = high


@kernel
def _locate(tree: Tree, coordinates: Array, keys: Array) -> None:
    """Give each query a key: the leaf that it falls in, above its own number."""
    leaves = len(tree.axes)
    half = 1
    while half * 2 < leaves:
        half *= 2
    for query in range(len(keys)):
        keys[query] = 0
    while half >= 2:  # Level by level, so that the queries' lookups overlap.
        for query in range(len(keys)):
            middle = min(keys[query] + np.uint64(half), np.uint64(leaves - 1))
            after = coordinates[query, np.uint32(tree.axes[middle])] >= tree.planes[middle]
            keys[query] += np.uint64(half * after)
        half //= 2
    for query in range(len(keys)):
        keys[query] = (keys[query] << np.uint64(32)) | np.uint64(query)


@inline
def _last_key(distance: float) -> Any:
    """The greatest key within a distance. Empty lanes, at infinity, are never within it."""
    return simd.smallest(simd.as_keys(simd.splat(np.float32(min(distance, 3e38))))) | 15


@kernel
def _descend(
    training: ScaledRows,
    tree: Tree,
    gain: float,
    queries: _Queries,
    nearest: Nearest,
    budget: int,
    gaps: Array,
) -> None:
    """Visit nearest children first. `gaps[depth]` holds the distances to those not yet visited."""
    points, coordinates, norms, order, done = queries
    features = coordinates.shape[1]
    leaf_depth = len(tree.levels)
    zero = simd.splat(np.float32(0))
    for key in order:
        query = int(np.int64(np.uint32(key)))
        # A row within the threshold is rounded about as coarsely as the query is.
        stretch = gain * _MARGIN
        error = 4 * ROUNDING * norms[query] + FLOOR
        if training.squared:  # (a + b)² <= a² (1 + 2**-10) + b² (1 + 2**10)
            stretch = stretch * stretch
            error = (error * error + 1e-300 * gain * gain) * 1100
        bound = _last_key(np.inf)
        work = 0
        depth, node = 0, 0
        while depth >= 0 and work <= budget:
            work += 1
            sums = zero
            if depth == leaf_depth:
                for column in range(features):
                    values = simd.load16(tree.leaves, (node * features + column) * _FAN)
                    gap = values - simd.splat(coordinates[query, column])
                    sums = sums + (gap * gap if training.squared else abs(gap))
            else:
                for column in range(features):
                    at = ((tree.levels[depth] + node) * features + column) * 2 * _FAN
                    here = simd.splat(coordinates[query, column])
                    low = simd.load16(tree.boxes, at)
                    high = simd.load16(tree.boxes, at + _FAN)
                    gap = simd.maximum(simd.maximum(low - here, here - high), zero)
                    sums = sums + (gap * gap if training.squared else gap)
            keys = simd.as_keys(sums)
            while depth >= 0:
                least = simd.smallest(keys)
                if least > bound:
                    depth -= 1
                    keys = simd.load16(gaps, max(depth, 0) * _FAN)
                    node = node // _FAN
                    continue
                lane = least & 15
                keys = simd.without(keys, least)
                if depth < leaf_depth:
                    simd.store(gaps, depth * _FAN, keys)
                    depth += 1
                    node = node * _FAN + lane
                    break
                work += 1
                row = tree.rows[node * _FAN + lane]
                offer(nearest, query, row, distance(training, row, points, query))
                bound = _last_key(kth_distance(nearest, query) * stretch + error)
        done[query] = depth < 0
