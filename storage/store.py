"""What every store offers: whole files, published atomically, where the first writer wins."""

import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import msgspec

from shardscore.errors import DamagedFileError, NewerFormatError, StoreError

FORMAT = 3

Location = str | os.PathLike[str] | None
Content = bytes | memoryview | Callable[[BinaryIO], object]
"""A file's bytes, or a function that writes them."""

_IDENTITY_PATH = "store.json"


class StoreUnavailableError(StoreError):
    """The store does not answer, or says that it is overloaded. Trying again later may help."""


class _Identity(msgspec.Struct):
    format: int
    id: str


class Store(ABC):
    """Paths are relative and use `/`. Reading a missing file raises FileNotFoundError.

    Every method sees what any host wrote or deleted before the call began.
    """

    location: str

    @abstractmethod
    def create(self, path: str, content: Content) -> bool:
        """Publish a whole file, or nothing. Return False if another writer came first."""

    @abstractmethod
    def replace(self, path: str, content: Content) -> None:
        """Publish a whole file over any that is there. Readers see the old one or the new one."""

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def local_file(self, path: str, is_good: Callable[[Path], bool] = lambda _: True) -> Path:
        """A path on this machine that holds the file's present version, for mapping or streaming.

        A cached copy that fails `is_good` is fetched again, so DamagedFileError means that the
        store's own file fails it.
        """

    @abstractmethod
    def size(self, path: str) -> int | None:
        """A file's length in bytes, or None if there is no such file."""

    def exists(self, path: str) -> bool:
        return self.size(path) is not None

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """The files and folders directly in a folder, sorted."""

    @abstractmethod
    def files(self, folder: str) -> list[tuple[str, int, float]]:
        """The path, size and time of writing of each file at any depth under a folder."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove a file if it is there."""

    @abstractmethod
    def delete_folder(self, folder: str) -> None: ...

    def damaged(self, path: str, how: str = "truncated or altered") -> DamagedFileError:
        return DamagedFileError(f"{self.location}/{path} is damaged: it is {how}.")

    def check_format(self) -> None:
        """Refuse a store that a newer release has written to."""
        self._read_identity()

    @property
    def format(self) -> int:
        """The format that the store is marked with, or the current one if there is no store yet."""
        identity = self._read_identity()
        return identity.format if identity else FORMAT

    @cached_property
    def id(self) -> str:
        """The store's identity. Asking for it writes only where there is no store yet."""
        while not (identity := self._read_identity()):
            self.mark_current_format()
        return identity.id

    def mark_current_format(self) -> None:
        """Create the store, or mark an older one as current. Rivals all end with the same id."""
        identity = self._read_identity()
        if identity is None:
            new = _Identity(FORMAT, secrets.token_hex(6))
            if self.create(_IDENTITY_PATH, msgspec.json.encode(new)):
                return
            identity = self._read_identity()
        if identity and identity.format < FORMAT:
            self.replace(_IDENTITY_PATH, msgspec.json.encode(_Identity(FORMAT, identity.id)))

    def _read_identity(self) -> _Identity | None:
        try:
            fields = msgspec.json.decode(self.read(_IDENTITY_PATH), type=dict)
            if isinstance(fields.get("format"), int):
                require_format(fields["format"], f"The store {self.location}")
            return msgspec.convert(fields, _Identity)
        except FileNotFoundError:
            return None
        except msgspec.MsgspecError as error:
            raise DamagedFileError(
                f"{self.location}/{_IDENTITY_PATH} is damaged ({error}). Stop the workers and "
                "delete that file; the jobs in the store are not affected."
            ) from None


def require_format(version: int, what: str) -> None:
    if version > FORMAT:
        raise NewerFormatError(
            f"{what} has format {version}, newer than the format {FORMAT} that this shardscore "
            "reads. Upgrade shardscore on this machine."
        )
