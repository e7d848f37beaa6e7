"""The tree screen, for data with few effective dimensions.

Rows are ordered by median splits, as in a k-d tree. Sixteen rows make a leaf and sixteen nodes make
a parent, so one vector operation handles one feature of a whole leaf or of all a node's children.
"""

from typing import Any, NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute import simd
from shardscore.workers.compute.jit import inline, kernel
from shardscore.workers.compute.resources import Resources
from shardscore.workers.models.knn.exact import Nearest, Space, distance, offer, points_of
from shardscore.workers.models.knn.screens.flat import aligned
from shardscore.workers.models.knn.screens.frame import FLOOR, ROUNDING, Frame

MOST_FEATURES = 64
_FAN = 16
_SUBTREE_ROWS = 2**14  # A subtree of this size is built from a copy that stays in the cache.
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
    def __init__(self, space: Space, frame: Frame, rows: Array, resources: Resources) -> None:
        self._space, self._frame, self._resources = space, frame, resources
        self._tree = _build(space, frame, rows, resources)
        features = space.data.shape[1]
        # The visits that take as long as one query on the flat screen.
        self._budget = 64 + len(rows) * (24 + features) // (160 * (20 + 2 * features))

    def search(self, queries: Space, chosen: Array, nearest: Nearest) -> Array:
        """Fill in `nearest` for the chosen queries, and return those that cost too much here."""
        budget = 2 * self._budget + 8 * nearest.rows.shape[1]
        trial, rest = chosen[:32], chosen[32:]
        given_up = self._search(queries, trial, nearest, budget)
        if len(given_up) * 3 < len(trial):
            parts = self._resources.batches(len(rest), 2**15, least=256)
            missed = self._resources.map(
                lambda part: self._search(queries, rest[part], nearest, budget), parts
            )
            return np.concatenate([given_up, *missed])
        return np.concatenate([given_up, rest])

    def _search(self, queries: Space, batch: Array, nearest: Nearest, budget: int) -> Array:
        points = points_of(queries, batch)
        coordinates, norms = self._frame.coordinates(points, points.shape[1])
        order = np.empty(len(batch), np.uint64)
        _locate(self._tree, coordinates, order)
        order.sort()  # Neighbouring queries then find their leaves in the cache.
        done = np.empty(len(batch), np.bool_)
        gaps = aligned((16, _FAN), np.int32)
        _descend(
            *(self._space, self._tree, self._frame.gain, points, coordinates, norms, order),
            *(batch, nearest, budget, done, gaps),
        )
        return batch[~done]


def _build(space: Space, frame: Frame, rows: Array, resources: Resources) -> Tree:
    count, features = len(rows), space.data.shape[1]
    coordinates = np.empty((count, features), np.float32)

    def convert(part: slice) -> None:
        coordinates[part] = frame.coordinates(points_of(space, rows[part]), features)[0]

    resources.map(convert, resources.batches(count, 2**17 // features))
    leaf_count = -(-count // _FAN)
    leaves, ordered = aligned((leaf_count, features, _FAN), np.float32), np.empty_like(rows)
    axes, planes = np.zeros(leaf_count, np.int32), np.zeros(leaf_count, np.float32)
    bounds = np.empty((leaf_count, features, 2), np.float32)
    keys, size = np.arange(count, dtype=np.uint64), _span(count)

    def split_top(start: int) -> None:
        first = start // _FAN
        _split(coordinates, keys[start : start + size], size, axes[first:], planes[first:])

    while size > _SUBTREE_ROWS:
        resources.map(split_top, range(0, count, size))
        size //= 2

    def finish(start: int) -> None:
        members, first = keys[start : start + size].astype(np.uint32), start // _FAN
        local = coordinates.take(members, axis=0)
        order = np.arange(len(members), dtype=np.uint64)
        for shift in range((size // _FAN).bit_length() - 1):
            _split(local, order, size >> shift, axes[first:], planes[first:])
        places = order.astype(np.uint32)
        ordered[start : start + size] = rows[members[places]]
        _fill_leaves(local, places, leaves[first:], bounds[first:])

    resources.map(finish, range(0, count, size))
    return Tree(leaves, ordered, *_stack_boxes(bounds), axes, planes)


def _span(count: int) -> int:
    return max(_FAN, 1 << (count - 1).bit_length())


def _split(coordinates: Array, keys: Array, size: int, axes: Array, planes: Array) -> None:
    """Halve each run of `size` keys. A key is a sortable coordinate above a row number."""
    half, whole = size // 2, len(keys) // size * size
    _choose_axes(coordinates, coordinates.view(np.int32), keys, size, axes)
    keys[:whole].reshape(-1, size).partition(half, axis=1)
    if len(keys) - whole > half:
        keys[whole:].partition(half)
    middles = keys[half::size].astype(np.uint32)
    places = np.arange(half, len(keys), size) // _FAN
    planes[places] = coordinates[middles, axes[places]]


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
def _choose_axes(coordinates: Array, bits: Array, keys: Array, size: int, axes: Array) -> None:
    for start in range(0, len(keys) - size // 2, size):
        stop = min(start + size, len(keys))
        stride = max(2, size // 64)
        axis, widest = 0, np.float32(-1)
        for column in range(coordinates.shape[1]):
            spread = np.float32(0)
            for at in range(start, (start + stop) // 2, stride):
                one, other = np.uint32(keys[at]), np.uint32(keys[start + stop - 1 - at])
                spread += abs(coordinates[one, column] - coordinates[other, column])
            if spread > widest:
                axis, widest = column, spread
        axes[(start + size // 2) // _FAN] = axis
        for at in range(start, stop):
            row = np.uint32(keys[at])
            value = np.int64(bits[row, axis])
            keys[at] = ((value ^ ((value >> 31) | 0x80000000)) << 32) | row


@kernel
def _fill_leaves(coordinates: Array, places: Array, leaves: Array, bounds: Array) -> None:
    for leaf in range((len(places) + _FAN - 1) // _FAN):
        for column in range(coordinates.shape[1]):
            low, high = np.float32(np.inf), np.float32(-np.inf)
            for lane in range(_FAN):
                value = np.float32(np.inf)
                if leaf * _FAN + lane < len(places):
                    value = coordinates[places[leaf * _FAN + lane], column]
                    low, high = min(low, value), max(high, value)
                leaves[leaf, column, lane] = value
            bounds[leaf, column, 0], bounds[leaf, column, 1] = low, high


@kernel
def _locate(tree: Tree, coordinates: Array, keys: Array) -> None:
    """Give each query a key: the leaf that it falls in, above its own number."""
    leaves, half = len(tree.axes), 1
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
    space: Space,
    tree: Tree,
    gain: float,
    points: Array,
    coordinates: Array,
    norms: Array,
    order: Array,
    batch: Array,
    nearest: Nearest,
    budget: int,
    done: Array,
    gaps: Array,
) -> None:
    """Visit nearest children first. `gaps[depth]` holds the distances to those not yet visited."""
    features, leaf_depth = coordinates.shape[1], len(tree.levels)
    last, zero = nearest.rows.shape[1] - 1, simd.splat(np.float32(0))
    for key in order:
        query = int(np.int64(np.uint32(key)))
        # A row within the threshold is rounded about as coarsely as the query is.
        stretch, error = gain * _MARGIN, 4 * ROUNDING * norms[query] + FLOOR
        if space.squared:  # (a + b)² <= a² (1 + 2**-10) + b² (1 + 2**10)
            stretch, error = stretch * stretch, (error * error + 1e-300 * gain * gain) * 1100
        bound, filled, work = _last_key(np.inf), 0, 0
        depth, node = 0, 0
        while depth >= 0 and work <= budget:
            work += 1
            sums = zero
            if depth == leaf_depth:
                for column in range(features):
                    values = simd.load16(tree.leaves, (node * features + column) * _FAN)
                    gap = values - simd.splat(coordinates[query, column])
                    sums = sums + (gap * gap if space.squared else abs(gap))
            else:
                for column in range(features):
                    at = ((tree.levels[depth] + node) * features + column) * 2 * _FAN
                    here = simd.splat(coordinates[query, column])
                    low, high = simd.load16(tree.boxes, at), simd.load16(tree.boxes, at + _FAN)
                    gap = simd.maximum(simd.maximum(low - here, here - high), zero)
                    sums = sums + (gap * gap if space.squared else gap)
            keys = simd.as_keys(sums)
            while depth >= 0:
                least = simd.smallest(keys)
                if least > bound:
                    depth -= 1
                    keys, node = simd.load16(gaps, max(depth, 0) * _FAN), node // _FAN
                    continue
                lane, keys = least & 15, simd.without(keys, least)
                if depth < leaf_depth:
                    simd.store(gaps, depth * _FAN, keys)
                    depth, node = depth + 1, node * _FAN + lane
                    break
                work += 1
                row = tree.rows[node * _FAN + lane]
                value = distance(space, row, points, query)
                filled = offer(nearest, batch[query], filled, row, value)
                if filled > last:
                    reach = nearest.distances[batch[query], last] * stretch + error
                    bound = _last_key(reach)
        done[query] = depth < 0
