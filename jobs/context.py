"""What the process that submits a job or runs its steps offers it: resources, and loaded models."""

import operator
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from cachetools import Cache, LRUCache

from shardscore.jobs.job import Job
from shardscore.models.compute import machine
from shardscore.models.compute.resources import Resources

_MOST_MODELS = 4
Cached = TypeVar("Cached")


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


@dataclass(frozen=True)
class StepContext:
    resources: Resources
    allowed_python: frozenset[str] = frozenset()
    """The modules that the process's own caller lets it import."""
    models: ModelCache = field(default_factory=ModelCache)
    _met_jobs: LRUCache[str, bool] = field(default_factory=lambda: LRUCache(1000))

    def is_new(self, job: Job) -> bool:
        """True the first time that it is asked of a job, and again after `forget`."""
        is_new = job.id not in self._met_jobs
        self._met_jobs[job.id] = True
        return is_new

    def forget(self, job: Job) -> None:
        self._met_jobs.pop(job.id, None)

    def cached(
        self,
        job: Job,
        key: Hashable,
        load: Callable[[], Cached],
        *,
        host_bytes: int,
        device_bytes: int = 0,
    ) -> Cached:
        """What `load` returns, kept for later steps and jobs while there is room."""
        on_gpu = self.resources.device == "gpu"
        room = Size(self.resources.memory_bytes, machine.gpu_memory_bytes() // 2 if on_gpu else 0)
        size = Size(host_bytes, device_bytes)
        return cast(Cached, self.models.get((job.store.id, key), load, size, room, job.id))
