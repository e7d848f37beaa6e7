"""What a command tells the fleet, and asks of it.

Telling is a shortcut only: the work is in the store, where a fleet finds it in any case.
"""

import logging
import time
from contextlib import suppress
from typing import Any

from shardscore.errors import BrokerError
from shardscore.jobs.job import Job
from shardscore.jobs.step import Step
from shardscore.workers.broker import STEP_QUEUE, Broker
from shardscore.workers.cluster.reconcile import (
    add_to_line,
    enqueue_next,
    reconcile,
    refusal,
    unsaved_failure,
)
from shardscore.workers.cluster.rounds import SCHEDULES_CHANGED

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 10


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


def cluster_view(broker: Broker, job: Job) -> dict[str, Any]:
    """What only Redis can add to the status of an unfinished job."""
    try:
        if outcome := unsaved_failure(broker, job):
            return {"state": outcome.state, "error": outcome.error, "seconds_left": None}
        note = why_waiting(broker, job)
    except BrokerError as error:
        note = str(error)
    return {"note": note, "seconds_left": None} if note else {}
