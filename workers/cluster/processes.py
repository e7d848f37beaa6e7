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

import psutil
from redis import RedisError

from shardscore import settings
from shardscore.jobs.dispatch.broker import Broker
from shardscore.workers.compute import machine

log = logging.getLogger(__name__)

MOST_WORKERS = 1024
NAME, DEVICE = "SHARDSCORE_WORKER_NAME", "SHARDSCORE_WORKER_DEVICE"
"""The variables by which a fleet tells a worker's processes who they are."""


def child_environment(broker: Broker) -> dict[str, str]:
    """Settings travel in the environment, where other users' `ps` cannot read a password."""
    return {
        **os.environ,
        "SHARDSCORE_STORE": broker.store.location,
        "SHARDSCORE_BROKER": broker.url,
    }


def module_command(module: str, *arguments: str) -> list[str]:
    """-P keeps the working folder's own modules from shadowing any that we import."""
    return [sys.executable, "-P", "-m", f"shardscore.{module}", *arguments]


@dataclass
class _Node:
    name: str
    process: subprocess.Popen[bytes]
    gpu: str | None
    leaving: bool = False


class Fleet:
    def __init__(self, broker: Broker, device: str, **variables: str) -> None:
        self.name = f"{socket.gethostname()}-{secrets.token_hex(2)}"
        self._broker, self._device, self._variables = broker, device, variables
        self.gpus = machine.usable_gpus(device)
        self._nodes: list[_Node] = []
        self._started = 0
        self._hold_until = 0.0
        self.deaths = 0
        # A bad setting stops the fleet here, not each worker as it starts.
        machine.threads(), machine.memory_bytes(), settings.step_seconds()

    def __len__(self) -> int:
        return len(self._nodes)

    def keep(self, size: int) -> None:
        """Replace dead workers, start missing ones, and ask spare ones to finish and leave."""
        for node in [node for node in self._nodes if node.process.poll() is not None]:
            self._nodes.remove(node)
            with suppress(RedisError):
                self._broker.leave(node.name)
                self._broker.count_sharers(machine.cores_key(), node.name, leaving=True)
            if not node.leaving and size:
                log.warning("Worker %s ended (status %s).", node.name, node.process.returncode)
                self._hold_until, self.deaths = time.monotonic() + 0.5, self.deaths + 1
        staying = [node for node in self._nodes if not node.leaving]
        for node in staying[size:]:
            node.leaving = True
            node.process.terminate()  # To the parent alone: the child would drop its step.
        if time.monotonic() >= self._hold_until:
            for _ in range(size - len(staying)):
                self._start()

    def _start(self) -> None:
        self._started += 1
        loads = {gpu: sum(node.gpu == gpu for node in self._nodes) for gpu in self.gpus}
        gpu = min(loads, key=loads.__getitem__, default=None)
        if gpu is not None and loads[gpu] and self._device == "auto":
            gpu = None
        name = f"{self.name}-{self._started}"
        environment = child_environment(self._broker) | {
            NAME: name,
            DEVICE: "cpu" if gpu is None else "gpu",
            "CUDA_VISIBLE_DEVICES": gpu or "-1",
            "OPENBLAS_NUM_THREADS": "1",
            "C_FORCE_ROOT": "1",
            "PYTHONWARNINGS": "ignore",
            **self._variables,
        }
        command = module_command("workers.cluster.celery_worker", str(os.getpid()))
        # In a session of its own, a signal to the fleet's process group does not end its step.
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._nodes.append(_Node(name, process, gpu))

    def kill(self) -> None:
        """End the workers at once, with their steps."""
        for node in self._nodes:
            children = []
            with suppress(psutil.Error):
                children = psutil.Process(node.process.pid).children(recursive=True)
            node.leaving = True
            node.process.kill()
            for child in children:
                with suppress(psutil.Error):
                    child.kill()
            node.process.wait()
        self.keep(0)
