"""`python:MODULE:NAME`, where `NAME()` returns a function from a batch to a 2-D array.

A job names its module in the store, which others may write. So the module is imported only if this
process was itself told to allow it, and NAME must be that module's own, not one that it imported.
"""

import importlib.util
import math
import os
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.models.own.forms.base import LoadedModel, ModelInput, by_name, names_by_code
from shardscore.models.own.reference import require_allowed, split_python


@dataclass
class _LastLoad:
    folder: str = ""
    modules: set[str] = field(default_factory=set)
    """Those that it took from the folder."""
    time: float = math.inf


_last = _LastLoad()


class PythonModel(LoadedModel):
    engine = "python"

    def __init__(self, reference: str, allowed_python: Collection[str]) -> None:
        require_allowed(reference, allowed_python)
        module_name, name = split_python(reference)
        self._folder = os.getcwd()
        with _importing_anew(module_name), self._in_own_folder():
            module = _import(module_name)
            factory = _factory(module, name, allowed_python)
            self._function = factory()
        if not callable(self._function):
            raise InputError(
                f"{name}() returned a {type(self._function).__name__}. It must return a function "
                "that takes a batch, such as `model.predict_proba`."
            )
        self.inputs = [ModelInput("batch", None, None)]
        self.version = _declared_version(self._function, factory, module)
        estimator = getattr(self._function, "__self__", self._function)
        id2label = getattr(getattr(estimator, "config", None), "id2label", None) or {}
        self.class_names = np.ravel(
            getattr(estimator, "classes_", names_by_code(id2label))
        ).tolist()
        # As scikit-learn, XGBoost and LightGBM give them.
        given = (
            getattr(estimator, name, None)
            for name in ("feature_names_in_", "feature_names", "feature_name")
        )
        names = next((names for names in given if names is not None), ())
        self.feature_names = list(map(str, names() if callable(names) else names))

    @contextmanager
    def _in_own_folder(self) -> Iterator[None]:
        """A model that calls `os.chdir` changes the current folder for itself alone."""
        with chdir(self._folder):
            yield
            self._folder = os.getcwd()

    def run(self, batch: list[Array]) -> dict[str, Array]:
        (rows,) = batch
        with self._in_own_folder():
            # The function gets a copy, since it may change its rows and a failed batch is retried.
            returned = self._function(rows.tolist() if rows.dtype == object else rows.copy())
        return {name: _to_numpy(output) for name, output in by_name(returned).items()}


@contextmanager
def _importing_anew(module: str) -> Iterator[None]:
    """Forget the module, what the last model took from its folder, and what was edited since."""
    sys.path[:] = [path for path in sys.path if path is not _last.folder]
    folder = os.getcwd()
    before = _modules_in(folder)
    edited = {name for name, file in before.items() if _time_of(file) > _last.time}
    for name in ({module} | _last.modules | edited) - {"__main__"}:
        if _source_file(name).endswith(".py"):
            # Python would miss an edit that keeps a file's size, within the same second.
            with suppress(OSError):
                os.unlink(importlib.util.cache_from_source(_source_file(name)))
            del sys.modules[name]
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    _last.folder = folder
    _last.time = time.time()
    known = set(sys.modules)
    try:
        yield
    finally:
        _last.modules = _modules_in(folder).keys() - known


def _modules_in(folder: str) -> dict[str, str]:
    """The user's own, with their files."""
    files = {name: _source_file(name) for name in list(sys.modules)}
    inside = {name: file for name, file in files.items() if file.startswith(f"{folder}/")}
    libraries = sys.prefix, sys.base_prefix
    return {
        name: file
        for name, file in inside.items()
        if not (file.startswith(libraries) or "-packages/" in file or name.startswith("shardscore"))
    }


def _time_of(file: str) -> float:
    with suppress(OSError):
        return os.path.getmtime(file)
    return 0.0


def _source_file(module: str) -> str:
    return getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""


def _import(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise InputError(
            f"there is no module {module!r} in {os.getcwd()} or among the installed packages."
        ) from None


def _factory(module: ModuleType, name: str, allowed_python: Collection[str]) -> Any:
    factory = vars(module).get(name)
    if not callable(factory):
        raise InputError(f"the module {module.__name__!r} has no function or class {name!r}.")
    defined = factory.func if isinstance(factory, partial) else factory
    home = getattr(defined, "__module__", None)
    if home not in allowed_python and not f"{home}.".startswith(f"{module.__name__}."):
        raise InputError(
            f"{name!r} comes from the module {home!r}, which --allow-python does not name. "
            f"Define a function in {module.__name__!r} that calls it."
        )
    return factory


def _declared_version(*holders: Any) -> str | None:
    for holder in holders:
        version = getattr(holder, "version", None)
        if isinstance(version, str | int | float):
            return str(version)
    return None


def _to_numpy(output: Any) -> Array:
    if hasattr(output, "detach"):  # A PyTorch tensor, which may be on a GPU or carry gradients.
        output = output.detach().cpu().numpy()
    elif hasattr(output, "toarray"):  # A SciPy sparse matrix.
        output = output.toarray()
    return np.asarray(output)
