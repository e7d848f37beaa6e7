"""What an operator sees: a worker's log, and its metrics through a real Prometheus."""

import json
import re
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlencode
from urllib.request import urlopen

import numpy as np
import pytest

import shardscore
from shardscore import schedule
from tests.harness import ROOT, blobs, free_port, require, until

RULES = ROOT / "monitoring/alerts.yml"


def program(name):
    require(path := shutil.which(name), f"{name} is not installed")
    return path


def fetch(port, path):
    with suppress(URLError, ConnectionError), urlopen(f"http://127.0.0.1:{port}{path}") as answer:
        return answer.read().decode()


def test_promtool_accepts_the_rules_and_they_fire_when_they_should():
    for words in (["check", "rules", RULES], ["test", "rules", RULES.with_suffix(".test.yml")]):
        done = subprocess.run([program("promtool"), *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_prometheus_scrapes_a_fleet_from_zero_workers_to_an_outage(cluster):
    port, web_port = free_port(), free_port()
    target = {"job_name": "fleet", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    settings = {"global": {"scrape_interval": "300ms"}, "scrape_configs": [target]}
    Path("prometheus.yml").write_text(json.dumps(settings | {"rule_files": [str(RULES)]}))
    options = ["--config.file=prometheus.yml", f"--web.listen-address=127.0.0.1:{web_port}"]
    cluster.spawn([program("prometheus"), *options, "--storage.tsdb.path=series"])

    def value(query):
        answer = fetch(web_port, f"/api/v1/query?{urlencode({'query': query})}")
        found = json.loads(answer)["data"]["result"] if answer else []
        return float(found[0]["value"][1]) if found else None

    cluster.fleet(0, "--count", 0, "--metrics", port)
    until(lambda: value("shardscore_backlog_seconds") == 0)
    Path("train.csv").write_text("x,label\n0,a\n9,b\n")
    Path("test.csv").write_text("x,label\n0,a\n9,b\n1,a\n8,a\nnan,a\n")
    schedule.add("yearly", cron="@yearly", train="train.csv", test="test.csv", k=1, shard_rows=2)
    started = time.time()
    schedule.run_now("yearly")
    until(lambda: value("shardscore_backlog_steps") == 3)
    assert value("shardscore_backlog_seconds") > 0 == value("shardscore_workers")

    shardscore.scale(1)
    expected = {
        'shardscore_schedule_accuracy{schedule="yearly"}': 0.75,
        "shardscore_schedule_last_run_failed": 0,
        "shardscore_backlog_seconds": 0,
        "shardscore_workers": 1,
        "shardscore_rows_scored_total": 4,
        "shardscore_rows_rejected_total": 1,
        "shardscore_step_retries_total": 0,
        'shardscore_step_seconds_count{action="score"}': 3,
    }
    until(lambda: {query: value(query) for query in expected} == expected)
    assert started < value("shardscore_schedule_last_success_timestamp_seconds") < time.time()
    page = fetch(port, "/metrics")
    assert [
        name for name in re.findall(r"shardscore_\w+", RULES.read_text()) if name not in page
    ] == []
    subprocess.run([program("promtool"), "check", "metrics"], input=page, text=True, check=True)

    cluster.stop_redis()
    until(lambda: value("shardscore_broker_up") == 0)
    assert value("shardscore_backlog_seconds") is None
    assert fetch(port, "/healthz") == "ok\n"


@pytest.mark.parametrize("address", ["ninety", "127.0.0.1:70000", "in use"])
def test_a_bad_metrics_address_is_refused(cluster, cli, address):
    address = cluster.port if address == "in use" else address
    assert "--metrics" in cli("worker", "--metrics", address, code=2).err


def test_each_step_has_a_line_of_json_in_the_log(cluster):
    cluster.fleet(1, "--log-format", "json")
    data = blobs(test=50)
    data["test"][0][7] = np.nan
    job = cluster.submit(**data, shard_rows=20)
    until(lambda: '"step": "reduce"' in cluster.log())
    lines = [json.loads(line) for line in cluster.log().splitlines()]
    steps = [line for line in lines if line.get("job") == job.job_id]
    assert all(line["seconds"] >= 0 and line["worker"] for line in steps)
    assert sorted((s["step"], s["shard"], s["rows"], s["rejected"]) for s in steps) == [
        ("reduce", 0, 0, 0),
        ("score", 0, 20, 1),
        ("score", 1, 20, 0),
        ("score", 2, 10, 0),
    ]
