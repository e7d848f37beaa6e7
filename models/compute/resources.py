"""What a model may use of the machine, and how its kernels run in parallel."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

_LOCKS: dict[int, Any] = {}

Item = TypeVar("Item")
Out = TypeVar("Out")


@dataclass
class Resources:
    """Models read this at each call, so a worker can shrink its share while it runs."""

    threads: int = 1
    memory_bytes: int = 2**32
    device: str = "cpu"
    device_required: bool = False
    """Whether the user asked for this device. If not, the CPU takes over from a GPU that fails."""

    def map(self, function: Callable[[Item], Out], items: Iterable[Item]) -> list[Out]:
        """Apply a function that releases the GIL to each item, on up to `threads` cores."""
        items = list(items)
        if self.threads == 1 or len(items) <= 1:
            return [function(item) for item in items]
        context = copy_context()  # It holds the caller's np.errstate.
        pool = _pool(self.threads, os.getpid())
        return list(pool.map(lambda item: context.copy().run(function, item), items))

    def batches(self, count: int, most: int, least: int = 1) -> list[slice]:
        """Cut `count` rows into even batches of at most `most`, as many for each thread."""
        rounds = -(-count // (most * self.threads))
        size = max(least, -(-count // max(1, rounds * self.threads)))
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]

    @contextmanager
    def serial_blas(self) -> Iterator[None]:
        """Take the cores for `map`, one caller at a time, and hold BLAS to one thread."""
        with _cores(os.getpid()), _blas().limit(limits=1):
            yield


@cache
def _pool(threads: int, pid: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child inherits a pool but not its threads."""
    return ThreadPoolExecutor(threads, thread_name_prefix="shardscore")


def _cores(pid: int) -> Any:
    """One lock for each process, since a child may be forked while another thread holds it."""
    return _LOCKS.setdefault(pid, threading.RLock())


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")
