"""Commands about jobs that exist."""

import re
from contextlib import suppress
from datetime import timedelta
from typing import Any

import click

from shardscore import api
from shardscore.cli import options as shared
from shardscore.cli.compare import compare
from shardscore.cli.listing import UNIT_SECONDS, list_jobs, shards_in_words, state_in_words
from shardscore.cli.options import cluster, setting
from shardscore.cli.show import Destination, show
from shardscore.errors import InputError, StoreError
from shardscore.jobs.plan import UNFINISHED
from shardscore.text import counted, percent, printable, tag_list

_job_argument = click.argument("job")


def _show_status(job: api.JobHandle) -> None:
    status = job.status()
    name = f" ({status['name']})" if status["name"] else ""
    headline = [
        f"Job {job.job_id}{name}: {state_in_words(status)}",
        f"{shards_in_words(status)} shards",
    ]
    if status["seconds_left"] is not None:
        headline.append(f"about {timedelta(seconds=round(status['seconds_left']))} left")
    if status["accuracy"] is not None:
        headline.append(f"accuracy {percent(status['accuracy'])}")
    if status["gate_passed"]:
        headline.append("gate passed")
    parts: list[str | None] = [", ".join(headline), tag_list(status["tags"])]
    if status["gate_passed"] is False:
        with suppress(StoreError):
            gate = job.result().report["gate"]
            assert gate
            parts += [check["message"] for check in gate["checks"] if not check["passed"]]
    parts += [status["error"], status["note"], status["traceback"]]
    lines = "\n".join(filter(None, parts)).rstrip().split("\n")
    show(status, "\n".join(printable(line, 2000) for line in lines))


@click.command()
@_job_argument
@shared.settings_options
def status(job: str) -> None:
    """Show a job's progress, or why it failed. JOB is an id, a name or `latest`."""
    _show_status(api.get_job(job, **cluster()))


@click.command()
@_job_argument
@click.option("--timeout", type=float, metavar="SECONDS", help="Stop waiting after this long.")
@shared.output_options
@shared.settings_options
def wait(job: str, timeout: float | None, **options: Any) -> int:
    """Wait for a job and print its result."""
    destination = Destination.take(options)
    with destination.working("Waiting") as progress:
        result = api.get_job(job, **cluster()).wait(timeout, progress=progress)
    return destination.deliver(result)


@click.command()
@_job_argument
@shared.output_options
@shared.settings_options
def report(job: str, **options: Any) -> int:
    """Print a finished job's result, and draw its report.html.

    \b
    Example:
      shardscore report latest --out results --csv
    """
    return Destination.take(options).deliver(api.get_job(job, **cluster()).result())


@click.command()
@_job_argument
@shared.settings_options
def cancel(job: str) -> None:
    """Stop a job after its running shards. `resume` can continue it."""
    handle = api.get_job(job, **cluster())
    if not handle.cancel():
        click.echo("The job had already ended.", err=True)
    _show_status(handle)


@click.command()
@_job_argument
@click.option(
    "--cluster/--local",
    "on_cluster",
    default=None,
    help="Where to go on. [default: where the job last ran]",
)
@click.option("--wait", is_flag=True, help="On the cluster: wait for the job and print its result.")
@shared.workers_option
@shared.device_option
@shared.allow_python_option
@shared.output_options
@shared.settings_options
def resume(job: str, on_cluster: bool | None, wait: bool, **options: Any) -> int:
    """Do what a stopped job still lacks, keeping its finished shards."""
    destination = Destination.take(options)
    handle = api.get_job(job, **cluster())
    result = None
    with destination.working("Resuming") as progress:
        handle.resume(cluster=on_cluster, progress=progress, **options)
        if wait or destination.out or handle.status()["state"] not in UNFINISHED:
            result = handle.wait(progress=progress)
    if result:
        return destination.deliver(result)
    _show_status(handle)
    return 0


@click.command()
@click.option(
    "--older-than", default="30d", show_default=True, metavar="AGE", help="As in 90m, 12h or 7d."
)
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@shared.settings_options
def gc(older_than: str, dry_run: bool) -> None:
    """Remove old jobs, abandoned submits and unused training sets.

    It is safe beside running jobs, and keeps the runs that schedules have pinned.
    """
    if not (match := re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([smhdw])|0", older_than)):
        raise InputError(f"--older-than {older_than} needs a unit: s, m, h, d or w, as in 7d.")
    age = timedelta(seconds=float(match[1] or 0) * UNIT_SECONDS[match[2] or "s"])
    gone = api.gc(age, dry_run=dry_run, store=setting("store"))
    total = (
        f"{'Would remove' if dry_run else 'Removed'} {counted(len(gone['jobs']), 'job')}, "
        f"{counted(len(gone['abandoned']), 'abandoned submit')} and "
        f"{counted(len(gone['files']), 'unused file')}: {gone['bytes'] / 1e6:,.1f} MB."
    )
    show(gone, "\n".join([*gone["jobs"], *gone["abandoned"], total]))


COMMANDS = (list_jobs, status, wait, report, cancel, resume, compare, gc)
