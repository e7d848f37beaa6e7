"""Predictions or scores that already exist, which `evaluate` makes a job of."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from shardscore.errors import InputError
from shardscore.jobs.context import StepContext
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.base import Kind, Loaded, Prepared, RowCost
from shardscore.jobs.kinds.own_record import describe_reading, report_reading
from shardscore.jobs.plan import Model, Setup
from shardscore.jobs.spec import JobSpec
from shardscore.storage.schema import Labels, Layout

if TYPE_CHECKING:
    from shardscore.jobs.submit.submission import Submission
    from shardscore.storage.readers import Batch


class Given(Kind):
    name = "given"
    options = ("prediction", "scores", "model_scores", "classes")
    trains, reads_features = False, False
    command, argument = "evaluate", "test"
    purpose = "`shardscore evaluate`"

    def claims(self, options: Mapping[str, Any]) -> bool:
        return bool(options.get("prediction") or options.get("scores"))

    def unused_options(self, spec: JobSpec) -> dict[str, str]:
        idle = () if spec.scores else ("model_scores", "probabilities", "top_n")
        return {"features": "a model's input", **dict.fromkeys(idle, "--scores")}

    def submit(self, submission: "Submission") -> Prepared:
        from shardscore.jobs.kinds.given_columns import given_model
        from shardscore.jobs.measures.table import parse_requirement

        spec = submission.spec
        if spec.model_from:
            raise InputError("Predictions that already exist have no model. Drop --model-from.")
        for gate in () if spec.scores else spec.require:
            if parse_requirement(gate).needs_scores:
                raise InputError(
                    f"--require {gate} needs scores. Name their columns with --scores."
                )
        test = submission.test_set(
            None,
            predictions=(spec.prediction,) if spec.prediction else (),
            features=spec.scores,
            without_features=not spec.scores,
        )
        if test is None:
            return Prepared(Model(layout=Layout(features=[]), classes=Labels("int64", [])), None)
        return Prepared(given_model(test, spec), test)

    def row_cost(self, setup: Setup) -> RowCost:
        return RowCost(outputs=1 + setup.model.layout.width)

    def model_input(self, batch: "Batch", setup: Setup) -> "Batch":
        from shardscore.jobs.kinds.given_columns import with_class_indexes

        return with_class_indexes(batch, setup.model)

    def load(self, job: Job, context: StepContext) -> Loaded:
        from shardscore.models.own.scores import GivenPredictions

        assert job.model.reading
        return Loaded(GivenPredictions(job.model.reading))

    def report(self, job: Job) -> dict[str, Any]:
        return {"given": {"prediction": job.spec.prediction} | report_reading(job.model)}

    def describe(self, report: dict[str, Any]) -> list[str]:
        column = report["given"]["prediction"]
        source = f"predictions from column {column!r}" if column else "the highest given score"
        return [source, *(describe_reading(report["given"]) if report["given"]["scores"] else ())]
