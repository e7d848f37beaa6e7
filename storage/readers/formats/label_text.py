"""Labels in text: one to a line, columns under a header, or a picture's path and its label."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from shardscore.errors import InputError
from shardscore.storage.readers.columns.names import fold
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.formats import text
from shardscore.storage.readers.pictures import is_picture_name
from shardscore.storage.readers.source import MOST_COLUMNS, Request

LABEL_NAMES = ("label", "labels", "y", "target", "class", "category")
INDEX_NAME = re.compile(r"|id|idx|index|unnamed: \d+|__index_level_\d+__")
_AS_NUMPY_WRITES = r"^-?\d\.\d{18}e[-+]\d\d$"
_NUMBER = r"[-+]?\d[-+.\deE]*"
_NO_SEPARATOR = "\x1f"


def text_labels(file: InputFile, request: Request, rows: int | None) -> pa.Table:
    """The file's columns as text, for data that has so many rows, if that is known."""
    table = _cells(file, request, rows)
    names = [column[0].as_py().strip() for column in table.itercolumns()]
    if len(names) == 1 and not _is_heading(table.column(0), request, rows):
        names = ["label"]
    elif len(names) == 2 and is_picture_name(names[0]):
        names = ["path", "label"]
    else:
        table = table.slice(1)
    return pa.table(list(map(_without_exponents, table.columns)), names)


def _cells(file: InputFile, request: Request, rows: int | None) -> pa.Table:
    import pyarrow.csv

    with text.open_lines(file, request.encoding or text.detect_encoding(file)) as lines:
        blocks = [lines.line(), lines.line()]
        count = 0
        separator = _separator(*blocks)
        while block := lines.block(text.BLOCK_CHARACTERS):
            blocks.append(block)
            count += block.rstrip().count("\n")
            if rows is not None and count > 2 * rows and separator == _NO_SEPARATOR:
                raise InputError(
                    f"There are {rows:,} rows but over {count:,} labels in {file.name}. "
                    "Give one label for each row."
                )
    most_columns = blocks[0].count(separator) + 1
    if not blocks[0].strip() + blocks[-1].strip() or most_columns > MOST_COLUMNS:
        raise InputError(f"There is no column of labels in {file.name}. Write one to a line.")
    with file.explained():
        return pyarrow.csv.read_csv(
            pa.BufferReader(("".join(blocks).rstrip("\n") + "\n").encode()),
            pyarrow.csv.ReadOptions(autogenerate_column_names=True),
            # Where a line is a label, an empty one is a row without a label.
            pyarrow.csv.ParseOptions(
                delimiter=separator, ignore_empty_lines=separator != _NO_SEPARATOR
            ),
            pyarrow.csv.ConvertOptions(
                column_types={f"f{at}": pa.string() for at in range(most_columns)}
            ),
        )


def _separator(first: str, second: str) -> str:
    """A label may hold a comma or a space, so one line with either proves nothing."""
    first, second = (re.sub(r'"[^"]*"', "x", line).strip(" \n") for line in (first, second))
    for mark in "\t,;":
        if mark in first and (mark in second or not second):
            return mark
    *before, last = first.split(" ")
    numbers = all(re.fullmatch(_NUMBER, word) for word in (*before, last))
    keyed = is_picture_name(" ".join(before)) or INDEX_NAME.fullmatch(fold(" ".join(before)))
    return " " if before and (numbers or keyed) else _NO_SEPARATOR


def _is_heading(lines: pa.ChunkedArray, request: Request, rows: int | None) -> bool:
    """Whether the first line is named as a heading, or is one word too many and unlike the rest."""
    first = lines[0].as_py().strip()
    if request.label is not None and fold(first) == fold(request.label):
        return len(lines) != rows
    distinct = lines.slice(1).unique().to_pylist()
    if lines[0].as_py() in distinct or re.fullmatch(f"({_NUMBER})?", first):
        return False
    if fold(first) in LABEL_NAMES and len(first) > 1:
        return True
    repeats = len(distinct) < len(lines) - 1
    numbers = all(re.fullmatch(_NUMBER, label) for label in distinct)
    return len(lines) - 1 == rows and (repeats or numbers)


def _without_exponents(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """numpy.savetxt writes 1 as 1.000000000000000000e+00."""
    if pc.all(pc.match_substring_regex(column, _AS_NUMPY_WRITES)).as_py():
        return column.cast(pa.float64()).cast(pa.string())
    return column
