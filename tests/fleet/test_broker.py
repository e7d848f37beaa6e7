"""Redis in the states that an operator meets, and brokers that others share."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

import shardscore
from shardscore import BrokerError, InputError, schedule
from shardscore.storage import open_store
from shardscore.workers.broker import STEP_QUEUE, Broker
from tests.harness import COMMAND, ROOT, Cluster, blobs, free_port, until


def test_the_fleet_follows_a_failover(tmp_path, monkeypatch):
    """A link to a socket stands for the name that moves to the new primary."""
    Path("data.csv").write_text("x,label\n0,a\n9,b\n")
    Path("new").mkdir()
    with (
        tempfile.TemporaryDirectory() as sockets,
        Cluster(tmp_path, "--unixsocket", f"{sockets}/old") as old,
        Cluster(tmp_path / "new", "--unixsocket", f"{sockets}/new") as new,
    ):
        os.symlink("old", f"{sockets}/primary")
        monkeypatch.setenv("SHARDSCORE_BROKER", url := f"unix://{sockets}/primary")
        old.url = url
        old.fleet(1)
        old.submit(**blobs()).wait(120)
        schedule.add("often", cron="* * * * * *", train="data.csv", test="data.csv", k=1)
        os.symlink("new", f"{sockets}/next")
        os.replace(f"{sockets}/next", f"{sockets}/primary")
        old.redis.replicaof("127.0.0.1", new.port)
        before = {run["job_id"] for run in schedule.history("often")}

        def new_successes():
            runs = schedule.history("often")
            return [r for r in runs if r["state"] == "succeeded" and r["job_id"] not in before]

        until(new_successes)
        until(lambda: old.submit(**blobs())).wait(120)
        assert "ended" not in old.log()


@pytest.mark.parametrize("database", [0, 1])
def test_cluster_mode_is_refused_by_name(tmp_path, cli, database):
    options = "--cluster-enabled", "yes", "--cluster-port", free_port()
    with Cluster(tmp_path, *options) as cluster:
        url = cluster.url.removesuffix("0") + str(database)
        assert "cluster mode is not supported" in cli("worker", "--broker", url, code=2).err


@pytest.mark.parametrize(
    ("command", "advice"),
    [("CONFIG SET maxmemory 1", "Raise its maxmemory"), ("REPLICAOF 127.0.0.1 {}", "a replica")],
)
def test_a_server_that_cannot_be_written_gets_fitting_advice(cluster, command, advice):
    broker = Broker(cluster.url, open_store())
    cluster.redis.execute_command(*command.format(free_port()).split())
    for attempt in (
        lambda: cluster.submit(**blobs()),
        lambda: broker.leases.hold("job", "0", "me"),
        lambda: broker.notices.last_change("jobs"),
        lambda: broker.send("job", "0", STEP_QUEUE),
    ):
        with pytest.raises(BrokerError, match=advice):
            attempt()
    broker.close()


def test_nothing_is_written_while_workers_of_0_1_0_are_live(cluster, cli):
    shutil.copytree(ROOT / "tests/product/format-1", cluster.store)
    store = open_store()
    member = {"name": "old", "kind": "fleet", "store_id": store.id, "store": store.location}
    member |= {"host": "old-host", "pid": 1, "seen": 1e12}
    cluster.redis.hset("shardscore:members", "old", json.dumps(member))
    assert "on old-host" in cli("worker", code=2).err
    assert "on old-host" in cli("schedule", "pause", "nightly", code=2).err
    with pytest.raises(InputError, match="on old-host"):
        cluster.submit(**blobs())
    assert cli("schedule", "history", "nightly").out
    assert store.format == 1
    cluster.redis.flushall()
    cluster.fleet(0, "--count", 0)
    until(lambda: store.format == 3)


def test_a_copied_store_is_pointed_out_and_runs_once_it_has_workers(cluster):
    cluster.fleet(1)
    shutil.copytree(cluster.store, "copy")
    job = shardscore.submit(**blobs(), shard_rows=200, store="copy")
    cluster.spawn([*COMMAND, "wait", job.job_id, "--store", "copy"])
    until(lambda: "delete store.json in the copy" in (job.status()["note"] or ""))
    until(lambda: "A worker has left this job alone" in cluster.log())
    cluster.fleet(1, SHARDSCORE_STORE="copy")
    assert job.wait(120).report["rows"]["scored"] == 400
