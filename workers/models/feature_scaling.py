"""Feature scaling, fitted on the training set: a feature becomes (value - shift) / scale."""

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.jit import kernel
from shardscore.workers.compute.simd import load1, loadable


def fit_scaling(features: Array, method: str, constant: float = 1.0) -> tuple[Array, Array]:
    """Return (shift, scale) in float64. A feature that never varies gets the scale `constant`.

    Sums run down the rows in order, on every machine.
    """
    rows, width = features.shape
    if method == "none":
        return np.zeros(width), np.ones(width)
    data = loadable(features)
    low, high, sums = np.full(width, np.inf), np.full(width, -np.inf), np.zeros(width)
    _add_columns(data, low, high, sums)
    shift, scale = low, high - low
    if method == "standard":
        shift, squares = np.where(low == high, low, sums / rows), np.zeros(width)
        _add_squares(data, shift, squares)
        scale = np.sqrt(squares / rows)
    return shift, np.where(scale > 0, scale, constant)


@kernel
def _add_columns(data: Array, low: Array, high: Array, sums: Array) -> None:
    rows, width = data.shape
    for row in range(rows):
        for column in range(width):
            value = load1(data, row * width + column)
            low[column] = min(low[column], value)
            high[column] = max(high[column], value)
            sums[column] += value


@kernel
def _add_squares(data: Array, mean: Array, squares: Array) -> None:
    rows, width = data.shape
    for row in range(rows):
        for column in range(width):
            deviation = load1(data, row * width + column) - mean[column]
            squares[column] += deviation * deviation
