"""Moving a schedule on to a given time, and its history so far.

Any number of processes may move one on at once.
"""

from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice, product, takewhile
from typing import Any

from shardscore.errors import DamagedFileError, InputError, NewerFormatError
from shardscore.jobs.cleanup import is_over, needed_baselines, remove_job
from shardscore.jobs.job import JOB_ID, Job, job_ids, new_job_id
from shardscore.jobs.options import is_model_file
from shardscore.jobs.plan import State
from shardscore.jobs.schedules.definition import PINNED
from shardscore.jobs.schedules.log import (
    Claimed,
    Event,
    Finished,
    Run,
    Schedule,
    Skipped,
    schedule_names,
)
from shardscore.jobs.spec import JobSpec
from shardscore.storage.store import Store

_SLOTS_AN_EVENT = 10_000
_FROM_THE_FINISH = (
    "state",
    "error",
    "accuracy",
    "accuracy_interval",
    "gate_passed",
    "gate_message",
    "drift",
)


def advance(schedule: Schedule, now: datetime, *, skip_reason: str | None = None) -> None:
    """Record the last run's end and account for each due slot. With a `skip_reason`, start none."""
    schedule.refresh()
    while event := finish_of_current_run(schedule) or _event_for_due_slots(
        schedule, now, skip_reason
    ):
        schedule.append(event)


def finish_of_current_run(schedule: Schedule) -> Finished | None:
    if schedule.current is None:
        return None
    job = Job(schedule.store, schedule.current.claim.job_id)
    if (outcome := job.outcome_or_dead_owner()) is None:
        return None
    time = datetime.fromtimestamp(outcome.time, UTC)
    if outcome.state != State.SUCCEEDED:
        return Finished(outcome.state, outcome.error, had_job=job.is_submitted(), time=time)
    try:
        report = job.report()
    except DamagedFileError as error:
        return Finished(State.FAILED, str(error), time=time)
    gate = report["gate"]
    failed = [check["message"] for check in gate["checks"] if not check["passed"]] if gate else []
    return Finished(
        State.SUCCEEDED,
        accuracy=report["accuracy"],
        accuracy_interval=report["accuracy_interval"],
        gate_passed=gate and gate["passed"],
        gate_message=" ".join(failed) or None,
        drift=report.get("drift"),
        input_hash=report["inputs"]["test"]["hash"],
        time=time,
    )


def _event_for_due_slots(
    schedule: Schedule, now: datetime, skip_reason: str | None
) -> Event | None:
    if (definition := schedule.definition) is None:
        return None
    slots = takewhile(lambda slot: slot <= now, definition.slots_after(schedule.accounted_until))
    if not (due := list(islice(slots, _SLOTS_AN_EVENT))):
        return None
    if schedule.paused:
        return Skipped(due, "the schedule was paused")
    if len(due) > 1:
        return Skipped(due[:-1], "no worker was running")
    if schedule.current or skip_reason:
        return Skipped(due, skip_reason or "the last run had not finished")
    return Claimed(due[0], new_job_id(), definition.options_for(due[0], schedule.pinned))


def protected_jobs(store: Store) -> set[str]:
    """The jobs that schedules still need: pinned, unfinished, or named in their options."""
    needed: set[str] = set()
    for name in schedule_names(store):
        try:
            needed |= _needed_jobs(Schedule(store, name))
        except (DamagedFileError, NewerFormatError):  # Then it may need any job that it mentions.
            for path, _, _ in store.files(f"schedules/{name}"):
                needed.update(JOB_ID.findall(store.read(path).decode(errors="replace")))
    return needed


def _needed_jobs(schedule: Schedule) -> set[str]:
    needed = {schedule.pinned} if schedule.pinned else set()
    option_sets = [schedule.definition.options] if schedule.definition else []
    if schedule.current:
        needed.add(schedule.current.claim.job_id)
        option_sets.append(schedule.current.claim.options)
    for given, option in product(option_sets, ("baseline", "model_from")):
        if (name := given.get(option)) and name != PINNED and not is_model_file(name):
            with suppress(InputError):
                needed.add(Job.find(schedule.store, name, option).id)
    return needed


def prune(schedule: Schedule) -> None:
    """Remove the stored jobs of all but the last `keep` runs. Their history stays."""
    if schedule.definition is None or schedule.definition.keep is None:
        return
    store = schedule.store
    stored = set(job_ids(store))
    finished = [name for name, run in schedule.runs.items() if run.finish and name in stored]
    whole = [name for name in finished if Job(store, name).is_submitted()]
    if surplus := set(finished) - set(whole[-schedule.definition.keep :]) - {schedule.pinned}:
        active = job_ids(store, "active")
        for name in surplus - protected_jobs(store) - needed_baselines(store, active):
            job = Job(store, str(name))
            if is_over(job):
                remove_job(job)


def history_rows(schedule: Schedule) -> list[dict[str, Any]]:
    dated = [
        (run.claim.slot, run_row(schedule, run, run.finish or _so_far(schedule, run)))
        for run in schedule.runs.values()
    ]
    skipped = _blank_row(schedule, Finished(State.SKIPPED))
    for skip in schedule.skips:
        dated += [(slot, skipped | {"reason": skip.reason}) for slot in skip.slots]
    dated.sort(key=lambda pair: pair[0])
    return [{"slot": slot.isoformat()} | row for slot, row in dated]


def _so_far(schedule: Schedule, run: Run) -> Finished:
    """How the current run stands. It may have ended without the log saying so yet."""
    job = Job(schedule.store, run.claim.job_id)
    has_started = job.store.exists(job.path("started"))
    return finish_of_current_run(schedule) or Finished(
        State.RUNNING if has_started else State.QUEUED
    )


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
