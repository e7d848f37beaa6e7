"""Building KNN's predictors from a stored training set, with or without folds."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from shardscore.array_type import Array
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.host import Host
from shardscore.jobs.kinds.stored import load_folds, load_rows
from shardscore.jobs.manifest import Setup
from shardscore.storage import host_cache
from shardscore.workers.compute.resources import Resources
from shardscore.workers.models.feature_scaling import fit_scaling
from shardscore.workers.models.folds import OutOfFold
from shardscore.workers.models.knn.folds import FoldFilter
from shardscore.workers.models.knn.model import KnnClassifier, NearestRows, class_weights
from shardscore.workers.models.knn.search import NeighbourSearch
from shardscore.workers.models.knn.vote import VotingRules
from shardscore.workers.models.prediction import Predictor


def engine_for(setup: Setup, host: Host) -> str:
    if setup.spec.engine == "auto":
        return "tensorflow" if host.resources.device == "gpu" else "numba"
    return setup.spec.engine


class Searches:
    """A mapped training set, and its searches: one, or one for each fold if it is scaled."""

    def __init__(
        self, job: Job, setup: Setup, engine: str, resources: Resources, *, by_folds: bool
    ) -> None:
        spec, training = setup.spec, setup.model.training
        assert training
        self._setup, self._engine, self._resources = setup, engine, resources
        self._features, labels = load_rows(job, training)
        self._hash, self.labels, self._k = (
            training.features.hash,
            labels.astype(np.int32),
            max(spec.k),
        )
        self._job_id, self._queries = "", 0
        self.filter = None
        if by_folds:
            self.fold_of_row, self.training_folds = load_folds(job, setup.model)
            self.filter = FoldFilter(self.fold_of_row, self.training_folds, self._k)
            self._k = self.filter.first_k
        self._without: dict[int | None, NeighbourSearch] = {}
        self._lock = threading.Lock()

    @classmethod
    def load(cls, job: Job, setup: Setup, host: Host, *, by_folds: bool) -> "Searches":
        spec, model, engine = setup.spec, setup.model, engine_for(setup, host)
        assert model.training
        features = model.training.features
        stored = msgspec.json.encode((model.training, model.folds if by_folds else None))
        host_bytes, device_bytes = NeighbourSearch.memory_bytes(
            features.shape, np.dtype(features.dtype).itemsize, engine, host.resources
        )
        searches = host.cached(
            job,
            (stored, engine, max(spec.k), spec.distance, spec.scaling),
            lambda: cls(job, setup, engine, host.resources, by_folds=by_folds),
            host_bytes=host_bytes,
            device_bytes=device_bytes,
        )
        searches.expect(job)
        return searches

    def expect(self, job: Job) -> None:
        """Tell the searches of a new job's size, so that they build an index only if it pays."""
        with self._lock:
            if job.id != self._job_id:
                account, self._job_id = job.account(), job.id
                rows = account.rows if account else job.plan.expected_rows
                self._queries = len(self.labels) if self.filter else rows
                for search in self._without.values():
                    search.expected_queries = self._queries

    def nearest_rows(self, fold: int | None = None) -> NearestRows:
        """With a `fold`, any scaling is fitted without its rows."""
        spec = self._setup.spec
        fold = None if spec.scaling == "none" else fold
        with self._lock:
            if fold not in self._without:
                self._without[fold] = NeighbourSearch(
                    self._features,
                    k=self._k,
                    metric=spec.distance,
                    scale=spec.scaling if fold is None else self._scaling_without(fold),
                    engine=self._engine,
                    resources=self._resources,
                    cache=self._index_file if fold is None else None,
                    expected_queries=self._queries // (1 if fold is None else spec.fold_count),
                )
        return NearestRows(self._without[fold], self.filter)

    def _scaling_without(self, fold: int) -> tuple[Array, Array]:
        rest = np.flatnonzero(self.training_folds != fold)
        return fit_scaling(self._features, self._setup.spec.scaling, rest, self._resources)

    def _index_file(self, name: str, write: Callable[[BinaryIO], object] | None) -> Path | None:
        key = f"index/{self._hash}/{name}"
        if write:
            host_cache.discard(key)  # Any that is there has been found to be damaged.
            host_cache.add_if_room(key, write, 0)
        return host_cache.find(key)


def classifier(job: Job, setup: Setup, host: Host, *, by_folds: bool) -> Predictor:
    spec, searches = setup.spec, Searches.load(job, setup, host, by_folds=by_folds)
    rules = VotingRules(spec.variants, spec.temperature, spec.ties)

    def without(fold: int | None) -> KnnClassifier:
        """The classifier whose scaling and class weights have not seen this fold."""
        labels: Array = searches.labels
        counted = labels if fold is None else labels[searches.training_folds != fold]
        weights = class_weights(counted, len(setup.model.classes.values), spec.class_weight)
        return KnnClassifier(searches.nearest_rows(fold), labels, weights, rules, host.resources)

    if not by_folds:
        return without(None)
    if spec.folds == "loo" or (spec.scaling == "none" and spec.class_weight is None):
        return OutOfFold(searches.fold_of_row, lambda _: without(None), one_for_all=True)
    return OutOfFold(searches.fold_of_row, without)
