"""An output table as a CSV file that a spreadsheet can safely open."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from shardscore.jobs.outputs import LIST_COLUMNS
from shardscore.storage.columns import single_chunk, texts, to_arrow
from shardscore.storage.schema import Label

_FORMULA = r"^(\s*[=@]|[\t\r]|\s*[-+])"
_NUMBER = r"^[-+]?[0-9]+\.?[0-9]*$"


def write_csv(source: Path, target: Path, classes: list[Label]) -> None:
    with pq.ParquetFile(source) as reader, open(target, "wb") as file:
        for group in range(reader.num_row_groups):
            options = pa.csv.WriteOptions(include_header=group == 0)
            pa.csv.write_csv(_flattened(reader.read_row_group(group), classes), file, options)


def _flattened(table: pa.Table, classes: list[Label]) -> pa.Table:
    """Each entry of a list gets a column, such as `probabilities_cat` or `distances_1`."""
    names, columns = [], []
    for name, column in zip(table.column_names, map(single_chunk, table.columns), strict=True):
        if name.partition("_")[0] in LIST_COLUMNS and pa.types.is_fixed_size_list(column.type):
            size = column.type.list_size
            cells = column.flatten()
            suffixes = classes[:size] if name == "probabilities" else range(1, size + 1)
            names += [f"{name}_{suffix}" for suffix in suffixes]
            columns += [cells.take(to_arrow(np.arange(at, len(cells), size))) for at in range(size)]
        else:
            names.append(name)
            columns.append(column)
    return pa.table(list(map(_writable, columns)), _without_formulas(texts(names)).to_pylist())


def _writable(column: pa.Array) -> pa.Array:
    if pa.types.is_nested(column.type) or "binary" in str(column.type):
        column = texts([None if cell is None else str(cell) for cell in column.to_pylist()])
    return _without_formulas(column) if column.type in (pa.string(), pa.large_string()) else column


def _without_formulas(column: pa.Array) -> pa.Array:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    risky = pc.and_not(*(pc.match_substring_regex(column, form) for form in (_FORMULA, _NUMBER)))
    return pc.if_else(risky, pc.utf8_replace_slice(column, 0, 0, "'"), column)
