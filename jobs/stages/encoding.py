"""The steps that turn a training set into features: `encode` for each shard, then `prepare`."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from shardscore.array_type import Array
from shardscore.errors import DamagedFileError, InputError
from shardscore.jobs.context import StepContext
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.own_record import OwnRecord
from shardscore.jobs.plan import Action, Model, Rows, Step
from shardscore.jobs.stages.encoder import encode, stored_features, try_once
from shardscore.jobs.training_set import row_numbers
from shardscore.jobs.user_model import OwnModel
from shardscore.models.prediction import NO_DIRECTION, zero_rows
from shardscore.storage.arrays import map_array, store_array
from shardscore.storage.columns import to_numpy
from shardscore.storage.readers.source import batch_rows
from shardscore.storage.records import read_record, write_record
from shardscore.storage.schema import StoredArray
from shardscore.storage.shards import read_shard

SHARD_FOLDER = "training_shards"
"""The entry of `Model.details` that says where the rows to encode are."""


def training_shard_path(folder: str, index: int) -> str:
    return f"{folder}/{index:06}.parquet"


def encode_shard(job: Job, index: int, context: StepContext) -> None:
    """Store the shard's features. Its product lists the rows that the encoder rejected."""
    model = job.plan.setup.model
    step = Step(Action.ENCODE, index)
    own = _tried_encoder(job, context)
    path = training_shard_path(model.details[SHARD_FOLDER], index)
    try:
        rows, table, _ = read_shard(job.store, path)
    except FileNotFoundError:
        if job.has(step):  # This is a late second delivery, and `prepare` has tidied up.
            return
        raise job.store.damaged(path, "missing") from None
    numbers = to_numpy(table["row"])
    used = own.cached_for_job("rows in use", lambda: _rows_in_use(job, model)).take(
        numbers, mode="clip"
    )
    rows, numbers = rows[used], numbers[used]
    stored = own.cached_for_job("training features", lambda: stored_features(job, own.record))
    rejected = {int(numbers[at]): why for at, why in encode(own, stored, rows).rejected.items()}
    _refuse_unless_dropped(job, rejected)
    write_record(job.store, job.output_path(step), list(rejected))


def with_features(job: Job, context: StepContext) -> Model:
    """The job's model, with features in the place of its training rows' keys."""
    model = job.plan.setup.model
    own = _tried_encoder(job, context)
    assert model.training
    gatherer = _Gatherer(job, own.record)
    training = gatherer.gather(model.training)
    validation = gatherer.gather(model.validation) if model.validation else None
    job.store.delete_folder(model.details[SHARD_FOLDER])
    model = replace(
        model,
        training=training,
        validation=validation,
        dropped_rows=model.dropped_rows + gatherer.dropped_rows,
        details={name: value for name, value in model.details.items() if name != SHARD_FOLDER},
    )
    return own.record.added_to(model)


def _tried_encoder(job: Job, context: StepContext) -> OwnModel:
    """If the submitter could not try it, the first worker's trial holds for all of them."""
    own = OwnModel(job, OwnRecord.of(job.plan.setup.model), context)
    if own.record.trial is None:
        path = job.work_path("encoder.json")
        if not job.store.exists(path):
            write_record(job.store, path, try_once(own))
        own.record = read_record(job.store, path, OwnRecord) or own.record
    return own


def _rows_in_use(job: Job, model: Model) -> Array:
    """A mask over the training input that ends in False, since a sample leaves rows out."""
    sets = [rows for rows in (model.training, model.validation) if rows]
    numbers = np.concatenate([row_numbers(job, rows) for rows in sets])
    is_used = np.zeros(numbers.max() + 2, np.bool_)
    is_used[numbers] = True
    return is_used


def _refuse_unless_dropped(job: Job, reasons: dict[int, str]) -> None:
    spec = job.plan.setup.spec
    if reasons and not spec.drop_bad_training_rows:
        raise InputError(
            f"Row {min(reasons)} of {spec.train} (counting data rows from 0) cannot be trained on: "
            f"{reasons[min(reasons)]}. Fix it, or pass --drop-bad-training-rows."
        )


class _Gatherer:
    def __init__(self, job: Job, record: OwnRecord) -> None:
        assert record.trial
        self._job = job
        self._stored = stored_features(job, record)
        self._width = record.trial.width
        self._dtype = np.dtype(record.trial.dtype)
        steps = (Step(Action.ENCODE, index) for index in range(job.plan.shards_to_encode))
        products = (read_record(job.store, job.output_path(step), list[int]) for step in steps)
        self._rejected = [row for product in products for row in product or ()]
        self.dropped_rows = 0

    def gather(self, keyed: Rows) -> Rows:
        job = self._job
        spec = self._job.plan.setup.spec
        keys = map_array(job.store, keyed.features)
        numbers = row_numbers(job, keyed)
        kept = ~np.isin(numbers, self._rejected)
        if "cosine" in spec.metrics and "none" in spec.scalings and kept.any():
            zeros = []
            start = 0
            places = np.flatnonzero(kept)
            for part in self._features(keys[kept]):
                zeros += [int(places[start + at]) for at in zero_rows(part)]
                start += len(part)
            _refuse_unless_dropped(job, dict.fromkeys(numbers[zeros].tolist(), NO_DIRECTION))
            kept[zeros] = False
        if not kept.any():
            raise InputError(f"The encoder gave usable features for no row of {spec.train}.")
        keys = keys[kept]
        self.dropped_rows = self.dropped_rows + int((~kept).sum())
        shape = [len(keys), self._width]
        features = store_array(job.store, lambda: self._features(keys), self._dtype, shape, job.pin)
        if kept.all():
            return replace(keyed, features=features)
        labels = map_array(job.store, keyed.labels)[kept]
        return Rows(features, self._store(labels), self._store(numbers[kept]))

    def _features(self, keys: Array) -> Iterator[Array]:
        size = batch_rows(self._width)
        for start in range(0, len(keys), size):
            part = keys[start : start + size]
            features = np.empty((len(part), self._width), self._dtype)
            if not self._stored.read(part, features).all():
                raise DamagedFileError(
                    f"Some stored features in {self._job.store.location} are damaged. Submit the "
                    "job again, which encodes only their rows."
                )
            yield features

    def _store(self, values: Array) -> StoredArray:
        job = self._job
        return store_array(job.store, lambda: [values], values.dtype, [len(values)], job.pin)
