"""Making the job of a run that has been claimed."""

from datetime import UTC, datetime, timedelta

from shardscore.jobs.dispatch.broker import Broker
from shardscore.jobs.dispatch.client import enqueue
from shardscore.jobs.job import Job, failure
from shardscore.jobs.schedules.log import Finished, Schedule
from shardscore.storage.store import StoreUnavailableError

SUBMIT = "submit"
"""The name under which a submitter holds its lease and counts its tries."""

_MANUAL_GRACE = timedelta(seconds=30)  # `run-now` submits its own job, unless it is killed.


def needs_submitting(schedule: Schedule, now: datetime) -> bool:
    assert schedule.current
    claim = schedule.current.claim
    if Job(schedule.store, claim.job_id).is_submitted():
        return False
    return not claim.manual or now - claim.slot > _MANUAL_GRACE


def fire(
    schedule: Schedule, job_id: str, broker: Broker, allowed_python: frozenset[str] = frozenset()
) -> str | None:
    """Submit a claimed run's job, reading its inputs now. Record and return why not, if not."""
    from shardscore.jobs.submit.submit import submit

    options = schedule.runs[job_id].claim.options
    try:
        job = submit(schedule.store, options, runs_it=False, job_id=job_id)
    except StoreUnavailableError:
        raise
    except Exception as error:
        give_up(schedule, job_id, cause := str(failure(error).error))
        return cause
    enqueue(broker, job)
    return None


def give_up(schedule: Schedule, job_id: str, cause: str) -> None:
    schedule.refresh()
    while schedule.runs[job_id].finish is None and not Job(schedule.store, job_id).is_submitted():
        schedule.append(Finished("failed", cause, had_job=False, time=datetime.now(UTC)))
