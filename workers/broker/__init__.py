"""What is kept in Redis: queues of step ids, leases, and who is alive. All of it can be lost.

Only this package speaks to Redis, and whatever goes wrong there is raised as a BrokerError.
"""

import os
import socket
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from shardscore import settings
from shardscore.errors import BrokerError, InputError
from shardscore.storage.store import FORMAT, Store
from shardscore.workers.broker.connection import Connection
from shardscore.workers.broker.leases import Leases
from shardscore.workers.broker.notices import Member, Notices, Roster

GPU_QUEUE, URGENT_QUEUE, STEP_QUEUE = QUEUES = ("gpu", "urgent", "steps")
"""In the order in which workers read them. Only GPU workers read the first."""

_STEPS_A_COMMAND = 1000  # Redis serves nobody else during a command.


class _Headers(msgspec.Struct):
    id: str


class _Message(msgspec.Struct):
    headers: _Headers


class Broker:
    def __init__(self, url: str | None, store: Store) -> None:
        self.url = settings.broker_url(url)
        self.store = store
        self._connection = connection = Connection(self.url, store)
        self._client = connection.client
        self._key = connection.key
        self.leases = Leases(connection)
        self.notices = Notices(connection)
        self.roster = Roster(connection)

    @property
    def celery(self) -> Any:
        return self._connection.celery

    def check(self) -> None:
        """Raise a BrokerError that says why this Redis cannot serve a fleet, if it cannot."""
        self._connection.check()

    def check_versions(self) -> None:
        """Refuse to go on while workers are live that could not read what would be written."""
        try:
            members = self.members() if self.store.exists("store.json") else []
        except BrokerError:  # Then no worker is getting steps from it either.
            return
        if hosts := sorted({member.host for member in members if member.format < FORMAT}):
            raise InputError(
                f"An older shardscore's workers are running on {self.store.location} (on "
                f"{', '.join(hosts)}), and could not read what this one writes. Stop them, "
                "upgrade shardscore there and start them again; their jobs will go on."
            )

    def close(self) -> None:
        self._connection.close()

    def send(self, job_id: str, step: str, queue: str) -> None:
        self._connection.publish(job_id, step, queue)

    def queued(self, queues: tuple[str, ...] = QUEUES) -> list[tuple[str, str]]:
        """The job id and the step of each message in some queues."""
        with self._client() as redis:
            pipeline = redis.pipeline()
            for queue in queues:
                pipeline.lrange(self._key(queue), 0, -1)
            messages = ",".join(message for queue in pipeline.execute() for message in queue)
        ids = (m.headers.id for m in msgspec.json.decode(f"[{messages}]", type=list[_Message]))
        return [(job_id, step) for job_id, _, step in (name.partition(":") for name in ids)]

    def queue_length(self, queue: str) -> int:
        with self._client() as redis:
            return int(redis.llen(self._key(queue)))

    def add_waiting(self, job_id: str, places: Mapping[str, int]) -> None:
        """Put steps in the job's waiting line, where those with low places come first."""
        key = self._key("waiting", job_id)
        pairs = list(places.items())
        with self._client() as redis:
            pipeline = redis.pipeline(transaction=False)
            for start in range(0, len(pairs), _STEPS_A_COMMAND):
                pipeline.zadd(key, dict(pairs[start : start + _STEPS_A_COMMAND]))
            pipeline.expire(key, 600).execute()

    def take_waiting(self, job_id: str, most: int) -> list[str]:
        with self._client() as redis:
            return [step for step, _ in redis.zpopmin(self._key("waiting", job_id), most)]

    def count_waiting(self, job_id: str) -> int:
        with self._client() as redis:
            return int(redis.zcard(self._key("waiting", job_id)))

    def forget(self, job_id: str) -> None:
        """Drop what is known of a job that has ended, or that starts afresh."""
        names = "tries", "waiting", "failure", "refusal", "pace", "rest", "reduced"
        with self._client() as redis:
            redis.delete(*(self._key(name, job_id) for name in names))

    def announce(self, name: str, kind: Literal["worker", "fleet"], **details: Any) -> None:
        """Say that this process is alive. `details` are fields of `Member`."""
        member = Member(
            name=name,
            kind=kind,
            store_id=self.store.id,
            store=self.store.location,
            host=socket.gethostname(),
            pid=os.getpid(),
            format=FORMAT,
            **details,
        )
        self.roster.announce(member)

    def members(self, kind: Literal["worker", "fleet"] | None = None) -> list[Member]:
        """This store's live workers, its supervisors, or both."""
        ours = (member for member in self.roster.everyone() if member.store_id == self.store.id)
        return [member for member in ours if kind in (None, member.kind)]

    def expected_workers(self) -> int:
        """How many workers a new job can count on, with those that autoscaling would start."""
        try:
            return max(1, sum(fleet.most_workers for fleet in self.members("fleet")))
        except BrokerError:
            return 1

    def idle_reason(self) -> str | None:
        """Why this store's jobs cannot advance, if they cannot."""
        everyone = self.roster.everyone()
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
