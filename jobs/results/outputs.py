"""The columns of predictions.parquet and rejected.parquet."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardscore.jobs.job import Job
from shardscore.jobs.results.shard_result import prediction_column
from shardscore.jobs.submit.sharding import id_column
from shardscore.storage.arrays import map_array
from shardscore.storage.columns import label_column, single_chunk, to_arrow, to_numpy

_GROUP_BYTES = 2**24
LIST_COLUMNS = ("probabilities", "neighbours", "distances")
_OWN_NAMES = ("row", "label", "prediction", "confidence", "tied", "reason", *LIST_COLUMNS)


def variant_column(k: int, weights: str) -> str:
    return f"prediction_k{k}_{weights}"


class Outputs:
    """Turns results, which hold class indexes, into the tables that users get."""

    def __init__(self, job: Job) -> None:
        manifest = self._manifest = job.manifest
        self._classes = label_column(manifest.model.classes)
        self._labels = None if manifest.test.labels is None else label_column(manifest.test.labels)
        self._ids = pa.ipc.read_schema(pa.py_buffer(manifest.test.id_schema))
        training = manifest.model.training
        stored = training.positions if training and manifest.spec.neighbours else None
        self._positions = map_array(job.store, stored) if stored else None

    def identity(self, result: pa.Table) -> dict[str, pa.Array]:
        columns = {"row": result["row"]}
        for index, field in enumerate(self._ids):
            name = field.name
            while name in _OWN_NAMES or name in columns or name.startswith("prediction_k"):
                name = f"input_{name}"
            columns[name] = result[id_column(index)].cast(field.type)
        return columns

    def predictions(self, result: pa.Table) -> pa.Table:
        columns, variants = self.identity(result), self._manifest.spec.variants
        if self._labels is not None:
            codes = single_chunk(result["label"])
            if (absent := to_numpy(codes) < 0).any():
                codes = pc.if_else(to_arrow(absent), pa.nulls(len(codes), codes.type), codes)
            columns["label"] = self._labels.take(codes)
        columns["prediction"] = self._classes.take(result[prediction_column(0)])
        columns |= {"confidence": result["confidence"], "tied": result["tied"]}
        for index, variant in enumerate(variants if len(variants) > 1 else ()):
            columns[variant_column(*variant)] = self._classes.take(result[prediction_column(index)])
        for name in LIST_COLUMNS:
            if name in result.column_names:
                columns[name] = result[name]
        if "neighbours" in columns:
            cells = single_chunk(columns["neighbours"])
            rows = to_numpy(cells.flatten()).reshape(-1, cells.type.list_size)
            rows = rows.astype(np.int64) if self._positions is None else self._positions[rows]
            columns["neighbours"] = to_arrow(rows)
        return pa.table(columns)

    def rejected(self, result: pa.Table) -> pa.Table:
        return pa.table(self.identity(result) | {"reason": result["reason"]})


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, size = [], 0
    for table in tables:
        held.append(table)
        size += table.nbytes + 4096
        if size >= _GROUP_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)


def write_parquet(tables: Iterable[pa.Table], file: BinaryIO) -> None:
    """Stream at least one table into a file."""
    groups = _row_groups(tables)
    first = next(groups)
    words = [
        field.name
        for field in first.schema
        if field.type == pa.string() and field.name.startswith(("label", "prediction", "reason"))
    ]
    options = {"use_dictionary": words, "write_statistics": ["row"], "compression": "snappy"}
    with pq.ParquetWriter(file, first.schema, **options) as writer:
        writer.write_table(first)
        del first
        for group in groups:
            writer.write_table(group)
