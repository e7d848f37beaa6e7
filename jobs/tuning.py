"""Judging settings on the training data alone: by folds, or on the rows that were held out."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from shardscore.array_type import Array
from shardscore.jobs.context import StepContext
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.base import Trial
from shardscore.jobs.options import clean_options
from shardscore.jobs.plan import Rows, Setup
from shardscore.jobs.training_set import load_folds, load_rows, row_numbers
from shardscore.models.decision import decide

_BATCH_OUTPUTS = 2**22


def tune(job: Job, setup: Setup, trials: Iterable[Trial], context: StepContext) -> Setup:
    """Choose the settings with the best mean accuracy over the folds. The first wins a tie."""
    assert setup.model.training
    _, folds = load_folds(job, setup.model)
    sizes = np.bincount(folds)
    scores = list[dict[str, Any]]()
    for trial in trials:
        right = np.concatenate(
            list(_hits(job, setup, setup.model.training, trial, context)), axis=1
        )
        for settings, hits in zip(trial.settings, right, strict=True):
            accuracies = np.bincount(folds, hits, len(sizes))[sizes > 0] / sizes[sizes > 0]
            spread = None if setup.spec.folds == "loo" else float(accuracies.std())
            mean = float(accuracies.mean())
            scores.append(settings | {"accuracy": mean, "standard_deviation": spread})
    scores.sort(key=lambda score: _listed_order(score, setup))
    best = max(scores, key=lambda score: round(score["accuracy"], 12))
    chosen = {name: best[name] for name in best if name not in ("accuracy", "standard_deviation")}
    found = {"chosen": chosen, "folds": int(np.count_nonzero(sizes)), "trials": scores}
    spec = msgspec.structs.replace(setup.spec, **clean_options(chosen))
    return Setup(spec, setup.model, setup.findings | {"tuning": found})


def _listed_order(settings: dict[str, Any], setup: Setup) -> list[int]:
    """The order of scikit-learn's grid: by scaling, metric, k and then weighting, as listed."""
    spec = setup.spec
    lists: dict[str, Any] = {"scale": spec.scalings, "metric": spec.metrics}
    lists |= {"k": spec.k, "weights": spec.weights}
    return [values.index(settings[name]) for name, values in lists.items() if name in settings]


def validate(job: Job, setup: Setup, trial: Trial, context: StepContext) -> Setup:
    """The setup, with each variant's accuracy on the held-out rows among its findings."""
    rows = setup.model.validation
    assert rows
    correct = sum(hits.sum(axis=1) for hits in _hits(job, setup, rows, trial, context))
    variants = [
        settings | {"correct": right, "accuracy": right / rows.count}
        for settings, right in zip(trial.settings, np.asarray(correct).tolist(), strict=True)
    ]
    found = {"rows": rows.count, "accuracy": variants[0]["accuracy"], "variants": variants}
    return Setup(setup.spec, setup.model, setup.findings | {"validation": found})


def _hits(
    job: Job, setup: Setup, rows: Rows, trial: Trial, context: StepContext
) -> Iterator[Array]:
    """For each batch of stored rows, whether each variant is right about each row."""
    (features, labels) = load_rows(job, rows)
    classes = len(setup.model.classes.values)
    numbers = row_numbers(job, rows)
    size = max(1, _BATCH_OUTPUTS // max(*setup.spec.k, features.shape[1] // 8))
    for part in (slice(start, start + size) for start in range(0, rows.count, size)):
        prediction = trial.predictor.predict(features[part], numbers[part])
        assert prediction.scores
        main = decide(
            prediction.scores, labels[part], classes, context.resources, probabilities=False
        )
        others = [prediction.columns[f"prediction_{at}"] for at in range(1, len(trial.settings))]
        hits = np.array([main.prediction, *others]) == labels[part]
        hits[:, list(prediction.rejected)] = False
        yield hits
