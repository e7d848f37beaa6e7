"""Softmax regression: fitted once for each training set and recipe, or brought as an `.npz`."""

from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from shardscore.errors import InputError
from shardscore.jobs.context import StepContext
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.base import Kind, Loaded, Prepared, RowCost, Trial
from shardscore.jobs.plan import Setup, model_path
from shardscore.jobs.spec import JobSpec
from shardscore.models.softmax.recipe import Recipe

if TYPE_CHECKING:
    from shardscore.jobs.submit.submission import Submission

_SGD_OPTIONS = ("epochs", "batch_size", "learning_rate", "tolerance")


class Softmax(Kind):
    name = "softmax"
    options = ("solver", "c", *_SGD_OPTIONS, "scale", "class_weight")
    default_scaling = "range"
    takes_folds = True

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
        spec = setup.spec
        model = setup.model
        if spec.folds == "loo":
            raise InputError("--folds loo would train a softmax for each row. Use --folds 10.")
        if model.training is None or (model.fitted and spec.model_from):
            return setup
        recipe = (model.training, model.validation, recipe_of(spec).key())
        fits: list[Any] = [recipe]
        if spec.has_no_test_set:
            fits = [(recipe, model.folds, fold) for fold in range(spec.fold_count)]
        paths = [model_path(msgspec.json.encode(fit)) for fit in fits]
        for path in paths:
            job.pin(path)
        return replace(setup, model=replace(model, fitted=paths))

    def row_cost(self, setup: Setup) -> RowCost:
        return RowCost(setup.model.layout.width * len(setup.model.classes.values) * 2e-11)

    def trials(self, job: Job, setup: Setup, context: StepContext) -> Iterator[Trial]:
        from shardscore.jobs.kinds.weights import fitted_by_folds

        penalties = setup.spec.c if setup.spec.solver == "lbfgs" else setup.spec.c[:1]
        for scale, c in product(setup.spec.scalings, penalties):
            recipe = replace(recipe_of(setup.spec), scaling=scale, c=(c,))
            yield Trial(
                [{"scale": scale, "c": c}], fitted_by_folds(job, setup.model, recipe, context)
            )

    def fit(self, job: Job, index: int, context: StepContext) -> None:
        from shardscore.jobs.kinds.weights import fit_weights, write_weights

        fold = index if job.spec.has_no_test_set else None
        weights = fit_weights(job, job.model, recipe_of(job.spec), fold, context)
        write_weights(job.store, job.model.fitted[index], weights)

    def load(self, job: Job, context: StepContext) -> Loaded:
        from shardscore.jobs.kinds.weights import stored_predictor

        return Loaded(stored_predictor(job, context))

    def variants(self, spec: JobSpec) -> list[dict[str, Any]]:
        return [{"solver": spec.solver}]

    def report(self, job: Job) -> dict[str, Any]:
        from shardscore.jobs.kinds.weights import read_weights

        fits = [
            read_weights(job.store, path).training for path in job.model.fitted or job.model.files
        ]
        training = min(fits, key=lambda fit: bool(fit.get("converged", True)))
        entries = super().report(job) | {"training": training or {"objective": None}}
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

        if job.spec.has_no_test_set:  # Each of its models lacks a fold.
            return {}
        weights = read_weights(job.store, (job.model.fitted or job.model.files)[0])
        return {"model.npz": lambda file: export_npz(weights, job.model, file)}


def recipe_of(spec: JobSpec) -> Recipe:
    return Recipe(**{name: getattr(spec, name) for name in Recipe.__struct_fields__})
