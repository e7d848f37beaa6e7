"""Real Redis and real fleets on loopback, for the tests and the benchmarks."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from contextlib import contextmanager, suppress
from http.server import ThreadingHTTPServer
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pytest
import redis

import shardscore
from shardscore.jobs.job import Job, new_job_id
from shardscore.jobs.submit.submit import planned, submitter_context
from shardscore.storage import open_store
from shardscore.workers.broker import shared_broker

ROOT = Path(__file__).resolve().parents[1]
COMMAND = [sys.executable, "-P", "-m", "shardscore"]


def require(condition, missing):
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(missing)


def until(condition, seconds=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(redis.ConnectionError, shardscore.BrokerError):
            if value := condition():
                return value
        time.sleep(0.02)
    raise TimeoutError(f"Still false after {seconds} s: {condition}")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def command(*words, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, **options)


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def blobs(train=600, test=400, features=6, classes=4, seed=0):
    """Overlapping clouds, as the `train` and `test` arguments of `run`."""
    random = np.random.default_rng(seed)
    labels = random.integers(classes, size=train + test)
    rows = random.normal(size=(classes, features))[labels] + random.normal(
        size=(train + test, features)
    )
    return {"train": (rows[:train], labels[:train]), "test": (rows[train:], labels[train:])}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def family(pid):
    with suppress(psutil.NoSuchProcess):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def step_process(worker):
    """The child in which a worker runs its steps."""
    for child in family(worker["pid"])[1:]:
        with suppress(psutil.Error):
            if "spawn_main" in " ".join(child.cmdline()):
                return child
    return None


class Snag:
    """Puts a pipe in a stored file's place, so that the step which reads it waits there."""

    def __init__(self, path):
        self._path, self._content, self._pipe = path, path.read_bytes(), None
        self.renew()

    def renew(self):
        os.mkfifo(self._path.with_name(".pipe"))
        self._path.with_name(".pipe").replace(self._path)

    def wait(self):
        """Until a step is reading."""

        def opened():
            with suppress(OSError):
                return open(os.open(self._path, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0)

        self._pipe = until(opened)
        weakref.finalize(self, self._pipe.close)  # A test may kill the reader, and never release.
        os.set_blocking(self._pipe.fileno(), True)

    def restore(self):
        """Let later readers through. The one that is caught stays so until `release`."""
        self._path.with_name(".file").write_bytes(self._content)
        self._path.with_name(".file").replace(self._path)

    def release(self):
        self.restore()
        with suppress(BrokenPipeError), self._pipe:
            self._pipe.write(self._content)


class Cluster:
    def __init__(self, folder, *redis_options):
        self.folder, self.port, self._redis_options = Path(folder), free_port(), redis_options
        self.url, self.store = f"redis://127.0.0.1:{self.port}/0", str(self.folder / ".shardscore")
        self.redis = redis.Redis.from_url(self.url)
        self._started = []

    def __enter__(self):
        self.start_redis()
        return self

    def __exit__(self, *_):
        for process in self._started:
            send(family(process.pid) if process.poll() is None else [], signal.SIGKILL)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self.redis.close()
        if _[0] or "PYTEST_CURRENT_TEST" in os.environ:
            print(self.log())

    @property
    def settings(self):
        return {"store": self.store, "broker": self.url}

    def spawn(self, words, **variables):
        given = {"SHARDSCORE_STORE": self.store, "SHARDSCORE_BROKER": self.url} | variables
        with open(self.folder / "cluster.log", "ab") as log:
            options = {"stdout": log, "stderr": log, "start_new_session": True}
            process = subprocess.Popen(list(map(str, words)), env=os.environ | given, **options)
        self._started.append(process)
        return process

    def log(self):
        return (self.folder / "cluster.log").read_text()

    def start_redis(self):
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        require(program, "redis-server is not installed")
        options = [
            "--bind",
            "127.0.0.1",
            "--save",
            "",
            "--dir",
            self.folder,
            "--logfile",
            "redis.log",
        ]
        self._server = self.spawn([program, "--port", self.port, *options, *self._redis_options])

        def listening():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        until(listening)

    def stop_redis(self):
        self._server.kill()
        self._server.wait()

    def workers(self):
        broker = shared_broker(self.url, open_store(self.store))
        broker.check()
        return [msgspec.structs.asdict(worker) for worker in broker.members("worker")]

    def fleet(self, count, *options, prefix=(), **variables):
        """Start `shardscore worker`, and wait for its workers."""
        expected = len(self.workers()) + count
        options = options or ("--count", count)
        process = self.spawn([*prefix, *COMMAND, "worker", *options], **variables)
        until(lambda: len(self.workers()) >= expected)
        return process

    def submit(self, **options):
        return shardscore.submit(**self.settings, **options)

    def submit_snagged(self, shard, **options):
        """Submit a job whose given shard holds up the worker that takes it."""
        job = Job(open_store(self.store), new_job_id())
        with planned(job, options, runs_it=True, workers=1, context=submitter_context(())) as feed:
            feed.store_shards()
        snag = Snag(Path(self.store, job.shard_path(shard)))
        return shardscore.get_job(job.id, **self.settings).resume(cluster=True), snag

    def worker_on(self, job, step):
        wanted = f"{job.job_id}:{step}"
        return until(lambda: next((w for w in self.workers() if w["step"] == wanted), None))
