"""JSON Lines. Arrow parses each block, unless a broken line or a mixed column needs Python."""

import json
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.json

from shardscore.errors import InputError
from shardscore.storage.readers.columns.cells import NumberFormat, from_python
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.formats.tables import Chunks, Table
from shardscore.storage.readers.formats.text import BLOCK_CHARACTERS, open_lines
from shardscore.storage.readers.source import SAMPLE_ROWS, Problems


def json_table(file: InputFile, encoding: str, decimal: str | None) -> Table:
    with open_lines(file, encoding) as lines:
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
                return pa.json.read_json(content, parse_options=options).select(columns), {}
        return _parse_lines(block.split("\n"), columns)

    def read(features: list[str], others: list[str], rows: int) -> Chunks:
        with open_lines(file, encoding) as lines:
            while block := lines.block(BLOCK_CHARACTERS):
                yield parse(block, list(dict.fromkeys(features + others)))

    return Table(file.name, sample, read, NumberFormat(file.name, decimal))


def _parse_lines(lines: list[str], columns: list[str] | None) -> tuple[pa.Table, Problems]:
    records: list[dict[str, Any]] = []
    problems: Problems = {}
    for line in filter(str.strip, lines):
        record = None
        with suppress(ValueError, RecursionError):
            record = json.loads(line)
        if not isinstance(record, dict):
            problems[len(records)], record = "the line is not a JSON object", {}
        records.append(record)
    columns = columns or list(dict.fromkeys(key for record in records for key in record))
    values = {name: from_python([record.get(name) for record in records]) for name in columns}
    return pa.table(values), problems
