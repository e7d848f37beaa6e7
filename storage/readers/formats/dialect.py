"""How a delimited file is written: its separator, and what a number such as 1.234 means in it."""

import re
from collections import Counter

from shardscore.storage.readers.columns.names import fold
from shardscore.storage.readers.source import Request

_SEPARATORS = ",;\t| "
_QUOTED_CELL = re.compile(rf'(?<![^{_SEPARATORS}\n])(?:"[^"]*+")++')
_LONGEST_LINE = 400
_NO_SEPARATOR = "\x1f"  # Parsers need one even for a single column.


def detect_separator(head: str, request: Request) -> str:
    # CleverCSV refuses NUL and is slow on long lines, which must not be cut inside quotes.
    lines = _QUOTED_CELL.sub('"x"', head).replace("\0", "").split("\n", 200)[:200]
    lines = [line for line in lines if line.strip(_SEPARATORS)][:24]
    if lines and _names_one_column(lines[0], request):
        return _NO_SEPARATOR
    marks = [mark for mark in _SEPARATORS if mark in "".join(lines[len(lines) // 2 :])]
    if any(mark in lines[0] for mark in marks if mark != " "):
        marks = [mark for mark in marks if mark != " "]  # The spaces are inside the cells.
    if marks and max(map(len, lines)) > _LONGEST_LINE:
        steady = {mark: _steadiness(mark, lines) for mark in marks}
        marks = [mark for mark in marks if steady[mark] == max(steady.values())]
    if len(marks) < 2:
        return marks[0] if marks else ","
    import clevercsv

    shortened = (
        re.sub(f"(?<=[^{''.join(marks)}]{{40}})[^{''.join(marks)}]+", "", line) for line in lines
    )
    sample = "\n".join(line[:_LONGEST_LINE] for line in shortened)
    dialect = clevercsv.Detector().detect(sample, delimiters=marks)
    return str(dialect.delimiter) if dialect and dialect.delimiter else marks[0]


def _steadiness(mark: str, lines: list[str]) -> int:
    """In how many lines the mark comes its usual number of times."""
    return max(Counter(line.count(mark) for line in lines if mark in line).values())


def _names_one_column(line: str, request: Request) -> bool:
    """Under such a header, the commas and spaces in the cells separate nothing."""
    like = request.like
    features = [name for name, _ in like.features] if like and like.named else request.features
    if request.for_model and not features:
        return line.isidentifier()
    return [fold(line)] == [fold(name) for name in features]


def presumed_decimals(separator: str, request: Request) -> dict[str, str]:
    """The decimal mark to take if no cell proves one, by the mark in cells such as 1.234.

    Semicolons come from places where a point may group thousands, so there it is not presumed.
    """
    trained_with = request.like.decimal if request.like else None
    presumed = {",": ","} if trained_with == "," else {}
    if separator == ";":
        return presumed | ({".": trained_with} if trained_with else {})
    return presumed | ({".": "."} if separator == "," or trained_with != "," else {})
