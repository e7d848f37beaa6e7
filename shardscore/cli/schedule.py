"""The `schedule` commands."""

from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import click

from shardscore import schedule as schedules
from shardscore.cli import options as shared
from shardscore.cli.options import cluster, setting
from shardscore.cli.show import show
from shardscore.jobs.options import merge_job_file
from shardscore.jobs.schedules.checks import refuse_name
from shardscore.storage import open_store
from shardscore.text import percent, table

_named = shared.stacked(click.argument("name"), shared.settings_options)


@click.group()
@shared.settings_options
def schedule() -> None:
    """Repeat a job on a cron expression. Any running worker fires it."""


def _next_times(described: dict[str, Any]) -> list[str]:
    zone = ZoneInfo(described["timezone"])
    times = (datetime.fromisoformat(slot).astimezone(zone) for slot in described["next"])
    return [f"{time:%a %Y-%m-%d %H:%M:%S %Z}" for time in times]


def _listing(described: list[dict[str, Any]]) -> str:
    rows = [
        (
            d["name"],
            d["cron"],
            d["timezone"],
            "paused" if d["paused"] else _next_times(d)[0],
            d["pinned"],
        )
        for d in described
    ]
    return (
        table([("name", "cron", "time zone", "next", "pinned"), *rows])
        if rows
        else "There are no schedules."
    )


@schedule.command()
@click.option("--cron", required=True, metavar="EXPR", help="Minute, hour, day, month and weekday.")
@click.option(
    "--timezone", default="UTC", show_default=True, metavar="TZ", help="As in Europe/Paris."
)
@click.option(
    "--notify-env", metavar="NAME", help="The workers' variable that holds a webhook's URL."
)
@click.option(
    "--keep", type=int, metavar="N", help="Store only the last N runs and the pinned one."
)
@shared.job_options("run", "evaluate", but="name")
@_named
def add(name: str, job_file: str | None, **options: Any) -> None:
    """Add a schedule. Paths may hold {date}; `--baseline pinned` compares with its first good run.

    \b
    Example:
      shardscore schedule add nightly --cron '0 2 * * *' --train train.parquet \\
        --test 'incoming/{date}/*.parquet' --baseline pinned --notify-env SLACK_URL
    """
    refuse_name(options := merge_job_file(job_file, options))
    added = schedules.add(name, **cluster(), **options)
    show(
        added,
        "\n  ".join(
            [f"While `shardscore worker` is running, {name} fires next at", *_next_times(added)]
        ),
    )


@schedule.command()
@click.argument("file", type=click.Path())
@shared.settings_options
def apply(file: str) -> None:
    """Add or update the [schedules.NAME] tables of a TOML file."""
    applied = schedules.apply(file, **cluster())
    show(applied, _listing(applied))


@schedule.command("list")
@shared.settings_options
def list_all() -> None:
    """List the schedules."""
    described = schedules.list_all(store=setting("store"))
    show(described, _listing(described))


@schedule.command()
@_named
def pause(name: str) -> None:
    """Skip a schedule's slots until it is resumed."""
    schedules.pause(name, **cluster())
    show({"name": name, "paused": True}, f"Paused {name}.")


@schedule.command()
@_named
def resume(name: str) -> None:
    """Go on with a paused schedule, from its next slot."""
    schedules.resume(name, **cluster())
    show({"name": name, "paused": False}, f"Resumed {name}.")


@schedule.command()
@_named
def remove(name: str) -> None:
    """Stop a schedule for good. Its history stays."""
    schedules.remove(name, **cluster())
    show({"name": name, "removed": True}, f"Removed {name}.")


@schedule.command("run-now")
@_named
def run_now(name: str) -> None:
    """Submit a run at once, and print its job id."""
    job_id = schedules.run_now(name, **cluster())
    show({"job_id": job_id}, job_id)


@schedule.command()
@_named
@click.argument("job", required=False)
def accept(name: str, job: str | None) -> None:
    """Pin the last run, or JOB, as the baseline of later runs."""
    pinned = schedules.accept(name, job, **cluster())
    show({"name": name, "pinned": pinned}, f"Runs of {name} are now compared with job {pinned}.")


@schedule.command("try-alert")
@_named
def try_alert(name: str) -> None:
    """Post a test of a schedule's alert, from a running worker."""
    sender = schedules.try_alert(name, **cluster())
    show({"name": name, "alert": "delivered"}, f"The test alert was delivered by {sender}.")


@schedule.command()
@click.option(
    "--out", type=click.Path(), metavar="DIR", help="Also write history.html and the reports there."
)
@_named
def history(name: str, out: str | None) -> None:
    """Show what became of each slot."""
    runs = schedules.history(name, store=setting("store"))
    rows = [
        (
            run["slot"][:19].replace("T", " "),
            "Gate FAILED" if run["gate_passed"] is False else run["state"],
            percent(run["accuracy"]),
            run["job_id"],
            _notes(run),
        )
        for run in runs
    ]
    text = table([("slot (UTC)", "state", "accuracy", "job", "notes"), *rows])
    if out is not None:
        from shardscore.jobs.reports.export import export_history

        text += f"\n\nThe page is {export_history(open_store(setting('store')), name, runs, out)}"
    show(runs, text)


def _notes(run: dict[str, Any]) -> str:
    notes = (
        run["pinned"] and "Pinned.",
        run["input_unchanged"] and "The input had not changed.",
        run["reason"],
        run["alert"] and f"Alert {run['alert']}.",
    )
    return " ".join(filter(None, notes))
