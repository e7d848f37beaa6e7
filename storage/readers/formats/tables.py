"""Tables whose columns have types: in memory, and in Arrow's own files."""

import json
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any

import pyarrow as pa

from shardscore.errors import InputError
from shardscore.storage.readers.columns.cells import from_python
from shardscore.storage.readers.columns.numbers import NumberFormat
from shardscore.storage.readers.columns.table import Chunks, Table
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.source import SAMPLE_ROWS, Request

Batches = Callable[[list[str] | None, int], Generator[Any, None, None]]
"""Streams the given columns (None for a first look at all), about so many rows at a time."""

_FIRST_ROWS = 100
_FIRST_BYTES = 2**25


def typed_table(name: str, schema: pa.Schema, batches: Batches, decimal: str | None) -> Table:
    def read(features: list[str], others: list[str], rows: int) -> Chunks:
        for batch in batches(list(dict.fromkeys(features + others)), rows):
            whole = batch if isinstance(batch, pa.Table) else pa.Table.from_batches([batch])
            for start in range(0, len(whole), rows):
                yield whole.slice(start, rows), {}

    parts: list[pa.RecordBatch] = []
    with closing(batches(None, _FIRST_ROWS)) as first:
        for batch in first:
            parts += batch.to_batches() if isinstance(batch, pa.Table) else [batch]
            if sum(map(len, parts)) >= _FIRST_ROWS or sum(p.nbytes for p in parts) >= _FIRST_BYTES:
                break
    sample = pa.Table.from_batches(parts, None if parts else schema).slice(0, SAMPLE_ROWS)
    table = Table(name, sample, read, NumberFormat(name, decimal), class_names=_class_names(schema))
    table.index_columns = [column for column in stored_index(schema) if isinstance(column, str)]
    return table


def stored_index(schema: pa.Schema) -> list[Any]:
    return list(_metadata(schema, b"pandas").get("index_columns", []))


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """Hugging Face's ClassLabel columns."""
    features = _metadata(schema, b"huggingface").get("info", {}).get("features") or {}
    return {
        name: list(map(str, feature["names"]))
        for name, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and "names" in feature
    }


def _metadata(schema: pa.Schema, key: bytes) -> dict[str, Any]:
    with suppress(ValueError, TypeError):
        return dict(json.loads((schema.metadata or {}).get(key, "{}")))
    return {}


def is_table(data: Any) -> bool:
    return isinstance(data, pa.Table | pa.RecordBatch | dict) or hasattr(data, "columns")


def is_texts(data: Any) -> bool:
    """Whether it is a list, an array or a series of strings."""
    is_flat = isinstance(data, list) or getattr(data, "ndim", None) == 1
    return is_flat and isinstance(next(iter(data), None), str)


def memory_table(name: str, data: Any, decimal: str | None) -> Table:
    index_columns: list[str] = []
    try:
        if hasattr(data, "iloc"):
            table, index_columns = _from_pandas(data)
        else:
            table = pa.table(data)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise InputError(f"{name} cannot be read as a table: {error}") from None

    def batches(columns: list[str] | None, rows: int) -> Generator[pa.Table, None, None]:
        yield table.select(columns) if columns else table

    result = typed_table(name, table.schema, batches, decimal)
    result.rows = len(table)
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


def arrow_table(file: InputFile, request: Request) -> Table:
    is_stream = not file.head.startswith(b"ARROW1")

    def open_reader(source: Any) -> Any:
        return pa.ipc.open_stream(source) if is_stream else pa.ipc.open_file(source)

    def batches(columns: list[str] | None, rows: int) -> Generator[pa.RecordBatch, None, None]:
        with file.for_arrow() as source:
            reader = open_reader(source)
            for batch in (
                reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            ):
                batch.validate(full=True)
                yield batch.select(columns) if columns else batch

    with file.for_arrow() as source:
        schema = open_reader(source).schema
    table = typed_table(file.name, schema, batches, request.decimal)
    table.obstacle = "an Arrow file does not say where its rows lie"
    return table
