"""Exact nearest-neighbour search over a training set: arrays in, arrays out."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from shardscore.array_type import Array
from shardscore.errors import InputError
from shardscore.workers.compute.resources import Resources
from shardscore.workers.models.feature_scaling import fit_scaling
from shardscore.workers.models.knn.exact import directionless, make_space
from shardscore.workers.models.knn.index import Index

IndexCache = Callable[[str, Callable[[BinaryIO], object] | None], Path | None]
"""Finds this training set's file of a given name, first writing it if it is told how."""


class Neighbours(NamedTuple):
    rows: Array
    """int32 (queries, k): places in the training set, nearest first."""
    distances: Array
    directionless: Array
    """The queries that have no cosine distance. Their entries above mean nothing."""


class NeighbourSearch:
    def __init__(
        self,
        features: Array,
        *,
        k: int,
        metric: str = "l2",
        scale: str | tuple[Array, Array] = "none",
        engine: str = "numba",
        resources: Resources,
        cache: IndexCache | None = None,
        expected_queries: int = 0,
    ) -> None:
        """`features` is (rows, width), and is not copied. `scale` may be a ready (shift, scale)."""
        self._metric, self._resources = metric, resources
        self._scaling = fit_scaling(features, scale) if isinstance(scale, str) else scale
        space = make_space(features, metric, *self._scaling, resources)
        if len(zero := directionless(space)):
            raise InputError(
                f"Training row {zero[0]} (of those in use) is a zero vector after scaling, "
                "so it has no cosine distance. Remove it, or use another --scale."
            )
        self._k, self._index = k, functools.cache(lambda k: Index(space, k, engine, resources))
        self.memory_bytes = features.nbytes + features.size * (4 if engine == "tensorflow" else 1)

    def find(self, features: Array, k: int | None = None) -> Neighbours:
        index = self._index(k or self._k)
        queries = make_space(features, self._metric, *self._scaling, self._resources)
        skipped = directionless(queries)
        distances, rows = index.search(queries, np.delete(np.arange(len(features)), skipped))
        rows[skipped] = 0
        if self._metric == "l2":
            np.sqrt(distances, out=distances)
        elif self._metric == "cosine":
            distances /= 2
        return Neighbours(rows, distances, skipped)
