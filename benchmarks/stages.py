"""Each stage of a first KNN run on one core, beside what the machine can do.

    python -m benchmarks.stages

The limits: reading the rows once in sequence, and projecting them at BLAS's float32 rate; comparing
bytes at four times that rate; and one hash, write and fsync of the training set.
"""

import os
import tempfile
import time
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import xxhash
from threadpoolctl import threadpool_limits

import shardscore
from benchmarks.common import Data, best, print_row
from benchmarks.knn_cases import CASES, new_store_and_cache
from shardscore.models.knn import index
from shardscore.models.knn.screens import cascade, tiles
from shardscore.models.knn.screens.microkernel import TILE

NAMES = "MNIST, L2", "MNIST, L1", "CNN features, cosine, k=20", "embeddings, cosine, k=20"
SPENT = Counter[str]()
BUILT: list[cascade.Cascade] = []


def clock(owner: Any, name: str) -> None:
    """Add up the seconds spent in a function."""
    function = getattr(owner, name)

    def clocked(*given: Any, **options: Any) -> Any:
        started, before = time.perf_counter(), SPENT.copy()
        result = function(*given, **options)
        if owner is index:  # The planner's trials are not part of the search.
            SPENT.clear()
            SPENT.update(before)
        if isinstance(given[0], cascade.OrderedCascade):
            BUILT.append(given[0])
        SPENT[name] += time.perf_counter() - started
        return result

    setattr(owner, name, clocked)


def write_and_hash(data: Data) -> None:
    with tempfile.TemporaryFile(dir=".") as file:
        xxhash.xxh3_128(data.train.data), file.write(data.train.data)
        os.fsync(file.fileno())


def stages(title: str, products_a_second: float) -> None:
    case = CASES[title]
    data = case.make()
    for _ in range(2):
        SPENT.clear()
        with new_store_and_cache() as store:
            run = partial(shardscore.run, data[:2], data[2:], store=store)
            started = time.perf_counter()
            run(k=case.k, metric=case.metric)
            total = time.perf_counter() - started
    reading = best(lambda: data.train.view(np.int64).max())
    work, queries, sketch = BUILT[-1].work, len(data.test), BUILT[-1].sketch
    widths = np.diff(sketch.offsets).tolist()
    compared = sum(work[str(width)] * width * TILE for width in widths)
    projected = sum(
        level.projection.size for level in sketch.levels if level.projection is not None
    )
    pairs = queries * len(data.train) / TILE
    levels = ", ".join(f"{work[str(width)] / pairs:.0%} at {width} bytes" for width in widths)
    measured, projecting = work["rows measured"], projected / products_a_second
    searching = SPENT["search"] - SPENT["run"] - SPENT["refine_candidates"]
    rows = {
        "choose the levels": (SPENT["plan_cascade"], "–"),
        "build the index": (SPENT["build_cascade"], reading + projecting * len(data.train)),
        "sketch and order the queries": (searching, projecting * queries or "–"),
        f"screen tiles: {levels}": (SPENT["run"], compared / products_a_second / 4),
        f"measure {measured / queries:.0f} rows a query": (
            SPENT["refine_candidates"],
            reading * measured / len(data.train),
        ),
    }
    rest = total - sum(seconds for seconds, _ in rows.values())
    rows["hash, store, vote, reduce"] = rest, best(partial(write_and_hash, data), 2)
    for stage, figures in rows.items():
        print_row(title, stage, *figures)


if __name__ == "__main__":
    os.environ["SHARDSCORE_THREADS"] = "1"
    threadpool_limits(1)
    clock(index, "plan_cascade"), clock(index, "build_cascade"), clock(cascade.Cascade, "search")
    clock(tiles.TileScan, "run"), clock(cascade, "refine_candidates")
    square = np.ones((2000, 2000), np.float32)
    rate = 2000**3 / best(lambda: square @ square)
    print_row("work", "stage", "s", "limit s")
    print_row(*["---"] * 4)
    for name in NAMES:
        stages(name, rate)
