"""Text files as blocks of whole lines, read straight through or cut into spans."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardscore.errors import InputError
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.source import MOST_LINE_BYTES, Span, not_in_place

BLOCK_CHARACTERS = 2**23
_EXCEL_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252"]
_HEAD_BYTES = 2**20


def detect_encoding(file: InputFile) -> str:
    import chardet

    with file.open() as stream:
        head = stream.read(_HEAD_BYTES)
    found = chardet.detect(head, max_bytes=_HEAD_BYTES, include_encodings=_EXCEL_ENCODINGS)
    if found["encoding"] is None:
        raise InputError(
            f"{file.name} is not Parquet, Arrow, NumPy, IDX or text in a usual encoding. "
            "If it is text, name its encoding with --encoding."
        )
    return "utf-8" if found["encoding"] == "ascii" else found["encoding"]


class Lines:
    def __init__(self, name: str, stream: io.TextIOWrapper) -> None:
        self._name = name
        self._stream = stream
        self._ahead = ""

    def at_end(self) -> bool:
        self._ahead = self._ahead or self.line()
        return not self._ahead

    def line(self) -> str:
        line = self._ahead or self._stream.readline(MOST_LINE_BYTES + 1)
        self._ahead = ""
        if len(line) > MOST_LINE_BYTES:
            raise InputError(
                f"{self._name} has a line of over {MOST_LINE_BYTES // 2**20} million characters. "
                "Write one row to a line."
            )
        return line

    def block(self, characters: int) -> str:
        ahead = self._ahead
        self._ahead = ""
        return "".join([ahead, self._stream.read(characters), self.line()])

    def head(self, characters: int, more_lines: int) -> str:
        """A block and some lines after it: at least two, and fewer the longer they are."""
        parts = [self.block(characters), self.line(), self.line()]
        while len(parts) <= more_lines and sum(map(len, parts)) < 2 * BLOCK_CHARACTERS:
            parts.append(self.line())
        return "".join(parts)


def block_sizes() -> Iterator[int]:
    """The first block is small, since it is read twice: once to judge the columns."""
    yield BLOCK_CHARACTERS // 16
    while True:
        yield BLOCK_CHARACTERS


@contextmanager
def open_lines(
    file: InputFile, encoding: str, span: Span | None = None, newline: str | None = None
) -> Iterator[Lines]:
    """The lines of the file, or of one span of it. `newline` is as for `open`."""
    try:
        with file.open() as whole:
            if span:
                whole.seek(span.start)
            stream = io.BytesIO(whole.read(span.stop - span.start)) if span else whole
            yield Lines(file.name, io.TextIOWrapper(stream, encoding, newline=newline))
    except UnicodeError:
        raise InputError(
            f"{file.name} is not {encoding} throughout. Name its encoding, as in "
            "`--encoding cp1252`, or save it as UTF-8."
        ) from None


def cut_spans(
    file: InputFile,
    encoding: str,
    skipped_lines: int,
    next_block: Callable[[Lines], str],
    count_rows: Callable[[str], int],
) -> list[Span]:
    """One span of bytes for each block of whole rows that `next_block` takes."""
    mark = len("".encode(encoding))  # Python writes a byte-order mark for UTF-8-SIG.
    if len("\n".encode(encoding)) > mark + 1:
        raise not_in_place(file.name, f"it is {encoding}")
    spans = []
    with open_lines(file, encoding, newline="") as lines:
        start = len("".join(lines.line() for _ in range(skipped_lines)).encode(encoding))
        while block := next_block(lines):
            stop = start + len(block.encode(encoding)) - mark
            if "\r" in block:
                block = block.replace("\r\n", "\n").replace("\r", "\n")
            spans.append(Span(start, stop, count_rows(block)))
            start = stop
    with file.open() as stream:
        if start != stream.seek(0, io.SEEK_END):
            raise not_in_place(file.name, f"its rows' places cannot be worked out in {encoding}")
    return [span for span in spans if span.rows]


def span_characters(head: str, head_rows: int, rows: int) -> int:
    """About how many characters hold so many rows, judging by the file's first ones."""
    return max(1, min(4 * BLOCK_CHARACTERS, len(head) * (2 * rows - 1) // (2 * max(1, head_rows))))
