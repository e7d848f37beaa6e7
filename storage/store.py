"""The store: a folder or bucket of immutable files, whose one write is create-if-absent."""

import os
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import msgspec

from shardscore.errors import DamagedFileError, InputError, StoreError
from shardscore.settings import redact, store_location

FORMAT = 1

Location = str | os.PathLike[str] | None
Content = bytes | memoryview | Callable[[BinaryIO], object]
"""A file's bytes, or a function that writes them."""


class _Identity(msgspec.Struct):
    format: int
    id: str


class Store(ABC):
    """Paths are relative and use `/`. Reading a missing file raises FileNotFoundError."""

    location: str

    @abstractmethod
    def create(self, path: str, content: Content) -> bool:
        """Publish a whole file, or nothing. Return False if another writer came first."""

    @abstractmethod
    def read(self, path: str) -> bytes: ...

    @abstractmethod
    def local_file(self, path: str) -> Path:
        """A path on this machine that holds the file, for mapping or streaming."""

    @abstractmethod
    def exists(self, path: str) -> bool: ...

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

    def check_format(self) -> None:
        if self.exists("store.json"):
            self._identity()

    @cached_property
    def id(self) -> str:
        """The store's identity. The first use of a location makes it a store."""
        if not self.exists("store.json"):
            self.create("store.json", msgspec.json.encode(_Identity(FORMAT, secrets.token_hex(6))))
        return self._identity().id

    def _identity(self) -> _Identity:
        try:
            fields = msgspec.json.decode(self.read("store.json"), type=dict)
            if isinstance(fields.get("format"), int):
                require_format(fields["format"], f"The store {self.location}")
            return msgspec.convert(fields, _Identity)
        except msgspec.MsgspecError as error:
            raise DamagedFileError(
                f"{self.location}/store.json is damaged ({error}). Stop the workers and delete "
                "that file; the jobs in the store are not affected."
            ) from None


def require_format(version: int, what: str) -> None:
    if version > FORMAT:
        raise StoreError(
            f"{what} has format {version}, newer than the format {FORMAT} that this shardscore "
            "reads. Upgrade shardscore on this machine."
        )


def write_content(content: Content, file: BinaryIO) -> None:
    if callable(content):
        content(file)
    else:
        file.write(content)


class FolderStore(Store):
    def __init__(self, folder: str | Path) -> None:
        self.location = os.path.abspath(os.path.expanduser(folder))

    @contextmanager
    def _explained(self, action: str, path: str) -> Iterator[str]:
        try:
            yield f"{self.location}/{path}"
        except OSError as error:
            if action == "read" and isinstance(error, FileNotFoundError):
                raise
            raise StoreError(
                f"Cannot {action} {self.location}/{path}: {error.strerror or error}. The store "
                "must be a writable folder with free space, on a file system with hard links."
            ) from None

    def create(self, path: str, content: Content) -> bool:
        draft = f"{self.location}/drafts/{secrets.token_hex(8)}"
        with self._explained("write", path) as target:
            for folder in map(os.path.dirname, (draft, target)):
                if not os.path.isdir(folder):
                    os.makedirs(folder, exist_ok=True)
            try:
                with open(draft, "xb") as file:
                    write_content(content, file)
                    if file.tell():
                        file.flush()
                        os.fsync(file.fileno())
                os.link(draft, target)
            except FileExistsError:
                return False
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(draft)
        return True

    def read(self, path: str) -> bytes:
        with self._explained("read", path) as target, open(target, "rb", buffering=0) as file:
            return file.readall()

    def local_file(self, path: str) -> Path:
        with self._explained("read", path) as target:
            os.stat(target)
            return Path(target)

    def exists(self, path: str) -> bool:
        return os.path.exists(f"{self.location}/{path}")

    def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError), self._explained("read", folder) as target:
            return sorted(name for name in os.listdir(target) if not name.startswith("."))
        return []

    def files(self, folder: str) -> list[tuple[str, int, float]]:
        found = []
        for parent, _, names in os.walk(f"{self.location}/{folder}"):
            for name in names:
                with suppress(FileNotFoundError):
                    stat = os.stat(path := f"{parent}/{name}")
                    found.append((path[len(self.location) + 1 :], stat.st_size, stat.st_mtime))
        return found

    def delete(self, path: str) -> None:
        with self._explained("delete", path) as target, suppress(FileNotFoundError):
            os.unlink(target)

    def delete_folder(self, folder: str) -> None:
        shutil.rmtree(f"{self.location}/{folder}", ignore_errors=True)


def open_store(location: Location = None) -> Store:
    """Open a folder or an s3:// URL; by default, the one that the environment names."""
    location = store_location(location)
    store: Store
    if location.startswith("s3://"):
        from shardscore.storage.s3 import S3Store

        store = S3Store(location)
    elif "://" in location:
        raise InputError(f"The store must be a folder or an s3:// URL, not {redact(location)}.")
    else:
        store = FolderStore(location)
    store.check_format()
    return store
