"""Vectors copied straight from a Parquet list column's pages.

Arrow rebuilds a list value by value, on one core for each column. But a page of vectors that all
have one length, without nulls or a dictionary, already holds a matrix. This module proves that of
each page and copies it, on all cores. Whatever it cannot prove is left to Arrow.

The layout of pages and of their headers is in parquet.thrift and Encodings.md of parquet-format.
"""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import dropwhile
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardscore.storage.columns import to_arrow

_TYPES: dict[str, np.dtype[Any]] = {"FLOAT": np.dtype("<f4"), "DOUBLE": np.dtype("<f8")}
_CODECS = ("UNCOMPRESSED", "SNAPPY", "ZSTD", "GZIP")
_PAGE_V1 = 0
_DICTIONARY_PAGE = 2
_PAGE_V2 = 3
_PLAIN, _RLE = 0, 3
_HEADER_BYTES = 256
_MOST_PAGE_BYTES = 2**26
_MALFORMED = (IndexError, KeyError, TypeError, ValueError, RecursionError)


class Page(NamedTuple):
    offset: int
    stored_bytes: int
    unpacked_bytes: int
    checksum: int | None
    values: int
    is_plain: bool
    level_bytes: tuple[int, int] | None = None
    """In version 2, the lengths of the repetition and definition levels, which are not packed."""
    is_packed: bool = True


@dataclass(frozen=True)
class VectorPages:
    """One row group's part of a list column."""

    file: pa.NativeFile
    codec: str
    dtype: np.dtype[Any]
    width: int
    leading_rows: int
    """The rows before `pages`. Writers try a dictionary first, and drop it when it grows."""
    pages: list[Page]

    def runs(self, rows: int) -> Iterator[list[Page]]:
        """The pages, about so many rows at a time."""
        step = max(1, rows * self.width // self.pages[0].values)
        return (self.pages[at : at + step] for at in range(0, len(self.pages), step))

    def read(self, pages: list[Page]) -> pa.Array | None:
        """The pages' vectors, or None if one of the pages is not a plain matrix."""
        size = sum(page.values for page in pages) * self.dtype.itemsize
        matrix = np.frombuffer(pa.allocate_buffer(size), np.uint8)
        filled = 0
        for page in pages:
            if (values := self._values(page)) is None:
                return None
            matrix[filled : filled + len(values)] = np.frombuffer(values, np.uint8)
            filled += len(values)
        return to_arrow(matrix.view(self.dtype).reshape(-1, self.width))

    def _values(self, page: Page) -> memoryview | None:
        """A page holds repetition levels, definition levels, and the values that are not null."""
        content = memoryview(self.file.read_at(page.stored_bytes, page.offset))
        if page.checksum is not None and zlib.crc32(content) != page.checksum % 2**32:
            return None
        levels = sum(page.level_bytes or ())
        values = content[levels:]
        if page.is_packed and self.codec != "UNCOMPRESSED":
            size = page.unpacked_bytes - levels
            values = memoryview(pa.decompress(values, size, self.codec.lower()))
        if page.level_bytes:
            repetitions = content[: page.level_bytes[0]]
        else:
            repetitions, values = _split_sized(values)
            _, values = _split_sized(values)
        if len(values) != page.values * self.dtype.itemsize:
            return None
        return values if _is_regular(bytes(repetitions), page.values, self.width) else None


def vector_pages(file: pa.NativeFile, chunk: Any, rows: int) -> VectorPages | None:
    """The pages of a column chunk of so many rows, if their headers fit a matrix."""
    width, spare = divmod(chunk.num_values, rows)
    if spare or chunk.physical_type not in _TYPES or chunk.compression not in _CODECS:
        return None
    try:
        every_page = list(_data_pages(file, chunk))
    except _MALFORMED:
        return None
    dtype = _TYPES[chunk.physical_type]
    pages = list(dropwhile(lambda p: not p.is_plain, every_page))

    def fits(page: Page) -> bool:
        size = page.values * dtype.itemsize + sum(page.level_bytes or ())
        whole_rows = page.values > 0 and page.values % width == 0
        return page.is_plain and whole_rows and 0 < size <= page.unpacked_bytes <= _MOST_PAGE_BYTES

    if not (width and pages and all(map(fits, pages))):
        return None
    leading_rows = rows - sum(page.values for page in pages) // width
    if leading_rows < 0 or sum(page.values for page in every_page) != chunk.num_values:
        return None
    return VectorPages(file, chunk.compression, dtype, width, leading_rows, pages)


def _data_pages(file: pa.NativeFile, chunk: Any) -> Iterator[Page]:
    """The numbers are those of the fields of PageHeader, DataPageHeader and DataPageHeaderV2."""
    offset = chunk.dictionary_page_offset or chunk.data_page_offset
    end = min(offset + chunk.total_compressed_size, file.size())
    while offset < end:
        header, length = _thrift_struct(file.read_at(_HEADER_BYTES, offset), 0)
        kind = header[1]
        unpacked_bytes = header[2]
        stored_bytes = header[3]
        if not 0 <= stored_bytes <= end - offset - length:
            raise ValueError("the page lies outside its column")
        place = offset + length, stored_bytes, unpacked_bytes, header.get(4)
        if kind == _PAGE_V1:
            data = header[5]
            yield Page(*place, data[1], (data[2], data[3], data[4]) == (_PLAIN, _RLE, _RLE))
        elif kind == _PAGE_V2:
            data = header[8]
            yield Page(*place, data[1], data[4] == _PLAIN, (data[6], data[5]), data.get(7, True))
        elif kind != _DICTIONARY_PAGE:
            raise ValueError("the page is of an unknown kind")
        offset += length + stored_bytes


def _split_sized(content: memoryview) -> tuple[memoryview, memoryview]:
    """A part whose length is in its first four bytes, and the rest."""
    end = 4 + int.from_bytes(content[:4], "little")
    return content[4:end], content[end:]


@lru_cache(maxsize=64)
def _is_regular(repetitions: bytes, count: int, width: int) -> bool:
    """Whether the level 0, which starts a row, comes every `width` values and nowhere else.

    The levels are runs, each of one repeated bit or of packed bits. Most pages have the same ones.
    """
    levels = bytearray()
    at = 0
    with suppress(IndexError):
        while len(levels) < count:
            head, at = _varint(repetitions, at)
            length = head >> 1
            is_packed = head & 1
            if is_packed:
                bits = np.frombuffer(repetitions[at : at + length], np.uint8)
                levels += np.unpackbits(bits, bitorder="little").tobytes()
            else:
                levels += bytes([repetitions[at]]) * min(length, count)
            at += length if is_packed else 1
    return levels[:count] == (b"\0" + b"\1" * (width - 1)) * (count // width)


def _varint(content: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while content[at] & 0x80:
        value = value | (content[at] & 0x7F) << shift
        shift = shift + 7
        at = at + 1
    return value | content[at] << shift, at + 1


def _thrift_struct(content: bytes, at: int) -> tuple[dict[int, Any], int]:
    """The fields of a struct of Thrift's compact protocol, and where it ends."""
    fields: dict[int, Any] = {}
    field = 0
    while content[at]:
        step, kind = divmod(content[at], 16)
        field, at = field + step, at + 1
        if not step or kind not in (1, 2, 5, 6, 8, 12):
            raise ValueError("page headers have no such field")
        if kind in (1, 2):
            fields[field] = kind == 1
        elif kind in (5, 6):  # An integer, with its sign in the lowest bit.
            value, at = _varint(content, at)
            fields[field] = (value >> 1) ^ -(value & 1)
        elif kind == 8:  # Bytes, which are skipped.
            length, at = _varint(content, at)
            at += length
        elif kind == 12:
            fields[field], at = _thrift_struct(content, at)
    return fields, at + 1
