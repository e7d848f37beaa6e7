"""Labels: collecting them, putting them in order, and matching test labels to classes."""

import math
import re
import shlex
import threading
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cached_property

import numpy as np
import pyarrow as pa
from cachetools import LRUCache, cached

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.storage.columns import common_type, label_text, to_numpy
from shardscore.storage.readers.columns.numbers import is_missing
from shardscore.storage.readers.source import Doubt
from shardscore.storage.schema import Label, Labels

MOST_CLASSES = 100_000
WHOLE_NUMBER = r"0|-?[1-9][0-9]{0,17}"
"""Text that an int64 spells the same way again."""

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")


class LabelBook:
    """Gives each distinct label a code, in order of appearance. No label is -1.

    Where the known `classes` are all numbers, words such as NaN and NA are no label either.
    """

    def __init__(self, name: str, classes: Sequence[Label] | None = None) -> None:
        self._name = name
        self._numeric = classes is not None and all(
            numeric_value(c) is not None for c in classes[:1000]
        )
        self._codes: dict[tuple[Label, bool], int] = {}
        self._types: set[pa.DataType] = set()
        self.untyped = True

    def encode(self, column: pa.Array, *, untyped: bool) -> Array:
        if column.null_count < len(column):
            self._types.add(column.type)
            self.untyped &= untyped
        encoded = column.dictionary_encode()
        distinct = encoded.dictionary
        if distinct.type == pa.float32():  # So that 0.1 is still 0.1.
            distinct = distinct.cast(pa.string()).cast(pa.float64())
        codes = np.array([*map(self._code, distinct.to_pylist()), -1], np.int32)
        return codes.take(to_numpy(encoded.indices, -1))

    def _code(self, label: Label) -> int:
        if isinstance(label, str):
            label = "" if self._numeric and is_missing(label) else label.strip()
        if label == "" or (isinstance(label, float) and not math.isfinite(label)):
            return -1
        code = self._codes.setdefault((label, isinstance(label, bool)), len(self._codes))
        refuse_too_many(code + 1, self._name)
        return code

    def labels(self) -> Labels:
        """The labels by code. Text from a file without types becomes numbers if nothing is lost."""
        values = [label for label, _ in self._codes]
        kind = common_type(self._types)
        if kind == pa.float64() and any(float(value) != value for value in values):
            kind = pa.string()  # Large integers would merge.
        if kind != pa.string():
            return Labels(str(kind), [float(v) for v in values] if kind == pa.float64() else values)
        spelled = list(map(label_text, values))
        if self.untyped and all(re.fullmatch(WHOLE_NUMBER, text) for text in spelled):
            return Labels("int64", [int(text) for text in spelled])
        if self.untyped and all(_NUMBER.fullmatch(t) and repr(float(t)) == t for t in spelled):
            return Labels("double", [float(text) for text in spelled])
        return Labels("string", list(spelled))


def merged_type(types: set[tuple[str, bool]], has_large_integers: bool) -> str:
    """The type for labels whose parts have these types, each with whether it was read as text."""
    names = {name for name, _ in types}
    if len(types) > 1 and any(untyped for _, untyped in types):
        return "string"
    kind = str(common_type(map(pa.type_for_alias, names)))
    return "string" if kind == "double" and has_large_integers else kind


def as_type(label: Label, kind: str) -> Label:
    """A label as it is spelled in a column of a wider type."""
    if kind == "string":
        return label_text(label)
    return float(label) if kind == "double" else label


def refuse_too_many(labels: int, name: str) -> None:
    if labels > MOST_CLASSES:
        raise _not_classes(name, f"over {MOST_CLASSES:,} distinct labels")


def _not_classes(name: str, what: str) -> InputError:
    return InputError(
        f"There are {what} in {name}. shardscore scores classifiers, so labels must name classes. "
        "Check --label, or put the values in bins."
    )


def numeric_value(label: Label) -> Decimal | None:
    if isinstance(label, bool):
        return Decimal(label)
    return Decimal(text) if _NUMBER.fullmatch(text := label_text(label)) else None


def in_order(labels: Iterable[Label]) -> list[Label]:
    """As numbers when all are numbers, else by code point."""
    ordered = sorted(dict.fromkeys(labels), key=label_text)
    if all(numeric_value(label) is not None for label in ordered):
        ordered.sort(key=lambda label: numeric_value(label) or 0)
    return ordered


def greater_class(two: list[Label]) -> Label | None:
    """The greater of two numbers or booleans. None for words."""
    first, second = (dict(_spellings(label)).get(4) for label in two)
    if isinstance(first, Decimal) and isinstance(second, Decimal):
        return two[second > first]
    return None


def classes_option(classes: list[Label]) -> str:
    return f"`--classes {shlex.quote(','.join(map(label_text, classes)))}`"


def check_classes(rows_of_class: dict[Label, int], name: str) -> list[Doubt]:
    """Refuse labels that are continuous, and doubt whole numbers that look like measurements."""
    classes = in_order(label for label in rows_of_class if not is_missing(label_text(label)))
    values = [value for value in map(numeric_value, classes) if value is not None]
    sizes = [rows_of_class[label] for label in classes]
    count = len(classes)
    rows = sum(sizes)
    if len(values) < count:
        return []
    if any(value != value.to_integral() for value in values):
        if count > 200 or count > max(9, rows / 2):
            raise _not_classes(name, f"{count:,} labels that look continuous ({classes[1]}, ...)")
        return []
    if count <= 20:
        return []
    # Class codes fill their range and recur. Measurements leave gaps, and thin out to values that
    # occur only once: many of them in a small table, and those in the tails in a large one.
    span = float(values[-1] - values[0] + 1)
    filled = count / span
    singles = sizes.count(1) / count
    has_tails = count > 200 and singles > 0.05 and filled < 0.88 * -math.expm1(-rows / span)
    scattered = has_tails or (filled < 0.75 and singles > 1 / 3)
    if not (scattered or (filled < 1 and count > rows / 2)):
        return []
    finding = (
        f"The labels of {name} take {count:,} values from {classes[0]} to {classes[-1]} in "
        f"{rows:,} rows, like a quantity to regress on, but shardscore scores classifiers."
    )
    return [Doubt(finding, "Check --label, or pass `--accept many-classes` if they are classes.")]


def unseen_labels_doubt(labels: list[Label], classes: list[Label]) -> Doubt:
    theirs, ours = (
        ", ".join(repr(label)[:60] for label in some[:4]) + (", ..." if len(some) > 4 else "")
        for some in (labels, classes)
    )
    return Doubt(
        f"No test label matches a class: the labels are {theirs}, and the classes are {ours}.",
        "Spell them alike, check --label, name your own model's outputs with --classes, or pass "
        "`--accept unseen-labels` to count them as wrong.",
    )


def _spellings(label: Label) -> list[tuple[int, object]]:
    """The keys by which a label can match a class, strictest first, each with its rank."""
    text = label_text(label)
    composed = unicodedata.normalize("NFC", text)
    folded = " ".join(composed.casefold().split())
    loose = numeric_value({"true": "1", "false": "0"}.get(folded, text.removesuffix(",0")))
    keys = enumerate((text, numeric_value(label), composed, folded, loose))
    return [(rank, key) for rank, key in keys if key is not None]


class ClassMatcher:
    """A label is the class of the same spelling, or else the only one of equal value or letters."""

    def __init__(self, classes: Labels) -> None:
        self._classes = classes
        self._by_text = {label_text(label): at for at, label in enumerate(classes.values)}

    @cached_property
    def _by_spelling(self) -> dict[tuple[int, object], list[int]]:
        known = defaultdict(list)
        for index, label in enumerate(self._classes.values):
            for key in _spellings(label):
                known[key].append(index)
        return known

    def find(self, label: Label) -> int | None:
        if (index := self._by_text.get(label_text(label))) is not None:
            return index
        matches = (self._by_spelling.get(key, []) for key in _spellings(label))
        return next((found[0] for found in matches if len(found) == 1), None)

    def match(self, labels: Labels | None) -> tuple[list[int], list[Label]]:
        """Each label's class index, and the unseen labels, which are numbered after the classes."""
        found = [(label, self.find(label)) for label in (labels.values if labels else ())]
        unseen = in_order(label for label, index in found if index is None)
        places = {label: len(self._classes.values) + at for at, label in enumerate(unseen)}
        return [places[label] if index is None else index for label, index in found], unseen


@cached(LRUCache(maxsize=8), key=id, lock=threading.Lock())
def matcher_for(classes: Labels) -> ClassMatcher:
    """One for each job, not for each shard. It keeps `classes` alive, so their id stays theirs."""
    return ClassMatcher(classes)


def match_classes(labels: list[Label], classes: list[Label]) -> tuple[list[int], list[Label]]:
    return ClassMatcher(Labels("", classes)).match(Labels("", labels))
