"""Overlapping the waits of a stream of work, such as for the disk, with the work itself."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, count, islice
from typing import TypeVar

import pyarrow as pa

Item = TypeVar("Item")
Out = TypeVar("Out")

REMOTE_THREADS = 16
"""For small files on S3, where the time goes on waiting."""


def map_ahead(
    function: Callable[[Item], Out], items: Iterable[Item], threads: int = 2
) -> Iterator[Out]:
    """`map` on threads, in order. Each thread is at most one item ahead of the caller."""
    rest = iter(items)
    first = deque(islice(rest, 2))
    if len(first) < 2:
        yield from map(function, first)
        return
    pending: deque[Future[Out]] = deque()
    with ThreadPoolExecutor(threads, thread_name_prefix="shardscore-ahead") as pool:
        for item in chain((first.popleft() for _ in range(2)), rest):
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def reading_threads() -> int:
    """Each thread holds a batch, so their number also bounds memory."""
    return min(int(pa.cpu_count()), 16)


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, each made on another thread while the one before it is used."""
    for item in map_ahead(lambda _: next(items, None), count(), threads=1):
        if item is None:
            return
        yield item
