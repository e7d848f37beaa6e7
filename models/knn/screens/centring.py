"""The float32 coordinates that screens start from: centred, near unit size, and clamped.

Clamping never increases a distance, so it keeps every lower bound valid while ruling out overflow.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute.jit import inline, kernel
from shardscore.models.compute.simd import load8, maximum, minimum, prefetch, splat, store, total
from shardscore.models.knn.exact import ScaledRows, eight_coordinates, one_coordinate, points_of

ROUNDING = 2.0**-24
"""The largest relative error of one float32 operation."""
SLACK = 2.0**-20
"""Relative slack that covers the handful of float32 operations around a screen's inner loop."""
FLOOR = 1e-15
"""Absolute slack that covers float32 underflow."""
_CLAMP = 1e15


class Centring(NamedTuple):
    centre: Array
    gain: float
    """A power of two, so that multiplying by it is exact."""

    def arrays(self) -> dict[str, Array]:
        return {"centre": self.centre, "gain": np.array([self.gain])}

    @classmethod
    def from_arrays(cls, arrays: dict[str, Array]) -> "Centring":
        return cls(arrays["centre"], arrays["gain"].item())

    def coordinates(self, rows: ScaledRows, chosen: Array, width: int = 0) -> tuple[Array, Array]:
        """The chosen rows as float32, padded with zeros to `width`, and their L2 (or L1) norms."""
        coordinates = np.empty((len(chosen), max(width, len(self.centre))), np.float32)
        norms = np.empty(len(chosen))
        _convert(self, rows, chosen.astype(np.int32, copy=False), coordinates, norms)
        return coordinates, norms


def sample_rows(rows: Array, size: int) -> Array:
    return np.random.default_rng(0).choice(rows, min(size, len(rows)), replace=False)


def fit_centring(training: ScaledRows, rows: Array) -> Centring:
    """Centre on the mean of a sample, less its outliers."""
    size = min(512, max(8, 2**17 // training.data.shape[1]))
    sample = points_of(training, sample_rows(rows, size))
    middle = np.sort(sample[:31], axis=0)[min(31, len(sample)) // 2]
    reach = np.abs(sample - middle).max(axis=1)
    typical = float(np.sort(reach)[len(reach) * 9 // 10]) or float(reach.max()) or 1.0
    centre = sample[reach <= 4 * typical].mean(axis=0)
    return Centring(centre, 2.0 ** -int(np.clip(np.log2(typical), -500, 500)))


def aligned(shape: tuple[int, ...], dtype: type) -> Array:
    """An empty array that starts on a cache line; a load across two lines costs double."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


@kernel
def _convert(
    centring: Centring, rows: ScaledRows, chosen: Array, coordinates: Array, norms: Array
) -> None:
    width = rows.data.shape[1]
    per_line = 64 // rows.data.itemsize
    for index in range(len(chosen)):
        coming = chosen[min(index + 2, len(chosen) - 1)]
        for column in range(0, min(width, 32 * per_line), per_line):
            prefetch(rows.data, coming * width + column)
        row, out = chosen[index], coordinates[index]
        if rows.scaled:
            norms[index] = _convert_row(centring, rows, row, out, True, rows.unit, rows.squared)
        elif rows.unit:
            norms[index] = _convert_row(centring, rows, row, out, False, True, True)
        else:
            norms[index] = _convert_row(centring, rows, row, out, False, False, rows.squared)


@inline
def _convert_row(
    centring: Centring,
    rows: ScaledRows,
    row: int,
    out: Array,
    scaled: bool,
    unit: bool,
    squared: bool,
) -> Any:
    width = rows.data.shape[1]
    first = row * width
    length = rows.lengths[row] if unit else 1.0
    lanes = splat(0.0)
    low = splat(-_CLAMP)
    high = splat(_CLAMP)
    for column in range(0, width & -8, 8):
        values = eight_coordinates(rows, first, column, length, scaled, unit)
        values = (values - load8(centring.centre, column)) * splat(centring.gain)
        values = minimum(maximum(values, low), high)
        store(out, column, values)
        lanes = lanes + (values * values if squared else abs(values))
    norm = total(lanes)
    for column in range(width & -8, width):
        value = one_coordinate(rows, first, column, length, scaled, unit) - centring.centre[column]
        value = min(max(value * centring.gain, -_CLAMP), _CLAMP)
        out[column] = value
        norm += value * value if squared else abs(value)
    for column in range(width, len(out)):
        out[column] = 0
    return np.sqrt(norm) if squared else norm
