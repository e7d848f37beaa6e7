"""Comparing jobs. A rejected row counts as wrong, so rejecting hard rows never helps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardscore.array_type import Array
from shardscore.jobs.judging.pairing import Verdicts, pair_rows
from shardscore.jobs.labels import match_classes
from shardscore.jobs.measures import statistics
from shardscore.jobs.results import Results
from shardscore.storage.columns import to_arrow

_TEST_KEYS = ("test", "difference", "interval", "p_value")


def compare(a: Results, b: Results) -> dict[str, Any]:
    """How job B differs from job A. Both must have all their results."""
    return _comparison(Verdicts(a), Verdicts(b))


def _comparison(a: Verdicts, b: Verdicts) -> dict[str, Any]:
    pairs = pair_rows(a, b)
    unpaired = _unpaired_test(a, b)
    comparison: dict[str, Any] = {
        "a": _about(a),
        "b": _about(b),
        "paired": pairs is not None,
        "paired_by": pairs.by if pairs else None,
        **unpaired,
        "per_class": _per_class(a, b),
    }
    if pairs is None:
        return comparison
    lost = pairs.lost
    gained = pairs.gained
    drop, rise = statistics.mcnemar_drop(lost, gained), statistics.mcnemar_drop(gained, lost)
    return comparison | {
        "test": "McNemar's exact test",
        "difference": (gained - lost) / pairs.rows,
        "interval": statistics.paired_interval(lost, gained, pairs.rows),
        "p_value": min(1.0, 2 * min(drop, rise)),
        "p_value_drop": drop,
        "paired_rows": pairs.rows,
        "all_rows": None if pairs.rows == a.counts[1] == b.counts[1] else unpaired,
        "lost": lost,
        "gained": gained,
        "flipped": _flipped(a, b, pairs.flips),
    }


def rank(jobs: Sequence[Results]) -> dict[str, Any]:
    """The jobs from best to worst, each tested against the best. Two are held at a time."""
    entries = [(_about(Verdicts(results)), results) for results in jobs]
    entries.sort(key=lambda entry: -entry[0]["accuracy"])
    best = Verdicts(entries[0][1])
    tests = [_against_best(best, Verdicts(results)) for _, results in entries[1:]]
    corrected = statistics.holm([test["p_value"] for test in tests])
    for test, p_value in zip(tests, corrected, strict=True):
        test["p_value_holm"] = p_value
    untested = dict.fromkeys([*_TEST_KEYS, "paired_by", "p_value_holm"])
    ranked = zip(entries, [untested, *tests], strict=True)
    return {
        "best": best.results.job.id,
        "jobs": [{"rank": at, **about, **test} for at, ((about, _), test) in enumerate(ranked, 1)],
    }


def _against_best(best: Verdicts, other: Verdicts) -> dict[str, Any]:
    """The ranking is by all of each job's rows, so a paired test is used only if all pair."""
    comparison = _comparison(best, other)
    test = comparison.get("all_rows") or comparison
    return {key: test[key] for key in _TEST_KEYS} | {"paired_by": test.get("paired_by")}


def _about(side: Verdicts) -> dict[str, Any]:
    job = side.results.job
    (correct, rows) = side.counts
    return {
        "job_id": job.id,
        "name": job.spec.name,
        "tags": job.spec.tags,
        "model": job.spec.model,
        "rows": rows,
        "accuracy": correct / rows,
    }


def _unpaired_test(a: Verdicts, b: Verdicts) -> dict[str, Any]:
    return {
        "test": "Fisher's exact test",
        "difference": b.counts[0] / b.counts[1] - a.counts[0] / a.counts[1],
        "interval": statistics.unpaired_interval(*a.counts, *b.counts),
        "p_value": statistics.fisher_two_sided(*a.counts, *b.counts),
        "p_value_drop": statistics.fisher_drop(*a.counts, *b.counts),
    }


def _flipped(a: Verdicts, b: Verdicts, flips: Array) -> list[dict[str, Any]]:
    names_a, names_b = ([*side.results.classes, None] for side in (a, b))
    ids: list[str] = []
    for table, verdicts in b if b.ids.names else ():
        if len(ids) == len(flips):
            break
        wanted = table.filter(to_arrow(np.isin(verdicts["row"], flips["row"][:, 1])))
        columns = (b.id_values(wanted, name) for name in b.ids.names)
        ids += [", ".join(map(str, cells)) for cells in zip(*columns, strict=True)]
    return [
        {
            "row_a": row_a,
            "row_b": row_b,
            "id": ids[at] if ids else None,
            "label": names_b[truth],
            "prediction_a": names_a[before],
            "prediction_b": names_b[after],
            "change": "gained" if after == truth >= 0 else "lost",
        }
        for at, ((_, row_a, _, before), (_, row_b, truth, after)) in enumerate(flips.tolist())
    ]


def _per_class(a: Verdicts, b: Verdicts) -> list[dict[str, Any]]:
    """Each class's recall in both jobs."""
    classes = a.results.classes
    places_of_b, others = match_classes(b.results.classes, classes)
    labels = classes + others
    recalls_a = _recalls(a, list(range(len(classes))), len(labels))
    recalls_b = _recalls(b, places_of_b, len(labels))
    return [
        {
            "label": label,
            "recall_a": before,
            "recall_b": after,
            "difference": None if before is None or after is None else after - before,
        }
        for label, before, after in zip(labels, recalls_a, recalls_b, strict=True)
    ]


def _recalls(side: Verdicts, places: list[int], size: int) -> list[float | None]:
    """`places` says where each of the job's classes goes in a list of this size."""
    by_class = side.right_of_class, side.rows_of_class
    right, rows = (np.bincount(places, counts[:-1], size) for counts in by_class)
    return list(map(statistics.ratio, right.tolist(), rows.tolist()))
