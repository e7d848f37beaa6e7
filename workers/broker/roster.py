"""Which workers and supervisors are alive. The list is shared by all the stores on a broker."""

import time
from collections.abc import Iterable
from typing import Literal

import msgspec

from shardscore.workers.broker.connection import Connection

ALIVE_SECONDS = 5

_MEMBERS = "shardscore:members"


class Member(msgspec.Struct, frozen=True, kw_only=True):
    """A live worker, or the supervisor of a fleet."""

    name: str
    kind: Literal["worker", "fleet"]
    store_id: str
    store: str
    host: str
    pid: int
    format: int = 0
    """The format of store that it writes, or 0 if it is too old to say."""
    device: str = "cpu"
    step: str | None = None
    rows_per_second: float | None = None
    most_workers: int = 1
    webhooks: tuple[str, ...] = ()
    """The names of its environment's variables that hold a URL to which it could post alerts."""
    seen: float = 0.0


class Roster:
    def __init__(self, connection: Connection) -> None:
        self._client = connection.client

    def announce(self, member: Member) -> None:
        with self._client() as redis:
            stamped = msgspec.structs.replace(member, seen=float(redis.time()[0]))
            redis.hset(_MEMBERS, member.name, msgspec.json.encode(stamped))

    def leave(self, name: str) -> None:
        with self._client() as redis:
            redis.hdel(_MEMBERS, name)

    def everyone(self) -> list[Member]:
        with self._client() as redis:
            (now, _), entries = redis.pipeline().time().hvals(_MEMBERS).execute()
            members = msgspec.json.decode(f"[{','.join(entries)}]", type=list[Member])
            if gone := {member.name for member in members if member.seen < now - ALIVE_SECONDS}:
                redis.hdel(_MEMBERS, *gone)
        return sorted((m for m in members if m.name not in gone), key=lambda m: m.name)

    def count_sharers(
        self, host: str, groups: Iterable[str], name: str, *, leaving: bool = False
    ) -> dict[str, int]:
        """Join (or leave) some groups of workers on a host, and count the workers in each."""
        groups, now = list(groups), time.time()
        keys = [f"shardscore:sharers:{host}:{group}" for group in groups]
        with self._client() as redis:
            pipeline = redis.pipeline()
            for key in keys:
                pipeline.zadd(key, {name: 0 if leaving else now}).expire(key, 60)
                pipeline.zremrangebyscore(key, 0, now - ALIVE_SECONDS)
            for key in keys:
                pipeline.zcard(key)
            return dict(zip(groups, pipeline.execute()[-len(keys) :], strict=True))
