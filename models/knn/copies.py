"""Rows that repeat. No screen can tell equal rows apart, so it would measure every copy."""

import numpy as np

from shardscore.array_type import Array
from shardscore.models.fingerprints import fingerprints
from shardscore.models.knn.screens.centring import sample_rows


def without_surplus_copies(data: Array, k: int) -> Array:
    """All rows but those with k equal rows before them, which can never be among the k nearest.

    Where a sample shows few copies, it is not worth finding them, and all rows are kept.
    """
    count, features = data.shape
    rows = np.arange(count, dtype=np.int32)
    sample = sample_rows(rows, min(2048, max(16, 2**18 // features)))
    copies = np.unique(fingerprints(data[sample]), return_counts=True)[1]
    if (copies * (copies - 1)).sum() * count / len(sample) ** 2 <= max(2, k / 2):
        return rows
    prints = fingerprints(data)
    order = np.argsort(prints, kind="stable")
    repeats = np.zeros(count, np.bool_)
    suspects, step = np.flatnonzero(np.diff(prints[order]) == 0) + 1, max(1, 2**20 // features)
    for start in range(0, len(suspects), step):
        part = suspects[start : start + step]
        repeats[part] = (data[order[part]] == data[order[part - 1]]).all(axis=1)
    earlier_copies = rows - np.maximum.accumulate(np.where(repeats, 0, rows))
    return np.sort(order[earlier_copies < k]).astype(np.int32)
