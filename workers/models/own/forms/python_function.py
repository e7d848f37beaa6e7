"""`python:MODULE:NAME`, where `NAME()` returns a function from a batch to a 2-D array.

A job names its module in the store, which others may write. So the module is imported only if this
process was itself told to allow it, and NAME must be that module's own, not one that it imported.
"""

import importlib
import os
import sys
from collections.abc import Collection
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.workers.models.own.forms.base import LoadedModel, ModelInput, by_name
from shardscore.workers.models.own.reference import require_allowed, split_python


class PythonModel(LoadedModel):
    engine = "python"

    def __init__(self, reference: str, allowed_python: Collection[str]) -> None:
        require_allowed(reference, allowed_python)
        module_name, name = split_python(reference)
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

    def run(self, batch: list[Array]) -> dict[str, Array]:
        (rows,) = batch
        # The function gets a copy, since a failed batch is tried again and it may change its rows.
        returned = self._function(rows.tolist() if rows.dtype == object else rows.copy())
        return {name: _to_numpy(output) for name, output in by_name(returned).items()}


def _import(module: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()  # The file may be newer than this process.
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
