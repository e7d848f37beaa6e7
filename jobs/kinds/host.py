"""What the process that submits a job or runs its steps offers to a kind of model."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar, cast

from cachetools import LRUCache

from shardscore.jobs.job import Job
from shardscore.jobs.model_cache import ModelCache, Size
from shardscore.models.compute import machine
from shardscore.models.compute.resources import Resources

Cached = TypeVar("Cached")


@dataclass(frozen=True)
class Host:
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
