"""The names of a model's outputs, which come in the user's order and not in the job's."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shardscore.errors import InputError
from shardscore.jobs.labels import ClassMatcher, LabelBook, in_order
from shardscore.models.own.scores import are_fractions
from shardscore.models.own.usage import Scale
from shardscore.storage.columns import texts
from shardscore.storage.schema import Labels


def class_names(given: Sequence[str]) -> list[str]:
    """What `--classes` lists, or else the lines of the file that it names."""
    if len(given) != 1:
        return list(given)
    try:
        lines = Path(given[0]).read_text("utf-8-sig").splitlines()
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read --classes {given[0]} as a file in UTF-8: "
            f"{getattr(error, 'strerror', error)}. Give a file, or two or more names."
        ) from None
    return [line.strip() for line in lines if line.strip()]


def as_labels(names: Sequence[str]) -> Labels:
    """The names in their order, as numbers if that is what they all spell."""
    book = LabelBook("--classes")
    book.encode(texts(names), untyped=True)
    if len((labels := book.labels()).values) != len(names):
        repeated, times = Counter(name.strip() for name in names).most_common(1)[0]
        fault = f"{repeated!r} {times} times" if times > 1 else "an empty name"
        raise InputError(f"--classes has {fault}. Give each output a name of its own.")
    return labels


def check_count(names: Sequence[str], outputs: int, what: str) -> None:
    """A single output stands for the second of two classes."""
    if len(names) != max(2, outputs):
        needed = "two classes, the second being its own" if outputs == 1 else "one class for each"
        raise InputError(
            f"--classes names {len(names):,} classes, but {what} gives {outputs:,} "
            f"score{'s' if outputs > 1 else ''} for a row. Name {needed}."
        )


def in_job_order(outputs: Labels) -> tuple[Labels, list[int]]:
    """The job's classes, and for each the place of its output."""
    places = {label: place for place, label in enumerate(outputs.values)}
    classes = in_order(outputs.values)
    return Labels(outputs.type, classes), [places[label] for label in classes]


def scale_of(width: int, low: float, high: float, *, adds_up: bool, what: str) -> Scale:
    """Probabilities or logits, for scores that run from `low` to `high`."""
    if not are_fractions(np.array([[low, high]]))[0] and (width == 1 or not adds_up):
        return "logits"
    if not adds_up:
        raise InputError(
            f"The scores of {what} all lie from 0 to 1, but a row's do not add up to 1. If each is "
            "a probability, as from a sigmoid, pass --model-scores probabilities; otherwise pass "
            "--model-scores logits."
        )
    return "probabilities"


def with_positive_last(two: Labels, positive: str) -> Labels:
    is_first = ClassMatcher(two).find(positive) == 0
    return Labels(two.type, two.values[::-1]) if is_first else two
