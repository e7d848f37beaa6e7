"""NumPy's `.npy` and `.npz`, SciPy's sparse matrices, and IDX, which differs in its header."""

import math
import re
import struct
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import IO, Any

import numpy as np

from shardscore.errors import InputError
from shardscore.storage.readers.files import InputFile, open_member
from shardscore.storage.readers.formats import arrays
from shardscore.storage.readers.formats.arrays import Archive, ArrayRows, memory_array
from shardscore.storage.readers.source import Matrix, check_width

NPY_MAGIC = b"\x93NUMPY"
IDX_MAGIC = b"\0\0"
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_MOST_HEADER_BYTES = 2**16
_NPY_FIELD = re.compile(r"'(\w+)':('[<>|=]?[biufcmMOSUV]\d*(?:\[\w+\])?'|True|False|\([\d,L]*\))")

Header = tuple[tuple[int, ...], bool, np.dtype[Any]]
"""The shape, whether the values are stored by columns, and their type."""
Opener = Callable[[], AbstractContextManager[IO[bytes]]]
_SPARSE_PARTS = {"format", "shape", "data"}
_SPARSE_INDEXES = {"indices", "row", "coords", "offsets"}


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


def npz_arrays(file: InputFile) -> Archive:
    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        members = {info.filename.removesuffix(".npy"): info for info in archive.infolist()}
    found = {key: partial(_member_array, file, key, info) for key, info in members.items()}
    if members.keys() >= _SPARSE_PARTS and members.keys() & _SPARSE_INDEXES:
        return {"": partial(_sparse_matrix, file, found)}
    return found


def _member_array(file: InputFile, key: str, info: zipfile.ZipInfo) -> ArrayRows:
    @contextmanager
    def open_whole() -> Iterator[IO[bytes]]:
        with file.open() as stream, open_member(zipfile.ZipFile(stream), info.filename) as member:
            yield member

    @contextmanager
    def open_part() -> Iterator[IO[bytes]]:
        """The archive itself, since a member seeks by reading all that it skips."""
        with file.open() as stream, open_member(zipfile.ZipFile(stream), info.filename):
            yield stream

    name = f"{file.name} ({key})"
    if info.compress_type == zipfile.ZIP_STORED:
        return stream_array(name, open_whole, info.file_size, open_part)
    return replace(stream_array(name, open_whole, info.file_size), obstacle="it is compressed")


def _sparse_matrix(file: InputFile, parts: Archive) -> ArrayRows:
    import scipy.sparse

    shape = parts["shape"]()
    if shape.shape != (2,) or shape.dtype.kind not in "iu":
        raise InputError(f"{file.name} is not a sparse matrix of rows and columns. Save it again.")
    check_width(file.name, int(shape.whole()[1]), None)
    with file.open() as stream:
        try:
            matrix = scipy.sparse.load_npz(stream)
            if hasattr(matrix, "check_format"):
                matrix.check_format(full_check=True)  # SciPy's kernels trust the indexes.
        except (ValueError, KeyError, TypeError, NotImplementedError) as error:
            raise OSError(error) from None
    return replace(memory_array(file.name, matrix), obstacle="it is a sparse matrix")
