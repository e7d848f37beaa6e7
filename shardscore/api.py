"""The Python API. Each function imports only what it uses, so that light calls start quickly."""

import logging
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import asdict
from datetime import timedelta
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Unpack

import msgspec

from shardscore.errors import DamagedFileError, InputError, NewerFormatError, StoreError
from shardscore.jobs.holds import holding, lasting_holds
from shardscore.jobs.job import Job, Progress, job_ids
from shardscore.jobs.outcome import Outcome
from shardscore.jobs.reports.destination import check_out
from shardscore.jobs.spec import merge_job_file, python_modules
from shardscore.jobs.status import seconds_left, status_of
from shardscore.keywords import Data, JobOptions
from shardscore.result import Result
from shardscore.storage import open_store
from shardscore.storage.store import Location, Store

if TYPE_CHECKING:
    from shardscore.jobs.dispatch.broker import Broker

log = logging.getLogger(__name__)

Device = Literal["auto", "cpu", "gpu"]


def _quietly(step: str, done: int, total: int) -> None:
    pass


def _broker(url: str | None, store: Store) -> "Broker":
    from shardscore.jobs.dispatch.broker import shared_broker

    return shared_broker(url, store)


def run(
    train: Data = None,
    test: Data = None,
    *,
    store: Location = None,
    workers: int | None = None,
    device: Device = "auto",
    out: Location = None,
    job_file: Location = None,
    progress: Progress = _quietly,
    allow_python: Collection[str] = (),
    **options: Unpack[JobOptions],
) -> Result:
    """Score now, in this process or through `workers` private Celery workers.

    `train` and `test` are each a path, an Arrow table, a DataFrame, a `(features, labels)` pair or,
    for `test`, features alone. `options` are those of `shardscore run`, as in `k=[1, 5]`.
    """
    from shardscore.workers.execution import Execution

    given = merge_job_file(job_file, {"train": train, "test": test, **options})
    if workers is not None and not isinstance(workers, Integral):
        raise InputError(f"workers must be a whole number, not {workers!r}.")
    check_out(out, given)
    allowed = python_modules(given) | set(allow_python)
    with lasting_holds():
        job = Execution(open_store(store), workers, device, allowed, progress).run(given)
        return _result(job, out)


def neighbours(
    train: Data,
    test: Data = None,
    *,
    store: Location = None,
    workers: int | None = None,
    device: Device = "auto",
    out: Location = None,
    job_file: Location = None,
    progress: Progress = _quietly,
    **options: Unpack[JobOptions],
) -> Result:
    """Find each test row's `k` nearest training rows or, with no `test`, each row's nearest others.

    No labels are needed. The result's `.neighbours` is a table of their rows, distances and ids.
    """
    given: dict[str, Any] = {"model": "neighbours", **options}
    given |= {"store": store, "workers": workers, "device": device, "out": out}
    return run(train, test, job_file=job_file, progress=progress, **given)


def _result(job: Job, out: Location) -> Result:
    result = Result(job)
    if out is not None:
        result.save(out)
    return result


def submit(
    train: Data = None,
    test: Data = None,
    *,
    store: Location = None,
    broker: str | None = None,
    job_file: Location = None,
    **options: Unpack[JobOptions],
) -> "JobHandle":
    """Shard the data and hand the job to the cluster. Takes the same data and options as `run`."""
    from shardscore.jobs.dispatch.client import StepFeeder, enqueue
    from shardscore.jobs.submit.submit import submit

    given = merge_job_file(job_file, {"train": train, "test": test, **options})
    opened = _broker(broker, open_store(store))
    opened.check()
    opened.check_versions()
    job = submit(
        opened.store,
        given,
        workers=opened.expected_workers(),
        on_step=StepFeeder(opened),
        allowed_python=python_modules(given),
    )
    enqueue(opened, job)
    return JobHandle(job, broker)


class JobHandle:
    """A submitted job. It lives in the store, so any process can get it again with `get_job`."""

    def __init__(self, job: Job, broker: str | None) -> None:
        self._job, self._url, self.job_id = job, broker, job.id

    def __repr__(self) -> str:
        return f"<shardscore job {self.job_id}>"

    @cached_property
    def _broker(self) -> "Broker":
        return _broker(self._url, self._job.store)

    def _refreshed(self) -> Job:
        """The job, unless it has been removed. A schedule's may have been submitted anew."""
        with suppress(DamagedFileError, NewerFormatError):
            if not self._job.is_current():
                self._job = Job(self._job.store, self.job_id)
                if self._job.owner() is None:
                    Job.find(self._job.store, self.job_id)
        return self._job

    def status(self) -> dict[str, Any]:
        """`job_id`, `state`, `shards` (`total`, `done`), `error`, `seconds_left` and `note`."""
        status = status_of(self._refreshed()) | {
            "seconds_left": None,
            "note": None,
        }
        if status["state"] in ("queued", "running"):
            status["seconds_left"] = seconds_left(self._job)
            if self._job.is_active():
                from shardscore.jobs.dispatch.client import cluster_view

                status |= cluster_view(self._broker, self._job)
        return status

    def wait(
        self, timeout: float | None = None, *, out: Location = None, progress: Progress = _quietly
    ) -> Result:
        """Raises JobFailedError if the job does not succeed, or TimeoutError after `timeout` s."""
        check_out(out, {})
        with ExitStack() as stack:
            if not (job := self._refreshed()).has_ended():
                from shardscore.jobs.dispatch.wait import wait

                with suppress(StoreError):  # A reader need not be allowed to write.
                    stack.enter_context(holding(job.store, job.folder))
                wait(self._broker, job, progress, timeout)
            return _result(self._refreshed(), out)

    def result(self) -> Result:
        """The result of a job that has succeeded."""
        return Result(self._refreshed())

    def cancel(self) -> bool:
        """Stop the job after its running shards. Return False if it had already ended."""
        if self._job.has_ended():
            return False
        self._job.store.mark_current_format()
        return self._job.finish(Outcome("cancelled"))

    def resume(
        self,
        *,
        cluster: bool | None = None,
        workers: int | None = None,
        device: Device = "auto",
        progress: Progress = _quietly,
        allow_python: Collection[str] = (),
    ) -> "JobHandle":
        """Do what the job still lacks: here, or on the cluster, in which case `wait` for it.

        By default a submitted job goes back to the cluster, and one from `run` runs here.
        """
        from shardscore.jobs.submit.resume import is_whole, reopened

        job = self._refreshed()
        if is_whole(job):
            return self
        if cluster is None:
            cluster = workers is None and (owner := job.owner()) is not None and not owner.runs_it
        if not cluster:
            from shardscore.workers.execution import Execution

            Execution(job.store, workers, device, frozenset(allow_python), progress).resume(job)
            return self
        from shardscore.jobs.dispatch.client import StepFeeder, enqueue

        self._broker.check()
        self._broker.check_versions()
        self._broker.forget(job.id)
        with reopened(job, runs_it=False) as feed:
            if feed:
                feed.store_shards(StepFeeder(self._broker))
        enqueue(self._broker, job)
        return self


def get_job(job_id: Any, *, store: Location = None, broker: str | None = None) -> JobHandle:
    """The job with this id or result, or the newest one for `latest`."""
    return JobHandle(Job.find(open_store(store), getattr(job_id, "job_id", job_id)), broker)


def list_jobs(*, store: Location = None) -> list[dict[str, Any]]:
    """Each job's status, oldest first."""
    opened = open_store(store)
    jobs = (Job(opened, name) for name in job_ids(opened))
    return [status_of(job) for job in jobs if job.is_submitted()]


def list_workers(*, store: Location = None, broker: str | None = None) -> list[dict[str, Any]]:
    """The store's live workers."""
    opened = _broker(broker, open_store(store))
    opened.check()
    workers = opened.members("worker")
    if not workers and (reason := opened.idle_reason()):
        log.warning("%s", reason)
    shown = ("name", "host", "pid", "device", "step", "rows_per_second")
    return [{name: msgspec.structs.asdict(worker)[name] for name in shown} for worker in workers]


def scale(workers: int, *, store: Location = None, broker: str | None = None) -> dict[str, int]:
    """Set the total number of workers, and return each running fleet's share."""
    from shardscore.workers.cluster.supervisor import scale

    return scale(_broker(broker, open_store(store)), workers)


def gc(
    older_than: timedelta = timedelta(days=30), *, dry_run: bool = False, store: Location = None
) -> dict[str, Any]:
    """Remove old finished jobs, abandoned submits, and the training sets and models left unused."""
    if not isinstance(older_than, timedelta) or older_than < timedelta(0):
        raise InputError(
            f"older_than must be an age such as timedelta(days=30), not {older_than!r}."
        )
    from shardscore.jobs.cleanup import collect
    from shardscore.jobs.schedules.advance import protected_jobs

    opened = open_store(store)
    removed = collect(opened, older_than.total_seconds(), protected_jobs(opened), dry_run=dry_run)
    return asdict(removed) | {"dry_run": dry_run}
