"""A toy kind of model: the class whose mean is nearest. docs/architecture.md points here."""

import numpy as np

from shardscore.jobs.kinds.base import Kind, Loaded
from shardscore.models.prediction import Logits, Prediction


class NearestCentroid:
    def __init__(self, features, labels):
        self.centres = np.array([features[labels == c].mean(0) for c in range(labels.max() + 1)])

    def predict(self, features, about):
        distances = np.square(features[:, None] - self.centres).sum(axis=2)
        return Prediction(Logits.of(-distances))


class Centroid(Kind):
    name = "centroid"

    def load(self, training, context):
        key = self.name, training.stored.features.hash, training.stored.labels.hash, training.fold
        size = 8 * len(training.model.classes.values) * training.model.layout.width
        predictor = context.cached(
            training.job, key, lambda: NearestCentroid(*training.rows()), host_bytes=size
        )
        return Loaded(predictor, engine="numpy")
