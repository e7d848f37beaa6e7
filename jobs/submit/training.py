"""Reading, checking and storing a training set."""

from contextlib import closing

import numpy as np

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.jobs.job import Job
from shardscore.jobs.labels import LabelBook, check_classes, in_order
from shardscore.jobs.manifest import Model, Rows, ValueRange
from shardscore.jobs.results.samples import value_range, widest_range
from shardscore.jobs.spec import JobSpec
from shardscore.storage.arrays import Spool, store_array
from shardscore.storage.readers import Batch, Source
from shardscore.storage.readers.doubts import Doubt, ask
from shardscore.storage.schema import Labels, StoredArray
from shardscore.workers.models.prediction import NO_DIRECTION
from shardscore.workers.models.sampling import per_class, sample, stratified


def store_training(job: Job, source: Source, spec: JobSpec, doubts: list[Doubt]) -> Model:
    """Store the rows under a hash of their content, so that later jobs find them there.

    Nothing is stored while there are `doubts`, to which this adds any about the labels.
    """
    with closing(Spool(borrowed=source.borrowed)) as spool:
        try:
            codes, found, sizes = _read(source, spec, spool)
        except InputError:
            ask(doubts)  # They may be its cause.
            raise
        if "many-classes" not in spec.accept:
            doubts = doubts + _doubts_about_labels(codes, found, source.name)
        ask(doubts)
        usable = codes >= 0
        train, held_out = _choose(codes, usable, spec)
        kept = codes if usable.all() and train.all() else codes[train | held_out]
        present = np.flatnonzero(np.bincount(kept)).tolist()
        classes = in_order(found.values[code] for code in present)
        places = {label: index for index, label in enumerate(classes)}
        indexes = np.array([places.get(label, 0) for label in found.values])
        labels = indexes.astype(np.min_scalar_type(len(classes))).take(codes)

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
            value_range=sizes,
            dropped_rows=len(codes) - int(np.count_nonzero(usable)),
        )


def _read(source: Source, spec: JobSpec, spool: Spool) -> tuple[Array, Labels, ValueRange | None]:
    """Each row's label code, or -1 for a row that is dropped."""
    ranges = []
    book, parts = LabelBook(source.name), [np.empty(0, np.int32)]
    origin, rows_before, advice = "", 0, "Check that it is the right data."
    for batch in source.batches():
        if batch.labels is None:
            raise InputError(
                f"There are no labels in {batch.origin}. Give them with --train-labels, or in "
                "Python as a (features, labels) pair."
            )
        if batch.origin != origin:
            origin, rows_before = batch.origin, 0
        codes = book.encode(batch.labels, untyped=None in batch.untyped)
        if problems := _problems(batch, codes, source, spec):
            row = min(problems)
            advice = f"Fix them ({problems[row]}), or choose other columns with --features."
            if not spec.drop_bad_training_rows:
                raise InputError(
                    f"Row {rows_before + row} of {origin} (counting data rows from 0) cannot be "
                    f"trained on: {problems[row]}. Fix it, pass --drop-bad-training-rows, or "
                    "choose other columns with --features and --label."
                )
            codes[list(problems)] = -1
        spool.add(batch.features)
        parts.append(codes)
        ranges.append(value_range(batch.features, 2**14))
        rows_before += len(codes)
    codes = np.concatenate(parts)
    if codes.max(initial=-1) < 0:
        raise InputError(f"There are no usable rows in {source.name}. {advice}")
    return codes, book.labels(), widest_range(ranges)


def _doubts_about_labels(codes: Array, found: Labels, name: str) -> list[Doubt]:
    sizes = np.bincount(codes[codes >= 0])
    size_of = {found.values[code]: int(sizes[code]) for code in np.flatnonzero(sizes).tolist()}
    classes = in_order(size_of)
    return check_classes(classes, np.array([size_of[label] for label in classes]), name)


def _problems(batch: Batch, codes: Array, source: Source, spec: JobSpec) -> dict[int, str]:
    where = f" in column {source.layout.label!r}" if source.layout.label else ""
    problems = dict.fromkeys(np.flatnonzero(codes < 0).tolist(), f"no label{where}")
    if "cosine" in spec.metrics and "none" in spec.scalings and not spec.encoder:
        suspects = np.flatnonzero(batch.features[:, 0] == 0)
        zero = suspects[~batch.features[suspects].any(axis=1)]
        problems |= dict.fromkeys(zero.tolist(), NO_DIRECTION)
    return problems | batch.problems


def _choose(codes: Array, usable: Array, spec: JobSpec) -> tuple[Array, Array]:
    """Masks of the rows to train on and the rows to hold out."""
    held_out = np.zeros(len(codes), np.bool_)
    if spec.validation_rows:
        held_out[usable] = stratified(codes[usable], spec.validation_rows, spec.seed)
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
