"""Take jobs on three hosts through partitions and Redis failovers, and compare with local runs.

sudo python -m benchmarks.soak_hosts [SEED [FAULT ...]]

Each host is a network namespace with its own cache, and one link each to S3 and to Redis. Those two
run in a further namespace, so the machine's own network is never touched. It needs Linux and `ip`.
Set TEST_SEAWEEDFS to use SeaweedFS as the store.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import redis

import shardscore
from benchmarks.common import print_row
from shardscore.storage import open_store
from tests.harness import COMMAND, Cluster, blobs, family, free_port, send, until
from tests.s3_servers import aws_variables, s3_server

SERVERS = {"store": "10.0.0.1", "redis": "10.0.0.2"}
HOSTS, SHARDS, SHARD_ROWS = 3, 100, 200
INSIDE = "SOAK_IS_IN_ITS_NAMESPACE"


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


@contextmanager
def namespace(role: str) -> Iterator[str]:
    name = f"shardscore-{role}-{os.getpid()}"
    ip(f"netns add {name}")
    try:
        ip(f"-n {name} link set lo up")
        yield name
    finally:
        ip(f"netns delete {name}")


class StepContext:
    def __init__(self, number: int, name: str, cluster: Cluster) -> None:
        self.name, self.cluster, self.cache = name, cluster, cluster.folder / f"cache-{number}"
        self._addresses = {}
        for index, (server, address) in enumerate(SERVERS.items(), 1):
            link, network = f"{server}{number}", f"10.{index}.{number}"
            ip(f"link add {link} type veth peer name {server} netns {name}")
            ip(f"address add {network}.1/24 dev {link}")
            ip(f"link set {link} up")
            ip(f"-n {name} address add {network}.2/24 dev {server}")
            ip(f"-n {name} link set {server} up")
            ip(f"-n {name} route add {address} via {network}.1")
            self._addresses[server] = f"{network}.2"
        self.start_workers()

    def spawn(self, *words: object) -> subprocess.Popen:
        command = ["ip", "netns", "exec", self.name, *COMMAND, *words]
        return self.cluster.spawn(command, SHARDSCORE_CACHE=str(self.cache))

    def start_workers(self) -> None:
        self.fleet = self.spawn("worker", "--count", 1)

    @contextmanager
    def cut_off(self, server: str) -> Iterator[None]:
        """Drop the server's packets to this host, so a request can land and never be answered."""
        ip(f"route add blackhole {self._addresses[server]}")
        yield
        ip(f"route delete blackhole {self._addresses[server]}")


class Soak:
    """Each fault is a method. The first host also submits each job, and waits for it."""

    def __init__(self, hosts: list[StepContext], servers: list[Cluster], seed: int) -> None:
        self.hosts, self.cluster, self.random = hosts, servers[0], random.Random(seed)
        self.store = open_store(self.cluster.store)
        self.primary, self.replica = (
            redis.Redis(unix_socket_path=str(server.folder / "redis.sock")) for server in servers
        )
        self.replica.replicaof("127.0.0.1", self.cluster.port)

    def _partition(self, hosts: list[StepContext], servers: list[str], seconds: float) -> None:
        with ExitStack() as partitions:
            for host in hosts:
                for server in servers:
                    partitions.enter_context(host.cut_off(server))
            time.sleep(seconds)

    def one_host_loses_the_store(self) -> None:
        self._partition([self.random.choice(self.hosts)], ["store"], 10)

    def one_host_loses_redis(self) -> None:
        self._partition([self.random.choice(self.hosts)], ["redis"], 10)

    def one_host_loses_both(self) -> None:
        self._partition([self.random.choice(self.hosts)], ["store", "redis"], 10)

    def all_hosts_lose_the_store(self) -> None:
        self._partition(self.hosts, ["store"], 60)

    def all_hosts_lose_redis(self) -> None:
        self._partition(self.hosts, ["redis"], 10)

    def redis_fails_over(self) -> None:
        """The replica takes over the address. Open connections stay on the demoted primary."""
        until(lambda: self.replica.info("replication")["master_link_status"] == "up")
        self.replica.replicaof("no", "one")
        self.primary.config_set("port", free_port())
        self.replica.config_set("port", self.cluster.port)
        self.primary.replicaof("127.0.0.1", self.cluster.port)
        self.primary, self.replica = self.replica, self.primary

    def a_host_crashes_and_its_cache_is_spoilt(self) -> None:
        host = self.random.choice(self.hosts[1:])
        send(family(host.fleet.pid), signal.SIGKILL)
        for path in host.cache.glob("files/*"):
            path.write_bytes(bytes(path.stat().st_size))
        host.start_workers()

    def _count(self, folder: str, earlier_jobs: list[str]) -> int:
        jobs = set(self.store.names("jobs")).difference(earlier_jobs)
        return sum(len(self.store.names(f"jobs/{job}/{folder}")) for job in jobs)

    def run(self, fault: str) -> None:
        """One job on new data, which meets the fault as soon as some of its shards are scored."""
        until(lambda: len(self.cluster.workers()) == HOSTS)
        data = blobs(5000, SHARDS * SHARD_ROWS, classes=10, seed=self.random.getrandbits(32))
        for role, (features, labels) in data.items():
            np.savez(role, x=features, y=labels)
        expected = shardscore.run(train="train.npz", test="test.npz", store="local").predictions
        earlier_jobs = self.store.names("jobs")
        words = f"submit --train train.npz --test test.npz --shard-rows {SHARD_ROWS} --wait"
        submitter = self.hosts[0].spawn(*words.split(), "--out", fault)
        scored = until(lambda: self._count("results", earlier_jobs))
        written = self._count("shards", earlier_jobs)
        assert scored < SHARDS, "The job ended before the fault began."
        getattr(self, fault)()
        mended = time.monotonic()
        assert submitter.wait(120) == 0, f"The job did not succeed after {fault}."
        assert pq.read_table(f"{fault}/predictions.parquet").equals(expected)
        assert all(host.fleet.poll() is None for host in self.hosts), "A supervisor has gone."
        print_row(fault.replace("_", " "), written, scored, time.monotonic() - mended)


FAULTS = [name for name in vars(Soak) if not name.startswith("_") and name != "run"]


def main(seed: int, faults: list[str]) -> None:
    ip("link set lo up")
    for address in SERVERS.values():
        ip(f"address add {address} dev lo")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        url, _ = stack.enter_context(s3_server(SERVERS["store"]))
        os.environ.update(aws_variables(url), no_proxy="*", SHARDSCORE_CACHE=str(folder / "cache"))
        os.chdir(folder)
        names = [stack.enter_context(namespace(f"host{number}")) for number in range(HOSTS)]
        servers = []
        for home in (folder / "primary", folder / "replica"):
            home.mkdir()
            options = ["--bind", "127.0.0.1", SERVERS["redis"], "--protected-mode", "no"]
            options += ["--unixsocket", home / "redis.sock", "--repl-diskless-sync-delay", 0]
            servers.append(stack.enter_context(Cluster(home, *options)))
        cluster = servers[0]
        cluster.url = cluster.url.replace("127.0.0.1", SERVERS["redis"])
        cluster.store = "s3://bucket/scores"
        soak = Soak([StepContext(n, name, cluster) for n, name in enumerate(names)], servers, seed)
        print_row("fault", "shards written before it", "scored", "s from its end to the report")
        for fault in soak.random.sample(faults, len(faults)):
            soak.run(fault)
        until(lambda: len(cluster.workers()) == HOSTS)
        print(f"All {len(faults) * SHARDS * SHARD_ROWS:,} predictions equal the local runs'.")


if __name__ == "__main__":
    if INSIDE not in os.environ:
        again = ["unshare", "--net", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", again, os.environ | {INSIDE: "1"})
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the hosts are removed.
    main(int(sys.argv[1]) if sys.argv[1:] else 0, sys.argv[2:] or FAULTS)
