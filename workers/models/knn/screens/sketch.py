"""Sketches: short codes whose distance, less both rows' errors, never exceeds the true distance.

A sketch maps frame coordinates through a projection that cannot lengthen a difference (orthonormal
columns for L2, sums of disjoint groups for L1), then rounds to bytes or stays in float32.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute import simd
from shardscore.workers.compute.jit import kernel
from shardscore.workers.models.knn.screens.frame import FLOOR, ROUNDING, SLACK, Frame
from shardscore.workers.models.knn.screens.microkernel import (
    BYTE_DOT,
    BYTE_L1,
    FLOAT_DOT,
    FLOAT_L1,
    QUERY_LIMITS,
    ROW_LIMITS,
    RUN_BYTES,
)

MOST_BYTES = 16384
"""The widest byte sketch: float32 lanes add this many squared codes exactly."""
_FIRST_LANE = np.array([1, 1, 0, 0] * 4, np.float32)


def padded(width: int, multiple: int = 16) -> int:
    return -(-width // multiple) * multiple


class Codes(NamedTuple):
    codes: Array
    """uint8 (rows, bytes)."""
    step: Array
    """The size of one unit of a row's codes."""
    square: Array
    """The squared length of what the codes stand for; 0 for L1."""
    error: Array
    """A bound on the distance between that and the row's exact projection."""


@dataclass(frozen=True)
class Sketch:
    frame: Frame
    operation: int
    projection: Array | None = None
    """float32 (features, width), or None to keep the features as they are."""
    low: Array | None = None
    """BYTE_L1 only: what code 0 stands for in each column. All columns share one `step`."""
    step: float = 1.0
    input_rounding: float = 0.0
    """FLOAT_DOT only: the relative error with which the hardware reads each factor."""

    @classmethod
    def floats(cls, frame: Frame, input_rounding: float = 0.0) -> "Sketch":
        return cls(frame, FLOAT_DOT if frame.squared else FLOAT_L1, input_rounding=input_rounding)

    @property
    def rounded(self) -> bool:
        return self.operation in (BYTE_DOT, BYTE_L1)

    @cached_property
    def width(self) -> int:
        if self.projection is not None:
            return int(self.projection.shape[1])
        return padded(len(self.frame.centre), 16 if self.rounded else 1)

    @property
    def row_bytes(self) -> int:
        return self.width * (1 if self.rounded else 4)

    @cached_property
    def stretch(self) -> float:
        """A bound on the sketch distance for each unit of true distance."""
        excess = 0.0
        if self.operation == FLOAT_L1:
            excess = self._sum_error
        elif self.projection is not None and self.frame.squared:
            columns = self.projection.astype(np.float64)
            excess = float(np.linalg.norm(columns.T @ columns - np.eye(self.width)))
        return self.frame.gain * (1 + excess + SLACK)

    @property
    def _sum_error(self) -> float:
        """The relative error of a float32 sum over the features, in any order."""
        return 1.1 * (len(self.frame.centre) + 2) * ROUNDING

    @property
    def lean(self) -> float:
        """A float32 dot product is off by at most lean * |query| * the row's error."""
        if self.operation != FLOAT_DOT:
            return 0.0
        return (self._sum_error + 2.01 * self.input_rounding) / (2 * ROUNDING)

    def project(self, points: Array) -> tuple[Array, Array]:
        """The float32 projections, and a bound on each one's error."""
        if self.projection is None:
            values, norms = self.frame.coordinates(points, self.width)
            return values, norms * (2 * ROUNDING)
        coordinates, norms = self.frame.coordinates(points, points.shape[1])
        spread = np.sqrt(self.width) if self.frame.squared else 1.0
        return coordinates @ self.projection, norms * (self._sum_error * spread)

    def encode(self, points: Array, *, queries: bool = False) -> Codes:
        values, error = self.project(points)
        step, square = np.full(len(points), self.step), np.zeros(len(points))
        if not self.rounded:
            if self.frame.squared:
                square = np.square(error / (2 * ROUNDING))
            return Codes(values.view(np.uint8), step, square, error)
        codes = Codes(np.empty(values.shape, np.uint8), step, square, error)
        if self.low is not None:
            _round_alike(values, self.low, self.step, codes)
        else:
            _round_each(values, *((*QUERY_LIMITS, 0) if queries else (*ROW_LIMITS, 128)), codes)
        return codes


@kernel
def _round_each(values: Array, levels: float, length: float, offset: int, out: Codes) -> None:
    """Round each row with a step of its own, so that an outlier coarsens no other row."""
    count, width = values.shape
    zero, shift = simd.splat(np.float32(0)), simd.splat(np.float32(offset))
    for row in range(count):
        first = row * width
        peaks, longest = simd.splat(np.float32(FLOOR)), 0.0
        for run in range(first, first + width, RUN_BYTES):
            squares = zero
            for at in range(run, min(run + RUN_BYTES, first + width), 16):
                sizes = abs(simd.load16(values, at))
                peaks, squares = simd.maximum(sizes, peaks), squares + sizes * sizes
            lane = simd.total(squares * simd.load16(_FIRST_LANE, 0))
            longest = max(longest, lane, simd.total(squares) - lane)
        # Rounding lengthens a lane's 32 codes by under 3.
        step = np.float32(
            max(-simd.smallest(zero - peaks) / levels, np.sqrt(longest) / (length - 3))
        )
        inverse = simd.splat(np.float32(1 / step))
        squares, misses = zero, zero
        for at in range(first, first + width, 16):
            exact = simd.load16(values, at) * inverse
            codes = simd.nearest_whole(exact)
            simd.store(out.codes, at, codes + shift)
            squares = squares + codes * codes
            misses = misses + (exact - codes) * (exact - codes)
        square = simd.total(squares)
        out.step[row] = step
        out.square[row] = square * step * step
        out.error[row] += step * (np.sqrt(simd.total(misses)) * 1.001 + np.sqrt(square) * SLACK)


@kernel
def _round_alike(values: Array, low: Array, step: float, out: Codes) -> None:
    """Round all rows to one grid. Clamping to its ends only shortens distances, so it is free."""
    count, width = values.shape
    zero, top = simd.splat(np.float32(0)), simd.splat(np.float32(255))
    inverse = simd.splat(np.float32(1 / step))
    for row in range(count):
        misses = zero
        for column in range(0, width, 16):
            exact = (simd.load16(values, row * width + column) - simd.load16(low, column)) * inverse
            exact = simd.minimum(simd.maximum(exact, zero), top)
            codes = simd.nearest_whole(exact)
            simd.store(out.codes, row * width + column, codes)
            misses = misses + abs(exact - codes)
        out.error[row] += step * (simd.total(misses) * 1.001 + width * 255 * SLACK)
