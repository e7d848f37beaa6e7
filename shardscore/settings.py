"""Settings that come from the environment, and the hiding of passwords in what is shown."""

import os
import re
from pathlib import Path

import msgspec

from shardscore.errors import InputError

DEFAULT_STORE = ".shardscore"
DEFAULT_BROKER = "redis://localhost:6379/0"

_USER_INFO = re.compile(r"(?<=://)\S*@")
_QUERY_SECRET = re.compile(r"(password=)[^&\s]*", re.IGNORECASE)


def store_location(given: str | os.PathLike[str] | None = None) -> str:
    return os.fspath(given or os.environ.get("SHARDSCORE_STORE") or DEFAULT_STORE)


def broker_url(given: str | None = None) -> str:
    return given or os.environ.get("SHARDSCORE_BROKER") or DEFAULT_BROKER


def cache_folder(name: str) -> Path:
    import platformdirs

    return Path(
        os.environ.get("SHARDSCORE_CACHE") or platformdirs.user_cache_dir("shardscore"), name
    )


def number(variable: str, default: float) -> float:
    """A positive number from the environment."""
    text = os.environ.get(variable)
    try:
        value = msgspec.convert(text, float, strict=False) if text else default
    except msgspec.ValidationError:
        value = 0
    if not 0 < value < float("inf"):
        raise InputError(f"{variable} must be a number above 0, not {text!r}.")
    return value


def step_seconds() -> float:
    return number("SHARDSCORE_STEP_SECONDS", 6 * 3600)


def redact_url(url: str) -> str:
    """A URL with its credentials hidden, however badly it is written."""
    return redact(re.sub(r"^(\w+://)?.*@", r"\1***@", url, flags=re.DOTALL))


def redact(text: str) -> str:
    """The text with the credentials in its URLs hidden."""
    return _QUERY_SECRET.sub(r"\1***", _USER_INFO.sub("***@", text))
