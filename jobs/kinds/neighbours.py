"""`neighbours`: KNN's search with no labels and no vote."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardscore.errors import InputError
from shardscore.jobs.job import NEIGHBOURS, Job
from shardscore.jobs.kinds.base import Loaded, Prepared
from shardscore.jobs.kinds.host import Host
from shardscore.jobs.kinds.knn import Knn, on_engine
from shardscore.jobs.manifest import Setup
from shardscore.jobs.spec import JobSpec

if TYPE_CHECKING:
    from shardscore.jobs.submit.submission import Submission
    from shardscore.storage.readers import Batch


class Neighbours(Knn):
    name = "neighbours"
    options = ("k", "metric", "scale", "engine")
    trains, takes_folds, needs_labels = False, False, False
    purpose = "the neighbours command"
    output, command = NEIGHBOURS, "neighbours"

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
        return replace(batch, labels=None)

    def load(self, job: Job, host: Host) -> Loaded:
        from shardscore.jobs.kinds.knn_loading import Searches

        searches = Searches.load(job, job.setup, host, by_folds=job.spec.scores_itself)
        return on_engine(searches.nearest_rows(), job, host)

    def variants(self, spec: JobSpec) -> list[dict[str, Any]]:
        return [{"k": spec.k[0]}]

    def describe(self, report: dict[str, Any]) -> list[str]:
        options = report["options"]
        others = "" if options["test"] else " other"
        return [f"the {options['k'][0]} nearest{others} rows", options["metric"]]
