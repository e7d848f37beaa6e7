"""Overlapping the waits of a stream of work, such as for the disk, with the work itself."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

Item = TypeVar("Item")
Out = TypeVar("Out")


def map_ahead(
    function: Callable[[Item], Out], items: Iterable[Item], most: int = 2
) -> Iterator[Out]:
    """`map` on threads, in order, with at most `most` items in hand besides the one being made."""
    rest = iter(items)
    first = deque(islice(rest, 2))
    if len(first) < 2:
        yield from map(function, first)
        return
    pending: deque[Future[Out]] = deque()
    with ThreadPoolExecutor(most, thread_name_prefix="shardscore-ahead") as pool:
        for item in chain((first.popleft() for _ in range(2)), rest):
            if len(pending) == most:
                yield pending.popleft().result()
            pending.append(pool.submit(function, item))
        while pending:
            yield pending.popleft().result()
