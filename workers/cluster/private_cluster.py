"""`run --workers N`: a Redis server and a fleet that live for one job."""

import ctypes
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from redis import RedisError

from shardscore.errors import BrokerError, InputError, ShardscoreError
from shardscore.jobs.dispatch.broker import Broker
from shardscore.jobs.dispatch.reconcile import reconcile, wait
from shardscore.jobs.job import Job, Progress
from shardscore.storage.store import Store
from shardscore.workers.cluster.processes import MOST_WORKERS, Fleet

_START_SECONDS = 120


def redis_program() -> str:
    if program := shutil.which("redis-server") or shutil.which("valkey-server"):
        return program
    raise BrokerError(
        "--workers needs redis-server or valkey-server on the PATH. Install one (`apt install "
        "redis-server`, `dnf install valkey`, `brew install redis`), or drop --workers."
    )


@contextmanager
def private_redis() -> Iterator[str]:
    """Start Redis on a socket that only this user can reach, and yield its URL."""
    program = redis_program()
    # A socket's path has room for about 100 characters.
    parent = None if len(tempfile.gettempdir()) < 60 else "/tmp"
    with tempfile.TemporaryDirectory(prefix="shardscore-", dir=parent) as folder:
        options = ["--port", "0", "--unixsocket", f"{folder}/redis", "--save", "", "--dir", folder]
        server = subprocess.Popen(
            [program, *options],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=_ending_with_this_process(),
        )
        try:
            yield f"unix://{folder}/redis"
        finally:
            server.kill()
            server.wait()


def _ending_with_this_process() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    prctl, set_parent_death_signal = ctypes.CDLL(None).prctl, 1
    return lambda: prctl(set_parent_death_signal, signal.SIGKILL.value)


@contextmanager
def private_cluster(
    store: Store, size: int, device: str
) -> Iterator[Callable[[Job, Progress], None]]:
    """Start the processes, and yield a function that takes a job through them."""
    if not 1 <= size <= MOST_WORKERS:
        raise InputError(f"--workers must be from 1 to {MOST_WORKERS}, not {size}.")
    with ExitStack() as stack:
        broker = Broker(stack.enter_context(private_redis()), store)
        stack.callback(broker.redis.close)
        _until(broker.redis.ping, "redis-server did not start. Try running it by hand.", 10)
        _ = store.id
        # The workers are killed at the end, so they cannot remove their own temporary files.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardscore-"))
        fleet = Fleet(broker, device, TMPDIR=scratch)
        stack.callback(fleet.kill)
        fleet.keep(size)

        def all_alive() -> bool:
            fleet.keep(size)
            if fleet.deaths >= 3 * size:
                raise ShardscoreError("The workers end as they start; their logs above say why.")
            return len(broker.members("worker")) >= size

        def mend(job: Job) -> None:
            fleet.keep(size)
            reconcile(broker, [job])

        def run(job: Job, progress: Progress) -> None:
            _until(all_alive, "The workers did not start in time.", _START_SECONDS)
            stack.callback(broker.celery.close)
            mend(job)
            wait(broker, job, progress, None, lambda: mend(job))

        yield run


def _until(condition: Callable[[], object], complaint: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(RedisError):
            if condition():
                return
        time.sleep(0.01)
    raise BrokerError(complaint)
