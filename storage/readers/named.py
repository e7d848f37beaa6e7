"""Public data sets by name, such as `mnist:train`. Each file is downloaded and checked once."""

import gzip
import hashlib
import os
import re
from pathlib import Path
from typing import Any

from shardscore import settings
from shardscore.errors import InputError

_DATA_SET = re.compile(r"(mnist|fashion-mnist):(\w*)")
_FILES = {
    "train": ("train-images-idx3-ubyte.gz", "train-labels-idx1-ubyte.gz"),
    "test": ("t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"),
}
_HOMES = {
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist",
    "fashion-mnist": "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion",
}
# MD5s of (images, labels). Mirrors compress MNIST anew, so its sums are of the unpacked files.
_CHECKSUMS = {
    "mnist:train": ("6bbc9ace898e44ae57da46a324031adb", "a25bea736e30d166cdddb491f175f624"),
    "mnist:test": ("2646ac647ad5339dbf082846283269ea", "27ae3e4e09519cfbb04c329615203637"),
    "fashion-mnist:train": ("8d4fb7e6c68d591d4c3dfef9ec88bf0d", "25c81989df183df01b3e8a0aad5dffbe"),
    "fashion-mnist:test": ("bef4ecab320f06d8554ea6380940ec79", "bb300cfdad3c16e7a12a480ee83cd310"),
}


def is_named(text: str) -> bool:
    return bool(_DATA_SET.fullmatch(text))


def fetch_named(text: str) -> tuple[str, str]:
    """The local paths of a named data set's images and labels."""
    data_set, part = text.split(":")
    if part not in _FILES:
        raise InputError(f"There is no {text}. Use {data_set}:train or {data_set}:test.")
    images, labels = (
        _fetch(data_set, name, checksum)
        for name, checksum in zip(_FILES[part], _CHECKSUMS[text], strict=True)
    )
    return images, labels


def _fetch(data_set: str, name: str, checksum: str) -> str:
    target = settings.cache_folder("data") / data_set / name
    if target.exists():
        return str(target)
    import pooch

    mirror = os.environ.get("SHARDSCORE_MIRROR")
    url = f"{mirror.rstrip('/')}/{data_set}/{name}" if mirror else f"{_HOMES[data_set]}/{name}"

    def download(url: str, draft: str, cache: Any) -> None:
        pooch.HTTPDownloader(timeout=30)(url, draft, cache)
        content = Path(draft).read_bytes()
        if data_set == "mnist":
            content = gzip.decompress(content)
        if hashlib.md5(content, usedforsecurity=False).hexdigest() != checksum:
            raise ValueError("its checksum is wrong")

    pooch.get_logger().setLevel("WARNING")
    try:
        return str(pooch.retrieve(url, None, name, target.parent, downloader=download))
    except Exception as error:
        cause = str(error) if type(error) is ValueError else type(error).__name__
        raise InputError(
            f"Cannot download {settings.redact(url)}: {cause}. Set SHARDSCORE_MIRROR to a URL that "
            f"has {data_set}/{name}, or give the path of a local copy."
        ) from None
