"""Reading a training set once through, and refusing or dropping its bad rows."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.jobs.labels import LabelBook, numeric_value
from shardscore.jobs.manifest import ValueRange
from shardscore.jobs.results.samples import value_range, widest_range
from shardscore.jobs.shard import cast_ids, id_values, slice_values
from shardscore.jobs.spec import JobSpec
from shardscore.models.prediction import NO_DIRECTION, zero_rows
from shardscore.storage.arrays import Spool
from shardscore.storage.columns import common_type, to_numpy
from shardscore.storage.readers import Batch, Source
from shardscore.storage.readers.columns.names import is_unnamed
from shardscore.storage.schema import Labels


class TrainingInput(NamedTuple):
    """All but the features, with an entry for each row of the input."""

    codes: Array
    """Indexes into `labels`; -1 for a row that is dropped."""
    labels: Labels
    ids: pa.Table | None
    groups: Array | None
    """Numbers from 0 for the values of `--group`."""
    value_range: ValueRange | None
    repeating_ids: list[str]


def read_training(source: Source, spec: JobSpec, spool: Spool, *, labelled: bool) -> TrainingInput:
    """The features go to the spool. With `--group`, that is the layout's last slice column."""
    book, parts, ranges, groups = LabelBook(source.name), [np.empty(0, np.int32)], [], []
    ids: dict[str, list[tuple[pa.Array, pa.DataType]]] = defaultdict(list)
    origin, rows_before, advice = "", 0, "Check that it is the right data."
    for batch in source.batches():
        if batch.origin != origin:
            origin, rows_before = batch.origin, 0
        codes = _label_codes(batch, book) if labelled else np.zeros(len(batch.features), np.int32)
        if problems := _problems(batch, codes, source, spec):
            row = min(problems)
            advice = f"Fix them ({problems[row]}), or choose other columns with --features."
            if not spec.drop_bad_training_rows:
                own_id = (f" ({batch.columns[name][row]})" for name in source.layout.ids[:1])
                raise InputError(
                    f"Row {rows_before + row} of {origin} (counting data rows from 0) cannot be "
                    f"trained on: {problems[row]}{''.join(own_id)}. Fix it, pass "
                    "--drop-bad-training-rows, or choose other columns with --features and --label."
                )
            codes[list(problems)] = -1
        spool.add(batch.features)
        parts.append(codes)
        ranges.append(value_range(batch.features, 2**12))
        for name in (*source.layout.ids, *source.layout.unused_ids):
            ids[name].append(id_values(batch.columns[name], name in batch.untyped))
        if spec.group_column:
            groups.append(slice_values(batch.columns[source.layout.slices[-1]], spec.group_column))
        rows_before += len(codes)
    codes = np.concatenate(parts)
    if codes.max(initial=-1) < 0:
        raise InputError(f"There are no usable rows in {source.name}. {advice}")
    id_table = pa.table({name: _whole_column(name, own) for name, own in ids.items()})
    may_leak = spec.holds_out_rows and not spec.group
    return TrainingInput(
        codes,
        book.labels(),
        id_table.select(source.layout.ids) if source.layout.ids else None,
        _group_numbers(groups) if groups else None,
        widest_range(ranges),
        [name for name in ids if may_leak and not is_unnamed(name) and _repeats(id_table[name])],
    )


def _label_codes(batch: Batch, book: LabelBook) -> Array:
    if batch.labels is None:
        raise InputError(
            f"There are no labels in {batch.origin}. Give them with --train-labels, or in "
            "Python as a (features, labels) pair."
        )
    return book.encode(batch.labels, untyped=None in batch.untyped)


def _problems(batch: Batch, codes: Array, source: Source, spec: JobSpec) -> dict[int, str]:
    where = f" in column {source.layout.label!r}" if source.layout.label else ""
    problems = dict.fromkeys(np.flatnonzero(codes < 0).tolist(), f"no label{where}")
    if "cosine" in spec.metrics and "none" in spec.scalings and not spec.encoder:
        problems |= dict.fromkeys(zero_rows(batch.features).tolist(), NO_DIRECTION)
    return problems | batch.problems


def _whole_column(name: str, parts: list[tuple[pa.Array, pa.DataType]]) -> pa.Array:
    kind = common_type(kind for _, kind in parts)
    return pa.concat_arrays([cast_ids(column, kind, name) for column, _ in parts])


def _by_value(text: str) -> object:
    value = numeric_value(text)
    return text if value is None else value


def _group_numbers(parts: list[pa.Array]) -> Array:
    """Equal numbers are one group, however each file spells them. A row with no value is alone."""
    encoded, known = pa.concat_arrays(parts).dictionary_encode(), dict[object, int]()
    merged = [
        -1 if text == "nan" else known.setdefault(_by_value(text), len(known))
        for text in encoded.dictionary.to_pylist()
    ]
    numbers: Array = np.array([*merged, -1], np.int32)[to_numpy(encoded.indices, -1)]
    alone = numbers < 0
    numbers[alone] = len(known) + np.arange(np.count_nonzero(alone))
    return numbers


def _repeats(ids: pa.ChunkedArray) -> bool:
    comparable = not pa.types.is_nested(ids.type) and ids.null_count < len(ids)
    return comparable and pc.count_distinct(ids).as_py() < len(ids) - ids.null_count
