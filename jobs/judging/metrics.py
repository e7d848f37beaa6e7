"""The report's metrics, from a job's summed counts. An undefined value is None, never 0."""

from typing import NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.jobs.kinds import kind_of
from shardscore.jobs.measures.counts import BINS, UNIT, Counts
from shardscore.jobs.measures.ranking import Ranking, areas, curves
from shardscore.jobs.measures.statistics import ratio, wilson
from shardscore.jobs.outputs import variant_columns
from shardscore.jobs.reports import schema
from shardscore.jobs.results import MARGIN, Results
from shardscore.jobs.spec import JobSpec
from shardscore.storage.schema import Label

MOST_MATRIX_CLASSES = 2000


class Cell(NamedTuple):
    """Of the confusion matrix. `true` is -1 for the rows without a label."""

    true: int
    predicted: int
    rows: int


class ClassCounts(NamedTuple):
    """Each has an entry for each class."""

    support: Array
    predicted: Array
    claimed: Array
    """The predictions among the labelled rows."""
    correct: Array


def metrics(results: Results, counts: Counts, ranking: Ranking) -> schema.Metrics:
    """A job without scores, labels or classes has the same keys, with None or nothing in them."""
    job = results.job
    totals = counts.totals
    classes = results.classes
    labelled, correct = totals.get("labelled", 0), totals.get("correct", 0)
    per_class = class_counts(results, counts)
    judged = [cell for cell in _cells(results, counts) if cell.true >= 0]
    confusion = _confusion(judged, len(classes))
    confused = sorted((c for c in judged if c.true != c.predicted), key=lambda cell: -cell.rows)
    present = per_class.support > 0
    recalls = per_class.correct[present] / per_class.support[present]
    facts = results.facts
    positive = classes[facts.positive] if facts.positive is not None else None
    top_n = zip(job.spec.top_n, counts.lists.get("top_n", ()), strict=False)
    ranked = areas(ranking) if len(classes) == 2 and ranking.marked and ranking.unmarked else None
    are_logits = MARGIN in facts.columns and "loss" in totals
    return {
        **_accuracy(correct, labelled),
        "labelled": labelled,
        "balanced_accuracy": ratio(float(recalls.sum()), len(recalls)),
        "top_n": {str(n): ratio(hits, labelled) for n, hits in top_n} or None,
        "log_loss": ratio(totals["loss"] / UNIT, labelled) if "loss" in totals else None,
        "roc_auc": ranked.roc_auc if ranked else None,
        "average_precision": ranked.average_precision if ranked else None,
        "positive": positive,
        "curves": ranked
        and curves(ranked.points, classes[facts.positive or 0], are_logits=are_logits),
        "averages": _averages(per_class, ratio(correct, labelled)),
        "calibration": _calibration(counts) if "bin_rows" in counts.lists else None,
        "variants": _variants(job.spec, counts),
        "slices": {
            name: _slice_values(values)
            for name, values in zip(job.plan.test_layout.slices, counts.slices, strict=False)
        },
        "classes": classes,
        "unseen_labels": results.facts.unseen,
        "per_class": _class_figures(classes, per_class),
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


def class_counts(results: Results, counts: Counts) -> ClassCounts:
    true, predicted, rows = np.array(_cells(results, counts), np.int64).reshape(-1, 3).T

    def add_up(classes: Array, chosen: Array) -> Array:
        return np.bincount(classes[chosen], rows[chosen], len(results.classes)).astype(np.int64)

    return ClassCounts(
        support=add_up(true, true >= 0),
        predicted=add_up(predicted, predicted >= 0),
        claimed=add_up(predicted, true >= 0),
        correct=add_up(true, true == predicted),
    )


def _class_figures(classes: list[Label], counts: ClassCounts) -> list[schema.ClassFigures]:
    columns = (column.tolist() for column in counts)
    return [
        {
            "label": label,
            "support": support,
            "predicted": predicted,
            "correct": correct,
            "precision": ratio(correct, claimed),
            "recall": ratio(correct, support),
            "f1": ratio(2 * correct, support + claimed),
        }
        for label, support, predicted, claimed, correct in zip(classes, *columns, strict=True)
    ]


def _averages(counts: ClassCounts, accuracy: float | None) -> dict[str, schema.Measures]:
    """As in scikit-learn: over the classes that are true or predicted, with 0 where undefined."""
    support, _, claimed, correct = counts

    def averaged(weights: Array) -> schema.Measures:
        def mean_ratio(parts: Array, wholes: Array) -> float | None:
            return ratio(
                float((weights * (parts / np.maximum(wholes, 1))).sum()), int(weights.sum())
            )

        return {
            "precision": mean_ratio(correct, claimed),
            "recall": mean_ratio(correct, support),
            "f1": mean_ratio(2 * correct, support + claimed),
        }

    return {
        "macro": averaged(support + claimed > 0),
        "weighted": averaged(support),
        "micro": {"precision": accuracy, "recall": accuracy, "f1": accuracy},
    }


def _variants(spec: JobSpec, counts: Counts) -> list[schema.Settings]:
    if "variant_correct" not in counts.lists:
        return []
    columns = kind_of(spec).variants(spec), variant_columns(spec), counts.lists["variant_correct"]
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
