"""One Celery worker: a parent that takes messages and renews leases, and a child that runs steps.

The child is spawned, because TensorFlow does not survive a fork. Leases are renewed by the parent,
because a thread in the child would stall while a library holds the GIL.
"""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import psutil
from celery import signals
from celery.worker import state
from celery.worker.consumer import Consumer
from redis import RedisError

from shardscore import settings
from shardscore.errors import StoreError
from shardscore.jobs.dispatch.broker import GPU_QUEUE, QUEUES, Member
from shardscore.jobs.job import Job
from shardscore.jobs.step import FIT
from shardscore.workers.cluster import tasks
from shardscore.workers.cluster.processes import DEVICE, NAME
from shardscore.workers.compute import machine
from shardscore.workers.logs import log_to_stderr


class _PatientConsumer(Consumer):  # type: ignore[misc]
    def ensure_connected(self, connection: Any) -> Any:
        """Try each second. Celery's own back-off would leave a worker idle long after an outage."""
        self.first_connection_attempt = False
        return connection.ensure_connection(
            interval_start=1, interval_step=1, interval_max=1, callback=state.maybe_shutdown
        )


def _is_running(pid: int | None) -> bool:
    with suppress(psutil.Error):
        frozen = (psutil.STATUS_ZOMBIE, psutil.STATUS_STOPPED)
        return pid is not None and psutil.Process(pid).status() not in frozen
    return False


def _beat() -> None:
    broker, me = tasks.broker(), os.environ[NAME]
    running = [r.id for r in state.active_requests.copy() if _is_running(r.worker_pid)]
    for lease in running:
        broker.hold(lease, me)
    broker.count_sharers(machine.cores_key(), me)
    rate = broker.redis.get(broker.key("rate", me))
    member = Member(
        name=me,
        kind="worker",
        store_id=broker.store.id,
        store=broker.store.location,
        host=socket.gethostname(),
        pid=os.getpid(),
        device=os.environ[DEVICE],
        step=next(iter(running), None),
        rows_per_second=float(rate) if rate else None,
    )
    broker.announce(member)


def _end_unwanted_fit() -> None:
    """A fit can take hours, so a cancelled job's is not waited for."""
    for request in state.active_requests.copy():
        job_id, _, step = request.id.partition(":")
        if (
            step == str(FIT)
            and request.worker_pid
            and Job(tasks.broker().store, job_id).has_ended()
        ):
            os.kill(request.worker_pid, signal.SIGKILL)


def _keep_beating() -> None:
    while True:
        # RuntimeError if a request ends while they are copied.
        with suppress(RedisError, RuntimeError, StoreError, ProcessLookupError):
            _beat()
            _end_unwanted_fit()
        time.sleep(1)


def _leave_with(supervisor: int) -> None:
    """Finish the running step, if any, and then end: Celery may be stuck in starting up."""
    while os.getppid() == supervisor:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(2)
    while state.active_requests:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


def _release_lost_step(task_id: str, **_: Any) -> None:
    """The child died or ran out of time: there is no need to wait for its lease to lapse."""
    with suppress(RedisError):
        tasks.broker().release(task_id, os.environ[NAME])


def main() -> None:
    log_to_stderr()
    broker, supervisor = tasks.broker(), int(sys.argv[1])
    app = broker.celery
    app.conf.update(
        imports=["shardscore.workers.cluster.tasks"],
        worker_pool_start_method="spawn",
        worker_disable_prefetch=True,
        worker_prefetch_multiplier=1,
        worker_proc_alive_timeout=120,
        worker_lost_wait=1,
        worker_enable_remote_control=False,
        worker_redirect_stdouts=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_enable_prefetch_count_reduction=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        task_time_limit=settings.step_seconds(),
    )
    app.set_current()
    beating = threading.Thread(target=_keep_beating, daemon=True)
    threading.Thread(target=_leave_with, args=(supervisor,), daemon=True).start()
    signals.worker_ready.connect(lambda **_: beating.start(), weak=False)
    signals.task_failure.connect(_release_lost_step)
    on_gpu = os.environ[DEVICE] == "gpu"
    worker = app.Worker(
        hostname=os.environ[NAME],
        pool="prefork",
        concurrency=1,
        consumer_cls=_PatientConsumer,
        queues=[queue for queue in QUEUES if on_gpu or queue != GPU_QUEUE],
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
        quiet=True,
    )
    worker.start()


if __name__ == "__main__":
    main()
