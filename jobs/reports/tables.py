"""The tables that a summary and the page share. Each cell is text that is safe to print."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from shardscore.jobs.reports.schema import Drift, Report, Settings, Suspect, Tuning
from shardscore.jobs.reports.text import DRIFT_TITLES, interval, percent, printable

_FIGURES = ("column", "correct", "accuracy", "accuracy_interval", "standard_deviation")
_SUSPECTS_IN_A_SUMMARY = 5


class Table(NamedTuple):
    title: str
    rows: list[list[str]]
    """The header comes first."""


def summary_tables(report: Report) -> Iterator[Table]:
    if (drift := report.get("drift")) and drift["measures"]:
        yield _drift(drift)
    if len(report["variants"]) > 1 and (report["labelled"] or "validation" in report):
        yield _variants(report)
    if tuning := report.get("tuning"):
        yield _trials(tuning)
    if suspects := report.get("suspects"):
        yield suspects_table(suspects[:_SUSPECTS_IN_A_SUMMARY])


def settings_of(entry: Settings) -> dict[str, str]:
    """A variant's or a trial's options, without its figures."""
    return {
        name: f"{value:g}" if isinstance(value, float) else printable(value)
        for name, value in entry.items()
        if name not in _FIGURES
    }


def row_name(row: int, ids: Mapping[str, Any] | None) -> str:
    """A row's number, and its first few ids."""
    values = [printable(value, 40) for value in list((ids or {}).values())[:3]]
    return f"{row} ({', '.join(values)})" if values else str(row)


def _table(title: str, rows: list[dict[str, str]]) -> Table:
    return Table(title, [list(rows[0]), *(list(row.values()) for row in rows)])


def _drift(drift: Drift) -> Table:
    rows = [
        {
            "measure": DRIFT_TITLES[name],
            "distance": f"{shift['distance']:.3f}",
            "p": f"{shift['p_value']:.2g}",
            "verdict": "MOVED" if shift["tripped"] else "passed",
            "largest change": shift["change"],
        }
        for name, shift in drift["measures"].items()
    ]
    return _table("Drift from the baseline", rows)


def _variants(report: Report) -> Table:
    rows = [settings_of(variant) for variant in report["variants"]]
    for row, variant in zip(rows, report["variants"] if report["labelled"] else (), strict=False):
        row["correct"] = f"{variant['correct']:,}"
        row["accuracy"] = percent(variant["accuracy"])
        row["95% interval"] = interval(variant["accuracy_interval"])
    held_out = report["validation"].get("variants", []) if "validation" in report else []
    for row, variant in zip(rows, held_out, strict=False):
        row["held out"] = percent(variant["accuracy"])
    return _table("Variants", rows)


def _trials(tuning: Tuning) -> Table:
    rows = [
        settings_of(trial)
        | {"accuracy": percent(trial["accuracy"]), "spread": percent(trial["standard_deviation"])}
        | {"": "chosen" if tuning["chosen"].items() <= trial.items() else ""}
        for trial in sorted(tuning["trials"], key=lambda trial: -round(trial["accuracy"], 12))
    ]
    return _table("Trials on the training set, best first", rows)


def suspects_table(suspects: list[Suspect]) -> Table:
    rows = [
        {
            "row": row_name(suspect["row"], suspect["ids"]),
            "label": printable(suspect["label"], 40),
            "its probability": percent(suspect["label_probability"]),
            "prediction": printable(suspect["prediction"], 40),
            "confidence": percent(suspect["confidence"]),
        }
        for suspect in suspects
    ]
    return _table("Rows most likely to be mislabelled", rows)
