"""Reading data without running a job."""

from types import SimpleNamespace

import numpy as np

from shardscore.storage.readers import Request, open_source
from shardscore.storage.readers.doubts import ask


def gathered(batches):
    """The rows, labels, passed columns and problems of some batches, as plain lists."""
    found = SimpleNamespace(rows=[], labels=[], columns={}, problems={})
    for batch in batches:
        found.problems |= {len(found.rows) + row: why for row, why in batch.problems.items()}
        found.rows += np.asarray(batch.features).tolist()
        found.labels += [] if batch.labels is None else batch.labels.to_pylist()
        for name, column in batch.columns.items():
            found.columns.setdefault(name, []).extend(column.to_pylist())
    return found


def read(data, labels=None, role="test", **options):
    source = open_source(data, labels, Request(role, **options))
    ask(source.doubts)
    found = gathered(source.batches())
    found.layout = source.layout
    return found
