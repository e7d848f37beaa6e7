"""Labels: collecting them, putting them in order, and matching test labels to classes."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from decimal import Decimal

import numpy as np
import pyarrow as pa

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.storage.columns import common_type, label_text, to_numpy
from shardscore.storage.readers.columns.numbers import is_missing
from shardscore.storage.schema import Label, Labels

MOST_CLASSES = 100_000
WHOLE_NUMBER = r"0|-?[1-9][0-9]{0,17}"
"""Text that an int64 spells the same way again."""

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")


class LabelBook:
    """Gives each distinct label a code, in order of appearance. No label is -1.

    Where the known `classes` are all numbers, words such as NaN and NA are no label either.
    """

    def __init__(self, name: str, classes: Sequence[Label] = ()) -> None:
        self._name = name
        self._numeric = bool(classes) and all(_value(label) is not None for label in classes)
        self._codes: dict[tuple[Label, bool], int] = {}
        self._types: set[pa.DataType] = set()
        self._untyped = True

    def encode(self, column: pa.Array, *, untyped: bool) -> Array:
        if column.null_count < len(column):
            self._types.add(column.type)
            self._untyped &= untyped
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
        if code >= MOST_CLASSES:
            raise _not_classes(self._name, f"over {MOST_CLASSES:,} distinct labels")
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
        if self._untyped and all(re.fullmatch(WHOLE_NUMBER, text) for text in spelled):
            return Labels("int64", [int(text) for text in spelled])
        if self._untyped and all(_NUMBER.fullmatch(t) and repr(float(t)) == t for t in spelled):
            return Labels("double", [float(text) for text in spelled])
        return Labels("string", list(spelled))


def _not_classes(name: str, what: str) -> InputError:
    return InputError(
        f"There are {what} in {name}. shardscore scores classifiers, so labels must name classes. "
        "Check --label, or put the values in bins."
    )


def _value(label: Label) -> Decimal | None:
    if isinstance(label, bool):
        return Decimal(label)
    return Decimal(text) if _NUMBER.fullmatch(text := label_text(label)) else None


def in_order(labels: Iterable[Label]) -> list[Label]:
    """As numbers when all are numbers, else by code point."""
    ordered = sorted(dict.fromkeys(labels), key=label_text)
    if all(_value(label) is not None for label in ordered):
        ordered.sort(key=lambda label: _value(label) or 0)
    return ordered


def refuse_continuous(classes: list[Label], rows: int, name: str) -> None:
    values = [_value(label) for label in classes]
    if None in values or all(value == value.to_integral() for value in values if value):
        return
    if len(classes) > 200 or len(classes) > max(9, rows / 2):
        raise _not_classes(
            name, f"{len(classes):,} labels that look continuous ({classes[1]}, ...)"
        )


def match_classes(labels: list[Label], classes: list[Label]) -> tuple[list[int], list[Label]]:
    """Each label's class index, and the unseen labels, which are numbered after the classes.

    A label is the class of the same spelling, or else the only one of equal value or letters.
    """

    def keys(label: Label) -> tuple[object, ...]:
        text = label_text(label)
        composed = unicodedata.normalize("NFC", text)
        folded = composed.casefold()
        loose = _value({"true": "1", "false": "0"}.get(folded, text.removesuffix(",0")))
        return text, _value(label), composed, folded, loose

    known: dict[tuple[int, object], list[int]] = defaultdict(list)
    for index, label in enumerate(classes):
        for key in enumerate(keys(label)):
            known[key].append(index)

    def find(label: Label) -> int | None:
        matches = (known.get(key, []) for key in enumerate(keys(label)) if key[1] is not None)
        return next((found[0] for found in matches if len(found) == 1), None)

    found = [find(label) for label in labels]
    unseen = in_order(label for label, index in zip(labels, found, strict=True) if index is None)
    places = {label: len(classes) + at for at, label in enumerate(unseen)}
    pairs = zip(labels, found, strict=True)
    return [places[label] if index is None else index for label, index in pairs], unseen
