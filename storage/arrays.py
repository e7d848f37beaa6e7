"""Arrays kept as `.npy` files under a hash of their content, and mapped rather than loaded."""

import io
import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from shardscore.errors import StoreError
from shardscore.storage.records import damaged
from shardscore.storage.schema import StoredArray
from shardscore.storage.store import Store

_SPOOL_MEMORY_BYTES = 2**27


def raw_bytes(values: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _header(dtype: str, shape: Iterable[int]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(shape)}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def store_array(
    store: Store,
    chunks: Callable[[], Iterable[NDArray[Any]]],
    dtype: np.dtype[Any],
    shape: list[int],
    pin: Callable[[str], None],
) -> StoredArray:
    """Store rows unless they are there already. `pin` first protects their path from `gc`."""

    def parts() -> Iterator[Any]:
        yield _header(dtype.name, shape)
        for chunk in chunks():
            yield raw_bytes(chunk.astype(dtype, copy=False))

    def write(file: BinaryIO) -> None:
        check = xxhash.xxh3_128()
        for part in parts():
            file.write(part)
            check.update(part)
        if check.digest() != digest.digest():
            raise StoreError("The training array changed while it was being stored. Try again.")

    digest = xxhash.xxh3_128()
    for part in parts():
        digest.update(part)
    array = StoredArray(digest.hexdigest(), dtype.name, shape)
    pin(array.path)
    if not store.exists(array.path):
        store.create(array.path, write)
    return array


def map_array(store: Store, array: StoredArray) -> NDArray[Any]:
    """Check an array and map it read-only, so that processes on one host share its pages."""
    try:
        path = store.local_file(array.path)
    except FileNotFoundError:
        raise damaged(store, array.path, "missing") from None
    with suppress(ValueError):  # An empty file cannot be mapped.
        content = np.memmap(path, np.uint8, "r")
        if xxhash.xxh3_128_hexdigest(content.data) == array.hash:
            size = math.prod(array.shape) * np.dtype(array.dtype).itemsize
            return np.asarray(content[len(content) - size :]).view(array.dtype).reshape(array.shape)
    store.delete(array.path)  # So that the next submit of this data stores it afresh.
    raise damaged(store, array.path)


class Spool:
    """Batches of rows, held until their hash and common dtype are known. Large sets go to disk."""

    def __init__(self, *, borrowed: bool) -> None:
        """`borrowed` batches are views of the caller's memory, so holding them costs nothing."""
        self._room = math.inf if borrowed else _SPOOL_MEMORY_BYTES
        self._held: list[NDArray[Any]] = []
        self._spilled: list[tuple[np.dtype[Any], tuple[int, ...]]] = []
        self._file: IO[bytes] | None = None
        self.dtype: np.dtype[Any] = np.dtype(np.bool_)

    def add(self, batch: NDArray[Any]) -> None:
        self.dtype = np.promote_types(self.dtype, batch.dtype)
        self._room -= batch.nbytes
        if self._room >= 0:
            self._held.append(batch)
            return
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(raw_bytes(batch))
        except OSError as error:
            raise StoreError(
                f"Cannot hold the training set in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more space."
            ) from None
        self._spilled.append((batch.dtype, batch.shape))

    def _batches(self) -> Iterator[NDArray[Any]]:
        yield from self._held
        if self._file:
            self._file.seek(0)
            for dtype, shape in self._spilled:
                content = self._file.read(math.prod(shape) * dtype.itemsize)
                yield np.frombuffer(content, dtype).reshape(shape)

    def rows(self, chosen: NDArray[np.bool_]) -> Iterator[NDArray[Any]]:
        start = 0
        for batch in self._batches():
            wanted = chosen[start : start + len(batch)]
            yield batch if wanted.all() else batch[wanted]
            start += len(batch)

    def close(self) -> None:
        if self._file:
            self._file.close()
