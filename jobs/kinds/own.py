"""The user's own classifier: `--model-from` with a model's file or `python:MODULE:NAME`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from shardscore.jobs.job import Job
from shardscore.jobs.kinds.base import Host, Kind, Loaded, Prepared, RowCost
from shardscore.jobs.kinds.own_record import OwnRecord
from shardscore.jobs.manifest import Model, Setup
from shardscore.jobs.options import is_model_file
from shardscore.storage.schema import Labels, Layout

if TYPE_CHECKING:
    from shardscore.jobs.kinds.own_model import OwnModel
    from shardscore.jobs.submit.submission import Submission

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
        from shardscore.jobs.kinds.own_classes import class_names
        from shardscore.jobs.kinds.own_model import OwnModel

        job, spec, host = submission.job, submission.spec, submission.host
        if submission.earlier:
            model = submission.borrowed_model()
            own = OwnModel(job, OwnRecord.of(model), host)
            own.forget_python()
            return Prepared(
                model, submission.test_set(model.layout, **own.record.request_changes(spec))
            )
        details = {"class_names": class_names(spec.classes)}
        own = OwnModel.store(job, str(submission.model_file), host)
        test = submission.test_set(None, **own.record.request_changes(spec))
        layout = test.layout if test else Layout(features=[])
        model = Model(layout=layout, classes=Labels("int64", []), details=details)
        if test is None:
            return Prepared(model, None)
        own.set_up(spec, layout)
        own.store_sample(test)
        if not own.may_load:
            return Prepared(own.record.added_to(model), test, needs_preparing=True)
        return Prepared(_after_trial(own, model), test)

    def row_cost(self, setup: Setup) -> RowCost:
        return OwnRecord.of(setup.model).row_cost()

    def prepare(self, job: Job, setup: Setup, host: Host) -> Setup:
        from shardscore.jobs.kinds.own_model import OwnModel

        own = OwnModel(job, OwnRecord.of(setup.model), host)
        return replace(setup, model=_after_trial(own, setup.model))

    def load(self, job: Job, host: Host) -> Loaded:
        from shardscore.jobs.kinds.own_model import OwnModel
        from shardscore.workers.models.own.predictors import OwnClassifier

        own = OwnModel(job, OwnRecord.of(job.model), host)
        classifier = OwnClassifier(own.tried(), job.model.details["output_of_class"])
        return Loaded(classifier, own.loaded().engine, own.loaded().device)

    def report(self, job: Job) -> dict[str, Any]:
        record = OwnRecord.of(job.model)
        scores = "probabilities" if record.trial and record.trial.are_probabilities else "logits"
        return {"own_model": record.report() | {"scores": scores}}

    def describe(self, report: dict[str, Any]) -> list[str]:
        model = report["own_model"]
        return [model["name"], f"outputs read as {model['scores']}"]


def _after_trial(own: "OwnModel", model: Model) -> Model:
    """The model with its classes, whose number only the trial can tell."""
    from shardscore.jobs.kinds.own_classes import as_labels, check_count, in_job_order
    from shardscore.jobs.labels import refuse_too_many

    own.run_trial(classifies=True)
    trial = own.record.trial
    assert trial
    refuse_too_many(trial.width, f"the outputs of {own.record.name}")
    own_names = [str(name) for name in trial.class_names or range(trial.classes)]
    names = model.details["class_names"] or own_names
    check_count(names, trial.width, own.record.name)
    classes, output_of_class = in_job_order(as_labels(names))
    model = replace(model, classes=classes, details={"output_of_class": output_of_class})
    return own.record.added_to(model)
