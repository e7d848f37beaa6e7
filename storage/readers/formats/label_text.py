"""Labels in text: one to a line, columns under a header, or a picture's path and its label."""

import re
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from shardscore.errors import InputError
from shardscore.storage.columns import texts
from shardscore.storage.readers.columns.names import INDEX_NAMES, fold, is_label_heading, is_unnamed
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.formats import text
from shardscore.storage.readers.formats.delimited import Delimited
from shardscore.storage.readers.pictures import is_picture_name
from shardscore.storage.readers.source import Request

_AS_NUMPY_WRITES = r"^-?\d\.\d{18}e[-+]\d\d$"
_NUMBER = r"[-+]?\d[-+.\deE]*"
_HEAD_LINES = 12


def text_labels(file: InputFile, request: Request, rows: int | None) -> pa.Table:
    """The file's columns as text, for data that has so many rows, if that is known."""
    encoding = request.encoding or text.detect_encoding(file)
    with text.open_lines(file, encoding) as lines:
        head = [lines.line() for _ in range(_HEAD_LINES)]
        if separator := _separator(*head[:2]):
            unnamed = Request(request.role, header=False)
            table = _cells(Delimited(file, encoding, unnamed, separator))
        elif heading := _heading_under_titles(head, request):
            return _cells(Delimited(file, encoding, Request(request.role, label=heading)))
        else:
            table = pa.table({"label": _lines(head, lines, rows, file.name)})
    names = [column[0].as_py().strip() for column in table.itercolumns()]
    if len(names) == 1 and not _is_heading(table.column(0), request, rows):
        names = ["label"]
    elif len(names) == 2 and is_picture_name(names[0]):
        names = ["path", "label"]
    else:
        table = table.slice(1)
    return pa.table(list(map(_without_exponents, table.columns)), names)


def _heading_under_titles(head: list[str], request: Request) -> str | None:
    """The name of the labels' column, if a line is a header of several columns with that one."""
    for line, below in pairwise(head):
        separator = below and _separator(line, below)
        for cell in line.split(separator) if separator else ():
            if is_label_heading(name := cell.strip('" \n')) or name == request.label:
                return name
    return None


def _cells(file: Delimited) -> pa.Table:
    chunks: list[pa.Table] = []
    for chunk, problems in file.table.read([], file.table.sample.column_names, 2**16):
        for at, problem in problems.items():
            row = sum(map(len, chunks)) + at + 1
            raise InputError(f"{file.table.name}, row {row:,}: {problem}. Correct or delete it.")
        chunks.append(chunk)
    return pa.concat_tables(chunks)


def _lines(blocks: list[str], rest: text.Lines, rows: int | None, name: str) -> pa.Array:
    """One label to a line, perhaps in quotes. An empty line is a row without a label."""
    count = 0
    while block := rest.block(text.BLOCK_CHARACTERS):
        blocks.append(block)
        count += block.rstrip().count("\n")
        if rows is not None and count > 2 * rows:
            raise InputError(
                f"There are {rows:,} rows but over {count:,} labels in {name}. "
                "Give one label for each row."
            )
    if not (content := "".join(blocks).rstrip()):
        raise InputError(f"There is no column of labels in {name}. Write one to a line.")
    lines = pc.split_pattern(texts([content]), "\n").flatten()
    return pc.replace_substring(pc.replace_substring_regex(lines, '^"(.*)"$', r"\1"), '""', '"')


def _separator(first: str, second: str) -> str | None:
    """A label may hold a comma or a space, so one line with either proves nothing.

    Nor does the line `sep=;`, which is written for Excel.
    """
    first, second = (re.sub(r'"[^"]*"|^sep=.$', "x", line).strip(" \n") for line in (first, second))
    for mark in "\t,;":
        if mark in first and (mark in second or not second):
            return mark
    *before, last = first.split(" ")
    numbers = all(re.fullmatch(_NUMBER, word) for word in (*before, last))
    key = " ".join(before)
    keyed = is_picture_name(key) or is_unnamed(key) or fold(key) in INDEX_NAMES
    return " " if before and (numbers or keyed) else None


def _is_heading(lines: pa.ChunkedArray, request: Request, rows: int | None) -> bool:
    """Whether the first line is named as a heading, or is one word too many and unlike the rest."""
    first = lines[0].as_py().strip()
    if request.label is not None and fold(first) == fold(request.label):
        return len(lines) != rows
    distinct = lines.slice(1).unique().to_pylist()
    if lines[0].as_py() in distinct or re.fullmatch(f"({_NUMBER})?", first):
        return False
    if is_label_heading(first):
        return True
    repeats = len(distinct) < len(lines) - 1
    numbers = all(re.fullmatch(_NUMBER, label) for label in distinct)
    return len(lines) - 1 == rows and (repeats or numbers)


def _without_exponents(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """numpy.savetxt writes 1 as 1.000000000000000000e+00."""
    if pc.all(pc.match_substring_regex(column, _AS_NUMPY_WRITES)).as_py():
        return column.cast(pa.float64()).cast(pa.string())
    return column
