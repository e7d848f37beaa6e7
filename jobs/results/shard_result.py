"""A shard's result: one row for each of the shard's rows, scored or rejected, and their counts."""

import time
from collections import Counter
from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardscore.array_type import Array
from shardscore.errors import DamagedFileError
from shardscore.jobs.evaluate.counts import Counts, count_scores
from shardscore.jobs.job import Job
from shardscore.jobs.manifest import Manifest
from shardscore.storage.columns import single_chunk, texts, to_arrow, to_numpy
from shardscore.storage.records import damaged
from shardscore.storage.shards import read_shard, read_table, write_table
from shardscore.workers.compute.resources import Resources
from shardscore.workers.models.prediction import Predictor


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


def score_shard(
    job: Job, index: int, predictor: Predictor, resources: Resources, by: Worker
) -> int:
    """Score a shard, store its result, and return its row count."""
    from shardscore.workers.models.decision import decide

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
    prediction = predictor.predict(features, to_numpy(table["row"])[good])
    assert prediction.scores
    spec, classes = manifest.spec, len(manifest.model.classes.values)
    decision = decide(
        prediction.scores, truth[good], classes, resources, probabilities=spec.probabilities
    )
    scores = decision._asdict() | prediction.columns
    scores["prediction_0"] = scores.pop("prediction")
    if not spec.probabilities:
        del scores["probabilities"]
    if prediction.rejected:
        reasons = reasons or [None] * len(table)
        for place, reason in prediction.rejected.items():
            reasons[good[place]] = reason
        good = np.delete(good, list(prediction.rejected))
        scores = {k: np.delete(v, list(prediction.rejected), axis=0) for k, v in scores.items()}
    kept = ("prediction_", "confidence", "tied", "probabilities")
    kept_too = ("neighbours", "distances") if spec.neighbours else ()
    outputs = {name: v for name, v in scores.items() if name.startswith((*kept, *kept_too))}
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
