"""After each fault a job ends as an undisturbed one does, or fails with its cause named."""

import os
import resource
import signal
from pathlib import Path

import numpy as np
import pytest

import shardscore
from shardscore import JobFailedError
from shardscore.storage import open_store
from shardscore.workers.broker import STEP_QUEUE, Broker
from shardscore.workers.broker.leases import MOST_LOSSES, MOST_TRIES
from tests.fleet.leases import lease_key, outlive_a_lease
from tests.harness import COMMAND, Snag, blobs, family, is_alive, send, step_process, until

JOB = blobs() | {"shard_rows": 20}


def assert_undisturbed(job, **options):
    result = job.wait(timeout=120)
    expected = shardscore.run(**JOB | options, store="undisturbed")
    assert result.predictions.equals(expected.predictions)
    assert result.report["confusion"] == expected.report["confusion"]
    return result


def results(job):
    return Path(f".shardscore/jobs/{job.job_id}/results")


@pytest.mark.parametrize("victim", ["child", "worker", "fleet"])
def test_kill_9(cluster, victim):
    fleet = cluster.fleet(2 if victim == "fleet" else 1)
    job, snag = cluster.submit_snagged(3, **JOB)
    snag.wait()
    worker = cluster.worker_on(job, 3)
    snag.restore()
    victims = {"child": [step_process(worker)], "worker": family(worker["pid"])}
    send(victims.get(victim) or family(fleet.pid), signal.SIGKILL)
    if victim == "fleet":
        until(lambda: "No worker is alive" in (job.status()["note"] or ""))
        cluster.fleet(1)
    assert_undisturbed(job)


@pytest.mark.parametrize("ready", [True, False])
def test_a_killed_supervisor_leaves_no_workers_behind(cluster, ready):
    fleet = cluster.fleet(int(ready), "--count", 1)
    processes = until(lambda: family(fleet.pid)[1:])
    fleet.kill(), cluster.stop_redis()
    until(lambda: not any(map(is_alive, processes)))


def test_sigterm_to_every_process_lets_the_step_finish(cluster):
    fleet = cluster.fleet(1)
    job, snag = cluster.submit_snagged(0, **JOB)
    snag.wait()
    send([fleet, *family(cluster.worker_on(job, 0)["pid"])], signal.SIGTERM)
    until(lambda: "Stopping" in cluster.log())
    snag.release()
    assert fleet.wait(60) == 0
    assert job.status()["shards"]["done"] == 1


def test_cancelling_a_fit_frees_its_worker(cluster):
    cluster.fleet(1)
    endless = cluster.submit(**JOB, model="softmax", solver="sgd", epochs=10**9, tolerance=0)
    cluster.worker_on(endless, "fit")
    endless.cancel()
    assert_undisturbed(cluster.submit(**JOB))


def test_a_frozen_worker_wakes_after_its_shard_was_redone(cluster):
    cluster.fleet(2)
    job, snag = cluster.submit_snagged(3, **JOB)
    snag.wait()
    send(frozen := family(cluster.worker_on(job, 3)["pid"]), signal.SIGSTOP)
    snag.release()
    job.wait(timeout=120)
    stored = {path: path.read_bytes() for path in results(job).iterdir()}
    send(frozen, signal.SIGCONT)
    until(lambda: [worker["step"] for worker in cluster.workers()] == [None, None])
    assert {path: path.read_bytes() for path in results(job).iterdir()} == stored
    assert_undisturbed(job)


def test_a_killed_reducer(cluster):
    cluster.fleet(1)
    job, last = cluster.submit_snagged(19, **JOB)
    last.wait()
    snag = Snag(next(results(job).iterdir()))
    last.release()
    snag.wait()
    snag.restore()
    send(family(cluster.worker_on(job, "reduce")["pid"]), signal.SIGKILL)
    assert_undisturbed(job)


@pytest.mark.parametrize("fault", ["flushed", "restarted"])
def test_redis_is_flushed_or_comes_back_empty(cluster, fault):
    cluster.fleet(1)
    job, snag = cluster.submit_snagged(3, **JOB)
    waiter = cluster.spawn([*COMMAND, "wait", job.job_id])
    snag.wait()
    cluster.redis.flushall() if fault == "flushed" else cluster.stop_redis()
    snag.release()
    if fault == "restarted":
        until(lambda: "Still waiting" in cluster.log())
        assert "Cannot use Redis" in job.status()["note"]
        cluster.start_redis()
    assert waiter.wait(120) == 0
    assert_undisturbed(job)
    assert "Traceback" not in cluster.log()


def test_steps_delivered_twice_are_counted_once(cluster):
    job = cluster.submit(**JOB)
    broker = Broker(cluster.url, open_store())
    for step in [*range(20), "reduce"] * 2:
        broker.send(job.job_id, str(step), STEP_QUEUE)
    cluster.fleet(2)
    assert sum(w["shards"] for w in assert_undisturbed(job).report["workers"]) == 20


def test_a_slow_first_shard_keeps_its_place_and_its_lease(cluster):
    cluster.fleet(2)
    job, snag = cluster.submit_snagged(0, **(options := JOB | {"test_rows": 12, "shard_rows": 1}))
    snag.wait()
    until(lambda: job.status()["shards"]["done"] == 11)
    outlive_a_lease(cluster, job, 0)
    assert [w["step"] for w in cluster.workers() if w["step"]] == [f"{job.job_id}:0"]
    snag.release()
    assert_undisturbed(job, **options)


def test_a_shard_that_always_kills_its_process_fails_only_its_job(cluster):
    cluster.fleet(1)
    job, snag = cluster.submit_snagged(3, **JOB)
    other = cluster.submit(**JOB)
    for _ in range(3):
        snag.wait()
        snag.renew()
        send([child := step_process(cluster.worker_on(job, 3))], signal.SIGKILL)
        until(lambda child=child: not is_alive(child))
    with pytest.raises(JobFailedError, match=r"Shard 3 killed its worker.* 3 tries"):
        job.wait(timeout=120)
    assert_undisturbed(other)
    assert job.status()["shards"]["done"] >= 3
    snag.restore()
    assert_undisturbed(job.resume())


def test_a_shard_outlives_more_lost_workers_than_it_has_tries(cluster):
    cluster.fleet(1)
    job, snag = cluster.submit_snagged(0, **(options := JOB | {"shard_rows": 400}))
    for _ in range(MOST_TRIES + 1):
        snag.wait()
        snag.renew()
        send(victims := family(cluster.worker_on(job, 0)["pid"]), signal.SIGKILL)
        until(lambda victims=victims: not any(map(is_alive, victims)))
        cluster.redis.delete(lease_key(cluster, job, 0))  # As it would lapse.
        cluster.redis.delete(*cluster.redis.keys("*:held:*"))
    snag.wait()
    snag.release()
    assert_undisturbed(job, **options)


def test_a_shard_that_always_takes_its_whole_worker_with_it_fails_in_the_end(cluster):
    job, broker = cluster.submit(**JOB), Broker(cluster.url, open_store())
    for _ in range(MOST_LOSSES):
        broker.leases.start_try(job.job_id, "3")
    cluster.fleet(1)
    with pytest.raises(JobFailedError, match="Shard 3 lost its whole worker on 20 tries"):
        job.wait(timeout=120)


def test_a_hung_step_is_ended_by_the_time_limit(cluster):
    shardscore.run(**JOB, store="undisturbed")  # So that no step has to compile.
    cluster.fleet(1, SHARDSCORE_STEP_SECONDS="8")
    job, snag = cluster.submit_snagged(3, **JOB)
    snag.wait()
    snag.restore()
    assert_undisturbed(job)


def test_a_full_disk_fails_the_job_with_its_cause_and_it_resumes(cluster):
    cluster.fleet(1)
    job, snag = cluster.submit_snagged(3, **JOB)
    snag.wait()
    child = step_process(cluster.worker_on(job, 3))
    done = job.status()["shards"]["done"]
    child.rlimit(resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    snag.release()
    with pytest.raises(JobFailedError, match=r"Cannot write .*free space"):
        job.wait(timeout=120)
    assert job.status()["shards"]["done"] == done > 0
    child.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert_undisturbed(job.resume())


@pytest.fixture
def many_shards():
    np.savez("data.npz", *blobs(2000)["train"])
    return ["--train", "data.npz", "--test", "data.npz", "--shard-rows", 2]


def test_shards_are_scored_during_the_submit_whose_death_fails_the_job(cluster, many_shards):
    cluster.fleet(1)
    submitter = cluster.spawn([*COMMAND, "submit", *many_shards])
    until(lambda: len(list(Path().glob(".shardscore/jobs/*/shards/*"))) > 20)
    submitter.send_signal(signal.SIGSTOP)
    job = shardscore.get_job("latest")
    until(lambda: job.status()["shards"]["done"] > 10)
    assert job.status()["state"] == "running"
    submitter.kill(), submitter.wait()
    until(lambda: not os.listdir(".shardscore/active"))
    with pytest.raises(JobFailedError, match="submitter ended before"):
        job.result()


def test_a_submitter_killed_after_sharding_loses_nothing(cluster, many_shards):
    submitter = cluster.spawn([*COMMAND, "submit", *many_shards[:4], "--wait"])
    until(lambda: any(job["rows"] for job in shardscore.list_jobs()))
    submitter.kill()
    cluster.redis.flushall()
    cluster.fleet(1)
    until(lambda: shardscore.list_jobs()[0]["state"] == "succeeded")


@pytest.mark.parametrize("workers", [[], ["--workers", 2]])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_an_interrupted_run_cleans_up_and_resumes(cluster, many_shards, cli, workers, number):
    process = cluster.spawn([*COMMAND, "run", *many_shards, *workers])
    first = until(lambda: next(Path().glob(".shardscore/jobs/*/results/*"), None))
    processes, stored = family(process.pid), first.read_bytes()
    os.killpg(process.pid, number)
    assert process.wait(60) == (-number if number == signal.SIGKILL else 1)
    until(lambda: not any(map(is_alive, processes)))
    assert "Traceback" not in cluster.log()
    assert cli("status", "latest", "--json").json["state"] in ("cancelled", "failed")
    report = cli("resume", "latest", "--json").json
    assert first.read_bytes() == stored
    assert report["confusion"] == shardscore.run("data.npz", "data.npz").report["confusion"]
