"""How kernels are compiled and cached.

Numba's own cache writes an index and then the code, with no lock, so two processes can leave one
signature's key on another's code. It also notices edits to a kernel's own file only. Here each
compiled kernel is one file, named and checksummed by everything that decides its code.
"""

import hashlib
import importlib.util
import logging
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
import platformdirs
from numba.core import caching, compiler, event, serialize

log = logging.getLogger(__name__)

Function = TypeVar("Function", bound=Callable[..., Any])

_IMPORT = re.compile(r"\n *(?:from|import) (shardscore[\w.]*)(?: import (\([^)]*\)|[\w, ]*))?")
_CHECKSUM_BYTES = 32


def kernel(function: Function) -> Function:
    """Compile a function that Python calls. It releases the GIL and is cached on disk."""
    compiled = _compile(function, nogil=True)
    compiled._cache = _KernelCache(function)
    return cast(Function, compiled)


def inline(function: Function) -> Function:
    """Compile a function that only kernels call."""
    return cast(Function, _compile(function, forceinline=True, no_cpython_wrapper=True))


def _compile(function: Function, **options: Any) -> Any:
    if function.__closure__:
        # Closures of one function need different names, both in the cache and for the linker.
        captured = serialize.dumps([cell.cell_contents for cell in function.__closure__])
        function.__qualname__ += "_" + hashlib.sha256(captured).hexdigest()[:16]
    # Kernels never allocate, so reference counting (_nrt) would only slow their inner loops.
    return numba.njit(function, error_model="numpy", no_cfunc_wrapper=True, _nrt=False, **options)


class _KernelCache(caching.NullCache):  # type: ignore[misc]
    def __init__(self, function: Callable[..., Any]) -> None:
        # The sources are read on import, since an upgrade may replace them before the first call.
        self._sources = _digest_of_sources(function.__code__.co_filename)
        self._name = function.__name__
        self._identity = function.__module__, function.__qualname__

    def load_overload(self, signature: Any, context: Any) -> Any:
        """The cached kernel, or None if its file is missing, unreadable or another kernel's."""
        path = self._path(signature, context)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        checksum = stored[:_CHECKSUM_BYTES]
        code = stored[_CHECKSUM_BYTES:]
        if checksum != _checksum(path, code):
            return None
        compiled = compiler.CompileResult._rebuild(context, *serialize.loads(code))
        # Two types can print alike, as named tuples from different modules do.
        return compiled if compiled.signature.args == tuple(signature) else None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # It holds addresses in this process.
            return
        path = self._path(signature, compiled.target_context)
        code = serialize.dumps(compiled._reduce())
        partial = path.with_suffix(f".{secrets.token_hex(8)}.partial")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(_checksum(path, code) + code)
            partial.replace(path)
        except OSError:
            _say_once(f"Compiled kernels cannot be kept in {path.parent}. Set NUMBA_CACHE_DIR.")
            with suppress(OSError):
                partial.unlink()

    def _path(self, signature: Any, context: Any) -> Path:
        processor = context.codegen().magic_tuple()
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__
        options = numba.config.OPT, numba.config.BOUNDSCHECK
        key = self._identity, self._sources, str(signature), processor, versions, options
        digest = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        root = numba.config.CACHE_DIR or platformdirs.user_cache_dir("shardscore")
        return Path(root, "kernels", f"{self._name}-{digest}.kernel")


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


@cache
def _digest_of_sources(file: str) -> str:
    """A digest of a module's text and of the shardscore modules that it imports, in turn."""
    digests: dict[str, str] = {}
    waiting = [file]
    while waiting:
        if (next_file := waiting.pop()) not in digests:
            digests[next_file], imported = _read_source(next_file)
            waiting += imported
    return hashlib.sha256("".join(digests.values()).encode()).hexdigest()


@cache
def _read_source(file: str) -> tuple[str, list[str]]:
    """A module's digest and the files that it imports. Parsing it would slow every start."""
    source = Path(file).read_bytes()
    return hashlib.sha256(source).hexdigest(), list(_imported_files(source.decode()))


def _imported_files(source: str) -> Iterator[str]:
    for line in _IMPORT.finditer("\n" + source):
        module_name, names = line.groups("")
        module = importlib.util.find_spec(module_name)
        found = [module]
        if module and module.submodule_search_locations and names:
            # A name taken from a package is either a module or part of the package's __init__.
            found = [
                importlib.util.find_spec(f"{module_name}.{name}") or module
                for name in re.findall(r"(\w+)(?: as \w+)?", names)
            ]
        yield from (spec.origin for spec in found if spec and spec.origin)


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
