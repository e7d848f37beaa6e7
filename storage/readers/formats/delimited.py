"""CSV and its relatives. Arrow parses each block, unless a ragged row in it needs Python."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardscore.errors import InputError
from shardscore.storage.columns import texts, to_arrow, to_numpy
from shardscore.storage.readers.columns.cells import NumberFormat
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.formats.header import find_header
from shardscore.storage.readers.formats.tables import Chunks, Table
from shardscore.storage.readers.formats.text import BLOCK_CHARACTERS, Lines, open_lines
from shardscore.storage.readers.source import (
    MOST_COLUMNS,
    MOST_LINE_BYTES,
    SAMPLE_ROWS,
    Problems,
    Request,
)

_SEPARATORS = ",;\t| "
_QUOTED_CELL = re.compile(rf'(?<![^{_SEPARATORS}\n])(?:"[^"]*+")++')


def _whole_rows(lines: Lines, block: str) -> str:
    """The block, continued so that it does not end inside a quoted cell."""
    parts, quotes = [block], block.count('"') if '"' in block else 0
    for _ in range(1000):
        if quotes % 2 == 0:
            break
        parts.append(lines.line())
        quotes += parts[-1].count('"')
    return "".join(parts)


def _detect_separator(head: str) -> str:
    head = _QUOTED_CELL.sub('"x"', head)
    lines = [line for line in head.split("\n")[:200] if line.strip(_SEPARATORS)][:24]
    sample = "\n".join(line[:400] for line in lines)
    found = [mark for mark in _SEPARATORS if 2 * sum(mark in line for line in lines) >= len(lines)]
    if len(found) > 1 and " " in found:
        found.remove(" ")
    if len(found) > 1:
        import clevercsv

        if dialect := clevercsv.Detector().detect(sample, delimiters=found):
            found.insert(0, dialect.delimiter or found[0])
    return found[0] if found else ","


class Delimited:
    def __init__(self, file: InputFile, encoding: str, request: Request) -> None:
        self._file, self._encoding = file, encoding
        csv.field_size_limit(max(csv.field_size_limit(), MOST_LINE_BYTES))
        with open_lines(file, encoding) as lines:
            head = _whole_rows(lines, lines.head(2**16, more_lines=40))
        self._separator = _detect_separator(head)
        numbered = list(islice(self._rows(head, 0), SAMPLE_ROWS))
        rows = [row for _, row in numbered]
        if len(max(rows, key=len, default=())) > MOST_COLUMNS:
            raise InputError(f"{file.name} has over {MOST_COLUMNS:,} columns. Use .npy or Parquet.")
        self._numbers = NumberFormat(file.name, request.decimal)
        self._names: list[str] = []
        self.table = Table(file.name, pa.table({}), self._read, self._numbers, untyped=True)
        if not rows:
            return
        header = find_header(rows, request)
        self._names, self._body = header.names, rows[header.first_data_row :]
        self._skipped_lines = numbered[header.first_data_row - 1][0] if header.first_data_row else 0
        self.table.named = header.named
        if header.titles:
            self.table.left_out.append(f"{header.titles} title row(s) of {file.name}")
        sample, problems = self._from_rows(self._body, self._names)
        whole = np.delete(np.arange(len(sample)), list(problems))
        sample = sample.take(to_arrow(whole)) if problems and len(whole) else sample
        self.table.sample = sample.select(
            [
                at
                for at, name in enumerate(self._names)
                if name != f"Unnamed: {at}" or any(sample.column(at).to_pylist())
            ]
        )
        kept = set(self.table.sample.column_names)
        self.table.left_out += [
            f"column {name!r} (no name, and empty at first)"
            for name in self._names
            if name not in kept
        ]

    def _rows(self, block: str, lines_before: int) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not empty, with the number of the line that it ends on."""
        lines = io.StringIO(block)
        reader = csv.reader(
            (line.strip(" \n") + "\n" for line in lines),
            delimiter=self._separator,
            skipinitialspace=True,
            strict=True,
        )
        ended = 0
        try:
            for row in reader:
                ended = reader.line_num
                if any(cell.strip() for cell in row):
                    yield ended, row
        except csv.Error:
            raise InputError(
                f"{self._file.name} has a quotation mark that is not closed at the end of its "
                f'cell, on line {lines_before + ended + 1}. Close it, or double it: "5"" disk".'
            ) from None

    def _from_rows(self, rows: list[list[str]], columns: list[str]) -> tuple[pa.Table, Problems]:
        width, problems = len(self._names), {}
        for at, row in enumerate(rows):
            if len(row) < width or any(cell.strip() for cell in row[width:]):
                problems[at] = f"wrong number of cells (not {width})"
        padded = [row if len(row) >= width else row + [""] * (width - len(row)) for row in rows]
        cells = list(zip(*padded, strict=False)) or [()] * width
        wanted = set(columns)
        kept = [at for at, name in enumerate(self._names) if name in wanted]
        return pa.table(
            [texts(cells[at]) for at in kept], [self._names[at] for at in kept]
        ), problems

    def _read(self, features: list[str], others: list[str], rows: int) -> Chunks:
        numeric = set(features) - set(others)
        places = [at for at, name in enumerate(self._names) if name in numeric]
        cells = [row[at] for row in self._body for at in places if at < len(row)]
        self._numbers.learn([cell for cell in set(cells) if not cell.startswith("[")])
        types = [pa.uint8()] * all(map(str.isdigit, cells)) + [pa.float64(), pa.string()]
        with open_lines(self._file, self._encoding) as lines:
            for _ in range(before := self._skipped_lines):
                lines.line()
            while block := _whole_rows(lines, lines.block(BLOCK_CHARACTERS)):
                table = None
                if self._suits_arrow(block):
                    for kind in list(types):
                        if (table := self._parse(block, numeric, kind)) is not None:
                            break
                        if kind == pa.uint8():
                            types.remove(kind)
                if table is not None:
                    yield table, {}
                else:
                    parsed = [row for _, row in self._rows(block, before)]
                    yield self._from_rows(parsed, features + others)
                before += block.count("\n")

    def _suits_arrow(self, block: str) -> bool:
        """Arrow would swallow the rows after an unclosed quote, and keep quotes after a space."""
        if self._separator == " " and ("  " in block or "\n " in block or block[0] == " "):
            return False
        return '"' not in block or (
            block.count('"') % 2 == 0 and f'{self._separator} "' not in block
        )

    def _parse(self, block: str, numeric: set[str], kind: pa.DataType) -> pa.Table | None:
        first = (
            block.lstrip("\n").partition("\n")[0] if block[0] == "\n" else block[: block.find("\n")]
        )
        spare = max(0, first.count(self._separator) + 1 - len(self._names)) * ('"' not in first)
        types = [kind if name in numeric else pa.string() for name in self._names]
        types += [pa.null()] * spare  # Trailing separators.
        names = [str(at) for at in range(len(types))]
        with suppress(pa.ArrowInvalid):
            table = pa.csv.read_csv(
                pa.BufferReader(block.encode()),
                pa.csv.ReadOptions(column_names=names, block_size=max(2**21, 4 * len(first))),
                pa.csv.ParseOptions(delimiter=self._separator, newlines_in_values='"' in block),
                pa.csv.ConvertOptions(
                    column_types=dict(zip(names, types, strict=True)),
                    null_values=[""],
                    decimal_point=self._numbers.decimal or ".",
                ),
            )
            table = table.select(range(len(self._names))).rename_columns(self._names)
            if '"' not in block or not _has_line_breaks(table):
                return _without_empty_rows(table)
        return None


def _has_line_breaks(table: pa.Table) -> bool:
    """Cells of several lines may be two stray quotes, which only the strict parser notices."""
    strings = (column for column in table.itercolumns() if column.type == pa.string())
    return any(pc.any(pc.match_substring(column, "\n")).as_py() for column in strings)


def _without_empty_rows(table: pa.Table) -> pa.Table:
    empty = np.ones(len(table), np.bool_)
    for column in table.itercolumns():
        if column.type == pa.string():
            empty &= to_numpy(pc.binary_length(pc.utf8_trim_whitespace(column))) == 0
        else:
            empty &= to_numpy(column.is_null())
        if not empty.any():
            return table
    return table.filter(to_arrow(~empty))
