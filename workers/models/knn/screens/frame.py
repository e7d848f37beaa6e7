"""The float32 coordinates that all screens start from: centred, near unit size, and clamped.

Clamping never increases a distance, so it keeps every lower bound valid while ruling out overflow.
"""

from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.jit import kernel
from shardscore.workers.compute.simd import load8, maximum, minimum, splat, store, total

ROUNDING = 2.0**-24
"""The largest relative error of one float32 operation."""
SLACK = 2.0**-20
"""Relative slack that covers the handful of float32 operations around a screen's inner loop."""
FLOOR = 1e-15
"""Absolute slack that covers float32 underflow."""
_CLAMP = 1e15


class Frame(NamedTuple):
    centre: Array
    gain: float
    """A power of two, so that multiplying by it is exact."""
    squared: bool

    def coordinates(self, points: Array, width: int) -> tuple[Array, Array]:
        """The points as float32, padded with zeros to `width`, and their L2 (or L1) norms."""
        make = np.empty if width == points.shape[1] else np.zeros
        coordinates, norms = make((len(points), width), np.float32), np.empty(len(points))
        _convert(self, points, coordinates, norms)
        return coordinates, norms


def fit_frame(sample: Array, squared: bool) -> Frame:
    """Centre on the mean of a sample, less its outliers."""
    middle = np.sort(sample[:63], axis=0)[min(63, len(sample)) // 2]
    reach = np.abs(sample - middle).max(axis=1)
    typical = float(np.sort(reach)[len(reach) * 9 // 10]) or float(reach.max()) or 1.0
    centre = sample[reach <= 4 * typical].mean(axis=0)
    return Frame(centre, 2.0 ** -int(np.clip(np.log2(typical), -500, 500)), squared)


@kernel
def _convert(frame: Frame, points: Array, coordinates: Array, norms: Array) -> None:
    count, width = points.shape
    low, high = splat(-_CLAMP), splat(_CLAMP)
    for row in range(count):
        lanes = splat(0.0)
        for column in range(0, width & -8, 8):
            centred = load8(points, row * width + column) - load8(frame.centre, column)
            values = minimum(maximum(centred * splat(frame.gain), low), high)
            store(coordinates, row * coordinates.shape[1] + column, values)
            lanes = lanes + (values * values if frame.squared else abs(values))
        norm = total(lanes)
        for column in range(width & -8, width):
            value = (points[row, column] - frame.centre[column]) * frame.gain
            value = min(max(value, -_CLAMP), _CLAMP)
            coordinates[row, column] = value
            norm += value * value if frame.squared else abs(value)
        norms[row] = np.sqrt(norm) if frame.squared else norm
