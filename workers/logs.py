"""Logging for shardscore's own processes: to standard error, with no passwords.

A record may carry fields, as in `log.info("Step done.", extra={"fields": {"rows": 3}})`. They
follow the message as `rows=3`, or become keys of their own in the JSON format.
"""

import json
import logging
import sys
from contextlib import suppress
from datetime import UTC, datetime

from shardscore.settings import redact

LOG_FORMATS = ("text", "json")


def _message(record: logging.LogRecord) -> str:
    """Celery's and Kombu's causes need no traceback."""
    if record.name.startswith(("celery", "kombu")):
        record.exc_info = None
    return redact(logging.Formatter().format(record))


class _TextFormatter(logging.Formatter):
    def __init__(self, *, timed: bool) -> None:
        super().__init__()
        self._timed = timed
        # A worker's parent may be drawing a progress bar on the line.
        self._erase = "\r\x1b[K" if sys.stderr.isatty() else ""

    def format(self, record: logging.LogRecord) -> str:
        words = [_message(record)]
        words += [f"{name}={value}" for name, value in getattr(record, "fields", {}).items()]
        if self._timed:
            words.insert(0, self._erase + self.formatTime(record, "%Y-%m-%d %H:%M:%S"))
        return " ".join(words)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": _message(record)}
        return json.dumps(line | getattr(record, "fields", {}))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        """One write keeps the lines of several workers apart."""
        with suppress(OSError):  # The log's disk may be the one that is full.
            sys.stderr.write(self.format(record) + "\n")  # Looked up now: a progress bar swaps it.


def log_to_stderr(*, timed: bool = True, log_format: str = "text") -> None:
    handler = _Handler()
    handler.setFormatter(_JsonFormatter() if log_format == "json" else _TextFormatter(timed=timed))
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    logging.getLogger("shardscore").setLevel(logging.INFO)
    for noisy in ("celery.worker.consumer", "celery.pool", "multiprocessing", "kombu"):
        logging.getLogger(noisy).setLevel(logging.CRITICAL)
