"""The one Celery task: take a step's lease, run it, and decide if a failure deserves a retry."""

import logging
import os
import time
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from celery import shared_task, signals

from shardscore.errors import BrokerError, DamagedFileError, InputError, ShardscoreError
from shardscore.jobs.dispatch.broker import MOST_TRIES, TASK, Broker
from shardscore.jobs.dispatch.reconcile import fail, follow
from shardscore.jobs.job import Job, Outcome, failure
from shardscore.jobs.step import Step
from shardscore.storage import open_store
from shardscore.workers.cluster.processes import DEVICE, NAME
from shardscore.workers.compute import machine
from shardscore.workers.logs import log_to_stderr

if TYPE_CHECKING:
    from shardscore.workers.runner import Runner

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2


@cache
def broker() -> Broker:
    return Broker(None, open_store())


@cache
def runner() -> "Runner":
    from shardscore.workers.compute.resources import Resources
    from shardscore.workers.runner import Runner

    return Runner(Resources(device=os.environ[DEVICE]), os.environ[NAME])


@lru_cache(maxsize=64)
def _job(job_id: str) -> Job:
    job = Job(broker().store, job_id)
    job.mark_started()
    return job


@signals.setup_logging.connect  # type: ignore[untyped-decorator]
def _keep_our_logging(**_: object) -> None:
    log_to_stderr()


@signals.worker_process_init.connect  # type: ignore[untyped-decorator]
def _warm_up(**_: object) -> None:
    runner()


@shared_task(name=TASK)  # type: ignore[untyped-decorator]
def run_step(job_id: str, step_text: str) -> None:
    step = Step.parse(step_text)
    try:
        with broker().explained():
            probe = Job(broker().store, job_id)
            if probe.has_ended() or not probe.is_submitted():
                return
            if _attempt(probe, step):
                follow(broker(), _job(job_id), step)
    except ShardscoreError as error:  # Reconciling delivers the step again.
        log.warning("%s", error)


def _attempt(job: Job, step: Step) -> bool:
    """Return whether the step is in hand, here or elsewhere."""
    redis, lease, me = broker(), f"{job.id}:{step}", os.environ[NAME]
    if not redis.hold(lease, me):
        return True
    try:
        job = _job(job.id)
        if not job.has(step):
            if redis.count_try(lease) > MOST_TRIES:
                message = (
                    f"{step.name.capitalize()} killed its worker, or ran out of time, on "
                    f"{MOST_TRIES} tries. If memory ran out, lower --shard-rows or add memory."
                )
                fail(redis, job, Outcome("failed", message))
                return False
            _execute(job, step)
    except Exception as error:
        if isinstance(error, BrokerError) or "redis" in type(error).__module__:
            raise
        log.warning("Job %s, %s: %s", job.id, step.name, error)
        tries = int(redis.redis.hget(redis.key("tries", job.id), lease) or redis.count_try(lease))
        if tries >= MOST_TRIES or isinstance(error, InputError | DamagedFileError):
            fail(redis, job, failure(error, f"In {step.name}: "))
        redis.hold(lease, me, _RETRY_SECONDS)
        return False
    redis.release(lease, me)
    return True


def _execute(job: Job, step: Step) -> None:
    redis, me = broker(), os.environ[NAME]
    sharers = redis.count_sharers(machine.cores_key(), me)
    resources, started = runner().resources, time.perf_counter()
    resources.threads, resources.memory_bytes = (
        machine.threads(sharers),
        machine.memory_bytes(sharers),
    )
    rows = runner().execute(job, step)
    pipeline = redis.redis.pipeline().hdel(redis.key("tries", job.id), f"{job.id}:{step}")
    if rows:
        pipeline.set(redis.key("rate", me), round(rows / (time.perf_counter() - started), 1), ex=60)
    pipeline.execute()
