"""NumPy's `.npy`, and IDX, which differs only in its header."""

import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import IO, Any

import numpy as np

from shardscore.errors import InputError
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.formats import arrays
from shardscore.storage.readers.formats.arrays import ArrayRows
from shardscore.storage.readers.source import Matrix

NPY_MAGIC, IDX_MAGIC = b"\x93NUMPY", b"\0\0"
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_MOST_HEADER_BYTES = 2**16
_NPY_FIELD = re.compile(r"'(\w+)':('[<>|=]?[biufcmMOSUV]\d*(?:\[\w+\])?'|True|False|\([\d,L]*\))")

Header = tuple[tuple[int, ...], bool, np.dtype[Any]]
"""The shape, whether the values are stored by columns, and their type."""
Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def file_array(file: InputFile) -> ArrayRows:
    return stream_array(file.name, file.open, None if file.packed else file.version.size)


def stream_array(
    name: str, open_whole: Opener, size: int | None, open_part: Opener | None = None
) -> ArrayRows:
    """The array in a stream of `size` bytes, if that is known. Both openers stand at its header."""
    with open_whole() as stream:
        shape, by_columns, dtype = _header(name, stream)
        header_bytes = stream.tell()
    arrays.check_header(name, shape, dtype)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    if size is not None:
        arrays.check_size(name, header_bytes + shape[0] * row_bytes, size)

    def read(start: int, stop: int, rows: int) -> Iterator[Matrix]:
        is_whole = by_columns or (start, stop) == (0, shape[0])
        with (open_whole if is_whole or not open_part else open_part)() as stream:
            stream.seek(stream.tell() + header_bytes + (0 if is_whole else start * row_bytes))
            if by_columns:  # Each row is spread over the whole file.
                values = arrays.read_values(name, stream, dtype, math.prod(shape))
                yield from arrays.slices_of(values.reshape(shape, order="F"), start, stop, rows)
            else:
                yield from arrays.read_rows(name, stream, (stop - start, *shape[1:]), dtype, rows)
            if is_whole:  # Reaching the end also makes a packed stream check its sum.
                arrays.check_size(name, 0, len(stream.read(1)))

    obstacle = "it is stored by columns (Fortran order)" if by_columns else None
    return ArrayRows(name, shape, dtype, read, obstacle)


def _header(name: str, stream: IO[bytes]) -> Header:
    magic = stream.read(4)
    try:
        return _idx_header(magic, stream) if magic.startswith(IDX_MAGIC) else _npy_header(stream)
    except (LookupError, OverflowError, TypeError, ValueError, struct.error):
        raise InputError(
            f"{name} has no valid NumPy or IDX header with rows of plain values. Export it again."
        ) from None


def _idx_header(magic: bytes, stream: IO[bytes]) -> Header:
    shape = struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
    return shape, False, np.dtype(_IDX_TYPES[magic[2]])


def _npy_header(stream: IO[bytes]) -> Header:
    """NumPy's own parser uses `ast`, which in Python 3.11 can fail when threads use it at once."""
    length_bytes = {b"PY\1": 2, b"PY\2": 4, b"PY\3": 4}[stream.read(4)[:3]]
    length = int.from_bytes(stream.read(length_bytes), "little")
    if length > _MOST_HEADER_BYTES:
        raise ValueError("the header is too long")
    text = stream.read(length).decode().replace('"', "'").replace(" ", "")
    fields = dict(_NPY_FIELD.findall(text))
    shape = tuple(map(int, re.findall(r"\d+", fields["shape"])))
    by_columns = {"True": True, "False": False}[fields["fortran_order"]]
    return shape, by_columns, np.dtype(fields["descr"].strip("'"))
