"""A shard's result: one row for each of the shard's rows, scored or rejected, and their counts."""

from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardscore.array_type import Array
from shardscore.errors import DamagedFileError
from shardscore.jobs import upgrade
from shardscore.jobs.evaluate.counts import Counts
from shardscore.jobs.job import Job
from shardscore.jobs.manifest import ShardNotes, TestFacts, ValueRange
from shardscore.jobs.results.samples import Samples
from shardscore.jobs.step import Action, Step
from shardscore.storage.columns import single_chunk, texts, to_numpy
from shardscore.storage.records import read_sealed
from shardscore.storage.schema import Label
from shardscore.storage.shards import read_table, write_table

MARGIN, FIRST_PROBABILITY, SECOND_PROBABILITY = (
    "margin",
    "first_probability",
    "positive_probability",
)
"""The columns by which two classes are ranked. Logits have a margin: the second less the first."""


class Worker(msgspec.Struct, frozen=True):
    name: str
    device: str
    engine: str


class RowsSeen(msgspec.Struct, frozen=True):
    """What is kept of a shard's features, since the shard itself may not be."""

    features_hash: int
    labels_hash: int
    """Both add up over the shards, modulo 2**64, to the same sum in any grouping."""
    value_range: ValueRange | None = None
    samples: Samples | None = None


class Summary(msgspec.Struct, kw_only=True):
    worker: Worker
    started: float
    finished: float
    notes: ShardNotes
    truth: list[int]
    """The class of each of the shard's labels. Those past the model's classes are in `unseen`."""
    unseen: list[Label]
    counts: Counts
    """Its classes are numbered as in `truth`."""
    rows: RowsSeen


class ShardResult(NamedTuple):
    table: pa.Table
    summary: Summary

    def true_classes(self) -> Array:
        """Each row's class index as `summary.truth` numbers them, or -1 if it has no label."""
        return classes_of_rows(self.table, self.summary.truth)


class LostResultError(DamagedFileError):
    """A result is missing or damaged. Its shard can be scored again."""


def classes_of_rows(table: pa.Table, class_of_label: list[int]) -> Array:
    """Turn a shard's label codes into classes. A row with no label keeps its -1."""
    return np.array([*class_of_label, -1], np.int32).take(to_numpy(table["label"]))


def prediction_column(variant: int) -> str:
    return f"prediction_{variant}"


def result_path(job: Job, index: int) -> str:
    return job.product(Step(Action.SCORE, index))


def write_result(job: Job, index: int, result: ShardResult) -> None:
    write_table(job.store, result_path(job, index), *result)


def read_result(job: Job, index: int) -> ShardResult:
    try:
        table, about = read_table(job.store, result_path(job, index))
    except (DamagedFileError, FileNotFoundError):
        error = job.store.damaged(result_path(job, index))
        raise LostResultError(f"{error} `shardscore resume {job.id}` mends it.") from None
    fields = upgrade.summary(job, index, about)
    return ShardResult(table, msgspec.convert(fields, Summary, str_keys=True))


def discard_damaged_results(job: Job) -> None:
    for index in job.done_shards():
        try:
            read_sealed(job.store, result_path(job, index))
        except (DamagedFileError, FileNotFoundError):
            job.store.delete(result_path(job, index))


def split_rejected(table: pa.Table) -> tuple[pa.Table, pa.Table]:
    """A result's scored rows and its rejected rows."""
    if "reason" not in table.column_names:
        return table, table.slice(0, 0).append_column("reason", texts([]))
    scored = single_chunk(table["reason"]).is_null()
    return table.filter(scored), table.filter(pc.invert(scored))


def positive_scores(table: pa.Table, facts: TestFacts) -> Array | None:
    """What ranks the rows by the positive class. Probabilities would round large logits to 1."""
    if facts.positive is None:
        return None
    if MARGIN in facts.columns:
        return to_numpy(table[MARGIN]) if facts.positive else -to_numpy(table[MARGIN])
    if facts.positive == 0 and FIRST_PROBABILITY in facts.columns:
        return to_numpy(table[FIRST_PROBABILITY])
    if SECOND_PROBABILITY not in facts.columns:
        return None
    second = to_numpy(table[SECOND_PROBABILITY])
    return second if facts.positive else 1 - second
