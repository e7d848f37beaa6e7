"""`run` and a local `resume`: taking one job to its end, here or on workers of its own."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from shardscore.errors import StoreError
from shardscore.jobs.context import ModelCache, StepContext
from shardscore.jobs.job import Job, Progress, new_job_id
from shardscore.jobs.plan import REDUCE, Action, Step
from shardscore.jobs.shard import Shard
from shardscore.jobs.submit.feed import Feed, reopened
from shardscore.jobs.submit.submit import planned, submitter_context
from shardscore.models.compute import machine
from shardscore.models.compute.resources import Resources
from shardscore.storage.ahead import map_ahead
from shardscore.storage.store import Store

if TYPE_CHECKING:  # It loads Numba, which a process that has workers does not need.
    from shardscore.workers.runner import Runner

Finish = Callable[[Job, Feed | None], None]
_MOST_ROUNDS = 14  # Each action once, with room to redo what turns out to be damaged.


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
            self._started() as (context, finish),
            planned(job, given, runs_it=True, workers=self.workers or 0, context=context) as feed,
        ):
            finish(job, feed)
        return job

    def resume(self, job: Job) -> None:
        with self._started() as (_, finish), reopened(job, runs_it=True) as feed:
            finish(job, feed)

    @contextmanager
    def _started(self) -> Iterator[tuple[StepContext, Finish]]:
        """Workers start before the input is read, so that the two overlap."""
        if self.workers is None:
            runner = local_runner(self.device, self.allowed_python)
            yield runner.context, lambda job, feed: run_here(job, feed, runner, self.progress)
            return
        from shardscore.workers.cluster.private_cluster import private_cluster

        with private_cluster(self.store, self.workers, self.device, self.allowed_python) as cluster:

            def finish(job: Job, feed: Feed | None) -> None:
                if feed:
                    feed.store_shards(cluster.on_step)
                cluster.run(job, self.progress)

            yield submitter_context(self.allowed_python), finish


@cache
def _kept_between_runs(device: str, pid: int) -> tuple[Resources, ModelCache]:
    """A forked child starts afresh, since it may have inherited a lock that is held."""
    return Resources(device=device), ModelCache()


def local_runner(device: str, allowed_python: Collection[str]) -> "Runner":
    """A runner with all of this process's cores, and the models of its earlier runs."""
    from shardscore.workers.runner import Runner

    chosen = "gpu" if machine.usable_gpus(device) else "cpu"
    resources, models = _kept_between_runs(chosen, os.getpid())
    resources.threads = machine.threads()
    resources.memory_bytes = machine.memory_bytes()
    resources.device = chosen  # A full GPU may have sent the last run to the CPU.
    resources.device_required = device == "gpu"
    return Runner(resources, allowed_python=allowed_python, models=models)


def run_here(job: Job, feed: Feed | None, runner: "Runner", progress: Progress) -> None:
    """With a `feed`, shards go from the reader to the model, and no copy of them is stored."""
    if feed and job.plan.setup.spec.in_place:
        feed.store_shards()
        feed = None
    job.mark_started()
    for _ in range(_MOST_ROUNDS):
        if job.has_ended():
            return
        if steps := job.steps_before_scoring():
            for step in takewhile(lambda _: not job.has_ended(), steps):
                progress(str(step), 0, job.shard_count())
                runner.run(job, step)
        elif (steps := job.next_steps()) == [REDUCE]:
            progress(str(REDUCE), job.shard_count(), job.shard_count())
            runner.run(job, REDUCE)
        elif feed:
            _score(runner, job, feed.missing_shards(job.done_shards()), progress, feed)
            if not job.has_ended():
                feed.write_summary()
        else:
            _score(runner, job, ((step.shard, lambda: None) for step in steps), progress, None)
    raise StoreError(f"Files in {job.store.location} are damaged as fast as they are written.")


def _score(
    runner: "Runner",
    job: Job,
    shards: Iterable[tuple[int, Callable[[], Shard | None]]],
    progress: Progress,
    feed: Feed | None,
) -> None:
    def score(numbered: tuple[int, Callable[[], Shard | None]]) -> Step:
        index, make_shard = numbered
        runner.run(job, step := Step(Action.SCORE, index), make_shard())
        return step

    done = len(job.done_shards())
    total = feed.expected_shards if feed else job.shard_count()
    progress(str(Step(Action.SCORE)), done, max(done, total))
    # One shard is read or written while another is scored.
    wanted = takewhile(lambda _: not job.has_ended(), shards)
    for count, step in enumerate(map_ahead(score, wanted, 3), done + 1):
        progress(str(step), count, max(count, total))
