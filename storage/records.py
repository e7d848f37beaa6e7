"""Files that carry their own checksum, so that a truncated or altered one is never believed.

The checksum sits in the file's last `xxh3:` field and covers its path and every other byte,
which leaves JSON valid JSON and Parquet valid Parquet.
"""

import io
from collections.abc import Callable
from typing import Any, BinaryIO, Generic, TypeVar

import msgspec
import xxhash

from shardscore.errors import NewerFormatError
from shardscore.storage.store import FORMAT, Store

Record = TypeVar("Record")

_MARK = b"xxh3:"
_DIGITS = 16
BLANK_CHECKSUM = _MARK.decode() + "0" * _DIGITS


class _Envelope(msgspec.Struct, Generic[Record]):
    format: int
    record: Record
    checksum: str = BLANK_CHECKSUM


def _checksum(digest: xxhash.xxh3_64, end: bytes | bytearray) -> tuple[slice, bytes]:
    """The checksum of a file whose `digest` has met all but its `end`, and its place in that."""
    start = end.rfind(_MARK) + len(_MARK)
    digest.update(memoryview(end)[:start])
    digest.update(memoryview(end)[start + _DIGITS :])
    return slice(start, start + _DIGITS), digest.hexdigest().encode()


class SealedFile(io.RawIOBase):
    """Passes bytes on to a file, and keeps their checksum for the file's last part."""

    def __init__(self, path: str, file: BinaryIO) -> None:
        self._file = file
        self._digest = xxhash.xxh3_64(path.encode())

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self._digest.update(content)
        return self._file.write(content)

    def finish(self, end: bytes | memoryview) -> None:
        """`end` holds the blank checksum."""
        sealed = bytearray(end)
        place, digits = _checksum(self._digest, sealed)
        sealed[place] = digits
        self._file.write(sealed)


def read_sealed(store: Store, path: str) -> bytes:
    content = store.read(path)
    place, digits = _checksum(xxhash.xxh3_64(path.encode()), content)
    if content[place] != digits:
        raise store.damaged(path)
    return content


def encode_record(path: str, record: Any) -> bytes:
    content = io.BytesIO()
    SealedFile(path, content).finish(msgspec.json.encode(_Envelope(FORMAT, record)))
    return content.getvalue()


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
