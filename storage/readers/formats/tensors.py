"""Until weights.py calls `readers.read_npz`."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

from shardscore.storage.readers import labels_from, read_npz

__all__ = ["labels_from", "npz_names", "open_array"]


def npz_names(file: Any) -> list[str]:
    return list(read_npz(file.name))


def open_array(file: Any, name: str) -> Any:
    return nullcontext(SimpleNamespace(whole=lambda: read_npz(file.name)[name]))
