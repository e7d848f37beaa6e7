"""Errors are written with the command line's flags. For a Python caller they name keywords."""

import re
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from shardscore.errors import ShardscoreError
from shardscore.jobs.spec import JobSpec

Arguments = ParamSpec("Arguments")
Out = TypeVar("Out")

_KEYWORDS = {*JobSpec.__struct_fields__, "store", "broker", "workers", "device", "out", "csv"}
_KEYWORDS |= {"tensorboard", "allow_python", "job_file", "cron", "timezone", "notify_env", "keep"}


_OPTION = re.compile(
    r"`--(?P<name>[a-z-]+) (?P<value>[^`]*)`"
    r"|`[^`]*`"  # A whole command stays as it is.
    r"|(?<![\w-])--(?P<bare>[a-z][a-z-]*)"
)


def as_keywords(message: str) -> str:
    """Spell a message's options as a Python caller gives them."""

    def keyword(match: re.Match[str]) -> str:
        name = (match["name"] or match["bare"] or "").replace("-", "_")
        if name not in _KEYWORDS:
            return match[0]
        if (value := match["value"]) is None:
            return f"`{name}`"
        is_literal = re.fullmatch(r"""-?\d[\d.]*|['"].*""", value)
        return f"{name}={value if is_literal else repr(value)}"

    return _OPTION.sub(keyword, message)


def naming_keywords(function: Callable[Arguments, Out]) -> Callable[Arguments, Out]:
    """Reword the function's errors. Each keeps its first wording for the command line."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Out:
        try:
            return function(*arguments, **keywords)
        except ShardscoreError as error:
            error.args = (as_keywords(error.message),)
            raise

    return call
