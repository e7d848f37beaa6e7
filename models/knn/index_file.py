"""A built screen's arrays in the host's cache, where other processes can map them.

The file is a line of JSON with each array's name, dtype and shape, then the arrays, each starting
on a cache line, then a checksum of all that and of the file's name.
"""

import json
import logging
import math
import mmap
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from shardscore.array_type import Array

log = logging.getLogger(__name__)

IndexCache = Callable[[str, Callable[[BinaryIO], object] | None], Path | None]
"""Finds this training set's file of a given name, first writing it anew if it is told how."""

_LINE = 64
_CHECKSUM_BYTES = 16


@cache
def code_digest() -> str:
    """A digest of all the code that decides what an index means."""
    models = Path(__file__).parents[1]
    sources = [*models.glob("knn/**/*.py"), *models.glob("compute/simd*.py")]
    sources.append(models / "feature_scaling.py")
    return xxhash.xxh3_128_hexdigest(b"".join(path.read_bytes() for path in sorted(sources)))


def locate(files: IndexCache, name: str) -> Path | None:
    try:
        return files(name, None)
    except OSError:
        return None


def keep(files: IndexCache, name: str, arrays: dict[str, Array]) -> None:
    def write(file: BinaryIO) -> None:
        layout = [(key, array.dtype.str, array.shape) for key, array in arrays.items()]
        contents = [array.reshape(-1).view(np.uint8).data for array in arrays.values()]
        checksum = xxhash.xxh3_128(name.encode())
        for content in (memoryview(json.dumps(layout).encode() + b"\n"), *contents):
            for piece in (content, bytes(-len(content) % _LINE)):
                checksum.update(piece)
                file.write(piece)
        file.write(checksum.digest())

    try:
        files(name, write)
    except OSError as error:
        log.info("The search index cannot be kept for later runs: %s", error)


def load(files: IndexCache, name: str) -> dict[str, Array] | None:
    """The arrays kept under a name. A damaged file counts as none."""
    if (path := locate(files, name)) is None:
        return None
    try:
        with path.open("rb") as file:
            # Kernels are compiled for writable arrays. Pages stay shared, as none is written.
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except (OSError, ValueError) as error:  # An empty file cannot be mapped.
        log.info("The kept search index cannot be read: %s", error)
        return None
    checksum = xxhash.xxh3_128(name.encode())
    checksum.update(memoryview(memory)[:-_CHECKSUM_BYTES])
    return _arrays_in(memory) if checksum.digest() == memory[-_CHECKSUM_BYTES:] else None


def _arrays_in(memory: mmap.mmap) -> dict[str, Array]:
    header = memory.readline()
    arrays = {}
    end = len(header)
    for key, dtype, shape in json.loads(header):
        start = end + -end % _LINE
        arrays[key] = np.frombuffer(memory, dtype, math.prod(shape), start).reshape(shape)
        end = start + arrays[key].nbytes
    return arrays
