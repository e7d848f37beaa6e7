"""`run` and a local `resume`: taking one job to its end, here or on workers of its own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shardscore.jobs.job import Job, Progress, new_job_id
from shardscore.jobs.kinds.host import Host
from shardscore.jobs.submit.feed import Feed
from shardscore.jobs.submit.resume import reopened
from shardscore.jobs.submit.submit import cpu_host, planned
from shardscore.storage.store import Store

Finish = Callable[[Job, Feed | None], None]


@dataclass(frozen=True)
class Execution:
    store: Store
    workers: int | None
    device: str
    allowed_python: frozenset[str]
    progress: Progress

    def run(self, given: Mapping[str, Any]) -> Job:
        job = Job(self.store, new_job_id())
        with (
            self._started() as (host, finish),
            planned(job, given, runs_it=True, workers=self.workers or 0, host=host) as feed,
        ):
            finish(job, feed)
        return job

    def resume(self, job: Job) -> None:
        with self._started() as (_, finish), reopened(job, runs_it=True) as feed:
            finish(job, feed)

    @contextmanager
    def _started(self) -> Iterator[tuple[Host, Finish]]:
        """Workers start before the input is read, so that the two overlap."""
        if self.workers is None:
            from shardscore.workers.in_process import local_runner, run_here

            runner = local_runner(self.device, self.allowed_python)
            yield runner.host, lambda job, feed: run_here(job, feed, runner, self.progress)
            return
        from shardscore.workers.cluster.private_cluster import private_cluster

        with private_cluster(self.store, self.workers, self.device, self.allowed_python) as cluster:

            def finish(job: Job, feed: Feed | None) -> None:
                if feed:
                    feed.store_shards(cluster.on_step)
                cluster.run(job, self.progress)

            yield cpu_host(self.allowed_python), finish
