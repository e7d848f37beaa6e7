"""The report's metrics, from a job's summed counts. An undefined value is None, never 0."""

from collections import Counter
from typing import Any

from shardscore.jobs.evaluate.counts import BINS, UNIT, Counts
from shardscore.jobs.evaluate.statistics import ratio, wilson
from shardscore.jobs.kinds import kind_of
from shardscore.jobs.results.facts import Results
from shardscore.jobs.results.outputs import variant_columns
from shardscore.storage.schema import Label

MOST_MATRIX_CLASSES = 2000
_MEASURES = ("precision", "recall", "f1")


def _accuracy(correct: int, labelled: int) -> dict[str, Any]:
    return {
        "correct": correct,
        "accuracy": ratio(correct, labelled),
        "accuracy_interval": wilson(correct, labelled),
    }


def metrics(results: Results, counts: Counts) -> dict[str, Any]:
    job = results.job
    totals, classes, spec = counts.totals, results.classes, job.spec
    labelled, known = totals["labelled"], len(job.model.classes.values)
    cells = [(key // known - 1, key % known, rows) for key, rows in sorted(counts.pairs.items())]
    judged = [cell for cell in cells if cell[0] >= 0]
    per_class = _per_class(classes, cells)
    averages = _averages(per_class, ratio(totals["correct"], labelled))
    confused = sorted((cell for cell in judged if cell[0] != cell[1]), key=lambda cell: -cell[2])
    confusion = None
    if len(classes) <= MOST_MATRIX_CLASSES:
        confusion = [[0] * len(classes) for _ in classes]
        for true, predicted, rows in judged:
            confusion[true][predicted] = rows
    named = [
        settings | {"column": column}
        for settings, column in zip(
            kind_of(spec).variants(spec), variant_columns(spec), strict=True
        )
    ]
    return {
        **_accuracy(totals["correct"], labelled),
        "labelled": labelled,
        "balanced_accuracy": averages["macro"]["recall"],
        "top_n": {
            str(n): ratio(hits, labelled)
            for n, hits in zip(spec.top_n, counts.lists["top_n"], strict=True)
        },
        "log_loss": ratio(totals["loss"] / UNIT, labelled),
        "averages": averages,
        "calibration": _calibration(counts),
        "variants": [
            variant | _accuracy(correct, labelled)
            for variant, correct in zip(named, counts.lists["variant_correct"], strict=True)
        ],
        "slices": {
            name: [
                {"value": value or None, "rows": rows, "labelled": judged}
                | _accuracy(right, judged)
                for value, (rows, judged, right) in sorted(values.items())
            ]
            for name, values in zip(job.plan.test_layout.slices, counts.slices, strict=True)
        },
        "classes": classes,
        "unseen_labels": results.facts.unseen,
        "per_class": per_class,
        "confusion": confusion,
        "confused_pairs": [
            {"label": classes[true], "prediction": classes[predicted], "rows": rows}
            for true, predicted, rows in confused[: 20 if confusion else 1000]
        ],
        "ties": _subset(totals, "tied"),
        "repeats": _subset(totals, "repeat") if "repeat" in totals else None,
        "rejected_reasons": dict(
            sorted(counts.reasons.items(), key=lambda item: (-item[1], item[0]))
        ),
    }


def _subset(totals: dict[str, int], name: str) -> dict[str, Any]:
    correct, labelled = totals[f"{name}_correct"], totals[f"{name}_labelled"]
    return {
        "rows": totals[name],
        "accuracy": ratio(correct, labelled),
        "accuracy_without": ratio(totals["correct"] - correct, totals["labelled"] - labelled),
    }


def _per_class(classes: list[Label], cells: list[tuple[int, int, int]]) -> list[dict[str, Any]]:
    support, claimed, predicted, correct = (Counter[int]() for _ in range(4))
    for true, guess, rows in cells:
        support[true] += rows
        predicted[guess] += rows
        claimed[guess] += rows * (true >= 0)
        correct[guess] += rows * (true == guess)
    return [
        {
            "label": label,
            "support": support[index],
            "predicted": predicted[index],
            "correct": correct[index],
            "precision": ratio(correct[index], claimed[index]),
            "recall": ratio(correct[index], support[index]),
            "f1": ratio(2 * correct[index], support[index] + claimed[index]),
        }
        for index, label in enumerate(classes)
    ]


def _averages(per_class: list[dict[str, Any]], accuracy: float | None) -> dict[str, Any]:
    """Each average leaves out the classes for which its measure is undefined."""

    def average(measure: str, *, weighted: bool) -> float | None:
        defined = [entry for entry in per_class if entry[measure] is not None]
        weights = [entry["support"] if weighted else 1 for entry in defined]
        total = sum(entry[measure] * weight for entry, weight in zip(defined, weights, strict=True))
        return ratio(total, sum(weights))

    return {
        "macro": {measure: average(measure, weighted=False) for measure in _MEASURES},
        "weighted": {measure: average(measure, weighted=True) for measure in _MEASURES},
        "micro": dict.fromkeys(_MEASURES, accuracy),
    }


def _calibration(counts: Counts) -> dict[str, Any]:
    columns = (counts.lists[f"bin_{name}"] for name in ("rows", "correct", "confidence"))
    bins = [(rows, correct, sure / UNIT) for rows, correct, sure in zip(*columns, strict=True)]
    gap = sum(abs(correct - sure) for _, correct, sure in bins)
    return {
        "expected_error": ratio(gap, counts.totals["labelled"]),
        "bins": [
            {
                "low": at / BINS,
                "high": (at + 1) / BINS,
                "rows": rows,
                "accuracy": ratio(correct, rows),
                "confidence": ratio(sure, rows),
            }
            for at, (rows, correct, sure) in enumerate(bins)
        ],
    }
