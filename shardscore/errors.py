"""The errors that shardscore raises on purpose. Each message names the cause and the remedy."""

from typing import Any


class ShardscoreError(Exception):
    """The root of every error below."""

    exit_code = 1
    with_flags = ""
    """The message as the command line shows it, if it has been reworded for a Python caller."""


class InputError(ShardscoreError):
    """An option, a file or a row cannot be used as given. Trying again cannot help."""

    exit_code = 2


class BrokerError(ShardscoreError):
    """Redis cannot be reached or started."""

    exit_code = 2


class StoreError(ShardscoreError):
    """The store cannot be read or written, as when its disk is full."""


class DamagedFileError(StoreError):
    """A file in the store is missing or does not match its checksum."""


class NewerFormatError(StoreError):
    """A job or a record was written by a newer release, which this one must leave alone."""


class JobFailedError(ShardscoreError):
    """The job that was waited for failed or was cancelled."""


class JobInputError(JobFailedError, InputError):
    """The job failed on input that was found to be bad only after it had begun."""

    exit_code = 2
    result: Any = None
    """The job's `Result`, if it has its outputs."""
