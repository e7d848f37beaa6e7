"""How a delimited file is written: its separator, where its data starts, and its columns' names."""

import re
import textwrap
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from shardscore.storage.readers.columns.names import fold, is_label_heading
from shardscore.storage.readers.columns.numbers import is_numeric, mostly_numeric, parse_number
from shardscore.storage.readers.source import Doubt, Request, raise_if_ambiguous
from shardscore.storage.schema import Layout

_SEPARATORS = ",;\t| "
_QUOTED_CELL = re.compile(rf'(?<![^{_SEPARATORS}\n])(?:"[^"]*+")++')
_LONGEST_LINE = 400
_NO_SEPARATOR = "\x1f"  # Parsers need one even for a single column.
Row = list[str]

_MOST_TITLE_ROWS = 30
_NAME = re.compile(r"(# |')?[^\W\d]\S*( \S+){0,3}")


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
    layout_to_match = request.layout_to_match
    features = (
        [name for name, _ in layout_to_match.features]
        if layout_to_match and layout_to_match.named
        else request.features
    )
    if request.for_model and not features:
        return line.isidentifier()
    return [fold(line)] == [fold(name) for name in features]


def presumed_decimals(separator: str, request: Request) -> dict[str, str]:
    """The decimal mark to take if no cell proves one, by the mark in cells such as 1.234.

    Semicolons come from places where a point may group thousands, so there it is not presumed.
    """
    trained_with = request.layout_to_match.decimal if request.layout_to_match else None
    presumed = {",": ","} if trained_with == "," else {}
    if separator == ";":
        return presumed | ({".": trained_with} if trained_with else {})
    return presumed | ({".": "."} if separator == "," or trained_with != "," else {})


class Header(NamedTuple):
    names: list[str]
    named: bool
    titles: int
    """How many rows stand above the header, or how many comments above the data."""
    first_data_row: int


def find_header(rows: list[Row], request: Request, file_name: str) -> Header:
    """`rows` are the file's first rows, none of them empty."""
    body = rows[len(rows) // 2 :][-12:]
    width = Counter(map(len, body)).most_common(1)[0][0]
    body = [row for row in body if len(row) == width]
    rows = [_split_comment(row, width) for row in rows]
    at = None if request.header is False else _header_row(rows, body, request, file_name)
    if at is not None:
        return Header(_names(rows[at], rows[at + 1 :], width), True, at, at + 1)
    # Without a header nothing marks a title, so any row but a comment is data.
    start = next((at for at, row in enumerate(rows) if row[0].split()[:1] != ["#"]), 0)
    width = max(at + 1 for row in rows for at, cell in enumerate(row[:width]) if cell.strip())
    borrowed = _borrow_names(width, request.layout_to_match)
    named = bool(borrowed and request.layout_to_match and request.layout_to_match.named)
    return Header(borrowed or [str(at) for at in range(width)], named, start, start)


def _header_row(rows: list[Row], body: list[Row], request: Request, file_name: str) -> int | None:
    used = [at for at, column in enumerate(zip(*body, strict=True)) if "".join(column).strip()]
    numeric = [at for at in used if mostly_numeric(row[at] for row in body)]

    def is_data(row: Row) -> bool:
        cells = [row[at] for at in numeric if at < len(row) and row[at].strip()]
        return 2 * sum(map(is_numeric, cells)) > len(cells) and 2 * _filled(row) > len(used)

    top = range(min(len(rows), _MOST_TITLE_ROWS))
    layout_to_match = request.layout_to_match
    wide = [at for at in top if _filled(rows[at]) >= max(len(used) - 1, min(len(used), 2))]
    data_start = next((at for at in top if is_data(rows[at])), min(wide, default=0) + 1)
    known = [at for at in top[: data_start + 1] if _has_known_names(rows[at], request)]
    above = known or [at for at in wide if at < data_start]
    best = max(above or top[: data_start + 1][-1:], key=lambda at: _filled(rows[at]))
    if known or request.header:
        return best
    if layout_to_match and layout_to_match.columns and not layout_to_match.named:
        return None
    row = rows[best]
    below = [other for other in rows[best + 1 :] if other != rows[best]]
    words = [at for at, cell in enumerate(row) if not is_numeric(cell)]
    # A word that comes again in its column is more likely a class than a name.
    recurs = any(other[at : at + 1] == [row[at]] for at in words for other in below)
    if above:
        # Above numbers, one name is enough to show a header. Above text, every cell must be one.
        has_names = (any if numeric else all)(_NAME.fullmatch(cell) for cell in row if cell)
        proved = has_names and len(row) >= len(used)
        possible = bool(numeric) or not recurs
    else:
        proved = _is_pandas_range(row, below) or any(map(is_label_heading, row))
        possible = not recurs and _may_be_names(row, below, words)
    if proved and not recurs:
        return best
    if possible and not (layout_to_match and layout_to_match.columns):
        shown = textwrap.shorten(", ".join(row[:40]), 50, placeholder=" ...")
        finding = f"The first row of {file_name} ({shown}) could be a header or data."
        raise_if_ambiguous([Doubt(finding, "Say which with `--header yes` or `--header no`.")])
    return None


def _filled(row: Row) -> int:
    return sum(map(bool, map(str.strip, row)))


def _split_comment(row: Row, width: int) -> Row:
    """`numpy.savetxt` writes its header as a comment, whose words may stand between spaces."""
    words = " ".join(row)[1:].split() if row[0].startswith("#") and len(row) != width else []
    return ["# " + words[0], *words[1:]] if len(words) == width else row


def _has_known_names(row: Row, request: Request) -> bool:
    """Whether the row has a word that names a column in the options, or all training features."""
    layout_to_match = request.layout_to_match
    features = dict(layout_to_match.features) if layout_to_match and layout_to_match.named else {}
    names = [request.label or "label", *request.ids, *request.features, *request.ignore]
    names += [*request.slices, *request.predictions, *features]
    if features and [cell for cell in row if cell in features] == list(features):
        return True
    cells = set(map(fold, row))
    return any(fold(name) in cells and not is_numeric(name) for name in names)


def _is_pandas_range(row: Row, below: list[Row]) -> bool:
    """Whether this is surely the header 0, 1, 2, ... of a frame that was made from an array."""
    cells = row if row[0] else row[1:]
    if cells != [str(at) for at in range(len(cells))] or not below:
        return False
    unlike = len(cells) > 1 and not any(cell.isdigit() for other in below for cell in other[1:])
    return not row[0] or unlike or (len(cells) > 8 and not _steps(below[0]))


def _steps(row: Row) -> list[float]:
    """The steps between a row's numbers if they only rise, as years and wavelengths do."""
    numbers = [n for cell in row if (n := parse_number(cell, ".")) is not None]
    steps = [round(after - before, 9) for before, after in pairwise(numbers)]
    return steps if all(step > 0 for step in steps) else []


def _may_be_names(row: Row, below: list[Row], words: list[int]) -> bool:
    """Whether a first row of numbers stands out from the rows below it as a header would."""
    steps = _steps(row)
    below = below[:100]
    if len(row) > 1 and row == [str(at) for at in range(len(row))]:
        return True
    regular = len(steps) > 5 or (len(steps) > 1 and len(set(steps)) == 1)
    if regular and 2 * sum(len(_steps(other)) == len(steps) for other in below) < len(below):
        return True
    # Its word is the only one in its column that does not come again.
    repeats = [Counter(other[at] for other in below if at < len(other)) for at in words]
    rising = bool(steps) or len(row) - len(words) == 1
    return rising and any(min(counts.values(), default=0) > 1 for counts in repeats)


def _names(header: Row, body: list[Row], width: int) -> list[str]:
    names = [name.strip() for name in (header[0].removeprefix("# "), *header[1:])]
    whole = [row for row in body if len(row) == width]
    overlong = len(names) == width - 1 and 2 * sum(bool(row[-1]) for row in whole) > len(whole)
    if overlong and len({row[0] for row in whole}) == len(whole) > 1:
        names.insert(0, "")  # R leaves out the header of its row names.
    while not names[-1] and not any("".join(row[len(names) - 1 :][:1]).strip() for row in body):
        names.pop()
    return [name or f"Unnamed: {at}" for at, name in enumerate(names)]


def _borrow_names(width: int, layout_to_match: Layout | None) -> list[str] | None:
    """A headerless file has the training file's columns, with or without its ids and label."""
    if layout_to_match is None or (
        layout_to_match.width > len(layout_to_match.features) and width >= layout_to_match.width
    ):
        return None
    features = {name for name, _ in layout_to_match.features}
    for kept in (set(layout_to_match.columns), features, features | {layout_to_match.label}):
        if len(names := [name for name in layout_to_match.columns if name in kept]) == width:
            return names
    return None
