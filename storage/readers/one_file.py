"""The rows of one file or object, of any format."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import msgspec

from shardscore.errors import InputError
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.formats import archives, detect
from shardscore.storage.readers.formats.arrays import Archive, array_source
from shardscore.storage.readers.formats.tables import Table
from shardscore.storage.readers.label_files import array_labels, name_codes
from shardscore.storage.readers.labelling import Labelling
from shardscore.storage.readers.source import (
    Batch,
    Ranges,
    Request,
    Source,
    Span,
    even_spans,
    no_ranges,
)
from shardscore.storage.schema import InputRange

LaterTables = Callable[[Request], Iterator[Table]]


def file_source(
    file: InputFile, request: Request, span: Span | None = None, later: LaterTables | None = None
) -> Source | None:
    """The file's rows, or those of a span, or None if it has none."""
    if (archive := detect.open_arrays(file)) is not None:
        return _archive_source(file, archive, request, span)
    table = detect.open_table(file, request, span)
    source = rows_of_table(table, request, later)
    return source and replace(source, ranges=_ranges(file, table.spans, table.obstacle))


def rows_of_table(
    table: Table, request: Request, later: LaterTables | None = None
) -> Source | None:
    from shardscore.storage.readers.tabular import table_source

    if not len(table.sample):
        return None
    source = table_source(table, request, later)
    source = replace(source, doubts=[*source.doubts, *table.doubts], rows=table.rows)
    if names := table.class_names.get(source.layout.label or ""):
        layout = msgspec.structs.replace(source.layout, label_names=names)
        return replace(source, layout=layout, batches=lambda: with_names(source.batches(), names))
    return source


def with_names(batches: Iterator[Batch], names: list[str]) -> Iterator[Batch]:
    for batch in batches:
        if batch.labels is not None:
            batch.labels = name_codes(batch.labels, names)
        yield batch


def _archive_source(
    file: InputFile, archive: Archive, request: Request, span: Span | None
) -> Source:
    features = archives.feature_key(file.name, archive, request)
    array = archive[features]()
    source = array_source(array, request, span)
    spans = partial(even_spans, array.shape[0])
    source = replace(source, ranges=_ranges(file, spans, array.obstacle))
    if request.separate_labels:
        return source
    if (key := archives.label_key(file.name, archive, request, labels_only=False)) is None:
        return source
    if key == features:
        raise InputError(
            f"The array {key} of {file.name} cannot be both the labels and the features. Save the "
            "features beside it, or name them with --features."
        )
    source = replace(source, labelled=True)
    labelling = Labelling([array_labels(archive[key]())], f"its array {key}", source.layout)
    if span is None:
        return labelling.whole(source)
    return replace(source, batches=lambda: labelling.label(source.batches(), span.start, span.stop))


def _ranges(
    file: InputFile, spans: Callable[[int], list[Span]] | None, obstacle: str | None
) -> Ranges:
    if file.packed:
        return no_ranges(file.name, "it is compressed")
    if obstacle or spans is None:
        return no_ranges(file.name, obstacle or "its format cannot be cut")

    def ranges(wanted: int) -> list[list[InputRange]]:
        shards, first = [], 0
        for span in spans(wanted):
            if span.rows:
                where = {"files": [file.version], "folder": file.root, **span._asdict()}
                shards.append([InputRange(first_row=first, **where)])
            first += span.rows
        return shards

    return ranges
