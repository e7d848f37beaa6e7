"""Submitting a job with an encoder.

The training set is checked, sampled and stored as in any job, but with each row's key standing in
for its features. The rows that have yet to be encoded are put in shards for the `encode` steps.
"""

import secrets
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.jobs.kinds.base import Kind, Prepared
from shardscore.jobs.kinds.own_record import OwnRecord
from shardscore.jobs.plan import Model, ValueRange
from shardscore.jobs.samples import value_range, widest_range
from shardscore.jobs.stages.encoder import stored_features, try_once
from shardscore.jobs.stages.encoding import SHARD_FOLDER, training_shard_path
from shardscore.jobs.submit.submission import Submission
from shardscore.jobs.user_model import KEY_BYTES, OwnModel
from shardscore.storage.columns import to_arrow
from shardscore.storage.readers import Batch, Source
from shardscore.storage.readers.source import raise_if_ambiguous
from shardscore.storage.schema import Layout
from shardscore.storage.shards import write_shard

_SHARD_BYTES = 2**25
_SHARD_SECONDS = 0.125
_LEAST_SHARD_ROWS = 32
_MOST_SHARD_ROWS = 2**14


def submit_with_encoder(kind: Kind, submission: Submission) -> Prepared:
    job = submission.job
    context = submission.context
    if not (submission.spec.train or submission.earlier):
        raise InputError(
            "--encoder makes the features of a model that is trained here. Give --train, or name "
            "a job that had the encoder with --model-from."
        )
    if submission.earlier:
        own = OwnModel(job, OwnRecord.of(submission.earlier.model), context)
        if own.may_load:
            own.require_as_tried()
    else:
        own = OwnModel.store(job, str(submission.spec.encoder), context)
    keyed = _KeyedSubmission(submission, own)
    prepared = kind.submit(keyed)
    submission.test_request = keyed.test_request
    if submission.earlier:
        return prepared
    model = keyed.with_encoder(prepared.model)
    return Prepared(model, prepared.test, needs_preparing=True, shards_to_encode=keyed.shard_count)


class _KeyedSubmission(Submission):
    """Opens data as the encoder takes it, and shows the training set as its rows' keys."""

    def __init__(self, plain: Submission, own: OwnModel) -> None:
        super().__init__(**{field.name: getattr(plain, field.name) for field in fields(plain)})
        self._own = own
        self._training: Source | None = None
        self._value_ranges: list[ValueRange | None] = []
        # A schedule's submit may be retried, and must not meet a dead attempt's shards.
        self._folder = self.job.path(f"training/{secrets.token_hex(3)}")
        self.shard_count = 0

    def open(self, role: str, layout_to_match: Layout | None, **changes: Any) -> Source:
        changes |= self._own.record.request_changes(self.spec)
        source = super().open(
            role, self._training.layout if self._training else layout_to_match, **changes
        )
        if role != "train":
            return source
        self._training = source
        stand_in = {"features": [("", KEY_BYTES)], "text": False, "image_shape": None}
        layout = msgspec.structs.replace(source.layout, **stand_in)
        return replace(source, layout=layout, batches=lambda: self._keys(source), borrowed=False)

    def training_and_test(self, **changes: Any) -> tuple[Model, Source | None]:
        model, test = super().training_and_test(**changes)
        if test and self._training and self.spec.has_no_test_set:  # Its rows, and not their keys.
            layout = msgspec.structs.replace(self._training.layout, slices=test.layout.slices)
            test = replace(self._training, layout=layout)
        return model, test

    def with_encoder(self, model: Model) -> Model:
        assert self._training
        model = msgspec.structs.replace(
            model,
            layout=self._training.layout,
            value_range=widest_range(self._value_ranges),
            fitted=[],
            details=model.details | {SHARD_FOLDER: self._folder},
        )
        return self._own.record.added_to(model)

    def _keys(self, source: Source) -> Iterator[Batch]:
        raise_if_ambiguous(source.doubts)  # They may be why the trial would fail.
        own = self._own
        stored = None
        own.set_up(self.spec, source)
        if own.may_load:
            try_once(own)
            stored = stored_features(self.job, own.record)
        waiting: list[Array] = []
        numbers: list[Array] = []
        first_row = size = 0
        for batch in source.batches():
            if waiting and waiting[0].dtype != batch.features.dtype:  # Joined, keys would change.
                self._write_shards(np.concatenate(waiting), np.concatenate(numbers), size)
                waiting, numbers = [], []
            keys = own.keys(batch.features)
            skipped = stored.read(keys) if stored else np.zeros(len(keys), np.bool_)
            skipped[list(batch.problems)] = True
            waiting.append(batch.features[~skipped])
            numbers.append(first_row + np.flatnonzero(~skipped))
            first_row += len(keys)
            size = self._shard_rows(batch.row_bytes)
            if sum(map(len, numbers)) >= size:
                rows, row_numbers = np.concatenate(waiting), np.concatenate(numbers)
                whole = len(rows) - len(rows) % size
                self._write_shards(rows[:whole], row_numbers[:whole], size)
                waiting, numbers = [rows[whole:]], [row_numbers[whole:]]
            self._value_ranges.append(value_range(batch.features, 2**14))
            yield replace(batch, features=keys)
        self._write_shards(np.concatenate(waiting), np.concatenate(numbers), size)

    def _shard_rows(self, row_bytes: float) -> int:
        by_time = _SHARD_SECONDS / max(self._own.record.row_cost().seconds, 1e-9)
        rows = min(int(by_time), int(_SHARD_BYTES / max(1, row_bytes)), _MOST_SHARD_ROWS)
        return self.spec.shard_rows or max(_LEAST_SHARD_ROWS, rows)

    def _write_shards(self, rows: Array, numbers: Array, size: int) -> None:
        for start in range(0, len(rows), size):
            table = pa.table({"row": to_arrow(numbers[start : start + size])})
            path = training_shard_path(self._folder, self.shard_count)
            write_shard(self.job.store, path, rows[start : start + size], table, {})
            self.shard_count += 1
