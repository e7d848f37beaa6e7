"""The limits on processor time and memory that Linux's control groups put on this process."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


class Limit(NamedTuple):
    group: str
    """The same for all the processes that share this limit, from inside any container."""
    amount: int


def _groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's group and of those above it, in either version's layout."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers == "":  # Version 2 has one tree for all controllers.
                mount = root / "sys/fs/cgroup"
            elif controller in controllers.split(","):
                mount = root / "sys/fs/cgroup" / controller
            else:
                continue
            own = Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _numbers(group: Path, *files: str) -> list[int]:
    """The numbers in some of a group's files, or none if they set no limit (`max` or -1)."""
    with suppress(OSError):
        words = [word for file in files for word in (group / file).read_text().split()]
        if all(word.isdigit() for word in words):
            return [int(word) for word in words]
    return []


def _limit(group: Path, amount: int) -> Limit:
    # Every container sees its own group at the same path, but the inodes are the host's.
    stat = group.stat()
    return Limit(f"{stat.st_dev}-{stat.st_ino}", amount)


def core_limits(root: Path = Path("/")) -> Iterator[Limit]:
    for group in _groups(root, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            if numbers := _numbers(group, *files):
                quota, period = numbers
                yield _limit(group, math.ceil(quota / period))


def memory_limits(root: Path = Path("/")) -> Iterator[Limit]:
    for group in _groups(root, "memory"):
        for file in ("memory.max", "memory.limit_in_bytes"):
            if numbers := _numbers(group, file):
                yield _limit(group, numbers[0])
