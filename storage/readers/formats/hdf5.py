"""HDF5: its data sets by their paths, such as `x_train` or `train/x`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import h5py
import numpy as np

from shardscore.errors import InputError
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.formats import arrays
from shardscore.storage.readers.formats.arrays import Archive, ArrayRows
from shardscore.storage.readers.source import Matrix


@contextmanager
def _opened(file: InputFile) -> Iterator[Any]:
    with file.open() as stream, h5py.File(stream, "r") as root:
        try:
            yield root
        except (KeyError, RuntimeError, TypeError, ValueError) as error:  # A damaged file.
            raise OSError(error) from None


def hdf5_arrays(file: InputFile) -> Archive:
    keys: list[str] = []

    def visit(key: str, item: Any) -> None:
        if "pandas_type" in item.attrs:
            raise InputError(
                f"{file.name} is a pandas HDF store, which is not read. Convert it: "
                f"pandas.read_hdf({file.name!r}).to_parquet('data.parquet')"
            )
        if isinstance(item, h5py.Dataset) and item.shape:
            keys.append(key)

    with _opened(file) as root:
        root.visititems(visit)
    return {key: partial(_data_set, file, key) for key in keys}


def _data_set(file: InputFile, key: str) -> ArrayRows:
    name = f"{file.name} ({key})"
    with _opened(file) as root:
        data = root[key]
        if data.external or data.is_virtual:
            raise InputError(f"{name} keeps its values in other files. Save them in this one.")
        shape, is_text = data.shape, h5py.check_string_dtype(data.dtype) is not None
        dtype = np.dtype("S1") if is_text and data.dtype == object else data.dtype
        chunk_rows = data.chunks[0] if data.chunks else 1
    arrays.check_header(name, shape, dtype)

    def read(start: int, stop: int, rows: int) -> Iterator[Matrix]:
        # Several batches at once where a compressed chunk would otherwise be unpacked for each.
        step = rows * min(16, -(-chunk_rows // rows))
        with _opened(file) as root:
            for block in arrays.slices_of(root[key], start, stop, step):
                values = block.astype("S") if is_text else block
                yield from arrays.slices_of(values, 0, len(values), rows)

    return ArrayRows(name, shape, dtype, read)
