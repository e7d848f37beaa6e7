"""A set of worker processes on this host, kept at a given size."""

import logging
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import psutil

from shardscore import settings
from shardscore.errors import BrokerError
from shardscore.models.compute import machine
from shardscore.workers.broker import Broker

log = logging.getLogger(__name__)

MOST_WORKERS = 1024

_SETTINGS_VARIABLE = "SHARDSCORE_WORKER_SETTINGS"


class WorkerSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What a fleet tells the processes that it starts. None of it comes from the store or Redis."""

    device: str = "auto"
    """As the user gave it."""
    allowed_python: frozenset[str] = frozenset()
    log_format: str = "text"
    logs_steps: bool = True
    name: str = ""
    has_gpu: bool = False

    @classmethod
    def inherited(cls) -> "WorkerSettings":
        return msgspec.json.decode(os.environ[_SETTINGS_VARIABLE], type=cls)


def child_environment(broker: Broker, worker: WorkerSettings) -> dict[str, str]:
    """Settings travel in the environment, where other users' `ps` cannot read a password."""
    return {
        **os.environ,
        "SHARDSCORE_STORE": broker.store.location,
        "SHARDSCORE_BROKER": broker.url,
        _SETTINGS_VARIABLE: msgspec.json.encode(worker).decode(),
    }


def module_command(module: str, *arguments: str) -> list[str]:
    """-P keeps the working folder's own modules from shadowing any that we import."""
    return [sys.executable, "-P", "-m", f"shardscore.{module}", *arguments]


@dataclass
class _Worker:
    name: str
    process: subprocess.Popen[bytes]
    gpu: str | None
    leaving: bool = False


class Fleet:
    def __init__(self, broker: Broker, worker_settings: WorkerSettings) -> None:
        self.name = f"{socket.gethostname()}-{secrets.token_hex(2)}"
        self.gpus = machine.usable_gpus(worker_settings.device)
        self.variables: dict[str, str] = {}
        """More of the workers' environment."""
        self.deaths = 0
        self._broker = broker
        self._settings = worker_settings
        self._workers: list[_Worker] = []
        self._started = 0
        self._no_starts_until = 0.0
        # A bad setting stops the fleet here, not each worker as it starts.
        for read_setting in (machine.threads, machine.memory_bytes, settings.step_seconds):
            read_setting()

    def __len__(self) -> int:
        return len(self._workers)

    def keep(self, size: int) -> None:
        """Replace dead workers, start missing ones, and ask spare ones to finish and leave."""
        for worker in [worker for worker in self._workers if worker.process.poll() is not None]:
            self._workers.remove(worker)
            with suppress(BrokerError):
                roster = self._broker.roster
                groups = machine.shared_groups()
                roster.leave(worker.name)
                roster.count_sharers(machine.host_id(), groups, worker.name, leaving=True)
            if not worker.leaving and size:
                log.warning("Worker %s ended (status %s).", worker.name, worker.process.returncode)
                self._no_starts_until = time.monotonic() + 0.5
                self.deaths += 1
        staying = [worker for worker in self._workers if not worker.leaving]
        for worker in staying[size:]:
            worker.leaving = True
            worker.process.terminate()
        if time.monotonic() >= self._no_starts_until:
            for _ in range(size - len(staying)):
                self._start()

    def _next_gpu(self) -> str | None:
        """The least used GPU. Under `auto` each has one worker, and further workers use the CPU."""
        loads = {gpu: sum(worker.gpu == gpu for worker in self._workers) for gpu in self.gpus}
        gpu = min(loads, key=loads.__getitem__, default=None)
        if gpu is not None and loads[gpu] and self._settings.device == "auto":
            return None
        return gpu

    def _start(self) -> None:
        self._started += 1
        name = f"{self.name}-{self._started}"
        gpu = self._next_gpu()
        own = msgspec.structs.replace(self._settings, name=name, has_gpu=gpu is not None)
        environment = child_environment(self._broker, own) | {
            "CUDA_VISIBLE_DEVICES": gpu or "-1",
            "OPENBLAS_NUM_THREADS": "1",
            "C_FORCE_ROOT": "1",
            "PYTHONWARNINGS": "ignore",
            **self.variables,
        }
        # In a session of its own, a signal to the fleet's process group does not end its step.
        process = subprocess.Popen(
            module_command("workers.cluster.celery_worker", str(os.getpid())),
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._workers.append(_Worker(name, process, gpu))

    def kill(self) -> None:
        """End the workers at once, with their steps."""
        for worker in self._workers:
            children = []
            with suppress(psutil.Error):
                children = psutil.Process(worker.process.pid).children(recursive=True)
            worker.leaving = True
            worker.process.kill()
            for child in children:
                with suppress(psutil.Error):
                    child.kill()
            worker.process.wait()
        self.keep(0)
