"""A job in the store: its files, its state, and the steps that it still lacks."""

import hashlib
import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from shardscore.errors import (
    DamagedFileError,
    InputError,
    JobFailedError,
    JobInputError,
    NewerFormatError,
    ShardscoreError,
    StoreError,
)
from shardscore.jobs import upgrade
from shardscore.jobs.holds import GC_LOCK_SECONDS, Owner, gc_is_running, holding
from shardscore.jobs.plan import (
    GATHER,
    PREPARE,
    REDUCE,
    Action,
    InputSummary,
    Model,
    Outcome,
    Plan,
    Setup,
    State,
    Step,
    failure,
)
from shardscore.jobs.spec import JobSpec
from shardscore.storage.records import Record, encode_record, read_record, read_sealed, write_record
from shardscore.storage.schema import StoredArray
from shardscore.storage.store import Store

REPORT = "report.json"
PREDICTIONS = "predictions.parquet"
REJECTED = "rejected.parquet"
NEIGHBOURS = "neighbours.parquet"
JOB_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]{8}")

Progress = Callable[[str, int, int], object]
"""Is told the current step, the shards done and the shards so far."""


def new_job_id() -> str:
    """Ids sort by the time of submission, in UTC."""
    now = datetime.now(UTC)
    return f"{now:%Y%m%d-%H%M%S}-{now.microsecond // 1000:03}{secrets.randbits(20):05x}"


def job_ids(store: Store, folder: str = "jobs") -> list[str]:
    return [name for name in store.names(folder) if JOB_ID.fullmatch(name)]


class Job:
    def __init__(self, store: Store, job_id: str) -> None:
        self.store = store
        self.id = job_id
        self.folder = f"jobs/{job_id}"
        self.manifest_path = self.path("manifest.json")
        self._input_summary: InputSummary | None = None

    @classmethod
    def find(cls, store: Store, name: str, option: str | None = None) -> "Job":
        """The job with this id, the newest for `latest`, or the newest good one of this name.

        For an `option` that builds on the job, a name passes over those that failed a gate.
        """
        ids = [name] if JOB_ID.fullmatch(name) else reversed(job_ids(store))
        which = ""
        for job in (cls(store, job_id) for job_id in ids):
            if job.is_submitted() and (name in (job.id, "latest") or job._succeeded_as(name)):
                is_exact = name == job.id or (name == "latest" and option != "baseline")
                outcome = job.outcome() if option and not is_exact else None
                if not (outcome and outcome.gate_passed is False):
                    return job
                which = " that failed no gate"
        raise InputError(
            f"There is no job {name!r}{which} in {store.location}. List them with `shardscore "
            "jobs`, or name another store with --store."
        )

    def _succeeded_as(self, name: str) -> bool:
        with suppress(DamagedFileError, NewerFormatError):
            outcome = self.outcome() if self.plan.setup.spec.name == name else None
            return outcome is not None and outcome.state == State.SUCCEEDED
        return False

    # Its files

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def work_path(self, name: str) -> str:
        """For what belongs to the current attempt at submitting."""
        return self.path(self.plan.workspace + name)

    def shard_path(self, index: int) -> str:
        return self.path(f"shards/{self.plan.attempt}-{index:06}.parquet")

    def output_path(self, step: Step) -> str:
        """The file whose existence shows that a step is done."""
        match step.action:
            case Action.ENCODE:
                return self.work_path(f"encoded/{step.shard:06}.json")
            case Action.GATHER:
                return self.work_path("gathered.json")
            case Action.TRIAL:
                return self.work_path(f"trials/{step.shard:06}.json")
            case Action.PREPARE:
                return self.work_path("setup.json")
            case Action.FIT:
                return self.model.fitted[step.shard]
            case Action.SCORE:
                return self.work_path(f"results/{step.shard:06}.{self.plan.result_format}")
            case Action.REDUCE:
                return self.path("outcome.json")

    # What it was asked to do

    def is_submitted(self) -> bool:
        return self.store.exists(self.manifest_path)

    @cached_property
    def plan(self) -> Plan:
        if plan := read_record(self.store, self.manifest_path, Plan, upgrade.plan):
            return plan
        raise self.store.damaged(self.manifest_path, "missing")

    def is_current(self) -> bool:
        """False if the job is gone, or if its plan belongs to a submit that has been retried."""
        if not self.is_submitted():
            return False
        return not self.plan.workspace or Job(self.store, self.id).plan.attempt == self.plan.attempt

    def read_output(
        self, step: Step, kind: type[Record], older: Callable[[Any], Any] | None = None
    ) -> Record:
        """The record that a finished step has written."""
        if (record := read_record(self.store, self.output_path(step), kind, older)) is None:
            raise self.store.damaged(self.output_path(step), "missing")
        return record

    @cached_property
    def setup(self) -> Setup:
        """What its shards are scored with. There is none until any `prepare` step is done."""
        return (
            self.read_output(PREPARE, Setup, upgrade.setup)
            if self.plan.needs_preparing
            else self.plan.setup
        )

    def setup_to_prepare(self) -> Setup:
        """What trials and the `prepare` step start from."""
        return (
            self.read_output(GATHER, Setup) if self.plan.setup.model.unencoded else self.plan.setup
        )

    @property
    def spec(self) -> JobSpec:
        return self.setup.spec

    @property
    def model(self) -> Model:
        return self.setup.model

    def input_summary(self) -> InputSummary | None:
        """None while the input is still being read."""
        if self._input_summary is None:
            found = self.plan.input_summary or read_record(
                self.store, self.work_path("input.json"), InputSummary
            )
            self._input_summary = None if found is None or found.abandoned else found
        return self._input_summary

    def input_is_read(self) -> bool:
        return self.is_submitted() and self.input_summary() is not None

    # Who works on it, and what they need kept

    def pin(self, path: str) -> None:
        """Keep `gc` from a shared file. Check that the file exists only after this returns.

        `gc` locks before it reads the pins, so either it sees this pin or we see its lock.
        """
        self.store.create(self.path(f"uses/{path.replace('/', '+')}"), b"")
        deadline = time.monotonic() + GC_LOCK_SECONDS
        while gc_is_running(self.store) and time.monotonic() < deadline:
            time.sleep(0.05)

    def must_write(self, path: str) -> bool:
        """Pin a shared table, and say whether it is absent. A damaged one is removed."""
        self.pin(path)
        with suppress(FileNotFoundError, DamagedFileError):
            return not read_sealed(self.store, path)
        self.store.delete(path)
        return True

    def store_array(self, values: Any) -> StoredArray:
        """Store a NumPy array that is at hand, and pin it."""
        from shardscore.storage.arrays import store_array

        return store_array(self.store, lambda: [values], values.dtype, list(values.shape), self.pin)

    def pins(self) -> list[str]:
        names = self.store.names(self.path("uses"))
        return [upgrade.pin_name(name).replace("+", "/") for name in names]

    @contextmanager
    def owned(self, *, runs_it: bool) -> Iterator[None]:
        """Make this process the one that reads the job's input, and perhaps runs its steps."""
        self.store.mark_current_format()
        with holding(self.store, self.folder) as hold:
            path = self.path("owner.json")
            self.store.replace(path, encode_record(path, Owner.me(runs_it=runs_it, hold=hold)))
            yield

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

    # What is left to do

    def _numbers_in(self, folder: str, prefix: str = "") -> set[int]:
        stems = (name.removeprefix(prefix).partition(".")[0] for name in self.store.names(folder))
        return {int(stem) for stem in stems if stem.isdecimal()}

    def done_shards(self) -> set[int]:
        return self._numbers_in(self.work_path("results"))

    def stored_shards(self) -> set[int]:
        return self._numbers_in(self.path("shards"), f"{self.plan.attempt}-")

    def has(self, step: Step) -> bool:
        return self.store.exists(self.output_path(step))

    def has_ended(self) -> bool:
        return self.has(REDUCE)

    def _missing(self, action: Action, count: int) -> list[Step]:
        done = self._numbers_in(os.path.dirname(self.output_path(Step(action)))) if count else ()
        return [Step(action, at) for at in range(count) if at not in done]

    def steps_before_scoring(self) -> list[Step]:
        """The next of these that is missing: encode, gather, trials, prepare and fit."""
        if self.plan.needs_preparing and not self.has(PREPARE):
            if (unencoded := self.plan.setup.model.unencoded) and not self.has(GATHER):
                return self._missing(Action.ENCODE, unencoded.shards) or [GATHER]
            return self._missing(Action.TRIAL, self.plan.trials) or [PREPARE]
        fits = (Step(Action.FIT, at) for at in range(len(self.model.fitted)))
        return [step for step in fits if not self.has(step)]

    def next_steps(self) -> list[Step]:
        """The steps that can run now. There may be none while the input is still being read."""
        if self.has_ended():
            return []
        if steps := self.steps_before_scoring():
            return steps
        input_summary = self.input_summary()
        done = self.done_shards()
        ready = range(input_summary.shards) if input_summary else sorted(self.stored_shards())
        steps = [Step(Action.SCORE, at) for at in ready if at not in done]
        return steps or ([REDUCE] if input_summary else [])

    def shard_count(self) -> int:
        """All the shards, or those so far while the input is being read."""
        input_summary = self.input_summary()
        return (
            input_summary.shards
            if input_summary
            else len(self.stored_shards() | self.done_shards())
        )

    def progress(self) -> tuple[str, int, int]:
        """What a `Progress` function is told."""
        step = next(iter(self.steps_before_scoring()), Step(Action.SCORE))
        return str(step), len(self.done_shards()), self.shard_count()

    # How it ended

    def finish(self, outcome: Outcome) -> bool:
        """End the job, unless it has ended already."""
        return write_record(self.store, self.output_path(REDUCE), outcome)

    def outcome(self) -> Outcome | None:
        try:
            return read_record(
                self.store,
                self.output_path(REDUCE),
                Outcome,
                partial(upgrade.outcome, self.store, self.path(REPORT)),
            )
        except DamagedFileError as error:
            return Outcome(State.FAILED, str(error))

    def outcome_or_dead_owner(self) -> Outcome | None:
        """The outcome, or a failure if the one process that could go on with the job is gone."""
        if outcome := self.outcome():
            return outcome
        if (owner := self.owner()) is None or not self._waits_for(owner):
            return None
        if not owner.is_gone(self.store, self.folder):
            return None
        # It may have finished, or handed the job on, just before it left.
        if self.has_ended() or self.owner() != owner or not self._waits_for(owner):
            return self.outcome()
        if owner.runs_it:
            return Outcome(State.FAILED, "The process that ran it has ended.")
        return Outcome(State.FAILED, "Its submitter ended before it had read all of the input.")

    def _waits_for(self, owner: Owner) -> bool:
        """A schedule's job does not, since another process takes over its submit."""
        if owner.runs_it:
            return True
        return self.is_submitted() and not self.plan.workspace and self.input_summary() is None

    def reopen(self) -> None:
        """Let a stopped job go on. Finished shards are kept."""
        for name in (REPORT, "report.html", PREDICTIONS, NEIGHBOURS, REJECTED, "outcome.json"):
            self.store.delete(self.path(name))

    def require_success(self, outcome: Outcome | None = None) -> Outcome:
        outcome = outcome or self.outcome()
        if outcome is None and not self.is_submitted():
            raise JobFailedError(f"Job {self.id} has been removed from {self.store.location}.")
        if outcome is None:
            raise JobFailedError(
                f"Job {self.id} has not finished. Try `shardscore wait {self.id}`."
            )
        if outcome.state == State.SUCCEEDED:
            return outcome
        what = f"failed. {outcome.error}" if outcome.state == State.FAILED else "was cancelled."
        advice = f"\nFinished shards are kept; `shardscore resume {self.id}` does the rest."
        error = JobInputError if outcome.bad_input else JobFailedError
        raise error(f"Job {self.id} {what}{'' if outcome.final else advice}")

    def require_outputs(self, outcome: Outcome | None = None) -> Outcome:
        """A job that ends in a doubt about its classes has failed, but has its outputs."""
        outcome = outcome or self.outcome()
        return outcome if outcome and outcome.checksums else self.require_success(outcome)

    def output(self, name: str) -> os.PathLike[str]:
        """The local path of an output, once it has passed its check."""
        expected = self.require_outputs().checksums[name]
        path = self.path(name)
        try:
            return self.store.local_file(path, lambda copy: checksum(copy) == expected)
        except (FileNotFoundError, DamagedFileError):
            remedy = f"`shardscore resume {self.id}` writes it again."
            raise DamagedFileError(f"{self.store.damaged(path)} {remedy}") from None

    def report(self) -> dict[str, Any]:
        return msgspec.json.decode(Path(self.output(REPORT)).read_bytes(), type=dict)


def checksum(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


@contextmanager
def stopping_on_error(job: Job) -> Iterator[None]:
    """Record why a job that cannot go on without this process has stopped."""
    try:
        yield
    except BaseException as error:
        interrupted = not isinstance(error, Exception)
        with suppress(StoreError):
            if job.is_current():
                job.finish(Outcome(State.CANCELLED) if interrupted else failure(error))
        if interrupted and job.plan.input_version:
            error.add_note(f"`shardscore resume {job.id}` goes on from the finished shards.")
        elif isinstance(error, ShardscoreError) and not isinstance(error, InputError):
            job.require_success(job.outcome() or failure(error))
        raise
