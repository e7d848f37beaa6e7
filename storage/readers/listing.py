"""From what the user typed to the files that it means, each of them once."""

import glob
import os
import re
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from shardscore.errors import InputError
from shardscore.settings import redact
from shardscore.storage.readers import folders
from shardscore.storage.readers.files import (
    InputFile,
    bucket_and_key,
    file_at,
    is_hidden,
    is_remote,
    unreadable,
)
from shardscore.storage.readers.pictures import is_picture_name
from shardscore.storage.readers.source import Request
from shardscore.storage.schema import FileVersion

_DATA_NAME = re.compile(
    r"(\.(parquet|pq|arrow|feather|ipc|jsonl?|ndjson|csv|tsv|npy|npz|idx|h5|hdf5|safetensors)"
    r"|ubyte|^[^.]*\d[^.]*)(\.(gz|bz2|xz|zst|zip))?$",
    re.IGNORECASE,
)
_NOT_UTF_8 = re.compile("[\udc80-\udcff]")
_MOST_NOTES = 20


class Listing(NamedTuple):
    files: list[InputFile]
    """In natural order: 2 comes before 10."""
    left_out: list[str]


class _Pattern:
    """A folder, and the glob that picks from it. A folder that matches stands for all it holds."""

    def __init__(self, text: str) -> None:
        from wcmatch import glob as matching

        parts = text.split("/")
        fixed = len(parts)
        if not os.path.isdir(text):
            fixed = next((at for at, part in enumerate(parts) if glob.has_magic(part)), fixed)
        self.root = "/".join(parts[:fixed]) or ("/" if text.startswith("/") else "")
        wild = [part for part in parts[fixed:] if part] or ["**"]
        whole = "/".join(wild)
        flags = matching.GLOBSTAR | matching.DOTGLOB
        steps = ["/".join(wild[:end]) for end in range(1, len(wild) + 1)]
        self.matches = matching.compile(whole, flags=flags).match
        self.covers = matching.compile([whole, f"{whole}/**"], flags=flags).match
        self.leads_to_match = matching.compile([*steps, f"{whole}/**"], flags=flags).match
        self._last = wild[-1]

    def names_type(self, path: str) -> bool:
        return not self._last.endswith("*") and self.matches(path)

    def names_file(self, path: str) -> bool:
        return path.endswith(self._last) and self.matches(path)


def list_files(text: str, request: Request) -> Listing:
    """The files that a path, folder, glob or s3:// URL means."""
    if not text or ("://" in text and not is_remote(text)):
        raise InputError(
            f"Cannot read {redact(text) or 'an empty path'}: use a local path or an s3:// URL."
        )
    text = os.path.expanduser(text)
    if file := file_at(text):
        return Listing([file], [])
    pattern = _Pattern(text)
    tree = _tree(pattern)
    paths = [path for path in tree.paths if _is_visible(path) and pattern.covers(path)]
    unnamed = [path for path in paths if not pattern.names_file(path)]
    reasons = folders.not_input(tree, unnamed, request.role)
    reasons |= _deleted_by_a_log_above(pattern.root, unnamed)
    paths = [path for path in paths if path not in reasons]
    chosen = _data_among(paths, pattern, request)
    for path in set(paths) - set(chosen):
        reasons[path] = "a picture beside other data" if is_picture_name(path) else "not data"
    if chosen and not is_picture_name(chosen[0]) and "splits" not in request.accept:
        reasons |= folders.other_splits(pattern.root, chosen, request.role)
    files: dict[str, InputFile] = {}
    for path in (path for path in chosen if path not in reasons):
        if (first := files.get(real_path := tree.real_path(path))) is None:
            files[real_path] = tree.file(path)
        else:
            reasons[path] = f"the same file as {first.relative_path}"
    if not files:
        raise InputError(f"No such file, or no data files in it: {text}. Check the path.")
    if odd := next((file for file in files.values() if _NOT_UTF_8.search(file.name)), None):
        raise InputError(
            f"The name {odd.name!a} is not UTF-8, so no report can hold it. Rename it."
        )
    notes = tree.notes + [f"file {path} ({why})" for path, why in sorted(reasons.items())]
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"{len(notes) - _MOST_NOTES:,} more files"]
    return Listing(_in_natural_order(files.values()), [_NOT_UTF_8.sub("?", n) for n in notes])


def _tree(pattern: _Pattern) -> folders.Tree:
    return _RemoteTree(pattern) if is_remote(pattern.root) else _LocalTree(pattern)


def _deleted_by_a_log_above(root: str, paths: list[str]) -> dict[str, str]:
    """A `key=value` folder may be a partition of a Delta table."""
    table = root.rstrip("/") if is_remote(root) else os.path.realpath(root)
    partition = ""
    while "=" in os.path.basename(table):
        table, name = os.path.split(table)
        partition = f"{name}/{partition}"
        if (log := _tree(_Pattern(f"{table}/_delta_log"))).paths:
            live = folders.live_files(log, "", table)
            return {path: folders.DELETED for path in paths if partition + path not in live}
    return {}


def _is_visible(path: str) -> bool:
    if not is_hidden(path):
        return True
    folder, _, name = path.rpartition("/")
    from_camera = name.startswith("_") and is_picture_name(name)  # Such as _DSC0001.JPG.
    return from_camera and not is_hidden(folder)


def _data_among(paths: list[str], pattern: _Pattern, request: Request) -> list[str]:
    """The tables and arrays, or else the pictures, or else every file."""
    pictures, data = [], []
    for path in paths:
        if is_picture_name(path):
            pictures.append(path)
        elif _DATA_NAME.search(os.path.basename(path)) or pattern.names_type(path):
            data.append(path)
    if len(pictures) <= len(data):
        return data or paths
    if not data or request.separate_labels:
        return pictures
    in_classes = len({os.path.dirname(path) for path in pictures}) > 1
    if in_classes and not os.path.basename(data[0]).startswith("metadata."):
        every_picture = os.path.join(pattern.root, "**", "*" + os.path.splitext(pictures[0])[1])
        raise InputError(
            f"{pattern.root} holds both folders of pictures and {data[0]}. Name the ones to read, "
            f"as in '{every_picture}' or {os.path.join(pattern.root, data[0])}."
        )
    return data


def _in_natural_order(files: Iterable[InputFile]) -> list[InputFile]:
    from natsort import natsorted

    by_name = {file.name: file for file in files}
    return [by_name[name] for name in natsorted(sorted(by_name))]


class _LocalTree(folders.Tree):
    """The files under a folder. Links come last, so that a file is known by its own name."""

    def __init__(self, pattern: _Pattern) -> None:
        super().__init__(pattern.root)
        self._pattern = pattern
        self._real_paths: dict[str, str] = {}
        self._links: deque[tuple[str, tuple[str, ...]]] = deque()
        self._read_whole: set[str] = set()
        if os.path.isdir(self.root or "."):
            self._walk("", (os.path.realpath(self.root),))
        while self._links:
            self._follow(*self._links.popleft())
        self.paths = dict.fromkeys(self._real_paths)

    def _walk(self, folder: str, trail: tuple[str, ...]) -> None:
        """`trail` has the real paths of the folder and of those that led to it."""
        if self._pattern.covers(folder or "any/folder"):
            self._read_whole.add(trail[-1])
        try:
            with os.scandir(os.path.join(self.root, folder) or ".") as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError as error:
            raise unreadable(os.path.join(self.root, folder), error) from None
        prefix = os.path.join(folder, "")
        real_prefix = os.path.join(trail[-1], "")
        for entry in entries:
            path, real_path = prefix + entry.name, real_prefix + entry.name
            if entry.is_symlink():
                self._links.append((path, trail))
            elif not entry.is_dir():
                self._real_paths[path] = real_path
            elif self._may_enter(path):
                self._walk(path, (*trail, real_path))

    def _may_enter(self, path: str) -> bool:
        name = os.path.basename(path)
        if name in folders.LOG_FOLDERS:
            return True
        if name == "lost+found" or not self._pattern.leads_to_match(path):
            return False
        if name.startswith("_") and is_hidden(name):
            self.notes.append(f"folder {path} (its name starts with _)")
        return not is_hidden(name)

    def _follow(self, path: str, trail: tuple[str, ...]) -> None:
        link = os.path.join(self.root, path)
        target = os.path.realpath(link)
        if not os.path.exists(link):
            if _is_visible(path) and self._pattern.leads_to_match(path):
                raise InputError(
                    f"Cannot read {link}: it is a link to {os.readlink(link)}, which cannot be "
                    "reached. Mend the link, or remove it."
                )
        elif not os.path.isdir(target):
            self._real_paths[path] = target
        elif self._may_enter(path):
            leads_back = any(os.path.commonpath([target, above]) == target for above in trail)
            if leads_back or target in self._read_whole:
                self.notes.append(f"link {path} (it leads to files that are read already)")
            else:
                self._walk(path, (*trail, target))

    def real_path(self, path: str) -> str:
        return self._real_paths[path]

    def file(self, path: str) -> InputFile:
        name = os.path.join(self.root, path)
        if (file := file_at(name, self.root)) is None:
            raise InputError(f"{name} was removed while its folder was listed. Run the job again.")
        return file


class _RemoteTree(folders.Tree):
    def __init__(self, pattern: _Pattern) -> None:
        super().__init__(pattern.root.rstrip("/"))
        bucket, folder = bucket_and_key(self.root)
        self._objects = {
            found.path.removeprefix(folder).lstrip("/"): found for found in bucket.listing(folder)
        }
        # Consoles and Hadoop stand for a folder with an empty object of its name.
        parents = {os.path.dirname(path) for path in self._objects}
        self.paths = dict.fromkeys(
            path for path, found in self._objects.items() if found.size or path not in parents
        )

    def real_path(self, path: str) -> str:
        return path

    def file(self, path: str) -> InputFile:
        found = self._objects[path]
        return InputFile(FileVersion(f"{self.root}/{path}", found.size, found.etag), self.root)
