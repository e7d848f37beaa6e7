"""A job's features as Parquet files, which any tool can read and `--train` and `--test` take."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa

from shardscore.errors import InputError
from shardscore.jobs.job import Job
from shardscore.jobs.outputs import Outputs, write_parquet
from shardscore.jobs.own_model import KEY_BYTES
from shardscore.jobs.results import Results, split_rejected
from shardscore.jobs.stages.encoder import KEY_COLUMN, stored_features
from shardscore.jobs.training_set import TrainingRows, load_rows
from shardscore.storage.columns import label_column, single_chunk, to_arrow, to_numpy
from shardscore.storage.readers.source import batch_rows

FILE_NAMES = ("train-features.parquet", "test-features.parquet")
_OWN_COLUMNS = ("row", "label", "features")


def write_features(job: Job, folder: Path) -> list[str]:
    """Return the names of the files."""
    if not job.spec.encoder:
        raise InputError(f"Job {job.id} had no --encoder, so it made no features.")
    files = {FILE_NAMES[0]: _training_tables(job)}
    if job.spec.test:
        files[FILE_NAMES[1]] = _test_tables(job)
    for name, tables in files.items():
        with open(folder / name, "wb") as file:
            write_parquet(map(_with_index, tables), file)
    return list(files)


def _with_index(table: pa.Table) -> pa.Table:
    """Mark `row` and the ids as pandas marks an index, so that no reader takes them as features."""
    index = [name for name in table.column_names if name not in ("label", "features")]
    types = {"pandas_type": "object", "numpy_type": "object", "metadata": None}
    columns = [{"name": name, "field_name": name, **types} for name in index]
    notes = {"index_columns": index, "columns": columns, "column_indexes": []}
    return table.replace_schema_metadata({"pandas": msgspec.json.encode(notes)})


def _training_tables(job: Job) -> Iterator[pa.Table]:
    assert job.model.training
    (features, labels) = load_rows(job, job.model.training)
    training = TrainingRows(job)
    classes = label_column(job.model.classes)
    size = batch_rows(features.shape[1])
    for start in range(0, len(features), size):
        places = np.arange(start, min(start + size, len(features)))
        numbers = training.row_numbers(places)
        columns = {"row": to_arrow(numbers)}
        for name, ids in training.ids(numbers).items():
            columns[f"input_{name}" if name in _OWN_COLUMNS else name] = ids
        if len(classes):
            columns["label"] = classes.take(to_arrow(labels[places]))
        yield pa.table(columns | {"features": to_arrow(features[places])})


def _test_tables(job: Job) -> Iterator[pa.Table]:
    record = job.model.own
    results = Results(job)
    assert record
    assert record.trial
    stored = stored_features(job, record, pins=False)
    outputs = Outputs(job, results.facts)
    for result in results:
        scored = split_rejected(result.table)[0]
        keys = to_numpy(single_chunk(scored[KEY_COLUMN]).flatten()).reshape(-1, KEY_BYTES)
        features = stored.require(keys, record.trial)
        columns = outputs.identity(scored)
        table = outputs.scored(scored, result.summary.notes)
        if "label" in table.column_names:
            columns["label"] = table["label"]
        yield pa.table(columns | {"features": to_arrow(features)})
