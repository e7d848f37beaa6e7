"""Rounds of reconciling, which a store's supervisors take in turn.

While a job is unfinished there is a round each second. Otherwise there is one when a command
reports a change through Redis, and one in every `IDLE_SECONDS` in case a command could not.
"""

import msgspec

from shardscore.errors import StoreError
from shardscore.jobs.job import JOB_ID, Job
from shardscore.version import VERSION
from shardscore.workers.broker import Broker
from shardscore.workers.cluster.reconcile import Backlog, reconcile

BUSY_SECONDS, IDLE_SECONDS = 0.9, 20

SCHEDULES_CHANGED = "schedules-changed"
"""A file that stands among the active jobs, so that one listing finds both kinds of news."""


class Round(msgspec.Struct):
    """What the last round found."""

    backlog: Backlog
    workers: int
    fleets: int


def last_round(broker: Broker) -> Round | None:
    return broker.notices.get("last-round", Round)


class Rounds:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._jobs: dict[str, Job] = {}

    def take_turn(self) -> None:
        """Do a round if one is due."""
        broker = self._broker
        # Another release, or a copy of the store, sees other jobs, and so has rounds of its own.
        turn = f"turn:{VERSION}:{broker.store.location}:{broker.notices.last_change('jobs')}"
        seconds = BUSY_SECONDS if self._jobs else IDLE_SECONDS
        if not broker.notices.put(turn, True, seconds, if_absent=True):
            return
        try:
            self._find_jobs()
        except StoreError:
            broker.notices.put(turn, True, BUSY_SECONDS)
            raise
        if self._jobs:
            broker.notices.put(turn, True, BUSY_SECONDS)
        backlog = reconcile(broker, list(self._jobs.values()))
        kinds = [member.kind for member in broker.members()]
        found = Round(backlog, kinds.count("worker"), kinds.count("fleet"))
        broker.notices.put("last-round", found, 3 * IDLE_SECONDS)

    def _find_jobs(self) -> None:
        store = self._broker.store
        names = store.names("active")
        if SCHEDULES_CHANGED in names:
            store.delete(f"active/{SCHEDULES_CHANGED}")
            self._broker.notices.report_change("schedules")
        ids = filter(JOB_ID.fullmatch, names)
        self._jobs = {job_id: self._jobs.get(job_id) or Job(store, job_id) for job_id in ids}
