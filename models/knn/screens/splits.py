"""An order that puts near rows together: repeated median splits, as in a k-d tree."""

from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute.jit import kernel
from shardscore.models.compute.resources import Resources

_SUBTREE_ROWS = 2**14  # A subtree of this size is split in a copy that stays in the cache.


class Splits(NamedTuple):
    order: Array
    axes: Array
    planes: Array
    """With `axes`, the split just before each leaf."""


def split_rows(coordinates: Array, leaf_rows: int, resources: Resources) -> Splits:
    """Order float32 rows so that each run of `leaf_rows`, a power of two, is compact."""
    count = len(coordinates)
    leaves = -(-count // leaf_rows)
    splits = Splits(
        np.empty(count, np.int32), np.zeros(leaves, np.int32), np.zeros(leaves, np.float32)
    )
    keys = np.arange(count, dtype=np.uint64)
    size = max(leaf_rows, 1 << (count - 1).bit_length())

    def halve(values: Array, keys: Array, start: int, size: int) -> None:
        """Halve each run of `size` keys. A key is a sortable coordinate above a row number."""
        axes, planes = splits.axes[start // leaf_rows :], splits.planes[start // leaf_rows :]
        half = size // 2
        whole = len(keys) // size * size
        _choose_axes(values, values.view(np.int32), keys, size, leaf_rows, axes)
        keys[:whole].reshape(-1, size).partition(half, axis=1)
        if len(keys) - whole > half:
            keys[whole:].partition(half)
        middles = keys[half::size].astype(np.uint32)
        places = np.arange(half, len(keys), size) // leaf_rows
        planes[places] = values[middles, axes[places]]

    def split_top(start: int) -> None:
        halve(coordinates, keys[start : start + size], start, size)

    def split_subtree(start: int) -> None:
        members = keys[start : start + size].astype(np.uint32)
        local = coordinates.take(members, axis=0)
        order = np.arange(len(members), dtype=np.uint64)
        for depth in range((size // leaf_rows).bit_length() - 1):
            halve(local, order, start, size >> depth)
        splits.order[start : start + size] = members[order.astype(np.uint32)]

    while size > _SUBTREE_ROWS:
        resources.map(split_top, range(0, count, size))
        size //= 2
    resources.map(split_subtree, range(0, count, size))
    return splits


@kernel
def _choose_axes(
    coordinates: Array, bits: Array, keys: Array, size: int, leaf_rows: int, axes: Array
) -> None:
    """Find the axis along which each run spreads most, and put that coordinate in its keys."""
    for start in range(0, len(keys) - size // 2, size):
        stop = min(start + size, len(keys))
        stride = max(2, size // 64)
        axis = 0
        widest = np.float32(-1)
        for column in range(coordinates.shape[1]):
            spread = np.float32(0)
            for at in range(start, (start + stop) // 2, stride):
                one = np.uint32(keys[at])
                other = np.uint32(keys[start + stop - 1 - at])
                spread += abs(coordinates[one, column] - coordinates[other, column])
            if spread > widest:
                axis = column
                widest = spread
        axes[(start + size // 2) // leaf_rows] = axis
        for at in range(start, stop):
            row = np.uint32(keys[at])
            value = np.int64(bits[row, axis])
            # Flipping the sign bit, or all bits of a negative number, orders floats as integers.
            keys[at] = ((value ^ ((value >> 31) | 0x80000000)) << 32) | row
