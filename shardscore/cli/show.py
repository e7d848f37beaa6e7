"""What commands print: results to standard output, progress to standard error."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import click
import msgspec

from shardscore.cli.options import setting
from shardscore.errors import JobInputError
from shardscore.handle import Result
from shardscore.jobs.job import Progress
from shardscore.jobs.options import merge_job_file
from shardscore.jobs.plan import Action, Step
from shardscore.jobs.reports.destination import check_out

GATE_FAILED = 3
_DOING = {
    Action.ENCODE: "Encoding",
    Action.GATHER: "Encoding",
    Action.TRIAL: "Tuning",
    Action.PREPARE: "Preparing",
    Action.FIT: "Training",
    Action.SCORE: "Scoring",
    Action.REDUCE: "Reducing",
}


def show(value: Any, text: str) -> None:
    click.echo(msgspec.json.encode(value) if setting("json") else text)


@contextmanager
def progress_bar(first: str) -> Iterator[Progress]:
    """Meanwhile, whatever a user's own model prints goes to standard error, clear of the result."""
    with _bar(first) as progress, redirect_stdout(sys.stderr):
        yield progress


@contextmanager
def _bar(first: str) -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield lambda step, done, total: None
        return
    from rich import console, progress

    columns = (
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[shards]}"),
        progress.TimeRemainingColumn(),
    )
    screen = console.Console(stderr=True)
    with progress.Progress(*columns, console=screen, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(first, total=None, shards="")

        def update(step: str, done: int, total: int) -> None:
            doing = _DOING[Step.parse(step).action]
            bar.update(
                task,
                description=doing,
                completed=done,
                total=total,
                shards=f"{done}/{total} shards",
            )

        yield update


@dataclass(frozen=True)
class Destination:
    """Where and how a command's result goes. It is checked before any work is done."""

    out: str | None = None
    csv: bool = False
    tensorboard: bool = False

    @classmethod
    def take(cls, options: dict[str, Any]) -> "Destination":
        """Remove its options from a command's. The rest are those of the job to start, if any."""
        self = cls(*(options.pop(name, None) for name in ("out", "csv", "tensorboard")))
        job_options = merge_job_file(options.get("job_file"), options)
        check_out(self.out, job_options, csv=self.csv, tensorboard=self.tensorboard)
        return self

    @contextmanager
    def working(self, first: str) -> Iterator[Progress]:
        """Show a job's progress. One that ends in a doubt still delivers its outputs."""
        try:
            with progress_bar(first) as progress:
                yield progress
        except JobInputError as error:
            if error.result and self.out is not None:
                error.result.save(self.out, csv=self.csv, tensorboard=self.tensorboard)
            raise

    def deliver(self, result: Result) -> int:
        """Print the result, and return the exit code."""
        folder = result.folder
        if self.out is not None:
            folder = str(result.save(self.out, csv=self.csv, tensorboard=self.tensorboard))
        elif not setting("json"):
            result.html()
        inside = os.path.relpath(folder) if "://" not in folder else folder
        where = folder if inside.startswith("..") else inside
        show(result.report, f"{result!r}\n\nreport.html and the other outputs are in {where}")
        result.raise_if_in_doubt()
        return 0 if result.passed else GATE_FAILED
