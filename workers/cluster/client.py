"""What a command tells the fleet, and asks of it.

Telling is a shortcut only: the work is in the store, where a fleet finds it in any case.
"""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from shardscore.errors import BrokerError, StoreError
from shardscore.jobs.job import Job, Progress
from shardscore.jobs.plan import Outcome, Step
from shardscore.jobs.status import Status
from shardscore.storage.store import StoreUnavailableError
from shardscore.workers.broker import STEP_QUEUE, Broker
from shardscore.workers.cluster.reconcile import (
    add_to_line,
    current,
    enqueue_next,
    reconcile,
    refusal,
    rest_after,
    unsaved_failure,
)
from shardscore.workers.cluster.rounds import SCHEDULES_CHANGED

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 10
_QUIET_SECONDS = 3  # Workers may be starting, so their absence is not mentioned at once.


class StepFeeder:
    """Hands a job's steps to the fleet while its submitter is still writing the later ones."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._has_begun = False
        self._silent_until = 0.0

    def __call__(self, job: Job, step: Step) -> None:
        if time.monotonic() >= self._silent_until:
            try:
                self._feed(job, step)
            except BrokerError:  # Waiting for Redis at each shard would slow the submitter.
                self._silent_until = time.monotonic() + _SILENCE_SECONDS

    def _feed(self, job: Job, step: Step) -> None:
        broker = self._broker
        add_to_line(broker, job, [step])
        if not self._has_begun:
            enqueue_next(broker, job, 1, urgent=True)
            broker.notices.report_change("jobs")
            self._has_begun = True
        elif broker.queue_length(STEP_QUEUE) == 0:  # A worker may be idle.
            enqueue_next(broker, job, 1)


def enqueue(broker: Broker, job: Job) -> None:
    """Start a job that has been submitted or resumed, and warn if it will have to wait."""
    try:
        reconcile(broker, [job], at_once=True)
        broker.notices.report_change("jobs")
        if reason := broker.idle_reason():
            log.warning("%s The job waits for one.", reason)
    except BrokerError as error:
        log.warning("%s The job is stored, and starts when Redis is back.", error)


def report_schedule_change(broker: Broker) -> None:
    """Have the supervisors read the schedules again: now, or else after their next round."""
    broker.store.create(f"active/{SCHEDULES_CHANGED}", b"")
    with suppress(BrokerError):
        broker.notices.report_change("schedules")
        broker.notices.report_change("jobs")


def why_waiting(broker: Broker, job: Job) -> str | None:
    return broker.idle_reason() or refusal(broker, job)


def add_cluster_view(status: Status, broker: Broker, job: Job) -> None:
    """Add what only Redis knows of an unfinished job."""
    try:
        if outcome := unsaved_failure(broker, job):
            status.update({"state": outcome.state, "error": outcome.error, "seconds_left": None})
            return
        status["note"] = why_waiting(broker, job)
    except BrokerError as error:
        status["note"] = str(error)
    if status["note"]:
        status["seconds_left"] = None


def wait(
    broker: Broker,
    job: Job,
    progress: Progress,
    timeout_seconds: float | None,
    supervise: Callable[[], object] | None = None,
) -> None:
    """Return when the job has succeeded. `supervise` does a supervisor's part, each second."""
    waiter = _Waiter(broker, job, progress, supervise)
    while (outcome := waiter.look()) is None:
        waited = waiter.waited()
        if timeout_seconds is not None and waited > timeout_seconds:
            raise TimeoutError(f"Job {job.id} is still unfinished after {timeout_seconds:g} s.")
        time.sleep(min(0.2, max(0.005, waited / 50)))
    job.require_outputs(outcome)


class _Waiter:
    def __init__(
        self, broker: Broker, job: Job, progress: Progress, supervise: Callable[[], object] | None
    ) -> None:
        self._broker = broker
        self._job = job
        self._progress = progress
        self._supervise = supervise
        self._started = time.monotonic()
        self._next_check, self._next_progress = 0.2, 0.0
        self._last_note: str | None = None

    def waited(self) -> float:
        return time.monotonic() - self._started

    def look(self) -> Outcome | None:
        try:
            if outcome := self._job.outcome():
                return outcome
            if self.waited() >= self._next_progress:
                self._show_progress()
            if self.waited() >= self._next_check:
                self._next_check = self.waited() + 1
                return self._check()
        except (BrokerError, StoreUnavailableError) as error:
            self._tell_user(f"{error} Still waiting.")
        return None

    def _show_progress(self) -> None:
        before = self.waited()
        with suppress(StoreError):
            self._progress(*self._job.progress())
        self._next_progress = self.waited() + max(0.3, rest_after(self.waited() - before))

    def _check(self) -> Outcome | None:
        """Look for an ending that nobody has been able to record, or else for a cause of delay."""
        broker = self._broker
        if self._supervise:
            self._supervise()
        job = self._job = current(self._job)
        if job.owner() is None:
            Job.find(job.store, job.id)  # Raises if it has been removed.
        if outcome := job.outcome_or_dead_owner() or unsaved_failure(broker, job):
            return outcome
        if not self._supervise and job.is_active():
            reconcile(broker, [job])
            self._tell_user(why_waiting(broker, job) if self.waited() > _QUIET_SECONDS else None)
        return None

    def _tell_user(self, note: str | None) -> None:
        if note and note != self._last_note:
            log.warning("%s", note)
        self._last_note = note
