"""Comparing two jobs. A rejected row counts as wrong, so rejecting hard rows never helps."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.jobs.evaluate import statistics
from shardscore.jobs.labels import match_classes
from shardscore.jobs.results.facts import Results
from shardscore.jobs.results.shard_result import prediction_column
from shardscore.jobs.shard import id_column
from shardscore.storage.columns import single_chunk, texts, to_arrow, to_numpy

_FLIPS_SHOWN = 1000


@dataclass(frozen=True)
class Verdicts:
    """A job's labelled and rejected rows."""

    results: Results
    rows: Array
    truth: Array
    predictions: Array
    """-1 for a rejected row."""
    right: Array
    keys: pa.Array | None
    """The values of an explicit --id, if they tell the rows apart."""

    @classmethod
    def of(cls, results: Results) -> "Verdicts":
        ids, parts, keys = results.job.spec.id, [], []
        small = np.min_scalar_type(-1 - len(results.classes))
        for result in results:
            table, truth = result.table, results.true_classes(result)
            predictions = to_numpy(table[prediction_column(0)])
            if "reason" in table.column_names:
                predictions = np.where(to_numpy(table["reason"].is_null()), predictions, -1)
            judged = np.flatnonzero((truth >= 0) | (predictions < 0))
            rows = to_numpy(table["row"])
            rows = rows[judged].astype(np.min_scalar_type(-1 - int(rows[-1])))
            parts.append((rows, truth[judged].astype(small), predictions[judged].astype(small)))
            if ids and ids != ("none",):
                keys.append(_keys(table.take(to_arrow(judged)), len(ids)))
        rows, truth, predictions = (np.concatenate(column) for column in zip(*parts, strict=True))
        joined = pa.concat_arrays(keys) if keys else None
        unique = joined is not None and pc.count_distinct(joined).as_py() == len(rows)
        right = (truth == predictions) & (truth >= 0)
        return cls(results, rows, truth, predictions, right, joined if unique else None)

    @property
    def counts(self) -> tuple[int, int]:
        return int(self.right.sum()), len(self.right)


def _keys(table: pa.Table, columns: int) -> pa.Array:
    parts = [single_chunk(table[id_column(at)]) for at in range(columns)]
    if any(pa.types.is_nested(part.type) for part in parts):
        return pa.nulls(len(table), pa.large_binary())
    cells = [part if "binary" in str(part.type) else part.cast(pa.string()) for part in parts]
    cells = [cell.cast(pa.large_binary()) for cell in (*cells, texts(["\x1f"]))]
    return pc.binary_join_element_wise(*cells[:-1], cells[-1][0])


def _pair(a: Verdicts, b: Verdicts) -> tuple[str | None, Any, Any]:
    """How rows pair, if they do, and the paired rows' places in each job."""
    if a.keys is not None and b.keys is not None:
        places = to_numpy(pc.index_in(b.keys, value_set=a.keys), -1)
        if len(shared := np.flatnonzero(places >= 0)):
            return "id", places[shared], shared
    if a.results.facts.hash == b.results.facts.hash:
        if np.array_equal(a.rows, b.rows):
            return "position", slice(None), slice(None)
        _, in_a, in_b = np.intersect1d(a.rows, b.rows, assume_unique=True, return_indices=True)
        if len(in_a):
            return "position", in_a, in_b
    return None, slice(None), slice(None)


def compare(first: Results, second: Results) -> dict[str, Any]:
    """How the second job differs from the first. Both must have all their results."""
    a, b = Verdicts.of(first), Verdicts.of(second)
    for side in (a, b):
        if not (side.truth >= 0).any():
            raise InputError(
                f"Job {side.results.job.id} has no labelled rows, so it cannot be compared."
            )
    paired_by, in_a, in_b = _pair(a, b)
    right_a, right_b = a.right[in_a], b.right[in_b]
    whole = _unpaired(a, b)
    comparison: dict[str, Any] = {
        "a": {"job_id": first.job.id, "rows": len(a.right), "accuracy": float(a.right.mean())},
        "b": {"job_id": second.job.id, "rows": len(b.right), "accuracy": float(b.right.mean())},
        "paired": paired_by is not None,
        "paired_by": paired_by,
        **whole,
        "per_class": _per_class(a, b),
    }
    if paired_by is None:
        return comparison
    lost, gained = int((right_a & ~right_b).sum()), int((right_b & ~right_a).sum())
    drop, rise = statistics.mcnemar_drop(lost, gained), statistics.mcnemar_drop(gained, lost)
    flips = np.flatnonzero(right_a != right_b)[:_FLIPS_SHOWN]
    places = (np.arange(len(side.rows))[chosen][flips] for side, chosen in ((a, in_a), (b, in_b)))
    return comparison | {
        "test": "McNemar's exact test",
        "difference": (gained - lost) / len(right_a),
        "interval": statistics.paired_interval(lost, gained, len(right_a)),
        "p_value": min(1.0, 2 * min(drop, rise)),
        "p_value_drop": drop,
        "paired_rows": len(right_a),
        "all_rows": None if len(right_a) == len(a.right) == len(b.right) else whole,
        "lost": lost,
        "gained": gained,
        "flipped": _flipped(a, b, *places),
    }


def _unpaired(a: Verdicts, b: Verdicts) -> dict[str, Any]:
    drop = statistics.fisher_drop(*a.counts, *b.counts)
    return {
        "test": "Fisher's exact test",
        "difference": float(b.right.mean() - a.right.mean()),
        "interval": statistics.unpaired_interval(*a.counts, *b.counts),
        "p_value": min(1.0, 2 * min(drop, statistics.fisher_drop(*b.counts, *a.counts))),
        "p_value_drop": drop,
    }


def _flipped(a: Verdicts, b: Verdicts, in_a: Array, in_b: Array) -> list[dict[str, Any]]:
    names_a, names_b = ([*side.results.classes, None] for side in (a, b))
    return [
        {
            "row_a": int(a.rows[i]),
            "row_b": int(b.rows[j]),
            "id": b.keys and b.keys[j].as_py().decode(errors="replace").replace("\x1f", ", "),
            "label": names_b[b.truth[j]],
            "prediction_a": names_a[a.predictions[i]],
            "prediction_b": names_b[b.predictions[j]],
            "change": "gained" if b.right[j] else "lost",
        }
        for i, j in zip(in_a.tolist(), in_b.tolist(), strict=True)
    ]


def _per_class(a: Verdicts, b: Verdicts) -> list[dict[str, Any]]:
    """Each class's recall in both jobs."""
    classes = a.results.classes
    places, others = match_classes(b.results.classes, classes)
    labels, recalls = classes + others, []
    for side, order in ((a, range(len(classes))), (b, places)):
        truth = np.array([*order, len(labels)], np.int32)[side.truth]
        rows, right = (
            np.bincount(part, minlength=len(labels)) for part in (truth, truth[side.right])
        )
        recalls.append(
            [statistics.ratio(int(right[at]), int(rows[at])) for at in range(len(labels))]
        )
    return [
        {
            "label": label,
            "recall_a": before,
            "recall_b": after,
            "difference": None if before is None or after is None else after - before,
        }
        for label, before, after in zip(labels, *recalls, strict=True)
    ]
