"""The one recovery path: enqueue each step that is not queued, leased or stored.

Only a few of a job's steps are in the queue at a time, so that jobs share the fleet. The rest
stand in the job's waiting line in Redis, from which each finishing step enqueues another. The line
is a shortcut only, since reconciling refills it from the store.
"""

import logging
import math
import statistics
import time
from collections import defaultdict

import msgspec
from cachetools.func import ttl_cache

from shardscore.errors import BrokerError, DamagedFileError, StoreError
from shardscore.jobs.job import Job
from shardscore.jobs.plan import REDUCE, Action, Outcome, Step, failure
from shardscore.jobs.status import seconds_to_reduce
from shardscore.workers.broker import GPU_QUEUE, QUEUES, STEP_QUEUE, URGENT_QUEUE, Broker
from shardscore.workers.broker.leases import KEEP_SECONDS

log = logging.getLogger(__name__)

_GUESSED_STEP_SECONDS = 1.0
_REFUSAL_SECONDS = 5
_LARGE_FLEET = 8


class Backlog(msgspec.Struct):
    """The unfinished jobs, their steps that are ready or running, and those steps' likely time."""

    jobs: int = 0
    steps: int = 0
    seconds: float = 0.0


def rest_after(seconds: float) -> float:
    """How long to wait before listing a job's files again, after a listing that took so long.

    A listing grows with the job. Keeping it to a fixed share of the time keeps a shard's cost flat.
    """
    return min(20 * seconds, 30)


def reconcile(broker: Broker, jobs: list[Job], *, at_once: bool = False) -> Backlog:
    """Top up each job's share of the queue. Unless `at_once`, its listing may be put off."""
    backlog = Backlog()
    workers = broker.members("worker")
    has_gpu = any(worker.device == "gpu" for worker in workers)
    queued = defaultdict[str, set[str]](set, {job.id: set() for job in jobs})
    for job_id, step in broker.queued(QUEUES if has_gpu else (URGENT_QUEUE, STEP_QUEUE)):
        queued[job_id].add(step)
    workers_each = math.ceil(len(workers) / max(1, len(queued)))
    for job in jobs:
        resting = not at_once and broker.notices.get(f"rest:{job.id}", bool)
        if not resting and not _refill_line(broker, job, queued[job.id], workers_each):
            continue
        under_way = queued[job.id] | broker.leases.held(job.id)
        steps = max(1, len(under_way) + broker.count_waiting(job.id))
        backlog.jobs += 1
        backlog.steps += steps
        backlog.seconds += steps * _step_seconds(broker, job)
        room = 1 + max(1, workers_each) - len(queued[job.id])
        enqueue_next(broker, job, room, urgent=not under_way)
    return backlog


def _step_seconds(broker: Broker, job: Job) -> float:
    recent = broker.notices.recent_samples(f"pace:{job.id}")
    return statistics.median(recent or [_GUESSED_STEP_SECONDS])


def _refill_line(broker: Broker, job: Job, queued: set[str], workers: int) -> bool:
    """Return whether the job needs workers. Whatever is wrong with it stops no other job."""
    started = time.monotonic()
    try:
        if (steps := _ready_steps(broker, job)) is None:
            return False
        under_way = queued | broker.leases.held(job.id)
        add_to_line(broker, job, [step for step in steps if str(step) not in under_way])
        if workers >= _LARGE_FLEET and str(REDUCE) not in under_way:
            _line_up_early_reducer(broker, job, steps, workers)
    except BrokerError:
        raise
    except DamagedFileError as error:
        log.warning("%s", error)
        fail(broker, job, failure(error))
        return False
    except Exception as error:
        refuse(broker, job, str(failure(error).error))
        return False
    broker.notices.put(f"rest:{job.id}", True, rest_after(time.monotonic() - started))
    return True


def _ready_steps(broker: Broker, job: Job) -> list[Step] | None:
    """None for a job that does not exist yet, or that has ended and so leaves the index."""
    if (unsaved := unsaved_failure(broker, job)) is not None:
        job.finish(unsaved)
    if not job.has_ended():
        if not (job := current(job)).is_submitted():
            return None
        if job.input_is_read() or (ending := job.outcome_or_dead_owner()) is None:
            return job.next_steps()
        job.finish(ending)  # Its submitter has died.
    job.deactivate()
    broker.forget(job.id)
    if not job.has_ended() and job.is_submitted():  # It was resumed just now.
        job.activate()
    return None


def current(job: Job) -> Job:
    """The job as it now stands: a schedule's is submitted anew if its first submitter dies."""
    return job if job.is_current() else Job(job.store, job.id)


def add_to_line(broker: Broker, job: Job, steps: list[Step]) -> None:
    """Shards stand in their order, behind the other steps, on which they may depend."""
    places = {str(step): step.shard if step.action is Action.SCORE else -1 for step in steps}
    broker.add_waiting(job.id, places)


def _line_up_early_reducer(broker: Broker, job: Job, ready: list[Step], workers: int) -> None:
    """Have the reducer follow the last shards, so that a large fleet does not wait for it after.

    It needs the first shard's result. It gives up if a shard is late, and is then not tried again.
    """
    is_scoring = bool(ready) and ready[0].action is Action.SCORE and ready[0].shard > 0
    input_summary = job.input_summary() if is_scoring else None
    if input_summary and not broker.notices.get(f"reduced:{job.id}", bool):
        # From the end of the line, it would start about one step before the last shard is done.
        steps_early = max(0, seconds_to_reduce(job) / _step_seconds(broker, job) - 1)
        broker.add_waiting(job.id, {str(REDUCE): input_summary.shards - int(steps_early * workers)})


def enqueue_next(broker: Broker, job: Job, most: int, *, urgent: bool = False) -> int:
    """Move steps from a job's line to the queue, and return how many there were.

    The first step of an `urgent` job waits for one running shard, not for the queue.
    """
    steps = broker.take_waiting(job.id, most) if most > 0 else []
    for place, step in enumerate(steps):
        queue = URGENT_QUEUE if urgent and place == 0 else STEP_QUEUE
        is_fit = step.startswith(Action.FIT)
        if is_fit and any(worker.device == "gpu" for worker in broker.members("worker")):
            queue = GPU_QUEUE
        broker.send(job.id, step, queue)
    return len(steps)


def enqueue_after(broker: Broker, job: Job, finished: Step) -> None:
    """Keep a job going when one of its steps has finished, without waiting for the next round."""
    is_shard = finished.action in (Action.SCORE, Action.ENCODE, Action.TRIAL)
    if is_shard and (enqueue_next(broker, job, 1) or broker.leases.held(job.id, most=1)):
        return  # The last of them to finish will look in the store.
    if finished.action is Action.SCORE and not job.input_is_read():
        return  # The submitter will hand over the next.
    if finished == REDUCE:
        broker.notices.put(f"reduced:{job.id}", True, KEEP_SECONDS)
    reconcile(broker, [job], at_once=True)


def fail(broker: Broker, job: Job, outcome: Outcome) -> None:
    """Fail a job. If the store is too full even for that, Redis carries the cause until it can."""
    try:
        job.finish(outcome)
    except StoreError:
        broker.notices.put(f"failure:{job.id}", outcome, KEEP_SECONDS)


def unsaved_failure(broker: Broker, job: Job) -> Outcome | None:
    return broker.notices.get(f"failure:{job.id}", Outcome)


def refuse(broker: Broker, job: Job, reason: str) -> None:
    """Leave a job to others, and say why: in the log, and to whoever asks after the job."""
    warn_once(f"Job {job.id} is left alone. {reason}")
    broker.notices.put(f"refusal:{job.id}", reason, _REFUSAL_SECONDS)


def refusal(broker: Broker, job: Job) -> str | None:
    reason = broker.notices.get(f"refusal:{job.id}", str)
    return reason and f"A worker has left this job alone. {reason}"


@ttl_cache(maxsize=1000, ttl=600)
def warn_once(message: str) -> None:
    """Once in ten minutes, since what is tried each second goes wrong each second."""
    log.warning("%s", message)
