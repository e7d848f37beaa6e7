"""Scoring with softmax weights. Logits are float64 sums in feature order, with the bias last."""

import numpy as np

from shardscore.jobs.scores import NO_RANK, Array, Scores
from shardscore.workers.compute import Resources, kernel
from shardscore.workers.fingerprints import fingerprints
from shardscore.workers.vectors import load1, load8, loadable, splat, store


class SoftmaxModel:
    def __init__(
        self, weights: Array, bias: Array, known_rows: Array, resources: Resources
    ) -> None:
        """`known_rows` holds the sorted fingerprints of the training rows, or is empty."""
        self._bias, self._known_rows, self._resources = bias, known_rows, resources
        padded = np.pad(weights, ((0, 0), (0, -len(bias) % 8)))
        self._panels = padded.reshape(len(weights), -1, 8).transpose(1, 0, 2).copy()

    def score(self, features: Array, truth: Array, *, probabilities: bool = False) -> Scores:
        count, classes = len(features), len(self._bias)
        scores = Scores(
            predictions=np.empty((1, count), np.int32),
            confidence=np.empty(count),
            tied=np.empty(count, np.bool_),
            truth_probability=np.empty(count),
            truth_rank=np.empty(count, np.int32),
            probabilities=np.empty((count, classes)) if probabilities else None,
            repeats=np.empty(count, np.bool_) if len(self._known_rows) else None,
        )
        most = max(16, min(2**18 // features.shape[1], 2**17 // classes))
        self._resources.map(
            lambda part: self._fill(features[part], truth[part], scores, part),
            self._resources.batches(count, most, least=16),
        )
        return scores

    def _fill(self, features: Array, truth: Array, scores: Scores, part: slice) -> None:
        count, classes = len(features), len(self._bias)
        products = np.empty((count, len(self._panels) * 8))
        _multiply(loadable(features), self._panels, products)
        logits, rows = products[:, :classes] + self._bias, np.arange(count)
        scores.predictions[0, part] = best = logits.argmax(axis=1)
        top = logits[rows, best][:, None]
        shares = np.exp(logits - top)
        shares /= shares.sum(axis=1, keepdims=True)
        scores.confidence[part], scores.tied[part] = shares[rows, best], (logits == top).sum(1) > 1
        known = (truth >= 0) & (truth < classes)
        true = np.where(known, truth, 0)
        level = logits[rows, true][:, None]
        ahead = (logits > level) | ((logits == level) & (np.arange(classes) < true[:, None]))
        scores.truth_rank[part] = np.where(known, ahead.sum(axis=1), NO_RANK)
        scores.truth_probability[part] = shares[rows, true] * known
        if scores.probabilities is not None:
            scores.probabilities[part] = shares
        if scores.repeats is not None:
            prints = fingerprints(features)
            places = np.searchsorted(self._known_rows, prints)
            scores.repeats[part] = self._known_rows.take(places, mode="clip") == prints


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
