"""A 64-bit hash of each row's values, the same for equal rows whatever their dtype."""

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.jit import kernel
from shardscore.workers.compute.simd import load1, loadable


def fingerprints(features: Array) -> Array:
    prints, values = np.empty(len(features), np.uint64), np.empty(features.shape[1])
    _hash_rows(loadable(features), values, values.view(np.uint64), prints)
    return prints


@kernel
def _hash_rows(data: Array, values: Array, bits: Array, prints: Array) -> None:
    rows, width = data.shape
    for row in range(rows):
        for column in range(width):
            values[column] = load1(data, row * width + column) + 0.0  # Turns -0.0 into 0.0.
        total = np.uint64(0)
        for column in range(width):
            mixed = bits[column] + np.uint64(column + 1) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
            total += mixed ^ (mixed >> np.uint64(32))
        prints[row] = total
