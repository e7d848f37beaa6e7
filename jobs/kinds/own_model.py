"""A user's model in a job, as its classifier or its encoder: stored, loaded and tried."""

import math
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import pyarrow as pa
from cachetools import LRUCache
from msgspec.structs import replace

from shardscore.array_type import Array
from shardscore.errors import DamagedFileError, InputError
from shardscore.jobs.encoding.row_keys import row_keys
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.base import Host
from shardscore.jobs.kinds.own_files import store_files, unpacked
from shardscore.jobs.kinds.own_record import OwnRecord
from shardscore.jobs.manifest import model_path
from shardscore.jobs.spec import JobSpec
from shardscore.storage import shards
from shardscore.storage.columns import to_arrow
from shardscore.storage.readers import Source
from shardscore.storage.schema import Layout
from shardscore.workers.models.own.forms import load_model
from shardscore.workers.models.own.forms.base import LoadedModel
from shardscore.workers.models.own.inputs import picture_size
from shardscore.workers.models.own.predictors import TriedModel
from shardscore.workers.models.own.reference import form_of, is_allowed, require_allowed
from shardscore.workers.models.own.trial import trial_rows, try_model
from shardscore.workers.models.own.usage import ModelSetup, RowFormat

Kept = TypeVar("Kept")

_MOST_KEPT_FOR_JOBS = 8


class _InProcess:
    """What a process keeps of one model. It is loaded only once it has rows to run on."""

    def __init__(self) -> None:
        self.model: LoadedModel | None = None
        self.for_jobs: LRUCache[Hashable, Any] = LRUCache(_MOST_KEPT_FOR_JOBS)
        self.lock = threading.RLock()


class OwnModel:
    """Its methods fill in `record`, which the job then stores."""

    def __init__(self, job: Job, record: OwnRecord, host: Host) -> None:
        self.job, self.record, self._host = job, record, host
        size = 2 * record.files.shape[0] if record.files else 0
        on_gpu = host.resources.device == "gpu"
        self._process = host.cached(
            job, record.identity, _InProcess, host_bytes=size, device_bytes=size if on_gpu else 0
        )

    @classmethod
    def store(cls, job: Job, reference: str, host: Host) -> "OwnModel":
        """Copy a model into the store. Load it too if this process may, to find its size."""
        if (form := form_of(reference)) is None:
            raise InputError(
                f"{reference} is not a model that can be run. Give a local .keras or .onnx file, "
                "a SavedModel's folder, or python:MODULE:NAME."
            )
        files = None if form == "python" else store_files(job, form, Path(reference))
        own = cls(job, OwnRecord(name=reference, form=form, files=files), host)
        own.forget_python()
        if own.may_load:
            own.record = replace(own.record, image_size=picture_size(own.loaded()))
        return own

    def forget_python(self) -> None:
        """A new job here calls NAME() again, since it or the files it reads may have changed."""
        if self.record.form == "python":
            self._process.model = None

    @property
    def may_load(self) -> bool:
        return is_allowed(self.record.name, self._host.allowed_python)

    def loaded(self) -> LoadedModel:
        require_allowed(self.record.name, self._host.allowed_python)
        with self._process.lock:
            self._process.model = self._process.model or self._load()
            return self._process.model

    def _load(self) -> LoadedModel:
        record, resources, allowed = self.record, self._host.resources, self._host.allowed_python
        if record.form == "python":
            return load_model("python", record.name, record.name, resources, allowed)
        assert record.files
        with unpacked(self.job, record.form, record.files) as path:
            return load_model(record.form, str(path), record.name, resources, allowed)

    def kept(self, name: str, make: Callable[[], Kept]) -> Kept:
        """What `make` returns, kept for this job's later steps."""
        with self._process.lock:
            if (key := (self.job.id, self.job.plan.attempt, name)) not in self._process.for_jobs:
                self._process.for_jobs[key] = make()
            return cast(Kept, self._process.for_jobs[key])

    def set_up(self, spec: JobSpec, layout: Layout) -> None:
        """Settle how the model is to be given rows of this layout."""
        is_picture = layout.image_shape and math.prod(layout.image_shape) == layout.width
        rows = RowFormat(
            shape=layout.image_shape if layout.image_shape and is_picture else [layout.width],
            columns=layout.features if len(layout.features) > 1 else [],
            text=layout.text,
        )
        setup = ModelSetup(
            rows=rows,
            scale=spec.input_scale,
            mean=list(spec.input_mean),
            std=list(spec.input_std),
            output=spec.model_output,
            scores=spec.model_scores,
        )
        self.record = replace(self.record, setup=setup)

    def store_sample(self, source: Source) -> None:
        """Keep a few rows, for the trial and for telling a broken model from bad rows."""
        rows, store = _sample(source), self.job.store
        self.job.pin(path := model_path(row_keys(rows).tobytes() + rows.dtype.str.encode()))
        self.record = replace(self.record, sample=path)
        try:
            self.sample()
        except DamagedFileError:  # It is missing or altered.
            store.delete(path)
            numbers = pa.table({"row": to_arrow(np.arange(len(rows)))})
            shards.write_shard(store, path, rows, numbers, {})

    def sample(self) -> Array:
        try:
            return shards.read_shard(self.job.store, self.record.sample)[0]
        except FileNotFoundError:
            raise self.job.store.damaged(self.record.sample, "missing") from None

    def run_trial(self, *, classifies: bool) -> None:
        record, resources = self.record, self._host.resources
        assert record.setup
        trial = try_model(
            self.loaded(),
            record.name,
            record.setup,
            self.sample(),
            resources,
            classifies=classifies,
        )
        self.record = replace(record, trial=trial)

    def tried(self) -> TriedModel:
        """The model, ready for the job's rows."""
        model, trial = self.loaded(), self.record.trial
        assert trial

        def make() -> TriedModel:
            good_row = self.sample()[[trial.good_row]]
            return TriedModel(model, self.record.name, trial, good_row, self._host.resources)

        return self.kept("tried", make)


def _sample(source: Source) -> Array:
    """Usable rows from all over the first batch, since neighbouring rows are often alike."""
    parts, wanted, reason = [], trial_rows(source.layout.width), "it is empty"
    for batch in source.batches():
        usable = np.delete(np.arange(len(batch.features)), list(batch.problems))
        count = min(len(usable), wanted)
        parts.append(batch.features[usable[np.arange(count) * len(usable) // max(1, count)]])
        reason = next(iter(batch.problems.values()), reason)
        if (wanted := wanted - count) == 0:
            break
    if not any(len(part) for part in parts):
        raise InputError(f"There are no usable rows in {source.name}: {reason}.")
    return np.concatenate(parts)
