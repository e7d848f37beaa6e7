"""Arrow's own files: Feather, and the streams that Hugging Face saves."""

from collections.abc import Generator
from typing import Any

import pyarrow as pa

from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.formats.tables import Table, typed_table
from shardscore.storage.readers.source import Request


def arrow_table(file: InputFile, request: Request) -> Table:
    is_stream = not file.head.startswith(b"ARROW1")

    def open_reader(source: Any) -> Any:
        return pa.ipc.open_stream(source) if is_stream else pa.ipc.open_file(source)

    def batches(columns: list[str] | None, rows: int) -> Generator[pa.RecordBatch, None, None]:
        with file.for_arrow() as source:
            reader = open_reader(source)
            for batch in (
                reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            ):
                batch.validate(full=True)
                yield batch.select(columns) if columns else batch

    with file.for_arrow() as source:
        schema = open_reader(source).schema
    table = typed_table(file.name, schema, batches, request.decimal)
    table.obstacle = "an Arrow file does not say where its rows lie"
    return table
