"""Giving rows the labels that are kept apart: by id where both have one, or else in order."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace

import pyarrow as pa

from shardscore.errors import InputError
from shardscore.storage.columns import single_chunk
from shardscore.storage.readers.columns import cells
from shardscore.storage.readers.columns.names import fold
from shardscore.storage.readers.formats.picture_folder import IMAGE, PATH
from shardscore.storage.readers.label_files import LabelColumn
from shardscore.storage.readers.source import Batch, Source
from shardscore.storage.schema import Layout


class Labelling:
    def __init__(self, parts: list[LabelColumn], where: str, layout: Layout) -> None:
        self._parts, self._where = parts, where
        self.count = sum(part.rows for part in parts)
        self._of_pictures = not layout.named and layout.features[0][0] == IMAGE
        self._id, self._places = self._index(layout)

    def _index(self, layout: Layout) -> tuple[str | None, dict[str, int]]:
        """The id column that the labels have too, if any, and the place of each id's label."""
        tables = [part.others for part in self._parts if part.others is not None]
        if len(tables) < len(self._parts):
            return None, {}
        for name in [PATH] if self._of_pictures else layout.ids:
            columns = [self._id_column(table, name) for table in tables]
            if None not in columns:
                ids = [key for column in columns for key in _keys(column)]
                if len(places := {key: at for at, key in enumerate(ids)}) == len(ids):
                    return name, places
                if self._of_pictures:
                    raise InputError(f"{self._where} names a picture twice. Give each one label.")
        return None, {}

    def _id_column(self, table: pa.Table, name: str) -> pa.ChunkedArray | None:
        for found, column in zip(table.column_names, table.columns, strict=True):
            is_index = not found or found.startswith(("Unnamed: ", "__index_level_"))
            if not is_index and (self._of_pictures or fold(found) == fold(name)):
                return column
        return None

    def check_count(self, name: str, rows: int) -> None:
        if self._id is None and rows != self.count:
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
            if self._id and not labelled:
                raise InputError(
                    f"No {self._id} of {source.name} has a label in {self._where}, whose first is "
                    f"{next(iter(self._places), '')!r}. Check that the two belong together."
                )

        return replace(source, batches=batches)

    def label(self, batches: Iterator[Batch], start: int, stop: int) -> Iterator[Batch]:
        """Label the batches, which hold the rows from `start` to `stop`."""
        find = self._by_id() if self._id else self._in_order(start, stop)
        untyped = {None} if all(part.untyped for part in self._parts) else set()
        for batch in batches:
            batch.labels, batch.untyped = find(batch), (batch.untyped - {None}) | untyped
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
            wanted, taken = len(batch.features), []
            while wanted and held is not None:
                taken.append(held[:wanted])
                # Looking ahead lets the file's last checks run before its last labels are used.
                held = held[wanted:] if len(held) > wanted else next(chunks, None)
                wanted -= len(taken[-1])
            return _joined(taken)

        return take

    def _by_id(self) -> Callable[[Batch], pa.Array]:
        labels = _joined(list(self._chunks(0, self.count)))

        def look_up(batch: Batch) -> pa.Array:
            places = [self._place(key) for key in _keys(batch.columns[self._id or ""])]
            return labels.take(pa.array(places, pa.int64()))

        return look_up

    def _place(self, key: str) -> int | None:
        """A picture may be named by its path or its file name, with or without the suffix."""
        spellings = [key]
        if self._of_pictures:
            spellings += [os.path.splitext(key)[0], os.path.basename(key)]
            spellings.append(os.path.splitext(spellings[-1])[0])
        return next((self._places[name] for name in spellings if name in self._places), None)


def _keys(column: pa.Array | pa.ChunkedArray) -> list[str]:
    return [str(key).strip().removeprefix("./") for key in cells.plain(column).to_pylist()]


def _joined(parts: list[pa.Array]) -> pa.Array:
    if len({part.type for part in parts}) > 1:
        parts = [part.cast(pa.string()) for part in parts]
    return single_chunk(pa.chunked_array(parts)) if parts else pa.nulls(0)
