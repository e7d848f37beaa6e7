"""safetensors: a JSON header, then plain arrays. Its library reads only whole local files."""

import json
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from shardscore.errors import InputError
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.formats import arrays
from shardscore.storage.readers.formats.arrays import Archive, ArrayRows
from shardscore.storage.readers.source import Matrix

_TYPES = {
    "BOOL": "?",
    "BF16": "<u2",
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
}


def is_safetensors(head: bytes) -> bool:
    """Its header's length takes eight bytes, of which the last four are zero."""
    return head[4:10] == b'\0\0\0\0{"'


def safetensors_arrays(file: InputFile) -> Archive:
    length = int.from_bytes(file.head[:8], "little")
    with file.open() as stream:
        try:
            header = json.loads(stream.read(8 + min(length, 2**27))[8:])
            header.pop("__metadata__", None)
            end = max((int(entry["data_offsets"][1]) for entry in header.values()), default=0)
        except (ValueError, RecursionError, LookupError, TypeError, OverflowError):
            raise OSError("its header is damaged") from None
    if not file.packed:
        arrays.check_size(file.name, 8 + length + end, file.version.size)
    return {key: partial(_tensor, file, key, entry, 8 + length) for key, entry in header.items()}


def _tensor(file: InputFile, key: str, entry: Any, data_start: int) -> ArrayRows:
    name = f"{file.name} ({key})"
    try:
        shape = tuple(map(int, entry["shape"]))
        dtype = np.dtype(_TYPES[entry["dtype"]])
        first, last = (data_start + abs(int(offset)) for offset in entry["data_offsets"])
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError(f"{name} is of a type that is not read. Save it as float32.") from None
    arrays.check_header(name, shape, dtype)
    row_bytes = math.prod(shape[1:]) * dtype.itemsize
    arrays.check_size(name, shape[0] * row_bytes, last - first)

    def read(start: int, stop: int, rows: int) -> Iterator[Matrix]:
        with file.open() as stream:
            stream.seek(first + start * row_bytes)
            for values in arrays.read_rows(name, stream, (stop - start, *shape[1:]), dtype, rows):
                yield _from_bfloat16(values) if entry["dtype"] == "BF16" else values

    return ArrayRows(name, shape, dtype, read)


def _from_bfloat16(bits: Matrix) -> Matrix:
    """A bfloat16 is the upper half of a float32."""
    return (bits.astype(np.uint32) << 16).view(np.float32)
