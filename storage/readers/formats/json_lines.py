"""JSON Lines. Arrow parses each block, unless a broken line or a mixed column needs Python."""

import json
from contextlib import suppress
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.json

from shardscore.errors import InputError
from shardscore.storage.readers.columns.cells import from_python
from shardscore.storage.readers.columns.numbers import NumberFormat
from shardscore.storage.readers.columns.table import Chunks, Table
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.formats import text
from shardscore.storage.readers.source import SAMPLE_ROWS, Problems, Span


def json_table(file: InputFile, encoding: str, decimal: str | None) -> Table:
    with text.open_lines(file, encoding) as lines:
        head = lines.head(2**17, more_lines=20)
    sample, _ = _parse_lines(head.split("\n")[:SAMPLE_ROWS], None)
    if not sample.num_columns:
        raise InputError(
            f"The lines of {file.name} are not JSON objects. Write one whole object to a line."
        )
    # Left to itself, Arrow would turn text that looks like a date into a timestamp.
    strings = pa.schema([field for field in sample.schema if field.type == pa.string()])
    options = pa.json.ParseOptions(explicit_schema=strings)

    def parse(block: str, columns: list[str]) -> tuple[pa.Table, Problems]:
        if block.startswith("{"):
            with suppress(pa.ArrowException, KeyError):
                content = pa.BufferReader(block.encode())
                table = pa.json.read_json(content, parse_options=options).select(columns)
                if len(table) == _count_rows(block):  # Arrow does not hold an object to its line.
                    return table, {}
        return _parse_lines(block.split("\n"), columns)

    def read(span: Span | None, features: list[str], others: list[str], rows: int) -> Chunks:
        sizes = text.block_sizes()
        with text.open_lines(file, encoding, span) as lines:
            while block := lines.block(next(sizes)):
                yield parse(block, list(dict.fromkeys(features + others)))

    def spans(rows: int) -> list[Span]:
        size = text.span_characters(head, _count_rows(head), rows)
        return text.cut_spans(file, encoding, 0, lambda lines: lines.block(size), _count_rows)

    table = Table(file.name, sample, partial(read, None), NumberFormat(file.name, decimal))
    table.spans = spans
    table.within = lambda span: partial(read, span)
    return table


def _count_rows(block: str) -> int:
    return sum(not line.isspace() for line in block.split("\n") if line)


def _parse_lines(lines: list[str], columns: list[str] | None) -> tuple[pa.Table, Problems]:
    records: list[dict[str, Any]] = []
    problems: Problems = {}
    for line in filter(str.strip, lines):
        record = None
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
        if not isinstance(record, dict):
            problems[len(records)] = "the line is not a JSON object"
            record = {}
        records.append(record)
    columns = columns or list(dict.fromkeys(key for record in records for key in record))
    values = {name: from_python([record.get(name) for record in records]) for name in columns}
    return pa.table(values), problems
