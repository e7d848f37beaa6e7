"""Softmax regression: fitted once for each training set and recipe, or brought as an `.npz`."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from shardscore.errors import DamagedFileError
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.base import Host, Kind, Loaded, LostProductError, Prepared, RowCost
from shardscore.jobs.manifest import Model, Setup, model_path
from shardscore.jobs.spec import JobSpec
from shardscore.workers.models.softmax.recipe import Recipe

if TYPE_CHECKING:
    from shardscore.jobs.submit.submission import Submission
    from shardscore.workers.models.prediction import Predictor

_SGD_OPTIONS = ("epochs", "batch_size", "learning_rate", "tolerance")


class Softmax(Kind):
    name = "softmax"
    options = ("solver", "c", *_SGD_OPTIONS, "scale", "class_weight")
    default_scaling = "range"

    def claims(self, options: Mapping[str, Any]) -> bool:
        return str(options.get("model_from")).endswith(".npz")

    def unused_options(self, spec: JobSpec) -> dict[str, str]:
        if spec.solver == "sgd":
            return {"c": "--solver lbfgs"}
        return dict.fromkeys(_SGD_OPTIONS, "--solver sgd")

    def submit(self, submission: "Submission") -> Prepared:
        if submission.model_file is None:
            return super().submit(submission)
        from shardscore.jobs.kinds.weights import import_npz

        model = import_npz(submission.job, submission.model_file)
        return Prepared(model, submission.test_set(model.layout))

    def complete(self, job: Job, setup: Setup) -> Setup:
        model = setup.model
        if model.training is None or model.fitted:
            return setup
        recipe = (model.training, model.validation, recipe_of(setup.spec).key())
        job.pin(path := model_path(msgspec.json.encode(recipe)))
        return msgspec.structs.replace(setup, model=msgspec.structs.replace(model, fitted=[path]))

    def row_cost(self, setup: Setup) -> RowCost:
        return RowCost(setup.model.layout.width * len(setup.model.classes.values) * 2e-11)

    def fit(self, job: Job, index: int, host: Host) -> None:
        import numpy as np

        from shardscore.jobs.kinds.stored import load_rows
        from shardscore.jobs.kinds.weights import Weights, write_weights
        from shardscore.workers.models.fingerprints import fingerprints
        from shardscore.workers.models.softmax.train import train

        model = job.model
        assert model.training
        training = load_rows(job, model.training)
        validation = load_rows(job, model.validation) if model.validation else None
        weights, bias, account = train(
            training, validation, len(model.classes.values), recipe_of(job.spec), host.resources
        )
        known = np.sort(fingerprints(training[0]))
        write_weights(job.store, model.fitted[index], Weights(weights, bias, known, account))

    def load(self, job: Job, host: Host) -> Loaded:
        return Loaded(_predictor(job, _weights_path(job.model), host))

    def variants(self, spec: JobSpec) -> list[dict[str, Any]]:
        return [{"solver": spec.solver}]

    def report(self, job: Job) -> dict[str, Any]:
        from shardscore.jobs.kinds.weights import read_weights

        training = read_weights(job.store, _weights_path(job.model)).training
        entries: dict[str, Any] = {"training": training or {"objective": None}}
        if held_out := job.model.validation:
            accuracy = training["validation_accuracy"]
            entries["validation"] = {"rows": held_out.count, "accuracy": accuracy}
        return entries

    def describe(self, report: dict[str, Any]) -> list[str]:
        training = report["training"]
        if training["objective"] is None:
            return ["softmax, weights from a file"]
        detail = f"C={training['c']:g}" if "c" in training else f"{len(training['epochs'])} epochs"
        words = ["softmax", training["solver"], detail, f"objective {training['objective']:.5f}"]
        return words if training.get("converged", True) else [*words, "NOT CONVERGED"]

    def exports(self, job: Job) -> dict[str, Callable[[Any], object]]:
        from shardscore.jobs.kinds.weights import export_npz, read_weights

        weights = read_weights(job.store, _weights_path(job.model))
        return {"model.npz": lambda file: export_npz(weights, job.model, file)}


def recipe_of(spec: JobSpec) -> Recipe:
    return Recipe(**{name: getattr(spec, name) for name in Recipe.__struct_fields__})


def _weights_path(model: Model) -> str:
    return (model.fitted or model.files)[0]


def _predictor(job: Job, path: str, host: Host) -> "Predictor":
    from shardscore.jobs.kinds.weights import read_weights
    from shardscore.workers.models.softmax.model import SoftmaxModel

    def load() -> SoftmaxModel:
        try:
            stored = read_weights(job.store, path)
        except (DamagedFileError, FileNotFoundError):
            if path in job.model.fitted:
                raise LostProductError(path) from None
            raise job.store.damaged(path, "missing or altered") from None
        return SoftmaxModel(stored.weights, stored.bias, stored.fingerprints, host.resources)

    model = job.model
    values = model.layout.width * len(model.classes.values)
    size = 8 * (2 * values + (model.training.count if model.training else 0))
    return host.cached(job, path, load, host_bytes=size)
