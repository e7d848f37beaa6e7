"""What a job remembers of a user's model, in its `Model.details`."""

from pathlib import Path
from typing import Any

import msgspec

from shardscore.jobs.kinds.base import RowCost
from shardscore.jobs.plan import Model
from shardscore.jobs.spec import JobSpec
from shardscore.models.own.reference import Form
from shardscore.models.own.usage import ModelSetup, TrialResult
from shardscore.storage.schema import StoredArray

_DETAIL = "own_model"
_UNTRIED_SECONDS_PER_ROW = 4e-3
# A shard should hold many batches, and the trial's small ones are slower than the later ones.
_SHARD_LENGTHENING = 16


class OwnRecord(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    """Its path on the submitter's machine, or `python:MODULE:NAME`."""
    form: Form
    files: StoredArray | None = None
    image_size: tuple[int, int] | None = None
    setup: ModelSetup | None = None
    keys_by_type: bool = False
    """Whether equal rows of different types are different inputs, as they are to a function."""
    sample: str = ""
    """Where the rows of its trial are stored."""
    trial: TrialResult | None = None
    """None until the `prepare` step, if the submitter may not load the model."""

    @classmethod
    def of(cls, model: Model) -> "OwnRecord":
        return msgspec.convert(model.details[_DETAIL], cls)

    def added_to(self, model: Model) -> Model:
        files = [*model.files, self.sample, self.files.path if self.files else ""]
        details = model.details | {_DETAIL: msgspec.to_builtins(self)}
        paths = [path for path in dict.fromkeys(files) if path]
        return msgspec.structs.replace(model, files=paths, details=details)

    @property
    def identity(self) -> str:
        return self.files.hash if self.files else self.name

    def is_like(self, other: "OwnRecord") -> bool:
        """Whether nothing shows that two records' models give different outputs."""
        from shardscore.models.own.trial import outputs_agree

        ours = self.trial
        theirs = other.trial
        assert ours
        assert theirs
        if (self.identity, ours.setup, ours.version) != (
            other.identity,
            theirs.setup,
            theirs.version,
        ):
            return False
        comparable = self.sample == other.sample and ours.signature and theirs.signature
        return not comparable or ours.is_random or outputs_agree(ours.signature, theirs.signature)

    def request_changes(self, spec: JobSpec) -> dict[str, Any]:
        """How the job's data is read for this model."""
        own_size = {} if spec.image_size else {"image_size": self.image_size}
        return {"for_model": True, **own_size}

    def row_cost(self) -> RowCost:
        if self.trial is None:
            return RowCost(_UNTRIED_SECONDS_PER_ROW / _SHARD_LENGTHENING)
        # Its outputs are held as float32, where a cost counts numbers of 8 bytes in several arrays.
        return RowCost(self.trial.seconds_per_row / _SHARD_LENGTHENING, 1 + self.trial.width // 8)

    def report(self) -> dict[str, Any]:
        assert self.trial
        return {
            "name": self.name if self.form == "python" else Path(self.name).name,
            "form": self.form,
            "hash": self.files and self.files.hash,
            "version": self.trial.version,
            "outputs": self.trial.width - self.trial.with_label,
            "random": self.trial.is_random,
        }


def describe_model(entry: dict[str, Any]) -> list[str]:
    is_random = ["whose outputs are random, so only its version is checked"]
    return [entry["name"], *(is_random if entry.get("random") else ())]


def report_reading(model: Model) -> dict[str, Any]:
    reading = model.reading
    assert reading
    return {
        "scores": None if reading.scale == "none" else reading.scale,
        "scores_note": reading.note,
        "classes_from": reading.evidence or "convention",
    }


def describe_reading(entry: dict[str, Any]) -> list[str]:
    scale = entry["scores"]
    evidence = entry.get("classes_from")
    phrases = scale and f"scores read as {scale}", entry.get("scores_note")
    return list(filter(None, [*phrases, evidence and f"classes from {evidence}"]))
