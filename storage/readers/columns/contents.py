"""What one column holds, tallied chunk by chunk in bounded memory."""

import math
from collections import Counter
from enum import Enum, auto
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardscore.storage.columns import texts, to_arrow, to_numpy
from shardscore.storage.readers.columns import cells, images
from shardscore.storage.readers.columns.numbers import MISSING, NUMERIC, NumberFormat
from shardscore.storage.readers.source import Matrix

_KEPT_HASHES = 2**16  # Distinct values are counted exactly up to this many, then to about 0.4%.
_MOST_PAIRS = 2**18
_EXAMPLE_ROWS = 100
_FEW_CELLS, _FEW_SHARE = 2, 0.05

_VALUE = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
_BRACKETED = rf"""[\[({{]["'\s]*{_VALUE}["']?[,;:\s]+["'\[(]?{_VALUE}"""
_LIST_OF_NUMBERS = rf"^\S*{_BRACKETED}|^{_VALUE}([,;|\s]+{_VALUE})+$"
_SHORTENED = r"^\w*\(?\[[^a-df-z]*\.\.\."


class Holds(Enum):
    NOTHING = auto()
    NUMBERS = auto()
    VECTORS = auto()
    """Cells of a type other than numbers and text, or text that is read as lists."""
    WORDS = auto()
    NUMBERS_AND_WORDS = auto()
    UNREAD_VECTORS = auto()
    """Text of several numbers, in a form that may mean something other than a vector."""
    SHORTENED_VECTORS = auto()
    """Arrays as NumPy prints long ones, with `...` for most of the values."""


_KINDS_OF_TEXT = {
    Holds.NOTHING: f"^({MISSING})$",
    Holds.NUMBERS: f"^({NUMERIC})$".replace(r"\d", "[0-9\uff10-\uff19]"),  # Full-width digits too.
    Holds.SHORTENED_VECTORS: _SHORTENED,
    Holds.VECTORS: cells.VECTOR,
    Holds.UNREAD_VECTORS: _LIST_OF_NUMBERS,
}


def _kinds_of_text(column: pa.Array) -> Matrix:
    """For each cell, the value of the first kind whose pattern it matches, or else of WORDS."""

    def matches(rows: Matrix, pattern: str) -> Matrix:
        chosen = column if len(rows) == len(column) else column.take(to_arrow(rows))
        return to_numpy(pc.match_substring_regex(chosen, pattern, ignore_case=True))

    kinds = np.full(len(column), Holds.WORDS.value, np.uint8)
    rows = np.flatnonzero(matches(np.arange(len(column)), "|".join(_KINDS_OF_TEXT.values())))
    for kind, pattern in _KINDS_OF_TEXT.items():
        if len(rows):
            found = matches(rows, pattern)
            kinds[rows[found]] = kind.value
            rows = rows[~found]
    return kinds


class Contents:
    """Counts the kinds of cell in a column, and notes whether its numbers are whole or count up."""

    def __init__(self, decimal: str | None) -> None:
        self._numbers = NumberFormat("", decimal or ".")
        self.rows = 0
        self.holds = Holds.NOTHING
        self.counts: Counter[Holds] = Counter()
        self.examples: dict[Holds, pa.Array] = {}
        """The first cells of each kind."""
        self.whole = True
        self._offsets: set[float] = set()

    def _prevailing_kind(self) -> Holds:
        (commonest, count) = max(self.counts.items(), key=itemgetter(1))
        total = self.counts.total()
        few = max(_FEW_SHARE * total, min(_FEW_CELLS, total / 3))
        if commonest in (Holds.NUMBERS, Holds.WORDS):
            return commonest if total - count <= few else Holds.NUMBERS_AND_WORDS
        return commonest if self.counts[Holds.WORDS] <= few else Holds.NUMBERS_AND_WORDS

    @property
    def whole_numbers(self) -> bool:
        return self.whole and self.holds is Holds.NUMBERS

    @property
    def counts_up(self) -> bool:
        filled = self.counts[Holds.NUMBERS] >= (1 - _FEW_SHARE) * self.rows
        return filled and self.whole_numbers and len(self._offsets) == 1

    @property
    def could_be_feature(self) -> bool:
        if self.holds is Holds.VECTORS:
            example = self.examples[Holds.VECTORS]
            return images.holds_pictures(example) or bool(cells.vector_length(example, None))
        return self.holds is Holds.NUMBERS and not self.counts_up

    def add(self, column: pa.Array) -> Matrix | None:
        """Tally the next rows. While all numbers are whole, return them, with NaN for the rest."""
        first_row = self.rows
        self.rows += len(column)
        if column.type == pa.string():
            column = self._numbers_among_text(column)
        elif not cells.is_scalar(column.type):
            self._count(Holds.VECTORS, column, cells.has_values(column))
            return None
        if column.null_count == len(column):
            return None
        if column.type == pa.string() and not self.whole:
            self._count(Holds.NUMBERS, column, to_numpy(column.is_valid()))
            return None
        values, unreadable = cells.scalars(column, self._numbers)
        filled = ~np.isnan(values)
        filled[unreadable] = True
        self._count(Holds.NUMBERS, column, filled)
        rows = np.flatnonzero(np.isfinite(values))
        finite = values if len(rows) == len(values) else values[rows]
        if self.whole and values.dtype.kind == "f":
            self.whole = np.array_equal(finite, np.rint(finite))
        if self.whole and len(self._offsets) < 2 and len(rows):
            offsets = finite.astype(np.float64) - (first_row + rows)
            self._offsets |= {offsets.min(), offsets.max()}
        return values if self.whole else None

    def _numbers_among_text(self, column: pa.Array) -> pa.Array:
        """Count the cells that are not numbers, and return the column with nulls in their place."""
        if (numbers := cells.plain_numbers(column, self._numbers.decimal)) is not None:
            return numbers
        encoded = column.dictionary_encode()
        distinct = pc.utf8_trim_whitespace(encoded.dictionary)
        codes = to_numpy(encoded.indices, -1)
        kinds = np.append(_kinds_of_text(distinct), Holds.NOTHING.value)
        present = set(map(Holds, np.unique(kinds).tolist()))
        kinds = kinds.take(codes)
        for kind in (kind for kind in Holds if kind in present - {Holds.NOTHING, Holds.NUMBERS}):
            self._count(kind, column, kinds == kind.value)
        if Holds.NUMBERS not in present:
            return pa.nulls(len(column))
        return pc.if_else(to_arrow(kinds == Holds.NUMBERS.value), column, texts([None])[0])

    def _count(self, kind: Holds, column: pa.Array, chosen: Matrix) -> None:
        if count := int(np.count_nonzero(chosen)):
            self.counts[kind] += count
            self.holds = self._prevailing_kind()
            if kind is not Holds.NUMBERS and kind not in self.examples:
                self.examples[kind] = column.take(to_arrow(np.flatnonzero(chosen)[:_EXAMPLE_ROWS]))


class DistinctCount:
    """Counts distinct numbers from the smallest of their hashes, however they are chunked."""

    def __init__(self) -> None:
        self._smallest = np.empty(0, np.uint64)

    def add(self, values: Matrix) -> None:
        values = to_numpy(pc.unique(to_arrow(values.astype(np.float64, copy=False))))
        hashes = (values[np.isfinite(values)] + 0.0).view(np.uint64)  # Adding 0 turns -0 into 0.
        for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):  # MurmurHash3's mixing steps.
            hashes = (hashes ^ (hashes >> 33)) * np.uint64(factor)
        if len(self._smallest) == _KEPT_HASHES:
            hashes = hashes[hashes < self._smallest[-1]]
        self._smallest = np.union1d(self._smallest, hashes)[:_KEPT_HASHES]

    def count(self) -> int:
        if len(self._smallest) < _KEPT_HASHES:
            return len(self._smallest)
        return int(_KEPT_HASHES * 2**64 / int(self._smallest[-1]))


class LabelTie:
    """Whether a column's values determine the label, or are determined by it."""

    def __init__(self) -> None:
        self._pairs: set[tuple[float, str]] = set()

    def add(self, values: Matrix, labels: pa.Array) -> None:
        if len(self._pairs) < _MOST_PAIRS:
            spelled = pc.utf8_trim_whitespace(labels.cast(pa.string())).to_pylist()
            pairs = zip(values.tolist(), spelled, strict=True)
            self._pairs.update(pair for pair in pairs if pair[1] and math.isfinite(pair[0]))

    def holds(self) -> bool:
        values, labels = ({pair[side] for pair in self._pairs} for side in (0, 1))
        return len(values) > 1 and len(self._pairs) in (len(values), len(labels))
