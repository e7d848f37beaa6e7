"""Comparing jobs from Python."""

import logging
from typing import Any

from shardscore.jobs.job import Job
from shardscore.storage import open_store
from shardscore.storage.store import Location
from shardscore.wording import naming_keywords

log = logging.getLogger(__name__)


@naming_keywords
def compare(a: Any, b: Any = None, *more: Any, store: Location = None) -> dict[str, Any]:
    """Compare the accuracy of jobs, each given as an id, a name, a handle or a result.

    For two jobs, this says how the second differs from the first. Any other number are ranked, and
    each is tested against the best with Holm's correction.
    """
    from shardscore.jobs.evaluate import compare as comparing
    from shardscore.jobs.results.facts import Results

    jobs = [job for job in (a, b, *more) if job is not None]
    found = [getattr(job, "_job", None) or Job.find(open_store(store), job) for job in jobs]
    distinct = {job.id: job for job in found}.values()
    for job in distinct:
        if job.report().get("test_is_training"):
            log.warning("Job %s scored its own training rows, so its accuracy is too high.", job.id)
    if len(found) == 2:
        return comparing.compare(*map(Results, found))
    return comparing.rank([Results(job) for job in distinct])
