"""Telling the user what went wrong inside their own model."""

import traceback
from itertools import dropwhile
from pathlib import Path

from shardscore.errors import InputError

_OUR_FOLDER = str(Path(__file__).parent)
_MOST_SUMMARY_CHARACTERS = 200


def summary(error: BaseException) -> str:
    """The error in one short line."""
    message = " ".join(str(error).split())
    if len(message) > _MOST_SUMMARY_CHARACTERS:
        message = message[:_MOST_SUMMARY_CHARACTERS] + "..."
    if isinstance(error, InputError):
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def model_error(headline: str, error: BaseException) -> InputError:
    """An error that carries the model's own traceback, from the frame where we called it."""
    if isinstance(error, InputError):
        return InputError(f"{headline}: {error}")
    trace = traceback.TracebackException.from_exception(error)
    frames = dropwhile(
        lambda frame: frame.filename.startswith(_OUR_FOLDER) or "importlib" in frame.filename,
        trace.stack,
    )
    trace.stack = traceback.StackSummary.from_list(list(frames))
    return InputError(f"{headline}: {summary(error)}\n\n{''.join(trace.format()).rstrip()}")
