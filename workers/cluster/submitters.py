"""Submitting schedules' jobs, each in a process of its own, so that a large input holds up nothing.

Run as a module, this is that process.
"""

import logging
import os
import subprocess
import sys
import threading

from shardscore.errors import StoreError
from shardscore.jobs.job import Job
from shardscore.jobs.plan import Outcome, State
from shardscore.jobs.schedules.log import Schedule
from shardscore.storage import open_store
from shardscore.storage.store import StoreUnavailableError
from shardscore.workers.broker import Broker
from shardscore.workers.broker.leases import MOST_LOSSES, MOST_TRIES
from shardscore.workers.cluster.firing import fire, give_up
from shardscore.workers.cluster.processes import WorkerSettings, child_environment, module_command
from shardscore.workers.logs import log_to_stderr

log = logging.getLogger(__name__)

_SUBMIT = "submit"
"""The step's name in leases and in counts of tries."""


class Submitters:
    def __init__(self, broker: Broker, name: str, settings: WorkerSettings) -> None:
        self._broker = broker
        self._name = name
        self._settings = settings
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, schedule: Schedule, job_id: str) -> None:
        """Start to submit a claimed run's job, unless someone is doing so."""
        leases = self._broker.leases
        if job_id in self._processes or not leases.hold(job_id, _SUBMIT, self._name):
            return
        earlier = leases.start_try(job_id, _SUBMIT)
        if earlier.failed >= MOST_TRIES or earlier.lost >= MOST_LOSSES:
            cause = f"Reading the input killed its process {sum(earlier)} times."
            give_up(Job(schedule.store, job_id), Outcome(State.FAILED, cause))
            return
        log.info("Schedule %s starts job %s.", schedule.name, job_id)
        self._processes[job_id] = subprocess.Popen(
            module_command("workers.cluster.submitters", schedule.name, job_id),
            env=child_environment(self._broker, self._settings),
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    def renew_leases(self) -> None:
        for job_id, process in list(self._processes.items()):
            if process.poll() is None:
                self._broker.leases.hold(job_id, _SUBMIT, self._name)
            else:
                self._end_try(job_id, failed=process.returncode != 0)

    def stop(self) -> None:
        """Another supervisor, or the next one, takes over the runs that were being submitted."""
        for process in list(self._processes.values()):
            process.kill()
        for job_id in list(self._processes):
            self._end_try(job_id, failed=False)

    def _end_try(self, job_id: str, *, failed: bool) -> None:
        self._broker.leases.end_try(job_id, _SUBMIT, failed=failed)
        self._broker.leases.release(job_id, _SUBMIT, self._name)
        self._processes.pop(job_id).communicate()


def _end_with_the_supervisor() -> None:
    """Once it no longer renews the lease, another will submit the same job."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main(name: str, job_id: str) -> None:
    settings = WorkerSettings.inherited()
    log_to_stderr(log_format=settings.log_format)
    threading.Thread(target=_end_with_the_supervisor, daemon=True).start()
    try:
        store = open_store()
        fire(Schedule(store, name), job_id, Broker(None, store), settings.allowed_python)
    except StoreError as error:  # The supervisor starts another. An outage spends no try.
        log.warning("%s", error)
        sys.exit(0 if isinstance(error, StoreUnavailableError) else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
