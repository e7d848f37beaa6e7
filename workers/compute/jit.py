"""How kernels are compiled and cached."""

import hashlib
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import platformdirs
from numba.core import event

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])


@cache
def _cache_folder() -> str:
    """Numba notices edits to a kernel's own file only, so the folder is named for all of them."""
    sources = sorted(
        path
        for folder in ("compute", "models")
        for path in (Path(__file__).parents[1] / folder).rglob("*.py")
    )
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
