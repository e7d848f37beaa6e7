"""Files that carry their own checksum, so that a truncated or altered one is never believed.

The checksum sits in the file's last `xxh3:` field and covers its path and every other byte,
which leaves JSON valid JSON and Parquet valid Parquet.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
import xxhash

from shardscore.errors import NewerFormatError
from shardscore.storage.store import FORMAT, Store

Record = TypeVar("Record")

_MARK, _DIGITS = b"xxh3:", 16
BLANK_CHECKSUM = _MARK.decode() + "0" * _DIGITS
_NOTHING = memoryview(b"")


class _Envelope(msgspec.Struct, Generic[Record]):
    format: int
    record: Record
    checksum: str = BLANK_CHECKSUM


def _checksum(path: str, body: memoryview, end: bytes | bytearray) -> tuple[slice, bytes]:
    """The checksum of a file made of `body` and `end`, and its place in `end`."""
    start = end.rfind(_MARK) + len(_MARK)
    digest = xxhash.xxh3_64(path.encode())
    for part in (body, memoryview(end)[:start], memoryview(end)[start + _DIGITS :]):
        digest.update(part)
    return slice(start, start + _DIGITS), digest.hexdigest().encode()


def _sealed(path: str, body: memoryview, end: bytes | memoryview) -> bytearray:
    sealed = bytearray(end)
    place, digits = _checksum(path, body, sealed)
    sealed[place] = digits
    return sealed


def write_sealed(store: Store, path: str, body: memoryview, end: bytes | memoryview) -> bool:
    """`end` holds the blank checksum. `body` may be large, and is not copied."""
    parts = body, _sealed(path, body, end)
    return store.create(path, lambda file: file.writelines(parts))


def read_sealed(store: Store, path: str) -> bytes:
    content = store.read(path)
    place, digits = _checksum(path, _NOTHING, content)
    if content[place] != digits:
        raise store.damaged(path)
    return content


def encode_record(path: str, record: Any) -> memoryview:
    return memoryview(_sealed(path, _NOTHING, msgspec.json.encode(_Envelope(FORMAT, record))))


def write_record(store: Store, path: str, record: Any) -> bool:
    return store.create(path, encode_record(path, record))


def read_record(
    store: Store, path: str, kind: type[Record], upgrade: Callable[[Any], Any] | None = None
) -> Record | None:
    """The record at a path, or None if there is none. `upgrade` gets an older format's fields."""
    try:
        envelope = msgspec.json.decode(read_sealed(store, path), type=_Envelope[msgspec.Raw])
        cause = f"it has format {envelope.format}"
        if envelope.format < FORMAT and upgrade:
            return msgspec.convert(upgrade(msgspec.json.decode(envelope.record)), kind)
        if envelope.format <= FORMAT:
            return msgspec.json.decode(envelope.record, type=kind)
    except FileNotFoundError:
        return None
    except msgspec.ValidationError as error:  # It passed its checksum, so this is how it was meant.
        cause = str(error).replace("`", "")
    raise NewerFormatError(
        f"{store.location}/{path} was written by a newer shardscore ({cause}). "
        "Upgrade shardscore on this machine."
    )
