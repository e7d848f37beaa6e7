"""Take 1,000 shards through 50 seeded faults, and compare with an undisturbed run.

python -m benchmarks.soak [SEED]
"""

import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

import shardscore
from benchmarks.common import normal, print_row
from shardscore.storage import open_store
from shardscore.workers.broker import STEP_QUEUE, Broker
from tests.harness import COMMAND, Cluster, family, send, step_process, until

SHARDS, FAULTS = 1000, 50


class Soak:
    def __init__(self, cluster: Cluster, job: shardscore.JobHandle, seed: int) -> None:
        self.cluster, self.job, self.random = cluster, job, random.Random(seed)
        self.results = Path(cluster.store, "jobs", job.job_id, "results")
        self.fleet = cluster.fleet(2)

    def done(self) -> int:
        return len(os.listdir(self.results)) if self.results.exists() else 0

    def worker(self) -> dict:
        return self.random.choice(until(lambda: list(filter(step_process, self.cluster.workers()))))

    def kill_child(self) -> None:
        send(filter(None, [step_process(self.worker())]), signal.SIGKILL)

    def kill_worker(self) -> None:
        send(family(self.worker()["pid"]), signal.SIGKILL)

    def kill_fleet(self) -> None:
        send(family(self.fleet.pid), signal.SIGKILL)
        self.fleet = self.cluster.spawn([*COMMAND, "worker", "--count", 2])

    def freeze_fleet(self) -> None:
        send(frozen := family(self.fleet.pid), signal.SIGSTOP)
        time.sleep(9)
        send(frozen, signal.SIGCONT)

    def flush_redis(self) -> None:
        self.cluster.redis.flushall()

    def restart_redis(self) -> None:
        self.cluster.stop_redis()
        time.sleep(self.random.uniform(0, 3))
        self.cluster.start_redis()

    def deliver_twice(self) -> None:
        broker = Broker(self.cluster.url, open_store(self.cluster.store))
        for step in range(max(0, self.done() - 3), min(SHARDS, self.done() + 3)):
            broker.send(self.job.job_id, str(step), STEP_QUEUE)

    def truncate_result(self) -> None:
        os.truncate(self.random.choice(sorted(self.results.iterdir())), 100)

    def stop_worker(self) -> None:
        send(family(self.worker()["pid"])[:1], signal.SIGTERM)

    def run(self) -> None:
        faults = [self.kill_child, self.kill_worker, self.kill_fleet, self.freeze_fleet]
        faults += [self.flush_redis, self.restart_redis, self.deliver_twice, self.truncate_result]
        faults, pauses, counts = [*faults, self.stop_worker] * 6, defaultdict(float), Counter()
        for at, fault in enumerate(self.random.sample(faults, FAULTS), 1):
            until(lambda at=at: self.done() >= at * SHARDS // (FAULTS + 10))
            assert self.done() < SHARDS, "The job ended before the faults did."
            fault()
            name, started, before = fault.__name__.replace("_", " "), time.monotonic(), self.done()
            until(lambda before=before: self.done() > before + 2)
            pauses[name] = max(pauses[name], time.monotonic() - started)
            counts[name] += 1
        for name in sorted(counts):
            print_row(name, counts[name], f"at most {pauses[name]:.1f} s until 3 more shards")


def main(seed: int) -> None:
    data = normal(100_000, 128, SHARDS * 300)
    options = {"train": data[:2], "test": data[2:], "shard_rows": 300}
    with (
        tempfile.TemporaryDirectory(dir=".") as folder,
        Cluster(os.path.abspath(folder)) as cluster,
    ):
        expected = shardscore.run(**options, store=f"{folder}/undisturbed").predictions
        Soak(cluster, job := cluster.submit(**options), seed).run()
        assert job.wait(300).predictions.equals(expected)
        print(f"All {len(expected):,} predictions equal the undisturbed run's.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
