"""Putting outputs in a folder of the user's."""

import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from shardscore.errors import ShardscoreError
from shardscore.jobs.job import REJECTED, REPORT, Job
from shardscore.jobs.kinds import kind_of, main_output
from shardscore.jobs.plan import State
from shardscore.jobs.reports.destination import (
    CSV_OUTPUTS,
    OUTPUTS,
    PAGE,
    Folder,
    check_out,
    inputs_among,
    staged,
)
from shardscore.jobs.reports.page import history_page, report_page, stored_page
from shardscore.jobs.reports.schema import Report, report_of
from shardscore.jobs.reports.training import write_tensorboard
from shardscore.storage.store import Store

log = logging.getLogger(__name__)


def export(job: Job, report: Report, out: Folder, *, csv: bool, tensorboard: bool) -> Path:
    main = main_output(job.spec)
    options = msgspec.structs.asdict(job.plan.setup.spec)
    stored = (main, REJECTED, REPORT)
    further = kind_of(job.spec).exports(job)
    csv_name = str(Path(main).with_suffix(".csv"))
    names = [*stored, PAGE, *further, *([csv_name] if csv else [])]
    check_out(out, options, tensorboard=tensorboard, names=names)
    folder = Path(out).expanduser()
    others = [folder / name for name in OUTPUTS + CSV_OUTPUTS if name not in names]
    others = [path for path in others if path.is_file()]
    earlier_job = _job_of_report(folder)
    if earlier_job == job.id:
        others = []
    # An earlier job's files must not pass for this one's, but they may be the only copies.
    inputs = inputs_among(others, options)
    stale = [path for path in others if earlier_job and path not in inputs]
    with staged(folder, {path.name: f"{path.name}.old" for path in stale}) as stage:
        for name in stored:
            shutil.copyfile(job.output(name), stage / name)
        (stage / PAGE).write_text(stored_page(job, report), "utf-8")
        for name, write in further.items():
            with open(stage / name, "wb") as file:
                write(file)
        if csv:
            from shardscore.jobs.reports.spreadsheet import write_csv

            write_csv(stage / main, stage / csv_name, report["classes"])
        if tensorboard and not os.path.exists(folder / "tensorboard" / job.id):
            write_tensorboard(report, stage / "tensorboard" / job.id)
    for path in others:
        moved = f" It is now {path.name}.old." if path in stale else ""
        log.warning("%s is not from this job.%s", path, moved)
    return folder


class _AnyReport(msgspec.Struct):
    job_id: str


def _job_of_report(folder: Path) -> str | None:
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode((folder / REPORT).read_bytes(), type=_AnyReport).job_id
    return None


def export_history(store: Store, name: str, rows: list[dict[str, Any]], out: str) -> Path:
    """Write history.html, and beside it the report of each run that is still stored."""
    check_out(out, {}, names=["history.html"])
    folder = Path(out).expanduser()
    linked = set()
    with staged(folder) as stage:
        for job in (Job(store, row["job_id"]) for row in rows if row["state"] == State.SUCCEEDED):
            with suppress(ShardscoreError):
                if not (folder / (page := f"{job.id}.html")).exists():
                    (stage / page).write_text(report_page(job, report_of(job)), "utf-8")
                linked.add(job.id)
        (stage / "history.html").write_text(history_page(name, rows, linked), "utf-8")
    return folder / "history.html"
