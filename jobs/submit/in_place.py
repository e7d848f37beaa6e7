"""Shards that are ranges of the user's own files, which the workers read themselves."""

from functools import lru_cache

import msgspec

from shardscore.jobs.job import Job
from shardscore.jobs.shard import Shard, as_scored, make_shard, whole_batch
from shardscore.storage.readers import Request, read_ranges
from shardscore.storage.records import read_record, write_record
from shardscore.storage.schema import InputRange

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
