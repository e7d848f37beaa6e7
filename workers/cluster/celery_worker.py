"""One Celery worker: a parent that takes messages and renews leases, and a child that runs steps.

The child is spawned, because TensorFlow does not survive a fork. Leases are renewed by the parent,
because a thread in the child would stall while a library holds the GIL.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any

import psutil
from celery import signals
from celery.worker import state
from celery.worker.consumer import Consumer
from tenacity import retry, retry_if_exception_type, wait_fixed

from shardscore import settings
from shardscore.errors import BrokerError, StoreError
from shardscore.jobs.job import Job
from shardscore.jobs.plan import Action
from shardscore.storage.store import StoreUnavailableError
from shardscore.workers.broker import GPU_QUEUE, QUEUES
from shardscore.workers.cluster.tasks import broker, count_sharers, me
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


def _running_steps() -> dict[tuple[str, str], int]:
    """The job id and step that the child is working on, if any, with its process id."""
    while True:
        with suppress(RuntimeError):  # A request ended while they were being copied.
            requests = state.active_requests.copy()
            return {tuple(r.args): r.worker_pid for r in requests if _is_running(r.worker_pid)}


def _keep_beating() -> None:
    """Renew the lease, and say that this worker is alive. This thread never waits for the store."""
    steps: set[tuple[str, str]] = set()
    while True:
        earlier = steps
        steps = set(_running_steps())
        with suppress(BrokerError):
            # A step that began since the last beat has a fresh lease, or has just released it.
            for job_id, step in steps & earlier:
                broker().leases.hold(job_id, step, me().name)
            count_sharers()
            broker().announce(
                me().name,
                "worker",
                device="gpu" if me().has_gpu else "cpu",
                step=next((":".join(step) for step in steps), None),
                rows_per_second=broker().notices.get(f"rate:{me().name}", float),
            )
        time.sleep(1)


def _keep_ending_unwanted_steps() -> None:
    """Fitting and tuning can take hours, so a cancelled job's are not waited for."""
    while True:
        for (job_id, step), pid in _running_steps().items():
            with suppress(StoreError, ProcessLookupError):
                is_long = step.startswith((Action.FIT, Action.TRIAL, Action.PREPARE))
                has_ended = is_long and Job(broker().store, job_id).has_ended()
                if has_ended and (job_id, step) in _running_steps():  # The store may be slow.
                    os.kill(pid, signal.SIGKILL)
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


def _count_failed_try(args: list[str], **_: Any) -> None:
    """The child died or ran out of time while this process lives, so the step is to blame."""
    job_id, step = args
    with suppress(BrokerError):
        if broker().leases.hold(job_id, step, me().name):
            broker().leases.end_try(job_id, step, failed=True)
            broker().leases.release(job_id, step, me().name)


@retry(retry=retry_if_exception_type(StoreUnavailableError), wait=wait_fixed(1))
def _celery_app() -> Any:
    """The queues are named for the store's id, so a worker waits here while the store is away."""
    return broker().celery


def main() -> None:
    log_to_stderr(log_format=me().log_format)
    threading.Thread(target=_leave_with, args=[int(sys.argv[1])], daemon=True).start()
    app = _celery_app()
    app.conf.update(
        imports=["shardscore.workers.cluster.tasks"],
        worker_pool_start_method="spawn",
        worker_disable_prefetch=True,
        # The line above holds a worker to one step. Under a limit on unacknowledged messages, one
        # acknowledgement that was lost with the connection would stop it for ever.
        worker_prefetch_multiplier=0,
        worker_proc_alive_timeout=120,
        worker_lost_wait=1,
        worker_enable_remote_control=False,
        worker_redirect_stdouts=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_enable_prefetch_count_reduction=False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,  # As after a failover, when the server refuses writes.
        task_time_limit=settings.step_seconds(),
    )
    app.set_current()
    beating = threading.Thread(target=_keep_beating, daemon=True)
    threading.Thread(target=_keep_ending_unwanted_steps, daemon=True).start()
    signals.worker_ready.connect(lambda **_: beating.start(), weak=False)
    signals.task_failure.connect(_count_failed_try)
    worker = app.Worker(
        hostname=me().name,
        pool="prefork",
        concurrency=1,
        consumer_cls=_PatientConsumer,
        queues=[queue for queue in QUEUES if me().has_gpu or queue != GPU_QUEUE],
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
        quiet=True,
    )
    worker.start()


if __name__ == "__main__":
    main()
