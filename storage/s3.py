"""A store in an S3 bucket. Credentials, region and endpoint come from the AWS_* variables."""

import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import BinaryIO

from shardscore import settings
from shardscore.errors import InputError, StoreError
from shardscore.storage.host_cache import cache_path, cached_file
from shardscore.storage.store import Content, Store, write_content

try:
    import obstore
    from obstore.exceptions import AlreadyExistsError, BaseError
except ImportError:
    raise InputError("s3:// needs the s3 extra: pip install '.[s3]' in the checkout.") from None

_SINGLE_PUT_BYTES = 2**27


class S3Store(Store):
    def __init__(self, url: str) -> None:
        if "@" in url.split("/")[2]:
            raise InputError(
                f"{settings.redact(url)} holds credentials. "
                "Put them in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
            )
        self.location = url.rstrip("/")
        bucket, _, prefix = self.location.removeprefix("s3://").partition("/")
        names = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
        with self._explained("open", ""):
            self._bucket = obstore.store.S3Store(
                bucket,
                prefix=prefix or None,
                client_options={
                    "allow_http": any(os.getenv(name, "").startswith("http:") for name in names),
                    "timeout": timedelta(minutes=30),
                },
                retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=30)},
            )

    @contextmanager
    def _explained(self, action: str, path: str) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError, ValueError) as error:
            if action == "read" and isinstance(error, FileNotFoundError):
                raise
            cause = settings.redact(str(error).partition("\n")[0])
            raise StoreError(
                f"Cannot {action} {self.location}/{path}: {cause}. Check the bucket's name, and "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL."
            ) from None

    def mark_current_format(self) -> None:
        self.create("probe", b"probe")
        if self.create("probe", b"probe"):
            raise StoreError(
                f"{self.location} overwrites files despite If-None-Match, so rows could be counted "
                "twice. Use a server with conditional writes, or a shared folder."
            )
        super().mark_current_format()

    def create(self, path: str, content: Content) -> bool:
        with self._explained("write", path):
            if not callable(content):
                return self._put_if_absent(path, bytes(content))
            with tempfile.TemporaryFile() as file:
                write_content(content, file)
                size = file.tell()
                file.seek(0)
                if size <= _SINGLE_PUT_BYTES:
                    return self._put_if_absent(path, file.read())
                # A multipart upload cannot be conditional here. Only arrays and outputs are this
                # large, and all their writers write the same rows.
                if self.exists(path):
                    return False
                self._bucket.put(path, file, chunk_size=max(2**23, size // 9000))
                return True

    def replace(self, path: str, content: Content) -> None:
        with self._explained("write", path), tempfile.TemporaryFile() as file:
            write_content(content, file)
            file.seek(0)
            self._bucket.put(path, file)

    def _put_if_absent(self, path: str, content: bytes) -> bool:
        for _ in range(8):
            try:
                self._bucket.put(path, content, mode="create", use_multipart=False)
                return True
            except AlreadyExistsError:
                if self.exists(path):
                    return False
                time.sleep(random.uniform(0.05, 0.3))  # A 409: the rival write has not landed.
        raise OSError("other writers keep conflicting with this one")

    def read(self, path: str) -> bytes:
        with self._explained("read", path):
            return bytes(self._bucket.get(path).bytes())

    def download(self, path: str, file: BinaryIO) -> None:
        with self._explained("read", path):
            for chunk in self._bucket.get(path).stream():
                file.write(chunk)
            file.flush()

    def local_file(self, path: str, is_good: Callable[[Path], bool] = lambda _: True) -> Path:
        for _ in range(2):
            copy = cached_file(f"{self.location}/{path}", lambda file: self.download(path, file))
            assert copy
            if is_good(copy):
                return copy
            copy.unlink(missing_ok=True)
        raise self.damaged(path)

    def exists(self, path: str) -> bool:
        with suppress(FileNotFoundError), self._explained("read", path):
            self._bucket.head(path)
            return True
        return False

    def names(self, folder: str) -> list[str]:
        with self._explained("list", folder):
            listing = self._bucket.list_with_delimiter(folder)
        paths = [*listing["common_prefixes"], *(entry["path"] for entry in listing["objects"])]
        return sorted(path.rpartition("/")[2] for path in paths)

    def files(self, folder: str) -> list[tuple[str, int, float]]:
        with self._explained("list", folder):
            entries = self._bucket.list(folder or None).collect()
        return [(e["path"], e["size"], e["last_modified"].timestamp()) for e in entries]

    def delete(self, path: str) -> None:
        with self._explained("delete", path), suppress(FileNotFoundError):
            cache_path(f"{self.location}/{path}").unlink(missing_ok=True)
            self._bucket.delete(path)

    def delete_folder(self, folder: str) -> None:
        if paths := [path for path, _, _ in self.files(folder)]:
            with self._explained("delete", folder):
                self._bucket.delete(paths)
