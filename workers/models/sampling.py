"""Seeded choices of rows, as masks."""

import numpy as np

from shardscore.array_type import Array


def sample(total: int, size: int, seed: int) -> Array:
    chosen = np.zeros(total, np.bool_)
    chosen[np.random.default_rng(seed).choice(total, min(size, total), replace=False)] = True
    return chosen


def stratified(labels: Array, size: int, seed: int) -> Array:
    """Up to `size` rows in the classes' proportions, never the last row of a class."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    order = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    sizes = counts[labels[order]]
    within = np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]
    spare = np.flatnonzero(within + 1 < sizes)
    turns = np.argsort((within[spare] + 0.5) / sizes[spare], kind="stable")
    chosen = np.zeros(len(labels), np.bool_)
    chosen[order[spare[turns[:size]]]] = True
    return chosen
