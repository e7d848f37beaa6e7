"""Requests to S3: finding credentials, riding out outages, and explaining refusals."""

import base64
import functools
import hashlib
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

from shardscore.errors import InputError, StoreError
from shardscore.settings import number, redact
from shardscore.storage.store import StoreUnavailableError

try:
    import tenacity
    from botocore import exceptions, handlers
    from botocore.config import Config
    from botocore.session import Session
except ImportError:
    raise InputError("s3:// needs the s3 extra: pip install '.[s3]' in the checkout.") from None

Answer = TypeVar("Answer")

FIRST_CONTACT_SECONDS = 3.0
"""How long to keep trying an endpoint that has never answered, which is probably a wrong one."""
CONNECT_SECONDS = 5.0
READ_SECONDS = 20.0
"""The longest silence within one answer."""
_QUIET_SECONDS = 5.0  # A shorter outage is not worth a line in the log.

NO_ANSWER = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)
_RETRY_STATUSES = {408, 429, 500, 502, 503, 504}
CONFLICT = "ConditionalRequestConflict"
_RETRY_CODES = {CONFLICT, "OperationAborted", "RequestTimeout"}

log = logging.getLogger(__name__)


class RefusedError(StoreError):
    """The server understood a request and said no. `code` is S3's name for the reason."""

    code = ""


class S3Client:
    """One process's connections to one endpoint. Its threads may share it."""

    def __init__(self) -> None:
        session = Session()
        if session.get_credentials() is None:
            raise exceptions.NoCredentialsError
        # An Expect header would cost every write a second round trip.
        session.unregister("before-call.s3", handlers.add_expect_header)  # type: ignore[arg-type]
        session.register("before-parse.s3", self._note_answer)
        session.register("before-call.s3.DeleteObjects", _add_content_md5)
        self.has_answered = False
        has_endpoint = os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL")
        self.api: Any = session.create_client(
            "s3",
            # botocore reads neither of these two variables, though other S3 clients do.
            region_name=os.getenv("AWS_REGION") or None,
            endpoint_url=None if has_endpoint else os.getenv("AWS_ENDPOINT") or None,
            config=Config(
                connect_timeout=CONNECT_SECONDS,
                read_timeout=READ_SECONDS,
                max_pool_connections=32,
                # botocore counts tries rather than seconds, and does not cover reading a body.
                retries={"mode": "standard", "total_max_attempts": 1},
                # Our files carry their own checksums, and many servers lack AWS's newer ones.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
            ),
        )

    def _note_answer(self, **_: object) -> None:
        self.has_answered = True


def _add_content_md5(**event: Any) -> None:
    """Many servers demand this for a batch of deletes. botocore sends only a newer checksum."""
    params = event["params"]
    digest = hashlib.md5(params["body"], usedforsecurity=False).digest()
    params["headers"]["Content-MD5"] = base64.b64encode(digest).decode()


@functools.cache
def _shared_client(pid: int, variables: tuple[tuple[str, str], ...]) -> S3Client:
    """The process id is in the key so that a forked child never uses its parent's sockets."""
    return S3Client()


def request(what: str, send: Callable[[Any], Answer]) -> Answer:
    """Call `send` with botocore's client, again and again while the store is unavailable.

    `what` completes the words "Cannot ..." in an error. A missing object is a FileNotFoundError.
    """
    variables = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    try:
        client = _shared_client(os.getpid(), variables)
    except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
        raise _explain(what, error) from None

    outage_seconds = number("SHARDSCORE_OUTAGE_SECONDS", 90)
    has_warned = False

    def should_give_up(state: tenacity.RetryCallState) -> bool:
        limit = outage_seconds if client.has_answered else FIRST_CONTACT_SECONDS
        return (state.seconds_since_start or 0) >= limit

    def warn_once(state: tenacity.RetryCallState) -> None:
        nonlocal has_warned
        if not has_warned and (state.seconds_since_start or 0) > _QUIET_SECONDS:
            has_warned = True
            log.warning("Cannot %s yet: the store is unavailable. Still trying.", what)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_outage),
        wait=tenacity.wait_random_exponential(multiplier=0.05, max=3),
        stop=should_give_up,
        before_sleep=warn_once,
        reraise=True,
    )
    try:
        return retrying(send, client.api)
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise _explain(what, error) from None


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, exceptions.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if error.operation_name == "CompleteMultipartUpload" and _code(error) == CONFLICT:
            return False  # That upload can never be completed, so its writer starts another.
        return status in _RETRY_STATUSES or _code(error) in _RETRY_CODES
    return isinstance(error, NO_ANSWER)


def _is_missing(error: Exception) -> bool:
    """An answer to HEAD has no body, so its status must serve as its code."""
    was_head = getattr(error, "operation_name", None) == "HeadObject"
    return _code(error) == ("404" if was_head else "NoSuchKey")


def _code(error: Exception) -> str:
    if isinstance(error, exceptions.ClientError):
        return str(error.response.get("Error", {}).get("Code", ""))
    return ""


def _explain(what: str, error: Exception) -> Exception:
    cause = str(error)
    if isinstance(error, exceptions.ClientError):
        cause = f"{_code(error)}: {error.response.get('Error', {}).get('Message', '')}"
    problem = f"Cannot {what}: {redact(cause).rstrip('.: ')}."
    if _is_missing(error):
        return FileNotFoundError(problem)
    if _is_outage(error):
        return StoreUnavailableError(
            f"{problem} The store is unavailable. Check the server, the network and "
            "AWS_ENDPOINT_URL, and try again."
        )
    refusal = RefusedError(
        f"{problem} Check the bucket's name, the credentials (AWS_PROFILE, or AWS_ACCESS_KEY_ID "
        "and AWS_SECRET_ACCESS_KEY), AWS_REGION and AWS_ENDPOINT_URL."
    )
    refusal.code = _code(error)
    return refusal
