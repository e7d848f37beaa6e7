"""The connection to Redis and Celery's settings for it. Their errors leave here as BrokerError."""

import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import quote

import redis
from redis import exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from shardscore import settings
from shardscore.errors import BrokerError, InputError
from shardscore.storage.store import Store

TASK = "shardscore.step"

_TIMEOUTS = {"socket_connect_timeout": 3, "socket_timeout": 5}
_CLUSTER_ERRORS = exceptions.AskError, exceptions.ClusterCrossSlotError, exceptions.ClusterDownError


def _advice(error: BaseException) -> str:
    if isinstance(error, _CLUSTER_ERRORS) or "not allowed in cluster mode" in str(error):
        return "Redis's cluster mode is not supported. Use a server with `cluster-enabled no`."
    if isinstance(error, exceptions.OutOfMemoryError):
        return "It is full. Raise its maxmemory, or free some of its memory."
    if isinstance(error, exceptions.ReadOnlyError):
        return "It is a replica. Unless a failover is under way, use the primary's address."
    if isinstance(error, exceptions.AuthenticationError | exceptions.NoPermissionError):
        return "Check the user and password in --broker or SHARDSCORE_BROKER."
    return "Start it, or set --broker or SHARDSCORE_BROKER. `shardscore run` needs no Redis."


class Connection:
    def __init__(self, url: str, store: Store) -> None:
        self._url = url
        self._store = store
        self._publishing = threading.Lock()
        self._producer: Any = None
        try:
            self._redis = redis.Redis.from_url(
                url,
                decode_responses=True,
                retry=Retry(NoBackoff(), 1),
                # After a failover the old primary is a replica. A retry connects afresh.
                retry_on_error=[exceptions.ReadOnlyError],
                **_TIMEOUTS,
            )
        except ValueError:
            raise InputError(
                f"The broker {settings.redact_url(url)} is not a Redis URL. Write "
                "redis://HOST:PORT/DB or rediss://..., with any punctuation in a password "
                "percent-encoded."
            ) from None

    def key(self, *parts: str) -> str:
        """A key of this store's."""
        return ":".join(["shardscore", self._store.id, *parts])

    def _explain(self, error: BaseException) -> BrokerError:
        cause = settings.redact(str(error)).rstrip(".")
        url = settings.redact_url(self._url)
        return BrokerError(f"Cannot use Redis at {url}: {cause}. {_advice(error)}")

    @contextmanager
    def client(self) -> Iterator[Any]:
        try:
            yield self._redis
        except redis.RedisError as error:
            raise self._explain(error) from None

    def check(self) -> None:
        """A replica, a full server and a cluster all answer PING. None accepts both of these."""
        try:
            with self.client() as client:
                client.exists("shardscore:probe:a", "shardscore:probe:b")
                client.set("shardscore:probe:a", 1, px=1)
        except TypeError as error:  # An unknown parameter in the URL's query.
            raise self._explain(error) from None

    def publish(self, job_id: str, step: str, queue: str) -> None:
        from kombu.exceptions import KombuError

        with self._publishing:
            try:
                if self._producer is None:
                    self._producer = self.celery.amqp.Producer(self.celery.connection_for_write())
                self.celery.send_task(
                    TASK,
                    (job_id, step),
                    task_id=f"{job_id}:{step}",
                    queue=queue,
                    ignore_result=True,
                    producer=self._producer,
                )
            except (KombuError, redis.RedisError, OSError) as error:
                self._close_producer()  # It may be connected to what is no longer the primary.
                raise self._explain(error.__cause__ or error) from None

    def _close_producer(self) -> None:
        if self._producer is not None:
            self._producer.connection.collect()
            self._producer = None

    def close(self) -> None:
        self._close_producer()
        self._redis.close()

    @cached_property
    def celery(self) -> Any:
        """Steps are acknowledged early and have no results: only reconciling recovers them."""
        from celery import Celery

        parts = redis.connection.parse_url(self._url)  # type: ignore[no-untyped-call]
        url = _celery_url(parts)
        tls = None
        if self._url.startswith("rediss:"):
            given = {name: value for name, value in parts.items() if name.startswith("ssl_")}
            tls = {"ssl_cert_reqs": ssl.CERT_REQUIRED} | given
        app = Celery("shardscore", set_as_current=False, fixups=[])
        app.conf.update(
            broker_read_url=url,  # Unlike broker_url, these do not yield to CELERY_BROKER_URL.
            broker_write_url=url,
            broker_use_ssl=tls,
            broker_transport_options={
                "global_keyprefix": self.key(""),
                "queue_order_strategy": "priority",
                "priority_steps": [0],
                "socket_keepalive": "path" not in parts,
                "max_retries": 0,
                **_TIMEOUTS,
            },
            task_ignore_result=True,
            task_publish_retry=False,
            accept_content=["json"],
        )
        return app


def _celery_url(parts: dict[str, Any]) -> str:
    """Celery spells the parts of a Redis URL in its own way."""
    user, password = (quote(parts.get(name) or "", safe="") for name in ("username", "password"))
    login = f"{user}:{password}@" if user or password else ""
    database = parts.get("db", 0)
    if "path" in parts:
        return f"redis+socket://{login}{parts['path']}?virtual_host={database}"
    host = parts.get("host", "localhost")
    host = f"[{host}]" if ":" in host else host
    return f"redis://{login}{host}:{parts.get('port', 6379)}/{database}"
