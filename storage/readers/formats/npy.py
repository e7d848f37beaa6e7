"""NumPy's `.npy`, and IDX, which differs only in its header."""

import math
import struct
import warnings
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


def _header(name: str, stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the values are stored by columns, and their type."""
    magic = stream.read(4)
    try:
        if magic.startswith(IDX_MAGIC):
            shape = struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
            return shape, False, np.dtype(_IDX_TYPES[magic[2]])
        read_header = {
            NPY_MAGIC + b"\1": np.lib.format.read_array_header_1_0,
            NPY_MAGIC + b"\2": np.lib.format.read_array_header_2_0,
        }[(magic + stream.read(4))[:7]]
        with warnings.catch_warnings(action="ignore"):
            return read_header(stream)
    except Exception:  # NumPy's header parser raises half a dozen unrelated types.
        raise InputError(
            f"{name} has no valid NumPy or IDX header with rows. Export it again."
        ) from None
