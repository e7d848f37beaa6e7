"""Scoring one shard: predict its usable rows, set them against their labels, store the result."""

import math
import time
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shardscore.array_type import Array
from shardscore.jobs.job import Job
from shardscore.jobs.labels import matcher_for
from shardscore.jobs.measures.counts import Counts, count_scores
from shardscore.jobs.results import (
    FIRST_PROBABILITY,
    MARGIN,
    SECOND_PROBABILITY,
    RowsSeen,
    ShardResult,
    Summary,
    Worker,
    classes_of_rows,
    prediction_column,
    write_result,
)
from shardscore.jobs.samples import drawable_shape, take_samples, value_range
from shardscore.jobs.shard import Shard
from shardscore.models.compute.resources import Resources
from shardscore.models.decision import decide
from shardscore.models.fingerprints import fingerprints
from shardscore.models.prediction import Logits, Prediction, Predictor
from shardscore.storage.columns import label_text, texts, to_arrow, to_numpy

Columns = dict[str, Array]
_NOT_STORED = frozenset(["label_rank", "repeat", "features", "top_scored"])


def score_shard(
    job: Job, index: int, shard: Shard, predictor: Predictor, resources: Resources, by: Worker
) -> Counts:
    """Store the shard's result, and return its counts."""
    started = time.time()
    (features, table, notes) = shard
    class_of_label, unseen = matcher_for(job.model.classes).match(notes.labels)
    truth = classes_of_rows(table, class_of_label)
    reasons = _reasons(table)
    if "reason" in table.column_names:
        table = table.drop_columns("reason")
    usable = _all_but(reasons, len(table))
    prediction = predictor.predict(features[usable], to_numpy(table["row"])[usable])
    columns = _with_decision(job, prediction, truth[usable], resources)
    prints = columns.pop("fingerprint", None)
    if prints is None or reasons:
        prints = _row_prints(features)
    if prediction.rejected:
        places = np.arange(len(table))[usable]
        reasons |= {int(places[at]): reason for at, reason in prediction.rejected.items()}
        kept = _all_but(prediction.rejected, len(places))
        columns = {name: values[kept] for name, values in columns.items()}
    scored = _all_but(reasons, len(table))
    scored_table = table.take(to_arrow(scored)) if reasons else table
    counts = Counts(totals={"scored": len(scored_table)})
    if prediction_column(0) in columns:
        scores = columns | {"fingerprint": prints[scored]}
        counts = count_scores(job, index, scored_table, truth[scored], scores)
    counts.reasons = dict(Counter(reasons.values()))
    for name, values in _stored_columns(job, columns).items():
        if reasons:
            values, compact = np.zeros((len(table), *values.shape[1:]), values.dtype), values
            values[scored] = compact
        table = table.append_column(name, to_arrow(values))
    if reasons:
        table = table.append_column("reason", texts(list(map(reasons.get, range(len(table))))))
    summary = Summary(
        worker=by,
        started=started,
        notes=notes,
        truth=class_of_label,
        unseen=unseen,
        counts=counts,
        rows=describe_rows(job, index, shard, [one.row for one in counts.mistakes], prints),
        finished=time.time(),
    )
    write_result(job, index, ShardResult(table, summary))
    return counts


def _reasons(table: pa.Table) -> dict[int, str]:
    """Why the reader could not use some rows, by their place in the shard."""
    given = table["reason"].to_pylist() if "reason" in table.column_names else ()
    return {place: reason for place, reason in enumerate(given) if reason}


def _all_but(rejected: dict[int, str], count: int) -> Any:
    """An index that selects the other rows."""
    return np.delete(np.arange(count), list(rejected)) if rejected else slice(None)


def _with_decision(job: Job, prediction: Prediction, truth: Array, resources: Resources) -> Columns:
    """The predictor's columns, and those that follow from its scores and the true labels."""
    if (scores := prediction.scores) is None:
        return prediction.columns
    classes = len(job.model.classes.values)
    wanted = job.spec.probabilities or classes == 2
    decision = decide(scores, truth, classes, resources, probabilities=wanted)
    columns = {"top_scored": decision.prediction, "label_rank": decision.label_rank}
    columns |= {prediction_column(0): decision.prediction, "tied": decision.tied}
    if classes == 2 and isinstance(scores, Logits) and not scores.are_probabilities:
        columns[MARGIN] = decision.margin
    if not (isinstance(scores, Logits) and scores.only_rank):
        columns["confidence"] = decision.confidence
        columns["label_probability"] = decision.label_probability
        if job.spec.probabilities:
            columns["probabilities"] = decision.probabilities
        if classes == 2:
            columns[SECOND_PROBABILITY] = decision.probabilities[:, 1]
        if classes == 2 and MARGIN not in columns:
            columns[FIRST_PROBABILITY] = decision.probabilities[:, 0]
    return columns | prediction.columns


def _stored_columns(job: Job, columns: Columns) -> Columns:
    stored = {name: values for name, values in columns.items() if name not in _NOT_STORED}
    if "neighbours" in stored and "confidence" in stored:
        stored["nearest_distance"] = stored["distances"][:, 0]
        if not job.spec.neighbours:
            del stored["neighbours"], stored["distances"]
    return stored


def describe_rows(
    job: Job, index: int, shard: Shard, mistakes: list[int], prints: Array | None = None
) -> RowsSeen:
    """`mistakes` are the rows to keep pictures of, and `prints` any ready fingerprints."""
    features = shard.features
    row_numbers = to_numpy(shard.table["row"])
    if prints is None:
        prints = _row_prints(features)
    classes = job.model.classes
    class_of_label, unseen = matcher_for(classes).match(shard.notes.labels)
    known = len(classes.values)
    spelled = [classes.values[at] if at < known else unseen[at - known] for at in class_of_label]
    label_prints = _text_prints([*map(label_text, spelled), ""])
    # Each row number gets a scrambled odd weight, so that the sums depend on the rows' order.
    weights = (row_numbers.view(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    weights ^= weights >> np.uint64(32)
    weights |= np.uint64(1)
    shape = drawable_shape(job.plan.test_layout, job.plan.setup.model.layout)
    samples = None
    if shape and math.prod(shape) == features.shape[1]:
        samples = take_samples(features, row_numbers, shape, mistakes, first=index == 0)
    return RowsSeen(
        features_hash=int(weights @ prints),
        labels_hash=int(weights @ label_prints.take(to_numpy(shard.table["label"]))),
        value_range=value_range(features, 2**13),
        samples=samples,
    )


def _row_prints(features: Array) -> Array:
    is_text = features.dtype == object
    return _text_prints(features[:, 0].tolist()) if is_text else fingerprints(features)


def _text_prints(values: list[str]) -> Array:
    encoded = (str(value).encode(errors="replace") for value in values)
    return np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(values))
