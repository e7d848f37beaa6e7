"""A store that is away, slow or hard to read stops as little as it can."""

import json
import os
import secrets
from pathlib import Path

import pytest

import shardscore
from shardscore import schedule
from shardscore.jobs.schedules.definition import Definition
from shardscore.jobs.schedules.log import Defined, Schedule
from shardscore.storage import open_store, s3_client
from shardscore.storage.records import encode_record
from shardscore.workers.broker import STEP_QUEUE, Broker
from shardscore.workers.broker.leases import MOST_TRIES
from tests.fleet.leases import outlive_a_lease
from tests.harness import COMMAND, blobs, until
from tests.s3_servers import aws_variables, faulty_proxy, s3_server

SLOW_DOWN = 503, "SlowDown"


@pytest.fixture(scope="module")
def server():
    with s3_server() as (url, _):
        yield url


@pytest.fixture
def proxy(server, cluster, monkeypatch):
    """Puts the cluster's store on S3, behind a proxy."""
    cluster.store = f"s3://bucket/{secrets.token_hex(4)}"
    with faulty_proxy(server) as started:
        for name, value in aws_variables(started.url).items():
            monkeypatch.setenv(name, value)
        yield started
    s3_client._shared_client.cache_clear()


def test_an_outage_spends_no_tries_and_does_not_end_wait(cluster, proxy):
    impatient, refused = {"SHARDSCORE_OUTAGE_SECONDS": "0.01"}, set()
    job = cluster.submit(**blobs())

    def refuse_results(request):
        return SLOW_DOWN if request.command == "PUT" and "/results/" in request.path else None

    def has_used_more_than_its_tries():
        """After each refused try the worker holds the lease for a moment, with a new expiry."""
        held = [cluster.redis.zscore(key, "0") for key in cluster.redis.keys("*:held:*")]
        now = cluster.redis.time()[0]
        refused.update(expiry for expiry in held if expiry and expiry < now + 3.5)
        return len(refused) > MOST_TRIES

    proxy.fault = refuse_results
    waiter = cluster.spawn([*COMMAND, "wait", job.job_id], **impatient)
    cluster.fleet(1, **impatient)
    until(has_used_more_than_its_tries)
    proxy.fault = lambda request: SLOW_DOWN
    until(lambda: "Still waiting" in cluster.log())
    proxy.fault = lambda request: None
    assert waiter.wait(120) == 0
    assert job.result().report["rows"]["scored"] == 400
    assert "Traceback" not in cluster.log()


def test_a_store_that_hangs_costs_no_lease(cluster, proxy):
    cluster.fleet(1)
    job = cluster.submit(**blobs(), model="softmax", solver="sgd", epochs=10**9, tolerance=0)
    cluster.worker_on(job, "fit")
    proxy.fault = lambda request: "stall"
    outlive_a_lease(cluster, job, "fit")
    assert cluster.redis.hlen("shardscore:members") == 2
    seen = [json.loads(member)["seen"] for member in cluster.redis.hvals("shardscore:members")]
    assert min(seen) > cluster.redis.time()[0] - 5


def rewrite(store, path, change):
    record = json.loads(store.read(path))["record"]
    change(record)
    store.replace(path, encode_record(path, record))


def test_an_unreadable_job_or_schedule_stops_nothing_else(cluster, cli):
    Path("data.csv").write_text("x,label\n0,a\n9,b\n")
    options, store = {"train": "data.csv", "test": "data.csv", "k": 1}, open_store()
    newer, damaged, healthy = (cluster.submit(**blobs()) for _ in range(3))
    manifest = f"jobs/{newer.job_id}/manifest.json"
    readable = store.read(manifest)
    rewrite(store, manifest, lambda plan: plan["setup"]["spec"].update(novelty=1))
    os.truncate(f".shardscore/jobs/{damaged.job_id}/manifest.json", 10)
    for name in ("damaged", "newer-event", "newer-option", "sound"):
        schedule.add(name, cron="@yearly", keep=1, **options)
    os.truncate(".shardscore/schedules/damaged/00000000.json", 10)
    rewrite(store, "schedules/newer-event/00000000.json", lambda event: event.update(type="novel"))
    with_option = Schedule(store, "newer-option")
    definition = Definition(cron="* * * * * *", options=options | {"novelty": 1})
    with_option.append(Defined(definition, with_option.accounted_until))

    broker = Broker(cluster.url, store)
    for _ in range(MOST_TRIES + 1):
        broker.send(newer.job_id, "0", STEP_QUEUE)
    cluster.fleet(1)
    healthy.wait(120)
    shardscore.get_job(schedule.run_now("sound")).wait(120)
    until(lambda: cluster.log().count("is left alone") >= 5)
    assert f"Job {newer.job_id} is left alone" in cluster.log()
    assert "Schedule newer-option is left alone. This shardscore knows no option" in cluster.log()
    assert {run["state"] for run in schedule.history("newer-option")} <= {"skipped"}
    assert [job["state"] for job in cli("jobs", "--json").json][:2] == ["queued", "failed"]
    assert [listed["name"] for listed in schedule.list_all()] == ["newer-option", "sound"]
    assert healthy.job_id in cli("gc", "--older-than", 0, "--json").json["jobs"]
    assert not cluster.redis.keys(f"*:tries:{newer.job_id}")

    store.replace(manifest, readable)  # As if the workers had been upgraded.
    newer.wait(120)
    broker.close()
