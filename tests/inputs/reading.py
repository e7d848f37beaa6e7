"""Reading data without running a job."""

from itertools import chain
from types import SimpleNamespace

import msgspec
import numpy as np

from shardscore.jobs.stages import staged
from shardscore.storage.readers import Request, open_source, read_ranges
from shardscore.storage.readers.source import raise_if_ambiguous
from shardscore.storage.schema import InputRange, Layout


def gathered(batches):
    """The rows, labels, passed columns and problems of some batches, as plain lists."""
    found = SimpleNamespace(rows=[], labels=[], columns={}, problems={})
    for batch in batches:
        found.problems |= {len(found.rows) + row: why for row, why in batch.problems.items()}
        found.rows += [[v if v == v else None for v in row] for row in batch.features.tolist()]
        found.labels += [] if batch.labels is None else batch.labels.to_pylist()
        for name, column in batch.columns.items():
            found.columns.setdefault(name, []).extend(column.to_pylist())
    return found


def read(data, labels=None, role="test", **options):
    source = open_source(data, labels, Request(role, **options))
    raise_if_ambiguous(source.doubts)
    found = gathered(staged(source).batches())
    found.layout = source.layout
    return found


def through_json(value, kind):
    return msgspec.json.decode(msgspec.json.encode(value), type=kind)


def assert_same_in_place(data, labels, request, wanted, before_reading=lambda: None):
    source = open_source(data, labels, request)
    expected = gathered(source.batches())
    shards = through_json(source.ranges(wanted), list[list[InputRange]])
    layout = through_json(source.layout, Layout)
    before_reading()
    parts = [read_ranges(data, labels, request, layout, shard) for shard in shards]
    assert gathered(chain(*parts)) == expected
    sizes = [found.rows for shard in shards for found in shard]
    firsts = [found.first_row for shard in shards for found in shard]
    assert firsts == np.cumsum([0, *sizes[:-1]]).tolist()
    return [sum(found.rows for found in shard) for shard in shards]
