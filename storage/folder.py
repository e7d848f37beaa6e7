"""A store in a folder, which several hosts may share over NFS."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardscore.errors import StoreError
from shardscore.storage.store import Content, Store, StoreUnavailableError

_OUTAGE_ERRORS = {errno.ETIMEDOUT, errno.ESTALE, errno.ENOTCONN, errno.EHOSTDOWN}
"""What a network file system says when its server is away."""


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
            if error.errno in _OUTAGE_ERRORS:
                raise StoreUnavailableError(
                    f"Cannot {action} {self.location}/{path}: {error.strerror}. The store is "
                    "unavailable. Check its file server and the mount, and try again."
                ) from None
            raise StoreError(
                f"Cannot {action} {self.location}/{path}: {error.strerror or error}. The store "
                "must be a writable folder with free space, on a file system with hard links."
            ) from None

    def _refresh(self, path: str) -> None:
        """Make an NFS client forget what it remembers of the names on the way to a path.

        It answers "found" and "not found" from memory for up to a minute. Opening a folder makes
        it ask the server whether that folder has changed (close-to-open consistency).
        """
        folder = self.location
        with suppress(OSError):
            for name in path.split("/"):
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
                folder += f"/{name}"

    @contextmanager
    def _draft(self, path: str, content: Content) -> Iterator[str]:
        """The content in a file of its own, safely on disk and ready to be given its name."""
        draft = f"{self.location}/drafts/{secrets.token_hex(8)}"
        for folder in map(os.path.dirname, (draft, f"{self.location}/{path}")):
            if not os.path.isdir(folder):
                os.makedirs(folder, exist_ok=True)
        try:
            with open(draft, "xb") as file:
                if callable(content):
                    content(file)
                else:
                    file.write(content)
                if file.tell():
                    file.flush()
                    os.fsync(file.fileno())
            yield draft
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)

    def create(self, path: str, content: Content) -> bool:
        with self._explained("write", path) as target, self._draft(path, content) as draft:
            try:
                os.link(draft, target)
            except FileExistsError:
                # NFS may repeat a link whose answer was lost, and then finds its own first one.
                return os.stat(draft).st_nlink > 1
        return True

    def replace(self, path: str, content: Content) -> None:
        with self._explained("write", path) as target, self._draft(path, content) as draft:
            os.replace(draft, target)

    def read(self, path: str) -> bytes:
        with self._explained("read", path) as target:
            if not os.path.exists(target):
                self._refresh(path)
            with open(target, "rb", buffering=0) as file:
                return file.readall()

    def local_file(self, path: str, is_good: Callable[[Path], bool] = lambda _: True) -> Path:
        self._refresh(path)
        with self._explained("read", path) as target:
            os.stat(target)
            if not is_good(Path(target)):
                raise self.damaged(path)
            return Path(target)

    def size(self, path: str) -> int | None:
        self._refresh(path)
        with suppress(FileNotFoundError), self._explained("read", path) as target:
            return os.stat(target).st_size
        return None

    def names(self, folder: str) -> list[str]:
        self._refresh(folder)
        with suppress(FileNotFoundError), self._explained("read", folder) as target:
            return sorted(name for name in os.listdir(target) if not name.startswith("."))
        return []

    def files(self, folder: str) -> list[tuple[str, int, float]]:
        self._refresh(folder)
        found = []
        for parent, _, names in os.walk(f"{self.location}/{folder}"):
            for name in names:
                with suppress(FileNotFoundError):
                    stat = os.stat(path := f"{parent}/{name}")
                    found.append((path[len(self.location) + 1 :], stat.st_size, stat.st_mtime))
        return found

    def delete(self, path: str) -> None:
        self._refresh(path)
        with self._explained("delete", path) as target, suppress(FileNotFoundError):
            os.unlink(target)

    def delete_folder(self, folder: str) -> None:
        self._refresh(folder)
        shutil.rmtree(f"{self.location}/{folder}", ignore_errors=True)
