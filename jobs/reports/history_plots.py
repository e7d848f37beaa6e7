"""The charts of a schedule's history."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from shardscore.jobs.reports.charts import BAD, GREY, Axis, Chart, percent_axis
from shardscore.jobs.reports.text import DRIFT_TITLES

Run = dict[str, Any]
_DAY_SECONDS = 86400


def history_charts(rows: list[Run]) -> Iterator[Chart]:
    if runs := [row for row in rows if row["accuracy"] is not None]:
        yield _accuracy_over_time(runs)
    if runs := [row for row in rows if row["drift"] and row["drift"]["measures"]]:
        yield _drift_over_time(runs)


def _time_of(run: Run) -> float:
    return datetime.fromisoformat(run["slot"]).timestamp()


def _time_axis(runs: list[Run]) -> Axis:
    first, last = _time_of(runs[0]), _time_of(runs[-1])
    span = last - first
    form = "%Y-%m-%d" if span > 2 * _DAY_SECONDS else "%d %b %H:%M" if span > 600 else "%H:%M:%S"
    middle = min(map(_time_of, runs), key=lambda moment: abs(moment - first - span / 2))
    has_room = first + span / 3 <= middle <= last - span / 3
    return Axis(
        "slot (UTC)",
        (first - span * 0.08 - 1, last + span * 0.08 + 1),
        show=lambda at: datetime.fromtimestamp(at, UTC).strftime(form),
        ticks=sorted({first, middle, last} if has_room else {first, last}),
    )


def _accuracy_over_time(runs: list[Run]) -> Chart:
    bounds = (bound for run in runs for bound in run["accuracy_interval"])
    title = "Accuracy over time, with 95% intervals"
    chart = Chart(title, _time_axis(runs), percent_axis("accuracy", bounds))
    chart.line([(_time_of(run), run["accuracy"]) for run in runs], chart.colour("run"))
    for run in runs:
        failed, moment = run["gate_passed"] is False, _time_of(run)
        colour = chart.legend.setdefault("gate failed", BAD) if failed else chart.colour("run")
        chart.line([(moment, bound) for bound in run["accuracy_interval"]], colour, 5, 0.25)
        chart.dot((moment, run["accuracy"]), colour, 3.5)
    return chart


def _drift_over_time(runs: list[Run]) -> Chart:
    limits = [(_time_of(run), run["drift"]["limit"]) for run in runs]
    distances = [shift["distance"] for run in runs for shift in run["drift"]["measures"].values()]
    across, up = _time_axis(runs), Axis("distance", [0, *distances, *(y for _, y in limits)])
    chart = Chart("Drift from the baseline (red ring: it tripped the gate)", across, up)
    chart.line([(across.low, limits[0][1]), *limits, (across.high, limits[-1][1])], GREY, 1.5)
    for name, title in DRIFT_TITLES.items():
        shifts = [(_time_of(run), run["drift"]["measures"].get(name)) for run in runs]
        if points := [(moment, shift["distance"]) for moment, shift in shifts if shift]:
            chart.series(title, points)
        for moment, shift in shifts:
            if shift and shift["tripped"]:
                chart.dot((moment, shift["distance"]), "none", 6, ring=BAD)
    chart.legend["--max-drift"] = GREY
    return chart
