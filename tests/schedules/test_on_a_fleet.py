import json
import signal
from datetime import datetime
from http.server import BaseHTTPRequestHandler
from itertools import pairwise
from pathlib import Path

import shardscore
from shardscore import schedule
from tests.harness import family, send, serving, until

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


def test_alerts_are_posted_once_or_shown_as_undelivered(cluster):
    posts = []

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(
                (self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            self.send_response(500 if "broken" in self.path else 200)
            self.end_headers()

    Path("data.csv").write_text("x,label\n0,a\n0,b\n")
    with serving(Webhook) as url:
        for _ in range(2):
            cluster.fleet(1, working=f"{url}/hunter2", broken=f"{url}/hunter2/broken")
        for name in ("working", "broken"):
            schedule.add(name, cron="@yearly", notify_env=name, min_accuracy=0.9, **JOB)
            schedule.run_now(name)
        until(lambda: schedule.history("working")[0]["alert"] == "delivered")
        until(
            lambda: schedule.history("broken")[0]["alert"] == "undelivered: HTTP 500 after 3 tries"
        )
    (body,) = [body for path, body in posts if "broken" not in path]
    assert "tripped a gate. Accuracy 50.00%" in body["text"]
    assert len(posts) == 4
    assert not [p for p in Path().rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]
