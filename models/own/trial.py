"""Trying a model on one small batch, so that a job that cannot work fails before it starts."""

import numpy as np
from msgspec.structs import replace

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.models.compute.resources import Resources
from shardscore.models.own.batches import BatchRunner, Outputs
from shardscore.models.own.forms.base import LoadedModel
from shardscore.models.own.tracebacks import model_error
from shardscore.models.own.usage import ModelSetup, TrialResult

TRIAL_ROWS = 32
_TRIAL_PICTURES, _LARGE_ROW_VALUES = 8, 2**15
_SIGNATURE_COLUMNS = 64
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
) -> tuple[TrialResult, Array]:
    """What the model gives, and its usable outputs. It fails only if it fails on every row."""
    with_label = classifies and model.label_output not in (None, setup.output)

    def run(setup: ModelSetup) -> Outputs:
        return BatchRunner(model, setup, resources, with_label=with_label).run(rows, _BATCHES)

    try:
        outputs = run(setup)
        # A model that states no input shape gets pictures as they are, or flat if it takes none so.
        if not outputs.parts and model.inputs[0].shape is None and len(setup.rows.shape) > 1:
            flat = replace(setup, rows=replace(setup.rows, shape=[rows.shape[1]]))
            if (flat_outputs := run(flat)).parts:
                setup, outputs = flat, flat_outputs
    except InputError as error:
        raise InputError(f"Cannot use {name}: {error}") from None
    if not outputs.parts:
        assert outputs.first_error
        headline = f"{name} failed on each of the {len(rows)} rows that it was tried on"
        raise model_error(headline, outputs.first_error)

    sample = outputs.parts[0][1]
    values = outputs.gathered(len(rows), sample.shape[1], sample.dtype.name)
    usable = np.isfinite(values.max(axis=1))
    usable[list(outputs.raised)] = False
    if not usable.any():
        raise InputError(
            f"{name} gave NaN or infinity for each of the {len(rows)} rows that it was tried on. "
            "Check --input-scale, --input-mean and --input-std."
        )
    trial = TrialResult(
        setup=setup,
        width=sample.shape[1],
        dtype=np.promote_types(sample.dtype, np.float32).name,
        with_label=with_label,
        version=model.version,
        seconds_per_row=outputs.seconds_per_row,
        good_row=int(usable.argmax()),
    )
    if model.engine == "python":
        trial = replace(trial, signature=_signature(outputs, trial, len(rows)))
        trial = replace(trial, is_random=not is_same_model(model, trial, rows, resources))
    return trial, values[usable]


def is_same_model(
    model: LoadedModel, trial: TrialResult, rows: Array, resources: Resources
) -> bool:
    """Whether a model has the version, and gives the outputs, that these rows' trial found."""
    if model.version != trial.version or trial.is_random or not trial.signature:
        return model.version == trial.version
    runner = BatchRunner(model, trial.setup, resources, trial.width, with_label=trial.with_label)
    return outputs_agree(trial.signature, _signature(runner.run(rows, _BATCHES), trial, len(rows)))


def outputs_agree(before: list[float], now: list[float]) -> bool:
    """Within 1% of the largest, which leaves room for another device's arithmetic."""
    room = 0.01 * np.abs(before).max(initial=0)
    return len(before) == len(now) and np.allclose(before, now, rtol=0, atol=room)


def _signature(outputs: Outputs, trial: TrialResult, rows: int) -> list[float]:
    values = outputs.gathered(rows, trial.width, "float64")
    some = values[:, :: 1 + trial.width // _SIGNATURE_COLUMNS]
    return list(np.where(np.abs(some) < 1e30, some, 0).ravel().tolist())
