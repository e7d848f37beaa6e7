"""Fitting softmax weights to a stored training set, and making predictors of stored weights."""

import numpy as np

from shardscore.errors import DamagedFileError
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.base import LostProductError
from shardscore.jobs.kinds.host import Host
from shardscore.jobs.kinds.stored import load_folds, load_rows
from shardscore.jobs.kinds.weights import Weights, read_weights
from shardscore.jobs.manifest import Model
from shardscore.models.fingerprints import fingerprints
from shardscore.models.folds import OutOfFold
from shardscore.models.prediction import Predictor
from shardscore.models.softmax.model import SoftmaxModel
from shardscore.models.softmax.recipe import Recipe


def fit_weights(job: Job, model: Model, recipe: Recipe, fold: int | None, host: Host) -> Weights:
    """On the whole training set, or on all but one fold."""
    from shardscore.models.softmax.train import train

    assert model.training
    training, classes = load_rows(job, model.training), len(model.classes.values)
    validation = load_rows(job, model.validation) if model.validation else None
    rows = None if fold is None else np.flatnonzero(load_folds(job, model)[1] != fold)
    weights, bias, account = train(training, validation, classes, recipe, host.resources, rows=rows)
    prints = fingerprints(training[0], host.resources)
    return Weights(weights, bias, np.sort(prints if rows is None else prints[rows]), account)


def fitted_by_folds(job: Job, model: Model, recipe: Recipe, host: Host) -> Predictor:
    """An out-of-fold predictor whose weights are fitted now, and not stored."""
    fold_of_row, folds = load_folds(job, model)
    predictors = {
        fold: _predictor(fit_weights(job, model, recipe, fold, host), host)
        for fold in np.unique(folds).tolist()
    }
    return OutOfFold(fold_of_row, predictors.__getitem__)


def stored_predictor(job: Job, host: Host) -> Predictor:
    model = job.model
    paths = model.fitted or model.files

    def load() -> Predictor:
        predictors = [_predictor(_read(job, path), host) for path in paths]
        if job.spec.scores_itself:
            return OutOfFold(load_folds(job, model)[0], predictors.__getitem__)
        return predictors[0]

    rows, width = model.training.features.shape if model.training else (0, model.layout.width)
    size = 8 * (2 * width * len(model.classes.values) + rows) * len(paths)
    return host.cached(job, tuple(paths), load, host_bytes=size)


def _predictor(stored: Weights, host: Host) -> Predictor:
    return SoftmaxModel(stored.weights, stored.bias, stored.fingerprints, host.resources)


def _read(job: Job, path: str) -> Weights:
    try:
        return read_weights(job.store, path)
    except (DamagedFileError, FileNotFoundError):
        if path in job.model.fitted:
            raise LostProductError(path) from None
        raise job.store.damaged(path, "missing or altered") from None
