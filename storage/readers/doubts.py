"""Doubts: guesses that could change a result, and that the user is asked about instead."""

from collections.abc import Iterable
from typing import NamedTuple

from shardscore.errors import InputError


class Doubt(NamedTuple):
    finding: str
    """A sentence that names the file and column, and what was seen there."""
    remedy: str
    """A sentence with the options that settle it."""


def ask(doubts: Iterable[Doubt]) -> None:
    """Stop with one message that lists every doubt, if there are any."""
    lines = [f"{finding} {remedy}" for finding, remedy in dict.fromkeys(doubts)]
    if len(lines) > 1:
        raise InputError("\n- ".join([f"There are {len(lines)} things to settle first:", *lines]))
    if lines:
        raise InputError(lines[0])
