"""Stores written by release 0.1.0. They must open in every later one: never remake them.

format-1/ holds a KNN job that a schedule has pinned, a softmax job, and a cancelled job with one
shard of three done. format-1-fleet/ holds five jobs on PICTURES: a finished one; a queued one, a
half-done one and a softmax that is not yet fitted, all for a fleet; and one with imported weights.
"""

import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import shardscore
from shardscore.storage import open_store

STORE = Path(".shardscore")


def ramps(*slopes):
    return np.array([np.add.outer(np.arange(8) * s, np.arange(8)) for s in slopes], np.uint8)


PICTURES = {"train": (ramps(1, 9), ["a", "b"]), "test": (ramps(1, 8, 2, 9, 3), list("abcad"))}


def opened(name):
    shutil.copytree(Path(__file__).with_name(name), STORE, dirs_exist_ok=True)
    return [shardscore.get_job(job["job_id"]) for job in shardscore.list_jobs()]


def contents():
    return {path: path.is_file() and path.read_bytes() for path in STORE.rglob("*")}


@pytest.fixture
def jobs():
    return opened("format-1")


def test_finished_jobs_open_and_their_models_score(jobs):
    for job in jobs[:2]:
        result = job.result()
        assert result.predictions["prediction"].to_pylist() == ["a", "b", "b", "a"]
        assert result.rejected["id"].to_pylist() == ["r2"]
        assert "Accuracy 75.00%" in (result.save("out") / "report.html").read_text()
        assert shardscore.run(test={"x": [9], "label": ["b"]}, model_from=job).accuracy == 1
    assert shardscore.compare(*jobs[:2])["difference"] == 0


def test_an_unfinished_job_resumes(jobs):
    assert jobs[2].status()["shards"] == {"total": 3, "done": 1}
    assert jobs[2].resume(cluster=False).result().predictions.equals(jobs[0].result().predictions)
    assert open_store().format == 3


def test_a_schedule_keeps_its_history(jobs):
    (run,) = shardscore.schedule.history("nightly")
    assert (run["job_id"], run["accuracy"], run["pinned"]) == (jobs[0].job_id, 0.75, True)


def test_reading_writes_nothing(jobs, cli):
    before = contents()
    assert [job["accuracy"] for job in cli("jobs", "--json").json] == [0.75, 0.75, None]
    cli("status", jobs[2].job_id)
    cli("wait", jobs[0].job_id, "--json")
    cli("compare", jobs[0].job_id, jobs[1].job_id)
    cli("schedule", "history", "nightly")
    cli("gc", "--older-than", "0s", "--dry-run")
    assert contents() == before


def test_gc_keeps_the_files_that_old_jobs_pinned(jobs):
    removed = shardscore.gc(timedelta(0))
    assert [Path(path).parent.name for path in removed["files"]] == ["models"]
    assert shardscore.run(test={"x": [9], "label": ["b"]}, model_from=jobs[0]).accuracy == 1


def test_a_new_fleet_finishes_the_jobs_that_an_old_one_left(cluster):
    finished, queued, half_done, unfitted, imported = opened("format-1-fleet")
    assert [job.status()["state"] for job in (queued, half_done)] == ["queued", "running"]
    cluster.fleet(1)
    expected = finished.result().report
    for job in (queued, half_done):
        report = job.wait(120).report
        assert (report["confusion"], report["unseen_labels"]) == (expected["confusion"], ["c", "d"])
    for job in (unfitted, imported):
        assert job.wait(120).predictions["prediction"].to_pylist() == list("ababa")
    assert shardscore.run(test=PICTURES["test"], model_from=imported).accuracy == 0.4


def test_an_old_job_pairs_with_a_new_one_and_still_has_its_pictures():
    old = opened("format-1-fleet")[0].result()
    new = shardscore.run(**PICTURES, k=1, shard_rows=3, baseline=old)
    assert (shardscore.compare(old, new)["paired_rows"], new.passed) == (5, True)
    assert old.html().count('alt="test row') == 3
