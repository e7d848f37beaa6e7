"""From what the user typed to the files that it means."""

import glob
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from lzma import LZMAError
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import unquote

import pyarrow as pa

from shardscore.errors import InputError
from shardscore.settings import redact

_DATA_NAME = re.compile(
    r"(\.(parquet|pq|arrow|feather|ipc|jsonl?|ndjson|csv|tsv|npy|npz|idx)|ubyte|^[^.]*\d[^.]*)"
    r"(\.(gz|bz2|xz|zst|zip))?$",
    re.IGNORECASE,
)
_COMPRESSED = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")
_UNREADABLE = (OSError, EOFError, pa.ArrowException, zipfile.BadZipFile, zlib.error, LZMAError)


@dataclass(frozen=True)
class InputFile:
    name: str
    path: str
    partitions: dict[str, str | None]
    """The columns that the file's `key=value` folders stand for."""

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # The decompressors share no base class.
            library = type(error).__module__
            if not isinstance(error, _UNREADABLE) and not re.search(
                "igzip|isal|zstd|zlib", library
            ):
                raise
            cause = str(getattr(error, "strerror", None) or error).partition("\n")[0].rstrip(".")
            raise InputError(
                f"Cannot read {self.name}: {cause}. If it is incomplete, copy or export it again."
            ) from None

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The file's bytes, decompressed. A zip archive stands for the one table in it."""
        with self.explained(), ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(open(self.path, "rb"))
            magic = file.read(6)
            file.seek(0)
            if magic.startswith(_COMPRESSED):
                from xopen import xopen

                file = stack.enter_context(xopen(file, "rb", threads=0))
            elif magic.startswith(b"PK\x03\x04") and not self.is_npz():
                archive = stack.enter_context(zipfile.ZipFile(file))
                members = [name for name in archive.namelist() if _visible(name)]
                if len(members) != 1:
                    raise InputError(
                        f"{self.name} is a workbook or an archive of several files. "
                        "Save the sheet as CSV, or unpack the archive and name one file."
                    )
                file = stack.enter_context(archive.open(members[0]))
            yield file

    def is_npz(self) -> bool:
        with self.explained(), open(self.path, "rb") as file:
            if file.read(4) != b"PK\x03\x04":
                return False
            return all(name.endswith(".npy") for name in zipfile.ZipFile(file).namelist())


@dataclass(frozen=True)
class Listing:
    root: str
    paths: list[str]
    left_out: list[str]

    @contextmanager
    def fetch(self, path: str) -> Iterator[InputFile]:
        name = os.path.join(self.root, path)
        pairs = (part.split("=", 1) for part in path.split("/")[:-1] if "=" in part)
        partitions = {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, value in pairs
        }
        if not name.startswith("s3://"):
            yield InputFile(name, name, partitions)
            return
        from shardscore.storage.s3 import S3Store

        with tempfile.NamedTemporaryFile() as copy:
            S3Store(self.root).download(path, copy.file)  # type: ignore[arg-type]
            yield InputFile(name, copy.name, partitions)


def list_files(pattern: str) -> Listing:
    """The files that a path, folder or glob means, with numbers in their names in order."""
    remote = pattern.startswith("s3://")
    if "://" in pattern and not remote:
        raise InputError(f"Cannot read {redact(pattern)}: use a local path or an s3:// URL.")
    pattern = os.path.expanduser(pattern)
    if not remote and os.path.isfile(pattern):
        return _one(pattern)
    parts = pattern.split("/")
    wild = [] if os.path.isdir(pattern) else [i for i, p in enumerate(parts) if glob.has_magic(p)]
    cut = wild[0] if wild else len(parts)
    root, rest = "/".join(parts[:cut]) or "/" * pattern.startswith("/"), "/".join(parts[cut:])
    if remote:
        from shardscore.storage.s3 import S3Store

        parent, _, name = pattern.rpartition("/")
        if not wild and name and parent != "s3:/" and S3Store(parent).exists(name):
            return _one(pattern)
        paths = [path for path, _, _ in S3Store(root).files("")]
        matched = {path for path in paths if rest and _matches(path, rest)}
        inside = [p for p in paths if not rest or any(_matches(str(f), rest) for f in _folders(p))]
    else:
        if os.path.exists(pattern) and not os.path.isdir(pattern):
            raise InputError(f"{pattern} is not a regular file. Save the data to a file first.")
        found = glob.glob(rest, root_dir=root or ".", recursive=True) if rest else [""]
        matched = {path for path in found if os.path.isfile(os.path.join(root, path))}
        inside = [
            os.path.relpath(os.path.join(folder, name), root or ".")
            for start in set(found) - matched
            for folder, _, names in os.walk(os.path.join(root, start), followlinks=True)
            for name in names
        ]
    visible = {path for path in (*matched, *inside) if _visible(path)}
    data = {path for path in visible if _DATA_NAME.search(os.path.basename(path))}
    data = (data | {path for path in visible & matched if not rest.endswith("*")}) or visible
    if not data:
        raise InputError(f"No such file, or no data files in it: {pattern}. Check the path.")
    skipped = [f"file {path} (not data)" for path in sorted(visible - data)[:20]]
    return Listing(root, sorted(data, key=_natural_order), skipped)


def _one(path: str) -> Listing:
    folder, name = os.path.split(path)
    return Listing(folder, [name], [])


def _folders(path: str) -> list[PurePosixPath]:
    return list(PurePosixPath(path).parents)[:-1]


def _matches(path: str, pattern: str) -> bool:
    def match(parts: list[str], wanted: list[str]) -> bool:
        if wanted[:1] == ["**"]:
            return any(match(parts[skip:], wanted[1:]) for skip in range(len(parts) + 1))
        if not parts or not wanted:
            return parts == wanted
        return fnmatchcase(parts[0], wanted[0]) and match(parts[1:], wanted[1:])

    return match(path.split("/"), pattern.rstrip("/").split("/"))


def _visible(path: str) -> bool:
    """False for folders, hidden files and markers such as Spark's _SUCCESS."""
    hidden = any(part[0] in "._" and "=" not in part for part in Path(path).parts)
    return not hidden and not path.endswith("/")


def _natural_order(path: str) -> tuple[list[str | int], str]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", path))], path
