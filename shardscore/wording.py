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
_PROSE = (
    "a an and are as at but by can cannot does for from gives has if in is it keeps lacks leaves "
    "makes must names need needs of on or predicts says so takes that the to tolerates with would"
)
"""The words that, after a flag, go on with the sentence and are not its value."""
_FLAG = re.compile(
    r"`[^`]*`"  # A whole command stays as it is.
    r"|(?<![\w-])--(?P<flag>[a-z][a-z-]*)"
    rf"(?: (?!(?:{'|'.join(_PROSE.split())})\b)"
    r"""(?P<value>'[^']*'|"[^"]*"|[.,](?=\s|$)|-?[\w/~](?:\S*[\w/])?))?"""
)


def with_keywords(message: str) -> str:
    """`Pass --ignore ticket.` becomes `Pass ignore='ticket'.`"""

    def keyword(match: re.Match[str]) -> str:
        name = (match["flag"] or "").replace("-", "_")
        value = match["value"]
        if name not in _KEYWORDS:
            return match[0]
        if value is None:
            return f"`{name}`"
        is_literal = re.fullmatch(r"""-?\d[\d.]*|['"].*""", value)
        return f"{name}={value if is_literal else repr(value)}"

    return _FLAG.sub(keyword, message)


def naming_keywords(function: Callable[Arguments, Out]) -> Callable[Arguments, Out]:
    """Reword the function's errors. Each keeps its first wording for the command line."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Out:
        try:
            return function(*arguments, **keywords)
        except ShardscoreError as error:
            error.with_flags = error.with_flags or str(error)
            error.args = (with_keywords(error.with_flags),)
            raise

    return call
