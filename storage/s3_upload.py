"""Writing one S3 object, whole or in parts, so that a repeated request does no harm."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from shardscore.errors import StoreError
from shardscore.storage.s3_client import RefusedError, request

PART_BYTES = 2**24
_MOST_PARTS = 10_000  # S3's limit.
_PARTS_AT_ONCE = 4


def upload(bucket: str, key: str, content: memoryview, *, if_absent: bool) -> bool:
    """Return False if `if_absent` is set and the object there is another writer's.

    A write can land although its answer is lost, and is then refused when it is sent again. So each
    object carries a random token, by which its writer knows it.
    """
    what, target = f"write s3://{bucket}/{key}", {"Bucket": bucket, "Key": key}
    token = {"writer": secrets.token_hex(8)}
    condition = {"IfNoneMatch": "*"} if if_absent else {}
    try:
        if len(content) > PART_BYTES:
            _upload_parts(what, target, content, token, condition)
        else:
            body = bytes(content)
            request(
                what, lambda s3: s3.put_object(**target, **condition, Body=body, Metadata=token)
            )
        return True
    except RefusedError as refusal:
        if refusal.code not in ("PreconditionFailed", "NoSuchUpload"):
            raise
        with suppress(FileNotFoundError):
            stored = request(what, lambda s3: s3.head_object(**target))["Metadata"]
            if token["writer"] in stored.values():
                return True
        if refusal.code == "NoSuchUpload":
            raise
        return False


def _upload_parts(
    what: str,
    target: dict[str, str],
    content: memoryview,
    token: dict[str, str],
    condition: dict[str, str],
) -> None:
    started = request(what, lambda s3: s3.create_multipart_upload(**target, Metadata=token))
    target = target | {"UploadId": started["UploadId"]}
    part_bytes = max(PART_BYTES, len(content) // _MOST_PARTS + 1)

    def send(start: int) -> dict[str, object]:
        number, body = start // part_bytes + 1, bytes(content[start : start + part_bytes])
        sent = request(what, lambda s3: s3.upload_part(**target, PartNumber=number, Body=body))
        return {"PartNumber": number, "ETag": sent["ETag"]}

    try:
        with ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
            parts = {"Parts": list(pool.map(send, range(0, len(content), part_bytes)))}
        request(
            what,
            lambda s3: s3.complete_multipart_upload(**target, **condition, MultipartUpload=parts),
        )
    except (RefusedError, KeyboardInterrupt):
        with suppress(StoreError):  # Parts that are left behind cost money.
            request(what, lambda s3: s3.abort_multipart_upload(**target))
        raise
