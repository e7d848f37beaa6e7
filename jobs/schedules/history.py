"""A schedule's history as rows."""

from typing import Any

from shardscore.jobs.job import Job
from shardscore.jobs.schedules.advance import finish_of_current_run
from shardscore.jobs.schedules.log import Finished, Run, Schedule
from shardscore.jobs.spec import JobSpec

_FROM_THE_FINISH = (
    "state",
    "error",
    "accuracy",
    "accuracy_interval",
    "gate_passed",
    "gate_message",
    "drift",
)


def history_rows(schedule: Schedule) -> list[dict[str, Any]]:
    dated = [
        (run.claim.slot, run_row(schedule, run, run.finish or _so_far(schedule, run)))
        for run in schedule.runs.values()
    ]
    skipped = _blank_row(schedule, Finished("skipped"))
    for skip in schedule.skips:
        dated += [(slot, skipped | {"reason": skip.reason}) for slot in skip.slots]
    dated.sort(key=lambda pair: pair[0])
    return [{"slot": slot.isoformat()} | row for slot, row in dated]


def _so_far(schedule: Schedule, run: Run) -> Finished:
    """How the current run stands. It may have ended without the log saying so yet."""
    job = Job(schedule.store, run.claim.job_id)
    has_started = job.store.exists(job.path("started"))
    return finish_of_current_run(schedule) or Finished("running" if has_started else "queued")


def _blank_row(schedule: Schedule, finish: Finished) -> dict[str, Any]:
    return {
        "job_id": None,
        "name": schedule.name,
        "tags": {},
        **{field: getattr(finish, field) for field in _FROM_THE_FINISH},
        "input_unchanged": False,
        "manual": False,
        "pinned": False,
        "alert": None,
        "reason": finish.error or finish.gate_message,
    }


def run_row(schedule: Schedule, run: Run, finish: Finished) -> dict[str, Any]:
    return _blank_row(schedule, finish) | {
        "job_id": run.claim.job_id if finish.had_job else None,
        "tags": JobSpec(tag=tuple(run.claim.options.get("tag", ()))).tags,
        "input_unchanged": finish.input_hash is not None and finish.input_hash == run.earlier_hash,
        "manual": run.claim.manual,
        "pinned": run.claim.job_id == schedule.pinned,
        "alert": run.alert,
    }
