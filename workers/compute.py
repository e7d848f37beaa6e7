"""What a model may use of the machine, and how its kernels are compiled and run in parallel."""

import hashlib
import logging
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs
from numba.core import event
from threadpoolctl import ThreadpoolController

log = logging.getLogger(__name__)

_CORES = threading.RLock()

Item = TypeVar("Item")
Out = TypeVar("Out")
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class Resources:
    """Models read this at each call, so a worker can shrink its share while it runs."""

    threads: int = 1
    memory_bytes: int = 2**32
    device: str = "cpu"

    def map(self, function: Callable[[Item], Out], items: Iterable[Item]) -> list[Out]:
        """Apply a function that releases the GIL to each item, on up to `threads` cores."""
        items = list(items)
        if self.threads == 1 or len(items) <= 1:
            return [function(item) for item in items]
        return list(_pool(self.threads, os.getpid()).map(function, items))

    def batches(self, count: int, most: int, least: int = 1) -> list[slice]:
        """Cut `count` rows into even batches of at most `most`, as many for each thread."""
        rounds = -(-count // (most * self.threads))
        size = max(least, -(-count // max(1, rounds * self.threads)))
        return [slice(start, min(start + size, count)) for start in range(0, count, size)]

    @contextmanager
    def serial_blas(self) -> Iterator[None]:
        """Take the cores for `map`, one caller at a time, and hold BLAS to one thread."""
        with _CORES, _blas().limit(limits=1):
            yield


@cache
def _pool(threads: int, pid: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child inherits a pool but not its threads."""
    return ThreadPoolExecutor(threads, thread_name_prefix="shardscore")


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


@cache
def _cache_folder() -> str:
    """Numba notices edits to a kernel's own file only, so the folder is named for all of them."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources))
    root = numba.config.CACHE_DIR or platformdirs.user_cache_dir("shardscore")
    return str(Path(root, "kernels", digest.hexdigest()[:16]))


def _compile(function: Function, **options: Any) -> Any:
    # Kernels never allocate, so reference counting (_nrt) would only slow their inner loops.
    return numba.njit(function, error_model="numpy", no_cfunc_wrapper=True, _nrt=False, **options)


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    compiled = _compile(function, nogil=True)
    theirs, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _cache_folder()
    try:
        compiled.enable_caching()
    except RuntimeError:
        _say_once("No folder is writable for compiled kernels; set NUMBA_CACHE_DIR to keep them.")
    finally:
        numba.config.CACHE_DIR = theirs
    return cast(Function, compiled)


def inline(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, _compile(function, forceinline=True, no_cpython_wrapper=True))


@cache
def _say_once(message: str) -> None:
    log.info(message)


class _CompileNotice(event.Listener):  # type: ignore[misc]
    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__module__.startswith("shardscore."):
            _say_once("Compiling kernels for this processor and kind of job. They are then cached.")

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())
