"""Giving rows the labels that are kept apart.

They are matched by a key that both sides have, or else by an order that no key belies.
"""

import os
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import product

import pyarrow as pa

from shardscore.errors import InputError
from shardscore.storage.columns import single_chunk
from shardscore.storage.readers.columns import cells
from shardscore.storage.readers.columns.images import holds_paths
from shardscore.storage.readers.columns.names import (
    ColumnNames,
    bare_name,
    is_named_as_id,
    is_unnamed,
)
from shardscore.storage.readers.formats.picture_folder import PATH
from shardscore.storage.readers.label_files import LabelColumn
from shardscore.storage.readers.pictures import is_picture_name
from shardscore.storage.readers.source import Batch, Source
from shardscore.storage.schema import Join, Layout

_MOST_WITNESSES = 4


def possible_keys(layout: Layout) -> list[str]:
    """The ids, and then the other columns that are no feature. A picture's path counts."""
    features = () if layout.image_shape else dict(layout.features)
    spoken_for = {*features, layout.label, *layout.predictions}
    columns = [PATH] if is_picture_folder(layout) else layout.columns
    return [name for name in dict.fromkeys([*layout.ids, *columns]) if name not in spoken_for]


def choose_join(layout: Layout, labels: pa.Table, option: str | None, where: str) -> Join:
    """`labels` has the columns that stand beside the labels in their file."""
    if option == "order":
        return Join()
    if option:
        our_name, _, their_name = option.partition("=")
        ours = ColumnNames("The data", layout.columns).require(our_name, "Check --join.")
        alike = [name for name in labels.column_names if bare_name(name) == bare_name(ours)]
        theirs = ColumnNames(where, labels.column_names).require(
            their_name or next(iter(alike), ours), "Name both columns, as in `--join OURS=THEIRS`."
        )
        return Join((ours, theirs))

    pairs = list(product(possible_keys(layout), dict.fromkeys(labels.column_names)))
    unnamed = [pair for pair in pairs if all(map(is_unnamed, pair))]
    named = [pair for pair in pairs if not any(map(is_unnamed, pair))]
    shared = [(ours, theirs) for ours, theirs in named if bare_name(ours) == bare_name(theirs)]
    # A counter may have been numbered anew after a shuffle, so any other key comes first.
    shared.sort(key=lambda pair: _counts_rows(key_texts(labels[pair[1]][:100])))
    if is_picture_folder(layout):
        shared = sorted(named, key=lambda pair: not holds_paths(single_chunk(labels[pair[1]])))[:1]
    unique = cache(lambda name: is_unique(key_texts(labels[name])))
    if key := next((pair for pair in shared if unique(pair[1])), None):
        return Join(key)
    others = [pair for pair in named if is_named_as_id(pair[1]) or unique(pair[1])]
    return Join(witnesses=(shared or unnamed + others)[:_MOST_WITNESSES])


def is_picture_folder(layout: Layout) -> bool:
    return not layout.named and layout.columns[:1] == [PATH]


def key_texts(column: pa.Array | pa.ChunkedArray) -> list[str]:
    """A missing key is empty. A whole number or a date is spelled alike in any type."""
    values = cells.plain(column).to_pylist()
    spelled = ("" if key is None or key != key else str(key).strip() for key in values)
    return [key.removeprefix("./").removesuffix(".0").removesuffix(" 00:00:00") for key in spelled]


def _counts_rows(keys: list[str]) -> bool:
    return any(keys == [str(first + at) for at in range(len(keys))] for first in (0, 1))


def _stem(key: str) -> str:
    return os.path.splitext(os.path.basename(key))[0] if is_picture_name(key) else key


def is_unique(keys: list[str]) -> bool:
    return len(set(keys) - {""}) == len(keys) - keys.count("") > 0


def spellings(key: str, *, of_pictures: bool) -> Iterator[str]:
    """A picture may be named by its path or its file name, with or without the suffix."""
    names = (key, os.path.basename(key)) if of_pictures else ()
    yield from (key, *(os.path.splitext(name)[0] for name in names), *names[1:])
    yield key.lstrip("0") or key[-1:]


def check_order(
    ours: list[str],
    theirs: list[str],
    pair: tuple[str, str],
    layout: Layout,
    every: set[str],
    where: str,
) -> None:
    """Raise if the keys of rows that are matched in order differ."""
    differing = [key for key, other in zip(map(_stem, ours), theirs, strict=False) if key != other]
    is_key = pair[0] in layout.ids and (is_named_as_id(pair[1]) or is_unnamed(pair[1]))
    if not differing or not (is_key or 2 * sum(key in every for key in differing) > len(differing)):
        return
    option = shlex.quote(pair[0] if pair[0] == pair[1] else "=".join(pair))
    repeat = ", and some of those repeat" if pair[0] == pair[1] and not is_unnamed(pair[0]) else ""
    raise InputError(
        f"The rows' {pair[0]!r} does not follow the order of {pair[1]!r} in {where}{repeat}. Match "
        f"the labels by them with `--join {option}`, or row by row with `--join order`."
    )


class Labelling:
    def __init__(self, parts: list[LabelColumn], where: str, layout: Layout) -> None:
        self._parts = parts
        self._where = where
        self._layout = layout
        self._join = layout.join or Join()
        self.count = sum(part.rows for part in parts)

    def _their_keys(self, name: str) -> list[str]:
        return key_texts(beside_labels(self._parts)[name])

    @cached_property
    def _places(self) -> dict[str, int]:
        """The place of each key's label. A key may repeat only with the same label."""
        assert self._join.key
        keys = self._their_keys(self._join.key[1])
        places = dict[str, int]()
        for at, key in enumerate(keys):
            first = places.setdefault(key, at)
            if key and first != at and self._labels[first] != self._labels[at]:
                raise InputError(
                    f"{self._where} gives {key!r} two different labels. Keep one, or match the "
                    "labels row by row with `--join order`."
                )
        unpadded = {key.lstrip("0") or "0": at for key, at in places.items() if key[:1] == "0"}
        places.pop("", None)
        return unpadded | places

    @cached_property
    def _labels(self) -> pa.Array:
        return _joined(list(self._chunks(0, self.count)))

    @cached_property
    def _witnesses(self) -> dict[tuple[str, str], tuple[list[str], set[str]]]:
        keys = {pair: list(map(_stem, self._their_keys(pair[1]))) for pair in self._join.witnesses}
        return {pair: (theirs, set(theirs)) for pair, theirs in keys.items()}

    def check_count(self, name: str, rows: int) -> None:
        if self._join.key is None and rows != self.count:
            advice = " If the first is a heading, name it with --label."
            raise InputError(
                f"There are {rows:,} rows in {name} but {self.count:,} in {self._where}. "
                "Give one label for each row."
                + (advice if self._parts[0].untyped and self.count == rows + 1 else "")
            )

    def whole(self, source: Source) -> Source:
        """A source of all the rows, with their labels."""
        if source.rows is not None:
            self.check_count(source.name, source.rows)

        def batches() -> Iterator[Batch]:
            rows = labelled = 0
            for batch in self.label(source.batches(), 0, self.count):
                rows += len(batch.features)
                if batch.labels is not None and len(batch.labels) == len(batch.features):
                    labelled += len(batch.labels) - batch.labels.null_count
                    yield batch
            self.check_count(source.name, rows)
            if self._join.key and not labelled:
                raise InputError(
                    f"No {self._join.key[0]} of {source.name} has a label in {self._where}, whose "
                    f"first is {next(iter(self._places), '')!r}. Check that the two belong "
                    "together, or choose with `--join COLUMN` or `--join order`."
                )

        return replace(source, batches=batches)

    def label(self, batches: Iterator[Batch], start: int, stop: int) -> Iterator[Batch]:
        """Label the batches, which hold the rows from `start` to `stop`."""
        find = self._by_key if self._join.key else self._in_order(start, stop)
        untyped = {None} if all(part.untyped for part in self._parts) else set()
        for batch in batches:
            for pair, (theirs, every) in self._witnesses.items():
                ours = key_texts(batch.columns[pair[0]])
                check_order(
                    ours, theirs[start : start + len(ours)], pair, self._layout, every, self._where
                )
            start += len(batch.features)
            batch.labels = find(batch)
            batch.untyped = (batch.untyped - {None}) | untyped
            yield batch

    def _chunks(self, start: int, stop: int) -> Iterator[pa.Array]:
        for part in self._parts:
            if start < part.rows and stop > 0:
                yield from part.read(max(0, start), min(stop, part.rows))
            start, stop = start - part.rows, stop - part.rows

    def _in_order(self, start: int, stop: int) -> Callable[[Batch], pa.Array]:
        chunks = self._chunks(start, stop)
        held = next(chunks, None)

        def take(batch: Batch) -> pa.Array:
            nonlocal held
            wanted = len(batch.features)
            taken = []
            while wanted and held is not None:
                taken.append(held[:wanted])
                # Looking ahead lets the file's last checks run before its last labels are used.
                held = held[wanted:] if len(held) > wanted else next(chunks, None)
                wanted -= len(taken[-1])
            return _joined(taken)

        return take

    def _by_key(self, batch: Batch) -> pa.Array:
        assert self._join.key
        known = self._places
        of_pictures = is_picture_folder(self._layout)
        places = [
            next(
                (known[name] for name in spellings(key, of_pictures=of_pictures) if name in known),
                None,
            )
            for key in key_texts(batch.columns[self._join.key[0]])
        ]
        return self._labels.take(pa.array(places, pa.int64()))


def beside_labels(parts: list[LabelColumn]) -> pa.Table:
    """The other columns that all the files of labels have."""
    tables = [pa.table({}) if part.others is None else part.others for part in parts]
    names = [n for n in tables[0].column_names if all(t.column_names.count(n) == 1 for t in tables)]
    return pa.table({name: _joined([cells.plain(t[name]) for t in tables]) for name in names})


def _joined(parts: list[pa.Array]) -> pa.Array:
    if len({part.type for part in parts}) > 1:
        parts = [part.cast(pa.string()) for part in parts]
    return single_chunk(pa.chunked_array(parts)) if parts else pa.nulls(0)
