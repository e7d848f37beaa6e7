"""The user's own classifier: `--model-from` with a model's file or `python:MODULE:NAME`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from shardscore.jobs.context import StepContext
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.base import Kind, Loaded, Prepared, RowCost
from shardscore.jobs.kinds.own_record import (
    OwnRecord,
    describe_model,
    describe_reading,
    report_reading,
)
from shardscore.jobs.options import is_model_file
from shardscore.jobs.plan import Model, Setup
from shardscore.jobs.spec import JobSpec
from shardscore.storage.schema import Labels, Layout

if TYPE_CHECKING:
    from shardscore.jobs.submit.submission import Submission
    from shardscore.jobs.user_model import OwnModel

INPUT_OPTIONS = ("input_scale", "input_mean", "input_std", "model_output")
"""The options that a model takes, whether it classifies or encodes."""


class Own(Kind):
    name = "own"
    options = (*INPUT_OPTIONS, "model_scores", "classes")
    trains = False
    purpose = "a model of your own, given with --model-from"

    def claims(self, options: Mapping[str, Any]) -> bool:
        origin = options.get("model_from", "")
        return is_model_file(origin) and not origin.endswith(".npz")

    def submit(self, submission: "Submission") -> Prepared:
        from shardscore.jobs.kinds.own_classes import Hints, class_names
        from shardscore.jobs.user_model import OwnModel

        job = submission.job
        spec = submission.spec
        context = submission.context
        if submission.earlier:
            model = submission.borrowed_model()
            own = OwnModel(job, OwnRecord.of(model), context)
            if own.may_load:
                own.require_as_tried()
            return Prepared(
                model, submission.test_set(model.layout, **own.record.request_changes(spec))
            )
        names = class_names(spec.classes)
        own = OwnModel.store(job, str(submission.model_file), context)
        test = submission.test_set(None, **own.record.request_changes(spec))
        layout = test.layout if test else Layout(features=[])
        model = Model(layout=layout, classes=Labels("int64", []))
        if test is None:
            return Prepared(model, None)
        hints = Hints(names, own.set_up(spec, test))
        model = replace(model, details={"hints": msgspec.to_builtins(hints)})
        if not own.may_load:
            return Prepared(own.record.added_to(model), test, needs_preparing=True)
        return Prepared(_after_trial(own, model, spec), test)

    def row_cost(self, setup: Setup) -> RowCost:
        return OwnRecord.of(setup.model).row_cost()

    def prepare(self, job: Job, setup: Setup, context: StepContext) -> Setup:
        from shardscore.jobs.user_model import OwnModel

        own = OwnModel(job, OwnRecord.of(setup.model), context)
        return replace(setup, model=_after_trial(own, setup.model, setup.spec))

    def load(self, job: Job, context: StepContext) -> Loaded:
        from shardscore.jobs.user_model import OwnModel
        from shardscore.models.own.trial import OwnClassifier

        own = OwnModel(job, OwnRecord.of(job.model), context)
        assert job.model.reading
        classifier = OwnClassifier(own.tried(), job.model.reading)
        return Loaded(classifier, own.loaded().engine, own.loaded().device)

    def report(self, job: Job) -> dict[str, Any]:
        return {"own_model": OwnRecord.of(job.model).report() | report_reading(job.model)}

    def describe(self, report: dict[str, Any]) -> list[str]:
        return [*describe_model(report["own_model"]), *describe_reading(report["own_model"])]


def _after_trial(own: "OwnModel", model: Model, spec: JobSpec) -> Model:
    """The model with its classes, which only the trial can tell."""
    from shardscore.jobs.kinds.own_classes import Hints, read_trial

    outputs = own.run_trial(classifies=True)
    hints = msgspec.convert(model.details["hints"], Hints)
    classes, reading = read_trial(own.loaded(), outputs, own.record, spec, hints)
    return own.record.added_to(replace(model, classes=classes, reading=reading, details={}))
