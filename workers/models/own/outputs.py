"""From a model's outputs to one row of numbers for each row, and from those to class scores."""

import numpy as np

from shardscore.array_type import Array
from shardscore.errors import InputError

# Wide enough for the rounding of float16 and of quantised models.
_PROBABILITY_TOLERANCE = 0.01
# Stands in for the logit -inf, as in the logarithm of a probability of 0.
_LOWEST_LOGIT = -1e30


def choose_output(outputs: dict[str, Array], wanted: str | None) -> Array:
    """The output that the user named, or else the only one that holds floats."""
    listed = ", ".join(map(repr, outputs)) or "none that is an array"
    if wanted is not None:
        if wanted not in outputs:
            raise InputError(f"it has no output {wanted!r} for --model-output. It has {listed}.")
        return outputs[wanted]
    floats = [output for output in outputs.values() if output.dtype.kind == "f"]
    candidates = floats or list(outputs.values())
    if len(candidates) != 1:
        raise InputError(f"it has several outputs: {listed}. Choose one with --model-output.")
    return candidates[0]


def as_rows(output: Array, rows: int) -> Array:
    """The output as a (rows, width) array of its own, since a model may reuse its buffer."""
    if output.dtype.kind not in "fiub":
        raise InputError(
            "its output does not hold numbers. It must give scores, as `predict_proba` does, and "
            "not the names of classes."
        )
    if output.ndim == 0 or len(output) != rows or output.size == 0:
        raise InputError(
            f"it gave an output of shape {output.shape} for {rows} rows. It must give a row of "
            "numbers for each."
        )
    return output.reshape(rows, -1).copy()


def are_fractions(values: Array) -> Array:
    """For each row, whether all its values lie from 0 to 1, but for rounding."""
    return np.asarray((values.min(axis=1) >= -1e-6) & (values.max(axis=1) <= 1 + 1e-6))


def are_probabilities(values: Array) -> Array:
    """For each row, whether it could be a distribution over classes, or one class's probability."""
    in_range = are_fractions(values)
    if values.shape[1] == 1:
        return in_range
    with np.errstate(over="ignore", invalid="ignore"):
        totals = values.sum(axis=1, dtype=np.float64)
    return np.asarray(in_range & (np.abs(totals - 1) <= _PROBABILITY_TOLERANCE))


def class_scores(values: Array, probabilities: bool) -> Array:
    """A score for every class. A single output is that of the second of two classes."""
    scores = values.clip(0, 1) if probabilities else values.clip(_LOWEST_LOGIT, None)
    if scores.shape[1] > 1:
        return scores
    second = scores.astype(np.float64)
    return np.hstack([1 - second if probabilities else np.zeros_like(second), second])
