"""The one recovery path: enqueue each step that is not queued, leased or stored.

Only a few of a job's steps are in the queue at a time, so that jobs share the fleet. The next ones
wait in a Redis list, from which each finishing step enqueues another: a shortcut only, since every
round of reconciling rebuilds that list from the store.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

from shardscore.errors import BrokerError, DamagedFileError, StoreError
from shardscore.jobs.dispatch.broker import (
    GPU_QUEUE,
    KEEP_SECONDS,
    QUEUES,
    STEP_QUEUE,
    URGENT_QUEUE,
    Broker,
)
from shardscore.jobs.job import Job, Outcome, Progress, failure, job_ids
from shardscore.jobs.step import FIT, Action, Step

log = logging.getLogger(__name__)

_LOOKAHEAD, _LOOKAHEAD_PER_WORKER = 500, 50


class Reconciler:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._jobs: dict[str, Job] = {}

    def everything(self) -> None:
        """Reconcile all unfinished jobs, unless another process has done so in the last second."""
        broker = self._broker
        if not broker.redis.set(broker.key("reconciling"), 1, nx=True, px=900):
            return
        active = job_ids(broker.store, "active")
        self._jobs = {name: self._jobs.get(name) or Job(broker.store, name) for name in active}
        backlog = reconcile(broker, list(self._jobs.values()))
        broker.redis.set(broker.key("backlog"), backlog, ex=30)


def reconcile(broker: Broker, jobs: list[Job]) -> int:
    """Return how many steps the jobs are ready for."""
    if not jobs:
        return 0
    workers = broker.members("worker")
    has_gpu = any(worker.device == "gpu" for worker in workers)
    queued: dict[str, set[str]] = {job.id: set() for job in jobs}
    for name in broker.queued(QUEUES if has_gpu else (URGENT_QUEUE, STEP_QUEUE)):
        job_id, _, step = name.partition(":")
        queued.get(job_id, set()).add(step)
    backlog, window = 0, 1 + max(1, -(-len(workers) // len(jobs)))
    for job in jobs:
        try:
            steps = list(map(str, _ready_steps(broker, job)))
        except StoreError as error:
            log.warning("%s", error)
            if isinstance(error, DamagedFileError):
                fail(broker, job, failure(error))
            continue
        backlog += len(steps)
        steps = steps[: _LOOKAHEAD + _LOOKAHEAD_PER_WORKER * len(workers)]
        owners = (
            broker.redis.mget([broker.key("lease", job.id, step) for step in steps])
            if steps
            else []
        )
        waiting = [s for s, owner in zip(steps, owners, strict=True) if not owner]
        idle = len(waiting) == len(steps) and not queued[job.id]
        waiting = [step for step in waiting if step not in queued[job.id]]
        room, todo = max(0, window - len(queued[job.id])), broker.key("todo", job.id)
        pipeline = broker.redis.pipeline().delete(todo)
        if later := waiting[room:]:
            pipeline.rpush(todo, *later).expire(todo, 600)
        pipeline.execute()
        for place, step in enumerate(waiting[:room]):
            # A job with nothing under way goes first, so it waits only for a running shard.
            queue = URGENT_QUEUE if idle and place == 0 else STEP_QUEUE
            broker.send(job.id, step, GPU_QUEUE if step == str(FIT) and has_gpu else queue)
    return backlog


def _ready_steps(broker: Broker, job: Job) -> list[Step]:
    if not job.is_submitted():
        return []
    if (unsaved := unsaved_failure(broker, job)) is not None:
        job.finish(unsaved)
    if steps := job.next_steps():
        return steps
    job.deactivate()
    broker.forget(job.id)
    if not job.has_ended() and job.is_submitted():  # It was resumed just now.
        job.activate()
    return []


def follow(broker: Broker, job: Job, finished: Step) -> None:
    """Enqueue what comes after a step, without waiting for the next round."""
    if finished.action is Action.SCORE and (step := broker.redis.lpop(broker.key("todo", job.id))):
        broker.send(job.id, step, STEP_QUEUE)
    else:
        reconcile(broker, [job])


def fail(broker: Broker, job: Job, outcome: Outcome) -> None:
    """Fail a job. If the store is too full even for that, Redis carries the cause until it can."""
    try:
        job.finish(outcome)
    except StoreError:
        broker.redis.set(
            broker.key("failure", job.id), msgspec.json.encode(outcome), ex=KEEP_SECONDS
        )


def unsaved_failure(broker: Broker, job: Job) -> Outcome | None:
    saved = broker.redis.get(broker.key("failure", job.id))
    return msgspec.json.decode(saved, type=Outcome) if saved else None


def cluster_view(broker: Broker, job: Job) -> dict[str, Any]:
    """What only Redis can add to the status of an unfinished job."""
    try:
        with broker.explained():
            if outcome := unsaved_failure(broker, job):
                return {"state": outcome.state, "error": outcome.error, "seconds_left": None}
            note = broker.idle_reason()
    except BrokerError as error:
        note = str(error)
    return {"note": note, "seconds_left": None} if note else {}


def wait(
    broker: Broker,
    job: Job,
    progress: Progress,
    timeout_seconds: float | None,
    mend: Callable[[], object],
) -> None:
    """Wait for a job to succeed, calling `mend` each second. Redis may come and go meanwhile."""
    started = time.monotonic()
    checked, shown, said = started - 0.8, 0.0, None
    while (outcome := job.outcome()) is None:
        now = time.monotonic()
        if timeout_seconds is not None and now - started > timeout_seconds:
            raise TimeoutError(f"Job {job.id} is still unfinished after {timeout_seconds:g} s.")
        if now - checked >= 1:
            checked, note = now, None
            if (status := Job.find(job.store, job.id).status())["state"] == "failed":
                outcome = Outcome("failed", status["error"])
                break
            try:
                with broker.explained():
                    if outcome := unsaved_failure(broker, job):
                        break
                    mend()
                    note = broker.idle_reason() if now - started > 3 and job.is_active() else None
            except BrokerError as error:
                note = f"{error} Still waiting."
            if note and note != said:
                log.warning("%s", note)
            said = note
        if now - shown >= 0.3:
            shown = now
            with suppress(StoreError):
                progress(*job.progress())
        time.sleep(min(0.2, max(0.005, (now - started) / 50)))
    job.require_success(outcome)
