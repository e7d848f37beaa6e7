"""Seeded choices of rows, as masks."""

import numpy as np

from shardscore.array_type import Array


def sample(total: int, size: int, seed: int) -> Array:
    chosen = np.zeros(total, np.bool_)
    chosen[np.random.default_rng(seed).choice(total, min(size, total), replace=False)] = True
    return chosen


def shuffled_by_class(labels: Array, seed: int) -> tuple[Array, Array]:
    """The rows in the order of their classes, shuffled within each, and their places in those."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    order = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    return order, np.arange(len(labels)) - (np.cumsum(counts) - counts)[labels[order]]


def per_class(labels: Array, size: int, seed: int) -> Array:
    """Up to `size` rows of each class."""
    order, within = shuffled_by_class(labels, seed)
    chosen = np.zeros(len(labels), np.bool_)
    chosen[order[within < size]] = True
    return chosen


def stratified(labels: Array, size: int, seed: int) -> Array:
    """Up to `size` rows in the classes' proportions, never the last row of a class."""
    order, within = shuffled_by_class(labels, seed)
    sizes = np.bincount(labels)[labels[order]]
    spare = np.flatnonzero(within + 1 < sizes)
    turns = np.argsort((within[spare] + 0.5) / sizes[spare], kind="stable")
    chosen = np.zeros(len(labels), np.bool_)
    chosen[order[spare[turns[:size]]]] = True
    return chosen


def whole_groups(labels: Array, groups: Array, size: int, seed: int) -> Array:
    """Groups until they hold `size` rows, but never the last group of a class."""
    turns = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
    last_turns = np.zeros(labels.max() + 1, turns.dtype)
    np.maximum.at(last_turns, labels, turns)
    spare = ~np.isin(turns, last_turns[labels])
    return np.asarray(spare & (turns <= np.sort(turns[spare])[:size].max(initial=-1)))
