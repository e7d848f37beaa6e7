"""Building KNN's predictors from a stored training set, with or without folds."""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np

from shardscore.array_type import Array
from shardscore.jobs.context import StepContext
from shardscore.jobs.job import Job
from shardscore.jobs.plan import Rows, Setup
from shardscore.jobs.training_set import load_folds, load_rows
from shardscore.models.compute.resources import Resources
from shardscore.models.feature_scaling import fit_scaling
from shardscore.models.folds import OutOfFold
from shardscore.models.knn.folds import FoldFilter, SearchesOutside
from shardscore.models.knn.model import KnnClassifier, NearestRows, VotingRules, class_weights
from shardscore.models.knn.search import NeighbourSearch
from shardscore.models.prediction import Predictor
from shardscore.storage import host_cache


def engine_for(setup: Setup, context: StepContext) -> str:
    if setup.spec.engine == "auto":
        return "tensorflow" if context.resources.device == "gpu" else "numba"
    return setup.spec.engine


class Searches:
    """A mapped training set, and its searches: one, or one for each fold if it is scaled."""

    def __init__(
        self, job: Job, setup: Setup, engine: str, resources: Resources, *, by_folds: bool
    ) -> None:
        spec = setup.spec
        training = setup.model.training
        assert training
        self._features, labels = load_rows(job, training)
        self.labels = labels.astype(np.int32)
        self._hash = training.features.hash
        self._is_scaled = spec.scaling != "none"
        self._job_id = ""
        self._lock = threading.Lock()
        k = max(spec.k)
        self.filter = None
        scaling = fit_scaling(self._features, spec.scaling, resources=resources)
        new_search = partial(
            NeighbourSearch, metric=spec.distance, scale=scaling, engine=engine, resources=resources
        )
        if by_folds:
            self.fold_of_row, self.training_folds = load_folds(job, setup.model)
            size = max(NeighbourSearch.memory_bytes(*_extent(training), engine, resources))
            kept = resources.memory_bytes // (2 * size)
            # Leave-one-out has too many folds to fit a scaling for each.
            outside = partial(new_search, k=k, scale=spec.scaling if spec.fold_count else scaling)
            self._outside = SearchesOutside(self._features, self.training_folds, outside, kept)
            self.filter = FoldFilter(self.fold_of_row, self.training_folds, k, self._outside)
            k = self.filter.first_k
        self._search = new_search(self._features, k=k, cache=self._index_file)

    @classmethod
    def load(cls, job: Job, setup: Setup, context: StepContext, *, by_folds: bool) -> "Searches":
        spec = setup.spec
        model = setup.model
        engine = engine_for(setup, context)
        assert model.training
        stored = msgspec.json.encode((model.training, model.folds if by_folds else None))
        host_bytes, device_bytes = NeighbourSearch.memory_bytes(
            *_extent(model.training), engine, context.resources
        )
        searches = context.cached(
            job,
            (stored, engine, max(spec.k), spec.distance, spec.scaling),
            lambda: cls(job, setup, engine, context.resources, by_folds=by_folds),
            host_bytes=host_bytes,
            device_bytes=device_bytes,
        )
        searches.expect(job)
        return searches

    def expect(self, job: Job) -> None:
        """Tell the searches of a new job's size, so that they build an index only if it pays."""
        with self._lock:
            if job.id != self._job_id:
                input_summary = job.input_summary()
                self._job_id = job.id
                rows = input_summary.rows if input_summary else job.plan.expected_rows
                self._search.expected_queries = len(self.labels) if self.filter else rows

    def nearest_rows(self, fold: int | None = None) -> NearestRows:
        """With a `fold`, any scaling is fitted without its rows."""
        if fold is not None and self._is_scaled:
            return NearestRows(lambda queries, _: self._outside.find(fold, queries))
        if self.filter:
            return NearestRows(partial(self.filter.find, self._search))
        return NearestRows(lambda queries, _: self._search.find(queries))

    def _index_file(self, name: str, write: Callable[[BinaryIO], object] | None) -> Path | None:
        key = f"index/{self._hash}/{name}"
        if write:
            host_cache.discard(key)  # Any that is there has been found to be damaged.
            host_cache.add_if_room(key, write, 0)
        return host_cache.find(key)


def _extent(training: Rows) -> tuple[list[int], int]:
    return training.features.shape, np.dtype(training.features.dtype).itemsize


def classifier(job: Job, setup: Setup, context: StepContext, *, by_folds: bool) -> Predictor:
    spec = setup.spec
    searches = Searches.load(job, setup, context, by_folds=by_folds)
    rules = VotingRules(spec.variants, spec.temperature, spec.ties)

    def without(fold: int | None) -> KnnClassifier:
        """The classifier whose scaling and class weights have not seen this fold."""
        labels: Array = searches.labels
        counted = labels if fold is None else labels[searches.training_folds != fold]
        weights = class_weights(counted, len(setup.model.classes.values), spec.class_weight)
        return KnnClassifier(searches.nearest_rows(fold), labels, weights, rules, context.resources)

    if not by_folds:
        return without(None)
    if spec.folds == "loo" or (spec.scaling == "none" and spec.class_weight is None):
        return OutOfFold(searches.fold_of_row, lambda _: without(None), one_for_all=True)
    return OutOfFold(searches.fold_of_row, without)
