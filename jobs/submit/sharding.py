"""Cutting a test set into shards, in one pass and bounded memory."""

import secrets
from collections import defaultdict
from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.jobs.job import Job
from shardscore.jobs.labels import WHOLE_NUMBER, LabelBook, match_classes
from shardscore.jobs.manifest import Model, TestSet
from shardscore.jobs.spec import JobSpec
from shardscore.storage.ahead import map_ahead
from shardscore.storage.arrays import raw_bytes
from shardscore.storage.columns import common_type, texts, to_arrow, to_numpy
from shardscore.storage.readers import Batch, Source
from shardscore.storage.shards import write_shard
from shardscore.workers.models.sampling import sample

MOST_SLICE_VALUES = 10_000
_SHARD_BYTES = 2**24
_SHARD_WORK = 2**37  # Feature comparisons by brute force: a tenth of a second or so.

Piece = tuple[Array, pa.Table]


def id_column(index: int) -> str:
    """Shards name the user's columns by number, so that no name can clash with their own."""
    return f"id_{index}"


def slice_column(index: int) -> str:
    return f"slice_{index}"


def shard_test_set(job: Job, source: Source, spec: JobSpec, model: Model) -> TestSet:
    reader, attempt = _Reader(source, spec, model), secrets.token_hex(3)

    def write(numbered: tuple[int, Piece]) -> int:
        index, (features, columns) = numbered
        write_shard(job.store, job.shard_path(attempt, index), features, columns)
        return len(features)

    sizes = list(map_ahead(write, enumerate(_regroup(reader.pieces(), spec, model))))
    shards, rows = len(sizes), sum(sizes)
    if rows == 0:
        raise InputError(f"There are no rows in {source.name}. Check that it is the right data.")
    labels = reader.book.labels() if reader.labelled else None
    truth, unseen = match_classes(labels.values if labels else [], model.classes.values)
    spelled = [(model.classes.values + unseen)[index] for index in truth]
    digests = [digest.hexdigest() for digest in reader.digests]
    return TestSet(
        layout=source.layout,
        rows=rows,
        shards=shards,
        attempt=attempt,
        hash=xxhash.xxh3_128_hexdigest(msgspec.json.encode([digests, spelled])),
        labels=labels,
        truth=truth,
        unseen=unseen,
        id_schema=reader.id_schema().serialize().to_pybytes(),
    )


class _Reader:
    """Turns batches into pieces of shards, and gathers what only the whole set can tell."""

    def __init__(self, source: Source, spec: JobSpec, model: Model) -> None:
        self._source, self._spec = source, spec
        self.book, self.labelled = LabelBook(source.name, model.classes.values), False
        self.digests = xxhash.xxh3_128(), xxhash.xxh3_128()
        self._id_types: dict[str, set[pa.DataType]] = defaultdict(set)
        self._large_ids: set[str] = set()
        self._slice_values: dict[str, set[str]] = defaultdict(set)

    def pieces(self) -> Iterator[Piece]:
        chosen, first = None, 0
        if self._spec.test_rows:
            total = sum(len(batch.features) for batch in self._source.batches())
            chosen = sample(total, self._spec.test_rows, self._spec.seed)
        for batch in self._source.batches():
            features, count = batch.features, len(batch.features)
            columns = {"row": to_arrow(np.arange(first, first + count))}
            columns |= self._passed_columns(batch)
            if batch.problems:
                columns["reason"] = texts([batch.problems.get(row) for row in range(count)])
            table, labels = pa.table(columns), batch.labels
            if chosen is not None:
                kept = np.flatnonzero(chosen[first : first + count])
                features, table = features[kept], table.take(to_arrow(kept))
                labels = None if labels is None else labels.take(to_arrow(kept))
            first += count
            codes = np.full(len(features), -1, np.int32)
            if labels is not None:
                codes = self.book.encode(labels, untyped=None in batch.untyped)
                self.labelled = True
            self.digests[0].update(raw_bytes(features))
            self.digests[1].update(codes.data)
            yield features, table.append_column("label", to_arrow(codes))

    def _passed_columns(self, batch: Batch) -> dict[str, pa.Array]:
        layout, columns = self._source.layout, {}
        for index, name in enumerate(layout.ids):
            column = batch.columns[name]
            kind = column.type
            if name in batch.untyped:
                column = _trimmed(column)
                whole = pc.match_substring_regex(column, f"^({WHOLE_NUMBER})$")
                kind = pa.int64() if to_numpy(whole, 1).all() else kind
            self._id_types[name].add(kind)
            self._check_exact(name, column, batch.origin)
            columns[id_column(index)] = column
        for index, name in enumerate(layout.slices):
            try:
                column = _trimmed(batch.columns[name].cast(pa.string()))
            except pa.ArrowException:
                raise InputError(f"--slice {name} must be a column of text or numbers.") from None
            self._slice_values[name].update(column.unique().to_pylist())
            if len(self._slice_values[name]) > MOST_SLICE_VALUES:
                raise InputError(
                    f"--slice {name} has over {MOST_SLICE_VALUES:,} distinct values in "
                    f"{batch.origin}. Slice by a coarser column."
                )
            columns[slice_column(index)] = column
        return columns

    def _check_exact(self, name: str, column: pa.Array, origin: str) -> None:
        if pa.types.is_integer(column.type):
            values = to_numpy(column)
            if max(int(values.max()), -int(values.min())) > 2**53:
                self._large_ids.add(name)
        if name in self._large_ids and pa.types.is_floating(common_type(self._id_types[name])):
            raise InputError(
                f"Column {name!r} of {origin} and of the rows before it mixes floats with integers "
                "that floats cannot hold. Save these ids as integers or as text throughout."
            )

    def id_schema(self) -> pa.Schema:
        return pa.schema({name: common_type(kinds) for name, kinds in self._id_types.items()})


def _trimmed(column: pa.Array) -> pa.Array:
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.binary_length(column).cast(pa.bool_()), column, texts([None])[0])


def _shard_rows(spec: JobSpec, model: Model, row_bytes: int) -> int:
    """Enough rows to dwarf a shard's fixed cost, and few enough to share out and to redo."""
    outputs = max(max(spec.k) if spec.model == "knn" else 1, len(spec.variants))
    outputs += len(model.classes.values) if spec.probabilities else 0
    rows = min(2**16, _SHARD_BYTES // row_bytes, 2**20 // outputs)
    if spec.model == "knn" and model.training:
        rows = min(rows, max(1024, _SHARD_WORK // (model.training.count * model.layout.width)))
    return spec.shard_rows or 1 << (max(16, rows).bit_length() - 1)


def _regroup(pieces: Iterator[Piece], spec: JobSpec, model: Model) -> Iterator[Piece]:
    held: list[Piece] = []
    size = count = 0
    for features, table in pieces:
        size = size or _shard_rows(spec, model, features.shape[1] * features.itemsize)
        start = 0
        while start < len(features):
            stop = min(len(features), start + size - count)
            held.append((features[start:stop], table.slice(start, stop - start)))
            count, start = count + stop - start, stop
            if count == size:
                yield _join(held)
                held, count = [], 0
    if held:
        yield _join(held)


def _join(pieces: list[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    tables = [table for _, table in pieces]
    kinds = defaultdict(set)
    for field in (field for table in tables for field in table.schema):
        kinds[field.name].add(field.type)
    tables = [
        table.cast(pa.schema({name: common_type(kinds[name]) for name in table.column_names}))
        for table in tables
    ]
    features = np.concatenate([features for features, _ in pieces])
    return features, pa.concat_tables(tables, promote_options="default")
