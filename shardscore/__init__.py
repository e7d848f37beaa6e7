"""Exact, distributed batch scoring for KNN and softmax classifiers."""

from shardscore import schedule
from shardscore.api import (
    compare,
    evaluate,
    export_features,
    gc,
    get_job,
    list_jobs,
    list_workers,
    neighbours,
    run,
    scale,
    submit,
)
from shardscore.errors import (
    BrokerError,
    DamagedFileError,
    InputError,
    JobFailedError,
    NewerFormatError,
    ShardscoreError,
    StoreError,
)
from shardscore.handle import JobHandle, Result
from shardscore.keywords import JobOptions
from shardscore.storage.store import StoreUnavailableError
from shardscore.version import VERSION as __version__

__all__ = [
    "BrokerError",
    "DamagedFileError",
    "InputError",
    "JobFailedError",
    "JobHandle",
    "JobOptions",
    "NewerFormatError",
    "Result",
    "ShardscoreError",
    "StoreError",
    "StoreUnavailableError",
    "__version__",
    "compare",
    "evaluate",
    "export_features",
    "gc",
    "get_job",
    "list_jobs",
    "list_workers",
    "neighbours",
    "run",
    "scale",
    "schedule",
    "submit",
]
