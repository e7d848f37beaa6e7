"""Files that carry their own checksum, so that a truncated or altered one is never believed.

The checksum sits in the file's last `xxh3:` field and covers its path and every other byte,
which leaves JSON valid JSON and Parquet valid Parquet.
"""

from typing import Any, Generic, TypeVar

import msgspec
import xxhash

from shardscore.errors import DamagedFileError
from shardscore.storage.store import FORMAT, Store, require_format

Record = TypeVar("Record")

_MARK, _DIGITS = b"xxh3:", 16
BLANK_CHECKSUM = _MARK.decode() + "0" * _DIGITS


class _Envelope(msgspec.Struct, Generic[Record]):
    format: int
    record: Record
    checksum: str = BLANK_CHECKSUM


def _checksum(path: str, content: bytes | bytearray) -> tuple[slice, bytes]:
    start = content.rfind(_MARK) + len(_MARK)
    digest = xxhash.xxh3_64(path.encode())
    digest.update(memoryview(content)[:start])
    digest.update(memoryview(content)[start + _DIGITS :])
    return slice(start, start + _DIGITS), digest.hexdigest().encode()


def write_sealed(store: Store, path: str, content: bytes | memoryview) -> bool:
    sealed = bytearray(content)
    place, digits = _checksum(path, sealed)
    sealed[place] = digits
    return store.create(path, memoryview(sealed))


def damaged(store: Store, path: str, how: str = "truncated or altered") -> DamagedFileError:
    return DamagedFileError(f"{store.location}/{path} is damaged: it is {how}.")


def read_sealed(store: Store, path: str) -> bytes:
    content = store.read(path)
    place, digits = _checksum(path, content)
    if content[place] != digits:
        raise damaged(store, path)
    return content


def write_record(store: Store, path: str, record: Any) -> bool:
    return write_sealed(store, path, msgspec.json.encode(_Envelope(FORMAT, record)))


def read_record(store: Store, path: str, kind: type[Record]) -> Record | None:
    """The record at a path, or None if there is none."""
    try:
        envelope = msgspec.json.decode(read_sealed(store, path), type=_Envelope[msgspec.Raw])
    except FileNotFoundError:
        return None
    require_format(envelope.format, f"{store.location}/{path}")
    return msgspec.json.decode(envelope.record, type=kind)
