"""Reading ahead of the consumer, on other cores."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

Item = TypeVar("Item")

REMOTE_THREADS = 16
"""For small files on S3, where the time goes on waiting."""


def reading_threads() -> int:
    """Each thread holds a batch, so their number also bounds memory."""
    return min(int(pa.cpu_count()), 16)


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """The same items, each made on another thread while the one before it is used."""
    with ThreadPoolExecutor(1, thread_name_prefix="shardscore-read") as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
