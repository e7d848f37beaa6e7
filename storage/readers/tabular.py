"""From a table of any format to batches of features."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from shardscore.storage.columns import texts, to_arrow
from shardscore.storage.readers.columns import cells, images
from shardscore.storage.readers.columns.roles import choose_roles
from shardscore.storage.readers.formats.tables import Table
from shardscore.storage.readers.source import (
    Batch,
    Matrix,
    Problems,
    Request,
    Source,
    batch_rows,
    checked,
    narrow,
)
from shardscore.storage.schema import Layout


def table_source(table: Table, request: Request) -> Source:
    table.partitions = {
        k: v for k, v in table.partitions.items() if k not in table.sample.schema.names
    }
    table.sample = _with_partitions(table.sample, table)
    layout = choose_roles(table, request)
    passed = list(dict.fromkeys(layout.ids + layout.slices))
    others = passed if layout.label is None else [*passed, layout.label]
    untyped: set[str | None] = {
        name for name in others if table.untyped or name in table.partitions
    }
    if layout.label in untyped and not request.separate_labels:
        untyped.add(None)
    shape = layout.image_shape
    if request.like and request.like.image_shape and len(request.like.features) == 1:
        shape = request.like.image_shape if len(shape or ()) < 2 else shape

    def batches() -> Iterator[Batch]:
        features, rest = (
            [name for name in names if name not in table.partitions]
            for names in ([name for name, _ in layout.features], others)
        )
        for chunk, problems in table.read(features, rest, batch_rows(layout.width)):
            if len(chunk) == 0:
                continue
            chunk = _with_partitions(chunk, table)
            values = checked(_features(chunk, table, layout, shape, problems), layout, problems)
            labels = None
            if layout.label is not None:
                where = f"Column {layout.label!r} of {table.name}"
                labels = cells.label_values(chunk[layout.label], where)
            columns = {name: cells.plain(chunk[name]) for name in passed}
            yield Batch(
                _as_whole(values), problems, labels, columns, frozenset(untyped), table.name
            )

    return Source(table.name, layout, batches)


def _with_partitions(chunk: pa.Table, table: Table) -> pa.Table:
    for name, value in table.partitions.items():
        chunk = chunk.append_column(name, texts([value]).take(to_arrow(np.zeros(len(chunk), "u1"))))
    return chunk


def _features(
    chunk: pa.Table, table: Table, layout: Layout, shape: list[int] | None, problems: Problems
) -> Matrix:
    chunk = chunk.select([name for name, _ in layout.features])
    kinds = set(chunk.schema.types)
    if (
        layout.width == chunk.num_columns
        and all(map(cells.is_number, kinds))
        and pa.float16() not in kinds
    ):
        parts = (
            [
                # Arrow's own transposition is slower than NumPy's.
                np.asarray(
                    batch.to_tensor(any(c.null_count for c in batch.columns), row_major=False)
                )
                for batch in chunk.to_batches()
                if len(batch)
            ]
            if len(kinds) == 1
            else []
        )
        if parts:
            return np.concatenate([np.ascontiguousarray(narrow(part)) for part in parts])
    parts = []
    for (name, width), stored in zip(layout.features, chunk.itercolumns(), strict=True):
        column = cells.plain(stored)
        if (encoded := images.image_bytes(column)) is not None:
            parts.append(images.decode_images(encoded, name, shape or [width], problems))
        else:
            parts.append(cells.column_values(column, name, width, table.numbers, problems))
    if len(parts) == 1:
        return narrow(parts[0])
    return narrow(np.ascontiguousarray(np.concatenate([part.T for part in parts]).T))


def _as_whole(values: Matrix) -> Matrix:
    """Whole numbers that were parsed as float64, such as pixels, in an eighth of the space."""
    if values.dtype == np.float64 and np.array_equal(values[:8], np.rint(values[:8])):
        with np.errstate(invalid="ignore"):
            whole = values.astype(np.int32)
        if np.array_equal(whole, values):
            return narrow(whole)
    return values
