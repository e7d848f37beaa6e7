"""`gc`: removing old jobs, abandoned submits, and the shared files that no job uses."""

import re
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

from shardscore.errors import StoreError
from shardscore.jobs.job import GC_LOCK, GC_LOCK_SECONDS, Job, job_ids
from shardscore.storage.store import Store

_OURS = re.compile(r"arrays/[0-9a-f]{32}\.npy|models/[0-9a-f]{32}\.parquet|drafts/[0-9a-f]{16}")
"""The store's folder may also hold files of the user's."""
_SILENT_SECONDS = 24 * 3600  # After this long without a write, a submitter is taken to be dead.


@dataclass
class Removed:
    jobs: list[str] = field(default_factory=list)
    abandoned: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    bytes: int = 0


def remove_job(job: Job) -> None:
    """The manifest goes first, so that a job is never seen in part."""
    job.store.delete(job.path("manifest.json"))
    job.deactivate()
    job.store.delete_folder(job.folder)


def is_over(job: Job) -> bool:
    if not job.is_submitted():
        owner = job.owner()
        return owner is not None and owner.is_known_dead()
    return job.status()["state"] not in ("queued", "running")


def needed_baselines(store: Store, jobs: Collection[str]) -> set[str]:
    """The jobs that unfinished ones will be compared with."""
    unfinished = (job for job in (Job(store, name) for name in jobs) if not is_over(job))
    paths = (path for job in unfinished for path in job.pins())
    return {path.removeprefix("jobs/") for path in paths if path.startswith("jobs/")}


def collect(store: Store, older_than_seconds: float, keep: set[str], *, dry_run: bool) -> Removed:
    """Remove what was last written before the given age, except the jobs in `keep`."""
    removed, now, names = Removed(), time.time(), job_ids(store)
    keep = keep | needed_baselines(store, names)
    for job in (Job(store, name) for name in names if name not in keep):
        files, submitted = store.files(job.folder), job.is_submitted()
        age = now - max((written for _, _, written in files), default=now)
        if age >= older_than_seconds and (
            is_over(job) or (not submitted and age > _SILENT_SECONDS)
        ):
            (removed.jobs if submitted else removed.abandoned).append(job.id)
            removed.bytes += sum(size for _, size, _ in files)
            if not dry_run:
                remove_job(job)
    shared = {
        path: size
        for folder, least in (("arrays", 0), ("models", 0), ("drafts", 3600))
        for path, size, written in store.files(folder)
        if now - written >= max(least, older_than_seconds) and _OURS.fullmatch(path)
    }
    gone = {*removed.jobs, *removed.abandoned}
    kept = [Job(store, name) for name in names if name not in gone]
    settled = {job.id for job in kept if job.is_submitted()}  # These will pin nothing more.
    used = {path for job in kept for path in job.pins()}
    unused = [path for path in shared if path not in used]
    if not dry_run and unused:
        unused = _delete_unless_pinned(store, unused, settled)
    removed.files = unused
    removed.bytes += sum(shared[path] for path in unused)
    return removed


def _delete_unless_pinned(store: Store, paths: list[str], settled: set[str]) -> list[str]:
    """Lock, and then read the pins again: see `Job.pin`."""
    with suppress(FileNotFoundError, ValueError):
        if float(store.read(GC_LOCK)) < time.time() - GC_LOCK_SECONDS:
            store.delete(GC_LOCK)
    deadline = time.time() + GC_LOCK_SECONDS / 2
    if not store.create(GC_LOCK, str(time.time()).encode()):
        raise StoreError(f"Another gc is at work in {store.location}. Try again in a minute.")
    try:
        jobs = (Job(store, name) for name in job_ids(store) if name not in settled)
        used, deleted = {path for job in jobs for path in job.pins()}, []
        for path in paths:
            if path not in used and time.time() < deadline:
                store.delete(path)
                deleted.append(path)
        return deleted
    finally:
        store.delete(GC_LOCK)
