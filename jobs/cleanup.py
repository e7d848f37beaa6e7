"""`gc`: removing old jobs, abandoned submits, and the shared files that no job uses."""

import re
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from shardscore.errors import NewerFormatError, StoreError
from shardscore.jobs.holds import GC_LOCK, GC_LOCK_SECONDS, gc_is_running, live_holds
from shardscore.jobs.job import Job, job_ids
from shardscore.jobs.plan import UNFINISHED
from shardscore.jobs.status import status_of, submitted_at
from shardscore.storage.store import Store

_SHARED_FOLDERS = {"arrays": 0, "models": 0, "features": 0, "drafts": 3600}
"""Each with the least age, in seconds, at which a file in it may go."""
_OURS = re.compile(
    r"arrays/[0-9a-f]{32}\.npy(\.damaged)?|models/[0-9a-f]{32}\.parquet|drafts/[0-9a-f]{16}"
    r"|features/[0-9a-f]{32}/\w+\.(json|parquet)"
)
"""The store's folder may also hold files of the user's."""
_SILENT_SECONDS = 24 * 3600  # After this long without a write, a submitter is taken to be dead.
_STARTING_SECONDS = 10  # A new job's folder exists for a moment before its hold does.


@dataclass
class Removed:
    jobs: list[str] = field(default_factory=list)
    abandoned: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    bytes: int = 0


def remove_job(job: Job) -> None:
    """The manifest goes first, so that a job is never seen in part."""
    job.store.delete(job.manifest_path)
    job.deactivate()
    job.store.delete_folder(job.folder)


def is_over(job: Job) -> bool:
    """Whether nothing more will happen to a job, and nobody is still delivering it."""
    try:
        if job.is_submitted():
            over = status_of(job)["state"] not in UNFINISHED
        elif owner := job.owner():
            over = owner.is_gone(job.store, job.folder) and not job.is_submitted()
        else:
            age = time.time() - submitted_at(job.id).timestamp()
            over = age > _STARTING_SECONDS or bool(set(job.store.names(job.folder)) - {"holds"})
    except NewerFormatError:
        return False
    return over and not live_holds(job.store, job.folder)


def needed_baselines(store: Store, jobs: Collection[str]) -> set[str]:
    """The jobs that unfinished ones will be compared with."""
    unfinished = (job for job in (Job(store, name) for name in jobs) if not is_over(job))
    paths = (path for job in unfinished for path in job.pins())
    return {path.removeprefix("jobs/") for path in paths if path.startswith("jobs/")}


def collect(store: Store, older_than_seconds: float, keep: set[str], *, dry_run: bool) -> Removed:
    """Remove what was last written before the given age, except the jobs in `keep`."""
    removed = Removed()
    now = time.time()
    names = job_ids(store)
    keep = keep | needed_baselines(store, names)
    for job in (Job(store, name) for name in names if name not in keep):
        files = store.files(job.folder)
        submitted = job.is_submitted()
        times = [written for _, _, written in files] or [submitted_at(job.id).timestamp()]
        age = max(0, now - max(times))
        silent = not submitted and age > _SILENT_SECONDS
        if age >= older_than_seconds and (silent or is_over(job)):
            (removed.jobs if submitted else removed.abandoned).append(job.id)
            removed.bytes += sum(size for _, size, _ in files)
            if not dry_run:
                remove_job(job)
    shared = {
        path: size
        for folder, least_age in _SHARED_FOLDERS.items()
        for path, size, written in store.files(folder)
        if now - written >= max(least_age, older_than_seconds) and _OURS.fullmatch(path)
    }
    gone = {*removed.jobs, *removed.abandoned}
    kept = [Job(store, name) for name in names if name not in gone]
    settled = {job.id for job in kept if job.has_ended()}  # These will pin nothing more.
    used = {path for job in kept for path in job.pins()}
    unused = [path for path in shared if path not in used]
    if not dry_run and unused:
        unused = _delete_unless_pinned(store, unused, settled)
    removed.files = unused
    removed.bytes += sum(shared[path] for path in unused)
    return removed


def _delete_unless_pinned(store: Store, paths: list[str], settled: set[str]) -> list[str]:
    """Lock, and then read the pins again: see `Job.pin`."""
    if store.exists(GC_LOCK) and not gc_is_running(store):
        store.delete(GC_LOCK)
    deadline = time.time() + GC_LOCK_SECONDS / 2
    if not store.create(GC_LOCK, str(time.time()).encode()):
        raise StoreError(f"Another gc is at work in {store.location}. Try again in a minute.")
    try:
        jobs = (Job(store, name) for name in job_ids(store) if name not in settled)
        used = {path for job in jobs for path in job.pins()}
        deleted = []
        for path in paths:
            if path not in used and time.time() < deadline:
                store.delete(path)
                deleted.append(path)
        return deleted
    finally:
        store.delete(GC_LOCK)
