"""The KNN classifier: arrays in, arrays out."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shardscore.errors import InputError
from shardscore.jobs.scores import Array, Scores
from shardscore.workers.compute import Resources
from shardscore.workers.knn.exact import directionless, make_space
from shardscore.workers.knn.index import Index
from shardscore.workers.knn.vote import vote
from shardscore.workers.scaling import fit_scaling


class KnnModel:
    def __init__(
        self,
        features: Array,
        labels: Array,
        *,
        classes: int,
        k: int,
        metric: str = "l2",
        scale: str = "none",
        engine: str = "numba",
        resources: Resources,
    ) -> None:
        """`features` is (rows, width) and is not copied; `labels` are class indexes."""
        self._labels, self._classes = np.array(labels, np.int32), classes
        self._metric, self._resources = metric, resources
        self._scaling = fit_scaling(features, scale)
        space = make_space(features, metric, *self._scaling, resources)
        if len(zero := directionless(space)):
            raise InputError(
                f"Training row {zero[0]} (of those in use) is a zero vector after --scale {scale}, "
                "so it has no cosine distance. Remove it, or use another --scale."
            )
        self._index = Index(space, k, engine, resources)

    def neighbours(self, features: Array) -> tuple[Array, Array, Array]:
        """Return (rows, distances), each (queries, k), and the queries that have no distance."""
        queries = make_space(features, self._metric, *self._scaling, self._resources)
        skipped = directionless(queries)
        distances, rows = self._index.search(queries, np.delete(np.arange(len(features)), skipped))
        rows[skipped] = 0
        if self._metric == "l2":
            np.sqrt(distances, out=distances)
        elif self._metric == "cosine":
            distances /= 2
        return rows, distances, skipped

    def score(
        self,
        features: Array,
        truth: Array,
        *,
        variants: Sequence[tuple[int, str]],
        temperature: float = 0.07,
        ties: str = "smallest",
        probabilities: bool = False,
    ) -> Scores:
        rows, distances, skipped = self.neighbours(features)
        scores = vote(
            self._labels,
            rows,
            distances,
            truth,
            classes=self._classes,
            variants=variants,
            temperature=temperature,
            ties=ties,
            probabilities=probabilities,
            resources=self._resources,
        )
        return replace(scores, directionless=skipped)
