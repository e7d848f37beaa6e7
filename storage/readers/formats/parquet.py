"""Parquet, decoded a row group to a core. A span counts rows, and follows the row groups."""

import math
import os
import threading
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Generator, Hashable, Iterator
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardscore.errors import InputError
from shardscore.storage.ahead import map_ahead, one_ahead, reading_threads
from shardscore.storage.columns import to_arrow
from shardscore.storage.readers.columns.names import fold
from shardscore.storage.readers.columns.table import Table
from shardscore.storage.readers.files import InputFile, is_remote, unreadable
from shardscore.storage.readers.formats.tables import stored_index, typed_table
from shardscore.storage.readers.source import MOST_FEATURES, Request, Span, batch_rows, even_spans

_BUFFER_BYTES = 2**16
_HELD_VALUES = 2**26
"""How many decoded values all threads together may hold. Larger row groups are streamed."""


class _Cursor(NamedTuple):
    """A place in a stream of row groups."""

    position: int
    """The number of the first row of `held`, or else of `rest`."""
    held: list[pa.Table]
    rest: Iterator[pa.Table]


_paused: deque[tuple[Hashable, _Cursor]] = deque(maxlen=4)
"""Where spans ended inside a row group. A group can only be decoded from its start, so a worker
goes on from there for its next span, and decodes the group once however many spans it reads."""
_paused_lock = threading.Lock()


def _resume(key: Hashable, row: int) -> _Cursor | None:
    with _paused_lock:
        for at in reversed(range(len(_paused))):
            paused_key, cursor = _paused[at]
            if paused_key == key and cursor.position <= row:
                del _paused[at]
                return cursor
    return None


def parquet_table(file: InputFile, request: Request, span: Span | None) -> Table:
    reader = _Reader(file, request, span)
    table = typed_table(file.name, reader.schema, reader.batches, request.decimal)
    table.index_columns += reader.range_indexes
    for name in reader.too_long:  # Known by name, but never decoded.
        table.sample = table.sample.append_column(name, pa.nulls(len(table.sample)))
    table.rows = reader.stop - reader.start
    table.spans = reader.spans
    return table


class _Reader:
    def __init__(self, file: InputFile, request: Request, span: Span | None) -> None:
        self._file = file
        try:
            with file.for_arrow() as source, pq.ParquetFile(source) as footer:
                self._metadata = footer.metadata
                self.schema = footer.schema_arrow
                self._leaves = [path[0] for path in footer.reader.column_paths]
        except UnicodeDecodeError as error:
            raise unreadable(file.name, error) from None
        groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        self._bounds = [0, *accumulate(group.num_rows for group in groups)]
        self.start, self.stop = (span.start, span.stop) if span else (0, self._bounds[-1])
        self.range_indexes = _range_indexes(self.schema, self._bounds[-1])
        self._widths = self._values_in_a_row()
        self.too_long = [name for name, width in self._widths.items() if width > MOST_FEATURES]
        for name in self.too_long:
            if _may_be_feature(name, request):
                raise InputError(
                    f"Column {name!r} of {file.name} has {self._widths[name]:,} features; from 1 "
                    f"to {MOST_FEATURES:,} can be used. Leave it out with --ignore."
                )

    def _values_in_a_row(self) -> dict[str, int]:
        """For each column, by the footer's counts for the first rows."""
        widths = dict.fromkeys(self._leaves, 1)
        nested = {field.name for field in self.schema if field.type.num_fields}
        nested |= {f.name for f in self.schema if isinstance(f.type, pa.BaseExtensionType)}
        for group in map(self._metadata.row_group, self._groups()[:1]):
            for leaf, name in enumerate(self._leaves):
                if name in nested:
                    count = math.ceil(group.column(leaf).num_values / group.num_rows)
                    widths[name] = max(widths[name], count)
        return widths

    def _groups(self) -> list[int]:
        """The row groups that hold the wanted rows."""
        first = bisect_right(self._bounds, self.start) - 1
        found = range(first, bisect_left(self._bounds, self.stop))
        return [group for group in found if self._rows_in(group)]

    def _rows_in(self, group: int) -> int:
        return int(self._bounds[group + 1] - self._bounds[group])

    def spans(self, wanted: int) -> list[Span]:
        cuts = [0]
        for start, stop in pairwise(self._bounds):
            if stop - cuts[-1] > wanted and start > cuts[-1]:
                cuts.append(start)
            if stop - start >= 2 * wanted:
                cuts += [start + part.stop for part in even_spans(stop - start, wanted)]
        cuts.append(self._bounds[-1])
        return [Span(start, stop, stop - start) for start, stop in pairwise(cuts)]

    def batches(self, columns: list[str] | None, rows: int) -> Generator[pa.Table, None, None]:
        names = columns or [name for name in self._widths if name not in self.too_long]
        width = sum(self._widths.get(name, 1) for name in names)
        groups = self._groups()
        if not groups:
            return
        width = max(
            width, self._stored_row_bytes(groups, names) // 4, 2**21 // rows if columns else 0
        )
        rows = min(rows, 2 * batch_rows(width))
        if columns is None:
            for part in self._decode(groups, names, max(1, min(rows, 2**22 // max(1, width)))):
                yield self._with_indexes(part, self._bounds[groups[0]])
            return
        key = os.getpid(), self._file.version, groups[-1], tuple(names)
        cursor = _resume(key, self.start) or self._start(groups, names, rows, width)
        position = cursor.position
        for part in chain(cursor.held, cursor.rest):
            first = max(position, self.start)
            if first < position + len(part):
                yield self._with_indexes(part.slice(first - position, self.stop - first), first)
            if position + len(part) >= self.stop and self.stop < self._bounds[groups[-1] + 1]:
                self._file.check_unchanged()
                with _paused_lock:
                    _paused.append((key, _Cursor(position, [part], cursor.rest)))
                return
            position += len(part)

    def _stored_row_bytes(self, groups: list[int], names: list[str]) -> int:
        """Of the text and pictures, in the row group where they are longest."""
        wanted = set(names)
        schema = self._metadata.schema
        leaves = [at for at, name in enumerate(self._leaves) if name in wanted]
        leaves = [at for at in leaves if schema.column(at).physical_type == "BYTE_ARRAY"]
        return max(
            int(sum(group.column(at).total_uncompressed_size for at in leaves) // group.num_rows)
            for group in map(self._metadata.row_group, groups)
        )

    def _decode(
        self,
        groups: list[int],
        names: list[str],
        rows: int,
        buffer_bytes: int = _BUFFER_BYTES,
        *,
        threaded: bool = False,
    ) -> Iterator[pa.Table]:
        """So many rows at a time. If `threaded`, Arrow decodes a column to a core."""
        options = {"buffer_size": buffer_bytes, "pre_buffer": False, "metadata": self._metadata}
        with (
            self._file.for_arrow() as source,
            pq.ParquetFile(source, page_checksum_verification=True, **options) as reader,
        ):
            for batch in reader.iter_batches(rows, groups, names, threaded):
                yield pa.Table.from_batches([batch])

    def _start(self, groups: list[int], names: list[str], rows: int, width: int) -> _Cursor:
        rows *= 2 if len(names) > 64 else 1  # Each batch has a fixed cost for each column.
        # A request to S3 is dear, so it reads far ahead.
        ahead = max(2**18, 2**23 // len(names)) if is_remote(self._file.name) else _BUFFER_BYTES
        decode = partial(self._decode, names=names, rows=rows, buffer_bytes=ahead)
        largest = max(map(self._rows_in, groups))
        if len(groups) > 1 and 2 * largest * width <= _HELD_VALUES:
            step = max(1, rows // largest)
            tasks = [groups[at : at + step] for at in range(0, len(groups), step)]
            threads = min(reading_threads(), max(1, _HELD_VALUES // (step * largest * width) - 1))
            decoded = map_ahead(lambda task: list(decode(task)), tasks, threads)
            parts: Iterator[pa.Table] = chain.from_iterable(decoded)
        else:
            parts = decode(groups, threaded=True)
            parts = one_ahead(parts) if self.stop == self._bounds[groups[-1] + 1] else parts
        return _Cursor(self._bounds[groups[0]], [], parts)

    def _with_indexes(self, table: pa.Table, first: int) -> pa.Table:
        for name, values in self.range_indexes.items():
            part = values[first : first + len(table)]
            table = table.append_column(name, to_arrow(np.arange(part.start, part.stop, part.step)))
        return table


def _may_be_feature(name: str, request: Request) -> bool:
    named = request.features
    if request.layout_to_match and request.layout_to_match.named:
        named = tuple(feature for feature, _ in request.layout_to_match.features)
    if fold(name) in map(fold, request.ignore) or request.without_features:
        return False
    return not named or fold(name) in map(fold, named)


def _range_indexes(schema: pa.Schema, rows: int) -> dict[str, range]:
    """pandas keeps an index of evenly spaced numbers in the metadata, not in a column."""
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in stored_index(schema)
        if isinstance(index, dict) and index["name"] not in (None, *schema.names)
    }
    return {name: values for name, values in ranges.items() if len(values) == rows}
