"""The Python API. Each function imports only what it uses, so that light calls start quickly."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

import msgspec

from shardscore.errors import BrokerError
from shardscore.jobs.job import Job, Outcome, Progress, job_ids, stopping_on_error
from shardscore.jobs.spec import merge_job_file
from shardscore.result import Result
from shardscore.storage import open_store
from shardscore.storage.store import Location, Store

if TYPE_CHECKING:
    from shardscore.jobs.dispatch.broker import Broker

log = logging.getLogger(__name__)


def _quietly(step: str, done: int, total: int) -> None:
    pass


def _broker(url: str | None, store: Store) -> "Broker":
    from shardscore.jobs.dispatch.broker import shared_broker

    return shared_broker(url, store)


@contextmanager
def _executor(
    store: Store, workers: int | None, device: str
) -> Iterator[Callable[[Job, Progress], None]]:
    if workers is not None:
        from shardscore.workers.cluster.private_cluster import private_cluster

        with private_cluster(store, workers, device) as execute:
            yield execute
        return
    from shardscore.workers.compute.machine import usable_gpus

    chosen = "gpu" if usable_gpus(device) else "cpu"

    def here(job: Job, progress: Progress) -> None:
        from shardscore.workers.in_process import run_here

        run_here(job, chosen, progress)

    yield here


def run(
    train: Any = None,
    test: Any = None,
    *,
    store: Location = None,
    workers: int | None = None,
    device: str = "auto",
    out: Location = None,
    job_file: Location = None,
    progress: Progress = _quietly,
    **options: Any,
) -> Result:
    """Score now, in this process or through `workers` private Celery workers.

    `train` and `test` are each a path, an Arrow table, a DataFrame, a `(features, labels)` pair or,
    for `test`, features alone. `options` are those of `shardscore run`, as in `k=[1, 5]`.
    """
    from shardscore.jobs.submit.submit import submit

    opened, given = (
        open_store(store),
        merge_job_file(job_file, {"train": train, "test": test, **options}),
    )
    with _executor(opened, workers, device) as execute:
        job = submit(opened, given, runs_it=True)
        with stopping_on_error(job):
            execute(job, progress)
    return _result(job, out)


def _result(job: Job, out: Location) -> Result:
    result = Result(job)
    if out is not None:
        result.save(out)
    return result


def submit(
    train: Any = None,
    test: Any = None,
    *,
    store: Location = None,
    broker: str | None = None,
    job_file: Location = None,
    **options: Any,
) -> "JobHandle":
    """Shard the data and hand the job to the cluster. Takes the same data and options as `run`."""
    from shardscore.jobs.submit.submit import submit

    opened, given = (
        open_store(store),
        merge_job_file(job_file, {"train": train, "test": test, **options}),
    )
    _broker(broker, opened).check()
    handle = JobHandle(submit(opened, given, runs_it=False), broker)
    handle._enqueue()
    return handle


class JobHandle:
    """A submitted job. It lives in the store, so any process can get it again with `get_job`."""

    def __init__(self, job: Job, broker: str | None) -> None:
        self._job, self._url, self.job_id = job, broker, job.id

    def __repr__(self) -> str:
        return f"<shardscore job {self.job_id}>"

    @cached_property
    def _broker(self) -> "Broker":
        return _broker(self._url, self._job.store)

    def _enqueue(self) -> None:
        """A shortcut only: the job is in the store, where any fleet finds it within a second."""
        from shardscore.jobs.dispatch.reconcile import reconcile

        try:
            with self._broker.explained():
                reconcile(self._broker, [self._job])
                if reason := self._broker.idle_reason():
                    log.warning("%s The job waits for one.", reason)
        except BrokerError as error:
            log.warning("%s The job is stored, and starts when Redis is back.", error)

    def status(self) -> dict[str, Any]:
        """`job_id`, `state`, `shards` (`total`, `done`), `error`, `seconds_left` and `note`."""
        status = Job.find(self._job.store, self.job_id).status() | {
            "seconds_left": None,
            "note": None,
        }
        if status["state"] in ("queued", "running"):
            status["seconds_left"] = self._job.seconds_left()
            if self._job.is_active():
                from shardscore.jobs.dispatch.reconcile import cluster_view

                status |= cluster_view(self._broker, self._job)
        return status

    def wait(
        self, timeout: float | None = None, *, out: Location = None, progress: Progress = _quietly
    ) -> Result:
        """Raises JobFailedError if the job does not succeed, or TimeoutError after `timeout` s."""
        if not self._job.has_ended():
            from shardscore.jobs.dispatch.reconcile import Reconciler, wait

            Job.find(self._job.store, self.job_id)
            wait(self._broker, self._job, progress, timeout, Reconciler(self._broker).everything)
        return _result(self._job, out)

    def result(self) -> Result:
        """The result of a job that has succeeded."""
        return Result(self._job)

    def cancel(self) -> bool:
        """Stop the job after its running shards. Return False if it had already ended."""
        return self._job.finish(Outcome("cancelled"))

    def resume(
        self,
        *,
        cluster: bool | None = None,
        workers: int | None = None,
        device: str = "auto",
        progress: Progress = _quietly,
    ) -> "JobHandle":
        """Do what the job still lacks: here, or on the cluster, in which case `wait` for it.

        By default a submitted job goes back to the cluster, and one from `run` runs here.
        """
        from shardscore.jobs.results.shard_result import discard_damaged_results

        job, owner = self._job, self._job.owner()
        _ = job.manifest
        discard_damaged_results(job)
        if cluster is None:
            cluster = workers is None and owner is not None and not owner.runs_it
        if cluster:
            self._broker.check()
            with self._broker.explained():
                self._broker.forget(job.id)
            job.own(runs_it=False)
            job.reopen()
            job.activate()
            self._enqueue()
            return self
        with _executor(job.store, workers, device) as execute:
            job.own(runs_it=True)
            job.deactivate()
            job.reopen()
            with stopping_on_error(job):
                execute(job, progress)
        return self


def get_job(job_id: Any, *, store: Location = None, broker: str | None = None) -> JobHandle:
    """The job with this id or result, or the newest one for `latest`."""
    return JobHandle(Job.find(open_store(store), getattr(job_id, "job_id", job_id)), broker)


def list_jobs(*, store: Location = None) -> list[dict[str, Any]]:
    """Each job's status, oldest first."""
    opened = open_store(store)
    jobs = (Job(opened, name) for name in job_ids(opened))
    return [job.status() for job in jobs if job.is_submitted()]


def list_workers(*, store: Location = None, broker: str | None = None) -> list[dict[str, Any]]:
    """The store's live workers."""
    opened = _broker(broker, open_store(store))
    opened.check()
    with opened.explained():
        workers = opened.members("worker")
        if not workers and (reason := opened.idle_reason()):
            log.warning("%s", reason)
    shown = ("name", "host", "pid", "device", "step", "rows_per_second")
    return [{name: msgspec.structs.asdict(worker)[name] for name in shown} for worker in workers]


def scale(workers: int, *, store: Location = None, broker: str | None = None) -> dict[str, int]:
    """Set the total number of workers, and return each running fleet's share."""
    from shardscore.workers.cluster.supervisor import scale

    return scale(_broker(broker, open_store(store)), workers)


def compare(a: Any, b: Any, *, store: Location = None) -> dict[str, Any]:
    """How job B differs from job A. Each is a job id, a handle or a result."""
    from shardscore.jobs.evaluate.compare import compare

    first, second = (getattr(x, "_job", None) or Job.find(open_store(store), x) for x in (a, b))
    for job in (first, second):
        job.require_success()
    return compare(first, second)


def gc(
    older_than: timedelta = timedelta(days=30), *, dry_run: bool = False, store: Location = None
) -> dict[str, Any]:
    """Remove old finished jobs, abandoned submits, and the training sets and models left unused."""
    from shardscore.jobs.cleanup import collect
    from shardscore.jobs.schedules.advance import protected_jobs

    opened = open_store(store)
    removed = collect(opened, older_than.total_seconds(), protected_jobs(opened), dry_run=dry_run)
    return asdict(removed) | {"dry_run": dry_run}
