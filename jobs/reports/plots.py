"""The charts that can be drawn from a report, or from a schedule's history."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import pairwise
from typing import Any

from shardscore.jobs.kinds import KINDS
from shardscore.jobs.reports.charts import (
    BAD,
    COLOURS,
    GREY,
    Axis,
    Chart,
    percent_axis,
    whole_axis,
)
from shardscore.jobs.reports.schema import Calibration, Curves, Report, Settings
from shardscore.jobs.reports.training import training_charts
from shardscore.text import DRIFT_TITLES

_MOST_WORKERS = 40
Run = dict[str, Any]
_DAY_SECONDS = 86400


def report_charts(report: Report) -> Iterator[Chart]:
    labelled = report["accuracy"] is not None
    if curves := report.get("curves"):
        yield _roc(curves, f"ROC curve (area {report['roc_auc']:.4f})")
        yield _precision(
            curves, f"Precision and recall (average {report['average_precision']:.4f})"
        )
    if labelled and len(report["variants"]) > 1:
        x, series = KINDS[report["model"]].swept
        yield from _accuracy_against(x, series, report["variants"])
    if (folds := report.get("folds")) and folds["accuracies"] and folds["mean"] is not None:
        yield _fold_accuracies(folds["accuracies"], folds["mean"])
    yield from training_charts(report)
    if labelled and report["calibration"]:
        yield _calibration(report["calibration"])


def _unit_square(title: str, x: str, y: str) -> Chart:
    return Chart(title, percent_axis(x, (0, 1)), percent_axis(y, (0, 1)))


def _roc(curves: Curves, title: str) -> Chart:
    chart = _unit_square(title, "false positive rate", f"recall of {curves['positive']}")
    chart.line([(0, 0), (1, 1)], GREY, width=1)
    points = zip(curves["false_positive_rate"], curves["recall"], strict=True)
    chart.line([(0, 0), *points], COLOURS[0])
    return chart


def _precision(curves: Curves, title: str) -> Chart:
    """Drawn in steps, whose area is the average precision. The grey line is for guessing."""
    chart = _unit_square(title, f"recall of {curves['positive']}", "precision")
    recalls, precisions = curves["recall"], curves["precision"]
    chart.line([(0, precisions[-1]), (1, precisions[-1])], GREY, width=1)
    steps = zip(pairwise([0, *recalls]), precisions, strict=True)
    chart.line([(end, precision) for ends, precision in steps for end in ends], COLOURS[0])
    return chart


def _fold_accuracies(accuracies: list[float], mean: float) -> Chart:
    across = whole_axis("fold", (-0.4, len(accuracies) - 0.6))
    title = "Accuracy in each fold, and the mean"
    chart = Chart(title, across, percent_axis("accuracy", accuracies))
    chart.line([(across.low, mean), (across.high, mean)], GREY, width=1.5)
    for point in enumerate(accuracies):
        chart.dot(point, COLOURS[0], 4)
    return chart


def _accuracy_against(x: str, series: str, variants: list[Settings]) -> Iterator[Chart]:
    """A sweep of two options: a positive number along the axis, and a line for each word."""
    xs = sorted({variant[x] for variant in variants})
    if len(xs) == 1:
        return
    place = math.log if xs[-1] > 15 * xs[0] else float
    names: dict[float, int] = {}
    for value in xs:  # As many ticks as fit.
        if not names or place(value) - max(names) > (place(xs[-1]) - place(xs[0])) / 13:
            names[place(value)] = value
    across = Axis(x, map(place, xs), show=lambda at: str(names[at]), ticks=list(names))
    bounds = (bound for variant in variants for bound in variant["accuracy_interval"])
    title = f"Accuracy against {x}, with 95% intervals"
    chart = Chart(title, across, percent_axis("accuracy", bounds))
    for name in dict.fromkeys(variant[series] for variant in variants):
        own = sorted((v for v in variants if v[series] == name), key=lambda v: v[x])
        for variant in own:
            bar = [(place(variant[x]), bound) for bound in variant["accuracy_interval"]]
            chart.line(bar, chart.colour(name), width=5, opacity=0.2)
        chart.series(name, [(place(variant[x]), variant["accuracy"]) for variant in own])
    yield chart


def _calibration(calibration: Calibration) -> Chart:
    title = f"Calibration (expected error {calibration['expected_error']:.2%})"
    chart = _unit_square(title, "confidence", "accuracy")
    chart.line([(0, 0), (1, 1)], GREY, width=1)
    bins = [entry for entry in calibration["bins"] if entry["rows"]]
    points = [(entry["confidence"] or 0, entry["accuracy"] or 0) for entry in bins]
    chart.line(points, COLOURS[0])
    most = max(entry["rows"] for entry in bins)
    for point, entry in zip(points, bins, strict=True):
        chart.dot(point, COLOURS[0], radius=2.5 + 6 * math.sqrt(entry["rows"] / most))
    return chart


def timeline(report: Report) -> Chart:
    """A lane for each worker. The first is at the top, so worker n is drawn at height -n."""
    names = [worker["name"] for worker in report["workers"][:_MOST_WORKERS]]
    lanes = {name: number for number, name in enumerate(names, 1)}
    across = Axis("seconds since submit", (0, report["timings"]["total_seconds"]))
    ticks = range(-1, -len(names) - 1, -(1 + len(names) // 14))
    down = Axis("worker", (-0.5, -len(names) - 0.5), show=lambda at: f"{-at:g}", ticks=ticks)
    chart = Chart("Shards over time", across, down, left=44)
    shortest = (across.high - across.low) / 300
    width = min(28, 140 / len(names))
    for index, span in enumerate(report["timeline"]):
        if lane := lanes.get(span["worker"]):
            start = span["start"]
            end = max(span["end"], span["start"] + shortest)
            colour = COLOURS[(lane - 1) % len(COLOURS)]
            opacity = 1 if index % 2 else 0.6
            chart.line([(start, -lane), (end, -lane)], colour, width, opacity)
    return chart


def history_charts(rows: list[Run]) -> Iterator[Chart]:
    if runs := [row for row in rows if row["accuracy"] is not None]:
        yield _accuracy_over_time(runs)
    if runs := [row for row in rows if row["drift"] and row["drift"]["measures"]]:
        yield _drift_over_time(runs)


def _time_of(run: Run) -> float:
    return datetime.fromisoformat(run["slot"]).timestamp()


def _time_axis(runs: list[Run]) -> Axis:
    first = _time_of(runs[0])
    last = _time_of(runs[-1])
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
        failed = run["gate_passed"] is False
        moment = _time_of(run)
        colour = chart.legend.setdefault("gate failed", BAD) if failed else chart.colour("run")
        chart.line([(moment, bound) for bound in run["accuracy_interval"]], colour, 5, 0.25)
        chart.dot((moment, run["accuracy"]), colour, 3.5)
    return chart


def _drift_over_time(runs: list[Run]) -> Chart:
    limits = [(_time_of(run), run["drift"]["limit"]) for run in runs]
    distances = [shift["distance"] for run in runs for shift in run["drift"]["measures"].values()]
    across = _time_axis(runs)
    up = Axis("distance", [0, *distances, *(y for _, y in limits)])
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
