"""Finding the rows that two jobs share. Rows pair only where they can be shown to be the same."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.jobs.kinds import kind_of
from shardscore.jobs.labels import match_classes
from shardscore.jobs.results.facts import Results
from shardscore.jobs.results.shard_result import prediction_column
from shardscore.jobs.shard import cast_ids, id_column
from shardscore.storage.columns import single_chunk, texts, to_arrow, to_numpy


@dataclass(frozen=True)
class Verdicts:
    """A job's labelled and rejected rows."""

    results: Results
    rows: Array
    truth: Array
    predictions: Array
    """-1 for a rejected row."""
    right: Array
    ids: dict[str, pa.Array]

    @classmethod
    def of(cls, results: Results) -> "Verdicts":
        job_id = results.job.id
        if prediction_column(0) not in results.facts.columns:
            raise InputError(f"Job {job_id} has no predictions, so it cannot be compared.")
        fields = pa.ipc.read_schema(pa.py_buffer(results.facts.id_schema))
        id_parts: dict[str, list[pa.Array]] = {field.name: [] for field in fields}
        class_type, parts = np.min_scalar_type(-1 - len(results.classes)), []
        for result in results:
            table, truth = result.table, results.true_classes(result).astype(class_type)
            predictions = to_numpy(table[prediction_column(0)]).astype(class_type)
            if "reason" in table.column_names:
                predictions[to_numpy(table["reason"].is_valid())] = -1
            judged = np.flatnonzero((truth >= 0) | (predictions < 0))
            rows = to_numpy(table["row"])
            rows = rows[judged].astype(np.min_scalar_type(-1 - int(rows[-1])))
            parts.append((rows, truth[judged], predictions[judged]))
            for at, field in enumerate(fields):
                values = single_chunk(table[id_column(at)]).take(to_arrow(judged))
                id_parts[field.name].append(cast_ids(values, field.type, field.name))
        rows, truth, predictions = (np.concatenate(column) for column in zip(*parts, strict=True))
        if not (truth >= 0).any():
            raise InputError(f"Job {job_id} has no labelled rows, so it cannot be compared.")
        ids = {name: pa.concat_arrays(values) for name, values in id_parts.items()}
        return cls(results, rows, truth, predictions, (truth == predictions) & (truth >= 0), ids)

    @property
    def counts(self) -> tuple[int, int]:
        """The rows that are right, and all the rows."""
        return int(np.count_nonzero(self.right)), len(self.right)

    def only_counts_rows(self, name: str) -> bool:
        """Whether an id column is 0, 1, 2, ... or 1, 2, 3, ..., as any other file's may be."""
        if not pa.types.is_integer(self.ids[name].type):
            return False
        offsets = to_numpy(self.ids[name]).astype(np.int64) - self.rows
        return bool(offsets[0] in (0, 1) and (offsets == offsets[0]).all())


class Pairs(NamedTuple):
    by: str
    in_a: Any
    in_b: Any
    """The paired rows' places in each job: an array, or a slice for all of them in order."""


def pair_rows(a: Verdicts, b: Verdicts) -> Pairs | None:
    same_rows = _scored_the_same_rows(a.results, b.results)
    if a.results.job.spec.id and b.results.job.spec.id:
        # The user has named the ids, so they are believed.
        by_id = _pair_by_keys(list(a.ids.values()), list(b.ids.values()))
    else:
        by_id = _pair_by_found_ids(a, b, same_rows=same_rows)
    if by_id or not same_rows:
        return by_id
    if np.array_equal(a.rows, b.rows):
        return Pairs("position", slice(None), slice(None))
    _, in_a, in_b = np.intersect1d(a.rows, b.rows, assume_unique=True, return_indices=True)
    return Pairs("position", in_a, in_b) if len(in_a) else None


def _scored_the_same_rows(a: Results, b: Results) -> bool:
    """A job on ready-made predictions has no features, so its labels are all there is to go by."""
    have_features = all(kind_of(side.job.spec).reads_features for side in (a, b))
    same_features = a.facts.features_hash == b.facts.features_hash
    return a.facts.labels_hash == b.facts.labels_hash and (same_features or not have_features)


def _pair_by_found_ids(a: Verdicts, b: Verdicts, *, same_rows: bool) -> Pairs | None:
    """By the id columns that both jobs have, if no pair then has two different labels."""
    names = [name for name in a.ids if name in b.ids]
    if not same_rows:
        names = [n for n in names if not (a.only_counts_rows(n) and b.only_counts_rows(n))]
    # An index that was reset can stand beside the real id, so each column is also tried alone.
    choices = [names, *([name] for name in names)] if len(names) > 1 else [names]
    candidates = (_pair_by_keys([a.ids[n] for n in c], [b.ids[n] for n in c]) for c in choices)
    found = [pairs for pairs in candidates if pairs and _labels_agree(a, b, pairs)]
    return max(found, key=lambda pairs: len(a.rows[pairs.in_a]), default=None)


def _labels_agree(a: Verdicts, b: Verdicts, pairs: Pairs) -> bool:
    places, _ = match_classes(b.results.classes, a.results.classes)
    truth_a, truth_b = a.truth[pairs.in_a], np.array([*places, -1], np.int32)[b.truth[pairs.in_b]]
    return bool(((truth_a == truth_b) | (truth_a < 0) | (truth_b < 0)).all())


def _pair_by_keys(columns_a: list[pa.Array], columns_b: list[pa.Array]) -> Pairs | None:
    """None unless the columns tell each job's rows apart, and some keys are in both jobs."""
    kinds = [column.type for column in (*columns_a, *columns_b)]
    if not (columns_a and columns_b):
        return None
    if any(pa.types.is_nested(kind) or pa.types.is_null(kind) for kind in kinds):
        return None
    if len(kinds) == 2 and kinds[0] == kinds[1] and pa.types.is_integer(kinds[0]):
        keys_a, keys_b = columns_a[0], columns_b[0]
    else:
        keys_a, keys_b = _joined(columns_a), _joined(columns_b)
    if not _is_unique(keys_a):
        return None
    if keys_a.equals(keys_b):
        return Pairs("id", slice(None), slice(None))
    places = to_numpy(pc.index_in(keys_b, value_set=keys_a), -1)
    shared = np.flatnonzero(places >= 0)
    return Pairs("id", places[shared], shared) if len(shared) and _is_unique(keys_b) else None


def _is_unique(keys: pa.Array) -> bool:
    if pa.types.is_integer(keys.type) and not keys.null_count:  # Sorting beats hashing here.
        ordered = np.sort(to_numpy(keys))
        return bool((ordered[1:] != ordered[:-1]).all())
    return bool(pc.count_distinct(keys).as_py() == len(keys))


def _joined(columns: list[pa.Array]) -> pa.Array:
    """One value of bytes for each row."""
    cells = [part if "binary" in str(part.type) else part.cast(pa.string()) for part in columns]
    separator = texts(["\x1f"]).cast(pa.large_binary())[0]
    return pc.binary_join_element_wise(*(c.cast(pa.large_binary()) for c in cells), separator)
