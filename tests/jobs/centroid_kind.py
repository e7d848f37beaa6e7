"""A toy kind of model: the class whose mean is nearest. docs/architecture.md points here."""

import numpy as np

from shardscore.jobs.kinds.base import Kind, Loaded
from shardscore.jobs.training_set import load_rows
from shardscore.models.prediction import Logits, Prediction


class NearestCentroid:
    def __init__(self, features, labels):
        self.centres = np.array([features[labels == c].mean(0) for c in range(labels.max() + 1)])

    def predict(self, features, row_numbers):
        distances = np.square(features[:, None] - self.centres).sum(axis=2)
        return Prediction(Logits.of(-distances))


class Centroid(Kind):
    name = "centroid"

    def load(self, job, context):
        training = job.model.training
        predictor = context.cached(
            job,
            (self.name, training.features.hash, training.labels.hash),
            lambda: NearestCentroid(*load_rows(job, training)),
            host_bytes=8 * len(job.model.classes.values) * job.model.layout.width,
        )
        return Loaded(predictor, engine="numpy")
