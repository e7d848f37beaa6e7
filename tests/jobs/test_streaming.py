"""Shards are scored while the input is read, and a process that dies midway is noticed."""

import json
import os
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardscore
from shardscore.jobs.job import Job, new_job_id
from shardscore.jobs.plan import REDUCE
from shardscore.jobs.submit.submit import submit
from shardscore.models.compute.resources import Resources
from shardscore.storage import open_store
from shardscore.storage.records import encode_record
from shardscore.workers.runner import Runner
from tests.harness import blobs, require, until

STORE = Path(".shardscore")
FILES = {"train": "train.parquet", "test": "test.parquet", "shard_rows": 50}
STUCK_SUBMIT = f"""
import threading
from shardscore.jobs.submit.submit import submit
from shardscore.storage import open_store
stop = lambda job, step: step.shard == 2 and threading.Event().wait()
submit(open_store(), {FILES}, on_step=stop)
"""
STUCK_RUN = f"""
import threading, shardscore
shardscore.run(**{FILES}, progress=lambda step, done, _: done == 1 and threading.Event().wait())
"""


@pytest.fixture(autouse=True)
def _files():
    for name, (features, labels) in blobs().items():
        pq.write_table(pa.table({"v": list(features), "label": labels}), f"{name}.parquet")


def interrupted(**options):
    def interrupt(step, done, total):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        shardscore.run(**options, progress=interrupt)
    return shardscore.get_job("latest")


def undisturbed():
    return shardscore.run(**FILES, store="other").predictions


def test_run_keeps_no_copy_and_resume_reads_the_files_again():
    job = interrupted(**FILES)
    assert not list(STORE.glob("jobs/*/shards/*"))
    kept = {path: path.stat().st_ino for path in STORE.glob("jobs/*/results/*")}
    assert 2 <= len(kept) < 8
    assert job.resume().result().predictions.equals(undisturbed())
    assert kept == {path: path.stat().st_ino for path in kept}


def test_a_run_goes_on_on_a_fleet(cluster):
    cluster.fleet(1)
    assert interrupted(**FILES).resume(cluster=True).wait(120).predictions.equals(undisturbed())


def test_resume_refuses_input_that_has_changed_or_is_gone():
    job = interrupted(**FILES)
    shutil.copy("train.parquet", "test.parquet")
    with pytest.raises(shardscore.InputError, match=r"test\.parquet has changed"):
        job.resume()
    assert job.status()["state"] == "cancelled"
    with pytest.raises(shardscore.InputError, match="came from memory"):
        interrupted(**blobs(), shard_rows=50).resume()


def test_a_fleet_scores_while_the_submitter_reads_and_fails_the_job_if_it_dies(cluster):
    cluster.fleet(1)
    submitter = cluster.spawn([sys.executable, "-c", STUCK_SUBMIT])
    until(lambda: [job for job in shardscore.list_jobs() if job["shards"]["done"] >= 3])
    job = shardscore.get_job("latest")
    assert (job.status()["state"], job.status()["rows"]) == ("running", None)
    submitter.kill()
    with pytest.raises(shardscore.JobFailedError, match="submitter ended before"):
        job.wait(120)
    assert job.resume().wait(120).predictions.equals(undisturbed())


def test_a_schedules_submit_is_retried_without_the_dead_attempts_shards(monkeypatch):
    job_id, runner, options = new_job_id(), Runner(Resources()), FILES | {"test": "train.parquet"}

    def die(job, step):
        runner.run(job, step)
        monkeypatch.setattr(Job, "finish", lambda *_: False)  # A dead process records nothing.
        raise SystemExit

    with monkeypatch.context() as monkeypatch, pytest.raises(SystemExit):
        submit(open_store(), options, job_id=job_id, on_step=die)
    dead = Job(open_store(), job_id)
    assert (dead.done_shards(), dead.outcome_or_dead_owner()) == ({0}, None)
    job = submit(open_store(), FILES, job_id=job_id)
    assert (dead.is_current(), job.done_shards()) == (False, set())
    assert submit(open_store(), options, job_id=job_id).plan == job.plan
    assert (
        shardscore.get_job(job_id).resume(cluster=False).result().predictions.equals(undisturbed())
    )


def test_a_reducer_that_starts_early_waits_for_the_last_shards(monkeypatch):
    job, runner = submit(open_store(), FILES), Runner(Resources())
    steps = job.next_steps()
    runner.run(job, steps.pop(0))
    monkeypatch.setattr("time.sleep", lambda _: runner.run(job, steps.pop()))
    runner.run(job, REDUCE)
    assert shardscore.get_job(job.id).result().predictions.equals(undisturbed())


@pytest.mark.parametrize("rows", [10_000, 100])
def test_every_worker_gets_some_shards(rows):
    np.savetxt("test.csv", np.full((rows, 6), 0.5), delimiter=",")
    for test in (np.zeros((rows, 6)), "test.csv"):
        job = submit(open_store(), {"train": blobs()["train"], "test": test}, workers=3)
        assert 3 <= job.shard_count() <= 12


def test_types_and_unseen_labels_do_not_depend_on_the_shards():
    Path("train.csv").write_text("x,label\n0,1\n9,2\n")
    Path("test.csv").write_text("id,x,label\n1,0,1\n2,9,7\n3,9,\n4,9,2\nx5,0,3\n6,0,other\n7,0,7\n")
    whole, single = (shardscore.run("train.csv", "test.csv", k=1, shard_rows=n) for n in (9, 1))
    assert single.predictions.equals(whole.predictions)
    assert single.predictions["label"].to_pylist() == ["1", "7", None, "2", "3", "other", "7"]
    for key in ("classes", "confusion", "inputs"):
        assert single.report[key] == whole.report[key]
    assert single.report["unseen_labels"] == ["3", "7", "other"]


@pytest.mark.parametrize("shard_rows", [1, 9])
def test_labels_that_match_no_class_are_asked_about(cli, shard_rows):
    Path("train.csv").write_text("x,label\n0,cat\n9,dog\n")
    Path("test.csv").write_text("x,label\n1,cat.\n8,dog.\n")
    words = (
        "run",
        "--train",
        "train.csv",
        "--test",
        "test.csv",
        "--k",
        1,
        "--shard-rows",
        shard_rows,
    )
    asked = cli(*words, code=2).err
    assert all(text in asked for text in ("'cat.'", "'cat'", "--accept unseen-labels"))
    assert cli(*words, "--accept", "unseen-labels", "--json").json["accuracy"] == 0


def test_a_target_to_regress_on_is_asked_about_but_many_class_codes_are_not():
    random = np.random.default_rng(0)
    rows, target = random.normal(size=(331, 6)), random.integers(25, 346, 331)
    with pytest.raises(shardscore.InputError, match="many-classes"):
        shardscore.run((rows, target), rows[:3])
    for labels, accept in ((target, "many-classes"), (np.arange(331), None), (target % 40, None)):
        assert len(shardscore.run((rows, labels), rows[:3], accept=accept).predictions) == 3


def test_gc_spares_a_job_that_is_still_being_delivered(cli, monkeypatch):
    save, removed = shardscore.Result.save, []

    def collect_and_save(result, *folder, **options):
        removed.extend(shardscore.gc(timedelta(0))["jobs"])
        return save(result, *folder, **options)

    monkeypatch.setattr(shardscore.Result, "save", collect_and_save)
    cli("run", "--train", "train.parquet", "--test", "test.parquet", "--out", "out")
    assert removed == []
    assert len(shardscore.gc(timedelta(0))["jobs"]) == 1


def test_gc_removes_what_a_removed_job_left_behind():
    shardscore.run(**FILES)
    (STORE / "jobs/20270101-000000-00000000/results").mkdir(parents=True)
    open_store().create(f"jobs/{new_job_id()}/report.html", b"late")
    assert len(shardscore.gc(timedelta(0))["abandoned"]) == 2
    assert not list(STORE.glob("jobs/*"))


def test_a_run_killed_in_another_process_namespace_has_failed():
    apart = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    require(shutil.which("unshare"), "unshare is not installed")
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("this user may not make namespaces")
    with subprocess.Popen([*apart, sys.executable, "-c", STUCK_RUN]) as process:
        try:
            until(lambda: [job for job in shardscore.list_jobs() if job["shards"]["done"]])
            assert shardscore.list_jobs()[0]["state"] == "running"
            assert shardscore.gc(timedelta(0))["jobs"] == []
        finally:
            process.kill()
    until(lambda: shardscore.list_jobs()[0]["state"] == "failed", 10)
    assert len(shardscore.gc(timedelta(0))["jobs"]) == 1


def test_a_job_from_a_newer_release_stops_no_other():
    newer, older = submit(open_store(), FILES), shardscore.run(**FILES)
    fields = json.loads(open_store().read(newer.manifest_path))["record"]
    fields["setup"]["spec"]["telepathy"] = True
    open_store().replace(newer.manifest_path, encode_record(newer.manifest_path, fields))
    first, second = shardscore.list_jobs()
    assert (first["state"], second["state"]) == ("queued", "succeeded")
    assert "newer shardscore" in first["error"]
    assert shardscore.gc(timedelta(0))["jobs"] == [older.job_id]
    assert all(os.path.exists(STORE / path) for path in newer.model.paths)
