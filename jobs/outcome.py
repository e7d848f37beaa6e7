"""How a job ended."""

import time
from traceback import format_exception
from typing import Literal

import msgspec

from shardscore.errors import InputError, ShardscoreError
from shardscore.jobs.manifest import TestFacts
from shardscore.settings import redact


class Outcome(msgspec.Struct, frozen=True):
    state: Literal["succeeded", "failed", "cancelled"]
    error: str | None = None
    checksums: dict[str, str] = {}
    final: bool = False
    """Whether the cause lies in the job's own data, so that resuming cannot help."""
    bad_input: bool = False
    """Whether the cause is an InputError, which is raised again for whoever waits."""
    traceback: str | None = None
    accuracy: float | None = None
    gate_passed: bool | None = None
    test: TestFacts | None = None
    time: float = msgspec.field(default_factory=time.time)


def failure(error: BaseException, context: str = "") -> Outcome:
    """Our own errors explain themselves. Any other, or one that caused ours, keeps a traceback."""
    ours, bad_input = isinstance(error, ShardscoreError), isinstance(error, InputError)
    cause = str(error) if ours else f"{type(error).__name__}: {error}"
    foreign = error.__cause__ if ours else error
    return Outcome(
        "failed",
        context + redact(cause),
        final=bad_input,
        bad_input=bad_input,
        traceback=redact("".join(format_exception(foreign))[-20_000:]) if foreign else None,
    )
