"""A seekable file whose bytes are fetched a range at a time."""

import io
from collections.abc import Callable

_LEAST_BYTES, _MOST_AHEAD_BYTES = 2**16, 2**23


class RangedFile(io.BufferedIOBase):
    """Each fetch is slow to start, so reading straight on fetches further and further ahead."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size = size
        self._fetch = fetch
        self._position = 0
        self._block = b""
        self._block_start = 0
        self._fetch_bytes = _LEAST_BYTES

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        if origins[whence] + offset < 0:
            raise OSError("Cannot seek to before the start of the file.")
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        start = self._position
        stop = self._size if size is None or size < 0 else min(start + size, self._size)
        if stop <= start:
            return b""
        content = b""
        if start >= self._block_start:
            content = self._block[start - self._block_start : stop - self._block_start]
        if missing := stop - start - len(content):
            self._fetch_block(stop - missing, missing)
            content += self._block[:missing]
        self._position = stop
        return content

    read1 = read

    def peek(self, size: int = 0) -> bytes:
        content = self.read(max(size, 512))
        self._position -= len(content)
        return content

    def _fetch_block(self, start: int, needed: int) -> None:
        reads_on = self._block and start == self._block_start + len(self._block)
        self._fetch_bytes = (
            min(2 * self._fetch_bytes, _MOST_AHEAD_BYTES) if reads_on else _LEAST_BYTES
        )
        stop = min(start + max(needed, self._fetch_bytes), self._size)
        self._block = self._fetch(start, stop)
        self._block_start = start
