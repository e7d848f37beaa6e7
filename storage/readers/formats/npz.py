"""NumPy's `.npz`: a zip archive of arrays, or of the parts of one of SciPy's sparse matrices."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO

from shardscore.errors import InputError
from shardscore.storage.readers.files import InputFile, open_member
from shardscore.storage.readers.formats import npy
from shardscore.storage.readers.formats.arrays import Archive, ArrayRows, memory_array
from shardscore.storage.readers.source import check_width

_SPARSE_PARTS = {"format", "shape", "data"}
_SPARSE_INDEXES = {"indices", "row", "coords", "offsets"}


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
        return npy.stream_array(name, open_whole, info.file_size, open_part)
    return replace(npy.stream_array(name, open_whole, info.file_size), obstacle="it is compressed")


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
