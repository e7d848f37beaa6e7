"""K nearest neighbours, with a vote or without. Each worker searches the stored training set."""

import dataclasses
from collections.abc import Iterator, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from shardscore.errors import InputError
from shardscore.jobs.context import StepContext
from shardscore.jobs.job import NEIGHBOURS, Job
from shardscore.jobs.kinds.base import Kind, Loaded, Prepared, RowCost, Trial
from shardscore.jobs.plan import Setup
from shardscore.jobs.spec import JobSpec

if TYPE_CHECKING:
    from shardscore.jobs.submit.submission import Submission

_COMPARISONS_A_SECOND = 2**40  # Of one feature of one pair of rows, with the screens' help.
if TYPE_CHECKING:
    from shardscore.jobs.submit.submission import Submission
    from shardscore.storage.readers import Batch


class Knn(Kind):
    name = "knn"
    options: tuple[str, ...] = (
        *("k", "weights", "temperature", "metric", "ties", "engine", "neighbours"),
        *("scale", "class_weight"),
    )
    takes_folds = True

    def unused_options(self, spec: JobSpec) -> dict[str, str]:
        return {} if "temperature" in spec.weights else {"temperature": "--weights temperature"}

    def fixed_options(self) -> tuple[str, ...]:
        return ()

    def submit(self, submission: "Submission") -> Prepared:
        prepared = super().submit(submission)
        validates = prepared.model.validation is not None
        return prepared._replace(needs_preparing=prepared.needs_preparing or validates)

    def complete(self, job: Job, setup: Setup) -> Setup:
        spec = setup.spec
        model = setup.model
        assert model.training
        left_out = model.largest_fold if spec.tune or spec.has_no_test_set else 0
        if (k := max(spec.k)) > (rows := model.training.count - left_out):
            where = {0: "", 1: " besides the one being scored"}.get(
                left_out, " outside its largest fold"
            )
            raise InputError(
                f"--k is {k}, but the training set has only {rows} rows{where}. Lower --k."
            )
        return setup

    def row_cost(self, setup: Setup) -> RowCost:
        assert setup.model.training
        rows, width = setup.model.training.features.shape
        outputs = max(*setup.spec.k, len(setup.spec.variants))
        # Among few features a tree passes over most rows. Each feature about doubles the rest.
        compared = min(rows, 256 * 2 ** min(width, 32))
        return RowCost(min(1e-4, 1e-6 + compared * width / _COMPARISONS_A_SECOND), outputs)

    def trials(self, job: Job, setup: Setup, context: StepContext) -> Iterator[Trial]:
        """One search for each scaling and metric serves every k and weighting."""
        from shardscore.jobs.kinds.knn_loading import classifier

        for scale, metric in product(setup.spec.scalings, setup.spec.metrics):
            spec = replace(setup.spec, scale=scale, metric=metric)
            predictor = classifier(job, replace(setup, spec=spec), context, by_folds=True)
            shared = {"metric": metric, "scale": scale}
            yield Trial([variant | shared for variant in self.variants(spec)], predictor)

    def prepare(self, job: Job, setup: Setup, context: StepContext) -> Setup:
        """After any tuning, score the rows that were held out."""
        setup = super().prepare(job, setup, context)
        if setup.model.validation is None:
            return setup
        from shardscore.jobs.kinds.knn_loading import classifier
        from shardscore.jobs.tuning import validate

        predictor = classifier(job, setup, context, by_folds=False)
        return validate(job, setup, Trial(self.variants(setup.spec), predictor), context)

    def load(self, job: Job, context: StepContext) -> Loaded:
        from shardscore.jobs.kinds.knn_loading import classifier

        predictor = classifier(job, job.setup, context, by_folds=job.spec.has_no_test_set)
        return on_engine(predictor, job, context)

    def variants(self, spec: JobSpec) -> list[dict[str, Any]]:
        return [{"k": k, "weights": weights} for k, weights in spec.variants]

    def describe(self, report: dict[str, Any]) -> list[str]:
        options = report["options"]
        words = [f"KNN, k={options['k'][0]}", options["metric"], f"{options['weights'][0]} weights"]
        return [*words, "balanced classes"] if options.get("class_weight") else words


def on_engine(predictor: Any, job: Job, context: StepContext) -> Loaded:
    from shardscore.jobs.kinds.knn_loading import engine_for

    engine = engine_for(job.setup, context)
    return Loaded(predictor, engine, context.resources.device if engine == "tensorflow" else "cpu")


class Neighbours(Knn):
    name = "neighbours"
    options = ("k", "metric", "scale", "engine")
    trains = False
    takes_folds = False
    needs_labels = False
    purpose = "the neighbours command"
    output = NEIGHBOURS
    command = "neighbours"

    def claims(self, options: Mapping[str, Any]) -> bool:
        return options.get("model") == self.name

    def needs_test_set(self, spec: JobSpec) -> bool:
        return False

    def unused_options(self, spec: JobSpec) -> dict[str, str]:
        gates = ("min_accuracy", "require", "baseline", "positive")
        return dict.fromkeys((*gates, "probabilities", "slice", "top_n"), "a classifier")

    def submit(self, submission: "Submission") -> Prepared:
        if submission.earlier:
            raise InputError(f"Job {submission.earlier.id} only found neighbours. Give --train.")
        if submission.spec.train is None or len(submission.spec.k) > 1:
            raise InputError("Give the rows to search among with --train, and one value of --k.")
        return super().submit(submission)

    def model_input(self, batch: "Batch", setup: Setup) -> "Batch":
        return dataclasses.replace(batch, labels=None)

    def load(self, job: Job, context: StepContext) -> Loaded:
        from shardscore.jobs.kinds.knn_loading import Searches

        searches = Searches.load(job, job.setup, context, by_folds=job.spec.has_no_test_set)
        return on_engine(searches.nearest_rows(), job, context)

    def variants(self, spec: JobSpec) -> list[dict[str, Any]]:
        return [{"k": spec.k[0]}]

    def describe(self, report: dict[str, Any]) -> list[str]:
        options = report["options"]
        others = "" if options["test"] else " other"
        return [f"the {options['k'][0]} nearest{others} rows", options["metric"]]
