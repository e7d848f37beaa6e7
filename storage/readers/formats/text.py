"""Text files as blocks of whole lines."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from shardscore.errors import InputError
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.source import MOST_LINE_BYTES

BLOCK_CHARACTERS = 2**23
_EXCEL_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def detect_encoding(file: InputFile) -> str:
    import charset_normalizer

    with file.open() as stream:
        head = stream.read(2**20)
        if stream.read(1) and (end := head.rfind(b"\n")) > 0:
            head = head[: end + end % 2]  # Whole characters, in UTF-16 too.
    matches = charset_normalizer.from_bytes(head, cp_isolation=_EXCEL_ENCODINGS, threshold=99)
    # The library ranks by likeness to prose, which can put mojibake above valid UTF-8.
    match = min(matches, key=lambda found: _EXCEL_ENCODINGS.index(found.encoding), default=None)
    if match is None or "\0" in str(match):
        raise InputError(
            f"{file.name} is not Parquet, Arrow, NumPy, IDX or text in a usual encoding. "
            "If it is text, name its encoding with --encoding."
        )
    return "utf_8_sig" if match.encoding == "utf_8" else match.encoding


class Lines:
    def __init__(self, name: str, stream: io.TextIOWrapper) -> None:
        self._name, self._stream = name, stream

    def line(self) -> str:
        line = self._stream.readline(MOST_LINE_BYTES + 1)
        if len(line) > MOST_LINE_BYTES:
            raise InputError(
                f"{self._name} has a line of over {MOST_LINE_BYTES // 2**20} million characters. "
                "Write one row to a line."
            )
        return line

    def block(self, characters: int) -> str:
        return self._stream.read(characters) + self.line()

    def head(self, characters: int, more_lines: int) -> str:
        """A block and some lines after it: at least two, and fewer the longer they are."""
        parts = [self.block(characters), self.line(), self.line()]
        while len(parts) <= more_lines and sum(map(len, parts)) < 2 * BLOCK_CHARACTERS:
            parts.append(self.line())
        return "".join(parts)


@contextmanager
def open_lines(file: InputFile, encoding: str) -> Iterator[Lines]:
    try:
        with file.open() as stream:
            yield Lines(file.name, io.TextIOWrapper(stream, encoding))
    except UnicodeError:
        raise InputError(
            f"{file.name} is not {encoding.removesuffix('_sig')} throughout. Name its encoding, as "
            "in --encoding cp1252, or save it as UTF-8."
        ) from None
