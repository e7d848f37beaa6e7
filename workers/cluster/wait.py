"""Waiting for a job that a fleet runs. Redis and the store may come and go meanwhile."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress

from shardscore.errors import BrokerError, StoreError
from shardscore.jobs.job import Job, Progress
from shardscore.jobs.outcome import Outcome
from shardscore.storage.store import StoreUnavailableError
from shardscore.workers.broker import Broker
from shardscore.workers.cluster.client import why_waiting
from shardscore.workers.cluster.reconcile import current, reconcile, rest_after, unsaved_failure

log = logging.getLogger(__name__)

_QUIET_SECONDS = 3  # Workers may be starting, so their absence is not mentioned at once.


def wait(
    broker: Broker,
    job: Job,
    progress: Progress,
    timeout_seconds: float | None,
    mend: Callable[[], object] | None = None,
) -> None:
    """Return when the job has succeeded. `mend` does a supervisor's part, each second."""
    waiter = _Waiter(broker, job, progress, mend)
    while (outcome := waiter.look()) is None:
        waited = waiter.waited()
        if timeout_seconds is not None and waited > timeout_seconds:
            raise TimeoutError(f"Job {job.id} is still unfinished after {timeout_seconds:g} s.")
        time.sleep(min(0.2, max(0.005, waited / 50)))
    job.require_outputs(outcome)


class _Waiter:
    def __init__(
        self, broker: Broker, job: Job, progress: Progress, mend: Callable[[], object] | None
    ) -> None:
        self._broker, self._job, self._progress, self._mend = broker, job, progress, mend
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
        if self._mend:
            self._mend()
        job = self._job = current(self._job)
        if job.owner() is None:
            Job.find(job.store, job.id)  # Raises if it has been removed.
        if outcome := job.ending() or unsaved_failure(broker, job):
            return outcome
        if not self._mend and job.is_active():
            reconcile(broker, [job])
            self._tell_user(why_waiting(broker, job) if self.waited() > _QUIET_SECONDS else None)
        return None

    def _tell_user(self, note: str | None) -> None:
        if note and note != self._last_note:
            log.warning("%s", note)
        self._last_note = note
