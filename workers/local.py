"""Running a job to its end in this process."""

from functools import cache

from shardscore.errors import StoreError
from shardscore.jobs.job import REDUCE, Job, Progress
from shardscore.workers import machine
from shardscore.workers.compute import Resources
from shardscore.workers.steps import Runner

_MOST_ROUNDS = 10  # Fit, score and reduce, with room to redo what turns out to be damaged.


@cache
def _runner(device: str) -> Runner:
    return Runner(Resources(device=device))


def run_here(job: Job, device: str, progress: Progress) -> None:
    runner = _runner(device)
    runner.resources.threads, runner.resources.memory_bytes = (
        machine.threads(),
        machine.memory_bytes(),
    )
    total = job.manifest.test.shards
    job.mark_started()
    for _ in range(_MOST_ROUNDS):
        steps = job.next_steps()
        for place, step in enumerate(steps):
            if job.has_ended():
                break
            done = total - len(steps) + place if step.isdigit() else total * (step == REDUCE)
            progress(step, done, total)
            runner.execute(job, step)
        if job.has_ended():
            return
    raise StoreError(f"Files in {job.store.location} are damaged as fast as they are written.")
