"""Where a delimited file's data starts, and what its columns are called."""

from collections import Counter
from typing import NamedTuple

from shardscore.storage.readers.columns.numbers import is_numeric, mostly_numeric
from shardscore.storage.readers.columns.roles import fold
from shardscore.storage.readers.source import Request
from shardscore.storage.schema import Layout

_MOST_TITLE_ROWS = 30
_HEADER_WORDS = frozenset(["class", "category", "target", "labels"])


class Header(NamedTuple):
    names: list[str]
    named: bool
    titles: int
    """How many rows stand above the header or the data."""
    first_data_row: int


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def find_header(rows: list[list[str]], request: Request) -> Header:
    """`rows` are the file's first rows, none of them empty."""
    body = rows[len(rows) // 2 :][-12:]
    width = Counter(map(len, body)).most_common(1)[0][0]
    body = [row for row in body if len(row) == width]
    used = [at for at in range(width) if any(row[at].strip() for row in body)]
    numeric = [at for at in used if mostly_numeric(row[at] for row in body)]

    def is_data(row: list[str]) -> bool:
        cells = [row[at] for at in numeric if at < len(row) and row[at].strip()]
        return 2 * sum(map(is_numeric, cells)) > len(cells) or (not cells and len(row) == width > 1)

    known = [request.label or "label", *request.ids, *request.features]
    if request.like and request.like.named:
        known += [name for name, _ in request.like.features]
    wanted = {fold(name) for name in known if not is_numeric(name)}
    top = rows[:_MOST_TITLE_ROWS]
    start = next((at for at, row in enumerate(top) if _filled(row) > 1 and is_data(row)), None)
    start = next((at for at, row in enumerate(top) if is_data(row)), 1) if start is None else start
    options = [at for at, row in enumerate(top[: start + 1]) if wanted & set(map(fold, row))]
    options = options or list(range(start if numeric else 1))
    if options:
        best = max(options, key=lambda at: (_filled(rows[at]), -at))
        if _filled(rows[best]) >= max(min(2, len(used)), len(used) - 1) or wanted & set(
            map(fold, rows[best])
        ):
            return Header(_names(rows[best], rows[best + 1 :]), True, best, best + 1)
    first, below = rows[start], rows[start + 1 :]
    if _numbers_the_columns(first, below) or _has_header_word(first, below):
        return Header(_names(first, below), True, start, start + 1)
    # With no header to mark the start, only words can be taken for a title.
    start = next(
        at for at, row in enumerate(rows) if at == start or any(map(is_numeric, filter(None, row)))
    )
    width = max(
        at + 1 for row in rows[start:] for at, cell in enumerate(row[:width]) if cell.strip()
    )
    borrowed = _borrow_names(width, request.like)
    return Header(borrowed or [str(at) for at in range(width)], bool(borrowed), start, start)


def _has_header_word(row: list[str], body: list[list[str]]) -> bool:
    """Whether this is a header of years or wavelengths, such as `400,410,420,class`."""
    return any(
        fold(cell) in _HEADER_WORDS and not any(other[at : at + 1] == [cell] for other in body)
        for at, cell in enumerate(row)
    )


def _numbers_the_columns(row: list[str], body: list[list[str]]) -> bool:
    """Whether this is the header 0, 1, 2, ... that pandas gives to a frame made from an array."""
    cells = row[1:] if not row[0] else row
    if cells != [str(at) for at in range(len(cells))]:
        return False
    unlike = bool(body) and not any(cell.strip().isdigit() for other in body for cell in other[1:])
    return len(cells) > 8 or not row[0] or (len(cells) > 1 and unlike)


def _names(header: list[str], body: list[list[str]]) -> list[str]:
    names = [name.strip() for name in (header[0].removeprefix("# "), *header[1:])]
    if len(body) > 1 and all(len(row) == len(names) + 1 and row[-1].strip() for row in body):
        names.insert(0, "")  # R leaves out the header of its row names.
    while not names[-1] and not any("".join(row[len(names) - 1 :][:1]).strip() for row in body):
        names.pop()
    return [name or f"Unnamed: {at}" for at, name in enumerate(names)]


def _borrow_names(width: int, like: Layout | None) -> list[str] | None:
    """A headerless file has the training file's columns, with or without its ids and label."""
    if like is None or not like.columns or any(size > 1 for _, size in like.features):
        return None
    features = {name for name, _ in like.features}
    for kept in (set(like.columns), features, features | {like.label}):
        if len(names := [name for name in like.columns if name in kept]) == width:
            return names
    return None
