"""From a model's outputs to one row of numbers for each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardscore.array_type import Array
from shardscore.errors import InputError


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


def as_rows(output: Array, rows: int, class_names: Sequence[Any]) -> Array:
    """The output as a (rows, width) array of its own, since a model may reuse its buffer.

    Words become their places among the model's class names.
    """
    if output.dtype.kind in "OU" and class_names:
        places = {name: place for place, name in enumerate(class_names)}
        output = np.vectorize(places.__getitem__, [np.int64])(output)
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
    return output.reshape(rows, -1).astype(np.float64 if output.itemsize > 8 else output.dtype)
