"""Reading what store formats 1 and 2 hold. It is upgraded in memory, and nothing is written."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import msgspec

from shardscore.errors import DamagedFileError
from shardscore.models.own.usage import UNCHECKED
from shardscore.storage.records import read_record
from shardscore.storage.schema import Layout
from shardscore.storage.store import Store

Fields = dict[str, Any]


def plan(fields: Fields) -> Fields:
    fields = fields if "setup" in fields else _plan_of_format_1(fields)
    spec = fields["setup"]["spec"]
    layout = fields["test_layout"]
    if request := fields.get("test_request"):
        # The column of `--group` came as one more slice.
        request |= {"layout_to_match": request.pop("like"), "slices": layout["slices"]}
        request["group"] = spec["group"] if request["role"] == "train" else None
        layout["resizes"] = request["image_size"] is not None
    if spec.get("tune"):
        lists = spec["scale"], spec["metric"], spec["c"]
        fields["trials"] = math.prod(len(set(one)) if isinstance(one, list) else 1 for one in lists)
    return fields | {"setup": setup(fields["setup"], fields.get("shards_to_encode", 0))}


def setup(fields: Fields, shards_to_encode: int = 0) -> Fields:
    """A model's `details` held all that had to do with a user's model, or with given scores."""
    model = fields["model"]
    kind = fields["spec"]["model"]
    details = model.get("details", {})
    model["own"] = own_record(details["own_model"]) if "own_model" in details else None
    if folder := details.get("training_shards"):
        model["unencoded"] = {"folder": folder, "shards": shards_to_encode}
        for name in ("training", "validation"):
            rows = model.pop(name)
            model["unencoded"][name] = rows and rows | {"keys": rows["features"]}
    if "class_names" in details:
        labels = {"type": "int64", "values": []}
        model["hints"] = {"classes": details["class_names"], "labels": labels}
    elif kind in ("own", "given"):
        scale = details.get("scores", "none")
        if kind == "own":
            scale = "probabilities" if model["own"]["trial"]["are_probabilities"] else "logits"
        evidence = "--classes" if fields["spec"]["classes"] else UNCHECKED
        places = details.get("output_of_class", [])
        model["reading"] = {"scale": scale, "output_of_class": places, "evidence": evidence}
    return fields


def own_record(fields: Fields) -> Fields:
    """A Python model got its columns in the file's order, so all of that job's rows must."""
    if fields["form"] == "python" and fields.get("trial"):
        fields["trial"]["setup"]["rows"]["columns"] = []
    return fields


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


def outcome(store: Store, report_path: str, fields: Fields) -> Fields:
    """In format 1, the headline figures stood only in the report."""
    if "accuracy" in fields:
        return fields
    with suppress(FileNotFoundError, msgspec.DecodeError):
        report = msgspec.json.decode(store.read(report_path))
        gate = report["gate"]
        return fields | {"accuracy": report["accuracy"], "gate_passed": gate and gate["passed"]}
    return fields


def pin_name(name: str) -> str:
    """A dot stood for the one slash in a pinned path."""
    return name if "+" in name else name.replace(".", "+", 1)


def shard_about(store: Store, manifest_path: str, about: Fields) -> Fields:
    """In format 1, labels were coded for the whole test set, so the manifest's serve each shard."""
    return about if "notes" in about else about | {"notes": _notes(_test_set(store, manifest_path))}


def shard_rows(features: Any, table: Any, layout: Layout) -> tuple[Any, Any]:
    """In format 2, a given prediction came before the scores, as one more feature."""
    from shardscore.storage.columns import to_arrow

    if features.dtype == object or features.shape[1] == layout.width:
        return features, table
    answers = to_arrow(features[:, 0].astype("int32"))
    return features[:, 1:].copy(), table.append_column(
        "answer", answers
    ) if layout.predictions else table


def summary(
    store: Store, manifest_path: str, fields: Fields, describe_rows: Callable[[list[int]], Any]
) -> Fields:
    """In format 1, a result said nothing of its shard's rows, which were always stored."""
    if "notes" in fields:
        return fields
    test = _test_set(store, manifest_path)
    fields = fields | {"notes": _notes(test), "truth": test["truth"], "unseen": test["unseen"]}
    with suppress(DamagedFileError):
        described = describe_rows([mistake["row"] for mistake in fields["counts"]["mistakes"]])
        return fields | {"rows": msgspec.to_builtins(described)}
    # Without its shard, it can pair only with a job of its own time that had the same rows.
    return fields | {"rows": {"features_hash": int(test["hash"][:16], 16), "labels_hash": 0}}


def _notes(test: Fields) -> Fields:
    return {"labels": test["labels"], "untyped_labels": False, "id_schema": test["id_schema"]}


@lru_cache(maxsize=8)
def _test_set(store: Store, path: str) -> Fields:
    manifest = read_record(store, path, Fields)
    if manifest is None:
        raise store.damaged(path, "missing")
    return dict(manifest["test"])
