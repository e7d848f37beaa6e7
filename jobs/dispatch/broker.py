"""What is kept in Redis: queues of step ids, leases, and who is alive. All of it can be lost."""

import os
import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import quote

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from shardscore import settings
from shardscore.errors import BrokerError, InputError
from shardscore.storage.store import Store

TASK = "shardscore.step"
GPU_QUEUE, URGENT_QUEUE, STEP_QUEUE = QUEUES = ("gpu", "urgent", "steps")
"""In the order in which workers read them. Only GPU workers read the first."""
LEASE_SECONDS = 8
ALIVE_SECONDS = 5
KEEP_SECONDS = 7 * 24 * 3600
MOST_TRIES = 3

_MEMBERS = "shardscore:members"  # Shared by all stores, so that a mismatch can be pointed out.
_HOLD = """
local owner = redis.call('GET', KEYS[1])
if owner and owner ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""


class Member(msgspec.Struct, frozen=True, kw_only=True):
    """A live worker, or the supervisor of a fleet."""

    name: str
    kind: str
    store_id: str
    store: str
    host: str
    pid: int
    device: str = "cpu"
    step: str | None = None
    rows_per_second: float | None = None
    most_workers: int = 1
    seen: float = 0.0


class _Headers(msgspec.Struct):
    id: str


class _Message(msgspec.Struct):
    headers: _Headers


def connect(url: str) -> Any:
    try:
        return redis.Redis.from_url(
            url,
            decode_responses=True,
            socket_connect_timeout=3,
            socket_timeout=5,
            retry=Retry(NoBackoff(), 1),
        )
    except ValueError:
        raise InputError(
            f"The broker {settings.redact_url(url)} is not a Redis URL. Write redis://HOST:PORT/DB "
            "or rediss://..., with any punctuation in a password percent-encoded."
        ) from None


class Broker:
    def __init__(self, url: str | None, store: Store) -> None:
        self.url, self.store = settings.broker_url(url), store
        self.redis = connect(self.url)
        self._hold = self.redis.register_script(_HOLD)

    def key(self, *parts: str) -> str:
        return ":".join(["shardscore", self.store.id, *parts])

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, redis.RedisError) and "kombu" not in type(error).__module__:
                raise
            raise BrokerError(
                f"Cannot use Redis at {settings.redact_url(self.url)}: "
                f"{settings.redact(str(error)).rstrip('.')}. Start it, or set --broker or "
                "SHARDSCORE_BROKER. `shardscore run` needs no Redis."
            ) from None

    def check(self) -> None:
        with self.explained():
            try:
                self.redis.ping()
            except TypeError as error:  # An unknown parameter in the URL's query.
                raise redis.RedisError(str(error)) from None

    @cached_property
    def celery(self) -> Any:
        """Steps are acknowledged early and have no results: only `reconcile` recovers them."""
        from celery import Celery

        parts = redis.connection.parse_url(self.url)  # type: ignore[no-untyped-call]
        login = ":".join(quote(parts.get(name) or "", safe="") for name in ("username", "password"))
        login = f"{login}@" if login != ":" else ""
        if "path" in parts:
            url = f"redis+socket://{login}{parts['path']}?virtual_host={parts.get('db', 0)}"
        else:
            host = parts.get("host", "localhost")
            host = f"[{host}]" if ":" in host else host
            url = f"redis://{login}{host}:{parts.get('port', 6379)}/{parts.get('db', 0)}"
        tls = {name: value for name, value in parts.items() if name.startswith("ssl_")}
        app = Celery("shardscore", set_as_current=False, fixups=[])
        app.conf.update(
            broker_read_url=url,  # Unlike broker_url, these do not yield to CELERY_BROKER_URL.
            broker_write_url=url,
            broker_use_ssl=self.url.startswith("rediss:")
            and {"ssl_cert_reqs": ssl.CERT_REQUIRED} | tls,
            broker_transport_options={
                "global_keyprefix": self.key(""),
                "queue_order_strategy": "priority",
                "priority_steps": [0],
                "socket_connect_timeout": 3,
                "socket_timeout": 5,
                "socket_keepalive": "path" not in parts,
                "max_retries": 0,
            },
            task_default_queue=STEP_QUEUE,
            task_ignore_result=True,
            task_publish_retry=False,
            accept_content=["json"],
        )
        return app

    def send(self, job_id: str, step: str, queue: str) -> None:
        self.celery.send_task(
            TASK, (job_id, step), task_id=f"{job_id}:{step}", queue=queue, ignore_result=True
        )

    def queued(self, queues: tuple[str, ...] = QUEUES) -> set[str]:
        """The `job:step` ids that wait in the queues."""
        pipeline = self.redis.pipeline()
        for queue in queues:
            pipeline.lrange(self.key(queue), 0, -1)
        decode = msgspec.json.Decoder(_Message).decode
        return {decode(message).headers.id for queue in pipeline.execute() for message in queue}

    def hold(self, lease: str, owner: str, seconds: float = LEASE_SECONDS) -> bool:
        """Take or renew a lease, unless another owner has it."""
        return bool(self._hold([self.key("lease", lease)], [owner, max(1, int(seconds * 1000))]))

    def release(self, lease: str, owner: str) -> None:
        self.hold(lease, owner, seconds=0)

    def count_try(self, lease: str) -> int:
        key = self.key("tries", lease.partition(":")[0])
        return int(self.redis.pipeline().hincrby(key, lease).expire(key, KEEP_SECONDS).execute()[0])

    def forget(self, job_id: str) -> None:
        self.redis.delete(*(self.key(name, job_id) for name in ("tries", "todo", "failure")))

    def announce(self, member: Member) -> None:
        stamped = msgspec.structs.replace(member, seen=float(self.redis.time()[0]))
        self.redis.hset(_MEMBERS, member.name, msgspec.json.encode(stamped))

    def leave(self, name: str) -> None:
        self.redis.hdel(_MEMBERS, name)

    def members(self, kind: str, *, any_store: bool = False) -> list[Member]:
        (now, _), entries = self.redis.pipeline().time().hvals(_MEMBERS).execute()
        members = sorted(
            (msgspec.json.decode(e, type=Member) for e in entries), key=lambda m: m.name
        )
        if stale := [member.name for member in members if member.seen < now - ALIVE_SECONDS]:
            self.redis.hdel(_MEMBERS, *stale)
        return [
            member
            for member in members
            if member.kind == kind and member.name not in stale
            if any_store or member.store_id == self.store.id
        ]

    def count_sharers(self, cores: str, name: str, *, leaving: bool = False) -> int:
        """Join (or leave) the workers on a set of cores, and count them."""
        key, now = f"shardscore:cores:{cores}", time.time()
        pipeline = self.redis.pipeline().zadd(key, {name: 0 if leaving else now})
        pipeline.zremrangebyscore(key, 0, now - ALIVE_SECONDS).expire(key, 60).zcard(key)
        return int(pipeline.execute()[-1])

    def idle_reason(self) -> str | None:
        """Why this store's jobs cannot advance, if they cannot."""
        everyone = self.members("worker", any_store=True) + self.members("fleet", any_store=True)
        if any(m.store_id == self.store.id and m.most_workers for m in everyone):
            return None
        if others := sorted({m.store for m in everyone if m.store_id != self.store.id}):
            if self.store.location in others:
                return (
                    f"No worker is alive on this {self.store.location}; they use another store at "
                    "that path. Share the folder between hosts, or restart them if it is new."
                )
            return (
                f"No worker is alive on the store {self.store.location}; the workers on this "
                f"broker use another store ({', '.join(others)}). Give both the same --store."
            )
        return "No worker is alive. Start one with `shardscore worker`, or `shardscore scale 1`."


_shared: dict[tuple[str, str, int], Broker] = {}


def shared_broker(url: str | None, store: Store) -> Broker:
    """One broker for each store and process, so that a program's calls reuse its connections."""
    key = settings.broker_url(url), store.location, os.getpid()
    known = _shared.get(key)
    if known is None or not store.exists("store.json") or known.store.id != store.id:
        known = _shared[key] = Broker(url, store)
    return known
