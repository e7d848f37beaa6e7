"""Numbers as people write them: with decimal commas, digit groups, or a word for 'missing'."""

import math
import re
from collections.abc import Iterable

from shardscore.errors import InputError

_MISSING = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "nil", "?", "-", "."])
_WORDS = {"true": 1.0, "false": 0.0, "inf": math.inf, "-inf": -math.inf, "infinity": math.inf}
_WORDS |= {"+inf": math.inf, "-infinity": -math.inf} | dict.fromkeys(_MISSING, math.nan)


def _pattern(point: str, group: str) -> re.Pattern[str]:
    digits = rf"(\d+|[1-9]\d{{0,2}}([{group} '\u2019\xa0\u202f]\d{{3}})+)"
    return re.compile(rf"[-+\u2212]?({digits}([{point}]\d*)?|[{point}]\d+)([eE][-+]?\d+)?")


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}
_CLEAN = {
    point: str.maketrans({"\u2212": "-", **dict.fromkeys(",. '\u2019\xa0\u202f"), point: "."})
    for point in _PATTERNS
}
_DECORATED = re.compile(r"(?!\d+\.\d+\.\d)[-+($€£¥#<>=\"' ]*\d[\d., ]*([%€£)\"]| [^\W\d]{1,3})?")


def parse_number(text: str, decimal: str) -> float | None:
    """The number, NaN if the text says that it is missing, or None if it is unreadable."""
    text = text.strip()
    if _PATTERNS[decimal].fullmatch(text):
        return float(text.translate(_CLEAN[decimal]))
    return _WORDS.get(text.lower())


def is_missing(text: str | None) -> bool:
    return text is None or text.strip().lower() in _MISSING


def is_numeric(text: str) -> bool:
    """Whether a cell is meant as a number, even if as an unreadable one such as '12%'."""
    text = text.strip()
    return (
        text.isdigit()
        or text.lower() in _WORDS
        or any(pattern.fullmatch(text) for pattern in (*_PATTERNS.values(), _DECORATED))
    )


def mostly_numeric(cells: Iterable[str | None]) -> bool:
    votes = [is_numeric(cell) for cell in cells if cell is not None and not is_missing(cell)]
    return 2 * sum(votes) >= len(votes)


def decimal_mark(cells: Iterable[str], name: str) -> str | None:
    """The decimal mark that the cells show, or None if they show none."""
    votes, doubtful = {".": 0, ",": 0}, {}
    for cell in cells:
        if marks := [mark for mark in votes if mark in cell]:
            readings = [mark for mark in votes if _PATTERNS[mark].fullmatch(cell.strip())]
            if len(readings) == 1:
                votes[readings[0]] += 1
            elif readings:
                doubtful[marks[0]] = cell.strip()
    if any(votes.values()):
        return max(votes, key=votes.__getitem__)
    if "," in doubtful:
        raise InputError(
            f"{name} has numbers such as {doubtful[',']}, where the comma could mark decimals or "
            "thousands. Say which with --decimal , (decimals) or --decimal . (thousands)."
        )
    return "." if doubtful else None
