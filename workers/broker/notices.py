"""Short-lived values by which processes tell each other things, and the list of those alive.

That list is shared by all the stores on a broker.
"""

import secrets
import time
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

import msgspec

from shardscore.workers.broker.connection import Connection

Value = TypeVar("Value")
Topic = Literal["jobs", "schedules"]

_RECENT = 21
ALIVE_SECONDS = 5

_MEMBERS = "shardscore:members"


class Notices:
    def __init__(self, connection: Connection) -> None:
        self._client = connection.client
        self._key = connection.key

    def put(self, name: str, value: Any, seconds: float, *, if_absent: bool = False) -> bool:
        encoded = msgspec.json.encode(value)
        milliseconds = max(1, round(seconds * 1000))
        with self._client() as redis:
            return bool(redis.set(self._key(name), encoded, px=milliseconds, nx=if_absent))

    def get(self, name: str, kind: type[Value]) -> Value | None:
        with self._client() as redis:
            encoded = redis.get(self._key(name))
        return None if encoded is None else msgspec.json.decode(encoded, type=kind)

    def take(self, name: str, kind: type[Value]) -> Value | None:
        """Get a value, and remove it."""
        with self._client() as redis:
            encoded, _ = redis.pipeline().get(key := self._key(name)).delete(key).execute()
        return None if encoded is None else msgspec.json.decode(encoded, type=kind)

    def add_sample(self, name: str, sample: float) -> None:
        key = self._key(name)
        with self._client() as redis:
            pipeline = redis.pipeline(transaction=False).lpush(key, sample)
            pipeline.ltrim(key, 0, _RECENT - 1).expire(key, 24 * 3600).execute()

    def recent_samples(self, name: str) -> list[float]:
        with self._client() as redis:
            return [float(sample) for sample in redis.lrange(self._key(name), 0, -1)]

    def report_change(self, topic: Topic) -> None:
        """Have the fleet look at the store now. While it is idle, it seldom does otherwise."""
        with self._client() as redis:
            redis.set(self._key("changed", topic), secrets.token_hex(8))

    def last_change(self, topic: Topic) -> str:
        """A token that differs after each reported change, and after Redis has lost its data."""
        key = self._key("changed", topic)
        with self._client() as redis:
            return str(redis.pipeline().setnx(key, secrets.token_hex(8)).get(key).execute()[-1])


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
        groups = list(groups)
        now = time.time()
        keys = [f"shardscore:sharers:{host}:{group}" for group in groups]
        with self._client() as redis:
            pipeline = redis.pipeline()
            for key in keys:
                pipeline.zadd(key, {name: 0 if leaving else now}).expire(key, 60)
                pipeline.zremrangebyscore(key, 0, now - ALIVE_SECONDS)
            for key in keys:
                pipeline.zcard(key)
            return dict(zip(groups, pipeline.execute()[-len(keys) :], strict=True))
