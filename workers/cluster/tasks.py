"""The one Celery task: take a step's lease, run it, and decide if a failure deserves a retry."""

import gc
import logging
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

from cachetools import LRUCache, TTLCache, cached
from cachetools.func import ttl_cache
from celery import shared_task, signals

from shardscore.errors import (
    BrokerError,
    DamagedFileError,
    InputError,
    NewerFormatError,
    ShardscoreError,
)
from shardscore.jobs.job import Job
from shardscore.jobs.kinds import kind_of
from shardscore.jobs.plan import Action, Outcome, State, Step, failure
from shardscore.models.compute import machine
from shardscore.storage import open_store
from shardscore.storage.store import StoreUnavailableError
from shardscore.workers.broker import Broker
from shardscore.workers.broker.connection import TASK
from shardscore.workers.broker.leases import MOST_LOSSES, MOST_TRIES, Tries
from shardscore.workers.cluster import counters
from shardscore.workers.cluster.processes import WorkerSettings
from shardscore.workers.cluster.reconcile import enqueue_after, fail, refuse, warn_once
from shardscore.workers.logs import log_to_stderr

if TYPE_CHECKING:
    from shardscore.workers.runner import Runner

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2

_started_jobs = LRUCache[str, Job](maxsize=64)


@cache
def me() -> WorkerSettings:
    return WorkerSettings.inherited()


@cache
def broker() -> Broker:
    return Broker(None, open_store())


@cache
def runner() -> "Runner":
    from shardscore.models.compute.resources import Resources
    from shardscore.workers.runner import Runner

    device = "gpu" if me().has_gpu else "cpu"
    resources = Resources(device=device, device_required=me().device == "gpu")
    return Runner(resources, me().name, me().allowed_python)


@ttl_cache(ttl=0.5)
def count_sharers() -> machine.Sharers:
    return broker().roster.count_sharers(machine.host_id(), machine.shared_groups(), me().name)


@signals.setup_logging.connect  # type: ignore[untyped-decorator]
def _keep_our_logging(**_: object) -> None:
    log_to_stderr(log_format=me().log_format)


@signals.worker_process_init.connect  # type: ignore[untyped-decorator]
def _warm_up(**_: object) -> None:
    """Pay now for what would otherwise slow each worker's first step."""
    import numba.core.entrypoints
    import numpy as np

    runner()
    numba.core.entrypoints.init_all()  # Numba does these two in its first call of a kernel.
    numba.typeof(np.empty(0))
    gc.freeze()  # The collector need not go through all that has been imported.


@contextmanager
def _finishing_despite_sigterm() -> Iterator[None]:
    """A host that shuts down sends SIGTERM to every process. Our parent then waits for the step."""
    handler = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


@shared_task(name=TASK)  # type: ignore[untyped-decorator]
def run_step(job_id: str, step_text: str) -> None:
    try:
        with _finishing_despite_sigterm():
            if job := _open_job(job_id):
                step = Step.parse(step_text)
                if _attempt(job, step):
                    enqueue_after(broker(), job, step)
    except NewerFormatError as error:
        refuse(broker(), Job(broker().store, job_id), str(error))
    except ShardscoreError as error:  # Reconciling delivers the step again.
        warn_once(str(error))


def _open_job(job_id: str) -> Job | None:
    """The job, if it is unfinished and this worker can work on it."""
    job = Job(broker().store, job_id)
    if job.has_ended():
        return None
    if (known := _started_jobs.get(job_id)) and known.is_current():
        return known
    if job.is_submitted():
        kind_of(job.plan.setup.spec)  # Both raise for a job from a newer release.
        job.mark_started()
        _started_jobs[job_id] = job
        return job
    if job.owner() is None:
        reason = (
            f"It is not in {job.store.location} on {socket.gethostname()}, although that store "
            "has the same id as the job's. If one is a copy of the other, delete store.json in "
            "the copy, which gives it an id of its own, and start workers on it."
        )
        refuse(broker(), job, reason)
    return None


def _attempt(job: Job, step: Step) -> bool:
    """Return whether the step is done, or in another worker's hands."""
    leases = broker().leases
    lease = (job.id, str(step), me().name)
    if not leases.hold(*lease):
        return True
    done = False
    try:
        done = job.has(step) or _try(job, step)
    finally:
        if done:
            leases.release(*lease)
        else:
            leases.hold(*lease, _RETRY_SECONDS)
    return done


def _try(job: Job, step: Step) -> bool:
    """Run a step, and return whether it succeeded. Only a fault of its own uses up a try."""
    leases = broker().leases
    failed = False
    earlier = leases.start_try(job.id, str(step))
    if cause := _cause_to_give_up(step, earlier):
        fail(broker(), job, Outcome(State.FAILED, cause))
        return False
    if any(earlier):
        counters.RETRIES.inc()
    try:
        _execute(job, step)
    except (BrokerError, NewerFormatError, StoreUnavailableError):
        raise
    except Exception as error:
        if not _is_due(job, step):
            return False
        failed = True
        outcome = failure(error, f"In {step.name}: ")
        log.warning("Step failed. %s", outcome.error, extra={"fields": _fields(job, step)})
        if earlier.failed + 1 >= MOST_TRIES or isinstance(error, InputError | DamagedFileError):
            fail(broker(), job, outcome)
    finally:
        leases.end_try(job.id, str(step), failed=failed)
    return not failed


def _is_due(job: Job, step: Step) -> bool:
    """Not if its message is left over from before the job was submitted anew."""
    with suppress(DamagedFileError):
        return job.is_current() and step in job.next_steps()
    return True


def _cause_to_give_up(step: Step, earlier: Tries) -> str | None:
    advice = "If memory ran out, lower --shard-rows or add memory."
    if earlier.failed >= MOST_TRIES:
        what = f"killed its worker, or ran out of time, on {MOST_TRIES} tries"
    elif earlier.lost >= MOST_LOSSES:
        what = f"lost its whole worker on {MOST_LOSSES} tries in a row"
        advice += " It may also need longer than these workers live."
    else:
        return None
    return f"{step.name.capitalize()} {what}. {advice}"


def _fields(job: Job, step: Step) -> dict[str, object]:
    return {"job": job.id, "step": step.action.value, "shard": step.shard, "worker": me().name}


def _execute(job: Job, step: Step) -> None:
    resources = runner().resources
    sharers = count_sharers()
    resources.threads = machine.threads(sharers)
    resources.memory_bytes = machine.memory_bytes(sharers)
    started = time.perf_counter()
    rows, rejected = runner().run(job, step)
    seconds = time.perf_counter() - started
    if me().logs_steps:
        figures = {"rows": rows, "rejected": rejected, "seconds": round(seconds, 3)}
        log.info("Step done.", extra={"fields": _fields(job, step) | figures})
    counters.STEP_SECONDS.labels(step.action.value).observe(seconds)
    if step.action is Action.SCORE:
        counters.ROWS.inc(rows - rejected)
        counters.REJECTS.inc(rejected)
    if rows:
        _report_pace(job.id, rows, seconds)


@cached(TTLCache(maxsize=64, ttl=0.5), key=lambda job_id, *_: job_id)
def _report_pace(job_id: str, rows: int, seconds: float) -> None:
    """The cache holds this to twice a second for a job, however short its steps are."""
    broker().notices.put(f"rate:{me().name}", round(rows / seconds, 1), 60)
    broker().notices.add_sample(f"pace:{job_id}", seconds)
