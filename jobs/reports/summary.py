"""A report in a few lines, for the terminal, a notebook and the top of the page."""

import html
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shardscore.jobs.kinds import kind_of
from shardscore.jobs.reports.text import counted, interval, listed, percent, printable, table
from shardscore.jobs.spec import JobSpec


@dataclass(frozen=True)
class Summary:
    verdict: str
    facts: list[tuple[str, str]]
    variants: list[list[str]]
    """A table with its header, or empty if the job is not a sweep."""

    def text(self) -> str:
        parts = [self.verdict, table([("  " + name, fact) for name, fact in self.facts])]
        return "\n".join([*parts, "", table(self.variants)] if self.variants else parts)

    def html(self) -> str:
        def rows(cells: Any) -> str:
            cell = '<td style="text-align:left">{}</td>'.format
            lines = ("".join(cell(html.escape(text)) for text in row) for row in cells)
            return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"

        return f"<p><b>{html.escape(self.verdict)}</b></p>{rows(self.facts)}{rows(self.variants)}"


def summarise(report: dict[str, Any]) -> Summary:
    rows, variants = report["rows"], []
    verdict = f"Scored {counted(rows['scored'], 'row')}; no labels, so no accuracy"
    if report["accuracy"] is not None:
        verdict = "Accuracy {accuracy:.2%} ({correct:,} of {labelled:,})".format(**report)
    if rows["rejected"]:
        verdict += f", {counted(rows['rejected'], 'row')} rejected"
    if report["gate"]:
        verdict = f"Gate {'passed' if report['gate']['passed'] else 'FAILED'}. {verdict}"
    if len(report["variants"]) > 1 and report["accuracy"] is not None:
        variants = [["k", "weights", "correct", "accuracy", "95% interval"]] + [
            [
                str(v["k"]),
                v["weights"],
                f"{v['correct']:,}",
                percent(v["accuracy"]),
                interval(v["accuracy_interval"]),
            ]
            for v in report["variants"]
        ]
    return Summary(verdict, list(_facts(report)), variants)


def _facts(report: dict[str, Any]) -> Iterator[tuple[str, str]]:
    rows, inputs = report["rows"], report["inputs"]
    for check in report["gate"]["checks"] if report["gate"] else ():
        yield "gate", check["message"]
    if report["accuracy"] is not None:
        balanced = percent(report["balanced_accuracy"])
        yield (
            "interval",
            f"{interval(report['accuracy_interval'])} (95%); balanced accuracy {balanced}",
        )
    yield "model", _model(report)
    yield (
        "rows",
        f"{rows['total']:,} total = {rows['scored']:,} scored + {rows['rejected']:,} rejected",
    )
    for reason, count in list(report["rejected_reasons"].items())[:3]:
        yield "rejected", f"{count:,}: {printable(reason, 200)}"
    if 0 < report["labelled"] < rows["scored"]:
        yield (
            "no label",
            f"{counted(rows['scored'] - report['labelled'], 'row')}, left out of the accuracy",
        )
    if report["unseen_labels"]:
        yield "unseen", f"{listed(report['unseen_labels'])} (not in training, so never predicted)"
    if (repeats := report["repeats"]) and repeats["rows"]:
        without = repeats["accuracy_without"]
        rest = "" if without is None else f"; accuracy without them {percent(without)}"
        yield "repeats", f"{counted(repeats['rows'], 'test row')} also in training{rest}"
    if report["ties"]["rows"]:
        yield "ties", f"{counted(report['ties']['rows'], 'prediction')} decided by the tie rule"
    for role in ("train", "test"):
        if inputs[role]:
            yield role, _read(inputs[role])
    left_out = (item for read in inputs.values() if read for item in read["left_out"])
    if items := list(dict.fromkeys(left_out)):
        yield "left out", listed(items)
    workers, seconds = report["workers"], report["timings"]["total_seconds"]
    devices = [
        f"{counted(shards, 'shard')} on {device.upper()}"
        for device in ("cpu", "gpu")
        if (shards := sum(worker["shards"] for worker in workers if worker["device"] == device))
    ]
    yield "work", f"{' and '.join(devices)}, {counted(len(workers), 'worker')}, {seconds:.2f} s"
    yield "job", report["job_id"]


def _model(report: dict[str, Any]) -> str:
    scale = report["options"]["scale"]
    words = kind_of(JobSpec(model=report["model"])).describe(report)
    return ", ".join(words + ([] if scale == "none" else [f"{scale} scaling"]))


def _read(read: dict[str, Any]) -> str:
    parts = [counted(read["rows"], "row"), counted(read["features"], "feature")]
    if columns := read["feature_columns"]:
        parts[-1] += f" ({listed(columns, 3)})"
    if read["label"] is not None:
        parts.append(f"labels in '{printable(read['label'])}'")
    if read["ids"]:
        parts.append(f"ids in {listed(read['ids'])}")
    if read.get("validation_rows"):
        parts.append(f"{read['validation_rows']:,} more held out")
    if read.get("dropped_rows"):
        parts.append(f"{counted(read['dropped_rows'], 'bad row')} dropped")
    return ", ".join(parts)
