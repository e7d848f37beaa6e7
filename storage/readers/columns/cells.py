"""From Arrow columns of any type to numbers, row by row where something is wrong."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardscore.errors import InputError
from shardscore.storage.columns import single_chunk, texts, to_arrow, to_numpy
from shardscore.storage.readers.columns.numbers import NumberFormat, mostly_numeric, parse_number
from shardscore.storage.readers.source import Matrix, Problems, raise_if_ambiguous

_IN_BRACKETS = r"^((tensor|array)\()?[\[{][\s\[{]*(np\.|nan|[-+.\d])[^:;]*[\]}](,[^\[\]]*\)|\))?$"
# As in FER2013; too many to be one number in groups, a date or a telephone number.
_BETWEEN_SPACES = r"^([-+.\de]+\s+){8}[-+.\d]"
VECTOR = f"{_IN_BRACKETS}|{_BETWEEN_SPACES}"
"""Text that is read as a list of numbers."""


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """The column without dictionaries, extensions or views."""
    column = single_chunk(column)
    if isinstance(column, pa.ExtensionArray):
        return plain(column.storage)
    if isinstance(column, pa.DictionaryArray):
        return plain(column.dictionary).take(column.indices)
    if column.type in (pa.string_view(), pa.large_string()):
        return column.cast(pa.string())
    return column.cast(pa.large_binary()) if column.type == pa.binary_view() else column


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def is_scalar(kind: pa.DataType) -> bool:
    return is_number(kind) or kind in (pa.bool_(), pa.null()) or bool(pa.types.is_decimal(kind))


def is_list(kind: pa.DataType) -> bool:
    return hasattr(kind, "value_field")


def from_python(values: list[Any]) -> pa.Array:
    """A column of the values' own type, or of text if they have several."""
    values = [None if isinstance(value, float) and math.isnan(value) else value for value in values]
    if not all(value is None or isinstance(value, str) for value in values):
        with suppress(pa.ArrowException, OverflowError, TypeError, UnicodeError):
            return pa.array(values)
    return texts([_as_text(value) for value in values])


def _as_text(value: Any) -> str | None:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list):
        return json.dumps(value, default=str)
    return None if value is None else str(value)


def blank_rows(table: pa.Table, problems: Problems) -> pa.Table:
    """The table with nulls for the rows with problems, whose cells may be out of place."""
    if not problems:
        return table
    rows = np.arange(len(table))
    broken = np.isin(rows, list(problems))
    nulls = pa.nulls(len(rows), pa.int64())
    return table.take(pc.if_else(to_arrow(broken), nulls, to_arrow(rows)))


def with_marks(table: pa.Table) -> Iterator[str]:
    """The cells of text that could show a decimal mark."""
    places = [at for at, kind in enumerate(table.schema.types) if not is_number(kind)]
    for column in (plain(table[at]) for at in places):
        content = bytes(column.buffers()[2] or b"") if column.type == pa.string() else b""
        if b"." in content or b"," in content:
            marked = pc.match_substring_regex(column, r"^[^\[a-df-z]*[.,]\d[^\[a-df-z]*$")
            yield from column.filter(marked).unique().to_pylist()


def has_values(column: pa.Array) -> Matrix:
    """Which cells are neither null nor an empty list."""
    if is_list(column.type):
        return to_numpy(pc.list_value_length(column)) > 0
    return to_numpy(column.is_valid())


def split_brackets(column: pa.Array) -> pa.Array:
    """Lists from text such as `[0.1, 0.2]`, which is how pandas saves a vector in a CSV file."""
    if pc.any(pc.match_substring(column, "(")).as_py():
        # Take off `np.float32(`, `tensor(`, and what follows the values, such as `, dtype=int8)`.
        column = pc.replace_substring_regex(column, r"[A-Za-z][\w.]*\(|, *[a-z_]+=.*\)$", "")
    inner = pc.utf8_trim_whitespace(pc.replace_substring_regex(column, r"[\[\]{}(),;|]", " "))
    return pc.utf8_split_whitespace(inner)


def vector_length(sample: pa.Array, expected: int | None) -> int | None:
    """The usual length of a column's lists, or None if it does not hold lists of numbers."""
    if sample.type == pa.string():
        sample = split_brackets(sample)
    if is_spark_vector(sample.type):
        inner, _, lengths = spark_parts(sample)
    elif is_list(sample.type):
        inner, lengths = flatten_lists(sample)
    else:
        return None
    numeric = inner.type == pa.string() and mostly_numeric(inner.slice(0, 64).to_pylist())
    if not (numeric or is_scalar(inner.type)) or not lengths.any():
        return None
    if expected and expected in lengths:
        return expected
    sizes, counts = np.unique(lengths[lengths > 0], return_counts=True)
    return int(sizes[counts.argmax()])


def flatten_lists(column: pa.Array) -> tuple[pa.Array, Matrix]:
    """The innermost values of nested lists, and how many of them each row has."""
    ends = np.arange(len(column) + 1)
    while is_list(column.type):
        lengths = to_numpy(pc.list_value_length(column))
        ends = np.concatenate([[0], np.cumsum(lengths)])[ends]
        column = plain(column.flatten())
    return column, np.diff(ends)


def is_spark_vector(kind: pa.DataType) -> bool:
    return bool(pa.types.is_struct(kind) and kind.names == ["type", "size", "indices", "values"])


def spark_parts(column: pa.Array) -> tuple[pa.Array, Matrix, Matrix]:
    """Of Spark ML's vectors: the stored values, how many each row has, and each row's length."""
    values, stored = flatten_lists(pc.struct_field(column, "values"))
    sizes = to_numpy(pc.struct_field(column, "size"), -1)
    return values, stored, np.where(sizes < 0, stored, sizes)


def _spark_values(column: pa.Array, name: str, width: int, problems: Problems) -> Matrix:
    values, stored, lengths = spark_parts(column)
    indices, indexed = flatten_lists(pc.struct_field(column, "indices"))
    fits = (lengths == width) & np.where(indexed > 0, indexed == stored, stored % width == 0)
    rows = np.repeat(np.arange(len(column)), stored)
    places = np.arange(len(rows)) - (np.cumsum(stored) - stored)[rows]
    places[(fits & (indexed > 0))[rows]] = to_numpy(indices, -1)[np.repeat(fits, indexed)]
    fits[rows[(places < 0) | (places >= width)]] = False
    for row in np.flatnonzero(~fits).tolist():
        problems.setdefault(row, f"no vector of length {width} in column {name!r}")
    matrix = np.zeros((len(column), width))
    kept = fits[rows]
    matrix[rows[kept], places[kept]] = to_numpy(values, np.nan)[kept]
    return matrix


def plain_numbers(column: pa.Array, decimal: str | None) -> pa.Array | None:
    """Text as float64, the quick way. None unless every cell is a plain number."""
    if decimal == ",":
        if pc.any(pc.match_substring(column, ".")).as_py():
            return None
        column = pc.replace_substring(column, ",", ".")
    with suppress(pa.ArrowInvalid):
        column.slice(0, 16).cast(pa.float64())  # Arrow is slow to fail on a long column of words.
        return column.cast(pa.float64())
    return None


def scalars(column: pa.Array, numbers: NumberFormat) -> tuple[Matrix, Matrix]:
    """The values, NaN where missing or unreadable, and the positions of the unreadable ones."""
    none = np.empty(0, np.int64)
    if pa.types.is_decimal(column.type):  # Through text, since Arrow's direct cast rounds twice.
        column = column.cast(pa.string()).cast(pa.float64())
    elif column.type in (pa.bool_(), pa.null()):
        column = column.cast(pa.uint8())
    elif column.type == pa.string():
        column = plain_numbers(column, numbers.decimal) or column
    if is_number(column.type):
        return to_numpy(column, np.nan), none
    if column.type != pa.string():
        return np.full(len(column), np.nan), np.arange(len(column))
    encoded = column.dictionary_encode()
    cells = [*encoded.dictionary.to_pylist(), ""]
    raise_if_ambiguous(numbers.learn(cells))
    parsed = [parse_number(cell, numbers.decimal or ".") for cell in cells]
    codes = to_numpy(encoded.indices, -1)
    unreadable = np.array([value is None for value in parsed])[codes]
    return np.array(parsed, np.float64)[codes], np.flatnonzero(unreadable)


def column_values(
    column: pa.Array, name: str, width: int, numbers: NumberFormat, problems: Problems
) -> Matrix:
    """A (rows, width) matrix from a column of numbers or of lists."""
    if is_spark_vector(column.type):
        return _spark_values(column, name, width, problems)
    count = len(column)
    if column.type == pa.string() and width > 1:
        column = split_brackets(column)
        numbers = NumberFormat(name, ".")
    inner, lengths = flatten_lists(column)
    values, unreadable = scalars(inner, numbers)
    for row in np.searchsorted(np.cumsum(lengths), unreadable, side="right").tolist():
        problems.setdefault(row, f"unreadable value in column {name!r}")
    if (fits := lengths == width).all():
        return values.reshape(count, width)
    absent = to_numpy(column.is_null())
    for row in np.flatnonzero(~fits).tolist():
        what = "missing value" if absent[row] else f"wrong length (not {width})"
        problems.setdefault(row, f"{what} in column {name!r}")
    matrix = np.zeros((count, width), values.dtype)
    matrix[fits] = values[np.repeat(fits, lengths)].reshape(-1, width)
    return matrix


def text_values(column: pa.ChunkedArray, name: str, problems: Problems, *, trim: bool) -> Matrix:
    """A (rows, 1) array of `str`. `trim` takes off the spaces that pad a text file's cells."""
    try:
        found = plain(column).cast(pa.string()).to_pylist()
    except pa.ArrowException:
        raise InputError(f"Column {name!r} must hold text, but holds {column.type}.") from None
    values = np.full((len(found), 1), "", object)
    for row, text in enumerate(found):
        if not text or text.isspace():
            problems.setdefault(row, f"missing text in column {name!r}")
        elif row not in problems:
            values[row, 0] = text.strip(" ") if trim else text
    return values


def one_hot_labels(rows: Matrix, name: str) -> pa.Array:
    """The position of each row's 1. A row of zeros has no label."""
    ones = rows == 1
    if (wrong := (ones.sum(axis=1) > 1) | (~ones & (rows != 0)).any(axis=1)).any():
        raise InputError(
            f"{name} has several values a row, but row {wrong.argmax()} is not one-hot. "
            "Give each row one label."
        )
    absent = to_arrow(~ones.any(axis=1))
    return pc.if_else(absent, pa.nulls(len(rows), pa.int64()), to_arrow(ones.argmax(axis=1)))


def label_values(column: pa.Array | pa.ChunkedArray, name: str) -> pa.Array:
    """Labels as numbers, booleans or text."""
    column = plain(column)
    if is_list(column.type):
        inner, lengths = flatten_lists(column)
        width = int(lengths.max(initial=1))
        if width == 1 and lengths.all():
            return label_values(inner, name)
        problems: Problems = {}
        rows = column_values(column, name, max(2, width), NumberFormat(name, "."), problems)
        rows = np.where(((lengths == 0) | (lengths == width))[:, None], rows, np.nan)
        return one_hot_labels(rows, name)
    if column.type == pa.float16():
        return column.cast(pa.float32())
    if is_number(column.type) or column.type == pa.bool_():
        return column
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        raise InputError(f"{name} holds {column.type} values. Use text or numbers.") from None
