"""Short-lived values by which the processes of one store tell each other things."""

import secrets
from typing import Any, Literal, TypeVar

import msgspec

from shardscore.workers.broker.connection import Connection

Value = TypeVar("Value")
Topic = Literal["jobs", "schedules"]

_RECENT = 21


class Notices:
    def __init__(self, connection: Connection) -> None:
        self._client, self._key = connection.client, connection.key

    def put(self, name: str, value: Any, seconds: float, *, if_absent: bool = False) -> bool:
        encoded, milliseconds = msgspec.json.encode(value), max(1, round(seconds * 1000))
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
