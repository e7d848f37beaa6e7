"""format-1/ is a store written by release 0.1.0. It must open in every later one: never remake it.

It holds a KNN job that a schedule has pinned, a softmax job, and a cancelled job with one shard of
three done, all on the same data.
"""

import shutil
from pathlib import Path

import pytest

import shardscore


@pytest.fixture
def jobs():
    shutil.copytree(Path(__file__).with_name("format-1"), ".shardscore")
    return [shardscore.get_job(job["job_id"]) for job in shardscore.list_jobs()]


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


def test_a_schedule_keeps_its_history(jobs):
    (run,) = shardscore.schedule.history("nightly")
    assert (run["job_id"], run["accuracy"], run["pinned"]) == (jobs[0].job_id, 0.75, True)
