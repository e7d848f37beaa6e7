"""HDF5: its data sets by their paths, such as `x_train` or `train/x`."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import h5py
import numpy as np

from shardscore.errors import InputError
from shardscore.storage.readers.files import InputFile
from shardscore.storage.readers.formats import arrays
from shardscore.storage.readers.formats.arrays import Archive, ArrayRows
from shardscore.storage.readers.source import Matrix

_MOST_ARRAYS = 100_000  # Links can multiply a few arrays without end.


@contextmanager
def _opened(file: InputFile) -> Iterator[Any]:
    with file.open() as stream, h5py.File(stream, "r") as root:
        try:
            yield root
        except (KeyError, RuntimeError, TypeError, ValueError) as error:  # A damaged file.
            raise OSError(error) from None


def hdf5_arrays(file: InputFile) -> Archive:
    def keys(group: Any, prefix: str, above: list[Any]) -> Iterator[str]:
        """Links count as what they lead to. One to another file is refused when it is wanted."""
        for name in group:
            if isinstance(group.get(name, getlink=True), h5py.ExternalLink):
                yield prefix + name
            elif "pandas_type" in getattr(item := group.get(name), "attrs", ()):
                raise InputError(
                    f"{file.name} is a pandas HDF store, which is not read. Convert it: "
                    f"pandas.read_hdf({file.name!r}).to_parquet('data.parquet')"
                )
            elif isinstance(item, h5py.Group) and item not in above:
                yield from keys(item, f"{prefix}{name}/", [*above, item])
            elif isinstance(item, h5py.Dataset) and item.shape:
                yield prefix + name

    with _opened(file) as root:
        found = islice(keys(root, "", [root]), _MOST_ARRAYS)
        return {key: partial(_data_set, file, key) for key in found}


def _data_set(file: InputFile, key: str) -> ArrayRows:
    name = f"{file.name} ({key})"
    with _opened(file) as root:
        is_elsewhere = isinstance(root.get(key, getlink=True), h5py.ExternalLink)
        if is_elsewhere or (data := root[key]).external or data.is_virtual:
            raise InputError(f"{name} keeps its values in other files. Save them in this one.")
        shape = data.shape
        is_text = h5py.check_string_dtype(data.dtype) is not None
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
