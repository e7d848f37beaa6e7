"""`run --workers N`: a Redis server and a fleet that live for one job."""

import ctypes
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from shardscore.errors import BrokerError, InputError, ShardscoreError
from shardscore.jobs.job import Job, Progress
from shardscore.jobs.plan import Action, Step
from shardscore.storage.store import Store
from shardscore.workers.broker import Broker
from shardscore.workers.cluster.client import StepFeeder, wait
from shardscore.workers.cluster.processes import MOST_WORKERS, Fleet, WorkerSettings
from shardscore.workers.cluster.reconcile import add_to_line, reconcile

_START_SECONDS = 120
_MOST_REDIS_STARTS = 4


def redis_program() -> str:
    if program := shutil.which("redis-server") or shutil.which("valkey-server"):
        return program
    raise BrokerError(
        "--workers needs redis-server or valkey-server on the PATH. Install one (`apt install "
        "redis-server`, `dnf install valkey`, `brew install redis`), or drop --workers."
    )


class PrivateRedis:
    """Redis on a socket that only this user can reach. It holds nothing that cannot be lost."""

    def __init__(self, folder: str) -> None:
        self.url = f"unix://{folder}/redis"
        self._starts = 0
        options = ["--port", "0", "--unixsocket", f"{folder}/redis", "--save", "", "--dir", folder]
        self._command = [redis_program(), *options]
        self._server = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        self._starts += 1
        return subprocess.Popen(
            self._command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=_ending_with_this_process(),
        )

    def keep_running(self) -> None:
        if self._server.poll() is not None:
            if self._starts == _MOST_REDIS_STARTS:
                raise ShardscoreError(
                    "The private Redis of --workers keeps ending. Check the machine's memory, try "
                    "redis-server by hand, or drop --workers."
                )
            self._server = self._start()

    def close(self) -> None:
        self._server.kill()
        self._server.wait()


def _ending_with_this_process() -> Callable[[], object] | None:
    if sys.platform != "linux":
        return None
    prctl = ctypes.CDLL(None).prctl
    set_parent_death_signal = 1
    return lambda: prctl(set_parent_death_signal, signal.SIGKILL.value)


class PrivateCluster:
    """Give `on_step` to `submit`, and then `run` the job."""

    def __init__(self, redis: PrivateRedis, broker: Broker, fleet: Fleet, size: int) -> None:
        self._redis = redis
        self._broker = broker
        self._fleet = fleet
        self._size = size
        self._feeder = StepFeeder(broker)
        self._all_started = False

    def on_step(self, job: Job, step: Step) -> None:
        """Shards wait until all the workers are up, so that each gets some of a small job."""
        with suppress(BrokerError):  # Reconciling finds the step in the store.
            if step.action is not Action.SCORE or self._are_all_started():
                self._feeder(job, step)
            else:
                add_to_line(self._broker, job, [step])

    def run(self, job: Job, progress: Progress) -> None:
        def supervise() -> None:
            self._redis.keep_running()
            self._fleet.keep(self._size)
            reconcile(self._broker, [job])

        _until(self._are_all_started, "The workers did not start in time.", _START_SECONDS)
        with suppress(BrokerError):
            reconcile(self._broker, [job], at_once=True)
        wait(self._broker, job, progress, None, supervise)

    def _are_all_started(self) -> bool:
        if not self._all_started:
            self._redis.keep_running()
            self._fleet.keep(self._size)
            if self._fleet.deaths >= 3 * self._size:
                raise ShardscoreError("The workers end as they start; their logs above say why.")
            self._all_started = len(self._broker.members("worker")) >= self._size
        return self._all_started


@contextmanager
def private_cluster(
    store: Store, size: int, device: str, allowed_python: frozenset[str] = frozenset()
) -> Iterator[PrivateCluster]:
    if not 1 <= size <= MOST_WORKERS:
        raise InputError(f"--workers must be from 1 to {MOST_WORKERS}, not {size}.")
    with ExitStack() as stack:
        # A socket's path has room for about 100 characters.
        parent = None if len(tempfile.gettempdir()) < 60 else "/tmp"
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardscore-", dir=parent))
        redis = stack.enter_context(closing(PrivateRedis(folder)))
        broker = Broker(redis.url, store)
        stack.callback(broker.close)

        def is_up() -> bool:
            broker.check()
            return True

        _until(is_up, "redis-server did not start. Try running it by hand.", 10)
        _ = store.id
        settings = WorkerSettings(device=device, allowed_python=allowed_python, logs_steps=False)
        fleet = Fleet(broker, settings)
        # The workers are killed at the end, so they cannot remove their own temporary files.
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardscore-"))
        fleet.variables["TMPDIR"] = scratch
        stack.callback(fleet.kill)
        fleet.keep(size)
        yield PrivateCluster(redis, broker, fleet, size)


def _until(condition: Callable[[], object], complaint: str, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(BrokerError):
            if condition():
                return
        time.sleep(0.01)
    raise BrokerError(complaint)
