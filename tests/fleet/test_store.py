"""Damaged files, formats, reuse and `gc`. None of this needs Redis."""

import threading
from datetime import timedelta
from pathlib import Path

import pytest

import shardscore
from shardscore.jobs.kinds import knn_loading
from shardscore.jobs.submit.submit import submit
from shardscore.models.compute.resources import Resources
from shardscore.storage import open_store
from shardscore.workers.runner import Runner
from tests.harness import blobs

JOB = blobs() | {"shard_rows": 100}
STORE = Path(".shardscore")


def started(steps, **options):
    """A job with some of its steps done."""
    job = submit(open_store(), JOB | options)
    for _ in range(steps):
        Runner(Resources()).run(job, job.next_steps()[0])
    return job


@pytest.fixture(params=["truncated", "altered", "emptied"])
def damage(request):
    def spoil(pattern):
        path = max(STORE.glob(pattern), key=lambda path: path.stat().st_size)
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.unlink()
        path.write_bytes(content[: {"truncated": -9, "altered": None, "emptied": 0}[request.param]])
        return path

    return spoil


@pytest.mark.parametrize(
    ("pattern", "steps", "model"),
    [
        ("jobs/*/results/*", 2, "knn"),
        ("jobs/*/results/*", 5, "knn"),
        ("models/*", 1, "softmax"),
        ("jobs/*/outcome.json", 5, "knn"),
    ],
)
def test_what_can_be_made_again_is(damage, pattern, steps, model):
    job = started(steps, model=model)
    damage(pattern)
    result = shardscore.get_job(job.id).resume(cluster=False).result()
    undisturbed = shardscore.run(**JOB, model=model, store="other")
    assert shardscore.compare(result, undisturbed)["paired_rows"] == 400
    assert result.predictions.equals(undisturbed.predictions)


@pytest.mark.parametrize("pattern", ["jobs/*/shards/*", "arrays/*", "jobs/*/manifest.json"])
def test_damaged_input_fails_the_job_by_name_and_a_new_job_succeeds(damage, pattern, cli):
    job = started(0)
    assert f"{damage(pattern).name} is damaged" in cli("resume", job.id, "--local", code=1).err
    assert cli("jobs", "--json").json[0]["state"] == "failed"
    assert shardscore.run(**JOB).accuracy == shardscore.run(**JOB, store="other").accuracy


def test_a_damaged_output_is_never_handed_out(damage, cli):
    expected = shardscore.run(**JOB).predictions
    damage("jobs/*/predictions.parquet")
    assert "resume" in cli("report", "latest", "--out", "out", code=1).err
    assert shardscore.get_job("latest").resume(cluster=False).result().predictions.equals(expected)


def test_one_job_split_between_the_engines(monkeypatch):
    job = started(2, neighbours=True)
    monkeypatch.setattr(knn_loading, "engine_for", lambda *_: "tensorflow")
    result = shardscore.get_job(job.id).resume(cluster=False).result()
    assert [(w["engine"], w["shards"]) for w in result.report["workers"]] == [
        ("numba", 2),
        ("tensorflow", 2),
    ]
    monkeypatch.setattr(knn_loading, "engine_for", lambda *_: "numba")
    assert result.predictions.equals(shardscore.run(**JOB, neighbours=True).predictions)


def test_a_newer_format_is_refused(cli):
    STORE.mkdir()
    (STORE / "store.json").write_text('{"format": 99, "unknown": true}')
    for words in (["worker"], ["jobs"], ["gc"]):
        assert "Upgrade shardscore" in cli(*words, code=1).err


def test_a_write_is_whole_or_absent_and_the_first_wins():
    def broken(file):
        file.write(b"half")
        raise KeyError

    store = open_store()
    with pytest.raises(KeyError):
        store.create("a", broken)
    assert [store.create("a", content) for content in (b"1", b"2")] == [True, False]
    assert [(path, store.read("a")) for path, _, _ in store.files("")] == [("/a", b"1")]


def test_gc_keeps_what_is_young_or_in_use():
    old, running = shardscore.run(**blobs(seed=1)), started(1)
    shardscore.run(**JOB)
    assert len(list(STORE.glob("arrays/*"))) == 4
    assert shardscore.gc(timedelta(hours=1))["jobs"] == []
    planned = shardscore.gc(timedelta(0), dry_run=True)
    assert (old.job_id in planned["jobs"], len(shardscore.list_jobs())) == (True, 3)
    assert shardscore.gc(timedelta(0)) == planned | {"dry_run": False}
    assert len(list(STORE.glob("arrays/*"))) == 2
    assert (
        shardscore.get_job(running.id).resume(cluster=False).result().report["rows"]["scored"]
        == 400
    )


def test_gc_spares_the_users_own_files_and_a_removed_job_says_so():
    job = shardscore.get_job(shardscore.run(**JOB, store="."), store=".")
    for path in (mine := [Path("models/mine.parquet"), Path("arrays/mine.npy")]):
        path.parent.mkdir(exist_ok=True), path.touch()
    assert len(shardscore.gc(timedelta(0), store=".")["files"]) == 2
    assert all(path.exists() for path in mine)
    for call in (job.status, job.wait):
        with pytest.raises(shardscore.InputError, match="no job"):
            call()


def test_gc_is_safe_beside_submits_of_the_same_training_set():
    stop = threading.Event()

    def collect():
        while not stop.is_set():
            shardscore.gc(timedelta(0))

    collector = threading.Thread(target=collect)
    collector.start()
    try:
        for _ in range(40):
            job = started(0)
            assert all(job.store.exists(path) for path in job.model.paths)
            shardscore.get_job(job.id).cancel()
    finally:
        stop.set()
        collector.join()
