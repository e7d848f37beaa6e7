"""Submit each format as a test set, beside its library's time to read it. The goal is at most
1.5 times that, plus 0.5 s.

python -m benchmarks.formats
"""

import gzip
import io
import struct
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.json
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.common import best, embeddings, mnist, print_row, table
from shardscore.jobs.submit.submit import submit
from shardscore.storage import open_store

Case = tuple[str, Callable[[str], Any], Callable[[str], Any]]
"""A file's name, what writes it, and its library's reader."""


def png(row: Any) -> bytes:
    Image.fromarray(row.reshape(28, 28)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def read_pictures(path: str) -> Any:
    cells = pq.read_table(path)["image"].to_pylist()
    return [np.asarray(Image.open(io.BytesIO(cell["bytes"]))) for cell in cells]


def read_german(path: str) -> Any:
    marks = pa.csv.ParseOptions(delimiter=";"), pa.csv.ConvertOptions(decimal_point=",")
    return pa.csv.read_csv(path, None, *marks)


def cases(name: str, rows: Any, labels: Any) -> Iterator[Case]:
    frame = pd.DataFrame(rows).add_prefix("x").assign(label=labels)
    columns = pa.Table.from_pandas(frame)
    vectors = pa.table({"x": list(rows), "label": labels})
    to_csv = partial(pa.csv.write_csv, columns)
    yield "columns.parquet", partial(pq.write_table, columns), pq.read_table
    yield "lists.parquet", partial(pq.write_table, vectors), pq.read_table
    yield "columns.feather", partial(pa.feather.write_feather, columns), pa.feather.read_table
    yield "plain.csv", to_csv, pa.csv.read_csv
    yield (
        "packed.csv.gz",
        lambda p: Path(p).write_bytes(gzip.compress(Path("plain.csv").read_bytes(), 1)),
        pa.csv.read_csv,
    )
    german = bytes.maketrans(b",.", b";,")
    yield (
        "german.csv",
        lambda p: Path(p).write_bytes(Path("plain.csv").read_bytes().translate(german)),
        read_german,
    )
    yield (
        "lists.jsonl",
        partial(vectors.to_pandas().to_json, orient="records", lines=True),
        pa.json.read_json,
    )
    yield "rows.npy", partial(np.save, arr=rows), np.load
    yield "rows.npz", partial(np.savez_compressed, x=rows), lambda path: np.load(path)["x"]
    if name == "MNIST":
        content = gzip.compress(struct.pack(">4I", 2051, len(rows), 28, 28) + rows.tobytes(), 1)
        yield (
            "idx.gz",
            lambda p: Path(p).write_bytes(content),
            lambda p: gzip.decompress(Path(p).read_bytes()),
        )
        pictures = pa.table({"image": [{"bytes": png(row)} for row in rows], "label": labels})
        yield "pictures.parquet", partial(pq.write_table, pictures), read_pictures


if __name__ == "__main__":
    print_row("data", "file", "library s", "submit s", "allowed s")
    for title, data in (
        ("MNIST", mnist()),
        ("embeddings", embeddings()),
        ("2,000,000 x 8", table(2_000_000, 8)),
    ):
        with tempfile.TemporaryDirectory(dir=".") as folder, chdir(folder):
            for file, write, read in cases(title, *data[:2]):
                write(file)
                train = data.train[:99], data.train_labels[:99]
                options = {"train": train, "test": file, "accept": ["many-classes"]}
                theirs = best(partial(read, file))
                ours = best(partial(submit, open_store("store"), options))
                print_row(title, file, theirs, ours, 1.5 * theirs + 0.5)
