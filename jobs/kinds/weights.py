"""Softmax weights: fitted, stored, and as the `.npz` that users bring and take away."""

from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from shardscore.array_type import Array
from shardscore.errors import DamagedFileError, InputError
from shardscore.jobs.context import StepContext
from shardscore.jobs.job import Job
from shardscore.jobs.kinds.base import LostFitError
from shardscore.jobs.labels import LabelBook, in_order
from shardscore.jobs.plan import Model, model_path
from shardscore.jobs.training_set import load_folds, load_rows
from shardscore.models.fingerprints import fingerprints
from shardscore.models.folds import OutOfFold
from shardscore.models.prediction import Predictor
from shardscore.models.softmax.model import SoftmaxModel
from shardscore.models.softmax.recipe import Recipe
from shardscore.storage.columns import single_chunk, to_arrow, to_numpy
from shardscore.storage.readers import labels_from, read_npz
from shardscore.storage.readers.source import LARGEST_VALUE
from shardscore.storage.schema import Labels, Layout
from shardscore.storage.shards import read_table, write_table
from shardscore.storage.store import Store

_PARTS = ("weights", "bias", "fingerprints")


@dataclass(frozen=True)
class Weights:
    """logits = features @ weights + bias, on unscaled features: any scaling is folded in."""

    weights: Array
    bias: Array
    fingerprints: Array
    """Of the training rows, sorted; empty if they are not known."""
    training: dict[str, Any]


def write_weights(store: Store, path: str, weights: Weights) -> None:
    flat = {name: getattr(weights, name).reshape(-1) for name in _PARTS}
    cells = {
        name: pa.LargeListArray.from_arrays(to_arrow(np.array([0, len(part)])), to_arrow(part))
        for name, part in flat.items()
    }
    write_table(store, path, pa.table(cells), weights.training)


def read_weights(store: Store, path: str) -> Weights:
    table, training = read_table(store, path)
    weights, bias, prints = (to_numpy(single_chunk(table[name]).flatten()) for name in _PARTS)
    return Weights(weights.reshape(-1, len(bias)), bias, prints, training)


def export_npz(weights: Weights, model: Model, file: BinaryIO) -> None:
    arrays: dict[str, Any] = {"classes": np.array(model.classes.values)}
    if model.layout.named and model.layout.width == len(weights.weights):  # Not with an encoder.
        arrays["feature_names"] = np.array([name for name, _ in model.layout.features])
        arrays["feature_widths"] = np.array([width for _, width in model.layout.features])
    np.savez(file, weights=weights.weights, bias=weights.bias, **arrays)


def import_npz(job: Job, path: str) -> Model:
    arrays = {name.lower().rstrip("_"): array for name, array in read_npz(path).items()}
    weights, bias = _oriented(arrays, path)
    book = LabelBook(path)
    given = labels_from(arrays.get("classes", np.arange(len(bias))), f"classes in {path}")
    codes = book.encode(given, untyped=False)
    found = book.labels()
    if codes.tolist() != list(range(len(bias))):
        raise InputError(f"{path} must have {len(bias)} distinct classes, one for each bias.")
    classes = in_order(found.values)
    places = {label: index for index, label in enumerate(found.values)}
    order = [places[label] for label in classes]
    layout = Layout(features=[("", len(weights))], named=False)
    if (names := arrays.get("feature_names")) is not None:
        widths = arrays.get("feature_widths", np.ones(names.size, int))
        if widths.shape != (names.size,) or widths.sum() != len(weights):
            raise InputError(f"feature_names in {path} must name its {len(weights)} features.")
        layout = Layout(features=list(zip(map(str, names.flat), map(int, widths), strict=True)))
    weights = np.ascontiguousarray(weights[:, order])
    bias = bias[order]
    stored = model_path(f"{len(bias)}".encode() + weights.tobytes() + bias.tobytes())
    if job.must_write(stored):
        write_weights(job.store, stored, Weights(weights, bias, np.empty(0, np.uint64), {}))
    return Model(layout=layout, classes=Labels(found.type, classes), files=[stored])


def _oriented(arrays: dict[str, Array], path: str) -> tuple[Array, Array]:
    """(features, classes) weights and their bias, from Keras's or scikit-learn's conventions."""
    key = next((name for name in ("weights", "kernel", "coef", "w") if name in arrays), None)
    offsets = next((arrays[name] for name in ("bias", "intercept", "b") if name in arrays), None)
    if key is None or offsets is None or {arrays[key].dtype.kind, offsets.dtype.kind} - set("iuf"):
        raise InputError(
            f"{path} holds {', '.join(arrays)}. It needs numeric arrays named weights (features by "
            "classes) and bias, and may have classes."
        )
    weights = np.atleast_2d(arrays[key]).astype(float)
    bias = offsets.reshape(-1).astype(float)
    if weights.shape[-1] != len(bias) or (key == "coef" and len(weights) == len(bias)):
        weights = weights.T
    if weights.ndim != 2 or weights.shape[1] != len(bias):
        raise InputError(
            f"{path} has {len(bias)} biases, which do not fit weights of {weights.shape}."
        )
    if not all((np.abs(part) <= LARGEST_VALUE).all() for part in (weights, bias)):
        raise InputError(f"{path} has missing or infinite weights. Export the model again.")
    if len(bias) == 1 and len(arrays.get("classes", (0, 1))) == 2:  # One logit: the second class's.
        return np.pad(weights, ((0, 0), (1, 0))), np.pad(bias, (1, 0))
    return weights, bias


def fit_weights(
    job: Job, model: Model, recipe: Recipe, fold: int | None, context: StepContext
) -> Weights:
    """On the whole training set, or on all but one fold."""
    from shardscore.models.softmax.train import train

    assert model.training
    training = load_rows(job, model.training)
    classes = len(model.classes.values)
    validation = load_rows(job, model.validation) if model.validation else None
    rows = None if fold is None else np.flatnonzero(load_folds(job, model)[1] != fold)
    weights, bias, fit_log = train(
        training, validation, classes, recipe, context.resources, rows=rows
    )
    prints = fingerprints(training[0], context.resources)
    return Weights(weights, bias, np.sort(prints if rows is None else prints[rows]), fit_log)


def fitted_by_folds(job: Job, model: Model, recipe: Recipe, context: StepContext) -> Predictor:
    """An out-of-fold predictor whose weights are fitted now, and not stored."""
    fold_of_row, folds = load_folds(job, model)
    predictors = {
        fold: _predictor(fit_weights(job, model, recipe, fold, context), context)
        for fold in np.unique(folds).tolist()
    }
    return OutOfFold(fold_of_row, predictors.__getitem__)


def stored_predictor(job: Job, context: StepContext) -> Predictor:
    model = job.model
    paths = model.fitted or model.files

    def load() -> Predictor:
        predictors = [_predictor(_read(job, path), context) for path in paths]
        if job.spec.has_no_test_set:
            return OutOfFold(load_folds(job, model)[0], predictors.__getitem__)
        return predictors[0]

    rows, width = model.training.features.shape if model.training else (0, model.layout.width)
    size = 8 * (2 * width * len(model.classes.values) + rows) * len(paths)
    return context.cached(job, tuple(paths), load, host_bytes=size)


def _predictor(stored: Weights, context: StepContext) -> Predictor:
    return SoftmaxModel(stored.weights, stored.bias, stored.fingerprints, context.resources)


def _read(job: Job, path: str) -> Weights:
    try:
        return read_weights(job.store, path)
    except (DamagedFileError, FileNotFoundError):
        if path in job.model.fitted:
            raise LostFitError(path) from None
        raise job.store.damaged(path, "missing or altered") from None
