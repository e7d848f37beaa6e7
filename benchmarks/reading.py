"""The readers alone, beside a plain script, and the time to list a file's ranges.

python -m benchmarks.reading FOLDER    # makes about 2 GB of files there, once
"""

import sys
from contextlib import chdir
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.common import best, print_row
from shardscore.jobs.stages import staged
from shardscore.storage.readers import Request, open_source

ROWS, WIDTH = 200_000, 512
PICTURES = {
    "28x28.png": (6000, (28, 28), None),
    "64x64x3.png": (2000, (64, 64, 3), None),
    "224x224x3.jpg": (800, (224, 224, 3), None),
    "1200x1600x3.jpg": (60, (1200, 1600, 3), (224, 224)),
}
"""For each folder: how many pictures, their shape, and the size that they are read at."""


def make_files() -> None:
    random = np.random.default_rng(0)
    for folder, (count, shape, _) in PICTURES.items():
        Path(folder).mkdir(exist_ok=True)
        for at in range(count):
            coarse = random.integers(0, 256, (shape[0] // 8, shape[1] // 8, *shape[2:]), np.uint8)
            Image.fromarray(coarse).resize(shape[1::-1]).save(f"{folder}/{at}{folder[-4:]}")
    rows = random.standard_normal((ROWS, WIDTH), np.float32)
    offsets = np.arange(0, rows.size + 1, WIDTH, dtype=np.int32)
    lists = pa.table({"x": pa.ListArray.from_arrays(offsets, rows.ravel())})
    pq.write_table(lists, "one-group.parquet")
    pq.write_table(lists, "groups.parquet", row_group_size=10_000)
    pq.write_table(pa.table({f"x{at}": rows[:, at] for at in range(WIDTH)}), "columns.parquet")
    np.save("rows.npy", rows)


def read(data: Any, size: tuple[int, int] | None = None) -> None:
    for _ in staged(open_source(data, None, Request("test", image_size=size))).batches():
        pass


def list_ranges(path: str) -> None:
    open_source(path, None, Request("test")).ranges(8192)


def plain_script(path: str) -> Any:
    if path.endswith(".npy"):
        return np.load(path)
    table = pq.read_table(path)
    if table.num_columns == 1:
        return table["x"].combine_chunks().flatten().to_numpy().reshape(ROWS, WIDTH)
    return np.column_stack([column.to_numpy() for column in table.columns])


def pillow_loop(folder: str, size: tuple[int, int] | None) -> Any:
    pictures = map(Image.open, sorted(Path(folder).iterdir()))
    if size:
        return np.stack([picture.resize(size, Image.Resampling.BILINEAR) for picture in pictures])
    return np.stack([np.asarray(picture) for picture in pictures])


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(exist_ok=True)
    with chdir(sys.argv[1]):
        if not Path("rows.npy").exists():
            make_files()
        print_row("input", "plain script s", "reader s", "ratio", "listing ranges s")
        for name in ("one-group.parquet", "groups.parquet", "columns.parquet", "rows.npy"):
            theirs, ours = best(partial(plain_script, name)), best(partial(read, name))
            print_row(name, theirs, ours, theirs / ours, best(partial(list_ranges, name)))
        for name, (_, _, size) in PICTURES.items():
            theirs, ours = best(partial(pillow_loop, name, size)), best(partial(read, name, size))
            print_row(name, theirs, ours, theirs / ours, "")
