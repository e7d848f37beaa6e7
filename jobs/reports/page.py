"""The HTML pages: a job's report and a schedule's history. Each is one file with no scripts."""

import copy
import shlex
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from shardscore.errors import DamagedFileError, StoreError
from shardscore.jobs.job import Job
from shardscore.jobs.reports import plots, text
from shardscore.jobs.reports.pictures import Rows, heat_map
from shardscore.jobs.reports.summary import summarise
from shardscore.jobs.spec import JobSpec, flag

_MOST_TABLE_CLASSES = 20


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "percent": text.percent,
        "interval": text.interval,
        "short": text.printable,
    }
    templates.filters |= {"thousands": "{:,}".format, "worst_first": _worst_first}
    return templates


def _worst_first(entries: list[dict[str, Any]], measure: str) -> list[dict[str, Any]]:
    return sorted(entries, key=lambda entry: 2 if entry[measure] is None else entry[measure])


def _command(spec: JobSpec) -> str:
    """The command line that repeats a job."""
    words, defaults = ["shardscore", "run"], JobSpec()
    for name in JobSpec.__struct_fields__:
        if (value := getattr(spec, name)) != getattr(defaults, name):
            joined = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
            words += [flag(name)] if value is True else [flag(name), joined]
    return shlex.join(words)


def report_page(job: Job, report: dict[str, Any]) -> str:
    mistakes, charts = copy.deepcopy(report["mistakes"]), list(plots.report_charts(report))
    grid = []
    with suppress(DamagedFileError, FileNotFoundError):  # The figures stand without the rows.
        rows = Rows(job)
        rows.illustrate(mistakes)
        grid, charts = rows.grid(), [*filter(None, [rows.scatter()]), *charts]
    many = report["confusion"] and len(report["classes"]) > _MOST_TABLE_CLASSES
    return (
        _templates()
        .get_template("report.html")
        .render(
            report=report,
            summary=summarise(report),
            charts=charts,
            timeline=plots.timeline(report),
            heat_map=heat_map(report["confusion"]) if many else None,
            mistakes=mistakes,
            grid=grid,
            command=_command(job.plan.setup.spec),
        )
    )


def stored_page(job: Job, report: dict[str, Any]) -> str:
    """Draw the report, and leave a copy beside the job's other outputs."""
    page = report_page(job, report)
    with suppress(StoreError):  # A reader need not be allowed to write.
        job.store.create(job.path("report.html"), page.encode())
    return page


def history_page(name: str, rows: list[dict[str, Any]], linked: set[str]) -> str:
    """`linked` are the jobs whose reports lie beside the page, as JOB.html."""
    chart = plots.accuracy_over_time(rows[-1000:])
    return (
        _templates()
        .get_template("history.html")
        .render(name=name, rows=rows, chart=chart, linked=linked)
    )
