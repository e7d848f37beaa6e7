"""A schedule's history as rows."""

from typing import Any

import msgspec

from shardscore.jobs.job import Job
from shardscore.jobs.schedules.advance import ended
from shardscore.jobs.schedules.log import Finished, Run, Schedule


def history_rows(schedule: Schedule) -> list[dict[str, Any]]:
    runs = [(run.claim.slot, _run_row(schedule, run)) for run in schedule.runs.values()]
    blank = {"job_id": None, **msgspec.structs.asdict(Finished("skipped"))}
    blank |= {"manual": False, "pinned": False, "alert": None}
    skips = [
        (slot, blank | {"reason": skip.reason}) for skip in schedule.skips for slot in skip.slots
    ]
    rows = sorted(runs + skips, key=lambda pair: pair[0])
    return [{"slot": slot.isoformat()} | row for slot, row in rows]


def _run_row(schedule: Schedule, run: Run) -> dict[str, Any]:
    job, finish = Job(schedule.store, run.claim.job_id), run.finish or ended(schedule)
    if finish is None:
        finish = Finished("running" if job.store.exists(job.path("started")) else "queued")
    return {
        "job_id": job.id,
        **msgspec.structs.asdict(finish),
        "manual": run.claim.manual,
        "pinned": job.id == schedule.pinned,
        "alert": run.alert,
        "reason": finish.error or finish.gate_message,
    }
