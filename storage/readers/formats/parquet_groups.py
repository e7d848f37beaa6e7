"""Decoding a Parquet file's row groups: a column of vectors by its pages, and the rest by Arrow."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardscore.storage.ahead import map_ahead
from shardscore.storage.columns import to_numpy
from shardscore.storage.readers.columns.cells import is_list
from shardscore.storage.readers.files import InputFile, is_remote
from shardscore.storage.readers.formats.parquet_pages import VectorPages, vector_pages

_BUFFER_BYTES = 2**16
_MOST_OTHER_COLUMNS = 8


@dataclass(frozen=True)
class GroupDecoder:
    file: InputFile
    metadata: pq.FileMetaData
    names: list[str]
    rows: int
    """About how many rows are decoded at a time."""

    def first_rows(self, groups: list[int]) -> Iterator[pa.Table]:
        """For a caller that will soon stop, so it reads little ahead."""
        with self._opened(_BUFFER_BYTES) as (_, reader):
            yield from self._by_arrow(reader, groups, threads=1)

    def decode(self, groups: list[int], threads: int) -> Iterator[pa.Table]:
        remote = is_remote(self.file.name)
        buffer_size = max(2**18, 2**23 // len(self.names)) if remote else _BUFFER_BYTES
        with self._opened(buffer_size) as (source, reader):
            leaf = self._vector_leaf(reader) if isinstance(source, pa.NativeFile) else None
            if leaf is None or self.metadata.row_group(groups[0]).num_rows < self.rows // 2:
                yield from self._by_arrow(reader, groups, threads)
                return
            for group in groups:
                about = self.metadata.row_group(group)
                done = 0
                if pages := vector_pages(source, about.column(leaf), about.num_rows):
                    for part in self._by_pages(reader, group, leaf, pages, threads):
                        done += len(part)
                        yield part
                if done < about.num_rows:
                    yield from _after(done, self._by_arrow(reader, [group], threads))

    @contextmanager
    def _opened(self, buffer_size: int) -> Iterator[tuple[Any, pq.ParquetFile]]:
        options = {"buffer_size": buffer_size, "pre_buffer": False, "metadata": self.metadata}
        with (
            self.file.for_arrow() as source,
            pq.ParquetFile(source, page_checksum_verification=True, **options) as reader,
        ):
            yield source, reader

    def _by_arrow(self, reader: Any, groups: list[int], threads: int) -> Iterator[pa.Table]:
        for batch in reader.iter_batches(self.rows, groups, self.names, threads > 1):
            yield pa.Table.from_batches([batch])

    def _vector_leaf(self, reader: pq.ParquetFile) -> int | None:
        """The place in the file of the one wanted list column, if it is a list of floats."""
        if len(self.names) > 1 + _MOST_OTHER_COLUMNS:
            return None
        wanted = [field for field in reader.schema_arrow if field.name in self.names]
        nested = [field for field in wanted if field.type.num_fields]
        if len(nested) != 1 or not is_list(nested[0].type):
            return None
        if nested[0].type.value_type not in (pa.float32(), pa.float64()):
            return None
        return [path[0] for path in reader.reader.column_paths].index(nested[0].name)

    def _by_pages(
        self, reader: Any, group: int, leaf: int, pages: VectorPages, threads: int
    ) -> Iterator[pa.Table]:
        """The group's rows, up to the first that are not plain vectors of one length."""
        if pages.leading_rows > 2 * self.rows:
            return
        name = reader.reader.column_paths[leaf][0]

        def vectors() -> Iterator[pa.Array | None]:
            if pages.leading_rows:
                leading = next(reader.iter_batches(pages.leading_rows, [group], [name], False))[0]
                lengths = to_numpy(pc.list_value_length(leading))
                yield leading if (lengths == pages.width).all() else None
            runs = pages.runs(self.rows)
            yield from (
                map_ahead(pages.read, runs, threads) if threads > 1 else map(pages.read, runs)
            )

        other_names = [other for other in self.names if other != name]
        others = reader.read_row_group(group, other_names, use_threads=False)
        done = 0
        # A last row could go on in the next page, so that has to be proved first.
        for column, following in pairwise(chain(vectors(), ["the end"])):
            if column is None or following is None:
                return
            beside = others.slice(done, len(column)).columns
            yield pa.table([column, *beside], [name, *others.column_names])
            done += len(column)


def _after(skipped: int, parts: Iterator[pa.Table]) -> Iterator[pa.Table]:
    for part in parts:
        if skipped < len(part):
            yield part.slice(max(0, skipped))
        skipped -= len(part)
