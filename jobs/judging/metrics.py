"""The report's metrics, from a job's summed counts. An undefined value is None, never 0."""

from collections import Counter
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.jobs.kinds import variant_columns, variants
from shardscore.jobs.measures.counts import BINS, UNIT, Counts
from shardscore.jobs.measures.ranking import Ranking, Steps, areas
from shardscore.jobs.measures.statistics import ratio, wilson
from shardscore.jobs.measures.table import MEASURES, Tally
from shardscore.jobs.reports import schema
from shardscore.jobs.results import MARGIN, Results
from shardscore.jobs.spec import JobSpec

MOST_MATRIX_CLASSES = 2000


class Cell(NamedTuple):
    """Of the confusion matrix. `true` is -1 for the rows without a label."""

    true: int
    predicted: int
    rows: int


def tally_of(results: Results, counts: Counts, ranking: Ranking) -> Tally:
    """Of the scored rows alone."""
    true, predicted, rows = np.array(_cells(results, counts), np.int64).reshape(-1, 3).T
    size = len(results.classes)

    def add_up(classes: Array, chosen: Array) -> Array:
        return np.bincount(classes[chosen], rows[chosen], size).astype(np.int64)

    is_ranked = size == 2 and ranking.marked and ranking.unmarked
    return Tally(
        support=add_up(true, true >= 0),
        claimed=add_up(predicted, true >= 0),
        correct=add_up(true, true == predicted),
        loss=counts.totals["loss"] / UNIT if "loss" in counts.totals else None,
        areas=cache(partial(areas, ranking)) if is_ranked else None,
        positive=results.facts.positive or 0,
        rejected=np.zeros(size + 1, np.int64),
    )


def metrics(results: Results, counts: Counts, tally: Tally) -> schema.Metrics:
    """A job without scores, labels or classes has the same keys, with None or nothing in them."""
    job = results.job
    totals = counts.totals
    classes = results.classes
    labelled = totals.get("labelled", 0)
    cells = _cells(results, counts)
    judged = [cell for cell in cells if cell.true >= 0]
    confusion = _confusion(judged, len(classes))
    confused = sorted((c for c in judged if c.true != c.predicted), key=lambda cell: -cell.rows)
    top_n = zip(job.spec.top_n, counts.lists.get("top_n", ()), strict=False)
    value = {name: measure.value(tally) for name, measure in MEASURES.items()}
    predicted = Counter[int]()
    for cell in cells:
        predicted[cell.predicted] += cell.rows
    return {
        **_accuracy(totals.get("correct", 0), labelled),
        "labelled": labelled,
        "balanced_accuracy": value["balanced_accuracy"],
        "top_n": {str(n): ratio(hits, labelled) for n, hits in top_n} or None,
        "log_loss": value["log_loss"],
        "roc_auc": value["roc_auc"],
        "average_precision": value["average_precision"],
        "positive": None if results.facts.positive is None else classes[tally.positive],
        "curves": _curves(tally.areas(0, 0).points, results, tally) if tally.areas else None,
        "averages": _averages(tally, value),
        "calibration": _calibration(counts) if "bin_rows" in counts.lists else None,
        "variants": _variants(job.spec, counts),
        "slices": {
            name: _slice_values(values)
            for name, values in zip(job.plan.test_layout.slices, counts.slices, strict=False)
        },
        "classes": classes,
        "unseen_labels": results.facts.unseen,
        "per_class": [
            {
                "label": label,
                "support": int(tally.support[at]),
                "predicted": predicted[at],
                "correct": int(tally.correct[at]),
                "precision": value["precision"][at],
                "recall": value["recall"][at],
                "f1": value["f1"][at],
            }
            for at, label in enumerate(classes)
        ],
        "confusion": confusion,
        "confused_pairs": [
            {"label": classes[true], "prediction": classes[predicted], "rows": rows}
            for true, predicted, rows in confused[: 20 if confusion else 1000]
        ],
        "ties": _subset(totals, "tied"),
        "repeats": _subset(totals, "repeat"),
        "rejected_reasons": dict(
            sorted(counts.reasons.items(), key=lambda item: (-item[1], item[0]))
        ),
    }


def _curves(points: Steps, results: Results, tally: Tally) -> schema.Curves:
    thresholds = points.values
    if MARGIN in results.facts.columns and tally.loss is not None:
        # Logits become probabilities: a hair low, so that a row's own is at or over its threshold.
        thresholds = np.exp(-np.logaddexp(0, -thresholds)) * (1 - 1e-13)
    false = points.unmarked
    true = points.marked
    return {
        "positive": results.classes[tally.positive],
        "threshold": thresholds.tolist(),
        "false_positive_rate": (false / false[-1]).tolist(),
        "recall": (true / true[-1]).tolist(),
        "precision": (true / (true + false)).tolist(),
    }


def _accuracy(correct: int, labelled: int) -> schema.Accuracy:
    return {
        "correct": correct,
        "accuracy": ratio(correct, labelled),
        "accuracy_interval": wilson(correct, labelled),
    }


def _cells(results: Results, counts: Counts) -> list[Cell]:
    known = len(results.job.model.classes.values)
    return [Cell(key // known - 1, key % known, rows) for key, rows in sorted(counts.pairs.items())]


def _confusion(cells: list[Cell], classes: int) -> list[list[int]] | None:
    if not 0 < classes <= MOST_MATRIX_CLASSES:
        return None
    matrix = [[0] * classes for _ in range(classes)]
    for true, predicted, rows in cells:
        matrix[true][predicted] = rows
    return matrix


def _averages(tally: Tally, value: dict[str, Any]) -> dict[str, Any]:
    """As in scikit-learn: over the classes that are true or predicted, with 0 where undefined."""
    names = [name for name, measure in MEASURES.items() if measure.per_class]

    def averaged(weights: Array) -> dict[str, float | None]:
        figures = {name: np.nan_to_num(np.array(value[name], float)) for name in names}
        return {
            name: ratio(float((weights * figures[name]).sum()), int(weights.sum()))
            for name in names
        }

    return {
        "macro": averaged(tally.support + tally.claimed > 0),
        "weighted": averaged(tally.support),
        "micro": dict.fromkeys(names, value["accuracy"]),
    }


def _variants(spec: JobSpec, counts: Counts) -> list[schema.Settings]:
    if "variant_correct" not in counts.lists:
        return []
    columns = variants(spec), variant_columns(spec), counts.lists["variant_correct"]
    return [
        {**settings, "column": column, **_accuracy(correct, counts.totals["labelled"])}
        for settings, column, correct in zip(*columns, strict=True)
    ]


def _slice_values(counts: dict[str, list[int]]) -> list[schema.SliceValue]:
    return [
        {"value": value or None, "rows": rows, "labelled": labelled, **_accuracy(correct, labelled)}
        for value, (rows, labelled, correct) in sorted(counts.items())
    ]


def _subset(totals: dict[str, int], name: str) -> schema.Subset | None:
    if name not in totals:
        return None
    correct, labelled = totals[f"{name}_correct"], totals[f"{name}_labelled"]
    return {
        "rows": totals[name],
        "accuracy": ratio(correct, labelled),
        "accuracy_without": ratio(totals["correct"] - correct, totals["labelled"] - labelled),
    }


def _calibration(counts: Counts) -> schema.Calibration:
    columns = (counts.lists[f"bin_{name}"] for name in ("rows", "correct", "confidence"))
    bins = [(rows, correct, units / UNIT) for rows, correct, units in zip(*columns, strict=True)]
    gap = sum(abs(correct - confidence) for _, correct, confidence in bins)
    return {
        "expected_error": ratio(gap, counts.totals["labelled"]),
        "bins": [
            {
                "low": at / BINS,
                "high": (at + 1) / BINS,
                "rows": rows,
                "accuracy": ratio(correct, rows),
                "confidence": ratio(confidence, rows),
            }
            for at, (rows, correct, confidence) in enumerate(bins)
        ],
    }
