"""What a shard contributes to the report: integers that add up the same in any grouping."""

from collections import Counter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shardscore.array_type import Array
from shardscore.jobs.job import Job
from shardscore.jobs.shard import id_column, slice_column
from shardscore.storage.columns import single_chunk, to_numpy

UNIT = 2**32
"""Sums of fractions are kept as whole multiples of 1 / UNIT."""
BINS = 10
LEAST_PROBABILITY = float(np.finfo(np.float64).eps)
MISTAKES, MISTAKE_NEIGHBOURS = 20, 5

Scores = dict[str, Array]


class Mistake(msgspec.Struct):
    row: int
    shard: int
    ids: list[str]
    truth: int
    prediction: int
    confidence: float
    neighbours: list[int] = []
    """Positions in the stored training set."""
    distances: list[float] = []


class Counts(msgspec.Struct):
    totals: dict[str, int] = {}
    reasons: dict[str, int] = {}
    pairs: dict[int, int] = {}
    """(true class + 1) * the model's classes + predicted class, so no label counts as 0."""
    lists: dict[str, list[int]] = {}
    slices: list[dict[str, list[int]]] = []
    """For each slice column, each value's [rows, labelled, correct]. No value is ''."""
    mistakes: list[Mistake] = []

    def renumber(self, places: dict[int, int], known: int) -> None:
        """Give true classes new numbers. `known` is the number of the model's classes."""
        pairs = Counter[int]()
        for key, rows in self.pairs.items():
            true = key // known - 1
            pairs[(places.get(true, true) + 1) * known + key % known] += rows
        self.pairs = dict(pairs)
        for mistake in self.mistakes:
            mistake.truth = places.get(mistake.truth, mistake.truth)

    def add(self, other: "Counts") -> None:
        for name in ("totals", "reasons", "pairs"):
            ours = getattr(self, name)
            for key, count in getattr(other, name).items():
                ours[key] = ours.get(key, 0) + count
        self.slices = self.slices or [{} for _ in other.slices]
        for ours, theirs in zip(
            [self.lists, *self.slices], [other.lists, *other.slices], strict=False
        ):
            for name, counts in theirs.items():
                before = ours.get(name) or [0] * len(counts)
                ours[name] = [a + b for a, b in zip(before, counts, strict=True)]
        both = self.mistakes + other.mistakes
        self.mistakes = sorted(both, key=lambda one: (-one.confidence, one.row))[:MISTAKES]


def tally(keys: Array, size: int) -> dict[int, int]:
    """How often each key below `size` occurs."""
    if size <= 2**16:
        counts = np.bincount(keys)
        distinct = np.flatnonzero(counts)
        counts = counts[distinct]
    else:
        distinct, counts = np.unique(keys, return_counts=True)
    return dict(zip(distinct.tolist(), counts.tolist(), strict=True))


def count_scores(job: Job, shard: int, table: pa.Table, truth: Array, scores: Scores) -> Counts:
    """Count the scored rows of a shard. `truth` is -1 where a row has no label."""
    predicted, known = scores["prediction_0"], len(job.model.classes.values)
    labelled, right = truth >= 0, predicted == truth
    judged: Any = slice(None) if labelled.all() else labelled
    count, variants = np.count_nonzero, sum(name.startswith("prediction_") for name in scores)
    totals: dict[str, Any] = {"scored": len(truth), "labelled": count(labelled)}
    totals["correct"] = count(right)
    for name, mask in ((name, scores.get(name)) for name in ("tied", "repeat")):
        if mask is not None:
            totals |= {name: count(mask), f"{name}_labelled": count(mask & labelled)}
            totals[f"{name}_correct"] = count(mask & right)
    losses = np.log(np.maximum(scores["label_probability"][judged], LEAST_PROBABILITY))
    totals["loss"] = (losses * -UNIT).astype(np.int64).sum()
    confidence = scores["confidence"][judged]
    bins = np.minimum(confidence * BINS, BINS - 1).astype(np.intp)
    outcomes = np.bincount(bins + BINS * right[judged], minlength=2 * BINS).reshape(2, BINS)
    sure = np.zeros(BINS, np.int64)
    np.add.at(sure, bins, (confidence * UNIT).astype(np.int64))
    lists: dict[str, Any] = {
        "variant_correct": [count(scores[f"prediction_{at}"] == truth) for at in range(variants)],
        "top_n": [count(scores["label_rank"] < n) for n in job.spec.top_n],
        "bin_rows": outcomes.sum(axis=0),
        "bin_correct": outcomes[1],
        "bin_confidence": sure,
    }
    columns = (table[slice_column(at)] for at in range(len(job.plan.test_layout.slices)))
    return Counts(
        totals={name: int(value) for name, value in totals.items()},
        pairs=tally(
            (truth + np.int64(1)) * known + predicted, (int(truth.max(initial=0)) + 2) * known
        ),
        lists={name: list(map(int, values)) for name, values in lists.items()},
        slices=[_count_slice(column, labelled, right) for column in columns],
        mistakes=_mistakes(job, shard, table, truth, scores, np.flatnonzero(labelled & ~right)),
    )


def _count_slice(column: pa.ChunkedArray, labelled: Array, right: Array) -> dict[str, list[int]]:
    encoded = single_chunk(column).dictionary_encode(null_encoding="encode")
    codes, values = to_numpy(encoded.indices), encoded.dictionary.to_pylist()
    counts = [
        np.bincount(part, minlength=len(values)) for part in (codes, codes[labelled], codes[right])
    ]
    return {
        value or "": row for value, row in zip(values, np.array(counts).T.tolist(), strict=True)
    }


def _mistakes(
    job: Job, shard: int, table: pa.Table, truth: Array, scores: Scores, wrong: Array
) -> list[Mistake]:
    doubt = -scores["confidence"][wrong]
    if len(wrong) > MISTAKES:
        close = doubt <= np.sort(doubt)[MISTAKES - 1]
        wrong, doubt = wrong[close], doubt[close]
    rows = to_numpy(table["row"])
    ids = [table[id_column(at)] for at in range(len(job.plan.test_layout.ids))]
    mistakes = []
    for at in wrong[np.argsort(doubt, kind="stable")[:MISTAKES]].tolist():
        mistake = Mistake(
            row=int(rows[at]),
            shard=shard,
            ids=[str(column[at])[:200] for column in ids],
            truth=int(truth[at]),
            prediction=int(scores["prediction_0"][at]),
            confidence=float(scores["confidence"][at]),
        )
        if "neighbours" in scores:
            mistake.neighbours = scores["neighbours"][at, :MISTAKE_NEIGHBOURS].tolist()
            mistake.distances = np.minimum(
                scores["distances"][at, :MISTAKE_NEIGHBOURS], 1e308
            ).tolist()
        mistakes.append(mistake)
    return mistakes
