"""The one path by which users' data is read, streamed in batches."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pyarrow as pa

from shardscore.errors import InputError
from shardscore.storage.readers.columns.cells import label_values
from shardscore.storage.readers.columns.roles import fold
from shardscore.storage.readers.files import InputFile, list_files
from shardscore.storage.readers.formats import tables, tensors
from shardscore.storage.readers.named import fetch_named, is_named
from shardscore.storage.readers.source import Batch, Request, Source
from shardscore.storage.readers.tabular import table_source

__all__ = ["Batch", "Request", "Source", "open_source"]


def open_source(data: Any, labels: Any, request: Request) -> Source:
    """`data` is a path, a table, an array or a (features, labels) pair; `labels` may be None."""
    name = "the training data" if request.role == "train" else "the test data"
    if isinstance(data, tuple):
        if len(data) != 2:
            raise InputError(f"{name.capitalize()} must be a (features, labels) pair.")
        data, labels = data
    if isinstance(data, str) and is_named(data):
        data, own_labels = fetch_named(data)
        labels = own_labels if labels is None else labels
    request = replace(request, separate_labels=labels is not None)
    if isinstance(data, str | os.PathLike):
        source = _files_source(os.fspath(data), request)
    elif tables.is_table(data):
        source = _nonempty(
            _table_source(tables.memory_table(name, data, request.decimal), request), name
        )
    else:
        source = tensors.memory_source(name, data, request)
    if labels is None:
        return source
    if not isinstance(labels, str | os.PathLike):
        return _with_labels(
            source, tensors.labels_from(labels, f"The labels of {name}"), "its labels"
        )
    listing, parts = list_files(os.fspath(labels)), []
    for path in listing.paths:
        with listing.fetch(path) as file:
            parts.append(tensors.read_labels(file, request))
    if len({part.type for part in parts}) > 1:
        parts = [part.cast(pa.string()) for part in parts]
    return _with_labels(source, pa.chunked_array(parts), os.fspath(labels))


def _nonempty(source: Source | None, name: str) -> Source:
    if source is None:
        raise InputError(f"There are no rows in {name}. Check that it is the right data.")
    return source


def _table_source(table: tables.Table, request: Request) -> Source | None:
    return table_source(table, request) if len(table.sample) else None


def _file_source(file: InputFile, request: Request) -> Source | None:
    """The file's rows, or None if it has none. Its first bytes, not its name, give its format."""
    with file.open() as stream:
        magic = stream.read(8)
    if tensors.is_tensor(magic):
        source, labels = tensors.file_source(file, request)
        return source if labels is None else _with_labels(source, labels, "its labels")
    if magic.startswith(b"PAR1"):
        table = tables.parquet_table(file, request.decimal)
    elif magic.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        table = tables.arrow_table(file, request.decimal, stream=magic[0] == 0xFF)
    else:
        table = _text_table(file, request)
    table.partitions = file.partitions
    return _table_source(table, request)


def _text_table(file: InputFile, request: Request) -> tables.Table:
    from shardscore.storage.readers.formats import delimited, json_lines, text

    encoding = request.encoding or text.detect_encoding(file)
    with text.open_lines(file, encoding) as lines:
        start = "".join(lines.block(256).split())[:2]
    if start == "[{":
        raise InputError(f"{file.name} is one JSON array. Write one object to a line (JSON Lines).")
    if start.startswith("{"):
        return json_lines.json_table(file, encoding, request.decimal)
    return delimited.Delimited(file, encoding, request).table


def _files_source(pattern: str, request: Request) -> Source:
    listing, first = list_files(pattern), None
    paths, held = list(listing.paths), ExitStack()
    while paths and first is None:
        held.close()
        first = _file_source(held.enter_context(listing.fetch(paths.pop(0))), request)
    opened = _nonempty(first, pattern)
    layout = opened.layout
    layout.left_out.extend(listing.left_out)
    # Later files follow the first, whose columns were chosen from its own rows.
    rest = replace(request, like=layout, ids=tuple(layout.ids), label=request.label or layout.label)

    def batches() -> Iterator[Batch]:
        yield from opened.batches()
        known = set(map(fold, layout.columns))
        for path in paths:
            with listing.fetch(path) as file:
                if source := _file_source(file, rest):
                    for name in source.layout.columns if source.layout.named else ():
                        note = f"column {name!r} (not in the first file)"
                        if fold(name) not in known and note not in layout.left_out:
                            layout.left_out.append(note)
                    yield from map(_renamer(source, opened), source.batches())
        _ = held  # The first file's download lives as long as the source does.

    return Source(pattern, layout, batches)


def _renamer(source: Source, first: Source) -> Any:
    """Give a file's id and slice columns the spelling that they have in the first file."""
    theirs, ours = (s.layout.ids + s.layout.slices for s in (source, first))
    names = dict(zip(theirs, ours, strict=False))

    def rename(batch: Batch) -> Batch:
        batch.columns = {names[k]: column for k, column in batch.columns.items() if k in names}
        batch.untyped = frozenset(name and names.get(name, name) for name in batch.untyped)
        return batch

    return rename


def _with_labels(source: Source, given: pa.Array, where: str) -> Source:
    labels = label_values(given, where)

    def batches() -> Iterator[Batch]:
        rows = 0
        for batch in source.batches():
            batch.labels = labels.slice(min(rows, len(labels)), len(batch.features))
            rows += len(batch.features)
            if rows <= len(labels):
                yield batch
        if rows != len(labels):
            raise InputError(
                f"There are {rows:,} rows in {source.name} but {len(labels):,} in {where}. "
                "Give one label for each row."
            )

    return replace(source, batches=batches)
