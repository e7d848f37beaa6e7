"""Commands about jobs that exist."""

import re
from datetime import timedelta
from typing import Any

import click

from shardscore import api
from shardscore.cli import options as shared
from shardscore.cli.options import cluster, setting
from shardscore.cli.show import Destination, progress_bar, show
from shardscore.errors import InputError
from shardscore.jobs.reports.text import counted, percent, printable, table

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_job_argument = click.argument("job")


def _shards(status: dict[str, Any]) -> str:
    return "{done}/{total}".format(**status["shards"])


def _show_status(job: api.JobHandle) -> None:
    status = job.status()
    lines = [f"Job {job.job_id}: {status['state']}, {_shards(status)} shards"]
    if status["seconds_left"] is not None:
        lines[0] += f", about {timedelta(seconds=round(status['seconds_left']))} left"
    lines += [printable(status[key], 2000) for key in ("error", "note") if status[key]]
    show(status, "\n".join(lines))


@click.command("jobs")
@shared.settings_options
def list_jobs() -> None:
    """List the store's jobs, oldest first."""
    jobs = api.list_jobs(store=setting("store"))
    rows = [(job["job_id"], job["state"], _shards(job)) for job in jobs]
    show(jobs, table([("job", "state", "shards"), *rows]) if jobs else "There are no jobs.")


@click.command()
@_job_argument
@shared.settings_options
def status(job: str) -> None:
    """Show a job's progress. JOB is an id, or `latest`."""
    _show_status(api.get_job(job, **cluster()))


@click.command()
@_job_argument
@click.option("--timeout", type=float, metavar="SECONDS", help="Stop waiting after this long.")
@shared.output_options
@shared.settings_options
def wait(job: str, timeout: float | None, **options: Any) -> int:
    """Wait for a job and print its result."""
    destination = Destination.take(options)
    with progress_bar("Waiting") as progress:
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
    destination, handle, result = Destination.take(options), api.get_job(job, **cluster()), None
    with progress_bar("Resuming") as progress:
        handle.resume(cluster=on_cluster, progress=progress, **options)
        if wait or destination.out or handle.status()["state"] not in ("queued", "running"):
            result = handle.wait(progress=progress)
    if result:
        return destination.deliver(result)
    _show_status(handle)
    return 0


@click.command()
@click.argument("job_a")
@click.argument("job_b")
@shared.settings_options
def compare(job_a: str, job_b: str) -> None:
    """Test whether job B's accuracy differs from job A's.

    Rows are paired by a unique --id, or by position if both jobs had the same test set. Rejected
    rows count as wrong.
    """
    found = api.compare(job_a, job_b, store=setting("store"))
    low, high = (100 * bound for bound in found["interval"])
    verdict = "significant" if found["p_value"] < 0.05 else "not significant"
    sides = [(name.upper(), found[name]) for name in "ab"]
    parts = [
        table(
            [
                (name, s["job_id"], percent(s["accuracy"]), counted(s["rows"], "row"))
                for name, s in sides
            ]
        ),
        f"B - A: {100 * found['difference']:+.2f} points (95% interval {low:+.2f} to {high:+.2f}), "
        f"{verdict}: p = {found['p_value']:.2g} by {found['test']}.\n" + _pairing(found),
    ]
    changed = sorted(
        (c for c in found["per_class"] if c["difference"]), key=lambda c: -abs(c["difference"])
    )
    rows = [
        (
            printable(c["label"]),
            percent(c["recall_a"]),
            percent(c["recall_b"]),
            f"{100 * c['difference']:+.2f}",
        )
        for c in changed[:10]
    ]
    parts += [table([("class", "recall in A", "in B", "change"), *rows])] if rows else []
    if flips := found.get("flipped"):
        keys = [
            "row_b",
            *(["id"] if flips[0]["id"] else []),
            "label",
            "prediction_a",
            "prediction_b",
            "change",
        ]
        parts.append(
            table([keys, *([printable(flip[key]) for key in keys] for flip in flips[:10])])
        )
    if len(changed) > 10 or len(flips or ()) > 10:
        parts.append("--json lists more.")
    show(found, "\n\n".join(parts))


def _pairing(found: dict[str, Any]) -> str:
    if not found["paired"]:
        return "The test is unpaired: the test sets differ, and no unique --id links their rows."
    return (
        f"{counted(found['paired_rows'], 'row')} paired by {found['paired_by']}: "
        f"{found['gained']:,} became right and {found['lost']:,} became wrong."
    )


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
    age = timedelta(seconds=float(match[1] or 0) * _UNIT_SECONDS[match[2] or "s"])
    gone = api.gc(age, dry_run=dry_run, store=setting("store"))
    total = (
        f"{'Would remove' if dry_run else 'Removed'} {counted(len(gone['jobs']), 'job')}, "
        f"{counted(len(gone['abandoned']), 'abandoned submit')} and "
        f"{counted(len(gone['files']), 'unused file')}: {gone['bytes'] / 1e6:,.1f} MB."
    )
    show(gone, "\n".join([*gone["jobs"], *gone["abandoned"], total]))


COMMANDS = (list_jobs, status, wait, report, cancel, resume, compare, gc)
