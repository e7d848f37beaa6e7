"""CSV and its relatives. Arrow parses each block, unless a ragged row in it needs Python."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shardscore.errors import InputError
from shardscore.storage.columns import texts, to_arrow, to_numpy
from shardscore.storage.readers.columns.cells import blank_rows
from shardscore.storage.readers.columns.numbers import NumberFormat
from shardscore.storage.readers.columns.table import Chunks, Table
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.formats import text
from shardscore.storage.readers.formats.header import (
    detect_separator,
    find_header,
    presumed_decimals,
)
from shardscore.storage.readers.source import (
    MOST_COLUMNS,
    MOST_LINE_BYTES,
    SAMPLE_ROWS,
    Matrix,
    Problems,
    Request,
    Span,
    not_in_place,
)

_TOTALS = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


def _whole_rows(lines: text.Lines, block: str) -> str:
    """The block, continued so that it does not end inside a quoted cell."""
    parts = [block]
    quotes = block.count('"') if '"' in block else 0
    for _ in range(1000):
        if quotes % 2 == 0:
            break
        parts.append(lines.line())
        quotes += parts[-1].count('"')
    return "".join(parts)


class Delimited:
    def __init__(
        self, file: InputFile, encoding: str, request: Request, separator: str | None = None
    ) -> None:
        self._file = file
        self._encoding = encoding
        csv.field_size_limit(max(csv.field_size_limit(), MOST_LINE_BYTES))
        with text.open_lines(file, encoding) as lines:
            self._head = _whole_rows(lines, lines.head(2**16, more_lines=40))
        self._separator = separator or detect_separator(self._head, request)
        numbered = list(islice(self._rows(self._head, 0), SAMPLE_ROWS))
        rows = [row for _, row in numbered]
        if len(max(rows, key=len, default=())) > MOST_COLUMNS:
            raise InputError(f"{file.name} has over {MOST_COLUMNS:,} columns. Use .npy or Parquet.")
        self._numbers = NumberFormat(file.name, request.decimal)
        self._numbers.presumed = presumed_decimals(self._separator, request)
        self.table = Table(
            file.name, pa.table({}), partial(self._read, None), self._numbers, untyped=True
        )
        if not rows:
            return
        header = find_header(rows, request, file.name)
        self._names = header.names
        self._body = rows[header.first_data_row :]
        self._skipped_lines = numbered[header.first_data_row - 1][0] if header.first_data_row else 0
        self.table.named = header.named
        self.table.spans = self._spans
        self.table.within = lambda span: partial(self._read, span)
        if header.titles:
            self.table.left_out.append(f"{header.titles} title row(s) of {file.name}")
        sample, problems = self._from_rows(self._body, self._names)
        self.table.sample = blank_rows(sample, problems) if len(problems) < len(sample) else sample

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
        width = len(self._names)
        problems = {}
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

    def _read(self, span: Span | None, features: list[str], others: list[str], rows: int) -> Chunks:
        numeric = set(features) - set(others)
        places = [at for at, name in enumerate(self._names) if name in numeric]
        first_cells = (row[at] for row in self._body for at in places if at < len(row))
        try_bytes = all(map(str.isdigit, first_cells))
        sizes = text.block_sizes()
        with text.open_lines(self._file, self._encoding, span) as lines:
            for _ in range(before := 0 if span else self._skipped_lines):
                lines.line()
            while block := _whole_rows(lines, lines.block(next(sizes))):
                is_last = lines.at_end() and (span is None or span.stop == self._file.version.size)
                # Until the decimal mark is known, Arrow may read whole numbers only.
                kinds = [pa.float64() if self._numbers.decimal else pa.int64(), pa.string()]
                kinds = [pa.uint8(), *kinds] if try_bytes else kinds
                table, problems = self._parse(block, before, numeric, others, kinds)
                try_bytes = try_bytes and pa.uint8() in table.schema.types
                if is_last and self._ends_with_totals(block):
                    problems[len(table) - 1] = "a row of totals"
                yield table, problems
                before += block.count("\n")

    def _ends_with_totals(self, block: str) -> bool:
        """Whether the last row starts with a word such as `Total`, and the first rows do not."""
        last_line = block.rstrip(f"\n {self._separator}").rpartition("\n")[2]
        word = last_line.partition(self._separator)[0].strip('" ')
        is_class = any(row[0] == word for row in self._body[:-1])
        return bool(_TOTALS.fullmatch(word)) and not is_class

    def _spans(self, rows: int) -> list[Span]:
        size = text.span_characters(self._head, self._head.count("\n"), rows)
        decimal_comma = re.compile(r'"-?[\d.]+,\d+"' if self._separator == "," else r",(?<=\d,)\d")
        before = self._skipped_lines

        def count_rows(block: str) -> int:
            nonlocal before
            if not self._numbers.is_proved and decimal_comma.search(block):
                reason = "its first rows do not prove a decimal mark, and no --decimal is given"
                raise not_in_place(self._file.name, reason)
            table, _ = self._parse(block, before, set(), self._names[:1], [pa.string()])
            before += block.count("\n")
            return len(table)

        return text.cut_spans(
            self._file,
            self._encoding,
            self._skipped_lines,
            lambda lines: _whole_rows(lines, lines.block(size)),
            count_rows,
        )

    def _parse(
        self,
        block: str,
        before: int,
        numeric: set[str],
        others: list[str],
        kinds: list[pa.DataType],
    ) -> tuple[pa.Table, Problems]:
        """The `numeric` columns in the first of `kinds` that fits, and the `others` as text."""
        for kind in kinds if self._suits_arrow(block) else ():
            types = dict.fromkeys(numeric, kind) | dict.fromkeys(others, pa.string())
            table = self._parse_with_arrow(block, types)
            if table is not None and _empty_rows(table).any():
                # Only the other columns can tell whether these are rows at all.
                table = self._parse_with_arrow(
                    block, dict.fromkeys(self._names, pa.string()) | types
                )
                table = table and table.filter(to_arrow(~_empty_rows(table)))
            if table is not None:
                return table, {}
        return self._from_rows([row for _, row in self._rows(block, before)], [*numeric, *others])

    def _suits_arrow(self, block: str) -> bool:
        """Arrow would swallow the rows after an unclosed quote, and keep quotes after a space."""
        if self._separator == " " and ("  " in block or "\n " in block or block[0] == " "):
            return False
        return '"' not in block or (
            block.count('"') % 2 == 0 and f'{self._separator} "' not in block
        )

    def _parse_with_arrow(self, block: str, types: dict[str, pa.DataType]) -> pa.Table | None:
        first = block[: block.find("\n")] or block.lstrip("\n").partition("\n")[0]
        cells = len(self._names) if '"' in first else first.count(self._separator) + 1
        wanted = {at: name for at, name in enumerate(self._names) if name in types}
        read = {str(at): types[name] for at, name in wanted.items()}
        read |= {
            str(at): pa.null() for at in range(len(self._names), cells)
        }  # Trailing separators.
        names = [str(at) for at in range(max(cells, len(self._names)))]
        with suppress(pa.ArrowInvalid):
            table = pa.csv.read_csv(
                pa.BufferReader(block.encode()),
                pa.csv.ReadOptions(column_names=names, block_size=max(2**21, 4 * len(first))),
                pa.csv.ParseOptions(delimiter=self._separator, newlines_in_values='"' in block),
                pa.csv.ConvertOptions(
                    column_types=read,
                    include_columns=list(read),
                    null_values=[""],
                    decimal_point=self._numbers.decimal or ".",
                ),
            )
            # Rows of several lines may be two stray quotes, which only the strict parser notices.
            if '"' not in block or len(table) == sum(map(bool, block.split("\n"))):
                return table.select(range(len(wanted))).rename_columns(list(wanted.values()))
        return None


def _empty_rows(table: pa.Table) -> Matrix:
    empty = np.ones(len(table), np.bool_)
    for column in table.itercolumns():
        if column.type == pa.string():
            empty &= to_numpy(pc.binary_length(pc.utf8_trim_whitespace(column))) == 0
        else:
            empty &= to_numpy(column.is_null())
        if not empty.any():
            break
    return empty
