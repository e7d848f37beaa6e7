"""The reduce step: stream the shards' results into the outputs, adding up their counts."""

import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec
import pyarrow as pa

from shardscore.errors import DamagedFileError
from shardscore.jobs.evaluate.counts import Counts
from shardscore.jobs.evaluate.gates import judge
from shardscore.jobs.evaluate.metrics import metrics
from shardscore.jobs.job import PREDICTIONS, REJECTED, REPORT, Job, Outcome
from shardscore.jobs.kinds.weights import read_weights
from shardscore.jobs.manifest import Manifest
from shardscore.jobs.results.outputs import Outputs, write_parquet
from shardscore.jobs.results.shard_result import (
    LostResultError,
    Worker,
    discard_damaged_results,
    read_results,
    split_rejected,
)
from shardscore.storage.arrays import map_array
from shardscore.storage.schema import Layout

_TIMELINE_SPANS = 1000

Spans = dict[Worker, list[tuple[float, float]]]


def reduce(job: Job) -> None:
    """End the job, or else discard a damaged result so that its shard is scored again."""
    try:
        _reduce(job)
    except LostResultError:
        discard_damaged_results(job)


def _reduce(job: Job) -> None:
    manifest, outputs, started = job.manifest, Outputs(job), time.time()
    counts, spans, no_rows = Counts(), Spans(), list[pa.Table]()

    def predictions() -> Iterator[pa.Table]:
        for table, summary in read_results(job):
            counts.add(summary.counts)
            spans.setdefault(summary.worker, []).append((summary.started, summary.finished))
            scored, rejected = split_rejected(table)
            no_rows[:] = no_rows or [outputs.rejected(rejected).slice(0, 0)]
            yield outputs.predictions(scored)

    job.store.create(job.path(PREDICTIONS), lambda file: write_parquet(predictions(), file))
    rows = {"total": manifest.test.rows, "scored": counts.totals["scored"]}
    rows["rejected"] = sum(counts.reasons.values())
    if rows["scored"] + rows["rejected"] != rows["total"]:
        raise DamagedFileError(f"The results of job {job.id} do not add up to its rows: {rows}.")
    rejects = (outputs.rejected(split_rejected(table)[1]) for table, _ in read_results(job))
    tables = rejects if rows["rejected"] else no_rows
    job.store.create(job.path(REJECTED), lambda file: write_parquet(tables, file))
    limit = manifest.spec.max_rejected
    if rows["rejected"] > (limit if isinstance(limit, int) else limit * rows["total"]):
        reason, times = max(counts.reasons.items(), key=lambda item: item[1])
        message = (
            f"{rows['rejected']:,} of {rows['total']:,} test rows were rejected, which is past "
            f"--max-rejected {limit}. The commonest reason, in {times:,}: {reason}. They are "
            f"listed in {job.store.location}/{job.path(REJECTED)}. Fix them or raise the limit."
        )
        job.finish(Outcome("failed", message, final=True))
        return
    report: dict[str, Any] = {"job_id": job.id, "model": manifest.spec.model, "rows": rows}
    report |= metrics(manifest, counts)
    report["gate"] = judge(
        job, counts.totals["correct"], counts.totals["labelled"], rows["rejected"]
    )
    report["mistakes"] = _mistakes(job, counts)
    if path := manifest.model.weights_path:
        report["training"] = read_weights(job.store, path).training or {"objective": None}
    report |= _provenance(manifest) | _work(manifest, spans, started)
    job.store.create(job.path(REPORT), msgspec.json.encode(report))
    checksums = {name: job.checksum(name) for name in (REPORT, PREDICTIONS, REJECTED)}
    job.finish(Outcome("succeeded", checksums=checksums))


def _mistakes(job: Job, counts: Counts) -> list[dict[str, Any]]:
    classes, training = job.manifest.classes, job.manifest.model.training
    labels = positions = None
    if training and any(mistake.neighbours for mistake in counts.mistakes):
        labels = map_array(job.store, training.labels)
        positions = map_array(job.store, training.positions) if training.positions else None
    return [
        {
            "row": mistake.row,
            "shard": mistake.shard,
            "ids": dict(zip(job.manifest.test.layout.ids, mistake.ids, strict=True)),
            "label": classes[mistake.truth],
            "prediction": classes[mistake.prediction],
            "confidence": mistake.confidence,
            "neighbours": [
                {
                    "row": place if positions is None else int(positions[place]),
                    "label": classes[labels[place]],
                    "distance": distance,
                }
                for place, distance in zip(mistake.neighbours, mistake.distances, strict=True)
                if labels is not None
            ],
        }
        for mistake in counts.mistakes
    ]


def _read_as(layout: Layout) -> dict[str, Any]:
    return {
        "features": layout.width,
        "feature_columns": [name for name, _ in layout.features if name],
        "label": layout.label,
        "ids": layout.ids,
        "left_out": layout.left_out,
    }


def _provenance(manifest: Manifest) -> dict[str, Any]:
    """What was read, and what it takes to repeat the job."""
    model, test, train = manifest.model, manifest.test, None
    if model.training:
        train = _read_as(model.layout) | {
            "rows": model.training.count,
            "validation_rows": model.validation.count if model.validation else 0,
            "dropped_rows": model.dropped_rows,
            "hash": model.training.features.hash,
            "labels_hash": model.training.labels.hash,
        }
    return {
        "inputs": {
            "train": train,
            "test": _read_as(test.layout) | {"rows": test.rows, "hash": test.hash},
        },
        "options": msgspec.to_builtins(manifest.spec) | {"scale": manifest.spec.scaling},
        "version": manifest.version,
        "submitted": datetime.fromtimestamp(manifest.started, UTC).isoformat(timespec="seconds"),
    }


def _work(manifest: Manifest, spans: Spans, reduce_started: float) -> dict[str, Any]:
    now, stride = time.time(), -(-manifest.test.shards // _TIMELINE_SPANS)
    workers, timeline, seen = [], [], defaultdict[str, int](int)
    for worker, times in sorted(spans.items(), key=lambda item: item[0].name):
        seen[worker.name] += 1  # A process that resumes a job may use another device.
        name = worker.name if seen[worker.name] == 1 else f"{worker.name}+{seen[worker.name]}"
        workers.append(msgspec.structs.asdict(worker) | {"name": name, "shards": len(times)})
        times.sort()
        for part in (times[at : at + stride] for at in range(0, len(times), stride)):
            start, end = (
                round(moment - manifest.started, 4) for moment in (part[0][0], part[-1][1])
            )
            timeline.append({"worker": name, "start": start, "end": end, "shards": len(part)})
    moments = [moment for times in spans.values() for span in times for moment in span]
    timings = {
        "submit_seconds": manifest.submitted - manifest.started,
        "score_seconds": max(moments) - min(moments),
        "reduce_seconds": now - reduce_started,
        "total_seconds": now - manifest.started,
    }
    return {"timings": timings, "workers": workers, "timeline": timeline}
