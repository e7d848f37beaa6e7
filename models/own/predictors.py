"""A user's model as a predictor: a classifier that gives scores, or an encoder of features."""

import numpy as np

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.models.compute.resources import Resources
from shardscore.models.own.batches import BatchRunner
from shardscore.models.own.forms.base import LoadedModel
from shardscore.models.own.scores import are_fractions, are_probabilities, read_scores
from shardscore.models.own.tracebacks import model_error
from shardscore.models.own.usage import Reading, TrialResult
from shardscore.models.prediction import Prediction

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
        self.trial, self._name, self._good_row = trial, name, good_row
        self._runner = BatchRunner(
            model, trial.setup, resources, trial.width, with_label=trial.with_label
        )

    def outputs(self, rows: Array) -> tuple[Array, dict[int, str]]:
        """The model's values for each row, and the rows for which it raised an error."""
        outputs = self._runner.run(rows)
        # If even the good row fails now, the model has broken and the rows are not to blame.
        if outputs.raised and (error := self._runner.run(self._good_row).first_error):
            raise model_error(f"{self._name} now fails even on a row of its trial", error)
        return outputs.gathered(len(rows), self.trial.width, self.trial.dtype), outputs.raised


class OwnClassifier:
    def __init__(self, model: TriedModel, reading: Reading) -> None:
        self._model, self._reading = model, reading

    def predict(self, features: Array, row_numbers: Array) -> Prediction:
        reading, answers = self._reading, None
        values, rejected = self._model.outputs(features)
        # A logit of -inf only rules its class out, so it is the highest score that must be finite.
        _reject_unless_finite(values.max(axis=1, keepdims=True), rejected)
        if reading.answer_of_class:
            values[list(rejected), -1] = reading.answer_of_class[0]
            values, answers = values[:, :-1], self._classes_of(values[:, -1])
        if reading.scale == "probabilities":
            is_stated = self._model.trial.setup.scores is not None
            probable = are_fractions(values) if is_stated else are_probabilities(values)
            for row in np.flatnonzero(~probable).tolist():
                rejected.setdefault(row, _NOT_PROBABILITIES)
        values[list(rejected)] = 0
        return read_scores(values, answers, reading, rejected)

    def _classes_of(self, answers: Array) -> Array:
        known = np.array(self._reading.answer_of_class)
        order = np.argsort(known)
        classes = order.take(np.searchsorted(known[order], answers), mode="clip")
        for unknown in answers[known[classes] != answers]:
            raise InputError(
                f"The model predicts {unknown:g}, which is not among the classes that its trial "
                "and the first labels showed. Name them all with --classes or, if its output is a "
                "score, say which kind with --model-scores."
            )
        return np.asarray(classes, np.int32)


class Encoder:
    def __init__(self, model: TriedModel) -> None:
        self._model = model

    def predict(self, features: Array, row_numbers: Array) -> Prediction:
        values, rejected = self._model.outputs(features)
        _reject_unless_finite(values, rejected)
        return Prediction(None, {"features": values}, rejected)


def _reject_unless_finite(values: Array, rejected: dict[int, str]) -> None:
    for row in np.flatnonzero(~np.isfinite(values).all(axis=1)).tolist():
        what = "NaN" if np.isnan(values[row]).any() else "infinity"
        rejected.setdefault(row, f"the model returned {what}")
