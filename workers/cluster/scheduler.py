"""Fires the store's schedules from a supervisor. Slow work goes to a process or a thread.

Run as a module, this submits one claimed run, so that a large input holds up nothing else.
"""

import logging
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from redis import RedisError

from shardscore.errors import StoreError
from shardscore.jobs.dispatch.broker import MOST_TRIES, Broker
from shardscore.jobs.job import Job
from shardscore.jobs.schedules.advance import advance, fire, give_up, prune
from shardscore.jobs.schedules.alerts import deliver
from shardscore.jobs.schedules.log import Alerted, Schedule, schedule_names
from shardscore.storage import open_store
from shardscore.workers.cluster.processes import child_environment, module_command

log = logging.getLogger(__name__)

_MANUAL_GRACE = timedelta(seconds=30)  # `run-now` submits its own job, unless it is killed.


class Scheduler:
    def __init__(self, broker: Broker, name: str) -> None:
        self._broker, self._name = broker, name
        self._schedules: dict[str, Schedule] = {}
        self._pruned_at: dict[str, int] = {}
        self._submitters: dict[str, subprocess.Popen[bytes]] = {}
        self._alerts: dict[str, Future[str]] = {}
        self._senders = ThreadPoolExecutor(4)

    def tick(self) -> None:
        """Raises the last error, after giving every schedule its turn."""
        store, trouble = self._broker.store, None
        self._submitters = {k: p for k, p in self._submitters.items() if p.poll() is None}
        for name in schedule_names(store):
            try:
                schedule = self._schedules.get(name) or Schedule(store, name)
                self._schedules[name] = schedule
                advance(schedule, now := datetime.now(UTC))
                self._submit(schedule, now)
                self._alert(schedule)
                if self._pruned_at.get(name) != schedule.length:
                    prune(schedule)
                    self._pruned_at[name] = schedule.length
            except StoreError as error:
                trouble = error
        if trouble:
            raise trouble

    def _submit(self, schedule: Schedule, now: datetime) -> None:
        if schedule.current is None:
            return
        claim, broker = schedule.current.claim, self._broker
        if Job(broker.store, claim.job_id).is_submitted():
            return
        if claim.manual and now - claim.slot < _MANUAL_GRACE:
            return
        lease = f"{claim.job_id}:submit"
        if not broker.hold(lease, self._name) or claim.job_id in self._submitters:
            return
        if broker.count_try(lease) > MOST_TRIES:
            give_up(
                schedule, claim.job_id, f"Reading the input killed its process {MOST_TRIES} times."
            )
            return
        log.info("Schedule %s starts job %s.", schedule.name, claim.job_id)
        self._submitters[claim.job_id] = subprocess.Popen(
            module_command("workers.cluster.scheduler", schedule.name, claim.job_id),
            env=child_environment(broker),
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )

    def _alert(self, schedule: Schedule) -> None:
        for job_id, (run, variable) in list(schedule.unalerted.items()):
            if not self._broker.hold(f"{job_id}:alert", self._name):
                continue
            if job_id not in self._alerts:
                self._alerts[job_id] = self._senders.submit(deliver, schedule.name, run, variable)
            if self._alerts[job_id].done():
                while job_id in schedule.unalerted:
                    schedule.append(Alerted(job_id, self._alerts[job_id].result()))
                log.info("Alert for job %s: %s.", job_id, self._alerts.pop(job_id).result())

    def stop(self) -> None:
        """Another supervisor, or the next one, takes over the runs that were being submitted."""
        for job_id, process in list(self._submitters.items()):
            process.kill()
            process.wait()
            with suppress(RedisError):
                self._broker.forget(job_id)  # This was not the input's fault.


if __name__ == "__main__":
    fire(Schedule(open_store(), sys.argv[1]), sys.argv[2])
