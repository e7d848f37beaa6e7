"""The charts that can be drawn from a report or a history alone."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from shardscore.jobs.reports.charts import BAD, COLOURS, Axis, Chart

Report = dict[str, Any]
_MOST_WORKERS = 40


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%" if -1e-9 <= share <= 1 + 1e-9 else ""


def report_charts(report: Report) -> Iterator[Chart]:
    if report["accuracy"] is not None and len({v.get("k") for v in report["variants"]}) > 1:
        yield _accuracy_against_k(report["variants"])
    training = report.get("training", {})
    if epochs := training.get("epochs"):
        for measure in ("loss", "accuracy"):
            curves = {
                name: [(epoch["epoch"], epoch[key]) for epoch in epochs]
                for name, key in (("training", measure), ("held out", f"validation_{measure}"))
                if key in epochs[0]
            }
            yield _curves(f"{measure.capitalize()} for each epoch", "epoch", measure, curves)
    if values := training.get("iterations"):
        curves = {"training": list(enumerate(values))}
        yield _curves("Objective for each iteration", "iteration", "objective", curves)
    if report["accuracy"] is not None:
        yield _calibration(report["calibration"])


def _curves(title: str, x: str, y: str, curves: dict[str, list[Any]]) -> Chart:
    xs, ys = zip(*(point for points in curves.values() for point in points), strict=True)
    across = Axis(x, xs, show=lambda value: f"{value:g}" if value % 1 == 0 else "")
    chart = Chart(title, across, Axis(y, ys, show=_percent) if y == "accuracy" else Axis(y, ys))
    for name, points in curves.items():
        chart.series(name, points)
    return chart


def _accuracy_against_k(variants: list[Report]) -> Chart:
    ks = sorted({variant["k"] for variant in variants})
    place = math.log if ks[-1] > 15 * ks[0] else float
    names: dict[float, int] = {}
    for k in ks:  # As many ticks as fit.
        if not names or place(k) - max(names) > (place(ks[-1]) - place(ks[0])) / 13:
            names[place(k)] = k
    across = Axis("k", map(place, ks), show=lambda at: str(names[at]), ticks=list(names))
    bounds = (bound for variant in variants for bound in variant["accuracy_interval"])
    chart = Chart(
        "Accuracy against k, with 95% intervals", across, Axis("accuracy", bounds, show=_percent)
    )
    for weights in dict.fromkeys(variant["weights"] for variant in variants):
        own = sorted((v for v in variants if v["weights"] == weights), key=lambda v: v["k"])
        for variant in own:
            bar = [(place(variant["k"]), bound) for bound in variant["accuracy_interval"]]
            chart.line(bar, chart.colour(weights), width=5, opacity=0.2)
        chart.series(weights, [(place(variant["k"]), variant["accuracy"]) for variant in own])
    return chart


def _calibration(calibration: Report) -> Chart:
    axes = (Axis(name, (0, 1), show=_percent) for name in ("confidence", "accuracy"))
    chart = Chart(f"Calibration (expected error {calibration['expected_error']:.2%})", *axes)
    chart.line([(0, 0), (1, 1)], "#94a3b8", width=1)
    bins = [entry for entry in calibration["bins"] if entry["rows"]]
    chart.line([(entry["confidence"], entry["accuracy"]) for entry in bins], COLOURS[0])
    most = max(entry["rows"] for entry in bins)
    for entry in bins:
        radius = 2.5 + 6 * math.sqrt(entry["rows"] / most)
        chart.dot((entry["confidence"], entry["accuracy"]), COLOURS[0], radius)
    return chart


def timeline(report: Report) -> Chart:
    names = [worker["name"] for worker in report["workers"][:_MOST_WORKERS]]
    across = Axis("seconds since submit", (0, report["timings"]["total_seconds"]))
    ticks = range(0, len(names), 1 + len(names) // 14)
    down = Axis(
        "worker", (0.5, 0.5 - len(names)), show=lambda at: f"{1 - at:g}", ticks=[-t for t in ticks]
    )
    chart = Chart("Shards over time", across, down, left=44)
    for index, span in enumerate(report["timeline"]):
        if span["worker"] in names:
            lane = names.index(span["worker"])
            end = max(span["end"], span["start"] + (across.high - across.low) / 300)
            colour, width = COLOURS[lane % len(COLOURS)], min(28, 140 / len(names))
            chart.line([(span["start"], -lane), (end, -lane)], colour, width, 0.6 + index % 2 * 0.4)
    return chart


def accuracy_over_time(rows: list[Report]) -> Chart | None:
    if not (runs := [row for row in rows if row["accuracy"] is not None]):
        return None
    times = [datetime.fromisoformat(run["slot"]).timestamp() for run in runs]
    span = times[-1] - times[0]
    form = "%Y-%m-%d" if span > 2 * 86400 else "%d %b %H:%M" if span > 600 else "%H:%M:%S"
    across = Axis(
        "slot (UTC)",
        (times[0] - span * 0.08 - 1, times[-1] + span * 0.08 + 1),
        show=lambda at: datetime.fromtimestamp(at, UTC).strftime(form),
        ticks=sorted({times[0], times[0] + span / 2, times[-1]}),
    )
    bounds = (bound for run in runs for bound in run["accuracy_interval"])
    chart = Chart(
        "Accuracy over time, with 95% intervals", across, Axis("accuracy", bounds, show=_percent)
    )
    chart.line(zip(times, (run["accuracy"] for run in runs), strict=True), chart.colour("run"))
    for moment, run in zip(times, runs, strict=True):
        tripped = run["gate_passed"] is False
        colour = chart.legend.setdefault("gate failed", BAD) if tripped else chart.colour("run")
        chart.line([(moment, bound) for bound in run["accuracy_interval"]], colour, 5, 0.25)
        chart.dot((moment, run["accuracy"]), colour, 3.5)
    return chart
