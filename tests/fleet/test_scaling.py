import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardscore
from shardscore import schedule
from shardscore.storage import open_store
from shardscore.workers.broker import shared_broker
from tests.harness import Cluster, blobs, command, free_port, until

JOB = blobs() | {"shard_rows": 20}
RECORDING_MODEL = """
open("{}.imported", "w").close()

def model():
    return lambda batch: batch
"""


def test_submit_status_wait_and_report_as_commands(cluster, cli):
    np.savez("data.npz", *blobs()["train"])
    words = ["submit", "--train", "data.npz", "--test", "data.npz", "--shard-rows", 200, "--json"]
    submitted = command(*words)
    assert "No worker is alive" in submitted.stderr
    (status,) = cli("jobs", "--json").json
    assert submitted.stdout.strip() == '{"job_id":"%s"}' % status["job_id"]  # noqa: UP031
    assert (status["state"], status["shards"]) == ("queued", {"total": 3, "done": 0})
    assert "unfinished" in cli("wait", "latest", "--timeout", 0.1, code=1).err
    fleet = cluster.fleet(1)
    report = cli("wait", status["job_id"], "--json").json
    assert cli("report", "latest", "--json").json == report
    assert cli("status", "latest", "--json").json["shards"] == {"total": 3, "done": 3}
    assert cli(*words, "--wait", "--model", "softmax").json["training"]["objective"] > 0
    (worker,) = until(lambda: [w for w in cli("workers", "--json").json if w["rows_per_second"]])
    assert report["workers"] == [
        {"name": worker["name"], "device": "cpu", "engine": "numba", "shards": 3}
    ]
    assert worker["name"] in cli("workers").out
    fleet.send_signal(signal.SIGTERM)
    assert fleet.wait(60) == 0
    assert all(
        re.search("Fleet|Compiling|Step done|Stopping", line) for line in cluster.log().splitlines()
    )


def test_workers_join_a_running_job_and_leave_after_their_shard(cluster, cli):
    cluster.fleet(1)
    job, snag = cluster.submit_snagged(0, **JOB)
    snag.wait()
    cli("scale", 2)
    until(lambda: job.status()["shards"]["done"] == 19)
    cli("scale", 0)
    (last,) = until(lambda: len(workers := cluster.workers()) == 1 and workers)
    assert last["step"] == f"{job.job_id}:0"
    snag.release()
    until(lambda: not cluster.workers())
    assert job.status()["shards"]["done"] == 20
    assert not cluster.redis.keys("*:tries:*")
    cli("scale", 1)
    assert sorted(w["shards"] for w in job.wait(120).report["workers"]) == [1, 19]


def test_autoscaling_follows_the_backlog_down_to_zero(cluster):
    cluster.fleet(0, "--autoscale", "0,2")
    job, snag = cluster.submit_snagged(0, **JOB)
    snag.wait()
    until(lambda: len(cluster.workers()) == 2)
    snag.release()
    job.wait(120)
    until(lambda: not cluster.workers())


def test_a_small_job_does_not_wait_for_a_large_one_which_can_be_cancelled(cluster):
    cluster.fleet(1)
    large, snag = cluster.submit_snagged(2, **blobs(test=1000), shard_rows=1)
    snag.wait()
    done = large.status()["shards"]["done"] + 1  # With the one that is running.
    small, its_snag = cluster.submit_snagged(0, **blobs())
    snag.release()
    its_snag.wait()
    assert large.status()["shards"]["done"] == done
    assert large.cancel()
    its_snag.release()
    small.wait(120)
    assert (large.status()["state"], large.status()["shards"]["done"]) == ("cancelled", done)
    with pytest.raises(shardscore.JobFailedError, match="cancelled"):
        large.wait()


def test_on_a_large_fleet_the_reducer_follows_the_last_shards(cluster):
    cluster.fleet(2)
    job, snag = cluster.submit_snagged(19, **JOB)
    snag.wait()
    broker = shared_broker(cluster.url, open_store())

    def is_reducing():
        for absent in range(6):
            broker.announce(f"stand-in-{absent}", "worker")
        return any(worker["step"] == f"{job.job_id}:reduce" for worker in cluster.workers())

    until(is_reducing)
    assert job.status()["state"] == "running"
    snag.release()
    assert job.wait(120).predictions["row"].to_pylist() == list(range(400))


def test_a_fleet_imports_only_the_modules_that_it_allows(cluster):
    for module in ("allowed", "other"):
        Path(f"{module}.py").write_text(RECORDING_MODEL.format(module))
    np.savez("data.npz", *blobs(features=4)["test"])
    cluster.fleet(1, "--allow-python", "allowed", "--allow-python", "unused")
    for module in ("allowed", "other"):
        options = ["--test", "data.npz", "--model-from", f"python:{module}:model"]
        options += ["--classes", "0,1,2,3"]
        assert command("schedule", "add", module, "--cron", "@yearly", *options).returncode == 0
        Path(f"{module}.imported").unlink()
    with pytest.raises(shardscore.JobFailedError, match=r"allow.python.{1,2}other"):
        shardscore.get_job(schedule.run_now("other")).wait(120)
    assert shardscore.get_job(schedule.run_now("allowed")).wait(120).report["rows"]["scored"] == 400
    assert not Path("other.imported").exists()
    assert "allowed" not in sys.modules


def test_workers_on_another_store_are_pointed_out_and_take_nothing(cluster, caplog):
    cluster.fleet(1)
    job = shardscore.submit(**JOB, store="other")
    assert "another store" in caplog.text
    cluster.submit(**JOB).wait(120)
    assert job.status()["state"] == "queued"


def test_an_unreachable_broker_is_refused_without_showing_its_password(cli):
    url = f"redis://:hunter2@127.0.0.1:{free_port()}"
    for words in (["submit", "--train", "a", "--test", "b"], ["worker"], ["workers"], ["scale", 1]):
        printed = cli(*words, "--broker", url, code=2)
        assert "Cannot use Redis" in printed.err
        assert "hunter2" not in printed.err
    for mistyped in (
        url.removeprefix("redis://"),
        url.replace("//", "/"),
        url.replace("2@", "2 x@"),
    ):
        assert "hunter2" not in cli("workers", "--broker", mistyped, code=2).err


def test_a_broker_with_a_password_and_tls(tmp_path):
    subject = "-subj /CN=127.0.0.1 -addext subjectAltName=IP:127.0.0.1"
    make = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert {subject}"
    subprocess.run(make.split(), check=True, capture_output=True)
    port = free_port()
    tls = f"--tls-port {port} --tls-cert-file {tmp_path}/cert --tls-key-file {tmp_path}/key"
    with Cluster(
        tmp_path, *tls.split(), "--tls-auth-clients", "no", "--requirepass", "hunter@2"
    ) as cluster:
        cluster.url = f"rediss://:hunter%402@127.0.0.1:{port}/1"
        with pytest.raises(shardscore.BrokerError, match="certificate"):
            cluster.workers()
        cluster.url += f"?ssl_ca_certs={tmp_path}/cert"
        cluster.fleet(1)
        cluster.submit(**JOB).wait(120, out="out")
    assert not [p for p in Path().rglob("*") if p.is_file() and b"hunter" in p.read_bytes()]


def test_private_workers_need_redis_and_say_how_to_get_it(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(shardscore.BrokerError, match="apt install redis-server"):
        shardscore.run(**JOB, workers=1)


def test_a_gpu_worker_without_a_gpu_says_why(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    refused = command("worker", "--device", "gpu")
    assert refused.returncode == 2
    assert "no usable GPU: the NVIDIA driver" in refused.stderr
