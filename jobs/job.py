"""A job in the store: its files, its state, and the steps that it still lacks."""

import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, Literal

import msgspec
import xxhash

from shardscore.errors import (
    DamagedFileError,
    InputError,
    JobFailedError,
    ShardscoreError,
    StoreError,
)
from shardscore.jobs.manifest import Manifest
from shardscore.jobs.step import FIT, REDUCE, Action, Step
from shardscore.settings import redact
from shardscore.storage.records import damaged, read_record, write_record
from shardscore.storage.store import Store

REPORT, PREDICTIONS, REJECTED = "report.json", "predictions.parquet", "rejected.parquet"
GC_LOCK, GC_LOCK_SECONDS = "gc.lock", 60

_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Progress = Callable[[str, int, int], object]
"""Is told the current step, the shards done and the shards in all."""


class Outcome(msgspec.Struct, frozen=True):
    state: Literal["succeeded", "failed", "cancelled"]
    error: str | None = None
    checksums: dict[str, str] = {}
    final: bool = False
    """Whether the cause lies in the job's own data, so that resuming cannot help."""
    time: float = msgspec.field(default_factory=time.time)


def failure(error: BaseException, context: str = "") -> Outcome:
    cause = str(error) if isinstance(error, ShardscoreError) else f"{type(error).__name__}: {error}"
    return Outcome("failed", context + redact(cause), final=isinstance(error, InputError))


class Owner(msgspec.Struct, frozen=True):
    """The process that submits a job, and perhaps also runs it."""

    host: str
    pid: int
    runs_it: bool

    @classmethod
    def me(cls, *, runs_it: bool) -> "Owner":
        namespace = 0
        with suppress(OSError):
            namespace = os.stat("/proc/self/ns/pid").st_ino
        return cls(f"{socket.gethostname()}/{namespace}", os.getpid(), runs_it)

    def is_known_dead(self) -> bool:
        import psutil

        if self.host != Owner.me(runs_it=False).host:
            return False
        try:
            return psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True


def new_job_id() -> str:
    """Ids sort by the time of submission, in UTC."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03}{secrets.randbits(20):05x}"


def job_ids(store: Store, folder: str = "jobs") -> list[str]:
    return [name for name in store.names(folder) if _ID.fullmatch(name)]


class Job:
    def __init__(self, store: Store, job_id: str) -> None:
        self.store, self.id, self.folder = store, job_id, f"jobs/{job_id}"

    @classmethod
    def find(cls, store: Store, name: str) -> "Job":
        """The submitted job with this id, or the newest one for `latest`."""
        ids = reversed(job_ids(store)) if name == "latest" else filter(_ID.fullmatch, [name])
        for job in (cls(store, job_id) for job_id in ids):
            if job.is_submitted():
                return job
        raise InputError(
            f"There is no job {name!r} in {store.location}. List them with `shardscore jobs`, or "
            "name another store with --store."
        )

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def shard_path(self, attempt: str, index: int) -> str:
        return self.path(f"shards/{attempt}-{index:06}.parquet")

    def result_path(self, index: int) -> str:
        return self.path(f"results/{index:06}.parquet")

    def is_submitted(self) -> bool:
        return self.store.exists(self.path("manifest.json"))

    @cached_property
    def manifest(self) -> Manifest:
        if manifest := read_record(self.store, self.path("manifest.json"), Manifest):
            return manifest
        raise damaged(self.store, self.path("manifest.json"), "missing")

    def pin(self, path: str) -> None:
        """Keep `gc` from a shared file. Check that the file exists only after this returns.

        `gc` locks before it reads the pins, so either it sees this pin or we see its lock.
        """
        self.store.create(self.path(f"uses/{path.replace('/', '.', 1)}"), b"")
        deadline = time.monotonic() + GC_LOCK_SECONDS
        while self.store.exists(GC_LOCK) and time.monotonic() < deadline:
            with suppress(FileNotFoundError, ValueError):
                if float(self.store.read(GC_LOCK)) < time.time() - GC_LOCK_SECONDS:
                    return
            time.sleep(0.05)

    def pins(self) -> list[str]:
        return [name.replace(".", "/", 1) for name in self.store.names(self.path("uses"))]

    def own(self, *, runs_it: bool) -> None:
        _ = self.store.id
        self.store.delete(self.path("owner.json"))
        write_record(self.store, self.path("owner.json"), Owner.me(runs_it=runs_it))

    def owner(self) -> Owner | None:
        with suppress(DamagedFileError):
            return read_record(self.store, self.path("owner.json"), Owner)
        return None

    def activate(self) -> None:
        """Enter the index of jobs that the cluster has to finish."""
        self.store.create(f"active/{self.id}", b"")

    def is_active(self) -> bool:
        return self.store.exists(f"active/{self.id}")

    def deactivate(self) -> None:
        self.store.delete(f"active/{self.id}")

    def mark_started(self) -> None:
        self.store.create(self.path("started"), b"")

    def done_shards(self) -> set[int]:
        stems = (name.removesuffix(".parquet") for name in self.store.names(self.path("results")))
        return {int(stem) for stem in stems if stem.isdigit()}

    def has_ended(self) -> bool:
        return self.store.exists(self.path("outcome.json"))

    def has(self, step: Step) -> bool:
        if step == FIT:
            weights = self.manifest.model.weights_path
            return weights is None or self.store.exists(weights)
        return (
            self.has_ended() if step == REDUCE else self.store.exists(self.result_path(step.shard))
        )

    def next_steps(self) -> list[Step]:
        """The steps that can run now: fit once, then score each shard, then reduce."""
        if self.has_ended():
            return []
        if not self.has(FIT):
            return [FIT]
        done = self.done_shards()
        return [
            Step(Action.SCORE, at) for at in range(self.manifest.test.shards) if at not in done
        ] or [REDUCE]

    def progress(self) -> tuple[str, int, int]:
        """What a `Progress` function is told."""
        step = Step(Action.SCORE) if self.has(FIT) else FIT
        return str(step), len(self.done_shards()), self.manifest.test.shards

    def finish(self, outcome: Outcome) -> bool:
        """End the job, unless it has ended already."""
        return write_record(self.store, self.path("outcome.json"), outcome)

    def outcome(self) -> Outcome | None:
        try:
            if outcome := read_record(self.store, self.path("outcome.json"), Outcome):
                return outcome
        except DamagedFileError as error:
            return Outcome("failed", str(error))
        return None

    def reopen(self) -> None:
        """Let a stopped job go on, or one whose files are damaged. Finished shards are kept."""
        if (outcome := self.outcome()) is None:
            return
        if outcome.state == "succeeded" and len(self.done_shards()) == self.manifest.test.shards:
            with suppress(DamagedFileError):
                for name in outcome.checksums:
                    self.output(name)
                return
        for name in (REPORT, "report.html", PREDICTIONS, REJECTED, "outcome.json"):
            self.store.delete(self.path(name))

    def ending(self) -> Outcome | None:
        """The outcome, or a failure if the one process that could record it is dead."""
        owner = self.owner()
        orphaned = owner is not None and owner.runs_it and owner.is_known_dead()
        lost = Outcome("failed", "The process that ran it has ended.") if orphaned else None
        return self.outcome() or lost

    def status(self) -> dict[str, Any]:
        outcome = self.ending()
        try:
            total = self.manifest.test.shards
        except DamagedFileError as error:
            total, outcome = 0, Outcome("failed", str(error))
        done = total if outcome and outcome.state == "succeeded" else len(self.done_shards())
        state: State = "queued"
        if outcome or done or self.store.exists(self.path("started")):
            state = outcome.state if outcome else "running"
        return {
            "job_id": self.id,
            "state": state,
            "shards": {"total": total, "done": done},
            "error": outcome.error if outcome else None,
        }

    def seconds_left(self) -> float | None:
        """At the pace of the most recent shards."""
        times = sorted(written for _, _, written in self.store.files(self.path("results")))
        if len(recent := times[-100:]) < 2:
            return None
        pace = (max(time.time(), recent[-1]) - recent[0]) / (len(recent) - 1)
        return round(pace * (self.manifest.test.shards - len(times)), 1)

    def require_success(self, outcome: Outcome | None = None) -> Outcome:
        outcome = outcome or self.outcome()
        if outcome is None:
            raise JobFailedError(
                f"Job {self.id} has not finished. Try `shardscore wait {self.id}`."
            )
        if outcome.state != "succeeded":
            what = f"failed. {outcome.error}" if outcome.state == "failed" else "was cancelled."
            advice = f"\nFinished shards are kept; `shardscore resume {self.id}` does the rest."
            raise JobFailedError(f"Job {self.id} {what}{'' if outcome.final else advice}")
        return outcome

    def checksum(self, name: str) -> str:
        digest = xxhash.xxh3_64()
        with open(self.store.local_file(self.path(name)), "rb") as file:
            while chunk := file.read(2**18):
                digest.update(chunk)
        return digest.hexdigest()

    def output(self, name: str) -> os.PathLike[str]:
        """The local path of an output, once it has passed its check."""
        expected = self.require_success().checksums[name]
        with suppress(FileNotFoundError):
            if self.checksum(name) == expected:
                return self.store.local_file(self.path(name))
        error = damaged(self.store, self.path(name))
        raise DamagedFileError(f"{error} `shardscore resume {self.id}` writes it again.")

    def report(self) -> dict[str, Any]:
        with open(self.output(REPORT), "rb") as file:
            return msgspec.json.decode(file.read(), type=dict)


@contextmanager
def stopping_on_error(job: Job) -> Iterator[None]:
    """Record why a job that only this process works on has stopped."""
    try:
        yield
    except BaseException as error:
        interrupted = not isinstance(error, Exception)
        with suppress(StoreError):
            job.finish(Outcome("cancelled") if interrupted else failure(error))
        if interrupted:
            error.add_note(f"`shardscore resume {job.id}` goes on from the finished shards.")
        elif isinstance(error, ShardscoreError) and not isinstance(error, InputError):
            job.require_success(job.outcome() or failure(error))
        raise
