"""Arrays: in memory, or streamed from `.npy`, `.npz` and IDX files."""

import math
import struct
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import pyarrow as pa

from shardscore.errors import InputError
from shardscore.storage.columns import texts, to_arrow
from shardscore.storage.readers.columns.cells import from_python, one_hot_labels
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.source import (
    Batch,
    Matrix,
    Problems,
    Request,
    Source,
    batch_rows,
    check_width,
    checked,
    narrow,
)
from shardscore.storage.schema import Layout

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_FEATURE_KEYS = ("x", "features", "images", "embeddings", "data", "arr_0")
_LABEL_KEYS = ("y", "labels", "label", "targets", "target", "arr_1")


def is_tensor(magic: bytes) -> bool:
    return magic.startswith((b"\x93NUMPY", b"\0\0", b"PK\x03\x04"))


class ArrayFile:
    """An array in a stream. Its header is never trusted with an allocation."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self._name, self._stream, self._fortran = name, stream, False
        try:
            if (magic := stream.read(4))[:2] == b"\0\0":
                self.dtype = np.dtype(_IDX_TYPES[magic[2]])
                self.shape = struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
            else:
                readers = np.lib.format.read_array_header_1_0, np.lib.format.read_array_header_2_0
                version = {b"\x93NUMPY\1": 0, b"\x93NUMPY\2": 1}[(magic + stream.read(4))[:7]]
                with warnings.catch_warnings(action="ignore"):
                    self.shape, self._fortran, self.dtype = readers[version](stream)
            valid = min(self.shape) >= 0 and len(self.shape) <= 8 and 0 not in self.shape[1:]
        except Exception:  # NumPy's header parser raises half a dozen unrelated types.
            valid = False
        if not valid:
            raise InputError(f"{name} has no valid NumPy or IDX header with rows. Export it again.")
        if self.dtype.kind not in "biufUS" or self.dtype.itemsize == 0:
            raise InputError(
                f"{name} holds {self.dtype} values, which are not read. "
                "Save plain numbers or strings, with .astype(float) or .astype(str)."
            )

    def _read(self, count: int) -> Matrix:
        size, parts = count * self.dtype.itemsize, []
        while size > 0 and (part := self._stream.read(min(size, 2**24))):
            parts.append(part)
            size -= len(part)
        if size:
            raise InputError(f"{self._name} is shorter than its header says. Copy it again.")
        return np.frombuffer(b"".join(parts), self.dtype)

    def chunks(self, rows: int) -> Iterator[Matrix]:
        count, rest = self.shape[0], self.shape[1:]
        if self._fortran:  # Each row is spread over the whole file.
            whole = self._read(math.prod(self.shape)).reshape(self.shape, order="F")
            yield from (whole[start : start + rows] for start in range(0, count, rows))
        else:
            for start in range(0, count, rows):
                yield self._read(min(rows, count - start) * math.prod(rest)).reshape(-1, *rest)
        if self._stream.read(1):
            raise InputError(f"{self._name} is longer than its header says. Export it again.")

    def whole(self) -> Matrix:
        parts = list(self.chunks(max(1, self.shape[0])))
        return parts[0] if parts else np.empty(0, self.dtype)


def npz_names(file: InputFile) -> list[str]:
    with file.explained(), zipfile.ZipFile(file.path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


@contextmanager
def open_array(file: InputFile, key: str | None = None) -> Iterator[ArrayFile]:
    with file.open() as stream:
        if key is None:
            yield ArrayFile(file.name, stream)
            return
        try:
            member = zipfile.ZipFile(stream).open(f"{key}.npy")  # noqa: SIM115
        except (RuntimeError, ValueError) as error:  # Encrypted, or packed in an unknown way.
            raise OSError(error) from None
        with member:
            yield ArrayFile(f"{file.name} ({key})", member)


def _find_key(names: list[str], given: str | None, usual: tuple[str, ...], role: str) -> str | None:
    known = {name.lower(): name for name in names}
    guesses = [key for stem in usual for key in (f"{stem}_{role}", f"{role}_{stem}")] + list(usual)
    return next(
        (known[key] for key in ([given.lower()] if given else guesses) if key in known), None
    )


def read_labels(file: InputFile, request: Request) -> pa.Array:
    key = None
    with file.open() as stream:
        if not is_tensor(stream.read(8)):
            raise InputError(
                f"{file.name} is not a NumPy or IDX file. Save the labels with numpy.save, or make "
                "them a column of the data and name it with --label."
            )
    if file.is_npz():
        names = npz_names(file)
        key = _find_key(names, request.label, _LABEL_KEYS, request.role) or names[0]
    with open_array(file, key) as array:
        return labels_from(array.whole(), file.name)


def labels_from(values: Any, name: str) -> pa.Array:
    """Labels from an array, a list or a series: one for each row, or one-hot rows."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if hasattr(values, "columns") and len(names := list(values.columns)) > 1:
        # Sets with different classes have different dummy columns, so positions would not match.
        return from_python(names).take(one_hot_labels(np.asarray(values), name))
    if hasattr(values, "to_arrow") and not hasattr(values, "columns"):  # A Polars series.
        return values.to_arrow()
    if np.ma.is_masked(values):
        values = values.tolist()
    if hasattr(values, "isna") and values.ndim == 1:  # pandas, whose missing values NumPy loses.
        values = values.astype(object).where(values.notna(), None).tolist()
    array = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim == 2 and array.dtype.kind in "biufO":
        return one_hot_labels(array, name)
    if array.ndim != 1:
        raise InputError(f"{name} has shape {array.shape}. Give one label for each row.")
    if array.dtype.kind in "biuf":
        size = min(8, array.itemsize)
        return to_arrow(array.astype(f"{array.dtype.kind}{size}", copy=False))
    if array.dtype.kind == "S":
        return texts([value.decode(errors="replace") for value in array.tolist()])
    try:
        return from_python(array.tolist())
    except (SystemError, UnicodeError):
        raise InputError(f"{name} holds text that is not valid Unicode. Export it again.") from None


def _source(name: str, array: Any, chunks: Any, request: Request, *, borrowed: bool) -> Source:
    if not array.shape or array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold rows of numbers, but holds {array.dtype} values.")
    if request.role == "test" and (wanted := (*request.ids, *request.slices)):
        raise InputError(f"{name} is an array, so it has no column {wanted[0]!r}. Use a table.")
    width = math.prod(array.shape[1:])
    check_width(name, width, request.like)
    shape = list(array.shape[1:]) if len(array.shape) > 2 else None
    layout = Layout(features=[("", width)], named=False, image_shape=shape)

    def batches() -> Iterator[Batch]:
        for chunk in chunks(batch_rows(width)):
            problems: Problems = {}
            values = narrow(np.ascontiguousarray(chunk).reshape(len(chunk), width))
            yield Batch(checked(values, layout, problems), problems, origin=name)

    return Source(name, layout, batches, borrowed)


def memory_source(name: str, data: Any, request: Request) -> Source:
    sparse = hasattr(data, "tocsr")
    try:
        array: Any = data.tocsr() if sparse else np.asarray(data)
        if array.dtype == object and array.ndim == 1:  # A series of vectors.
            array = np.asarray(array.tolist())
        if array.dtype == object:
            array = array.astype(np.float64)
        if np.ma.is_masked(data):
            array = data.astype(np.float64).filled(np.nan)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{name} must be a path, a table, or rows of numbers of one length: {error}"
        ) from None
    if request.features and request.like is None:
        raise InputError(f"{name} is an array, so --features cannot name its columns.")

    def chunks(rows: int) -> Iterator[Matrix]:
        for start in range(0, array.shape[0], rows):
            yield array[start : start + rows].toarray() if sparse else array[start : start + rows]

    return _source(name, array, chunks, request, borrowed=not sparse)


def file_source(file: InputFile, request: Request) -> tuple[Source, pa.Array | None]:
    """The features in an array file, and the labels if it is an `.npz` that has them."""
    key = labels = None
    if file.is_npz():
        names, given = npz_names(file), next(iter(request.features), None)
        key = _find_key(names, given, _FEATURE_KEYS, request.role)
        if key is None and (given or len(names) != 1):
            raise InputError(
                f"{file.name} holds {', '.join(names)}. Name the arrays to use with --features "
                "and --label."
            )
        key = key or names[0]
        if not request.separate_labels and _find_key(
            names, request.label, _LABEL_KEYS, request.role
        ):
            labels = read_labels(file, request)

    def chunks(rows: int) -> Iterator[Matrix]:
        with open_array(file, key) as array:
            yield from array.chunks(rows)

    with open_array(file, key) as header:
        return _source(file.name, header, chunks, request, borrowed=False), labels
