"""Files that this host keeps for speed only, within SHARDSCORE_CACHE_GB."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, cast

import xxhash

from shardscore import settings


def cached_file(key: str, write: Callable[[BinaryIO], object] | None) -> Path | None:
    """The file kept under a key. If there is none, `write` makes it; without `write`, None."""
    target = cache_path(key)
    with suppress(FileNotFoundError):
        os.utime(target)
        return target
    if write is None:
        return None
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=target.parent, prefix="draft") as draft:
        write(cast(BinaryIO, draft.file))
        draft.flush()
        with suppress(FileExistsError):
            os.link(draft.name, target)
    _trim(target)
    return target


def cache_path(key: str) -> Path:
    return settings.cache_folder("files") / xxhash.xxh3_128_hexdigest(key.encode())


def _trim(newest: Path) -> None:
    """Evict the least recently used files. A process that has one mapped keeps its pages."""
    room = settings.number("SHARDSCORE_CACHE_GB", 20) * 1e9
    stats = []
    for path in newest.parent.iterdir():
        with suppress(FileNotFoundError):
            stats.append((path.stat(), path))
    for stat, path in sorted(stats, key=lambda entry: -entry[0].st_mtime):
        room -= stat.st_size
        in_use = path == newest or stat.st_mtime > time.time() - 5
        if room < 0 and not in_use:
            path.unlink(missing_ok=True)
