"""Making the job of a run that has been claimed."""

from datetime import datetime, timedelta

from shardscore.errors import JobFailedError
from shardscore.jobs.job import Job
from shardscore.jobs.plan import Outcome, failure
from shardscore.jobs.schedules.definition import require_known
from shardscore.jobs.schedules.log import Claimed, Schedule
from shardscore.storage.store import Store, StoreUnavailableError
from shardscore.workers.broker import Broker
from shardscore.workers.cluster.client import StepFeeder, enqueue

_MANUAL_GRACE = timedelta(seconds=30)  # How long `run-now` has to take its job in hand.


def needs_submitting(store: Store, claim: Claimed, now: datetime) -> bool:
    """Whether a supervisor should submit this run's job. `run-now` submits its own."""
    job = Job(store, claim.job_id)
    if job.input_is_read() or job.has_ended():
        return False
    require_known(claim.options)
    if not claim.manual:
        return True
    owner = job.owner()
    return owner.is_gone(store, job.folder) if owner else now - claim.slot > _MANUAL_GRACE


def fire(
    schedule: Schedule, job_id: str, broker: Broker, allowed_python: frozenset[str] = frozenset()
) -> str | None:
    """Submit a claimed run's job, reading its inputs now. If that fails, record and return why."""
    from shardscore.jobs.submit.resolve import is_reserved_name
    from shardscore.jobs.submit.submit import submit

    options = dict(schedule.runs[job_id].claim.options)
    if not is_reserved_name(schedule.name):
        options["name"] = schedule.name
    try:
        job = submit(
            schedule.store,
            options,
            job_id=job_id,
            workers=broker.expected_workers(),
            on_step=StepFeeder(broker),
            allowed_python=allowed_python,
        )
    except StoreUnavailableError:
        raise
    except JobFailedError as error:  # The job has recorded it, unless a rival has taken over.
        return str(error)
    except Exception as error:
        outcome = failure(error)
        give_up(Job(schedule.store, job_id), outcome)
        return outcome.error
    enqueue(broker, job)
    return None


def give_up(job: Job, outcome: Outcome) -> None:
    """The schedule finds a run's ending in its job's folder, even if the job never had a plan."""
    if not job.input_is_read():
        job.finish(outcome)
