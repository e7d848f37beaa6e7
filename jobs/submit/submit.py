"""Submitting: check the input, store the model's data once, shard, and write the manifest."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from shardscore.errors import InputError, JobFailedError
from shardscore.jobs.job import Job, new_job_id
from shardscore.jobs.kinds.weights import fitted_path, import_npz
from shardscore.jobs.manifest import Manifest, Model
from shardscore.jobs.spec import (
    DATA_OPTIONS,
    MODEL_OPTIONS,
    JobSpec,
    Options,
    clean_options,
    flag,
    make_spec,
    with_absolute_paths,
)
from shardscore.jobs.submit.sharding import shard_test_set
from shardscore.jobs.submit.training import store_training
from shardscore.storage.readers import Request, Source, open_source
from shardscore.storage.readers.doubts import ask
from shardscore.storage.records import write_record
from shardscore.storage.schema import Layout
from shardscore.storage.store import Store
from shardscore.version import VERSION

_FIT_OPTIONS = ("solver", "c", "epochs", "batch_size", "learning_rate", "tolerance")


def submit(
    store: Store, given: Mapping[str, Any], *, runs_it: bool, job_id: str | None = None
) -> Job:
    """Make a job from options whose data may be paths or objects.

    The manifest is written last and first writer wins, so a job either is whole or does not exist.
    Unless this process `runs_it`, the job joins the cluster's index.
    """
    started = time.time()
    data = {name: given.get(name) for name in DATA_OPTIONS}
    spec, earlier = resolve(store, {**given, **{k: _describe(v) for k, v in data.items()}})
    job = Job(store, job_id or new_job_id())
    try:
        model, test = _prepare(job, spec, earlier, data, runs_it=runs_it)
        assert test
        shards = shard_test_set(job, test, spec, model)
    except BaseException:
        if job_id is None:  # A scheduled job's folder may be shared with a rival submitter.
            store.delete_folder(job.folder)
        raise
    if not runs_it:
        job.activate()
    manifest = Manifest(
        version=VERSION, started=started, submitted=time.time(), spec=spec, model=model, test=shards
    )
    write_record(store, job.path("manifest.json"), manifest)
    return job


def rehearse(store: Store, options: Options, *, with_test: bool) -> None:
    """Raise what `submit` would for the model's data and, if asked, for the test set's columns."""
    spec, earlier = resolve(store, options)
    data = {name: options.get(name) for name in DATA_OPTIONS} | (
        {} if with_test else {"test": None}
    )
    job = Job(store, new_job_id())
    try:
        _prepare(job, spec, earlier, data, runs_it=False)
    finally:
        store.delete_folder(job.folder)


def _prepare(
    job: Job, spec: JobSpec, earlier: Job | None, data: dict[str, Any], *, runs_it: bool
) -> tuple[Model, Source | None]:
    """Store the model's data and open the test set, finding the cheap mistakes first."""

    def open_test(like: Layout) -> Source | None:
        return None if data["test"] is None else _open(spec, data, "test", like)

    if spec.model_from is None:
        train = _open(spec, data, "train", None)
        test = open_test(train.layout)
        ask([*train.doubts, *(test.doubts if test else ())])
        job.own(runs_it=runs_it)
        model = store_training(job, train, spec)
    else:
        job.own(runs_it=runs_it)
        model = _borrow(job, earlier) if earlier else import_npz(job, spec.model_from)
        test = open_test(model.layout)
        ask(test.doubts if test else ())
    if spec.model == "softmax" and model.weights_path is None:
        model = msgspec.structs.replace(model, weights_path=fitted_path(model, spec))
        job.pin(fitted_path(model, spec))
    if spec.model == "knn" and model.training and max(spec.k) > model.training.count:
        raise InputError(
            f"--k is {max(spec.k)}, but the training set has only {model.training.count} rows. "
            "Lower --k."
        )
    if spec.baseline:
        job.pin(f"jobs/{spec.baseline}")
    return model, test


def resolve(store: Store, given: Mapping[str, Any]) -> tuple[JobSpec, Job | None]:
    """The spec that options make, and the earlier job whose model they borrow, if any."""
    options, earlier = with_absolute_paths(clean_options(given), Path()), None
    if baseline := options.get("baseline"):
        options["baseline"] = _finished(store, baseline, "--baseline").id
    if origin := options.get("model_from"):
        inherited: Options = {"model": "softmax", "scale": "none"}
        if not origin.endswith(".npz"):
            earlier = _finished(store, origin, "--model-from")
            names = (*MODEL_OPTIONS, *_FIT_OPTIONS)
            inherited = {name: getattr(earlier.manifest.spec, name) for name in names}
            inherited["scale"] = earlier.manifest.spec.scaling
            options["model_from"] = earlier.id
        fixed = ("model", "scale", *_FIT_OPTIONS) if inherited["model"] == "softmax" else ("model",)
        for name in (*fixed, "train_rows", "validation_rows", "train_labels"):
            if name in options and options[name] != inherited.get(name):
                raise InputError(f"{flag(name)} cannot change the model of --model-from. Drop it.")
        options = inherited | options
    elif "model" not in options and (unused := options.keys() & _FIT_OPTIONS):
        raise InputError(f"{flag(min(unused))} is for softmax. Add --model softmax, or drop it.")
    return make_spec(options), earlier


def _finished(store: Store, name: str, option: str) -> Job:
    job = Job.find(store, name)
    try:
        job.require_success()
    except JobFailedError as error:
        raise InputError(f"{option} needs a job that has succeeded. {error}") from None
    return job


def _describe(data: Any) -> str | None:
    if data is None or isinstance(data, str | os.PathLike):
        return None if data is None else str(os.fspath(data))
    return f"memory://{type(data).__name__}"


def _open(spec: JobSpec, data: dict[str, Any], role: str, like: Layout | None) -> Source:
    label = spec.label or (like.label if like and like.named else None)
    height, _, width = (spec.image_size or "").partition("x")
    request = Request(
        role=role,
        label=label,
        ids=spec.id,
        features=spec.features,
        slices=spec.slice,
        decimal=spec.decimal,
        encoding=spec.encoding,
        like=like,
        ignore=spec.ignore,
        header=None if spec.header is None else spec.header == "yes",
        accept=spec.accept,
        image_size=(int(height), int(width)) if height else None,
    )
    return open_source(data[role], data[f"{role}_labels"], request)


def _borrow(job: Job, earlier: Job) -> Model:
    model = earlier.manifest.model
    for path in model.paths:
        job.pin(path)
        if not job.store.exists(path):
            raise InputError(f"Job {earlier.id} has lost {path}. Give its data with --train.")
    return model
