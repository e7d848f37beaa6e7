"""Scores that were made elsewhere, by a user's model or in a file, as a job's predictions."""

from dataclasses import dataclass

import numpy as np

from shardscore.array_type import Array
from shardscore.models.own.usage import Reading
from shardscore.models.prediction import About, Logits, Prediction

_LEAST_TOLERANCE = 0.01  # Wide enough for the rounding of float16 and of quantised models.
_LOWEST_LOGIT = -1e30  # Stands in for -inf, as in the logarithm of a probability of 0.


def are_fractions(values: Array) -> Array:
    """For each row, whether all its values lie from 0 to 1, but for rounding."""
    return np.asarray((values.min(axis=1) >= -1e-6) & (values.max(axis=1) <= 1 + 1e-6))


def are_probabilities(values: Array) -> Array:
    """For each row, whether it is a lone probability, or adds up to 1 within its own rounding."""
    in_range = are_fractions(values)
    width = values.shape[1]
    if width == 1:
        return in_range
    with np.errstate(over="ignore", invalid="ignore"):
        gaps = np.abs(values.sum(axis=1, dtype=np.float64) - 1)
    adds_up = gaps <= _LEAST_TOLERANCE
    for unit in (1e-4, 1e-3, 1e-2, 1e-1):
        rows = np.flatnonzero(in_range & ~adds_up & (gaps <= width * unit / 2))
        adds_up[rows] = (np.abs((values[rows] + unit / 2) % unit - unit / 2) < 1e-7).all(axis=1)
    return np.asarray(in_range & adds_up)


def class_scores(values: Array, *, probabilities: bool) -> Array:
    """A score for every output. A lone score is that of the second of two."""
    scores = values.clip(0, 1) if probabilities else values.clip(_LOWEST_LOGIT, None)
    if scores.shape[1] > 1:
        return scores
    second = scores.astype(np.float64)
    return np.hstack([1 - second if probabilities else np.zeros_like(second), second])


def read_scores(
    values: Array, answers: Array | None, reading: Reading, rejected: dict[int, str]
) -> Prediction:
    """`answers` are predicted classes, which stand even where another class scores higher."""
    scale = reading.scale
    columns = {} if answers is None else {"prediction_0": answers}
    if scale == "none":
        return Prediction(None, columns, rejected)
    if probable := scale in ("probabilities", "confidence"):
        outside = np.flatnonzero(~are_fractions(values)).tolist()
        rejected = dict.fromkeys(outside, "a probability lies outside 0 to 1") | rejected
    scores = class_scores(values, probabilities=probable)
    if scale != "confidence":
        scores = scores.take(reading.output_of_class, axis=1)
    elif len(reading.output_of_class) > 2:
        return Prediction(None, columns | {"confidence": scores[:, 1]}, rejected)
    else:
        scores = np.where(columns["prediction_0"][:, None] == 1, scores, scores[:, ::-1])
    if answers is not None and scale != "ranks":
        shares = scores if probable else _softmax(scores.astype(np.float64))
        columns["confidence"] = shares[np.arange(len(answers)), answers].astype(np.float64)
        columns["tied"] = np.zeros(len(answers), np.bool_)
    return Prediction(Logits(scores.__getitem__, probable, scale == "ranks"), columns, rejected)


def _softmax(logits: Array) -> Array:
    shares = np.exp(logits - logits.max(axis=1, keepdims=True))
    return np.asarray(shares / shares.sum(axis=1, keepdims=True))


@dataclass(frozen=True)
class GivenPredictions:
    """Predictions that already exist. Their features are their scores."""

    reading: Reading

    def predict(self, features: Array, about: About) -> Prediction:
        return read_scores(features.astype(np.float64), about.get("answer"), self.reading, {})
