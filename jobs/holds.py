"""Holds: how a process shows that it is still at work on a job.

`gc` spares a job that is held, and a job whose owner has lost its hold has failed. A hold is an
empty file in the job's folder. On one machine, a lock on that file tells at once whether the holder
lives, in any container. Other machines go by the file's time, which the holder keeps fresh.
"""

import fcntl
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import msgspec
import xxhash

from shardscore.errors import StoreError
from shardscore.storage.folder import FolderStore
from shardscore.storage.store import Store

GC_LOCK = "gc.lock"
GC_LOCK_SECONDS = 60
_REFRESH_SECONDS = 10
_STALE_SECONDS = 180  # Room for an outage of the store, and for clocks that differ.

_lasting: ContextVar[ExitStack | None] = ContextVar("lasting holds", default=None)


class Owner(msgspec.Struct, frozen=True):
    """The process that submits a job, and perhaps also runs it."""

    host: str
    pid: int
    runs_it: bool
    hold: str | None = None

    @classmethod
    def me(cls, *, runs_it: bool, hold: str | None) -> "Owner":
        return cls(_process_namespace(), os.getpid(), runs_it, hold)

    def is_gone(self, store: Store, folder: str) -> bool:
        if self.hold:
            return self.hold not in live_holds(store, folder)
        return self.host == _process_namespace() and not _is_running(self.pid)


@contextmanager
def holding(store: Store, folder: str) -> Iterator[str]:
    """Hold the job in a folder, and yield the hold's name."""
    marks = _mark(_machine()), _mark(_process_namespace()), os.getpid(), secrets.token_hex(4)
    name = "-".join(map(str, marks))
    path = f"{folder}/holds/{name}"
    released = threading.Event()

    def refresh() -> None:
        while not released.wait(_REFRESH_SECONDS):
            with suppress(StoreError, OSError):
                if isinstance(store, FolderStore):  # Replacing the file would lose its lock.
                    os.utime(store.local_file(path))
                else:
                    store.replace(path, b"")

    def release() -> None:
        released.set()
        with suppress(StoreError):
            store.delete(path)

    with ExitStack() as own:
        stack = _lasting.get() or own
        store.create(path, b"")
        if isinstance(store, FolderStore):
            with suppress(OSError):  # Some network file systems have no locks.
                fcntl.flock(stack.enter_context(open(store.local_file(path))), fcntl.LOCK_SH)
        stack.callback(release)
        threading.Thread(target=refresh, name="shardscore-hold", daemon=True).start()
        yield name


@contextmanager
def lasting_holds() -> Iterator[None]:
    """Keep every hold that is taken inside until the end, when its job has been delivered."""
    with ExitStack() as stack:
        stack.callback(_lasting.reset, _lasting.set(_lasting.get() or stack))
        yield


def live_holds(store: Store, folder: str) -> set[str]:
    files = store.files(f"{folder}/holds")
    return {Path(path).name for path, _, written in files if _is_live(store, path, written)}


def _is_live(store: Store, path: str, written: float) -> bool:
    marks = Path(path).name.split("-")
    if marks[0] == _mark(_machine()):
        if isinstance(store, FolderStore):
            with suppress(OSError):
                return _is_locked(store.local_file(path))
        if marks[1] == _mark(_process_namespace()):
            return _is_running(int(marks[2]))
    return written > time.time() - _STALE_SECONDS


def _is_locked(path: Path) -> bool:
    with open(path, "r+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _is_running(pid: int) -> bool:
    import psutil

    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _machine() -> str:
    """The same in all the containers on one kernel."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return socket.gethostname()


def _process_namespace() -> str:
    """The same for the processes that can see each other's ids."""
    namespace = 0
    with suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"{socket.gethostname()}/{namespace}"


def _mark(text: str) -> str:
    return xxhash.xxh32_hexdigest(text.encode())


def gc_is_running(store: Store) -> bool:
    """Whether a `gc` holds its lock. One that died leaves a lock that grows too old to count."""
    with suppress(FileNotFoundError, ValueError):
        return float(store.read(GC_LOCK)) >= time.time() - GC_LOCK_SECONDS
    return False
