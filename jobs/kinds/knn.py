"""K nearest neighbours. Nothing is fitted: each worker searches the stored training set."""

from functools import partial
from typing import TYPE_CHECKING, Any

from shardscore.errors import InputError
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.base import Host, Kind, Loaded, Prepared, RowCost
from shardscore.jobs.manifest import Rows, Setup
from shardscore.jobs.spec import JobSpec

if TYPE_CHECKING:
    from shardscore.jobs.submit.submission import Submission
    from shardscore.workers.models.knn.model import KnnClassifier
    from shardscore.workers.models.knn.search import NeighbourSearch

_COMPARISONS_A_SECOND = 2**40  # Of one feature of one pair of rows, with the screens' help.


class Knn(Kind):
    name = "knn"
    options: tuple[str, ...] = (
        *("k", "weights", "temperature", "metric", "ties", "engine", "neighbours"),
        *("scale", "class_weight"),
    )

    def unused_options(self, spec: JobSpec) -> dict[str, str]:
        return {} if "temperature" in spec.weights else {"temperature": "--weights temperature"}

    def fixed_options(self) -> tuple[str, ...]:
        return ()

    def submit(self, submission: "Submission") -> Prepared:
        prepared = super().submit(submission)
        validates = prepared.model.validation is not None
        return prepared._replace(needs_preparing=prepared.needs_preparing or validates)

    def complete(self, job: Job, setup: Setup) -> Setup:
        k, rows = max(setup.spec.k), training_rows(setup).count
        if k > rows:
            raise InputError(f"--k is {k}, but the training set has only {rows} rows. Lower --k.")
        return setup

    def row_cost(self, setup: Setup) -> RowCost:
        rows, width = training_rows(setup).features.shape
        outputs = max(*setup.spec.k, len(setup.spec.variants))
        return RowCost(min(1e-4, rows * width / _COMPARISONS_A_SECOND), outputs)

    def prepare(self, job: Job, setup: Setup, host: Host) -> Setup:
        """Score the rows that were held out."""
        if (held_out := setup.model.validation) is None:
            return setup
        from shardscore.jobs.kinds.stored import load_rows

        features, labels = load_rows(job, held_out)
        winners = self.classifier(job, setup, host).winners(features)
        correct = (winners == labels).sum(axis=1).tolist()
        variants = [
            settings | {"correct": right, "accuracy": right / len(labels)}
            for settings, right in zip(self.variants(setup.spec), correct, strict=True)
        ]
        found = {"rows": len(labels), "accuracy": variants[0]["accuracy"], "variants": variants}
        return Setup(setup.spec, setup.model, setup.findings | {"validation": found})

    def load(self, job: Job, host: Host) -> Loaded:
        engine = engine_for(job.spec, host)
        device = host.resources.device if engine == "tensorflow" else "cpu"
        return Loaded(self.classifier(job, job.setup, host), engine, device)

    def classifier(self, job: Job, setup: Setup, host: Host) -> "KnnClassifier":
        from shardscore.workers.models.knn.model import KnnClassifier, class_weights
        from shardscore.workers.models.knn.vote import VotingRules

        spec, (search, labels) = setup.spec, load_search(job, setup, host)
        weights = class_weights(labels, len(setup.model.classes.values), spec.class_weight)
        rules = VotingRules(spec.variants, spec.temperature, spec.ties)
        return KnnClassifier(search, labels, weights, rules, host.resources)

    def variants(self, spec: JobSpec) -> list[dict[str, Any]]:
        return [{"k": k, "weights": weights} for k, weights in spec.variants]

    def describe(self, report: dict[str, Any]) -> list[str]:
        options = report["options"]
        return [f"KNN, k={options['k'][0]}", options["metric"], f"{options['weights'][0]} weights"]


def training_rows(setup: Setup) -> Rows:
    assert setup.model.training
    return setup.model.training


def engine_for(spec: JobSpec, host: Host) -> str:
    if spec.engine == "auto":
        return "tensorflow" if host.resources.device == "gpu" else "numba"
    return spec.engine


def load_search(job: Job, setup: Setup, host: Host) -> tuple["NeighbourSearch", Any]:
    """The search over a job's training set, and that set's labels as int32."""
    import numpy as np

    from shardscore.jobs.kinds.stored import load_rows
    from shardscore.storage import host_cache
    from shardscore.workers.models.knn.search import NeighbourSearch

    spec, training, engine = setup.spec, training_rows(setup), engine_for(setup.spec, host)
    settings: dict[str, Any] = {"k": max(spec.k), "metric": spec.distance, "scale": spec.scaling}

    def index_file(name: str, write: Any) -> Any:
        key = f"index/{training.features.hash}/{name}"
        if write:
            host_cache.discard(key)  # Any that is there has been found to be damaged.
            host_cache.add_if_room(key, write, 0)
        return host_cache.find(key)

    def load() -> tuple[NeighbourSearch, Any]:
        features, labels = load_rows(job, training)
        search = partial(NeighbourSearch, engine=engine, resources=host.resources, cache=index_file)
        account = job.account()
        queries = account.rows if account else job.plan.expected_rows
        return search(features, expected_queries=queries, **settings), labels.astype(np.int32)

    values = training.count * training.features.shape[1]
    mapped = values * np.dtype(training.features.dtype).itemsize
    floats = values * 4 if engine == "tensorflow" else 0
    on_gpu = host.resources.device == "gpu"
    return host.cached(
        job,
        (training.features.hash, training.labels.hash, engine, *settings.values()),
        load,
        host_bytes=2 * mapped if on_gpu else mapped + max(mapped, floats),
        device_bytes=floats if on_gpu else 0,
    )
