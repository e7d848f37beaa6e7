"""Each stage of a first KNN run on one core, beside what the machine can do.

python -m benchmarks.stages
"""

import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xxhash
from threadpoolctl import threadpool_limits

import shardscore
from benchmarks.common import Data, best, embeddings, mnist, print_row
from shardscore.workers.models.knn import index
from shardscore.workers.models.knn.screens import flat

SPENT = Counter[str]()


def clock(module: Any, name: str, work: Callable[..., float] = lambda *_: 0) -> None:
    """Add up the seconds spent in a function, and the work that its arguments show."""
    function = getattr(module, name)

    def clocked(*given: Any, **options: Any) -> Any:
        started, before, work_before = time.perf_counter(), SPENT.copy(), work(*given)
        result = function(*given, **options)
        if module is index:  # The planner's trials are not part of the search.
            SPENT.clear()
            SPENT.update(before)
        SPENT[name] += time.perf_counter() - started
        SPENT[f"{name} work"] += work(*given) - work_before
        SPENT["width"] = getattr(result, "width", SPENT["width"])
        return result

    setattr(module, name, clocked)


def write_and_hash(data: Data) -> None:
    with tempfile.TemporaryFile(dir=".") as file:
        for rows in (data.train, data.test):
            xxhash.xxh3_128(rows.data), file.write(rows.data)
        os.fsync(file.fileno())


def stages(title: str, data: Data, **options: Any) -> None:
    for _ in range(2):
        SPENT.clear()
        with tempfile.TemporaryDirectory(dir=".") as store:
            run = partial(shardscore.run, data[:2], data[2:], store=store, shard_rows=10**6)
            timings = run(**options).report["timings"]
    square, rows = np.ones((2000, 2000), np.float32), len(data.train)
    products_a_second = 2000**3 / best(lambda: square @ square)
    bytes_a_second = data.train.nbytes / best(lambda: data.train.view(np.int64).max())
    width, measured = SPENT["width"], SPENT["settle work"]
    limits = {
        "hash and store": (timings["submit_seconds"], best(partial(write_and_hash, data))),
        "choose the sketch": (SPENT["plan_sketch"], "–"),
        f"build {width}-byte sketches": (SPENT["pack"], data.train.nbytes / bytes_a_second),
        "screen": (SPENT["scan"], rows * len(data.test) * width / products_a_second / 4),
        f"measure {measured / len(data.test):.0f} rows a query": (
            SPENT["settle"],
            measured * data.train[0].nbytes / bytes_a_second,
        ),
    }
    rest = timings["total_seconds"] - sum(seconds for seconds, _ in limits.values())
    for stage, figures in (limits | {"check, vote, reduce": (rest, "–")}).items():
        print_row(title, stage, *figures)


if __name__ == "__main__":
    os.environ["SHARDSCORE_THREADS"] = "1"
    threadpool_limits(1)
    clock(index, "plan_sketch"), clock(flat, "pack"), clock(flat, "scan")
    clock(flat, "settle", lambda space, probes, *_: int(probes.measured.sum()))
    print_row("work", "stage", "s", "limit s")
    stages("MNIST L2", mnist())
    stages("MNIST L1", mnist(), metric="l1")
    stages("embeddings, k=20", embeddings(), metric="cosine", k=20)
