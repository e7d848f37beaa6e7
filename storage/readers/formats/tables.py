"""Tables that have types: Arrow and pandas in memory, and Parquet and Arrow files."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardscore.errors import InputError
from shardscore.storage.columns import to_arrow
from shardscore.storage.readers.columns.cells import NumberFormat, from_python
from shardscore.storage.readers.doubts import Doubt
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.source import SAMPLE_ROWS, Problems, Span

Chunks = Iterator[tuple[pa.Table, Problems]]
Read = Callable[[list[str], list[str], int], Chunks]


@dataclass
class Table:
    """A table of any format, before its columns have roles."""

    name: str
    sample: pa.Table
    read: Read
    """Streams the given feature columns and other columns, about so many rows at a time."""
    numbers: NumberFormat
    named: bool = True
    untyped: bool = False
    index_columns: list[str] = field(default_factory=list)
    partitions: dict[str, str | None] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    rows: int | None = None
    """How many rows there are, if the format tells without reading them."""
    spans: Callable[[int], list[Span]] | None = None
    """Cuts the file into spans of about so many rows, for reading in place."""
    within: Callable[[Span], Read] | None = None
    """A `read` for the rows of one span."""


def _typed_table(
    name: str,
    schema: pa.Schema,
    batches: Callable[[list[str] | None, int], Iterable[Any]],
    decimal: str | None,
) -> Table:
    def read(features: list[str], others: list[str], rows: int) -> Chunks:
        for batch in batches(list(dict.fromkeys(features + others)), rows):
            whole = batch if isinstance(batch, pa.Table) else pa.Table.from_batches([batch])
            for start in range(0, len(whole), rows):
                yield whole.slice(start, rows), {}

    parts: list[pa.RecordBatch] = []
    for batch in batches(None, 100):
        parts += batch.to_batches() if isinstance(batch, pa.Table) else [batch]
        if sum(map(len, parts)) >= 100:
            break
    sample = pa.Table.from_batches(parts, None if parts else schema).slice(0, SAMPLE_ROWS)
    indexes = [column for column in _stored_index(schema) if isinstance(column, str)]
    return Table(name, sample, read, NumberFormat(name, decimal), index_columns=indexes)


def _stored_index(schema: pa.Schema) -> list[Any]:
    return list(json.loads((schema.metadata or {}).get(b"pandas", "{}")).get("index_columns", []))


def _named_ranges(schema: pa.Schema, rows: int) -> dict[str, range]:
    """pandas keeps an index of evenly spaced numbers in the metadata, not in a column."""
    ranges = {
        str(index["name"]): range(index["start"], index["stop"], index["step"])
        for index in _stored_index(schema)
        if isinstance(index, dict) and index["name"] not in (None, *schema.names)
    }
    return {name: values for name, values in ranges.items() if len(values) == rows}


def is_table(data: Any) -> bool:
    return isinstance(data, pa.Table | pa.RecordBatch | dict) or hasattr(data, "columns")


def memory_table(name: str, data: Any, decimal: str | None) -> Table:
    index_columns: list[str] = []
    try:
        if hasattr(data, "iloc"):
            table, index_columns = _from_pandas(data)
        else:
            table = pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read as a table: {error}") from None
    result = _typed_table(
        name,
        table.schema,
        lambda columns, rows: [table.select(columns) if columns else table],
        decimal,
    )
    result.index_columns += index_columns
    return result


def _from_pandas(frame: Any) -> tuple[pa.Table, list[str]]:
    """Column by column, so that one column of mixed values spoils only its own odd rows."""
    columns = [(str(name), values) for name, values in frame.items()]
    names = {name for name, _ in columns}
    indexes = []
    if frame.index.name is not None or not hasattr(frame.index, "step"):
        for level, name in enumerate(frame.index.names):
            usable = name is not None and str(name) not in names
            indexes.append(str(name) if usable else f"__index_level_{level}__")
            columns.append((indexes[-1], frame.index.get_level_values(level)))

    def convert(values: Any) -> pa.Array:
        try:
            column = pa.array(values, from_pandas=True)
        except (pa.ArrowException, TypeError, OverflowError):
            return from_python(values.tolist())
        if isinstance(getattr(column.type, "value_type", column.type), pa.BaseExtensionType):
            # Periods, intervals and UUIDs are known by their spelling, not by what Arrow stores.
            return pa.array(values.astype("string"), from_pandas=True)
        return column

    return pa.table([convert(values) for _, values in columns], [n for n, _ in columns]), indexes


def parquet_table(file: InputFile, decimal: str | None) -> Table:
    def batches(columns: list[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
        options = {"pre_buffer": False, "buffer_size": 2**16, "page_checksum_verification": True}
        with file.explained(), pq.ParquetFile(file.path, **options) as reader:
            wide = len(columns or ()) > 64  # Each batch has a fixed cost for each column.
            done = 0
            for batch in reader.iter_batches(rows * (2 if wide else 1), columns=columns):
                for name, values in ranges.items():
                    part = values[done : done + len(batch)]
                    index = to_arrow(np.arange(part.start, part.stop, part.step))
                    batch = batch.append_column(name, index)
                done += len(batch)
                yield batch

    with file.explained():
        with pq.ParquetFile(file.path) as footer:
            schema = footer.schema_arrow
            ranges = _named_ranges(schema, footer.metadata.num_rows)
        table = _typed_table(file.name, schema, batches, decimal)
    table.index_columns += ranges
    return table


def arrow_table(file: InputFile, decimal: str | None, *, stream: bool) -> Table:
    def open_reader(source: Any) -> Any:
        return (pa.ipc.open_stream if stream else pa.ipc.open_file)(source)

    def batches(columns: list[str] | None, rows: int) -> Iterator[pa.RecordBatch]:
        with file.explained(), pa.OSFile(file.path) as source:
            reader = open_reader(source)
            for batch in (
                reader if stream else map(reader.get_batch, range(reader.num_record_batches))
            ):
                batch.validate(full=True)
                yield batch.select(columns) if columns else batch

    with file.explained(), pa.OSFile(file.path) as source:
        return _typed_table(file.name, open_reader(source).schema, batches, decimal)
