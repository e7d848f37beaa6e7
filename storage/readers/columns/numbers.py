"""Numbers as people write them: with decimal commas, digit groups, or a word for 'missing'.

The patterns that are given as text suit both Python's regular expressions and Arrow's.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable

from shardscore.storage.readers.source import Doubt

_MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "?", "-", "."])
_WORDS = {"true": 1.0, "false": 0.0, "inf": math.inf, "-inf": -math.inf, "infinity": math.inf}
_WORDS |= {"+inf": math.inf, "-infinity": -math.inf} | dict.fromkeys(_MISSING, math.nan)
_GROUP_MARKS = " '\u2019\xa0\u202f"
_ENOUGH_VOTES = 100


def _pattern(point: str, group: str) -> str:
    digits = rf"(\d+|[1-9]\d{{0,2}}([{group}{_GROUP_MARKS}]\d{{3}}){{1,6}})"
    return f"[-+\u2212]?" rf"({digits}([{point}]\d*)?|[{point}]\d+)([eE][-+]?\d+)?"


_PATTERNS = {".": re.compile(_pattern(".", ",")), ",": re.compile(_pattern(",", "."))}
_CLEAN = {
    point: str.maketrans({"\u2212": "-", **dict.fromkeys(",." + _GROUP_MARKS), point: "."})
    for point in _PATTERNS
}
_EITHER = "|".join(pattern.pattern for pattern in _PATTERNS.values())
_DECORATED = rf"""[-+($€£¥#<>="' ]*({_EITHER})( ?[%€£)"]| [a-z]{{1,3}})?"""

MISSING = "|".join(map(re.escape, sorted(_MISSING)))
NUMERIC = "|".join([_DECORATED, *map(re.escape, sorted(_WORDS))])
"""A cell that is missing or is meant as a number, even an unreadable one such as `12%`."""
_NUMERIC = re.compile(NUMERIC, re.IGNORECASE)


def parse_number(text: str, decimal: str) -> float | None:
    """The number, NaN if the text says that it is missing, or None if it is unreadable."""
    text = text.strip()
    if _PATTERNS[decimal].fullmatch(text):
        return float(text.translate(_CLEAN[decimal]))
    return _WORDS.get(text.lower())


def is_missing(text: str | None) -> bool:
    return text is None or text.strip().lower() in _MISSING


def is_numeric(text: str) -> bool:
    return text.isdigit() or bool(_NUMERIC.fullmatch(text.strip()))


def mostly_numeric(cells: Iterable[str | None]) -> bool:
    votes = [is_numeric(cell) for cell in cells if cell is not None and not is_missing(cell)]
    return 2 * sum(votes) >= len(votes)


class NumberFormat:
    """A file's decimal mark: as given, or else as its first telling numbers prove."""

    def __init__(self, name: str, decimal: str | None) -> None:
        self._name = name
        self.decimal = decimal
        self.presumed = {".": "."}
        """The decimal mark to take if nothing proves one, by the mark in cells such as 1.234."""
        self._presumed_from: str | None = None

    @property
    def is_proved(self) -> bool:
        return self.decimal is not None and self._presumed_from is None

    def learn(self, cells: Iterable[str]) -> list[Doubt]:
        """Take the mark from these cells. Return a doubt if their values depend on a guess."""
        if self.is_proved:
            return []
        proved, ambiguous = _decimal_evidence(cells)
        if proved and self._presumed_from and proved != self.decimal:
            return [self._doubt(self._presumed_from)]
        if proved:
            self.decimal = proved
            self._presumed_from = None
            return []
        for mark, cell in ambiguous.items():
            if mark not in self.presumed:
                return [self._doubt(cell)]
            self.decimal = self.presumed[mark]
            self._presumed_from = cell
        return []

    def _doubt(self, cell: str) -> Doubt:
        word, mark, other = ("comma", ",", ".") if "," in cell else ("point", ".", ",")
        return Doubt(
            f"{self._name} has numbers such as {cell}, where the {word} could mark decimals or "
            "thousands.",
            f"Say which with `--decimal {mark}` (decimals) or `--decimal {other}` (thousands).",
        )


def _decimal_evidence(cells: Iterable[str]) -> tuple[str | None, dict[str, str]]:
    """The mark that most telling cells prove, and for each mark a cell that reads both ways."""
    votes: Counter[str] = Counter()
    ambiguous = {}
    for cell in cells:
        if "." in cell or "," in cell:
            readings = [mark for mark in ".," if _PATTERNS[mark].fullmatch(cell.strip())]
            if len(readings) == 2:
                ambiguous["." if "." in cell else ","] = cell.strip()
            else:
                votes.update(readings)
            if votes.total() == _ENOUGH_VOTES:
                break
    return max(sorted(votes, reverse=True), key=votes.__getitem__, default=None), ambiguous
