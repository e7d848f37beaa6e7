"""TensorFlow, imported quietly. Import this module only where TensorFlow is needed."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from shardscore.workers.compute.resources import Resources

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@contextmanager
def _silenced() -> Iterator[None]:
    """TensorFlow's C++ logs bypass Python's streams, and start before it reads its log level."""
    sys.stderr.flush()
    saved, nowhere = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    try:
        if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
            os.dup2(nowhere, 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(nowhere)


with _silenced():
    import tensorflow as tf

    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    GPUS = tf.config.list_physical_devices("GPU")

__all__ = ["GPUS", "on_device", "tf"]


def on_device(resources: Resources) -> Any:
    """A context that places operations on the worker's device."""
    with suppress(RuntimeError):  # Both are fixed once TensorFlow has run anything.
        tf.config.threading.set_intra_op_parallelism_threads(resources.threads)
    with suppress(RuntimeError):
        for gpu in GPUS:
            tf.config.experimental.set_memory_growth(gpu, True)
    return tf.device("GPU:0" if resources.device == "gpu" else "CPU:0")
