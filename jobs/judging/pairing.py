"""Finding the rows that two jobs share. Rows pair only where they can be shown to be the same.

So that memory does not grow with the jobs, rows are paired a part at a time. To pair them by id,
each job's are first dealt by their keys into a few temporary files.
"""

import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import xxhash

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.jobs.kinds import kind_of
from shardscore.jobs.labels import match_classes
from shardscore.jobs.results import Results, prediction_column
from shardscore.jobs.shard import cast_ids, id_column
from shardscore.jobs.spec import Group
from shardscore.storage.columns import single_chunk, to_arrow, to_numpy

FLIPS_KEPT = 1000
_ROWS_AT_ONCE = 2**19
_ROWS_IN_A_RUN = 2**15  # They stay in the processor's cache.
_VERDICT = np.dtype([("key", "u8"), ("row", "i8"), ("truth", "i4"), ("prediction", "i4")])
"""`truth` is -1 for a row without a label, and `prediction` for one that was rejected."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)

Keys = Callable[[pa.Table], Array]


class Verdicts:
    """A job's labelled and rejected rows."""

    def __init__(self, results: Results) -> None:
        self.results = results
        job_id = results.job.id
        if prediction_column(0) not in results.facts.columns:
            raise InputError(f"Job {job_id} has no predictions, so it cannot be compared.")
        self.ids = pa.ipc.read_schema(pa.py_buffer(results.facts.id_schema))
        size = len(results.classes) + 1
        self.rows_of_class, self.right_of_class = np.zeros((2, size), np.int64)
        """The last entry is for the rejected rows that have no label."""
        self._offsets = {f.name: set[int]() for f in self.ids if pa.types.is_integer(f.type)}
        for table, verdicts in self:
            truth = verdicts["truth"] % size
            self.rows_of_class += np.bincount(truth, minlength=size)
            self.right_of_class += np.bincount(truth[_are_right(verdicts)], minlength=size)
            for name, offsets in self._offsets.items():
                if len(offsets) < 2:
                    gaps = to_numpy(self.id_values(table, name)).astype(np.int64) - verdicts["row"]
                    offsets |= {int(gaps.min()), int(gaps.max())}
        if not self.rows_of_class[:-1].any():
            raise InputError(f"Job {job_id} has no labelled rows, so it cannot be compared.")
        self.counts = int(self.right_of_class.sum()), int(self.rows_of_class.sum())
        """The rows that are right, and all the rows."""

    def __iter__(self) -> Iterator[tuple[pa.Table, Array]]:
        """Those rows of each result, and their verdicts."""
        for result in self.results:
            table = result.table
            verdicts = np.zeros(len(result.table), _VERDICT)
            verdicts["row"] = to_numpy(table["row"])
            verdicts["truth"] = self.results.true_classes(result)
            verdicts["prediction"] = to_numpy(table[prediction_column(0)])
            if "reason" in table.column_names:
                verdicts["prediction"][to_numpy(table["reason"].is_valid())] = -1
            judged = (verdicts["truth"] >= 0) | (verdicts["prediction"] < 0)
            if judged.all():
                yield table, verdicts
            elif judged.any():
                yield table.filter(to_arrow(judged)), verdicts[judged]

    def id_values(self, table: pa.Table, name: str) -> pa.Array:
        column = table[id_column(self.ids.names.index(name))]
        return single_chunk(cast_ids(column, self.ids.field(name).type, name))

    def only_counts_rows(self, name: str) -> bool:
        """Whether an id column is 0, 1, 2, ... or 1, 2, 3, ..., as any other file's may be."""
        return self._offsets.get(name) in ({0}, {1})


def _are_right(verdicts: Array) -> Array:
    return np.asarray((verdicts["truth"] == verdicts["prediction"]) & (verdicts["truth"] >= 0))


@dataclass
class Pairs:
    by: str
    rows: int = 0
    lost: int = 0
    gained: int = 0
    labels_agree: bool = True
    flips: Array = field(default_factory=lambda: np.empty((0, 2), _VERDICT))
    """Both verdicts on the first rows that only one job got right."""


def pair_rows(a: Verdicts, b: Verdicts) -> Pairs | None:
    same_rows = _scored_the_same_rows(a.results, b.results)
    if a.results.job.spec.id and b.results.job.spec.id:
        # The user has named the ids, so they are believed.
        by_id = _pair_by_ids(a, b, a.ids.names, b.ids.names)
    else:
        by_id = _pair_by_found_ids(a, b, same_rows=same_rows)
    if by_id or not same_rows:
        return by_id
    return _pair("position", a, b, zip(_in_runs(a), _in_runs(b), strict=False))


def _scored_the_same_rows(a: Results, b: Results) -> bool:
    """A job on ready-made predictions has no features, so its labels are all there is to go by."""
    have_features = all(Group.FEATURES in kind_of(side.job.spec).groups for side in (a, b))
    same_features = a.facts.features_hash == b.facts.features_hash
    return a.facts.labels_hash == b.facts.labels_hash and (same_features or not have_features)


def _pair_by_found_ids(a: Verdicts, b: Verdicts, *, same_rows: bool) -> Pairs | None:
    """By the id columns that both jobs have, if no pair then has two different labels."""
    names = [name for name in a.ids.names if name in b.ids.names]
    if not same_rows:
        names = [n for n in names if not (a.only_counts_rows(n) and b.only_counts_rows(n))]
    # An index that was reset can stand beside the real id, so each column is also tried alone.
    choices = [names, *([name] for name in names)] if len(names) > 1 else [names]
    candidates = (_pair_by_ids(a, b, chosen, chosen) for chosen in choices)
    found = [pairs for pairs in candidates if pairs and pairs.labels_agree]
    return max(found, key=lambda pairs: pairs.rows, default=None)


def _pair_by_ids(a: Verdicts, b: Verdicts, in_a: list[str], in_b: list[str]) -> Pairs | None:
    kinds = [side.ids.field(name).type for side, names in ((a, in_a), (b, in_b)) for name in names]
    if not (in_a and in_b) or any(map(pa.types.is_nested, kinds)) or pa.null() in kinds:
        return None
    as_integers = all(map(pa.types.is_integer, kinds))

    def keys(side: Verdicts, names: list[str], table: pa.Table) -> Array:
        """A 64-bit hash, which no two of even 100 million ids are likely to share."""
        hashes = np.zeros(len(table), np.uint64)
        for column in (side.id_values(table, name) for name in names):
            if column.null_count:
                raise _NoKeyError
            hashes = (hashes ^ hashes >> 32) * _MIXER + _hashes(column, as_integers=as_integers)
        return hashes

    count = min(256, 1 + max(a.counts[1], b.counts[1]) // _ROWS_AT_ONCE)
    ours = _dealt(a, partial(keys, a, in_a), count)
    theirs = _dealt(b, partial(keys, b, in_b), count)
    with suppress(_NoKeyError):
        return _pair("id", a, b, zip(ours, theirs, strict=True))
    return None


class _NoKeyError(Exception):
    """Some ids are missing or repeat, so they do not tell a job's rows apart."""


def _hashes(column: pa.Array, *, as_integers: bool) -> Array:
    if as_integers:
        return to_numpy(column).astype(np.uint64)
    cells = column if "binary" in str(column.type) else column.cast(pa.string()).cast(pa.binary())
    return np.fromiter(map(xxhash.xxh3_64_intdigest, cells.to_pylist()), np.uint64, len(column))


def _pair(by: str, a: Verdicts, b: Verdicts, parts: Iterator[tuple[Array, Array]]) -> Pairs | None:
    """Each of `parts` has both jobs' verdicts for some keys. None if no key is in both jobs."""
    pairs = Pairs(by)
    class_in_a = np.array([*match_classes(b.results.classes, a.results.classes)[0], -1])
    for ours, theirs in parts:
        if not np.array_equal(ours["key"], theirs["key"]):
            _, in_a, in_b = np.intersect1d(ours["key"], theirs["key"], True, return_indices=True)
            ours = ours.take(in_a)
            theirs = theirs.take(in_b)
        was_right, is_right = _are_right(ours), _are_right(theirs)
        pairs.rows += len(ours)
        pairs.lost += int(np.count_nonzero(was_right & ~is_right))
        pairs.gained += int(np.count_nonzero(is_right & ~was_right))
        truth_a = ours["truth"]
        truth_b = class_in_a[theirs["truth"]]
        pairs.labels_agree &= bool(((truth_a == truth_b) | (truth_a < 0) | (truth_b < 0)).all())
        flipped = was_right != is_right
        flips = np.vstack([pairs.flips, np.column_stack([ours[flipped], theirs[flipped]])])
        pairs.flips = flips[np.argsort(flips["row"][:, 1])[:FLIPS_KEPT]]
    return pairs if pairs.rows else None


def _in_runs(side: Verdicts) -> Iterator[Array]:
    """A job's verdicts for one run of the input's rows after another, keyed by their rows."""
    held: list[Array] = []
    stop = _ROWS_IN_A_RUN
    for _, verdicts in side:
        verdicts["key"] = verdicts["row"]
        while verdicts["row"][-1] >= stop:
            cut = bisect_left(verdicts["row"], stop)
            yield _joined([*held, verdicts[:cut]])
            held = []
            verdicts = verdicts[cut:]
            stop += _ROWS_IN_A_RUN
        held.append(verdicts)
    yield _joined(held)


def _joined(parts: list[Array]) -> Array:
    """As bytes, since NumPy would copy a field at a time."""
    return np.frombuffer(b"".join(part.data for part in parts), _VERDICT)


def _dealt(side: Verdicts, keys_of: Keys, count: int) -> Iterator[Array]:
    """A job's verdicts in so many parts. Equal keys fall into the same part in any job."""
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(count)]
        for table, verdicts in side:
            verdicts["key"] = keys_of(table)
            parts = ((verdicts["key"] * _MIXER >> 40) % count).astype(np.uint8)
            ordered = verdicts.take(np.argsort(parts, kind="stable"))
            ends = np.bincount(parts, minlength=count).cumsum()
            for file, part in zip(files, np.split(ordered, ends), strict=False):
                file.write(part.data)
        for file in files:
            file.seek(0)
            verdicts = np.fromfile(file, _VERDICT)
            if not np.diff(np.sort(verdicts["key"])).all():
                raise _NoKeyError
            yield verdicts
