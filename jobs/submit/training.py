"""Storing a training set: choosing its rows, and dealing them to folds."""

import shlex
from contextlib import closing

import numpy as np
import pyarrow as pa

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.jobs.job import Job
from shardscore.jobs.labels import check_classes, in_order
from shardscore.jobs.manifest import Model, Rows, model_path
from shardscore.jobs.spec import JobSpec
from shardscore.jobs.submit.training_rows import TrainingInput, read_training
from shardscore.models.folds import grouped_folds, stratified_folds
from shardscore.models.sampling import per_class, sample, stratified, whole_groups
from shardscore.storage.arrays import Spool, store_array
from shardscore.storage.readers import Source
from shardscore.storage.readers.doubts import Doubt, ask
from shardscore.storage.schema import Labels, StoredArray
from shardscore.storage.shards import write_table


def store_training(
    job: Job, source: Source, spec: JobSpec, doubts: list[Doubt], *, labelled: bool = True
) -> Model:
    """Store the rows under a hash of their content, so that later jobs find them there.

    Nothing is stored while there are `doubts`, to which this adds any about the labels.
    """
    with closing(Spool(borrowed=source.borrowed)) as spool:
        try:
            read = read_training(source, spec, spool, labelled=labelled)
        except InputError:
            ask(doubts)  # They may be its cause.
            raise
        codes, found = read.codes, read.labels
        if labelled and "many-classes" not in spec.accept:
            doubts = doubts + _doubts_about_labels(codes, found, source.name)
        ask(doubts + [_repeating_id_doubt(name, source.name) for name in read.repeating_ids[:1]])
        train, held_out = _choose(codes, read.groups, spec)
        kept = codes if train.all() else codes[train | held_out]
        present = np.flatnonzero(np.bincount(kept)).tolist() if labelled else []
        classes = in_order(found.values[code] for code in present)
        places = {label: index for index, label in enumerate(classes)}
        indexes = np.array([places.get(label, 0) for label in found.values] or [0])
        labels = indexes.astype(np.min_scalar_type(len(classes))).take(codes)
        folds = _deal_folds(read, labels, train, spec)

        def store(values: Array) -> StoredArray:
            return store_array(job.store, lambda: [values], values.dtype, [len(values)], job.pin)

        def store_rows(chosen: Array) -> Rows:
            count = int(np.count_nonzero(chosen))
            shape = [count, source.layout.width]
            features = store_array(
                job.store, lambda: spool.rows(chosen), spool.dtype, shape, job.pin
            )
            if count == len(chosen):
                return Rows(features, store(labels), None)
            return Rows(features, store(labels[chosen]), store(np.flatnonzero(chosen)))

        return Model(
            layout=source.layout,
            classes=Labels(found.type, classes),
            training=store_rows(train),
            validation=store_rows(held_out) if held_out.any() else None,
            dropped_rows=int(np.count_nonzero(codes < 0)),
            unsampled_rows=int(np.count_nonzero((codes >= 0) & ~train & ~held_out)),
            value_range=read.value_range,
            training_ids=None if read.ids is None else _store_ids(job, read.ids),
            folds=None if folds is None else store(folds),
            largest_fold=0 if folds is None else int(np.bincount(folds[train]).max()),
        )


def _doubts_about_labels(codes: Array, found: Labels, name: str) -> list[Doubt]:
    sizes = np.bincount(codes[codes >= 0])
    size_of = {found.values[code]: int(sizes[code]) for code in np.flatnonzero(sizes).tolist()}
    return check_classes(size_of, name)


def _repeating_id_doubt(column: str, name: str) -> Doubt:
    return Doubt(
        f"The id {column!r} repeats in {name}, so a held-out row could be judged by a model that "
        "has seen others of its kind.",
        f"Keep such rows together with --group {shlex.quote(column)}, or pass --group none if they "
        "are independent.",
    )


def _choose(codes: Array, groups: Array | None, spec: JobSpec) -> tuple[Array, Array]:
    """Masks of the rows to train on and the rows to hold out."""
    usable, held_out = codes >= 0, np.zeros(len(codes), np.bool_)
    if spec.validation_rows:
        if groups is None:
            held_out[usable] = stratified(codes[usable], spec.validation_rows, spec.seed)
        else:
            held_out[usable] = whole_groups(
                codes[usable], groups[usable], spec.validation_rows, spec.seed
            )
        if (spare := int(held_out.sum())) < spec.validation_rows:
            raise InputError(
                f"--validation-rows is {spec.validation_rows:,}, but only {spare:,} training rows "
                "can be held out while each class keeps one. Lower it."
            )
    train = usable & ~held_out
    if spec.train_per_class:
        train[train] = per_class(codes[train], spec.train_per_class, spec.seed)
    if spec.train_rows:
        train[train] = sample(int(train.sum()), spec.train_rows, spec.seed)
    return train, held_out


def _deal_folds(read: TrainingInput, labels: Array, train: Array, spec: JobSpec) -> Array | None:
    """A fold for every row of the input, or None if the job has no use for any."""
    count = spec.fold_count
    if not count and not spec.scores_itself and spec.folds != "loo":
        return None
    units = np.arange(len(labels), dtype=np.int32) if read.groups is None else read.groups
    what = "rows" if read.groups is None else f"values of --group {spec.group}"
    if (available := np.count_nonzero(np.bincount(units[train]))) < max(2, count):
        raise InputError(
            f"{max(2, count)} folds need as many {what}, but the training set has {available}. "
            "Lower --folds, or give more data."
        )
    if not count:
        return units
    # Only the rows that are trained on are dealt with care. Any fold will do for the others.
    fold_of_unit = np.arange(units.max() + 1, dtype=np.int32) % count
    if read.groups is None:
        fold_of_unit[train] = stratified_folds(labels[train], count, spec.seed)
    else:
        numbers = np.unique(units[train], return_inverse=True)[1]
        fold_of_unit[units[train]] = grouped_folds(labels[train], numbers, count, spec.seed)
    return np.asarray(fold_of_unit[units])


def _store_ids(job: Job, ids: pa.Table) -> str:
    content = b"".join(part.serialize() for part in (ids.schema, *ids.to_batches()))
    if job.must_write(path := model_path(content)):
        write_table(job.store, path, ids, None)
    return path
