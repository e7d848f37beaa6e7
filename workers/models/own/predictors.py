"""A user's model as a predictor: a classifier that gives scores, or an encoder of features."""

from collections.abc import Sequence

import numpy as np

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.workers.compute.resources import Resources
from shardscore.workers.models.own.batches import BatchRunner
from shardscore.workers.models.own.forms.base import LoadedModel
from shardscore.workers.models.own.outputs import are_probabilities, class_scores
from shardscore.workers.models.own.tracebacks import model_error
from shardscore.workers.models.own.usage import TrialResult
from shardscore.workers.models.prediction import Logits, Prediction

_NOT_PROBABILITIES = (
    "the model's outputs are not probabilities, as they were in its trial; if they are logits, "
    "give --model-scores logits"
)


class TriedModel:
    """A model that has passed its trial, and is held to what it did there."""

    def __init__(
        self,
        model: LoadedModel,
        name: str,
        trial: TrialResult,
        good_row: Array,
        resources: Resources,
    ) -> None:
        """`good_row` is a batch of one row, which the model scored in its trial."""
        if model.version != trial.version:
            raise InputError(
                f"This worker has version {model.version} of {name}, but the job was made with "
                f"version {trial.version}. Give the workers the same code, and restart them."
            )
        self.trial, self._name, self._good_row = trial, name, good_row
        self._runner = BatchRunner(model, trial.setup, resources, trial.width)

    def outputs(self, rows: Array) -> tuple[Array, dict[int, str]]:
        """The model's values for each row, and the rows for which it raised an error."""
        outputs = self._runner.run(rows)
        # If even the good row fails now, the model has broken and the rows are not to blame.
        if outputs.raised and (error := self._runner.run(self._good_row).first_error):
            raise model_error(f"{self._name} now fails even on a row of its trial", error)
        return outputs.gathered(len(rows), self.trial.width, self.trial.dtype), outputs.raised


class OwnClassifier:
    def __init__(self, model: TriedModel, output_of_class: Sequence[int]) -> None:
        """`output_of_class` says, for each of the job's classes, which output is its score."""
        self._model, self._output_of_class = model, np.array(output_of_class)

    def predict(self, features: Array, row_numbers: Array) -> Prediction:
        values, rejected = self._model.outputs(features)
        probabilities = self._model.trial.are_probabilities
        # A logit of -inf only rules its class out, so it is the highest score that must be finite.
        _reject_unless_finite(values.max(axis=1, keepdims=True), rejected)
        if probabilities:
            for row in np.flatnonzero(~are_probabilities(values)).tolist():
                rejected.setdefault(row, _NOT_PROBABILITIES)
        values[list(rejected)] = 0
        scores = class_scores(values, probabilities).take(self._output_of_class, axis=1)
        return Prediction(Logits.of(scores, are_probabilities=probabilities), rejected=rejected)


class Encoder:
    def __init__(self, model: TriedModel) -> None:
        self._model = model

    def predict(self, features: Array, row_numbers: Array) -> Prediction:
        values, rejected = self._model.outputs(features)
        _reject_unless_finite(values, rejected)
        values[list(rejected)] = 0
        return Prediction(None, {"features": values}, rejected)


def _reject_unless_finite(values: Array, rejected: dict[int, str]) -> None:
    for row in np.flatnonzero(~np.isfinite(values).all(axis=1)).tolist():
        what = "NaN" if np.isnan(values[row]).any() else "infinity"
        rejected.setdefault(row, f"the model returned {what}")
