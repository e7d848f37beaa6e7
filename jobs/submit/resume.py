"""Letting a job go on that has stopped, or whose files are damaged."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardscore.errors import DamagedFileError
from shardscore.jobs.job import Job, stopping_on_error
from shardscore.jobs.results.shard_result import discard_damaged_results
from shardscore.jobs.submit.feed import Feed


def is_whole(job: Job) -> bool:
    """Discard any damaged results, and say whether the job has succeeded and lacks nothing."""
    discard_damaged_results(job)
    outcome = job.outcome()
    if outcome and outcome.state == "succeeded" and len(job.done_shards()) == job.shard_count():
        with suppress(DamagedFileError):
            return all(job.output(name) for name in outcome.checksums)
    return False


@contextmanager
def reopened(job: Job, *, runs_it: bool) -> Iterator[Feed | None]:
    """Take a job over, and yield its input if that has to be read again.

    If it cannot be, this raises before anything has changed.
    """
    feed = Feed.again(job)
    with job.owned(runs_it=runs_it):
        if runs_it:
            job.deactivate()
        if feed and not runs_it and job.input_is_read():
            feed.store_shards(reopening=True)  # Workers would take an absent shard for a lost one.
            feed = None
        job.reopen()
        if not runs_it:
            job.activate()
        with stopping_on_error(job):
            yield feed
