"""Scoring with softmax weights. Logits are float64 sums in feature order, with the bias last."""

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.compute.jit import kernel
from shardscore.workers.compute.resources import Resources
from shardscore.workers.compute.simd import load1, load8, loadable, splat, store
from shardscore.workers.models.fingerprints import fingerprints
from shardscore.workers.models.prediction import Logits, Prediction


class SoftmaxModel:
    def __init__(
        self, weights: Array, bias: Array, known_rows: Array, resources: Resources
    ) -> None:
        """`known_rows` holds the sorted fingerprints of the training rows, or is empty."""
        self._bias, self._known_rows, self._resources = bias, known_rows, resources
        padded = np.pad(weights, ((0, 0), (0, -len(bias) % 8)))
        self._panels = padded.reshape(len(weights), -1, 8).transpose(1, 0, 2).copy()

    def predict(self, features: Array, row_numbers: Array) -> Prediction:
        def logits(part: slice) -> Array:
            products = np.empty((len(features[part]), len(self._panels) * 8))
            _multiply(loadable(features[part]), self._panels, products)
            return np.asarray(products[:, : len(self._bias)] + self._bias)

        if len(self._known_rows) == 0:
            return Prediction(Logits(logits))
        prints = fingerprints(features)
        places = np.searchsorted(self._known_rows, prints)
        repeat = self._known_rows.take(places, mode="clip") == prints
        return Prediction(Logits(logits), {"fingerprint": prints, "repeat": repeat})


@kernel
def _multiply(data: Array, panels: Array, products: Array) -> None:
    """Four rows by eight classes at a time. A short last group repeats the last row."""
    count, width = data.shape
    for panel in range(len(panels)):
        for a in range(0, count, 4):
            b, c, d = min(a + 1, count - 1), min(a + 2, count - 1), min(a + 3, count - 1)
            sum_a = sum_b = sum_c = sum_d = splat(0.0)
            for column in range(width):
                weights = load8(panels, (panel * width + column) * 8)
                sum_a = sum_a + splat(load1(data, a * width + column)) * weights
                sum_b = sum_b + splat(load1(data, b * width + column)) * weights
                sum_c = sum_c + splat(load1(data, c * width + column)) * weights
                sum_d = sum_d + splat(load1(data, d * width + column)) * weights
            for row, sums in ((a, sum_a), (b, sum_b), (c, sum_c), (d, sum_d)):
                store(products, row * products.shape[1] + panel * 8, sums)
