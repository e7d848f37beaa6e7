"""Putting report.json together from what the reducer has added up."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec
import numpy as np

from shardscore.jobs.evaluate.counts import Counts, Mistake
from shardscore.jobs.evaluate.gates import judge
from shardscore.jobs.evaluate.metrics import metrics
from shardscore.jobs.job import Job
from shardscore.jobs.kinds import kind_of
from shardscore.jobs.kinds.stored import TrainingRows
from shardscore.jobs.manifest import InputAccount, ValueRange
from shardscore.jobs.results.facts import Results
from shardscore.jobs.results.samples import differ_in_scale, widest_range
from shardscore.jobs.results.shard_result import ShardResult, Worker
from shardscore.storage.schema import Layout

_TIMELINE_SPANS = 1000


@dataclass
class Totals:
    """What the reducer gathers for the report as the results stream past."""

    started: float
    counts: Counts = field(default_factory=Counts)
    spans: dict[Worker, list[tuple[float, float]]] = field(default_factory=dict)
    value_ranges: list[ValueRange | None] = field(default_factory=list)

    def add(self, result: ShardResult) -> None:
        summary = result.summary
        self.counts.add(summary.counts)
        self.spans.setdefault(summary.worker, []).append((summary.started, summary.finished))
        self.value_ranges.append(summary.rows.value_range)


def assemble_report(results: Results, totals: Totals) -> dict[str, Any]:
    job, counts, account = results.job, totals.counts, results.job.account()
    assert account
    rejected, spec = sum(counts.reasons.values()), job.spec
    rows = {"total": account.rows, "scored": counts.totals["scored"], "rejected": rejected}
    report: dict[str, Any] = {"job_id": job.id, "model": spec.model, "rows": rows}
    report |= {"name": spec.name, "tags": spec.tags} | metrics(results, counts)
    report["gate"] = judge(results, counts.totals["correct"], counts.totals["labelled"], rejected)
    training = TrainingRows(job)
    report["mistakes"] = [_mistake(results, training, mistake) for mistake in counts.mistakes]
    report["value_ranges"] = _differing_ranges(job, totals)
    report |= job.setup.findings | kind_of(spec).report(job)
    return report | _provenance(results, account) | _work(job, account, totals)


def _mistake(results: Results, training: TrainingRows, mistake: Mistake) -> dict[str, Any]:
    classes, neighbours = results.classes, []
    if mistake.neighbours:
        rows = training.row_numbers(np.array(mistake.neighbours))
        ids = training.ids(rows)
        neighbours = [
            {
                "row": int(rows[at]),
                "ids": {name: str(column[at])[:200] for name, column in ids.items()},
                "label": classes[training.labels[place]],
                "distance": mistake.distances[at],
            }
            for at, place in enumerate(mistake.neighbours)
        ]
    return {
        "row": mistake.row,
        "shard": mistake.shard,
        "ids": dict(zip(results.job.plan.test_layout.ids, mistake.ids, strict=True)),
        "label": classes[mistake.truth],
        "prediction": classes[mistake.prediction],
        "confidence": mistake.confidence,
        "neighbours": neighbours,
    }


def _differing_ranges(job: Job, totals: Totals) -> dict[str, list[float]] | None:
    """Both sets' ranges, if they look as if only one of them had been rescaled."""
    train, test = job.plan.setup.model.value_range, widest_range(totals.value_ranges)
    if train and test and differ_in_scale(train, test):
        return {"train": [train.low, train.high], "test": [test.low, test.high]}
    return None


def _read_as(layout: Layout) -> dict[str, Any]:
    return {
        "features": layout.width,
        "feature_columns": [name for name, _ in layout.features if name],
        "label": layout.label,
        "ids": layout.ids,
        "left_out": layout.left_out,
    }


def _provenance(results: Results, account: InputAccount) -> dict[str, Any]:
    """What was read, and what it takes to repeat the job."""
    job, model, train = results.job, results.job.model, None
    if model.training:
        train = _read_as(model.layout) | {
            "rows": model.training.count,
            "validation_rows": model.validation.count if model.validation else 0,
            "dropped_rows": model.dropped_rows,
            "hash": model.training.features.hash,
            "labels_hash": model.training.labels.hash,
        }
    test = _read_as(account.layout) | {"rows": account.rows, "hash": results.facts.hash}
    return {
        "inputs": {"train": train, "test": test},
        "options": msgspec.to_builtins(job.spec) | {"scale": job.spec.scaling},
        "version": job.plan.version,
        "submitted": datetime.fromtimestamp(job.plan.started, UTC).isoformat(timespec="seconds"),
    }


def _work(job: Job, account: InputAccount, totals: Totals) -> dict[str, Any]:
    now, began, stride = time.time(), job.plan.started, -(-account.shards // _TIMELINE_SPANS)
    workers, timeline, seen = [], [], defaultdict[str, int](int)
    for worker, times in sorted(totals.spans.items(), key=lambda item: item[0].name):
        seen[worker.name] += 1  # A process that resumes a job may use another device.
        name = worker.name if seen[worker.name] == 1 else f"{worker.name}+{seen[worker.name]}"
        workers.append(msgspec.structs.asdict(worker) | {"name": name, "shards": len(times)})
        times.sort()
        for part in (times[at : at + stride] for at in range(0, len(times), stride)):
            start, end = (round(moment - began, 4) for moment in (part[0][0], part[-1][1]))
            timeline.append({"worker": name, "start": start, "end": end, "shards": len(part)})
    moments = [moment for times in totals.spans.values() for span in times for moment in span]
    timings = {
        "submit_seconds": account.finished - began,
        "score_seconds": max(moments) - min(moments),
        "reduce_seconds": now - totals.started,
        "total_seconds": now - began,
    }
    return {"timings": timings, "workers": workers, "timeline": timeline}
