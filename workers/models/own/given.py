"""Predictions that already exist. A row holds its class's index, and then any scores."""

from collections.abc import Sequence

import numpy as np

from shardscore.array_type import Array
from shardscore.workers.models.own.outputs import are_fractions, class_scores
from shardscore.workers.models.prediction import Logits, Prediction

NO_PREDICTION = -1
"""In place of the index, where the highest score is to win."""


class GivenClasses:
    def predict(self, features: Array, row_numbers: Array) -> Prediction:
        return Prediction(None, {"prediction_0": features[:, 0].astype(np.int32)})


class GivenScores:
    def __init__(self, output_of_class: Sequence[int], are_probabilities: bool) -> None:
        self._output_of_class, self._are_probabilities = output_of_class, are_probabilities

    def predict(self, features: Array, row_numbers: Array) -> Prediction:
        given, values = features[:, 0].astype(np.int32), features[:, 1:].astype(np.float64)
        scores = class_scores(values, self._are_probabilities).take(self._output_of_class, axis=1)
        logits, rejected = Logits.of(scores, are_probabilities=self._are_probabilities), {}
        if self._are_probabilities:
            outside = np.flatnonzero(~are_fractions(values)).tolist()
            rejected = dict.fromkeys(outside, "a probability lies outside 0 to 1")
        if (given == NO_PREDICTION).all():
            return Prediction(logits, rejected=rejected)
        # The prediction stands even where another class scores higher, as after a threshold.
        shares = scores if self._are_probabilities else _softmax(scores)
        confidence = shares[np.arange(len(given)), given]
        columns = {
            "prediction_0": given,
            "confidence": confidence,
            "tied": np.zeros(len(given), bool),
        }
        return Prediction(logits, columns, rejected)


def _softmax(logits: Array) -> Array:
    shares = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(shares / shares.sum(axis=1, keepdims=True))
