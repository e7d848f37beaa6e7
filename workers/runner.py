"""Executing a job's steps. `run` and the cluster's workers both come through here."""

import os
import socket
import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shardscore.array_type import Array
from shardscore.errors import DamagedFileError
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.weights import Weights, read_weights, recipe_of, write_weights
from shardscore.jobs.manifest import Rows
from shardscore.jobs.results.reduce import reduce
from shardscore.jobs.results.shard_result import Worker, score_shard
from shardscore.jobs.step import FIT, REDUCE, Step
from shardscore.storage.arrays import map_array
from shardscore.storage.records import damaged
from shardscore.workers.compute.resources import Resources
from shardscore.workers.models.fingerprints import fingerprints
from shardscore.workers.models.knn.model import KnnClassifier
from shardscore.workers.models.knn.search import NeighbourSearch
from shardscore.workers.models.knn.vote import VotingRules
from shardscore.workers.models.prediction import Predictor
from shardscore.workers.models.softmax.model import SoftmaxModel

_MOST_MODELS = 4


class Runner:
    """Runs steps, keeping the models that it has loaded while they fit its memory budget."""

    def __init__(self, resources: Resources, name: str | None = None) -> None:
        self.resources, self._name = resources, name
        self._models: OrderedDict[tuple[Any, ...], tuple[Any, int]] = OrderedDict()
        self._lock = threading.Lock()

    def execute(self, job: Job, step: Step) -> int:
        """Store the step's product, which is safe to do twice. Return the rows scored."""
        if step == FIT:
            self._fit(job)
        elif step == REDUCE:
            reduce(job)
        elif scorer := self._scorer(job):
            name = self._name or f"{socket.gethostname()}-{os.getpid()}"
            engine = self._engine(job)
            device = self.resources.device if engine == "tensorflow" else "cpu"
            return score_shard(
                job, step.shard, scorer, self.resources, Worker(name, device, engine)
            )
        return 0

    def _engine(self, job: Job) -> str:
        spec = job.manifest.spec
        if spec.model == "softmax":
            return "numba"
        if spec.engine == "auto":
            return "tensorflow" if self.resources.device == "gpu" else "numba"
        return spec.engine

    def _fit(self, job: Job) -> None:
        model, path = job.manifest.model, str(job.manifest.model.weights_path)
        if model.training is None:
            raise damaged(job.store, path, "missing")
        from shardscore.workers.models.softmax.train import train

        training = _load(job, model.training)
        validation = _load(job, model.validation) if model.validation else None
        classes = len(model.classes.values)
        weights, bias, account = train(
            training, validation, classes, recipe_of(job.manifest.spec), self.resources
        )
        known = np.sort(fingerprints(training[0]))
        write_weights(job.store, path, Weights(weights, bias, known, account))

    def _scorer(self, job: Job) -> Predictor | None:
        """None if the weights have to be fitted again first."""
        spec, model = job.manifest.spec, job.manifest.model
        if path := model.weights_path:
            try:
                softmax: SoftmaxModel = self._cached(
                    (job.store.id, path), partial(self._load_softmax, job, path)
                )
            except (DamagedFileError, FileNotFoundError):
                job.store.delete(path)
                return None
            return softmax
        assert model.training
        hashes = model.training.features.hash, model.training.labels.hash
        key = job.store.id, hashes, spec.metric, spec.scaling, max(spec.k), self._engine(job)
        search, labels = self._cached(key, partial(self._load_knn, job, model.training))
        rules = VotingRules(spec.variants, spec.temperature, spec.ties)
        return KnnClassifier(
            search, labels, np.ones(len(model.classes.values)), rules, self.resources
        )

    def _load_softmax(self, job: Job, path: str) -> tuple[SoftmaxModel, int]:
        stored = read_weights(job.store, path)
        model = SoftmaxModel(stored.weights, stored.bias, stored.fingerprints, self.resources)
        return model, stored.weights.nbytes + stored.fingerprints.nbytes

    def _load_knn(self, job: Job, training: Rows) -> tuple[Any, int]:
        spec, (features, labels) = job.manifest.spec, _load(job, training)
        search = NeighbourSearch(
            features,
            k=max(spec.k),
            metric=spec.metric,
            scale=spec.scaling,
            engine=self._engine(job),
            resources=self.resources,
        )
        copies = features.size * 4 if self._engine(job) == "tensorflow" else features.nbytes
        return (search, labels.astype(np.int32)), features.nbytes + copies

    def _cached(self, key: tuple[Any, ...], load: Callable[[], tuple[Any, int]]) -> Any:
        with self._lock:
            if key not in self._models:
                self._models[key] = load()
            self._models.move_to_end(key)
            while len(self._models) > _MOST_MODELS or (
                len(self._models) > 1
                and sum(size for _, size in self._models.values()) > self.resources.memory_bytes
            ):
                self._models.popitem(last=False)
            return self._models[key][0]


def _load(job: Job, rows: Rows) -> tuple[Array, Array]:
    return map_array(job.store, rows.features), map_array(job.store, rows.labels)
