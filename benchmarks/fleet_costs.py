"""What a small fleet costs and gains, with each worker pinned to a core.

python -m benchmarks.fleet_costs [PART ...]
"""

import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import shardscore
from benchmarks.common import Data, best, mnist, normal, print_row, timed
from shardscore.jobs.job import Job
from shardscore.storage import open_store
from shardscore.workers.broker import Broker
from shardscore.workers.cluster.reconcile import reconcile
from tests.harness import Cluster, blobs

CORES = sorted(os.sched_getaffinity(0))[:2]


@contextmanager
def pinned(workers: int) -> Iterator[Cluster]:
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        Cluster(os.path.abspath(folder)) as cluster,
    ):
        for core in CORES[:workers]:
            cluster.fleet(1, prefix=["taskset", "-c", core])
        yield cluster


def score(cluster: Cluster, data: Data, **options: Any) -> shardscore.Result:
    return cluster.submit(train=data[:2], test=data[2:], **options).wait()


def overheads() -> None:
    with pinned(1) as cluster:
        times = [timed(lambda: cluster.submit(**blobs()).wait())[0] for _ in range(10)]
        print_row("one-shard job, submit to result", f"{statistics.median(times):.3f} s")
        timings = cluster.submit(**blobs(test=1000), shard_rows=1).wait().report["timings"]
        for stage in ("submit", "score", "reduce", "total"):
            print_row(
                f"each of 1,000 one-row shards: {stage}", f"{timings[f'{stage}_seconds']:.2f} ms"
            )
        before = cluster.redis.info("all")
        large = cluster.submit(**blobs(test=10_000), shard_rows=1)
        seconds = timed(lambda: cluster.submit(**blobs()).wait())[0]
        print_row("one-shard job behind 10,000 shards", f"{seconds:.3f} s")
        large.wait()
        after = cluster.redis.info("all")
        commands, *cpu = (
            (after[name] - before[name]) / 10_000
            for name in ("total_commands_processed", "used_cpu_sys", "used_cpu_user")
        )
        print_row("Redis, for each shard", f"{commands:.0f} commands, {sum(cpu) * 1e3:.2f} ms")


def reconciling() -> None:
    with pinned(0) as cluster:
        broker = Broker(cluster.url, open_store(cluster.store))
        for shards in (100, 10_000):
            job = Job(broker.store, cluster.submit(**blobs(test=shards), shard_rows=1).job_id)
            seconds = best(partial(reconcile, broker, [job], at_once=True), 5)
            print_row(f"reconciling a job of {shards:,} shards", f"{seconds * 1e3:.1f} ms")


def scaling() -> None:
    data, times = normal(100_000, 128, 60_000), []
    for workers in (1, 2):
        with pinned(workers) as cluster:
            times.append(best(partial(score, cluster, data, shard_rows=1000)))
    print_row(
        "two pinned workers against one",
        f"{times[0]:.2f} s / {times[1]:.2f} s = {times[0] / times[1]:.2f}x",
    )


def fit_peer(rows: Any, labels: Any) -> Any:
    from sklearnex.neighbors import KNeighborsClassifier

    return KNeighborsClassifier(algorithm="brute", n_jobs=1).fit(
        rows.astype(np.float32), labels.tolist()
    )


def against_dask() -> None:
    """Dask's workers hold a fitted model already, and are sent only the test rows."""
    from dask.distributed import Client

    data = mnist()
    with pinned(2) as cluster:
        ours = best(partial(score, cluster, data))
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with Client(n_workers=2, threads_per_worker=1, **options) as client:
        rows = client.scatter(data.train, broadcast=True)
        models = [
            client.submit(fit_peer, rows, data.train_labels, workers=[worker], pure=False)
            for worker in client.nthreads()
        ]

        def predict() -> None:
            halves = np.array_split(data.test, 2)
            parts = [
                client.submit(lambda m, x: m.predict(x.astype(np.float32)), *pair, pure=False)
                for pair in zip(models, halves, strict=True)
            ]
            assert np.mean(np.concatenate(client.gather(parts)) == data.test_labels) == 0.9688

        theirs = best(predict)
    print_row(
        "MNIST L2: Dask with scikit-learn-intelex against two workers",
        f"{theirs:.2f} s / {ours:.2f} s = {theirs / ours:.1f}x",
    )


if __name__ == "__main__":
    for part in (overheads, reconciling, scaling, against_dask):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
