"""Trying a model on one small batch, so that a job that cannot work fails before it starts."""

import math

import numpy as np
from msgspec.structs import replace

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.workers.compute.resources import Resources
from shardscore.workers.models.own.batches import BatchRunner, Outputs
from shardscore.workers.models.own.forms.base import LoadedModel
from shardscore.workers.models.own.outputs import are_probabilities
from shardscore.workers.models.own.tracebacks import model_error
from shardscore.workers.models.own.usage import ModelSetup, TrialResult

TRIAL_ROWS = 32
_TRIAL_PICTURES, _LARGE_ROW_VALUES = 8, 2**15
_BATCHES = 2  # The first is slow, so only the second shows what a row costs.


def trial_rows(width: int) -> int:
    """Fewer of large pictures, whose models are slow."""
    return TRIAL_ROWS if width < _LARGE_ROW_VALUES else _TRIAL_PICTURES


def try_model(
    model: LoadedModel,
    name: str,
    setup: ModelSetup,
    rows: Array,
    resources: Resources,
    *,
    classifies: bool,
) -> TrialResult:
    """Find out what the model gives. It fails the trial only if it fails on every row."""
    try:
        setup, outputs = _first_setup_that_runs(model, setup, rows, resources)
    except InputError as error:
        raise InputError(f"Cannot use {name}: {error}") from None
    if not outputs.parts:
        assert outputs.first_error
        headline = f"{name} failed on each of the {len(rows)} rows that it was tried on"
        raise model_error(headline, outputs.first_error)
    sample = outputs.parts[0][1]
    width, dtype = sample.shape[1], np.promote_types(sample.dtype, np.float32).name
    values = outputs.gathered(len(rows), width, dtype)
    usable = np.isfinite(values.max(axis=1))
    usable[list(outputs.raised)] = False
    if not usable.any():
        raise InputError(
            f"{name} gave NaN or infinity for each of the {len(rows)} rows that it was tried on. "
            "Check --input-scale, --input-mean and --input-std."
        )
    if classifies and width == 1 and sample.dtype.kind != "f":
        raise InputError(
            f"{name} gives one whole number for a row, which looks like a class and not a score. "
            "Give a score for each class, as `predict_proba` does."
        )
    look_like_probabilities = bool(are_probabilities(values[usable]).all())
    if setup.scores == "probabilities" and not look_like_probabilities:
        raise InputError(
            f"--model-scores is probabilities, but the outputs of {name} lie outside 0 to 1 or do "
            "not add up to 1."
        )
    return TrialResult(
        setup=setup,
        width=width,
        dtype=dtype,
        are_probabilities=look_like_probabilities and setup.scores != "logits",
        class_names=list(model.class_names) if len(model.class_names) == width else [],
        version=model.version,
        seconds_per_row=outputs.seconds_per_row,
        good_row=int(usable.argmax()),
    )


def _first_setup_that_runs(
    model: LoadedModel, setup: ModelSetup, rows: Array, resources: Resources
) -> tuple[ModelSetup, Outputs]:
    """A model that states no input shape gets pictures as they are, or flat if it takes none so."""
    outputs = BatchRunner(model, setup, resources).run(rows, _BATCHES)
    if not outputs.parts and model.inputs[0].shape is None and len(setup.rows.shape) > 1:
        flat = replace(setup, rows=replace(setup.rows, shape=[math.prod(setup.rows.shape)]))
        flat_outputs = BatchRunner(model, flat, resources).run(rows, _BATCHES)
        if flat_outputs.parts:
            return flat, flat_outputs
    return setup, outputs
