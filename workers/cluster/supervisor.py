"""`shardscore worker`: keeps a fleet at its size, reconciles jobs and fires schedules.

The last two go on with no worker running. Each has a thread, so that a slow store delays neither
the other nor the replacement of a dead worker.
"""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable

from shardscore.errors import BrokerError, InputError, ShardscoreError
from shardscore.jobs.dispatch.broker import Broker, Member
from shardscore.jobs.dispatch.reconcile import Reconciler
from shardscore.workers.cluster.processes import MOST_WORKERS, Fleet
from shardscore.workers.cluster.scheduler import Scheduler

log = logging.getLogger(__name__)

_LINGER_SECONDS = 10  # How long a smaller backlog must last before workers are let go.


def check_size(least: int, most: int) -> None:
    if not 0 <= least <= most <= MOST_WORKERS:
        raise InputError(f"Worker counts must be from 0 to {MOST_WORKERS}, with MIN at most MAX.")


def scale(broker: Broker, total: int) -> dict[str, int]:
    """Share `total` workers evenly among the running fleets, which then stop autoscaling."""
    with broker.explained():
        fleets = broker.members("fleet")
        if not fleets:
            raise BrokerError(
                f"No fleet is running on {broker.store.location}. Start `shardscore worker`."
            )
        shares = {fleet.name: (total + at) // len(fleets) for at, fleet in enumerate(fleets)}
        for share in shares.values():
            check_size(share, share)
        for name, share in shares.items():
            broker.redis.set(broker.key("scale", name), share, ex=3600)
    return shares


class Supervisor:
    def __init__(self, broker: Broker, device: str, sizes: tuple[int, int] | None) -> None:
        """`sizes` are the least and most workers; by default one for each GPU, or else one."""
        self._broker, self._fleet = broker, Fleet(broker, device)
        self._least, self._most = sizes or (max(1, len(self._fleet.gpus)),) * 2
        check_size(self._least, self._most)
        self._size, self._needed_at = self._least, 0.0
        self._signals = 0

    def run(self) -> None:
        """Serve until SIGTERM or Ctrl-C, then let the running steps finish. A second one kills."""
        broker = self._broker
        broker.check()
        _ = broker.store.id
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_signal)
        log.info(
            "Fleet %s starts %d worker(s) on %s.",
            self._fleet.name,
            self._size,
            broker.store.location,
        )
        scheduler = Scheduler(broker, self._fleet.name)
        duties = {self._steer: 0.5, Reconciler(broker).everything: 0.5, scheduler.tick: 0.5}
        threads = [
            threading.Thread(target=self._repeat, args=duty, daemon=True) for duty in duties.items()
        ]
        for thread in threads:
            thread.start()
        try:
            while not self._signals or (len(self._fleet) and self._signals == 1):
                self._fleet.keep(0 if self._signals else self._size)
                time.sleep(0.1)
        finally:
            self._fleet.kill()
            scheduler.stop()
            threads[0].join(1)
            self._attempt(lambda: broker.leave(self._fleet.name))

    def _on_signal(self, *_: object) -> None:
        self._signals += 1
        if self._signals == 1:
            log.info("Stopping once the running steps finish. Interrupt again to stop now.")

    def _attempt(self, duty: Callable[[], object]) -> str | None:
        try:
            with self._broker.explained():
                duty()
        except ShardscoreError as error:
            return str(error)
        except Exception as error:  # A duty that has died would strand every job.
            return f"{type(error).__name__}: {error}"
        return None

    def _repeat(self, duty: Callable[[], object], seconds: float) -> None:
        said = None
        while not self._signals:
            trouble = self._attempt(duty)
            if trouble and trouble != said:
                log.warning("%s", trouble)
            said = trouble
            time.sleep(seconds)

    def _steer(self) -> None:
        broker, name = self._broker, self._fleet.name
        order = broker.key("scale", name)
        ordered, _, backlog = (
            broker.redis.pipeline().get(order).delete(order).get(broker.key("backlog")).execute()
        )
        size = self._size
        if ordered is not None:
            self._least = self._most = size = int(ordered)
        elif self._least < self._most:
            share = -(-int(backlog or 0) // max(1, len(broker.members("fleet"))))
            needed = min(self._most, max(self._least, share))
            if needed >= size or time.monotonic() - self._needed_at > _LINGER_SECONDS:
                size, self._needed_at = needed, time.monotonic()
        if size != self._size:
            log.info("Scaling from %d to %d worker(s).", self._size, size)
            self._size = size
        store = broker.store
        broker.announce(
            Member(
                name=name,
                kind="fleet",
                store_id=store.id,
                store=store.location,
                host=socket.gethostname(),
                pid=os.getpid(),
                most_workers=self._most,
            )
        )
