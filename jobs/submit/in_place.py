"""Shards that are ranges of the user's own files, which the workers read themselves."""

from dataclasses import replace
from functools import lru_cache

import msgspec
import pyarrow.compute as pc

from shardscore.jobs.job import Job
from shardscore.jobs.kinds import kind_of
from shardscore.jobs.plan import Setup
from shardscore.jobs.shard import Shard, make_shard, whole_batch
from shardscore.storage.columns import texts
from shardscore.storage.readers import Request, read_ranges
from shardscore.storage.readers.source import Batch
from shardscore.storage.records import read_record, write_record
from shardscore.storage.schema import InputRange, Layout

Ranges = list[list[InputRange]]
_PAGE_SHARDS = 256  # So that the submitter writes few files, and a worker reads little of each.


def write_ranges(job: Job, shards: Ranges) -> None:
    for page, first in enumerate(range(0, len(shards), _PAGE_SHARDS)):
        write_record(job.store, _page_path(job, page), shards[first : first + _PAGE_SHARDS])


def read_in_place(job: Job, index: int) -> Shard:
    page, place = divmod(index, _PAGE_SHARDS)
    ranges = _read_page(job, page)[place]
    plan = job.plan
    data, labels = plan.setup.spec.scored_data
    request = msgspec.convert(plan.test_request, Request)
    pieces = []
    row = ranges[0].first_row
    for batch in read_ranges(str(data), labels, request, plan.test_layout, ranges):
        pieces.append(whole_batch(as_scored(batch, plan.setup, plan.test_layout), row))
        row += len(batch.features)
    return make_shard(pieces, plan.test_layout, job.model.classes.values)


def _page_path(job: Job, page: int) -> str:
    return job.path(f"ranges/{job.plan.attempt}-{page:04}.json")


@lru_cache(maxsize=4)
def _read_page(job: Job, page: int) -> Ranges:
    if ranges := read_record(job.store, _page_path(job, page), Ranges):
        return ranges
    raise job.store.damaged(_page_path(job, page), "missing")


def as_scored(batch: Batch, setup: Setup, layout: Layout) -> Batch:
    """A batch as the job's model needs it."""
    names = layout.label_names
    classes = setup.model.classes
    numbered = "int" in classes.type or not classes.values
    if names and numbered and batch.labels is not None and not all(map(str.isdecimal, names)):
        # The file names its classes, but the model knows them only by number.
        batch = replace(batch, labels=pc.index_in(batch.labels, value_set=texts(names)))
    return kind_of(setup.spec).model_input(batch, setup)
