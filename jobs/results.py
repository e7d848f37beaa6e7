"""A shard's result: one row for each of the shard's rows, scored or rejected, and their counts."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import fields, replace

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardscore.errors import DamagedFileError
from shardscore.jobs.counts import Counts, count_scores
from shardscore.jobs.job import Job
from shardscore.jobs.manifest import Manifest
from shardscore.jobs.scores import Array, Scores
from shardscore.storage.columns import single_chunk, texts, to_arrow, to_numpy
from shardscore.storage.records import damaged
from shardscore.storage.shards import read_shard, read_table, write_table

_NO_DIRECTION = "a zero vector has no cosine distance"


class Worker(msgspec.Struct, frozen=True):
    name: str
    device: str
    engine: str


class Summary(msgspec.Struct):
    worker: Worker
    started: float
    finished: float
    counts: Counts


def prediction_column(variant: int) -> str:
    return f"prediction_{variant}"


def true_classes(manifest: Manifest, table: pa.Table) -> Array:
    """Each row's class index, or -1 if it has no label."""
    return np.array([*manifest.test.truth, -1], np.int32).take(to_numpy(table["label"]))


def score_shard(job: Job, index: int, score: Callable[[Array, Array], Scores], by: Worker) -> int:
    """Score a shard with `score(features, truth)`, store its result, and return its row count."""
    manifest, started = job.manifest, time.time()
    path = job.shard_path(manifest.test.attempt, index)
    try:
        features, table = read_shard(job.store, path)
    except FileNotFoundError:
        raise damaged(job.store, path, "missing") from None
    truth, good = true_classes(manifest, table), np.arange(len(table))
    reasons: list[str | None] = []
    if "reason" in table.column_names:
        reasons, good = table["reason"].to_pylist(), good[to_numpy(table["reason"].is_null())]
        features, table = features[good], table.drop_columns("reason")
    scores = score(features, truth[good] if reasons else truth)
    if scores.directionless is not None and len(scores.directionless):
        reasons = reasons or [None] * len(table)
        for row in good[scores.directionless].tolist():
            reasons[row] = _NO_DIRECTION
        good, scores = np.delete(good, scores.directionless), _without(scores, scores.directionless)
    outputs = _outputs(manifest, scores)
    if len(good) == len(table):
        counts = count_scores(manifest, index, table, truth, scores)
    else:
        counts = count_scores(manifest, index, table.take(to_arrow(good)), truth[good], scores)
        counts.reasons = dict(Counter(filter(None, reasons)))
        spread = {
            name: np.zeros((len(table), *v.shape[1:]), v.dtype) for name, v in outputs.items()
        }
        for name, values in outputs.items():
            spread[name][good] = values
        outputs, table = spread, table.append_column("reason", texts(reasons))
    for name, values in outputs.items():
        table = table.append_column(name, to_arrow(values))
    write_table(job.store, job.result_path(index), table, Summary(by, started, time.time(), counts))
    return len(table)


def _without(scores: Scores, rows: Array) -> Scores:
    arrays = {field.name: getattr(scores, field.name) for field in fields(scores)}
    return replace(
        scores,
        **{
            name: np.delete(values, rows, axis=int(name == "predictions"))
            for name, values in arrays.items()
            if values is not None and name != "directionless"
        },
    )


def _outputs(manifest: Manifest, scores: Scores) -> dict[str, Array]:
    outputs = {prediction_column(at): values for at, values in enumerate(scores.predictions)}
    outputs |= {"confidence": scores.confidence, "tied": scores.tied}
    if scores.probabilities is not None:
        outputs["probabilities"] = scores.probabilities
    if manifest.spec.neighbours and scores.neighbours is not None and scores.distances is not None:
        outputs |= {"neighbours": scores.neighbours, "distances": scores.distances}
    return outputs


class LostResultError(DamagedFileError):
    """A result is missing or damaged. Its shard can be scored again."""


def read_results(job: Job) -> Iterator[tuple[pa.Table, Summary]]:
    """Each shard's result, in input order."""
    for index in range(job.manifest.test.shards):
        try:
            table, about = read_table(job.store, job.result_path(index))
        except (DamagedFileError, FileNotFoundError):
            error = damaged(job.store, job.result_path(index))
            raise LostResultError(f"{error} `shardscore resume {job.id}` mends it.") from None
        yield table, msgspec.convert(about, Summary, str_keys=True)


def discard_damaged_results(job: Job) -> None:
    for index in job.done_shards():
        try:
            read_table(job.store, job.result_path(index), [])
        except (DamagedFileError, FileNotFoundError):
            job.store.delete(job.result_path(index))


def split_rejected(table: pa.Table) -> tuple[pa.Table, pa.Table]:
    """A result's scored rows and its rejected rows."""
    if "reason" not in table.column_names:
        return table, table.slice(0, 0).append_column("reason", texts([]))
    scored = single_chunk(table["reason"]).is_null()
    return table.filter(scored), table.filter(pc.invert(scored))
