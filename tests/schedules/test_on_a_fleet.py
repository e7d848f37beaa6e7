import json
import signal
from datetime import datetime
from http.server import BaseHTTPRequestHandler
from itertools import pairwise
from pathlib import Path

import pytest

import shardscore
from shardscore import schedule
from tests.harness import COMMAND, family, send, serving, until

JOB = {"train": "data.csv", "test": "data.csv", "k": 1}


def succeeded():
    return [run for run in schedule.history("often") if run["state"] == "succeeded"]


def test_each_slot_makes_one_job_through_a_kill_and_a_flush(cluster):
    Path("data.csv").write_text("x,label\n0,a\n9,b\n")
    first, _ = cluster.fleet(1), cluster.fleet(1)
    schedule.add("often", cron="*/2 * * * * *", **JOB)
    for fault in (cluster.redis.flushall, lambda: send(family(first.pid), signal.SIGKILL)):
        until(lambda: any(run["state"] == "queued" for run in schedule.history("often")))
        fault()
        before = len(succeeded())
        until(lambda before=before: len(succeeded()) >= before + 2)
    schedule.pause("often")
    until(lambda: {run["state"] for run in schedule.history("often")} <= {"succeeded", "skipped"})
    slots = [datetime.fromisoformat(run["slot"]) for run in schedule.history("often")]
    assert {(later - slot).total_seconds() for slot, later in pairwise(slots)} == {2}
    assert [run["job_id"] for run in succeeded()] == [
        job["job_id"] for job in shardscore.list_jobs()
    ]


def test_a_run_whose_submitter_is_killed_midway_is_submitted_again(cluster):
    rows = "".join(f"{at % 10},{'ab'[at % 10 > 4]}\n" for at in range(600))
    Path("data.csv").write_text(f"x,label\n{rows}")
    schedule.add("often", cron="@yearly", shard_rows=2, **JOB)
    by_hand = cluster.spawn([*COMMAND, "schedule", "run-now", "often"])
    until(lambda: len(list(Path().glob(".shardscore/jobs/*/shards/*"))) > 5)
    by_hand.kill(), by_hand.wait()
    job = shardscore.get_job("latest")
    assert job.status()["rows"] is None
    cluster.fleet(1)
    until(succeeded)
    assert job.wait(120).predictions["row"].to_pylist() == list(range(600))
    assert [run["job_id"] for run in schedule.history("often")] == [job.job_id]


@pytest.fixture
def webhook():
    """Its URL and its posts. A path with `broken` in it gets an error."""
    posts = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            posts.append((self.path, json.loads(body)))
            self.send_response(500 if "broken" in self.path else 200)
            self.end_headers()

    Path("data.csv").write_text("x,label\n0,a\n0,b\n")
    Path("test.csv").write_text("x,label\n0,a\n1,b\n")
    with serving(Webhook) as url:
        yield f"{url}/hunter2", posts
    assert not [p for p in Path().rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]


def test_alerts_are_posted_once_or_shown_as_undelivered(cluster, webhook):
    url, posts = webhook
    cluster.fleet(1)
    for _ in range(2):
        cluster.fleet(0, "--count", 0, working=url, broken=f"{url}/broken")
    until(lambda: cluster.redis.hlen("shardscore:members") == 4)
    options = JOB | {"test": "test.csv", "min_accuracy": 0.9, "tag": {"team": "risk"}}
    for name in ("working", "broken"):
        schedule.add(name, cron="@yearly", notify_env=name, **options)
        schedule.run_now(name)
    until(lambda: schedule.history("working")[0]["alert"] == "delivered")
    until(lambda: schedule.history("broken")[0]["alert"] == "undelivered: HTTP 500 after 3 tries")
    (body,) = [body for path, body in posts if "broken" not in path]
    assert "tripped a gate. Accuracy 50.00%" in body["text"]
    assert (body["name"], body["tags"], body["drift"]) == ("working", {"team": "risk"}, None)
    assert len(posts) == 4


def test_an_alert_can_be_tried_and_add_warns_of_a_missing_variable(
    cluster, webhook, cli, caplog, monkeypatch
):
    url, posts = webhook
    cluster.fleet(0, "--count", 0, working=url, broken=f"{url}/broken")
    until(lambda: cluster.redis.hlen("shardscore:members"))
    for name in ("working", "broken", "absent"):
        schedule.add(name, cron="@yearly", notify_env=name, **JOB)
        assert (f"No running worker has a URL in the variable {name}" in caplog.text) == (
            name == "absent"
        )
    assert "delivered by fleet" in cli("schedule", "try-alert", "working").out
    assert [body["state"] for _, body in posts] == ["test"]
    assert "HTTP 500" in cli("schedule", "try-alert", "broken", code=1).err
    assert "No running worker" in cli("schedule", "try-alert", "absent", code=2).err
    monkeypatch.setenv("absent", url)
    assert "by this process" in cli("schedule", "try-alert", "absent").out
    assert schedule.history("working") == []
