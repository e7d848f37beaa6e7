"""Stored tables, each with some JSON about it. The file's name gives its format.

Shards and weights are Parquet. A shard keeps each row's features as one fixed-size binary value,
which is several times faster to write and read than a Parquet list. Results, which are read once
and soon, are an Arrow stream and then one line of JSON: that needs no encoding at all.
"""

from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shardscore.storage.columns import binaries, single_chunk, texts
from shardscore.storage.records import BLANK_CHECKSUM, SealedFile, read_sealed
from shardscore.storage.store import Store

FEATURES = "features"


def _declared(table: pa.Table) -> pa.Table:
    """Parquet writes a column twice as fast when it is declared to have no nulls."""
    fields = zip(table.schema, table.itercolumns(), strict=True)
    schema = pa.schema(field.with_nullable(column.null_count > 0) for field, column in fields)
    return pa.Table.from_arrays(table.columns, schema=schema)


def write_table(store: Store, path: str, table: pa.Table, about: Any) -> None:
    # One value, so that the checksum stays behind any text of the user's.
    notes = msgspec.json.encode({"about": about, "checksum": BLANK_CHECKSUM})
    write = _write_arrow if path.endswith(".arrow") else _write_parquet
    store.create(path, lambda file: write(table, notes, SealedFile(path, file)))


def _write_arrow(table: pa.Table, notes: bytes, file: SealedFile) -> None:
    with pa.ipc.new_stream(file, table.schema) as stream:
        stream.write_table(table.combine_chunks())
    file.finish(b"\n" + notes)


def _write_parquet(table: pa.Table, notes: bytes, file: SealedFile) -> None:
    sink = pa.BufferOutputStream()
    table = _declared(table)
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    with pq.ParquetWriter(sink, table.schema, **options) as writer:
        writer.write_table(table)
        footer = sink.tell()
        writer.add_key_value_metadata({"shardscore": notes})
    content = memoryview(sink.getvalue())
    file.write(content[:footer])
    file.finish(content[footer:])


def read_table(store: Store, path: str) -> tuple[pa.Table, Any]:
    content = read_sealed(store, path)
    if path.endswith(".arrow"):
        table = pa.ipc.open_stream(content).read_all()
        notes = content[content.rindex(b"\n") :]
    else:
        file = pq.ParquetFile(pa.BufferReader(content), pre_buffer=False)
        table = file.read(use_threads=False)
        notes = file.metadata.metadata[b"shardscore"]
    return table, msgspec.json.decode(notes)["about"]


def write_shard(
    store: Store, path: str, features: NDArray[Any], columns: pa.Table, about: dict[str, Any]
) -> None:
    """`features` are numbers, or one `str` or `bytes` for each row."""
    if features.dtype == object:
        values = features[:, 0].tolist()
        cells = binaries(values, pa.binary()) if isinstance(values[0], bytes) else texts(values)
        columns = columns.append_column(FEATURES, cells)
    elif features.size:
        kind = pa.binary(features.shape[1] * features.itemsize)
        buffers = [None, pa.py_buffer(np.ascontiguousarray(features))]
        columns = columns.append_column(
            FEATURES, pa.Array.from_buffers(kind, len(features), buffers)
        )
    write_table(store, path, columns, about | {"dtype": features.dtype.name})


def read_shard(store: Store, path: str) -> tuple[NDArray[Any], pa.Table, dict[str, Any]]:
    """A shard's features, its other columns, and what was written about it."""
    table, about = read_table(store, path)
    if FEATURES not in table.column_names:
        return np.empty((len(table), 0), np.uint8), table, about
    cells = single_chunk(table[FEATURES])
    if about["dtype"] == "object":
        features = np.array(cells.to_pylist(), object)
    else:
        size = len(cells) * cells.type.byte_width
        features = np.frombuffer(cells.buffers()[1], np.uint8, size).view(about["dtype"])
    return features.reshape(len(cells), -1), table.drop_columns(FEATURES), about
