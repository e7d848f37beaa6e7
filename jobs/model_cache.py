"""The models that a process has loaded, kept while they fit its memory and its GPU's."""

import operator
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from cachetools import Cache, LRUCache

_MOST_MODELS = 4


class Size(NamedTuple):
    host_bytes: int
    device_bytes: int


class _Entry(NamedTuple):
    model: Any
    size: Size
    job_id: str
    """The last job to use it."""


class ModelCache:
    def __init__(self) -> None:
        self._entries: LRUCache[Hashable, _Entry] = LRUCache(maxsize=2**31)
        self._lock = threading.RLock()

    def get(
        self, key: Hashable, load: Callable[[], Any], size: Size, room: Size, job_id: str
    ) -> Any:
        """Room is made before a model is loaded. A job's own models never evict each other."""
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                self._make_room(size, room, job_id)
            model = entry.model if entry else load()
            self._entries[key] = _Entry(model, size, job_id)
            return model

    def _make_room(self, wanted: Size, room: Size, job_id: str) -> None:
        spared: dict[Hashable, _Entry] = {}
        while self._entries:
            sizes = [entry.size for entry in (*self._held(), *spared.values())]
            totals = map(sum, zip(wanted, *sizes, strict=True))
            if len(sizes) < _MOST_MODELS and all(map(operator.le, totals, room)):
                break
            key, entry = self._entries.popitem()
            if entry.job_id == job_id:
                spared[key] = entry
        self._entries.update(spared)

    def _held(self) -> list[_Entry]:
        """Read past the cache's own lookup, which would count as a use."""
        return [Cache.__getitem__(self._entries, key) for key in self._entries]
