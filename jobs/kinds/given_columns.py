"""Reading predictions and scores that already exist: which classes they speak of, and how."""

import os
import re
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shardscore.errors import InputError
from shardscore.jobs.kinds.own_classes import as_labels, check_count, class_names, in_job_order
from shardscore.jobs.labels import ClassMatcher, LabelBook, check_classes, in_order, matcher_for
from shardscore.jobs.manifest import Model
from shardscore.jobs.spec import JobSpec
from shardscore.storage.columns import label_text
from shardscore.storage.readers import Batch, Source
from shardscore.storage.readers.columns.numbers import is_missing
from shardscore.storage.readers.doubts import ask
from shardscore.storage.schema import Label, Labels, Layout
from shardscore.workers.models.own.given import NO_PREDICTION
from shardscore.workers.models.own.outputs import are_probabilities


class _Contents(NamedTuple):
    predicted: Labels
    seen: Labels
    """The predicted classes, and the labels that are never predicted."""
    look_like_probabilities: bool


def given_model(source: Source, spec: JobSpec) -> Model:
    """Read the whole input once, since its classes must be known before a shard is counted."""
    if (layout := source.layout).label in layout.predictions:
        raise InputError(
            f"Column {layout.label!r} cannot be both the label and the prediction. Name the true "
            "labels with --label."
        )
    contents = _read(source, spec)
    if names := class_names(spec.classes):
        outputs = as_labels(names)
        if spec.scores:
            check_count(names, layout.width, "--scores")
        if unknown := ClassMatcher(outputs).match(contents.predicted)[1]:
            raise InputError(
                f"{source.name} predicts {unknown[0]!r}, which --classes lacks. Add it."
            )
    else:
        outputs = _classes_of_scores(contents, layout) if spec.scores else contents.seen
    if not outputs.values:
        raise InputError(f"There are no predictions in {source.name}. Check --prediction.")
    classes, output_of_class = in_job_order(outputs)
    if not spec.scores:
        return Model(layout=layout, classes=classes)
    scores = spec.model_scores or (
        "probabilities" if contents.look_like_probabilities else "logits"
    )
    details = {"output_of_class": output_of_class, "scores": scores}
    return Model(layout=layout, classes=classes, details=details)


def with_class_indexes(batch: Batch, model: Model) -> Batch:
    """Put each row's predicted class before its scores."""
    indexes, problems = np.full(len(batch.features), NO_PREDICTION, np.float32), batch.problems
    for column in model.layout.predictions:
        book = LabelBook(batch.origin, model.classes.values)
        codes = book.encode(batch.columns[column], untyped=column in batch.untyped)
        known, unknown = matcher_for(model.classes).match(book.labels())
        if unknown:
            raise InputError(f"{batch.origin} has changed since it was first read. Try again.")
        indexes = np.array([*known, 0], np.float32).take(codes)
        missing = np.flatnonzero(codes < 0).tolist()
        problems = dict.fromkeys(missing, f"no prediction in column {column!r}") | problems
    return replace(batch, features=np.column_stack([indexes, batch.features]), problems=problems)


def _read(source: Source, spec: JobSpec) -> _Contents:
    predictions, labels = LabelBook(source.name), LabelBook(source.name)
    rows_of_code, probable_rows, scored_rows = Counter[int](), 0, 0
    for batch in source.batches():
        for column in source.layout.predictions:
            codes = predictions.encode(batch.columns[column], untyped=column in batch.untyped)
            rows_of_code.update(codes.tolist())
        if batch.labels is not None:
            labels.encode(batch.labels, untyped=None in batch.untyped)
        if spec.scores:
            probable = np.delete(are_probabilities(batch.features), list(batch.problems))
            probable_rows, scored_rows = probable_rows + probable.sum(), scored_rows + len(probable)
    found = predictions.labels()
    predicted = _without_missing(found)
    if predicted.values and "many-classes" not in spec.accept:
        sizes = {label_text(label): rows_of_code[code] for code, label in enumerate(found.values)}
        ordered = in_order(predicted.values)
        rows = np.array([sizes[label_text(label)] for label in ordered])
        ask(check_classes(ordered, rows, f"column {spec.prediction!r} of {source.name}"))
    # Rounding in a text file can spoil a row's sum, but cannot take a lone score out of range.
    least = scored_rows if source.layout.width == 1 else scored_rows / 2
    return _Contents(
        predicted, _joined(predicted, _without_missing(labels.labels())), probable_rows >= least
    )


def _without_missing(labels: Labels) -> Labels:
    """Among numbers, words such as NA stand for no value."""
    present = [label for label in labels.values if not is_missing(label_text(label))]
    if labels.type != "string" or len(present) == len(labels.values):
        return labels
    numbers = as_labels([label_text(label) for label in present])
    return labels if numbers.type == "string" else numbers


def _joined(predicted: Labels, labels: Labels) -> Labels:
    """Labels that match no prediction at all stay out, so that the job asks about them."""
    if not predicted.values:
        return labels
    others = ClassMatcher(predicted).match(labels)[1]
    if len(others) in (0, len(labels.values)):
        return predicted
    if predicted.type == labels.type:
        return Labels(labels.type, [*predicted.values, *others])
    return as_labels([label_text(label) for label in (*predicted.values, *others)])


def _classes_of_scores(contents: _Contents, layout: Layout) -> Labels:
    """The class of each score: from the columns' names, or else from their order."""
    columns, count = [name for name, _ in layout.features], max(2, layout.width)
    numbers: list[Label] = list(range(count))
    named = [as_labels(names) for names in _endings(columns) if len(names) == count]
    candidates = list(named)
    if len(columns) == 1 or any(labels.values == numbers for labels in named):
        if len(contents.seen.values) == count:
            candidates.append(Labels(contents.seen.type, in_order(contents.seen.values)))
        candidates.append(Labels("int64", numbers))
    wanted = [contents.seen, contents.predicted] if contents.predicted.values else [contents.seen]
    for needed in wanted:
        for candidate in candidates:
            if not ClassMatcher(candidate).match(needed)[1]:
                return candidate
    raise InputError(
        f"It is not clear which class each of the scores in {', '.join(columns[:6])} stands for. "
        f"Name the {count:,} classes, in the order of the scores, with --classes."
    )


def _endings(columns: list[str]) -> list[list[str]]:
    """Ways to read `p_cat, p_cow` or `p0, p1` as names of classes, the likeliest first."""
    shared = os.path.commonprefix(columns)  # noqa: RUF071 - These are not paths.
    whole_words = re.sub(r"[^\W_]+$", "", shared)
    readings = ([name[len(prefix) :] for name in columns] for prefix in (whole_words, shared, ""))
    return [names for names in readings if all(name.strip() for name in names)]
