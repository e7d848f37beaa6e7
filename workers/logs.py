"""Logging for shardscore's own processes: to standard error, with no passwords."""

import logging
import sys
from contextlib import suppress

from shardscore.settings import redact


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if record.name.startswith(("celery", "kombu")):  # Their causes need no traceback.
            record.exc_info = None
        return redact(super().format(record))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # The log's disk may be the one that is full.
            print(self.format(record), file=sys.stderr)  # Looked up now: a progress bar swaps it.


def log_to_stderr(*, timed: bool = True) -> None:
    handler = _Handler()
    erase = "\r\x1b[K" * sys.stderr.isatty()  # A worker's parent may be drawing a progress bar.
    start = f"{erase}%(asctime)s " * timed
    handler.setFormatter(_Formatter(f"{start}%(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler], level=logging.ERROR, force=True)
    logging.getLogger("shardscore").setLevel(logging.INFO)
    for noisy in ("celery.worker.consumer", "celery.pool", "multiprocessing", "kombu"):
        logging.getLogger(noisy).setLevel(logging.CRITICAL)
