"""How a fleet scales, and how it stands up to churn and outages.

python -m benchmarks.fleet [PART ...]

A model that sleeps lets a small machine run dozens of real workers.
"""

import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import shardscore
from benchmarks.common import mnist, print_row
from shardscore import schedule
from shardscore.jobs.job import Job
from shardscore.jobs.plan import Action, Step
from shardscore.storage import open_store
from tests.harness import COMMAND, Cluster, blobs, family, send, until
from tests.s3_servers import aws_variables, faulty_proxy, s3_server

SHARD_ROWS = 100
SLEEPER = f"""
import time

def model():
    def predict(batch):
        time.sleep(len(batch) / {SHARD_ROWS})
        return batch[:, :4]
    return predict
"""
ALLOWED = "--allow-python", "sleeper"


@contextmanager
def scratch_cluster() -> Iterator[Cluster]:
    with (
        tempfile.TemporaryDirectory(dir=os.getcwd()) as folder,
        chdir(folder),
        Cluster(folder) as cluster,
    ):
        Path("sleeper.py").write_text(SLEEPER)
        yield cluster


def submit_sleeper(cluster: Cluster, shards: int) -> shardscore.JobHandle:
    """A job whose shards take a second each."""
    test = blobs(test=shards * SHARD_ROWS)["test"]
    model = "python:sleeper:model"
    return cluster.submit(test=test, model_from=model, classes=range(4), shard_rows=SHARD_ROWS)


def write_large_files() -> None:
    """2 GB of 512 float32 features to a row, as an array and as Parquet."""
    block = np.random.default_rng(0).standard_normal((10_000, 512), np.float32)
    np.savez("train.npz", block[:2000], np.arange(2000) % 10)
    array = np.lib.format.open_memmap("test.npy", "w+", np.float32, (100 * len(block), 512))
    array.reshape(100, *block.shape)[:] = block
    table = pa.table({"x": pa.FixedSizeListArray.from_arrays(block.ravel(), 512)})
    with pq.ParquetWriter("test.parquet", table.schema, use_dictionary=False) as writer:
        for _ in range(100):
            writer.write_table(table)
    os.sync()


def time_first_shard(cluster: Cluster, *options: str) -> tuple[float, float]:
    """Seconds from starting `shardscore submit` to the first result, and to the command's end."""
    jobs = Path(cluster.store, "jobs")
    earlier, started = set(jobs.glob("*")), time.perf_counter()
    submitter = cluster.spawn([*COMMAND, "submit", "--train", "train.npz", *options])
    first = ended = None
    while first is None or ended is None:
        now = time.perf_counter() - started
        if first is None and any(
            any(job.glob("results/*")) for job in set(jobs.glob("*")) - earlier
        ):
            first = now
            if "--in-place" not in options:
                submitter.terminate()  # The rest of the copy is of no interest.
        if ended is None and submitter.poll() is not None:
            ended = now
            assert first or submitter.returncode == 0, cluster.log()
        time.sleep(0.005)
    shardscore.get_job("latest", **cluster.settings).cancel()
    until(lambda: not any(worker["step"] for worker in cluster.workers()))
    return first, ended


def first_shard() -> None:
    with scratch_cluster() as cluster:
        write_large_files()
        cluster.fleet(2)
        for file in ("test.npy", "test.parquet"):
            for mode in ([], ["--in-place"]):
                runs = [time_first_shard(cluster, "--test", file, *mode) for _ in range(4)][1:]
                first, ended = (statistics.median(times) for times in zip(*runs, strict=True))
                submit = f"submit takes {ended:.2f} s" if mode else ""
                print_row(file, *(mode or ["copied"]), f"first shard after {first:.2f} s", submit)


def busy_workers(workers: int = 32) -> None:
    """Only the model's sleep counts as busy. The first job also has each worker load the model."""
    with scratch_cluster() as cluster:
        cluster.fleet(workers, "--count", workers, *ALLOWED)
        until(is_calm)
        for shards in (10 * workers, 20 * workers):
            report = submit_sleeper(cluster, shards).wait().report
            first = min(span["start"] for span in report["timeline"])
            last = max(span["end"] for span in report["timeline"])
            seconds = report["timings"]["total_seconds"] - first
            print_row(
                f"{len(report['workers'])} workers, {shards} shards of 1 s",
                f"{seconds:.2f} s from the first shard's start to the report",
                f"{shards / workers / seconds:.1%} busy",
                f"{first + seconds - last:.3f} s after the last shard",
            )


def is_calm() -> bool:
    before = processor_seconds()
    time.sleep(1)
    return processor_seconds() - before < 0.5


def processor_seconds() -> float:
    """Of this process and all below it: the fleet, Redis and whoever waits."""
    total = 0.0
    for process in family(os.getpid()):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def print_costs(job: Job, marks: range) -> None:
    """What a shard costs between each two of some shard numbers."""
    before = None
    for mark in marks:
        while not job.has(Step(Action.SCORE, max(0, mark - 1))):
            time.sleep(0.05)
        now = np.array([time.perf_counter(), processor_seconds()])
        if before is not None:
            wall, processor = (now - before) * 1e3 / marks.step
            print_row(
                f"shards to {mark:,}", f"{wall:.2f} ms each", f"{processor:.2f} ms of processor"
            )
        before = now


def many_shards(shards: int = 100_000) -> None:
    with scratch_cluster() as cluster:
        handle = cluster.submit(**blobs(test=shards), shard_rows=1)
        cluster.spawn([*COMMAND, "wait", handle.job_id])
        cluster.fleet(2)
        print_costs(
            Job(open_store(cluster.store), handle.job_id), range(0, shards + 1, shards // 10)
        )
        timings = handle.wait().report["timings"]
        for stage in ("submit", "reduce"):
            print_row(stage, f"{timings[f'{stage}_seconds'] * 1e3 / shards:.2f} ms for each shard")


def shared_parts(copies: int = 20) -> None:
    """For MNIST: what a shard costs one core, and what it costs each part that workers share."""
    data = mnist()
    test = np.tile(data.test, (copies, 1)), np.tile(data.test_labels, copies)
    with scratch_cluster() as cluster:
        fleet = cluster.fleet(1, SHARDSCORE_THREADS="1")
        cluster.submit(train=data[:2], test=data[2:]).wait()
        send(family(fleet.pid), signal.SIGSTOP)  # So that the submitter is timed alone.
        job = cluster.submit(train=data[:2], test=test)
        send(family(fleet.pid), signal.SIGCONT)
        timings, shards = job.wait().report["timings"], job.status()["shards"]["total"]
        print_row("shards", shards, f"{len(test[0]) / shards:.0f} rows each")
        for stage in ("submit", "score", "reduce"):
            print_row(stage, f"{timings[f'{stage}_seconds'] * 1e3 / shards:.2f} ms for each shard")


def churn(workers: int = 4, shards: int = 200) -> None:
    """Every 20 s the whole fleet is killed without warning, and another is started."""
    with scratch_cluster() as cluster:
        job, fleets, started = submit_sleeper(cluster, shards), 0, time.monotonic()
        while job.status()["state"] in ("queued", "running"):
            fleet = cluster.spawn([*COMMAND, "worker", "--count", workers, *ALLOWED])
            fleets += 1
            with suppress(TimeoutError):
                job.wait(timeout=20)
            send(family(fleet.pid), signal.SIGKILL)
        assert job.result().predictions["row"].to_pylist() == list(range(shards * SHARD_ROWS))
        print_row(
            f"{shards} shards of 1 s on {workers} workers, all killed every 20 s",
            f"finished in {time.monotonic() - started:.0f} s, by {fleets} fleets",
        )


@contextmanager
def cluster_on_s3() -> Iterator[tuple[Cluster, Any]]:
    with scratch_cluster() as cluster, s3_server() as (url, _), faulty_proxy(url) as proxy:
        os.environ.update(aws_variables(proxy.url), SHARDSCORE_CACHE=os.path.abspath("cache"))
        cluster.store = "s3://bucket/store"
        yield cluster, proxy


def idle(seconds: int = 60) -> None:
    with cluster_on_s3() as (cluster, proxy):
        Path("data.csv").write_text("x,label\n0,a\n9,b\n")
        options = {"train": "data.csv", "test": "data.csv", "k": 1, **cluster.settings}
        for name in "abcde":
            schedule.add(name, cron="@yearly", **options)
        for _ in range(2):
            cluster.fleet(1)
        cluster.submit(**blobs()).wait()
        time.sleep(3)
        proxy.requests.clear()
        time.sleep(seconds)
        print_row(
            "two idle fleets, five schedules", f"{len(proxy.requests)} requests in {seconds} s"
        )
        schedule.add("often", cron="* * * * * *", **options)
        added = time.monotonic()
        until(lambda: schedule.history("often", store=cluster.store))
        print_row(
            "a new schedule's first slot is claimed after", f"{time.monotonic() - added:.1f} s"
        )


def outage(seconds: int = 60) -> None:
    with cluster_on_s3() as (cluster, proxy):
        cluster.fleet(2, "--count", 2, *ALLOWED)
        job = submit_sleeper(cluster, 12)
        waiter = cluster.spawn([*COMMAND, "wait", job.job_id])
        until(lambda: job.status()["shards"]["done"] >= 2)
        proxy.fault = lambda request: (503, "SlowDown")
        time.sleep(seconds)
        proxy.fault = lambda request: None
        assert waiter.wait() == 0
        failures = cluster.log().count("Step failed")
        print_row(f"a {seconds} s outage of the store", f"wait succeeded; {failures} tries spent")


if __name__ == "__main__":
    for part in (first_shard, busy_workers, many_shards, shared_parts, churn, idle, outage):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
