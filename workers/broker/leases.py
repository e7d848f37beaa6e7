"""Who is working on each step, and how its earlier tries ended."""

from typing import NamedTuple

from shardscore.workers.broker.connection import Connection

LEASE_SECONDS = 8
KEEP_SECONDS = 7 * 24 * 3600
MOST_TRIES = 3
MOST_LOSSES = 20
"""A step that takes its whole container down looks like preemption, so even that has a limit."""

# KEYS: the lease, and the job's held steps by their expiry. ARGV: owner, milliseconds, step.
_HOLD = """
local owner = redis.call('GET', KEYS[1])
if owner and owner ~= ARGV[1] then return 0 end
local now = redis.call('TIME')
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
redis.call('ZADD', KEYS[2], now[1] + now[2] / 1e6 + ARGV[2] / 1e3, ARGV[3])
redis.call('EXPIRE', KEYS[2], 600)
return 1
"""
# The same KEYS. ARGV: owner, step.
_RELEASE = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return 0 end
redis.call('ZREM', KEYS[2], ARGV[2])
return redis.call('DEL', KEYS[1])
"""
_HELD = """
local now = redis.call('TIME')
return redis.call('ZRANGEBYSCORE', KEYS[1], now[1] + now[2] / 1e6, '+inf', 'LIMIT', 0, ARGV[1])
"""


class Tries(NamedTuple):
    failed: int
    """It raised, ran out of time, or its process died while the worker around it lived."""
    lost: int
    """Its whole worker went away, so many times in a row."""


class Leases:
    def __init__(self, connection: Connection) -> None:
        self._client = connection.client
        self._key = connection.key

    def _keys(self, job_id: str, step: str) -> tuple[str, str]:
        return self._key("lease", job_id, step), self._key("held", job_id)

    def hold(self, job_id: str, step: str, owner: str, seconds: float = LEASE_SECONDS) -> bool:
        """Take or renew a lease, unless another owner has it."""
        with self._client() as redis:
            keys = self._keys(job_id, step)
            return bool(redis.eval(_HOLD, 2, *keys, owner, round(seconds * 1000), step))

    def release(self, job_id: str, step: str, owner: str) -> bool:
        """Return whether the owner had the lease."""
        with self._client() as redis:
            return bool(redis.eval(_RELEASE, 2, *self._keys(job_id, step), owner, step))

    def held(self, job_id: str, most: int = -1) -> set[str]:
        """The job's steps that someone is working on; by default, all of them."""
        with self._client() as redis:
            return set(redis.eval(_HELD, 1, self._key("held", job_id), most))

    def start_try(self, job_id: str, step: str) -> Tries:
        """Return how the earlier tries ended. This one counts as lost until `end_try`."""
        key = self._key("tries", job_id)
        with self._client() as redis:
            pipeline = redis.pipeline(transaction=False)
            pipeline.hget(key, f"{step}:failed").hincrby(key, f"{step}:started")
            failed, started, _ = pipeline.expire(key, KEEP_SECONDS).execute()
        return Tries(int(failed or 0), started - 1)

    def end_try(self, job_id: str, step: str, *, failed: bool) -> None:
        key = self._key("tries", job_id)
        with self._client() as redis:
            pipeline = redis.pipeline(transaction=False).hdel(key, f"{step}:started")
            if failed:
                pipeline.hincrby(key, f"{step}:failed").expire(key, KEEP_SECONDS)
            pipeline.execute()
