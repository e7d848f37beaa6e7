"""Running a job to its end in this process."""

from functools import cache

from shardscore.errors import StoreError
from shardscore.jobs.job import Job, Progress
from shardscore.jobs.step import FIT, REDUCE, Action, Step
from shardscore.storage.ahead import map_ahead
from shardscore.workers.compute import machine
from shardscore.workers.compute.resources import Resources
from shardscore.workers.runner import Runner

_MOST_ROUNDS = 10  # Fit, score and reduce, with room to redo what turns out to be damaged.


@cache
def _runner(device: str) -> Runner:
    return Runner(Resources(device=device))


def run_here(job: Job, device: str, progress: Progress) -> None:
    runner = _runner(device)
    runner.resources.threads = machine.threads()
    runner.resources.memory_bytes = machine.memory_bytes()
    total = job.manifest.test.shards

    def execute(step: Step) -> Step:
        if not job.has_ended():
            runner.execute(job, step)
        return step

    job.mark_started()
    for _ in range(_MOST_ROUNDS):
        if not (steps := job.next_steps()):
            return
        done = {FIT: 0, REDUCE: total}.get(steps[0], total - len(steps))
        progress(str(steps[0]), done, total)
        # One shard is read or written while another is scored.
        for count, step in enumerate(map_ahead(execute, steps, 3), done + 1):
            if step.action is Action.SCORE:
                progress(str(step), count, total)
        if job.has_ended():
            return
    raise StoreError(f"Files in {job.store.location} are damaged as fast as they are written.")
