"""A key for each row of input, under which its features are stored."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from shardscore.array_type import Array

KEY_BYTES = 16


def row_keys(rows: Array, salt: str | None = None) -> Array:
    """(rows, KEY_BYTES) uint8. With one `salt`, equal rows get equal keys in any type."""
    seed = xxhash.xxh3_64_intdigest(salt.encode()) if salt else 0
    contents = _texts(rows) if rows.dtype == object else _numbers(rows)
    digests = b"".join(xxhash.xxh3_128_digest(content, seed) for content in contents)
    return np.frombuffer(digests, np.uint8).reshape(len(rows), KEY_BYTES)


def as_strings(keys: Array) -> Array:
    """The keys in one dimension, where NumPy can sort and search them."""
    return np.ascontiguousarray(keys).view(f"S{KEY_BYTES}").reshape(-1)


def _texts(rows: Array) -> list[bytes]:
    return [str(text).encode(errors="surrogatepass") for text in rows[:, 0]]


def _numbers(rows: Array) -> Iterator[Any]:
    """A row that bytes can hold is hashed as bytes, which keeps pictures cheap."""
    with np.errstate(invalid="ignore"):
        as_bytes = np.ascontiguousarray(rows, np.uint8)
    fits = (
        np.ones(len(rows), np.bool_) if rows.dtype == np.uint8 else (as_bytes == rows).all(axis=1)
    )
    return (as_bytes[at] if fits[at] else rows[at].astype(np.float64) for at in range(len(rows)))
