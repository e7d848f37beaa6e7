"""`shardscore worker`: keeps a fleet at its size, reconciles jobs and fires schedules.

The last two go on with no worker running. Each has a thread, so that a slow store delays neither
the other, nor the renewal of leases, nor the replacement of a dead worker.
"""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from shardscore.errors import BrokerError, InputError
from shardscore.jobs.plan import failure
from shardscore.workers.broker import Broker
from shardscore.workers.cluster.alerts import webhook_variables
from shardscore.workers.cluster.processes import MOST_WORKERS, Fleet, WorkerSettings
from shardscore.workers.cluster.rounds import Rounds, last_round
from shardscore.workers.cluster.scheduler import Scheduler

log = logging.getLogger(__name__)

_LINGER_SECONDS = 10  # How long a smaller backlog must last before workers are let go.
_DUTY_SECONDS = 0.5
_STUCK_SECONDS = 60


def check_size(least: int, most: int) -> None:
    if not 0 <= least <= most <= MOST_WORKERS:
        raise InputError(f"Worker counts must be from 0 to {MOST_WORKERS}, with MIN at most MAX.")


def scale(broker: Broker, total: int) -> dict[str, int]:
    """Share `total` workers evenly among the running fleets, which then stop autoscaling."""
    broker.check()
    if not (fleets := broker.members("fleet")):
        raise BrokerError(
            f"No fleet is running on {broker.store.location}. Start `shardscore worker`."
        )
    shares = {fleet.name: (total + at) // len(fleets) for at, fleet in enumerate(fleets)}
    for share in shares.values():
        check_size(share, share)
    for name, share in shares.items():
        broker.notices.put(f"scale:{name}", share, 3600)
    return shares


class Supervisor:
    def __init__(
        self, broker: Broker, settings: WorkerSettings, sizes: tuple[int, int] | None
    ) -> None:
        """`sizes` are the least and most workers; by default one for each GPU, or else one."""
        self.broker = broker
        self.fleet = Fleet(broker, settings)
        self.scheduler = Scheduler(broker, self.fleet.name, settings)
        self._least, self._most = sizes or (max(1, len(self.fleet.gpus)),) * 2
        check_size(self._least, self._most)
        self._size = self._least
        self._needed_at = 0.0
        self._signals = 0
        self._tended_at = time.monotonic()

    def is_healthy(self) -> bool:
        """An outage of Redis or the store does not count, since a restart would not mend it."""
        return time.monotonic() - self._tended_at < _STUCK_SECONDS

    def run(self) -> None:
        """Serve until SIGTERM or Ctrl-C, then let the running steps finish. A second one kills."""
        broker = self.broker
        fleet = self.fleet
        broker.check()
        broker.check_versions()
        broker.store.mark_current_format()
        _ = broker.store.id  # Read now, since the heartbeat must not wait for the store.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        location = broker.store.location
        log.info("Fleet %s starts %d worker(s) on %s.", fleet.name, self._size, location)
        heartbeat = self._start(self._beat)
        self._start(Rounds(broker).take_turn)
        self._start(self.scheduler.tick)
        try:
            while not self._signals:
                self._tend(self._size)
            fleet.keep(0)
            heartbeat.join(1)
            with suppress(BrokerError):
                self.scheduler.stop()
                broker.roster.leave(fleet.name)
            while len(fleet) and self._signals == 1:
                self._tend(0)
        finally:
            fleet.kill()

    def _tend(self, size: int) -> None:
        self.fleet.keep(size)
        self._tended_at = time.monotonic()
        time.sleep(0.1)

    def _on_signal(self, *_: object) -> None:
        self._signals += 1
        if self._signals == 1:
            log.info("Stopping once the running steps finish. Interrupt again to stop now.")

    def _start(self, duty: Callable[[], object]) -> threading.Thread:
        thread = threading.Thread(target=self._repeat, args=[duty], daemon=True)
        thread.start()
        return thread

    def _repeat(self, duty: Callable[[], object]) -> None:
        said = None
        while not self._signals:
            try:
                duty()
                said = None
            except Exception as error:  # A duty that has died would strand every job.
                trouble = failure(error).error
                if trouble != said:
                    log.warning("%s", trouble)
                said = trouble
            time.sleep(_DUTY_SECONDS)

    def _beat(self) -> None:
        """Everything that must not wait for the store."""
        self._resize()
        self.scheduler.renew_leases()
        self.broker.announce(
            self.fleet.name, "fleet", most_workers=self._most, webhooks=webhook_variables()
        )

    def _resize(self) -> None:
        size = self._size
        if (ordered := self.broker.notices.take(f"scale:{self.fleet.name}", int)) is not None:
            self._least = self._most = size = ordered
        elif self._least < self._most and (found := last_round(self.broker)):
            share = math.ceil(found.backlog.steps / max(1, found.fleets))
            needed = min(self._most, max(self._least, share))
            if needed >= size or time.monotonic() - self._needed_at > _LINGER_SECONDS:
                size = needed
                self._needed_at = time.monotonic()
        if size != self._size:
            log.info("Scaling from %d to %d worker(s).", self._size, size)
            self._size = size
