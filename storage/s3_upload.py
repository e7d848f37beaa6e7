"""Writing one S3 object, whole or in parts, so that a repeated request does no harm."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from tenacity import retry, retry_if_exception, stop_after_attempt

from shardscore.errors import StoreError
from shardscore.storage.s3_client import CONFLICT, NO_ANSWER, RefusedError, request

PART_BYTES = 2**24
_MOST_PARTS = 10_000  # S3's limit.
_PARTS_AT_ONCE = 4


class Upload:
    """A write can land although its answer is lost, and is then refused when it is sent again.

    So each object carries a random token, by which its writer knows it.
    """

    def __init__(self, bucket: str, key: str, *, if_absent: bool) -> None:
        self._request = partial(request, f"write s3://{bucket}/{key}")
        self._target = {"Bucket": bucket, "Key": key}
        self._condition = {"IfNoneMatch": "*"} if if_absent else {}
        self._token = {"writer": secrets.token_hex(8)}

    def send(self, content: memoryview) -> bool:
        """Return False if `if_absent` is set and the object there is another writer's."""
        try:
            if len(content) <= PART_BYTES:
                return bool(self._request(partial(self._put, bytes(content))))
            self._send_parts(content)
            return True
        except RefusedError as refusal:
            if refusal.code == "PreconditionFailed":
                return self._stored_metadata() == self._token
            if refusal.code == "NoSuchUpload" and self._stored_metadata() == self._token:
                return True
            raise

    def _stored_metadata(self) -> dict[str, str] | None:
        with suppress(FileNotFoundError):
            head = self._request(lambda s3: s3.head_object(**self._target))
            return {name.lower(): value for name, value in head["Metadata"].items()}
        return None

    def _put(self, body: bytes, s3: Any) -> bool:
        try:
            s3.put_object(**self._target, **self._condition, Body=body, Metadata=self._token)
        except NO_ANSWER:
            # A server may refuse a long body by hanging up, which looks like an outage.
            if self._condition and (stored := self._stored_metadata()) is not None:
                return stored == self._token
            raise
        return True

    @retry(
        retry=retry_if_exception(lambda error: getattr(error, "code", None) == CONFLICT),
        stop=stop_after_attempt(5),
        reraise=True,
    )
    def _send_parts(self, content: memoryview) -> None:
        started = self._request(
            lambda s3: s3.create_multipart_upload(**self._target, Metadata=self._token)
        )
        upload = self._target | {"UploadId": started["UploadId"]}
        part_bytes = max(PART_BYTES, len(content) // _MOST_PARTS + 1)

        def send_part(start: int) -> dict[str, object]:
            number = start // part_bytes + 1
            body = bytes(content[start : start + part_bytes])
            sent = self._request(lambda s3: s3.upload_part(**upload, PartNumber=number, Body=body))
            return {"PartNumber": number, "ETag": sent["ETag"]}

        try:
            with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
                parts = list(pool.map(send_part, range(0, len(content), part_bytes)))
            whole = {**upload, **self._condition, "MultipartUpload": {"Parts": parts}}
            self._request(lambda s3: s3.complete_multipart_upload(**whole))
        except (RefusedError, KeyboardInterrupt):
            with suppress(StoreError):  # Parts that are left behind cost money.
                self._request(lambda s3: s3.abort_multipart_upload(**upload))
            raise
