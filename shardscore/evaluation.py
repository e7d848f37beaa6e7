"""Working with other tools: judging their predictions, and handing them an encoder's features."""

import os
import shutil
from pathlib import Path
from typing import Any

import msgspec

from shardscore.api import run
from shardscore.errors import InputError
from shardscore.jobs.job import REPORT, Job
from shardscore.result import Result
from shardscore.storage import open_store
from shardscore.storage.store import Location
from shardscore.wording import naming_keywords


@naming_keywords
def evaluate(
    data: Any, prediction: str | None = None, scores: Any = None, **options: Any
) -> Result:
    """Make a job of the predictions or scores in a file or table. It takes the options of `run`."""
    if prediction is None and scores is None and options.get("job_file") is None:
        raise InputError("Name the column of predictions with --prediction, or give --scores.")
    return run(test=data, prediction=prediction, scores=scores, **options)


@naming_keywords
def export_features(job: Any, out: str | os.PathLike[str], *, store: Location = None) -> list[Path]:
    """Write the features of a job with an encoder. `job` is its id, name, handle or result."""
    from shardscore.jobs.encoding.export import FILE_NAMES, write_features
    from shardscore.jobs.reports.destination import check_out, staged

    found = getattr(job, "_job", None) or Job.find(open_store(store), job)
    found.require_success()
    check_out(out, msgspec.structs.asdict(found.spec), names=FILE_NAMES)
    with staged(out) as stage:
        names = write_features(found, stage)
        # A report marks a folder as outputs, which reading the folder around it then skips.
        if not Path(out, REPORT).expanduser().exists():
            shutil.copyfile(found.output(REPORT), stage / REPORT)
    return [Path(out).expanduser() / name for name in names]
