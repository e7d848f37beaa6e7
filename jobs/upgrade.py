"""Reading what store formats 1 and 2 hold. Records are upgraded in memory, and nothing is written.

No other module knows that there were such formats.
"""

from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import msgspec

from shardscore.errors import DamagedFileError
from shardscore.storage.records import read_record
from shardscore.storage.store import Store

if TYPE_CHECKING:
    from shardscore.jobs.job import Job

Fields = dict[str, Any]


def plan(fields: Fields) -> Fields:
    fields = fields if "setup" in fields else _plan_of_format_1(fields)
    if request := fields.get("test_request"):
        request["layout_to_match"] = request.pop("like")
    return fields | {"setup": setup(fields["setup"])}


def setup(fields: Fields) -> Fields:
    """How a model's or a file's scores are read stood among the model's details."""
    model = fields["model"]
    kind = fields["spec"]["model"]
    details = model.get("details", {})
    if "class_names" in details:
        hints = {"classes": details["class_names"], "labels": {"type": "int64", "values": []}}
        model = model | {"details": details | {"hints": hints}}
    elif kind in ("own", "given"):
        scale = details.get("scores", "none")
        if kind == "own":
            scale = (
                "probabilities" if details["own_model"]["trial"]["are_probabilities"] else "logits"
            )
        places = details.get("output_of_class", [])
        evidence = "--classes" if fields["spec"]["classes"] else "an earlier release"
        model = model | {
            "reading": {"scale": scale, "output_of_class": places, "evidence": evidence}
        }
    return fields | {"model": model}


def _plan_of_format_1(manifest: Fields) -> Fields:
    """One manifest held both the plan and the account of the input."""
    model = dict(manifest["model"])
    test = manifest["test"]
    if weights := model.pop("weights_path"):
        model["fitted" if model["training"] else "files"] = [weights]
    spec = dict(manifest["spec"])
    spec["scale"] = spec["scale"] or ("none" if spec["model"] == "knn" else "range")
    return {
        "version": manifest["version"],
        "started": manifest["started"],
        "setup": {"spec": spec, "model": model},
        "test_layout": test["layout"],
        "shard_rows": -(-test["rows"] // test["shards"]),
        "attempt": test["attempt"],
        "result_format": "parquet",
        "account": test | {"finished": manifest["submitted"]},
    }


def outcome(job: "Job", fields: Fields) -> Fields:
    """In format 1, the headline figures stood only in the report."""
    if "accuracy" in fields:
        return fields
    with suppress(FileNotFoundError, msgspec.DecodeError):
        report = msgspec.json.decode(job.store.read(job.path("report.json")))
        gate = report["gate"]
        return fields | {"accuracy": report["accuracy"], "gate_passed": gate and gate["passed"]}
    return fields


def pin_name(name: str) -> str:
    """A dot stood for the one slash in a pinned path."""
    return name if "+" in name else name.replace(".", "+", 1)


def shard_about(job: "Job", about: Fields) -> Fields:
    """Labels were coded for the whole test set, so the manifest's serve every shard."""
    return about if "notes" in about else about | {"notes": _notes(job)}


def summary(job: "Job", index: int, fields: Fields) -> Fields:
    """A result said nothing of its shard's rows, which were always stored and still are."""
    if "notes" in fields:
        return fields
    from shardscore.jobs.score import describe_rows
    from shardscore.jobs.shard import read_shard

    test = _test_set(job.store, job.manifest_path)
    fields = fields | {"notes": _notes(job), "truth": test["truth"], "unseen": test["unseen"]}
    with suppress(DamagedFileError):
        mistakes = [mistake["row"] for mistake in fields["counts"]["mistakes"]]
        described = describe_rows(job, index, read_shard(job, index), mistakes)
        return fields | {"rows": msgspec.to_builtins(described)}
    # Without its shard, it can pair only with a job of its own time that had the same rows.
    return fields | {"rows": {"features_hash": int(test["hash"][:16], 16), "labels_hash": 0}}


def _notes(job: "Job") -> Fields:
    test = _test_set(job.store, job.manifest_path)
    return {"labels": test["labels"], "untyped_labels": False, "id_schema": test["id_schema"]}


@lru_cache(maxsize=8)
def _test_set(store: Store, path: str) -> Fields:
    manifest = read_record(store, path, Fields)
    if manifest is None:
        raise store.damaged(path, "missing")
    return dict(manifest["test"])
