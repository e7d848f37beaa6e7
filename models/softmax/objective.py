"""Weighted cross-entropy over some rows and its gradient, in one pass that copies no features.

Parameters are one matrix, called a point: a row for each scaled feature, then the bias.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.models.compute import lanes, products
from shardscore.models.compute.jit import inline, kernel
from shardscore.models.compute.resources import Resources
from shardscore.models.compute.simd import loadable, store, total

_MOST_TASKS = 32
_LEAST_PRODUCTS_PER_TASK = 2**24


class Evaluation(NamedTuple):
    loss: float
    """The weighted mean cross-entropy."""
    accuracy: float
    gradient: Array
    misses: Array
    """For each row, its share of the weight times the probability given to the wrong classes."""
    squared_lengths: Array
    """Of each scaled row."""


@dataclass
class Examples:
    """Labelled rows, which the solver sees as (features[rows] - shift) / scale and then a 1."""

    features: Array
    rows: Array
    labels: Array
    """One for each of `rows`."""
    weights: Array
    """Each row's weight in the loss."""
    shift: Array
    scale: Array
    resources: Resources

    @cached_property
    def shares(self) -> Array:
        return np.asarray(self.weights / self.weights.sum())

    def subset(self, chosen: Array) -> "Examples":
        rows = self.rows[chosen]
        labels = self.labels[chosen]
        weights = self.weights[chosen]
        return replace(self, rows=rows, labels=labels, weights=weights)

    def scaled(self, places: Array | slice, dtype: Any) -> Array:
        values = self.features[self.rows[places]]
        result = np.ones((len(values), len(self.shift) + 1), dtype)
        for part in Resources().batches(len(values), max(1, 2**16 // len(self.shift))):
            np.divide(values[part] - self.shift, self.scale, out=result[part, :-1])
        return result

    def evaluate(self, point: Array, dtype: Any) -> Evaluation:
        """Products have the precision `dtype`. The result does not depend on the threads."""
        count = len(self.rows)
        (width, classes) = point.shape
        data = loadable(self.features)
        weights = products.padded_copy(point, dtype)
        scaling = self._scaling(width, dtype)
        misses, squared_lengths = np.empty(count), np.empty(count)
        height = products.block_height(count, classes)
        padded_classes = classes + -classes % products.ROW_MULTIPLE

        def add_up(part: slice) -> tuple[float, int, Array]:
            block = products.padded_zeros(height, width, dtype)
            slopes = products.padded_zeros(height, padded_classes, dtype)
            gradient = products.padded_zeros(padded_classes, width, dtype)
            given = data, self.rows[part], self.labels[part], self.shares[part], scaling
            outputs = gradient, misses[part], squared_lengths[part]
            loss, right = _add_rows(*given, weights, classes, block, slopes, *outputs)
            return loss, right, gradient[:classes, :width]

        size = max(
            count // _MOST_TASKS + 1, _LEAST_PRODUCTS_PER_TASK // (weights.size + 1024), height
        )
        parts = [slice(start, start + size) for start in range(0, count, size)]
        losses, right, gradients = zip(*self.resources.map(add_up, parts), strict=True)
        gradient = np.zeros((classes, width))
        for addend in gradients:
            gradient += addend
        return Evaluation(
            sum(losses), sum(right) / count, gradient.T.copy(), misses, squared_lengths
        )

    def _scaling(self, width: int, dtype: Any) -> Array:
        """What `load_row` takes. The subtraction is in float64 unless float32 holds both sides."""
        fits = (
            np.can_cast(self.features.dtype, dtype)
            and (self.shift.astype(dtype) == self.shift).all()
        )
        scaling = np.zeros((2, width + -width % 16), dtype if fits else np.float64)
        scaling[:, : width - 1] = self.shift, 1 / self.scale
        scaling[:, width - 1] = -1, 1  # A row's end reads as 0, which this turns into the bias's 1.
        return scaling


@kernel
def _add_rows(
    data: Array,
    rows: Array,
    labels: Array,
    shares: Array,
    scaling: Array,
    weights: Array,
    classes: int,
    block: Array,
    slopes: Array,
    gradient: Array,
    misses: Array,
    squared_lengths: Array,
) -> tuple[float, int]:
    """Add to the transposed gradient. Return the loss, and how many rows are classified rightly."""
    loss, right = 0.0, 0
    for start in range(0, len(rows), len(block)):
        count = min(len(block), len(rows) - start)
        for place in range(count):
            row = start + place
            squared_lengths[row] = products.load_row(data, rows[row], scaling, block, place)
        products.clear(slopes)
        products.multiply_add(block, weights, slopes, count, len(weights), False)
        for place in range(count):
            row = start + place
            row_loss, is_right = _to_slopes(slopes, place, classes, labels[row], shares[row])
            loss += shares[row] * row_loss
            right += is_right
            misses[row] = -slopes[place, labels[row]]
        products.multiply_add(slopes.T, block, gradient, classes, count, False)
    return loss, right


@inline
def _to_slopes(
    logits: Array, row: int, classes: int, label: int, share: float
) -> tuple[float, bool]:
    """Replace a row's logits by the slopes of `share` times its loss.

    The wrong classes are added up apart from the right one, so a tiny loss keeps its precision.
    """
    start = row * logits.shape[1]
    step = lanes.VECTOR_BYTES // logits.itemsize
    top = lanes.greatest_score(logits, start, classes, logits)
    behind = np.float64(top) - logits[row, label]
    is_right = behind == 0 and lanes.count_reaching(logits, start, label, logits, top) == 0
    sums = lanes.filled(logits, 0.0)
    for at in range(0, classes, step):
        gaps = lanes.load_scores(logits, start + at, classes - at, logits) - lanes.filled(
            logits, top
        )
        odds = lanes.zero_lane(lanes.exponential(gaps), label - at)
        store(logits, start + at, odds)
        sums = sums + odds
    wrong = total(sums)
    if behind == 0:
        whole = wrong + 1
        loss = math.log1p(wrong)
    else:
        whole = wrong + math.exp(-behind)
        loss = behind + math.log(whole)
    factor = share / whole
    for at in range(0, classes, step):
        odds = lanes.load_scores(logits, start + at, step, logits)
        store(logits, start + at, odds * lanes.filled(logits, factor))
    logits[row, label] = -wrong * factor
    return loss, is_right


class Iterate(NamedTuple):
    """The objective at a point, penalty included."""

    point: Array
    value: float
    gradient: Array
    evaluation: Evaluation
    noise: float
    """A change in `value` that rounding can explain."""
