"""Moving columns between NumPy, Python and Arrow without Arrow's own converters.

Those import pandas wherever it is installed, which would add a third of a second to every command.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardscore.storage.schema import Label, Labels


def single_chunk(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def to_arrow(values: NDArray[Any]) -> pa.Array:
    """Numbers or booleans. A matrix becomes a list for each row."""
    if values.ndim == 2:
        return pa.FixedSizeListArray.from_arrays(to_arrow(values.reshape(-1)), values.shape[1])
    data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else values
    buffers = [None, pa.py_buffer(np.ascontiguousarray(data))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_numpy(column: pa.Array | pa.ChunkedArray, null: float = 0) -> NDArray[Any]:
    """A read-only view of a numeric or boolean column, or a copy with `null` for its nulls."""
    column = single_chunk(column)
    if pa.types.is_boolean(column.type):
        return to_numpy(column.cast(pa.uint8()), null).astype(np.bool_)
    kind = "f" if pa.types.is_floating(column.type) else str(column.type)[0]
    dtype = np.dtype(f"{kind}{column.type.byte_width}")
    if len(column) == 0:
        return np.empty(0, dtype)
    values = np.frombuffer(column.buffers()[1], dtype, column.offset + len(column))[column.offset :]
    return np.where(to_numpy(column.is_valid()), values, null) if column.null_count else values


def texts(values: Sequence[str | None]) -> pa.Array:
    encoded = [(value or "").encode(errors="replace") for value in values]
    present = np.packbits(np.array([v is not None for v in values], np.bool_), bitorder="little")
    return binaries(encoded, pa.string(), pa.py_buffer(present))


def binaries(values: Sequence[bytes], kind: pa.DataType, present: Any = None) -> pa.Array:
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
    buffers = [present, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(kind, len(values), buffers)


def label_text(label: Label) -> str:
    return label if isinstance(label, str) else repr(label)


def label_column(labels: Labels) -> pa.Array:
    return texts([label_text(label) for label in labels.values]).cast(labels.type)


def common_type(kinds: Iterable[pa.DataType]) -> pa.DataType:
    """The type for a column whose parts have these types."""
    distinct = set(kinds) - {pa.null()}
    if len(distinct) == 1:
        return distinct.pop()
    if distinct and all(map(pa.types.is_integer, distinct)) and pa.uint64() not in distinct:
        return pa.int64()
    numeric = all(pa.types.is_integer(kind) or pa.types.is_floating(kind) for kind in distinct)
    return pa.float64() if numeric and any(map(pa.types.is_floating, distinct)) else pa.string()
