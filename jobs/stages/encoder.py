"""A job's encoder, which runs only on the rows whose features are not stored yet."""

from contextlib import suppress

import msgspec
import numpy as np
import xxhash

from shardscore.array_type import Array
from shardscore.errors import DamagedFileError
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.own_record import OwnRecord
from shardscore.jobs.stages.feature_store import TRIAL_RECORD, FeatureStore
from shardscore.jobs.user_model import OwnModel, as_strings
from shardscore.models.own.trial import Encoder
from shardscore.models.prediction import Prediction, Predictor
from shardscore.storage.readers.source import check_width, checked
from shardscore.storage.records import encode_record, read_record

KEY_COLUMN = "input_key"
"""The column of a shard's result by which a test row's features are found again."""


def _folder(job: Job, record: OwnRecord, version: str | None, *more: object) -> str:
    """Named for all that decides the features. Python code without a version may have changed."""
    lifetime = job.id if record.form == "python" and version is None else version
    content = msgspec.json.encode([record.identity, lifetime, record.setup, *more])
    return f"features/{xxhash.xxh3_128_hexdigest(content)}"


def stored_features(job: Job, record: OwnRecord, *, pins: bool = True) -> FeatureStore:
    """A Python model's are also kept apart by its outputs, in case its version was not changed."""
    trial = record.trial
    assert trial
    return FeatureStore(job, _folder(job, record, trial.version, *trial.signature), pins=pins)


def try_once(own: OwnModel) -> OwnRecord:
    """Give the encoder its trial, unless it has passed one for the same features before."""
    if own.record.trial:
        return own.record
    job = own.job
    untried = own.record
    path = f"{_folder(job, untried, own.loaded().version)}/{TRIAL_RECORD}"
    job.pin(path)
    with suppress(DamagedFileError):
        earlier = read_record(job.store, path, OwnRecord)
        if earlier and earlier.keys_by_type == untried.keys_by_type:
            job.pin(earlier.sample)
            own.record = msgspec.structs.replace(
                untried, sample=earlier.sample, trial=earlier.trial
            )
            if own.is_as_tried():
                return own.record
    own.record = untried
    own.run_trial(classifies=False)
    assert own.record.trial
    check_width(f"The output of {untried.name}", own.record.trial.width, None)
    job.store.replace(path, encode_record(path, own.record))
    return own.record


def encode(own: OwnModel, stored: FeatureStore, rows: Array) -> Prediction:
    """The columns `features` and KEY_COLUMN. New features are stored, and equal rows share one."""
    trial = own.record.trial
    assert trial
    keys = own.keys(rows)
    features = np.zeros((len(rows), trial.width), trial.dtype)
    columns = {"features": features, KEY_COLUMN: keys}
    missing = np.flatnonzero(~stored.read(keys, features))
    if len(missing) == 0:
        return Prediction(None, columns)
    _, firsts, copy_of = np.unique(
        as_strings(keys[missing]), return_index=True, return_inverse=True
    )
    new = np.sort(missing[firsts])
    made = Encoder(own.tried()).predict(rows if len(new) == len(rows) else rows[new], new)
    features[new] = checked(
        made.columns["features"], lambda _: "the encoder's output", made.rejected
    )
    originals = missing[firsts][copy_of]
    features[missing] = features[originals]
    reasons = {int(new[at]): reason for at, reason in made.rejected.items()}
    good = np.delete(new, list(made.rejected))
    stored.add(keys[good], features[good])
    pairs = zip(missing.tolist(), originals.tolist(), strict=True)
    rejected = {row: reasons[original] for row, original in pairs if original in reasons}
    return Prediction(None, columns, rejected)


class EncodingPredictor:
    """A predictor that works on features, behind the encoder that makes them."""

    def __init__(self, own: OwnModel, inner: Predictor) -> None:
        self._own = own
        self._inner = inner
        self._stored = own.cached_for_job(
            "test features", lambda: stored_features(own.job, own.record)
        )

    def predict(self, features: Array, row_numbers: Array) -> Prediction:
        encoded = encode(self._own, self._stored, features)
        # Rejected rows stay in the batch as zeros, so that every row keeps its place.
        inner = self._inner.predict(encoded.columns["features"], row_numbers)
        columns = inner.columns | {KEY_COLUMN: encoded.columns[KEY_COLUMN]}
        columns.pop("fingerprint", None)  # It is of the features, and not of the input.
        return Prediction(inner.scores, columns, inner.rejected | encoded.rejected)
